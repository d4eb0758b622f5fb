"""wheelhouse: what each task installs, and what each image gets besides."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.executors.executor import Executor
from r2e_release.pipeline.executors.jobs import WheelsJob
from r2e_release.pipeline.work.failure_store import Failure
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.pipeline.work.lock_session import Locking
from r2e_release.release.records.release_contents import ImageSource
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.records import key_of
from r2e_release.wheelhouse.wheel_set import WheelSet, join_wheels

#: (task id, architecture), or ("", image).
_Name = tuple[str, str]


@dataclass(frozen=True)
class Wheels:
    by_job: Mapping[str, WheelSet]  # for the lock
    by_image: Mapping[str, tuple[str, ...]]  # by `Image.file`


def _results(
    jobs: Mapping[_Name, WheelsJob], pips: Mapping[str, str], config: Config, executor: Executor
) -> dict[_Name, WheelSet | InfrastructureError]:
    """Of the images in which pip chooses alike, one finds the shared wheels for all."""

    def run(names: Sequence[_Name]) -> dict[_Name, WheelSet | InfrastructureError]:
        some, tolerate = [jobs[name] for name in names], config.validate.tolerates_faults
        return dict(zip(names, executor.results("wheelhouse", some, tolerate_faults=tolerate), strict=True))

    def kin(name: _Name) -> object:
        pip = not name[0] and pips.get(name[1])
        return (pip, key_of(jobs[name].locked)) if pip else name

    def fits_others(found: WheelSet | InfrastructureError) -> bool:
        """A wheel that was compiled in one image may need that image's libraries. The bridges' are pure."""
        is_sound = isinstance(found, WheelSet) and not found.failed_online
        return is_sound and not (
            isinstance(found, WheelSet) and found.built and config.wheelhouse.requirements
        )

    groups = map_reduce(jobs, kin).values()
    results = run([first for first, *_ in groups])
    for first, *others in groups:
        results |= dict.fromkeys(others if fits_others(results[first]) else (), results[first])
    return results | (run(rest) if (rest := [name for name in jobs if name not in results]) else {})


def wheelhouse(
    entries: Sequence[Entry],
    installing: Container[str],
    images: Sequence[ImageSource],
    config: Config,
    lock: Locking,
    executor: Executor,
) -> tuple[list[Entry], Wheels]:
    """The entries with wheels in their routes. Only the tasks in `installing` are searched for their own."""
    options = config.wheelhouse
    jobs: dict[_Name, WheelsJob] = {}
    for entry in entries:
        task = entry.task
        for architecture, route in entry.routes.items():
            if options.bridge or options.requirements:
                for image in route.images.values():
                    jobs["", image.file] = WheelsJob(image=image, options=options)
            if task.task_id in installing:
                jobs[task.task_id, architecture] = WheelsJob(image=route.image, route=route, options=options)
    jobs = {name: replace(job, locked=lock.held.wheel_set(job.key)) for name, job in jobs.items()}
    if unlocked := [job.label for job in jobs.values() if job.locked is None]:
        lock.stale(
            f"it has no wheels for {unlocked[0]}{f' and {len(unlocked) - 1} more' if unlocked[1:] else ''}"
        )

    results = _results(jobs, {source.image.file: source.pip for source in images}, config, executor)
    sets = {name: result for name, result in results.items() if isinstance(result, WheelSet)}
    by_image = {file: wheels.wheels for (task_id, file), wheels in sets.items() if not task_id}
    for file in by_image:
        if failed := ", ".join(sets["", file].failed_online):
            executor.progress.warn(f"wheelhouse.requirements: {file} cannot install {failed}")

    def settled(entry: Entry) -> Entry:
        task, routes, own = entry.task, {}, {}
        for architecture, route in entry.routes.items():
            shared = [("", image.file) for image in route.images.values()]
            for name in [(task.task_id, architecture), *shared]:
                if isinstance(fault := results.get(name), InfrastructureError) and not entry.decision.reason:
                    entry = entry.excluded_by(Failure.of(fault))
            own[architecture] = sets.get((task.task_id, architecture), WheelSet())
            wheels = join_wheels(task, own[architecture], [sets[name] for name in shared if name in sets])
            routes[architecture] = replace(route, wheels=wheels)
        return replace(entry, routes=routes, wheels=own)

    return list(map(settled, entries)), Wheels({jobs[name].key: one for name, one in sets.items()}, by_image)
