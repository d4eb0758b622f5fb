"""No stored result outlives its cause, and no damaged cache decides a verdict."""

import os
import shutil
import subprocess
import sys

import pytest

from devkit.builds import Project, cli, make_project
from devkit.damage import flip, truncate
from devkit.harbor import exceptions_of, rewards_of, run_harbor
from devkit.index import PackageIndex
from devkit.released import INSTALL
from devkit.tasks import git, make_calculator, plain_task, write_folder
from devkit.tiny import repository_task
from r2e_release.runtime.base.files import read_jsonl, remove
from r2e_release.runtime.model.taskfiles import TaskFile

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def environment():
    with PackageIndex() as index:
        index.add_wheel("padding", "1.0")
        pip = {"PIP_INDEX_URL": index.url, "PIP_EXTRA_INDEX_URL": "", "PIP_CONFIG_FILE": os.devnull}
        yield {**os.environ, **pip}


@pytest.fixture(scope="module")
def sound(tmp_path_factory, environment):
    folder = tmp_path_factory.mktemp("sound")
    dockerfile = "FROM python:3.11-bookworm\nRUN seq 9999 > /numbers\nWORKDIR /testbed\n"
    tasks = {
        "calc": repository_task(make_calculator(folder / "calc"), dockerfile=dockerfile),
        "wheeled": plain_task(
            hook=INSTALL,
            solve="unzip -p /pip.whl >/dev/null && echo hello > /tmp/greeting",
            dockerfile=dockerfile,
            extra={"tests/link": TaskFile(b"test.sh", kind="link")},
        ),
    }
    remotes = {"remotes": {"acme/calc": "calc"}}
    project = make_project(folder, tasks, base="tiny", mirrors=remotes, select={"minimum": 2})
    project.build("--scratch", folder / "scratch", env=environment)
    return project


def reasons(project):
    return {name: row["reason"] for name, row in project.decisions().items()}


@pytest.mark.parametrize("damage", [flip, truncate])
def test_every_damaged_cache_is_made_again_by_one_build(sound, environment, tmp_path, damage):
    project = Project(shutil.copytree(sound.folder, tmp_path / "copy", symlinks=True))
    by_content = ["tasks/*/*", "images/blobs/*", "wheels/*/*.whl", "mirrors/*/*/objects/pack/*.pack"]
    patterns = [f"r2e-work/{pattern}" for pattern in by_content]
    originals = {path: path.read_bytes() for pattern in patterns for path in project.folder.glob(pattern)}
    patterns += [
        "r2e-work/images/*.sif",
        "r2e-work/images/steps/*",
        "r2e-work/trials/*/*",
        "r2e-work/ledger.jsonl",
    ]
    patterns += ["scratch/**/*.layer", "scratch/**/shown/*/*.whl", "scratch/**/index.html"]
    for pattern in patterns:
        paths = list(project.folder.glob(pattern))
        assert paths, pattern
        for path in paths:
            damage(path)
    project.build("--locked", "--until", "validate", "--scratch", project.folder / "scratch", env=environment)
    assert reasons(project) == {"calc": None, "wheeled": None}
    assert all(row["decision"] == "retained" for row in project.decisions().values())
    assert {path: path.read_bytes() for path in originals} == originals


def test_damage_under_standing_results_is_found_and_costs_no_trial(sound, environment, tmp_path):
    project = Project(shutil.copytree(sound.folder, tmp_path / "copy", symlinks=True))
    truncate(project.work / "ledger.jsonl")
    error = cli("explain", "wheeled", "--work", project.work, status=2).stderr
    assert "ledger.jsonl is damaged" in error
    for pattern in ("tasks/*/*", "images/*.sif", "results/wheels/*/*", "mirrors/*/*/pins/*", "smokes/*.json"):
        flip(next(project.work.glob(pattern)))
    assert "validate: 0 to do" in project.build(env=environment).stderr
    assert (project.out / "SHA256SUMS").read_text() == (sound.out / "SHA256SUMS").read_text()


def test_a_cut_list_of_packages_is_not_shipped(sound, environment, tmp_path):
    project = Project(shutil.copytree(sound.folder, tmp_path / "copy", symlinks=True))
    (sbom,) = project.work.glob("images/sbom/*")
    whole = sbom.read_bytes()
    truncate(sbom)
    project.build("--until", "images", env=environment)
    assert sbom.read_bytes() == whole


def test_a_runtime_folder_scores_nothing_on_damage_and_prepare_mends_it(sound, tmp_path):
    runtime = tmp_path / "runtime"
    command = [
        sys.executable,
        sound.out / "scripts/materialize_release.py",
        "--runtime-root",
        runtime,
        "--prepare",
    ]
    subprocess.run(command, check=True)
    layers = {path: path.stat().st_size for path in runtime.glob("layers/*.layer")}
    assert len(layers) == 2
    for path in layers:
        truncate(path)
    for pattern in ("sif-cache/*.sif", "mirrors/*/*/objects/pack/*.pack"):
        flip(next(runtime.glob(pattern)))
    trials = run_harbor(runtime, tmp_path / "jobs/damaged", "-a", "oracle").trials
    assert [(rewards_of(trial), bool(exceptions_of(trial))) for trial in trials] == [(None, True)] * 2
    assert "is missing or damaged" in trials[0]["exception_info"]["exception_message"]

    subprocess.run(command, check=True)
    assert all(path.stat().st_size > size // 2 for path, size in layers.items())
    for path in layers:
        flip(path, b"hsqs")
    trials = run_harbor(runtime, tmp_path / "jobs/mended", "-a", "oracle").trials
    assert [rewards_of(trial) for trial in trials] == [{"reward": 1}] * 2


def test_a_task_with_a_link_is_revalidated(sound, tmp_path):
    assert "2 of 2 tasks pass" in cli("revalidate", sound.out, "--out", tmp_path / "site").stdout


def test_a_verdict_follows_a_variable_and_the_tags_and_no_other_task_runs_again(tmp_path):
    calc = make_calculator(tmp_path / "calc")
    tagged = f"git describe --tags | grep -qx v2 && grep -q 'left + right' {calc.module}"
    tasks = {
        "plain": plain_task(),
        "tagged": repository_task(calc, check=tagged),
        "variable": plain_task(
            toml='[solution.env]\nWORD = "${R2E_TEST_WORD}"\n', solve="echo $WORD > /tmp/greeting"
        ),
    }
    mirrors = {"remotes": {"acme/calc": "calc"}, "history": "ancestors"}
    project = make_project(tmp_path, tasks, base="tiny", mirrors=mirrors, validate={"audits": False})

    def build(word):
        before = set(project.work.glob("trials/journals/*"))
        project.build("--until", "validate", env={**os.environ, "R2E_TEST_WORD": word})
        return len(set(project.work.glob("trials/journals/*")) - before), reasons(project)

    git(calc.path, "tag", "v1", calc.base)
    assert build("a-secret") == (3, {"plain": None, "tagged": "oracle-failed", "variable": "oracle-failed"})
    assert not [p for p in project.work.rglob("*.json*") if p.is_file() and b"a-secret" in p.read_bytes()]
    assert "oracle 1" in cli("explain", "variable", "--work", project.work).stdout

    git(calc.path, "tag", "-d", "v1")
    git(calc.path, "tag", "v2", calc.base)
    remove(project.work / "mirrors")
    assert build("hello") == (2, dict.fromkeys(tasks))

    git(calc.path, "tag", "v3", calc.fix)
    write_folder(tmp_path / "tasks", {"later": repository_task(calc, calc.fix, check="false")})
    assert build("hello")[0] == 1
    routes = {
        row["info"]["task_id"]: row["routes"] for row in list(read_jsonl(project.work / "ledger.jsonl"))[1:]
    }
    assert len({route["tags"] for name in routes for route in routes[name].values()}) == 3
