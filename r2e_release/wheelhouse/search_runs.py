"""The runs of one task's wheel search. Those that fetch nothing serve its validation too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from r2e_release.runtime.grading.grade import Grade
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.trial.runner import Runner
from r2e_release.wheelhouse.lookout import Lookout
from r2e_release.wheelhouse.wheel_set import WheelSet


class Run(NamedTuple):
    rewards: Mapping[str, float] | None
    timed_out: bool
    log: str

    @classmethod
    def of(cls, trial: TrialResult) -> Run:
        return cls(trial.rewards, trial.outcome == "timeout", "\n".join(trial.logs.values()))


@dataclass(frozen=True)
class Sequel:
    """What follows a task's search."""

    shared: Sequence[WheelSet]  # of its images
    #: Validates the route that the task will have if its arms fetch nothing.
    validate: Callable[[Route, Runner], object] | None = None


class _Fetched(Exception):
    """Validation ends here, and does not learn of this trial."""


class _SearchingRunner(Runner):
    """Its trials can also reach the search's index, until each of `arms` has had one. Then all is offline."""

    def __init__(self, runner: Runner, lookout: Lookout, arms: Sequence[str]) -> None:
        vars(self).update(vars(runner))
        self.runs: list[tuple[str, Run]] = []
        self._lookout, self._arms = lookout, arms

    def run(self, route: Route, files: TaskFiles, arm: str, attempt: int = 1, **options: Any) -> TrialResult:
        searched = arm.removeprefix("sealed-")
        if searched not in self._arms or searched in dict(self.runs):
            return super().run(route, files, arm, attempt, **options)
        traffic = self._lookout.watch()
        trial = super().run(route, files, arm, attempt, online=self._lookout.beside, **options)
        is_as_offline = traffic(trial.logs.values()).is_as_offline(route.wheels)
        if "verify" in trial.phases and (arm == searched or _is_whole(route, trial, options["grades"])):
            self.runs.append((searched, Run.of(trial)))
        if not is_as_offline:
            raise _Fetched
        return trial


def _is_whole(route: Route, trial: TrialResult, grades: Sequence[Grade]) -> bool:
    """Of a sealed trial. One that went wrong may have ended before it asked for all that a plain one does."""
    assert route.grading
    judge = route.grading.rule.passes if trial.arm.endswith("oracle") else route.grading.rule.rejects
    return judge(trial.rewards) and not any(grade.refusal for grade in grades)


def validated_runs(
    route: Route, runner: Runner, lookout: Lookout, arms: Sequence[str], sequel: Sequel
) -> Iterator[tuple[str, Run]]:
    """Those of `arms` that the search need not run again. `route` has the wheels of its hook."""
    assert sequel.validate
    searching = _SearchingRunner(runner, lookout, arms)
    with contextlib.suppress(_Fetched):
        sequel.validate(route, searching)
    yield from searching.runs
