"""validate: both arms and the audits of every task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from more_itertools import map_reduce

from r2e_release.pipeline.executors.executor import Executor
from r2e_release.pipeline.executors.jobs import ValidateJob, with_logs
from r2e_release.pipeline.stages.task_jobs import TaskJobs
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.tasks.decision import Decision
from r2e_release.validation.audits.attack_sample import still_to_attack, with_presumptions
from r2e_release.validation.validation import Validation


def run_validations(executor: Executor, stage: str, jobs: Sequence[ValidateJob]) -> list[Validation]:
    tolerate = all(job.options.tolerates_faults for job in jobs)
    validations = []
    for job, result in zip(jobs, executor.results(stage, jobs, tolerate_faults=tolerate), strict=True):
        if not isinstance(result, Validation):
            task = job.route.task
            decision = Decision(task.task_id, task.repository, "excluded", "infrastructure", result.message)
            result = Validation(decision, job.route.image.architecture)
        validations.append(result)
    return validations


def validate(
    entries: Sequence[Entry], jobs: TaskJobs, executor: Executor
) -> tuple[list[Entry], Iterator[Validation]]:
    """The entries with their verdicts, and each route's evidence, whose logs are read on demand."""
    wanted = [jobs.validation(route, it.wheels[name]) for it in entries for name, route in it.routes.items()]
    validations = run_validations(executor, "validate", wanted)
    while places := list(still_to_attack(validations)):
        attacked = run_validations(executor, "attacks", [replace(wanted[at], attacks=True) for at in places])
        for at, validation in zip(places, attacked, strict=True):
            validations[at] = validation
    validations, routes = with_presumptions(validations), [job.route for job in wanted]
    by_task = map_reduce(validations, lambda validation: validation.decision.task_id)
    evidence = (with_logs(executor.work, *pair) for pair in zip(routes, validations, strict=True))
    return [entry.judged_by(by_task[entry.task.task_id]) for entry in entries], evidence
