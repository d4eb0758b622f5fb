"""wheelhouse: what each task installs, and what each image gets besides."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from r2e_release.pipeline.executors.executor import Executor
from r2e_release.pipeline.executors.jobs import WheelsJob
from r2e_release.pipeline.stages.task_jobs import TaskJobs
from r2e_release.pipeline.work.failure_store import Failure
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.pipeline.work.progress import Progress
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.text import some
from r2e_release.wheelhouse.wheel_set import WheelSet, with_wheels

#: (task id, architecture), or ("", image).
_Name = tuple[str, str]
_Result = WheelSet | InfrastructureError


@dataclass(frozen=True)
class Wheels:
    by_job: Mapping[str, WheelSet]  # for the lock
    by_image: Mapping[str, tuple[str, ...]]  # by `Image.file`


def _run(
    stage: str, wanted: Mapping[_Name, WheelsJob], jobs: TaskJobs, executor: Executor
) -> dict[_Name, _Result]:
    found = executor.results(
        stage, list(wanted.values()), tolerate_faults=jobs.config.validate.tolerates_faults
    )
    return dict(zip(wanted, found, strict=True))


def _shared_wheels(
    own: Mapping[_Name, WheelsJob], pips: Mapping[str, str], jobs: TaskJobs, executor: Executor
) -> tuple[dict[_Name, WheelsJob], dict[_Name, _Result]]:
    """For each image, the job that gives its wheels, and what that found."""
    giving = {name: jobs.leader(job, pips[name[1]]) for name, job in own.items()}
    results = _run("shared wheels", giving, jobs, executor) if giving else {}
    rest = {
        name: own[name]
        for name, found in results.items()
        if giving[name].key != own[name].key and not (isinstance(found, WheelSet) and jobs.fits_others(found))
    }
    return giving | rest, results | (_run("shared wheels", rest, jobs, executor) if rest else {})


def _warn_of_refusals(sets: Mapping[_Name, WheelSet], progress: Progress) -> None:
    """Notes, because warnings go into the release, and an address may be one of this site's."""
    pairs = sorted({(host, task_id) for (task_id, _), found in sets.items() for host in found.refused})
    by_host = map_reduce(pairs, lambda pair: pair[0], lambda pair: pair[1])
    for host, ids in sorted(by_host.items(), key=lambda item: -len(item[1])):
        progress.note(
            f"recording refused {host}, for {some(ids, 3)}; if you trust it, add it to downloads.allow"
        )


def require_locked(entries: Sequence[Entry], jobs: TaskJobs) -> None:
    """Call it before any of their wheels are searched."""
    routes = [route for entry in entries for route in entry.routes.values()]
    images = {image.file: image for route in routes for image in route.images.values()}
    wanted = itertools.chain(map(jobs.shared, images.values()), map(jobs.search, routes))
    if unlocked := [job.label for job in wanted if job and job.locked is None]:
        more = f" and {len(unlocked) - 1} more" if unlocked[1:] else ""
        jobs.lock.stale(f"it has no wheels for {unlocked[0]}{more}")


def wheelhouse(
    entries: Sequence[Entry], pips: Mapping[str, str], jobs: TaskJobs, executor: Executor
) -> tuple[list[Entry], Wheels]:
    """The entries with wheels and downloads in their routes. `pips` are by image."""
    routes = {
        (it.task.task_id, architecture): route for it in entries for architecture, route in it.routes.items()
    }
    images = {("", image.file): image for route in routes.values() for image in route.images.values()}
    wanted = {name: job for name, image in images.items() if (job := jobs.shared(image))}
    giving, results = _shared_wheels(wanted, pips, jobs, executor)
    searches = {}
    for name, route in routes.items():
        shared = [giving[it] for image in route.images.values() if (it := ("", image.file)) in giving]
        if job := jobs.search(route, shared):
            searches[name] = job
    results |= _run("wheelhouse", searches, jobs, executor)
    wanted |= searches
    sets = {name: result for name, result in results.items() if isinstance(result, WheelSet)}
    by_image = {file: wheels.wheels for (task_id, file), wheels in sets.items() if not task_id}
    for file in by_image:
        if failed := ", ".join(sets["", file].failed_online):
            executor.progress.warn(f"wheelhouse.requirements: {file} cannot install {failed}")

    _warn_of_refusals(sets, executor.progress)

    def settled(entry: Entry) -> Entry:
        task, routes, own = entry.task, {}, {}
        for architecture, route in entry.routes.items():
            shared = [("", image.file) for image in route.images.values()]
            for name in [(task.task_id, architecture), *shared]:
                if isinstance(fault := results.get(name), InfrastructureError) and not entry.decision.reason:
                    entry = entry.excluded_by(Failure.of(fault))
            own[architecture] = sets.get((task.task_id, architecture), WheelSet())
            others = [sets[name] for name in shared if name in sets]
            routes[architecture] = with_wheels(route, own[architecture], others)
        return replace(entry, routes=routes, wheels=own)

    return list(map(settled, entries)), Wheels(
        {wanted[name].key: one for name, one in sets.items()}, by_image
    )
