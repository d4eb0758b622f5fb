"""What damage, `--retry-failed` and `--update-lock` take out of the work folder, so that it is done again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from r2e_release.mirrors.mirror_options import MirrorOptions
from r2e_release.pipeline.executors.jobs import ValidateJob
from r2e_release.pipeline.work.failure_store import forget_failures
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.errors import GateError
from r2e_release.runtime.base.files import remove, write_bytes
from r2e_release.runtime.base.integrity import carries_digest
from r2e_release.runtime.model.route import Route
from r2e_release.validation.journal import journal_path, read_journal, remove_journal, write_journal
from r2e_release.validation.site_limits import met_site_limit

#: A loaded or emulated node can cause these in a sound task.
_DOUBTFUL = ("setup-failed", "timeout", "flaky")


def forget_doubtful_trials(work: WorkFolder, jobs: Iterable[ValidateJob]) -> None:
    for job in jobs:
        found = job.result(work)
        reason = found.decision.reason if found else None
        if (
            reason in _DOUBTFUL
            or (found and met_site_limit(found.decision.detail))
            or (found and "needs-users" in found.decision.findings and not found.real_users)
            or (reason and _is_unchecked(work, job.route))
            or read_journal(work.trials, job.route).audit_cut_short
        ):
            remove_journal(work.trials, job.route)
        elif found and "unsealed" in found.decision.findings:  # another node may seal it
            write_journal(work.trials, job.route, replace(read_journal(work.trials, job.route), sealing=None))


def forget_trials_on_damage(work: WorkFolder, routes: Iterable[Route]) -> None:
    """A mended task or image keeps its digest, so trials on the damaged one would still count."""
    damaged = work.once_damaged()
    for route in routes:
        digests = {route.task.sha256, *(image.sha256 for image in route.images.values())}
        if digests & damaged and _is_unchecked(work, route):
            remove_journal(work.trials, route)


def _is_unchecked(work: WorkFolder, route: Route) -> bool:
    """Whether the journal is from version 0.1.0, which ran trials without checking their files."""
    path = journal_path(work.trials, route)
    return path.exists() and not carries_digest(path.read_bytes())


@contextlib.contextmanager
def lock_update(work: WorkFolder, wanted: bool, mirrors: MirrorOptions, progress: Progress) -> Iterator[None]:
    """Forget failures and wheel sets. A mark keeps an interrupted update from forgetting them again."""
    mark = work.root / "results" / "updating-lock"
    if not wanted:
        remove(mark)
    elif mark.exists():
        progress.note(f"going on with an unfinished --update-lock; to start it anew, delete {mark}")
    else:
        forget_failures(work, mirrors)
        remove(work.root / "results" / "wheels")
        write_bytes(mark, b"")
    try:
        yield
    except GateError:
        remove(mark)
        raise
    remove(mark)
