"""A pool in which each task has a small Dockerfile of its own, on one base."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import IMPORTS, Ratio, busy_seconds, medians
from devkit.builds import Project, make_project
from devkit.tasks import plain_task
from r2e_release.runtime.materialize.materializer import materialize
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner

_COUNTS = (10, 100, 1000)
_DOCKERFILE = """FROM python:3.11-bookworm
RUN python3 -m venv --system-site-packages /opt/venv
WORKDIR /app
COPY input.txt .
RUN echo {number} > number
"""


def measure(folder: Path) -> Iterator[Ratio]:
    costs = {count: _build(_project(folder / str(count), count, "layered")) for count in _COUNTS}
    for few, many in itertools.pairwise(_COUNTS):
        cpu, size = ((more - less) / (many - few) for less, more in zip(costs[few], costs[many], strict=True))
        what = f"each task added from {few:,} to {many:,}"
        yield Ratio(f"CPU time of the whole build for {what}", cpu, 2.5, "the limit", 1)
        yield Ratio(f"Size of the release for {what}", size / 1e6, 0.5, "the limit", 1, "MB")
    flat = _project(folder / "flat", _COUNTS[0], "flat")
    cpu, size = _build(flat)
    what = f"a layered release of {_COUNTS[0]} tasks"
    yield Ratio(f"CPU time of {what}", costs[_COUNTS[0]][0], cpu, "flat")
    yield Ratio(f"Size of {what}", costs[_COUNTS[0]][1] / 1e6, size / 1e6, "flat", unit="MB")
    yield from _trials(Project(folder / str(_COUNTS[-1])), flat, folder)


def _project(folder: Path, count: int, layout: str) -> Project:
    tasks = {
        f"task-{number}": plain_task(
            dockerfile=_DOCKERFILE.format(number=number),
            solve="cp /app/number /app/answer",
            check=f"grep -qx {number} /app/answer",
            extra={"environment/input.txt": f"{number}\n" * 1000},
        )
        for number in range(count)
    }
    return make_project(folder, tasks, images={"layout": layout})


def _build(project: Project) -> tuple[float, int]:
    """The CPU seconds of the whole machine, which also counts detached processes, and the release's bytes."""
    before = busy_seconds()
    project.build()
    return busy_seconds() - before, sum(it.stat().st_size for it in project.out.rglob("*") if it.is_file())


def _trials(layered: Project, flat: Project, folder: Path) -> Iterator[Ratio]:
    """Each start on a stack is that of another task, as in a training run. The flat image stays mounted."""
    with Site.open(folder / "scratch") as site:
        runtimes = [materialize(it.out, it.folder / "runtime") for it in (layered, flat)]
        runners = [Runner(site, it.stores) for it in runtimes]
        many, one = list(runtimes[0].routes()), next(iter(runtimes[1].routes()))
        files = runtimes[1].files(one.task.task_id)

        def start(runner: Runner, route: Route) -> None:
            with runner.open(route, files) as session:
                session.sandbox.exec("true")

        times = medians(lambda: start(runners[0], many.pop()), lambda: start(runners[1], one), repeat=61)
        yield Ratio("A trial's start on a stack", *times, "on a flat image", 1.2)
        with runners[0].open(many.pop(), files) as stacked, runners[1].open(one, files) as whole:
            runs = (functools.partial(_imports, it.sandbox) for it in (stacked, whole))
            yield Ratio("An import-heavy run on a stack", *medians(*runs, repeat=21), "on a flat image", 1.1)


def _imports(sandbox: Sandbox) -> None:
    assert sandbox.exec(["python3", "-c", IMPORTS]).status == 0
