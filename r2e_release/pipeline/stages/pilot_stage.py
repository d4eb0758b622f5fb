"""pilot: a few tasks go all the way first, so that a fault of a whole group shows early."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from r2e_release.pipeline.executors.executor import Executor
from r2e_release.pipeline.executors.jobs import ValidateJob
from r2e_release.pipeline.executors.lookahead import Course
from r2e_release.pipeline.stages.task_jobs import TaskJobs
from r2e_release.pipeline.stages.validate_stage import run_validations
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.runtime.model.route import Route
from r2e_release.validation.pilot import run_pilot
from r2e_release.validation.validation import Validation


def pilot(entries: Sequence[Entry], pips: Mapping[str, str], jobs: TaskJobs, executor: Executor) -> None:
    """For entries whose routes have no wheels yet."""

    def validate(sample: Sequence[Route]) -> list[Validation]:
        ready: list[ValidateJob | None] = []

        def course(route: Route) -> Course[None]:
            ready.append((yield from jobs.to_validation(route, pips)))

        courses = list(map(course, sample))
        while searches := [job for it in courses if (job := next(it, None))]:
            executor.results("pilot", searches, tolerate_faults=jobs.config.validate.tolerates_faults)
        return run_validations(executor, "pilot", list(filter(None, ready)))

    for warning in run_pilot([route for entry in entries for route in entry.routes.values()], validate):
        executor.progress.warn(warning)
