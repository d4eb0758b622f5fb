"""Whole trials, as a build and a trainer pay for them."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Ratio, medians, seconds
from devkit.builds import Project, cli, make_project
from devkit.projects import release_files
from devkit.tasks import make_repository, plain_task, write_folder
from r2e_release.pipeline.work.ledger import read_ledger
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.files import read_jsonl
from r2e_release.runtime.host.programs import find_apptainer
from r2e_release.runtime.model.route import MIRRORS_MOUNT, Route
from r2e_release.runtime.model.sandbox_spec import Mount, SandboxSpec
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner

_TASKS = 500
_DJANGO = ("django", "4.2.16", "6f1616c2786c408ce86ab7e10f792b8f15742f7b7b7460243929cb371e7f1dad")
_INSTALL = "pip install --no-deps --no-build-isolation -e /testbed"


def measure(folder: Path) -> Iterator[Ratio]:
    files = release_files(*_DJANGO)
    (commit,) = make_repository(folder / "django", [files])
    toml = f'[metadata]\nrepository = "django/django"\nbase_commit = "{commit}"\n'
    tasks = {"large": plain_task(toml=toml, hook=_INSTALL), "trivial": plain_task()}
    remotes = {"django/django": folder / "django"}
    project = make_project(folder, tasks, mirrors={"remotes": remotes}, validate={"audits": False})
    project.build("--until", "images")
    work = WorkFolder.open(project.work)
    routes = {entry.decision.task_id: next(iter(entry.routes.values())) for entry in read_ledger(work)[1]}
    sif = work.stores.images / routes["trivial"].image.file

    with Site.open(folder / "scratch") as site:
        runner = Runner(site, work.stores)

        def start(route: Route) -> None:
            with runner.open(route, work.task_files(route.task.sha256)) as session:
                assert session.sandbox.exec("true").status == 0

        def clone_and_install() -> None:
            mirrors = (Mount(work.stores.mirrors, MIRRORS_MOUNT),)
            with site.start(SandboxSpec(sif, mounts=mirrors)) as sandbox:
                done = sandbox.exec(f"git clone {MIRRORS_MOUNT}/django/django.git /testbed && {_INSTALL}")
                assert done.status == 0, done

        prepared, trivial, unprepared = medians(
            lambda: start(routes["large"]), lambda: start(routes["trivial"]), clone_and_install
        )
    size = sum(len(file.data) for file in files.values()) / 1e6
    what = f"Starting a prepared task of Django ({size:.0f} MB, {len(files):,} files)"
    yield Ratio(what, prepared, unprepared, "a local clone and `pip install -e`", 0.05)
    yield Ratio(what, prepared, trivial, "a trivial start", 2)

    yield from _trivial(project, sif)


def _trivial(project: Project, sif: Path) -> Iterator[Ratio]:
    """The image is built. What is left is the whole command: one trial at a time, and two for each task."""
    many = {f"t{number}": plain_task(extra={"README.md": f"Task {number}\n"}) for number in range(_TASKS)}
    project.configure(source={"path": write_folder(project.folder / "many", many)})
    plain = seconds(lambda: project.build("--until", "validate", "--jobs", "1"))
    assert [row["decision"] for row in project.decisions().values()] == ["retained"] * _TASKS

    options = ["--userns", "--containall", "--writable-tmpfs"]
    command = [find_apptainer(), "--silent", "exec", *options, sif, "true"]
    (stock,) = medians(lambda: subprocess.run(command, check=True, cwd="/"), repeat=15)
    against = "one stock `apptainer exec`"
    yield Ratio(
        f"A trivial trial, amortized over a build of {_TASKS} tasks",
        plain / (2 * _TASKS),
        stock,
        against,
        0.25,
    )

    # A sealed build does more than trials. `revalidate` runs just the two arms, as the release grades them.
    project.configure(grading={"mode": "sealed"})
    project.build()
    again = project.folder / "again"
    sealed = seconds(lambda: cli("revalidate", project.out, "--out", again, "--jobs", "1"))
    assert len(list(read_jsonl(again / "trials.jsonl"))) == 2 * _TASKS
    yield Ratio(
        "The same under sealed grading, over a `revalidate`", sealed / (2 * _TASKS), stock, against, 0.4
    )
