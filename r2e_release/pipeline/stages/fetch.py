"""fetch: pinned commits and base images. It needs the network, but no user namespaces."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from r2e_release.images.bases import fetch_base, resolve_base
from r2e_release.mirrors.fetching import check_not_solved, fetch_commits
from r2e_release.pipeline.jobs import Failure
from r2e_release.pipeline.lock import LockedBase
from r2e_release.pipeline.state import Build
from r2e_release.runtime.errors import InfrastructureError, TaskError
from r2e_release.runtime.records import key_of
from r2e_release.runtime.route import TaskInfo
from r2e_release.tasks.model import Task

_DOWNLOADS_AT_ONCE = 4

T = TypeVar("T")


def base_name(architecture: str, reference: str) -> str:
    return f"{architecture} {reference}"


def fetch(build: Build) -> None:
    by_repository: dict[str, list[TaskInfo]] = defaultdict(list)
    by_base: dict[tuple[str, str], list[str]] = defaultdict(list)
    for task in build.candidates():
        if task.repository and task.base_commit:
            by_repository[task.repository.lower()].append(task)
        for architecture, plans in build.plans[task.task_id].items():
            for reference in {reference for plan in plans.values() for reference in plan.references}:
                by_base[architecture, reference].append(task.task_id)
    build.progress.stage("fetch", len(by_repository) + len(by_base))

    def mirror(tasks: list[TaskInfo]) -> dict[str, Failure]:
        failures = _retried(build, partial(_mirror, build, tasks))
        return {task.task_id: failures for task in tasks} if isinstance(failures, Failure) else failures

    def base(architecture: str, reference: str) -> dict[str, Failure]:
        failure = _retried(build, partial(_base, build, architecture, reference))
        return dict.fromkeys(by_base[architecture, reference], failure) if failure else {}

    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        futures = [(name, pool.submit(mirror, tasks)) for name, tasks in by_repository.items()]
        futures += [(f"{key[1]} ({key[0]})", pool.submit(base, *key)) for key in sorted(by_base)]
        for label, future in futures:  # in order, so that a task with two faults always gets the same reason
            failures = future.result()
            for task_id, failure in failures.items():
                build.exclude(task_id, failure)
            build.progress.advance(label, f"{len(failures)} excluded" if failures else "")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _retried(build: Build, work: Callable[[], T]) -> T | Failure:
    for number in range(build.config.validate.retries):
        try:
            return work()
        except InfrastructureError:
            time.sleep(min(30, 2**number))
    try:
        return work()
    except InfrastructureError as error:
        if not build.tolerates_faults:
            raise
        return Failure.of(error)


def _mirror(build: Build, tasks: list[TaskInfo]) -> dict[str, Failure]:
    """Fetch one repository's commits. Returns the tasks that cannot go on."""
    work, options = build.work, build.config.mirrors
    repository = tasks[0].repository or ""
    remote = next((url for name, url in options.remotes.items() if name.lower() == repository.lower()), "")
    # A commit that was missing is not asked for again, so that a moved work folder needs no network.
    # A local clone is asked again: that costs nothing, and its owner may have fetched the commit since.
    keys = {
        commit: key_of("commit", repository.lower(), commit, "" if os.path.isabs(remote) else remote)
        for commit in {task.base_commit or "" for task in tasks}
    }
    remembered = {} if os.path.exists(remote) else keys
    missing = {c: found for c, key in remembered.items() if (found := work.result("failures", key, Failure))}
    for commit, error in fetch_commits(
        work.stores.mirrors, repository, keys.keys() - missing, options
    ).items():
        missing[commit] = Failure.of(error)
        work.save_result("failures", keys[commit], missing[commit])
    failures = {}
    for task in tasks:
        if task.base_commit in missing:
            failures[task.task_id] = missing[task.base_commit]
            continue
        try:
            check_not_solved(work.stores.mirrors, Task(task, work.task_files(task.sha256)))
        except TaskError as error:
            failures[task.task_id] = Failure.of(error)
    return failures


def _base(build: Build, architecture: str, reference: str) -> Failure | None:
    """Lock and fetch one base image."""
    work, options, name = build.work, build.config.images, base_name(architecture, reference)
    stand_in = options.bases.get(reference, reference).replace("{arch}", architecture)
    asked = "file" if os.path.isabs(stand_in) else stand_in
    held = build.lock.held.bases.get(name)
    pin = held.pin if held and held.asked == asked else None
    key = key_of("base", name, asked, options.registry_mirrors)
    if asked != "file" and (failure := work.result("failures", key, Failure)):
        return failure
    try:
        if pin is None or (asked == "file" and os.path.exists(stand_in)):
            found = resolve_base(reference, architecture, options, work.stores.images)
            if found != pin:
                build.lock.stale(f"the base image {reference} is new or has changed")
            pin = found
        fetch_base(pin, options, work.stores.images)
    except TaskError as error:
        work.save_result("failures", key, Failure.of(error))
        return Failure.of(error)
    build.lock.used.bases[name] = LockedBase(asked, pin)
    return None
