"""A second try of the tasks that fail without their clone's later history, in images that keep it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from r2e_release.pipeline.executors.executor import Executor
from r2e_release.pipeline.stages.images_stage import images, pips_of
from r2e_release.pipeline.stages.task_clones import Plans, without_pruning
from r2e_release.pipeline.stages.task_jobs import TaskJobs
from r2e_release.pipeline.stages.validate_stage import validate
from r2e_release.pipeline.stages.wheelhouse_stage import Wheels, require_locked, wheelhouse
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.pipeline.work.lock import Lock
from r2e_release.release.records.release_contents import ImageSource
from r2e_release.validation.validation import Validation

#: The reasons that a lack of history can cause.
_DOUBTFUL = ("setup-failed", "oracle-failed", "no-reward", "timeout", "nop-passed")


@dataclass(frozen=True)
class Tried:
    """What the stages from images to validate have made."""

    entries: Sequence[Entry]
    images: Sequence[ImageSource]
    wheels: Wheels
    validations: Iterable[Validation]  # read once


def with_needed_history(
    first: Tried,
    plans: Mapping[str, Plans],
    used: Lock,
    jobs: TaskJobs,
    executor: Executor,
) -> Tried:
    """A task that is excluded both times keeps its first verdict."""
    left = [
        Entry(replace(entry.decision, decision="selected", reason=None, detail=""), entry.info)
        for entry in first.entries
        if entry.decision.reason in _DOUBTFUL and any(route.image.pruned for route in entry.routes.values())
    ]
    if not left:
        return first
    executor.progress.note(f"{len(left):,} failed without their clone's later history, and are tried with it")
    whole = {entry.task.task_id: without_pruning(plans[entry.task.task_id]) for entry in left}
    left, built = images(left, whole, used, jobs.config, executor, None, jobs.to_verdict)
    require_locked(left := _selected(left), jobs)
    left, wheels = wheelhouse(left, pips_of(built), jobs, executor)
    left, validations = validate(_selected(left), jobs, executor)
    kept = {entry.task.task_id: entry for entry in left if entry.decision.decision == "retained"}
    return Tried(
        [kept.get(entry.task.task_id, entry) for entry in first.entries],
        [*first.images, *built],
        Wheels({**first.wheels.by_job, **wheels.by_job}, {**first.wheels.by_image, **wheels.by_image}),
        itertools.chain(
            (found for found in first.validations if found.decision.task_id not in kept),
            (found for found in validations if found.decision.task_id in kept),
        ),
    )


def _selected(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.decision.decision == "selected"]
