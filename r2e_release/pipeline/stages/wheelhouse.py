"""wheelhouse: what each task installs, and what each image gets besides."""

from __future__ import annotations

from dataclasses import replace

from r2e_release.pipeline.jobs import Failure, WheelsJob
from r2e_release.pipeline.state import Build
from r2e_release.runtime.errors import InfrastructureError
from r2e_release.wheelhouse.discovery import needs_wheels
from r2e_release.wheelhouse.record import WheelSet, join_wheels


def wheelhouse(build: Build) -> None:
    options, lock = build.config.wheelhouse, build.lock
    jobs: dict[tuple[str, str], WheelsJob] = {}  # by (task id, architecture), or by ("", image)
    for task in build.candidates():
        installs = needs_wheels(build.work.task_files(task.sha256))
        for architecture, route in build.entries[task.task_id].routes.items():
            if options.bridge or options.requirements:
                for image in route.images.values():
                    jobs["", image.file] = WheelsJob(image=image, options=options)
            if installs:
                jobs[task.task_id, architecture] = WheelsJob(image=route.image, route=route, options=options)
    jobs = {name: replace(job, locked=lock.held.wheel_set(job.key)) for name, job in jobs.items()}
    if unlocked := [job.label for job in jobs.values() if job.locked is None]:
        lock.stale(
            f"it has no wheels for {unlocked[0]}{f' and {len(unlocked) - 1} more' if unlocked[1:] else ''}"
        )

    found = build.executor.results("wheelhouse", list(jobs.values()), tolerate_faults=build.tolerates_faults)
    results = dict(zip(jobs, found, strict=True))
    sets = {name: result for name, result in results.items() if isinstance(result, WheelSet)}
    lock.used.add_wheels({jobs[name].key: wheels for name, wheels in sets.items()})
    build.image_wheels = {file: wheels.wheels for (task_id, file), wheels in sets.items() if not task_id}
    for file in build.image_wheels:
        if failed := ", ".join(sets["", file].failed_online):
            build.progress.warn(f"wheelhouse.requirements: {file} cannot install {failed}")

    for task in build.candidates():
        entry, routes, own = build.entries[task.task_id], {}, {}
        for architecture, route in entry.routes.items():
            shared = [("", image.file) for image in route.images.values()]
            for name in [(task.task_id, architecture), *shared]:
                if isinstance(fault := results.get(name), InfrastructureError):
                    build.exclude(task.task_id, Failure.of(fault))
            own[architecture] = sets.get((task.task_id, architecture), WheelSet())
            wheels = join_wheels(task, own[architecture], [sets[name] for name in shared if name in sets])
            routes[architecture] = replace(route, wheels=wheels)
        build.entries[task.task_id] = replace(build.entries[task.task_id], routes=routes, wheels=own)
