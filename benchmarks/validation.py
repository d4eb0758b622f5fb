"""What one more R2E-shaped task costs a build, in runs of its verifier. Its test burns CPU time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.common import Ratio, cpu_seconds
from devkit.builds import Project, make_project
from devkit.tasks import make_calculator, write_folder
from r2e_release.pipeline.config.config import load_config
from r2e_release.pipeline.stages.stage_order import Execution, run_build
from r2e_release.pipeline.work.ledger import read_ledger
from r2e_release.pipeline.work.lock import Lock, read_lock
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.files import remove
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial import route_sandboxes
from r2e_release.runtime.trial.runner import Runner

_FEW, _MANY = 3, 11
#: A quick one, which differs so that no two tasks share a prepared layer.
_INSTALL = "echo /testbed/src > /usr/lib/python3/dist-packages/{number}.pth"
_TEST = """import time

from calc import add


def test_add():
    while time.process_time() < 4:
        pass
    assert add(2, 3) == 5
"""


def measure(folder: Path) -> Iterator[Ratio]:
    calc = make_calculator(folder / "calc")
    tasks = {
        f"task-{number}": calc.task(tests={"test_1.py": _TEST}, install=_INSTALL.format(number=number))
        for number in range(_MANY)
    }
    project = make_project(folder, tasks, mirrors={"remotes": {calc.repository: folder / "calc"}})
    project.build("--until", "images")
    verifier = _verifier_seconds(project)
    for mode in ("plain", "sealed"):
        costs, hooks = [], mock.patch.object(route_sandboxes, "run_hook", wraps=route_sandboxes.run_hook)
        for count in (_FEW, _MANY):
            source = write_folder(folder / f"{mode}-{count}", dict(list(tasks.items())[:count]))
            project.configure(source={"path": source}, grading={"mode": mode})
            with hooks as hook:
                costs.append(cpu_seconds(functools.partial(_validate_anew, project)))
        what = f"CPU time for each task added from {_FEW} to {_MANY}, audits on, {mode} grading"
        yield Ratio(what, (costs[1] - costs[0]) / (_MANY - _FEW), verifier, "one run of its verifier", 3.5)
        yield Ratio(
            f"Runs of hooks that download nothing, {mode}", hook.call_count, _MANY, "the tasks", 1, ""
        )


def _validate_anew(project: Project) -> None:
    work = WorkFolder.open(project.work)
    locks = (it / "release.lock.json" for it in (project.folder, work.root))
    for path in (work.trials, work.root / "results/wheels", project.folder / "scratch"):
        remove(path)
    for path in locks:
        lock = read_lock(path)
        path.write_bytes(Lock(source=lock.source, bases=lock.bases, time=lock.time).text())
    execution = Execution(scratch=project.folder / "scratch")
    done = run_build(load_config(project.config), None, until="validate", execution=execution)
    assert {decision.decision for decision in done.decisions} == {"retained"}


def _verifier_seconds(project: Project) -> float:
    work = WorkFolder.open(project.work)
    (route,) = next(read_ledger(work)[1]).routes.values()
    with Site.open(project.folder / "scratch") as site:
        runner, step = Runner(site, work.stores), route.task.settings.steps[0]

        def verify() -> float:
            with runner.open(route, work.task_files(route.task.sha256)) as session:
                return cpu_seconds(lambda: session.verify(step))

        return min(verify() for _ in range(3))
