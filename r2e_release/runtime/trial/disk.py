"""A command that fails on a full disk looks like any other failure. This tells the two apart."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

from r2e_release.runtime.errors import InfrastructureError

_FULL_BYTES = 4 << 20
_FULL_INODES = 16
# A program often deletes what it could not finish, so the disk need not be full any more. With this much
# room left, the words are more likely a test's own, such as one that writes to /dev/full.
_TIGHT_BYTES = 2 << 30
_TIGHT_INODES = 50_000
_QUOTA_PROBE = 256 << 20


def require_room(scratch: Path, output: str = "") -> None:
    """Raise where `scratch` is full, or where `output` shows that it was."""
    free = os.statvfs(scratch)
    complained = "No space left on device" in output
    least_bytes, least_inodes = (_TIGHT_BYTES, _TIGHT_INODES) if complained else (_FULL_BYTES, _FULL_INODES)
    if (
        (free.f_blocks and free.f_bavail * free.f_frsize < least_bytes)
        or (free.f_files and free.f_favail < least_inodes)
        or ("Disk quota exceeded" in output and not _within_quota(scratch))
    ):
        raise InfrastructureError(
            f"the scratch folder {scratch} ran out of space",
            hint="Free some, run fewer trials at once, or set R2E_RELEASE_SCRATCH to a larger local disk.",
        )


def _within_quota(scratch: Path) -> bool:
    """A quota does not show in the free space, so try it."""
    try:
        with tempfile.TemporaryFile(dir=scratch) as trial:
            os.posix_fallocate(trial.fileno(), 0, _QUOTA_PROBE)
    except OSError as error:
        return error.errno not in (errno.EDQUOT, errno.ENOSPC)
    return True
