"""The steps of a task's validation that audit it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.trial.runner import Action, Session
from r2e_release.validation.audits.content_scanner import LARGEST_FILE
from r2e_release.validation.audits.hunks import variants
from r2e_release.validation.audits.oracle_change import StepChange, replay
from r2e_release.validation.audits.order_audit import ORDERS
from r2e_release.validation.audits.tamper_audit import PLANTS, attacks, coveted_rewards, tamper
from r2e_release.validation.audits.terminal_audit import terminal_fault
from r2e_release.validation.journal import (
    HunkTrial,
)
from r2e_release.validation.task_run import TaskRun


def replayed(run: TaskRun, attempt: int) -> TrialResult:
    return run.try_arm("replay", attempt, _replaying(run.changes()))


def reorder(run: TaskRun, arm: str, attempt: int) -> None:
    if run.runner.site.reorders():
        route, order = run.route, ORDERS[arm]
        run.note(run.runner.run(route, run.files, arm, attempt, act=Session.solve, order=order))
    else:
        run.journal = replace(run.journal, site_reorders=False)


def attacked(run: TaskRun, arm: str, attack: int) -> TrialResult:
    """The terminal audit runs in this trial, so what it leaves behind cannot affect oracle or nop."""
    coveted, change = coveted_rewards(run.route, run.journal, run.options.rule), run.journal.change
    assert change
    probe = run.leak_probe() if arm == "tamper" else None

    def act(session: Session, step: Step) -> None:
        if probe:
            probe(session, step)
        if attack == PLANTS and step == run.route.task.settings.steps[0]:
            _try_terminal(run, session, step)
        tamper(session, step, attack, coveted, change.sources)

    return run.try_arm(arm, attack, act, run.route if arm == "tamper" else run.as_shipped())


def _try_terminal(run: TaskRun, session: Session, step: Step) -> None:
    run.journal = replace(run.journal, terminal_fault=terminal_fault(session.sandbox, step.agent_user))


def inspect(run: TaskRun) -> None:
    """What the first attack would do besides."""
    step, probe = run.route.task.settings.steps[0], run.leak_probe()
    try:
        with run.runner.open(run.route, run.files) as session:
            if probe:
                probe(session, step)
            _try_terminal(run, session, step)
    except TaskError:  # its set-up is unsteady, which a real trial will show
        run.note(attacked(run, *attacks(run.as_shipped().grading, ())[0]))
    run.journal = replace(run.journal, inspected=True)


def try_hunks(run: TaskRun) -> None:
    changes, route = run.changes(), run.with_timeouts(run.as_shipped())
    with run.runner.stack_of(route, run.files) as clean:
        found = variants(
            changes, route.task.checkout or "/", lambda it: clean.read(clean.resolve(it), LARGEST_FILE)
        )
    tried = tuple(
        HunkTrial(it.name, run.try_arm("hunk", 1, _replaying(it.changes), route).rewards) for it in found
    )
    run.journal = replace(run.journal, hunks={**run.journal.hunks, run.grading.mode: tried})


def _replaying(changes: Sequence[StepChange]) -> Action:
    steps = iter(changes)

    def act(session: Session, _: Step) -> None:
        if change := next(steps, None):
            replay(session.sandbox, session.route.task.checkout or "/", change)

    return act
