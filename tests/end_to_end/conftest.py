import shutil

import pytest

from devkit.builds import Project, make_project
from devkit.tasks import make_calculator, plain_task
from devkit.tiny import repository_task

#: What `small_project` must come to: a reason, or None for a retained task.
SMALL_REASONS = {
    "calc": None,
    "greet": None,
    "hooked": None,
    "always": "nop-passed",
    "never": "oracle-failed",
    "lost": "commit-unavailable",
    "unbuildable": "image-build-failed",
}


def make_small_project(folder):
    """Two images, a repository, a hook, and a task that fails in each stage."""
    calc = make_calculator(folder / "clones" / "calc")
    tasks = {
        "calc": repository_task(calc),
        "greet": plain_task(),
        "hooked": plain_task(
            hook="pip install nothing; echo hel > /tmp/start",
            solve='echo "$(cat /tmp/start)lo" > /tmp/greeting',
        ),
        "always": plain_task(check="true"),
        "never": plain_task(check="echo the answer is wrong; false"),
        "lost": repository_task(calc, "1" * 40),
        "unbuildable": plain_task(dockerfile="FROM python:3.11-bookworm\nRUN echo no such tool; exit 7\n"),
    }
    return make_project(folder, tasks, base="tiny", mirrors={"remotes": {"acme/calc": "clones/calc"}})


@pytest.fixture
def small_project(tmp_path):
    return make_small_project(tmp_path / "my project é")


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Built and sealed. Tests only read it."""
    project = make_small_project(tmp_path_factory.mktemp("built"))
    project.build()
    assert {name: row["reason"] for name, row in project.decisions().items()} == SMALL_REASONS
    return project


@pytest.fixture
def rebuilt(built, tmp_path):
    """A copy of `built`, in another place, to change."""
    shutil.copytree(built.folder, tmp_path / "moved")
    return Project(tmp_path / "moved")


@pytest.fixture
def outcome():
    """What two builds of the same input must agree on."""
    names = ("manifests/source-task-decisions.jsonl", "manifests/task-routing.jsonl", "tasks.tar.gz")
    return lambda project: {name: (project.out / name).read_bytes() for name in names}
