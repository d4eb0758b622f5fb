"""fetch: pinned commits, clones and base images. It needs the network, but no user namespaces."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from r2e_release.images.bases.base_store import fetch_base, replacement_of, resolve_base
from r2e_release.images.bases.references import split_platform
from r2e_release.images.dockerfile.clones import ImageClone
from r2e_release.images.image_options import ImageOptions
from r2e_release.images.pins import BasePin
from r2e_release.mirrors.clone_store import fetch_clone
from r2e_release.mirrors.commits import check_not_solved, fetch_commits, held_commits
from r2e_release.mirrors.mirror_options import MirrorOptions
from r2e_release.mirrors.remotes import is_doubtful, remote_of
from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.stages.shipped_config import local_path
from r2e_release.pipeline.stages.task_clones import Plans
from r2e_release.pipeline.work.failure_store import RETRY_HINT, Failure, recall_failure, remember_failure
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.pipeline.work.lock import LockedBase
from r2e_release.pipeline.work.lock_session import Locking
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.release.write.hub_limits import mirror_warnings
from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.base.files import remove
from r2e_release.runtime.base.integrity import read_record, write_record
from r2e_release.runtime.base.pool import run_each
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.base.text import counted
from r2e_release.runtime.mirrors.mirror import mirror_path
from r2e_release.runtime.mirrors.mirror_checks import damaged_file
from r2e_release.runtime.model.route import TaskInfo
from r2e_release.tasks.task import Task

_DOWNLOADS_AT_ONCE = 4
#: A base image, why there is none, or the failures of one repository's tasks.
_Downloaded = LockedBase | Failure | dict[str, Failure]


@dataclass(frozen=True)
class _Unsolved:
    digests: tuple[str, ...] = ()  # of the tasks whose solution changes something


def base_name(architecture: str, reference: str) -> str:
    return f"{architecture} {reference}"


def fetch(
    entries: Sequence[Entry],
    plans: Mapping[str, Plans],
    config: Config,
    work: WorkFolder,
    lock: Locking,
    progress: Progress,
) -> tuple[list[Entry], dict[str, LockedBase]]:
    """The entries, and the base images by `base_name`."""
    by_repository: dict[str, list[TaskInfo]] = defaultdict(list)
    by_base: dict[tuple[str, str], list[TaskInfo]] = defaultdict(list)
    by_clone: dict[str, list[tuple[TaskInfo, ImageClone]]] = defaultdict(list)
    for task in (entry.task for entry in entries):
        if task.repository and task.mirrored_commit:
            by_repository[task.repository.lower()].append(task)
        for architecture, some in plans[task.task_id].items():
            for reference in {reference for plan in some.values() for reference in plan.references}:
                by_base[architecture, reference].append(task)
            for clone in (clone for plan in some.values() for clone in plan.clones):
                by_clone[clone.repository.lower()].append((task, clone))
    progress.stage("fetch", len(by_repository) + len(by_clone) + len(by_base))
    for warning in mirror_warnings([entry.task for entry in entries]):
        progress.warn(warning)

    downloads = {
        name: (tasks, partial(_mirror, tasks, config.mirrors, work, progress))
        for name, tasks in by_repository.items()
    }
    for name, uses in by_clone.items():
        downloads[f"{name} (cloned)"] = (
            [task for task, _ in uses],
            partial(_clone, uses, config.mirrors, work),
        )
    names = {}
    for (architecture, reference), tasks in sorted(by_base.items()):
        names[label := f"{reference} ({architecture})"] = base_name(architecture, reference)
        downloads[label] = tasks, partial(_base, architecture, reference, config.images, work, lock, progress)
    bases: dict[str, LockedBase] = {}
    failures: dict[str, Mapping[str, Failure]] = {label: {} for label in downloads}

    def ended(label: str, result: _Downloaded | InfrastructureError) -> None:
        if isinstance(result, InfrastructureError) and not config.validate.tolerates_faults:
            raise result
        if isinstance(result, LockedBase):
            bases[names[label]] = result
        elif isinstance(result, dict):
            failures[label] = result
        else:
            failures[label] = {task.task_id: Failure.of(result) for task in downloads[label][0]}
        progress.advance(label, f"{len(failures[label])} excluded" if failures[label] else "")

    retries = config.validate.retries
    run_each(lambda label: downloads[label][1](), downloads, ended, width=_DOWNLOADS_AT_ONCE, retries=retries)
    # A task with two failures gets that of the first download in the list, whichever ended first.
    first = {task_id: failure for some in reversed(failures.values()) for task_id, failure in some.items()}
    return [e.excluded_by(first[e.task.task_id]) if e.task.task_id in first else e for e in entries], bases


def _mirror(
    tasks: list[TaskInfo], options: MirrorOptions, work: WorkFolder, progress: Progress
) -> _Downloaded:
    """Fetch one repository's commits. Returns the tasks that cannot go on."""
    repository = tasks[0].repository or ""
    # The key covers all of `remotes`, because a submodule may be fetched from any entry.
    asked = key_of(
        options.history, {name: "" if local_path(url) else url for name, url in options.remotes.items()}
    )
    commits = {task.base_commit or "" for task in tasks}
    keys = {commit: key_of("commit", repository.lower(), commit, asked) for commit in commits}
    # A commit that was missing is not asked for again, so that a moved work folder needs no network.
    # A local clone is asked again: that costs nothing, and its owner may have fetched the commit since.
    clone = remote_of(repository, options.remotes).folder
    mirror = mirror_path(work.stores.mirrors, repository)
    if damaged := damaged_file(mirror):
        progress.note(f"{damaged} is damaged, so {repository} is fetched again")
        remove(mirror)
    held = held_commits(mirror, options.history)
    remembered = () if clone and clone.exists() else commits - held.keys()
    missing = {c: found for c in remembered if (found := recall_failure(work, keys[c]))}
    missing = {commit: found for commit, found in missing.items() if not is_doubtful(found.detail)}
    if missing:
        progress.note(
            f"{repository}: an earlier build could not get {counted(len(missing), 'commit')}; {RETRY_HINT}"
        )
    unavailable = fetch_commits(work.stores.mirrors, repository, commits - missing.keys(), options)
    for commit, error in unavailable.items():
        missing[commit] = remember_failure(work, keys[commit], error)
    if missing and clone and not clone.exists():
        progress.note(f"{repository}: {clone} is not here, so its missing commits stay missing")
    failures = {task.task_id: missing[task.base_commit] for task in tasks if task.base_commit in missing}
    # A task's digest covers its commit and its solution, so git need be asked about it only once.
    path = work.prepared / f"unsolved-{key_of(repository.lower())[:32]}.json"
    known = set((read_record(path, _Unsolved) or _Unsolved()).digests)
    for task in (task for task in tasks if task.task_id not in failures and task.sha256 not in known):
        try:
            check_not_solved(work.stores.mirrors, Task(task, work.task_files(task.sha256)))
        except TaskError as error:
            failures[task.task_id] = Failure.of(error)
    write_record(path, _Unsolved(tuple(t.sha256 for t in tasks if t.task_id not in failures)))
    return failures


def _clone(uses: list[tuple[TaskInfo, ImageClone]], options: MirrorOptions, work: WorkFolder) -> _Downloaded:
    """Fetch a repository that Dockerfiles clone. Only one that a task is about is sure to be needed."""
    repository = uses[0][1].repository
    names = {name for _, clone in uses for name in (*clone.commits, *clone.pull_requests)}
    submodules = any(clone.submodules for _, clone in uses)
    why_gone = fetch_clone(work.clones, repository, names, options, submodules=submodules)
    lost = (task for task, clone in uses if why_gone and task.cloned and task.checkout == clone.folder)
    return {task.task_id: Failure("commit-unavailable", f"{repository}: {why_gone}") for task in lost}


def _base(
    architecture: str,
    reference: str,
    options: ImageOptions,
    work: WorkFolder,
    lock: Locking,
    progress: Progress,
) -> _Downloaded:
    """Resolve and fetch one base image."""
    name = base_name(architecture, reference)
    bare, platform = split_platform(reference, architecture)
    stand_in = (replacement_of(bare, options) or reference).replace("{arch}", platform)
    asked = "file" if os.path.isabs(stand_in) else stand_in
    held = lock.held.bases.get(name)
    pin = held.pin if held and held.asked == asked else None
    key = key_of("base", name, asked, options.registry_mirrors)
    if asked != "file" and (failure := recall_failure(work, key)):
        progress.note(f"an earlier build could not get the base image {reference}; {RETRY_HINT}")
        return failure
    try:
        is_here = asked == "file" and os.path.exists(stand_in)
        if pin is None or is_here:
            resolve = partial(resolve_base, reference, architecture, options)
            found = _pin_once(stand_in, name, resolve, work) if is_here else resolve()
            if found != pin:
                lock.stale(f"the base image {reference} is new or has changed")
            pin = found
        elif asked == "file":
            progress.note(f"{stand_in} is not here, so {reference} is the file that the lock pins")
        fetch_base(pin, options, work.stores.images)
    except TaskError as error:
        return remember_failure(work, key, error)
    return LockedBase(asked, pin)


def _pin_once(file: str, name: str, resolve: Callable[[], BasePin], work: WorkFolder) -> BasePin:
    """A base's file can take gigabytes, so it is read again only after the kernel has noted a change."""
    status = os.stat(file)
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    path = work.prepared / f"base-{key_of(name, file, version)[:32]}.json"
    if not (pin := read_record(path, BasePin)):
        write_record(path, pin := resolve())
    return pin
