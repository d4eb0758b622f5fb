"""What sealed grading adds to a trial, by the size of the checkout and of the change."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.common import Ratio, medians
from devkit.builds import make_project
from devkit.released import COMMIT, released_code
from devkit.tasks import make_repository, plain_task
from r2e_release.pipeline.work.ledger import read_ledger
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner

_SMALL, _LARGE = 10, 50_000
_FEW, _MANY = 1_000, 10_000
#: For the released code, whose start the target was set against.
_OWN_START = """import pathlib, sys
from benchmarks.sandbox import SandboxSpec, Site, medians
scratch, image = map(pathlib.Path, sys.argv[1:])
with Site.open(scratch) as site:
    print(*medians(lambda: site.start(SandboxSpec(image)).stop(), repeat=21))
"""


def measure(folder: Path) -> Iterator[Ratio]:
    tasks, remotes = {}, {}
    for size in (_SMALL, _LARGE):
        tree = {f"package{number // 100}/module{number}.py": f"NUMBER = {number}\n" for number in range(size)}
        remotes[f"acme/of{size}"] = folder / f"of{size}"
        (commit,) = make_repository(folder / f"of{size}", [tree])
        toml = f'[metadata]\nrepository = "acme/of{size}"\nbase_commit = "{commit}"\n'
        tasks[str(size)] = plain_task(toml=toml, check="grep -q fixed /testbed/package0/module0.py")
    project = make_project(folder, tasks, mirrors={"remotes": remotes})
    project.build("--until", "images")
    work = WorkFolder.open(project.work)
    routes = {int(it.decision.task_id): next(iter(it.routes.values())) for it in read_ledger(work)[1]}

    with Site.open(folder / "scratch") as site:
        runner = Runner(site, work.stores)

        def start(size: int) -> None:
            with runner.open(routes[size], work.task_files(routes[size].task.sha256)):
                pass

        def trial(size: int, new_files: int, plan: GradingPlan | None) -> None:
            route = replace(routes[size], grading=plan)
            change = f"cd /testbed; echo fixed > package0/module0.py; seq {new_files} | xargs -r touch"
            files = work.task_files(route.task.sha256)
            done = runner.run(route, files, "agent", act=lambda session, _: session.sandbox.exec(change))
            assert done.rewards == {"reward": 1}, done

        cases = [(_SMALL, 0), (_LARGE, 0), (_SMALL, _FEW), (_SMALL, _MANY)]
        trials = [
            functools.partial(trial, *it, plan) for it in cases for plan in (None, GradingPlan("isolated"))
        ]
        *times, one_start = medians(*trials, lambda: start(_LARGE), repeat=21)
    small, large, few, many = (sealed - plain for plain, sealed in zip(times[::2], times[1::2], strict=True))

    what = f"What sealing adds to a one-line fix in a checkout of {_LARGE:,} files"
    sif = work.stores.images / routes[_LARGE].image.file
    own = subprocess.check_output(
        [sys.executable, "-c", _OWN_START, folder / "old", sif], cwd=released_code()
    )
    yield Ratio(what, large, float(own), f"a sandbox with a container of its own, as at {COMMIT}", 1.25)
    yield Ratio(what, large, one_start, "one more sandbox")
    yield Ratio(what, large, small, f"the same with {_SMALL} files", 1.25)
    yield Ratio(
        f"What {_MANY:,} new files add to that",
        many - small,
        few - small,
        f"{_FEW:,} new files",
        1.25 * _MANY / _FEW,
    )
