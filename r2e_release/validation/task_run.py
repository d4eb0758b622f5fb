"""One task's validation under way: its journal, its plain arms and its oracle's change."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.base.files import remove
from r2e_release.runtime.grading.grade import Grade
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import Route, Users
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.trial.runner import Action, Runner, Session
from r2e_release.tasks.formats import read_facts
from r2e_release.tasks.task_users import first_users
from r2e_release.validation.agenda import arm_trials, shipped_plan
from r2e_release.validation.audits.attack_sample import verifier_digest
from r2e_release.validation.audits.leaks import LeakSearch, Unconfirmed
from r2e_release.validation.audits.oracle_change import Recorder, StepChange, StepLayer, read_change
from r2e_release.validation.audits.tamper_audit import sources_of
from r2e_release.validation.diagnosis import Hints, read_hints
from r2e_release.validation.grading_options import SHORTEST_TIMEOUT, GradingOptions
from r2e_release.validation.journal import (
    Journal,
    OracleChange,
    journal_path,
    read_journal,
)
from r2e_release.validation.reliance import built_reliance, shown_reliance
from r2e_release.validation.sealing.prober import Probe
from r2e_release.validation.tallies import tally
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.verdict import fault_of, judge


class TaskRun:
    """The trials of one task. What the audits see in them goes into `journal` too."""

    def __init__(
        self,
        route: Route,
        files: TaskFiles,
        options: ValidateOptions,
        grading: GradingOptions,
        runner: Runner,
        store: Path,
    ) -> None:
        self.journal = replace(
            read_journal(store, route), hints=read_hints(files), verifier=verifier_digest(route.task, files)
        )
        self.route, self.files, self.options = route, files, options
        self.grading, self.runner, self._store = grading, runner, store
        self._path = journal_path(store, route)
        self.route = replace(route, users=self.journal.users)
        if not (self.journal.trials or self.journal.is_unusual):
            self._begin(
                self.journal.users or first_users(route), self.journal.reliance or built_reliance(route)
            )
        elif self.journal.real_users != runner.has_real_users(self.route):  # begun on another kind of node
            self._begin(self.journal.users, self.journal.reliance)
        if not all(step.is_intact(self._path.parent) for step in self._layers):
            self.journal = replace(self.journal, change=None)

    def _begin(self, users: Users, reliance: str) -> None:
        """Forget all trials, and run them with these users."""
        self.route = replace(self.route, users=users)
        real = self.runner.has_real_users(self.route)
        hints, verifier = self.journal.hints, self.journal.verifier
        self.journal = Journal(
            hints=hints, verifier=verifier, users=users, real_users=real, reliance=reliance
        )

    def heed_users(self) -> None:
        """A task begins with one user. It begins again with more once its arms show that it needs them."""
        journal, arms = self.journal, arm_trials(self.route, self.journal, self.options)
        if journal.reliance or not arms or journal.trials[-1] not in arms:
            return
        reliance = shown_reliance(self.route, self.files, journal.trials[-1], self.options.rule, self.runner)
        if reliance and self.route.image.time and not journal.users:
            self._begin("needed", reliance)
        else:
            self.journal = replace(journal, reliance=reliance)

    @property
    def _layers(self) -> tuple[StepLayer, ...]:
        return self.journal.change.steps if self.journal.change else ()

    def changes(self) -> list[StepChange]:
        """The oracle is watched once more where an earlier build has dropped its layers."""
        change = self.journal.change
        if change and change.complete and not (change.steps or change.empty):
            self.watch(1)
        return [read_change(step, self._path.parent, self.runner.site) for step in self._layers]

    def drop_layers(self) -> None:
        """A task that failed its arms keeps them, since other thresholds may let it through."""
        if self.journal.change and not judge(
            arm_trials(self.route, self.journal, self.options), self.options.rule, Hints()
        ):
            for name in filter(None, (step.file for step in self._layers)):
                remove(self._path.with_name(name))
            self.journal = replace(self.journal, change=replace(self.journal.change, steps=()))

    def note(self, trial: TrialResult) -> None:
        """A hook that ran ahead of the trials counts towards the set-up of the next one."""
        if (seconds := self.runner.take_hook_seconds(self.route)) > trial.phases.get("setup", 0.0):
            trial = replace(trial, phases={**trial.phases, "setup": seconds})
        profile = self.journal.profile
        if not (profile and profile.emulated):  # one emulated trial makes the evidence emulated
            profile = self.runner.site.profile(trial.architecture)
        self.journal = replace(self.journal, trials=(*self.journal.trials, trial), profile=profile)

    def try_arm(
        self, arm: str, attempt: int, act: Action | None = None, route: Route | None = None
    ) -> TrialResult:
        return self.runner.run(route or self.route, self.files, arm, attempt, act=act)

    def _counted(self, arm: str, attempt: int, act: Action | None) -> TrialResult:
        """A plain plan grades as none does, and also reads which tests passed."""
        if not self.options.audits:
            return self.try_arm(arm, attempt, act)
        grades: list[Grade] = []
        route = replace(self.route, grading=self.route.grading or GradingPlan("plain"))
        trial = self.runner.run(route, self.files, arm, attempt, act=act, grades=grades)
        self.count(Probe(trial, grades))
        return trial

    def count(self, run: Probe) -> None:
        if run.trial.attempt == 1:
            found = tally(run.grades, read_facts(self.files).graders)
            self.journal = replace(self.journal, tallies={**self.journal.tallies, run.trial.arm: found})

    def oracle(self, attempt: int) -> TrialResult:
        is_watched = (self.options.audits or self.grading.sealed) and not self.journal.change
        return self.watch(attempt) if is_watched else self._counted("oracle", attempt, None)

    def watch(self, attempt: int) -> TrialResult:
        recorder = self.recorder()
        trial = self._counted("oracle", attempt, recorder)
        self.note_change(recorder, is_whole=trial.outcome == "graded")
        return trial

    def recorder(self) -> Recorder:
        return Recorder(lambda number: self._path.with_suffix(f".{number}.layer"))

    def note_change(self, recorder: Recorder, *, is_whole: bool) -> None:
        steps, complete = tuple(recorder.layers), recorder.complete and is_whole
        empty = complete and not any(step.file for step in steps)
        sources = sources_of(read_change(step, self._path.parent, self.runner.site) for step in steps)
        self.journal = replace(self.journal, change=OracleChange(steps, complete, empty, sources))

    def nop(self, attempt: int) -> TrialResult:
        """Leaks are confirmed in this trial if possible, because a leak can explain why nop passes."""
        oracle = self.journal.trial("oracle")
        promising = self.options.audits and oracle and not fault_of(oracle, self.options.rule)
        return self._counted("nop", attempt, self.leak_probe() if promising else None)

    def as_shipped(self) -> Route:
        return replace(self.route, grading=shipped_plan(self.route, self.journal, self.grading))

    def leak_probe(self) -> Action | None:
        """None where the search is done already, or must wait for the oracle's change."""
        change = self.journal.change
        if self.journal.exposure is not None or change is None:
            return None
        try:
            search = LeakSearch(self.route, self.files, self.changes(), self.runner, self._store)
        except TaskError:  # the hook had to run again and failed, which the trial will show
            return None

        def probe(session: Session, step: Step) -> None:
            if self.journal.exposure is None:
                with contextlib.suppress(Unconfirmed):
                    seen = search.confirm(session.sandbox, step.agent_user)
                    self.journal = replace(self.journal, leaks=seen.findings(), exposure=seen)

        return probe

    def with_timeouts(self, route: Route) -> Route:
        """For trials that may well fail. A verifier that finds no server can wait out its own limit."""
        longest = max(
            trial.phases.get("verify", 0.0)
            for trial in self.journal.trials
            if trial.arm.endswith(("oracle", "nop"))
        )
        limit, settings = 2 * SHORTEST_TIMEOUT + 10 * longest, route.task.settings
        steps = tuple(
            replace(step, verifier=replace(step.verifier, timeout_sec=min(limit, step.verifier.timeout_sec)))
            for step in settings.steps
        )
        return replace(route, task=replace(route.task, settings=replace(settings, steps=steps)))
