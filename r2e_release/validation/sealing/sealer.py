"""The steps of a task's validation that give it a grading plan."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.validation.agenda import has_replay
from r2e_release.validation.audits.exposure import Exposure
from r2e_release.validation.journal import (
    Sealing,
)
from r2e_release.validation.sealing.first_plan import first_plan
from r2e_release.validation.sealing.plan_search import Found, find_plan
from r2e_release.validation.sealing.prober import Prober
from r2e_release.validation.sealing.short_proof import has_processes, prove_shortly
from r2e_release.validation.task_run import TaskRun


def prove(run: TaskRun) -> None:
    """The solution runs once with no verifier, since the plan follows from its change."""
    route, recorder, before, found = run.route, run.recorder(), run.journal, None
    with contextlib.suppress(TaskError):
        with run.runner.open(route, run.files) as session:
            session.begin(step := route.task.settings.steps[0])
            recorder(session, step)
            is_serving = has_processes(session.sandbox)
        if not is_serving:
            run.note_change(recorder, is_whole=True)
            is_confined = recorder.confined and has_replay(route, run.journal)
            probe = Prober(route, run.files, run.runner)
            found = prove_shortly(_strictest(run), probe, is_confined=is_confined)
    if found and found.plan:
        _note_sealing(run, found)
    else:
        run.journal = replace(before, is_unusual=True)
        if found:  # it is unsteady under sealing, which another try must not hide
            _note_sealing(run, found)


def seal(run: TaskRun) -> None:
    probe = Prober(run.with_timeouts(run.route), run.files, run.runner)
    joins = run.runner.site.mode.namespaces
    try:
        _note_sealing(run, find_plan(_strictest(run), probe, run.options.attempts, joins=joins))
    except TaskError as error:
        _note_sealing(run, Found(None, why_not=f"set-up passed in both arms, then {error.detail}"))


def _note_sealing(run: TaskRun, found: Found) -> None:
    options = run.options
    trials = tuple(trial for trial in run.journal.trials if not trial.arm.startswith("sealed-"))
    hunks = {mode: tried for mode, tried in run.journal.hunks.items() if mode != "sealed"}
    sealing = Sealing(options.rule, options.attempts, found.plan, found.why_not, found.stands_for)
    run.journal = replace(run.journal, trials=trials, sealing=sealing, hunks=hunks)
    for probe in found.proof:
        run.note(probe.trial)
        run.count(probe)


def _strictest(run: TaskRun) -> GradingPlan:
    route, files, runner, changes = run.route, run.files, run.runner, run.changes()
    if search := run.leak_probe():
        with runner.open(route, files) as session:
            search(session, route.task.settings.steps[0])
    # A plan of some kind is what gives a task with no hook a layer of its starting files.
    with runner.stack_of(replace(route, grading=GradingPlan("isolated")), files) as clean:
        exposure = run.journal.exposure or Exposure()
        return first_plan(route, files, run.options.rule, exposure, changes, clean)
