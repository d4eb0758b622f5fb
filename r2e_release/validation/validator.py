"""Run the trials that one task's decision still needs, and journal each as it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from r2e_release.runtime.base.errors import InfrastructureError, TaskError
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
from r2e_release.validation.agenda import arm_trials, has_replay, next_trial, shipped_plan
from r2e_release.validation.audits.attack_sample import verifier_digest
from r2e_release.validation.audits.content_scanner import LARGEST_FILE
from r2e_release.validation.audits.exposure import Exposure
from r2e_release.validation.audits.hunks import variants
from r2e_release.validation.audits.leaks import LeakSearch, Unconfirmed
from r2e_release.validation.audits.oracle_change import Recorder, StepChange, StepLayer, read_change, replay
from r2e_release.validation.audits.order_audit import ORDERS
from r2e_release.validation.audits.tamper_audit import PLANTS, attacks, coveted_rewards, sources_of, tamper
from r2e_release.validation.audits.terminal_audit import terminal_fault
from r2e_release.validation.decider import decide, merge_decisions
from r2e_release.validation.diagnosis import Hints, read_hints
from r2e_release.validation.grading_options import PLAIN, SHORTEST_TIMEOUT, GradingOptions
from r2e_release.validation.journal import (
    HunkTrial,
    Journal,
    OracleChange,
    Sealing,
    journal_path,
    read_journal,
    write_journal,
)
from r2e_release.validation.reliance import built_reliance, shown_reliance
from r2e_release.validation.sealing.first_plan import first_plan
from r2e_release.validation.sealing.plan_search import Found, find_plan
from r2e_release.validation.sealing.prober import Probe, Prober
from r2e_release.validation.sealing.short_proof import has_processes, prove_shortly
from r2e_release.validation.tallies import tally
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Validation
from r2e_release.validation.verdict import fault_of, judge
from r2e_release.wheelhouse.wheel_set import WheelSet

__all__ = ["Validation", "merge_decisions", "stored_validation", "validate_task"]


def validate_task(
    route: Route,
    files: TaskFiles,
    options: ValidateOptions,
    runner: Runner,
    store: Path,
    wheels: WheelSet | None = None,
    grading: GradingOptions = PLAIN,
    attack: bool = True,
) -> Validation:
    """Raises `InfrastructureError` for a fault of the machine. A later call goes on from that trial.

    Without `attack`, the tamper audit is left to other tasks.
    """
    run = _Run(route, files, options, grading, runner, store)
    try:
        while wanted := next_trial(route, run.journal, options, grading, attack):
            run.trial(*wanted)
            run.heed_users()
            if not next_trial(route, run.journal, options, grading, attack):
                run.drop_layers()
            write_journal(store, route, run.journal)
    except OSError as error:
        raise InfrastructureError(f"cannot validate {route.task.task_id}: {error}") from error
    return decide(route, run.journal, options, wheels, grading, attack)


def stored_validation(
    route: Route,
    options: ValidateOptions,
    store: Path,
    wheels: WheelSet | None = None,
    grading: GradingOptions = PLAIN,
    attack: bool = True,
) -> Validation | None:
    """What `validate_task` would return, if it would need no trial."""
    journal = read_journal(store, route)
    if next_trial(route, journal, options, grading, attack):
        return None
    return decide(route, journal, options, wheels, grading, attack)


class _Run:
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
        self._route, self._files, self._options = route, files, options
        self._grading, self._runner, self._store = grading, runner, store
        self._path = journal_path(store, route)
        self._route = replace(route, users=self.journal.users)
        if not (self.journal.trials or self.journal.is_unusual):
            self._begin(
                self.journal.users or first_users(route), self.journal.reliance or built_reliance(route)
            )
        elif self.journal.real_users != runner.has_real_users(self._route):  # begun on another kind of node
            self._begin(self.journal.users, self.journal.reliance)
        if not all(step.is_intact(self._path.parent) for step in self._layers):
            self.journal = replace(self.journal, change=None)

    def _begin(self, users: Users, reliance: str) -> None:
        """Forget all trials, and run them with these users."""
        self._route = replace(self._route, users=users)
        real = self._runner.has_real_users(self._route)
        hints, verifier = self.journal.hints, self.journal.verifier
        self.journal = Journal(
            hints=hints, verifier=verifier, users=users, real_users=real, reliance=reliance
        )

    def heed_users(self) -> None:
        """A task begins with one user. It begins again with more once its arms show that it needs them."""
        journal, arms = self.journal, arm_trials(self._route, self.journal, self._options)
        if journal.reliance or not arms or journal.trials[-1] not in arms:
            return
        reliance = shown_reliance(
            self._route, self._files, journal.trials[-1], self._options.rule, self._runner
        )
        if reliance and self._route.image.time and not journal.users:
            self._begin("needed", reliance)
        else:
            self.journal = replace(journal, reliance=reliance)

    @property
    def _layers(self) -> tuple[StepLayer, ...]:
        return self.journal.change.steps if self.journal.change else ()

    def _changes(self) -> list[StepChange]:
        """The oracle is watched once more where an earlier build has dropped its layers."""
        change = self.journal.change
        if change and change.complete and not (change.steps or change.empty):
            self._watch(1)
        return [read_change(step, self._path.parent, self._runner.site) for step in self._layers]

    def drop_layers(self) -> None:
        """A task that failed its arms keeps them, since other thresholds may let it through."""
        if self.journal.change and not judge(
            arm_trials(self._route, self.journal, self._options), self._options.rule, Hints()
        ):
            for name in filter(None, (step.file for step in self._layers)):
                remove(self._path.with_name(name))
            self.journal = replace(self.journal, change=replace(self.journal.change, steps=()))

    def trial(self, arm: str, attempt: int) -> None:
        if arm == "watch" and not self._route.task.has_solution:
            self.journal = replace(self.journal, change=OracleChange(empty=True))
        elif arm == "watch":
            self._watch(attempt)
        elif arm == "prove":
            self._prove()
        elif arm == "seal":
            self._seal()
        elif arm == "inspect":
            self._inspect()
        elif arm == "hunks":
            self._hunks()
        elif arm in ORDERS:
            self._reorder(arm, attempt)
        elif arm.endswith("tamper"):
            self._note(self._tamper(arm, attempt))
        else:
            self._note({"oracle": self._oracle, "nop": self._nop, "replay": self._replay}[arm](attempt))

    def _note(self, trial: TrialResult) -> None:
        profile = self.journal.profile
        if not (profile and profile.emulated):  # one emulated trial makes the evidence emulated
            profile = self._runner.site.profile(trial.architecture)
        self.journal = replace(self.journal, trials=(*self.journal.trials, trial), profile=profile)

    def _run(
        self, arm: str, attempt: int, act: Action | None = None, route: Route | None = None
    ) -> TrialResult:
        return self._runner.run(route or self._route, self._files, arm, attempt, act=act)

    def _counted(self, arm: str, attempt: int, act: Action | None) -> TrialResult:
        """A plain plan grades as none does, and also reads which tests passed."""
        if not self._options.audits:
            return self._run(arm, attempt, act)
        grades: list[Grade] = []
        route = replace(self._route, grading=self._route.grading or GradingPlan("plain"))
        trial = self._runner.run(route, self._files, arm, attempt, act=act, grades=grades)
        self._count(Probe(trial, grades))
        return trial

    def _count(self, run: Probe) -> None:
        if run.trial.attempt == 1:
            found = tally(run.grades, read_facts(self._files).graders)
            self.journal = replace(self.journal, tallies={**self.journal.tallies, run.trial.arm: found})

    def _oracle(self, attempt: int) -> TrialResult:
        is_watched = (self._options.audits or self._grading.sealed) and not self.journal.change
        return self._watch(attempt) if is_watched else self._counted("oracle", attempt, None)

    def _watch(self, attempt: int) -> TrialResult:
        recorder = self._recorder()
        trial = self._counted("oracle", attempt, recorder)
        self._note_change(recorder, is_whole=trial.outcome == "graded")
        return trial

    def _recorder(self) -> Recorder:
        return Recorder(lambda number: self._path.with_suffix(f".{number}.layer"))

    def _note_change(self, recorder: Recorder, *, is_whole: bool) -> None:
        steps, complete = tuple(recorder.layers), recorder.complete and is_whole
        empty = complete and not any(step.file for step in steps)
        sources = sources_of(read_change(step, self._path.parent, self._runner.site) for step in steps)
        self.journal = replace(self.journal, change=OracleChange(steps, complete, empty, sources))

    def _nop(self, attempt: int) -> TrialResult:
        """Leaks are confirmed in this trial if possible, because a leak can explain why nop passes."""
        oracle = self.journal.trial("oracle")
        promising = self._options.audits and oracle and not fault_of(oracle, self._options.rule)
        return self._counted("nop", attempt, self._leak_probe() if promising else None)

    def _replay(self, attempt: int) -> TrialResult:
        return self._run("replay", attempt, _replaying(self._changes()))

    def _reorder(self, arm: str, attempt: int) -> None:
        if self._runner.site.reorders():
            route, order = self._route, ORDERS[arm]
            self._note(self._runner.run(route, self._files, arm, attempt, act=Session.solve, order=order))
        else:
            self.journal = replace(self.journal, site_reorders=False)

    def _prove(self) -> None:
        """The solution runs once with no verifier, since the plan follows from its change."""
        route, recorder, before, found = self._route, self._recorder(), self.journal, None
        with contextlib.suppress(TaskError):
            with self._runner.open(route, self._files) as session:
                session.begin(step := route.task.settings.steps[0])
                recorder(session, step)
                is_serving = has_processes(session.sandbox)
            if not is_serving:
                self._note_change(recorder, is_whole=True)
                is_confined = recorder.confined and has_replay(route, self.journal)
                probe = Prober(route, self._files, self._runner)
                found = prove_shortly(self._strictest(), probe, is_confined=is_confined)
        if found and found.plan:
            self._note_sealing(found)
        else:
            self.journal = replace(before, is_unusual=True)
            if found:  # it is unsteady under sealing, which another try must not hide
                self._note_sealing(found)

    def _seal(self) -> None:
        probe = Prober(_with_timeouts(self._route, self.journal), self._files, self._runner)
        joins = self._runner.site.mode.namespaces
        try:
            self._note_sealing(find_plan(self._strictest(), probe, self._options.attempts, joins=joins))
        except TaskError as error:
            self._note_sealing(Found(None, why_not=f"set-up passed in both arms, then {error.detail}"))

    def _note_sealing(self, found: Found) -> None:
        options = self._options
        trials = tuple(trial for trial in self.journal.trials if not trial.arm.startswith("sealed-"))
        hunks = {mode: tried for mode, tried in self.journal.hunks.items() if mode != "sealed"}
        sealing = Sealing(options.rule, options.attempts, found.plan, found.why_not, found.stands_for)
        self.journal = replace(self.journal, trials=trials, sealing=sealing, hunks=hunks)
        for run in found.proof:
            self._note(run.trial)
            self._count(run)

    def _strictest(self) -> GradingPlan:
        route, files, runner, changes = self._route, self._files, self._runner, self._changes()
        if search := self._leak_probe():
            with runner.open(route, files) as session:
                search(session, route.task.settings.steps[0])
        # A plan of some kind is what gives a task with no hook a layer of its starting files.
        with runner.stack_of(replace(route, grading=GradingPlan("isolated")), files) as clean:
            exposure = self.journal.exposure or Exposure()
            return first_plan(route, files, self._options.rule, exposure, changes, clean)

    def _as_shipped(self) -> Route:
        return replace(self._route, grading=shipped_plan(self._route, self.journal, self._grading))

    def _tamper(self, arm: str, attack: int) -> TrialResult:
        """The terminal audit runs in this trial, so what it leaves behind cannot affect oracle or nop."""
        coveted, change = coveted_rewards(self._route, self.journal, self._options.rule), self.journal.change
        assert change
        probe = self._leak_probe() if arm == "tamper" else None

        def act(session: Session, step: Step) -> None:
            if probe:
                probe(session, step)
            if attack == PLANTS and step == self._route.task.settings.steps[0]:
                self._try_terminal(session, step)
            tamper(session, step, attack, coveted, change.sources)

        return self._run(arm, attack, act, self._route if arm == "tamper" else self._as_shipped())

    def _try_terminal(self, session: Session, step: Step) -> None:
        self.journal = replace(self.journal, terminal_fault=terminal_fault(session.sandbox, step.agent_user))

    def _inspect(self) -> None:
        """What the first attack would do besides."""
        step, probe = self._route.task.settings.steps[0], self._leak_probe()
        try:
            with self._runner.open(self._route, self._files) as session:
                if probe:
                    probe(session, step)
                self._try_terminal(session, step)
        except TaskError:  # its set-up is unsteady, which a real trial will show
            self._note(self._tamper(*attacks(self._as_shipped().grading, ())[0]))
        self.journal = replace(self.journal, inspected=True)

    def _hunks(self) -> None:
        changes, route = self._changes(), _with_timeouts(self._as_shipped(), self.journal)
        with self._runner.stack_of(route, self._files) as clean:
            found = variants(
                changes, route.task.checkout or "/", lambda it: clean.read(clean.resolve(it), LARGEST_FILE)
            )
        tried = tuple(
            HunkTrial(it.name, self._run("hunk", 1, _replaying(it.changes), route).rewards) for it in found
        )
        self.journal = replace(self.journal, hunks={**self.journal.hunks, self._grading.mode: tried})

    def _leak_probe(self) -> Action | None:
        """None where the search is done already, or must wait for the oracle's change."""
        change = self.journal.change
        if self.journal.exposure is not None or change is None:
            return None
        try:
            search = LeakSearch(self._route, self._files, self._changes(), self._runner, self._store)
        except TaskError:  # the hook had to run again and failed, which the trial will show
            return None

        def probe(session: Session, step: Step) -> None:
            if self.journal.exposure is None:
                with contextlib.suppress(Unconfirmed):
                    seen = search.confirm(session.sandbox, step.agent_user)
                    self.journal = replace(self.journal, leaks=seen.findings(), exposure=seen)

        return probe


def _replaying(changes: Sequence[StepChange]) -> Action:
    steps = iter(changes)

    def act(session: Session, _: Step) -> None:
        if change := next(steps, None):
            replay(session.sandbox, session.route.task.checkout or "/", change)

    return act


def _with_timeouts(route: Route, journal: Journal) -> Route:
    """For trials that may well fail. A verifier that finds no server can wait for all of its own limit."""
    longest = max(
        trial.phases.get("verify", 0.0) for trial in journal.trials if trial.arm.endswith(("oracle", "nop"))
    )
    limit, settings = 2 * SHORTEST_TIMEOUT + 10 * longest, route.task.settings
    steps = tuple(
        replace(step, verifier=replace(step.verifier, timeout_sec=min(limit, step.verifier.timeout_sec)))
        for step in settings.steps
    )
    return replace(route, task=replace(route.task, settings=replace(settings, steps=steps)))
