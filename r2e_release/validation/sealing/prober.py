"""Trials of one task under the plans that are being tried."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from r2e_release.runtime.grading.grade import Grade
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.trial.runner import Action, Runner


@dataclass(frozen=True)
class Probe:
    trial: TrialResult
    grades: Sequence[Grade]  # by step


@dataclass(frozen=True)
class Prober:
    route: Route
    files: TaskFiles
    runner: Runner

    @property
    def steps(self) -> list[str]:
        return [step.name or "" for step in self.route.task.settings.steps]

    def __call__(self, plan: GradingPlan, arm: str, attempt: int, after_act: Action | None = None) -> Probe:
        grades: list[Grade] = []
        route = replace(self.route, grading=plan)
        return Probe(
            self.runner.run(route, self.files, arm, attempt, after_act=after_act, grades=grades), grades
        )
