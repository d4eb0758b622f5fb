"""Run the trials that one task's decision still needs, and journal each as it ends."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.trial.runner import Runner
from r2e_release.validation.agenda import next_trial
from r2e_release.validation.audits import audit_trials
from r2e_release.validation.audits.order_audit import ORDERS
from r2e_release.validation.decider import decide, merge_decisions
from r2e_release.validation.grading_options import PLAIN, GradingOptions
from r2e_release.validation.journal import (
    OracleChange,
    read_journal,
    write_journal,
)
from r2e_release.validation.sealing import sealer
from r2e_release.validation.task_run import TaskRun
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Validation
from r2e_release.wheelhouse.wheel_set import WheelSet

__all__ = ["Validation", "merge_decisions", "stored_validation", "validate_task"]

_STEPS = {
    "prove": sealer.prove,
    "seal": sealer.seal,
    "inspect": audit_trials.inspect,
    "hunks": audit_trials.try_hunks,
}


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
    run = TaskRun(route, files, options, grading, runner, store)
    try:
        while wanted := next_trial(route, run.journal, options, grading, attack):
            _take_step(run, *wanted)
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


def _take_step(run: TaskRun, arm: str, attempt: int) -> None:
    if arm == "watch" and not run.route.task.has_solution:
        run.journal = replace(run.journal, change=OracleChange(empty=True))
    elif arm == "watch":
        run.watch(attempt)
    elif arm in _STEPS:
        _STEPS[arm](run)
    elif arm in ORDERS:
        audit_trials.reorder(run, arm, attempt)
    elif arm.endswith("tamper"):
        run.note(audit_trials.attacked(run, arm, attempt))
    elif arm == "replay":
        run.note(audit_trials.replayed(run, attempt))
    else:
        run.note(run.oracle(attempt) if arm == "oracle" else run.nop(attempt))
