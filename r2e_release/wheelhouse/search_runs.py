"""The runs of one task's wheel search. Those that fetch nothing serve its validation too."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from r2e_release.runtime.model.results import RewardRule, TrialResult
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


class _NoTrial(Exception):
    """Validation ends here, and does not learn of this trial."""


class _SearchingRunner(Runner):
    """Its trials can also reach the search's index, until each of `arms` has had one. Then all is offline."""

    def __init__(self, runner: Runner, lookout: Lookout, arms: Sequence[str], rule: RewardRule) -> None:
        vars(self).update(vars(runner))
        self.runs: list[tuple[str, Run]] = []
        self._lookout, self._arms, self._rule = lookout, arms, rule

    def run(self, route: Route, files: TaskFiles, arm: str, attempt: int = 1, **options: Any) -> TrialResult:
        searched = arm.removeprefix("sealed-")
        if searched not in self._arms or searched in dict(self.runs):
            return super().run(route, files, arm, attempt, **options)
        watch = self._lookout.watch()
        trial = super().run(route, files, arm, attempt, online=self._lookout.beside, **options)
        traffic = watch(log for name, log in trial.logs.items() if name != "setup")  # that one is the hook's
        judge = self._rule.rejects if searched == "nop" else self._rule.passes
        went_well = judge(trial.rewards) and not any(it.refusal for it in options.get("grades") or ())
        # A sealed trial that went wrong may have ended before it asked for all that a plain one does.
        if (went_well or (arm == searched and "verify" in trial.phases)) and not traffic.was_cut_off:
            self.runs.append((searched, Run.of(trial)))
        # No exclusion rests on a search, and no arm that was given a file.
        if not went_well or traffic.took or not traffic.is_as_offline(route.wheels):
            raise _NoTrial
        return trial


def validated_runs(
    route: Route, runner: Runner, lookout: Lookout, arms: Sequence[str], rule: RewardRule, sequel: Sequel
) -> list[tuple[str, Run]]:
    """Those of `arms` that the search need not run again. `route` has the wheels of its hook."""
    searching = _SearchingRunner(runner, lookout, arms, rule)
    if sequel.validate and lookout.access.network == "none" and not _names_a_proxy(route):
        with contextlib.suppress(_NoTrial):
            sequel.validate(route, searching)
    return searching.runs


def _names_a_proxy(route: Route) -> bool:
    """Then pip reaches the search's index only with a `no_proxy`, which a trial does not have."""
    settings = route.task.settings
    variables = [settings.solution_env, *(step.verifier.env for step in settings.steps)]
    variables += (it.env for it in settings.environments().values())
    names = itertools.chain(*variables, *(image.env for image in route.images.values()))
    return any(name.lower().endswith("_proxy") for name in names)
