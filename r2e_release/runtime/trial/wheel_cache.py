"""The bound on the wheels that a node keeps on its scratch."""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path

from r2e_release.runtime.base.sizes import GIB, size_setting
from r2e_release.runtime.host.scratch import by_last_use, evict_idle

LIMIT_VARIABLE = "R2E_RELEASE_WHEEL_LIMIT"
#: Version 0.1.0 keeps its views in another folder, and does not mark those in use.
VIEWS = "shown"
MOST_VIEWS = 1000
#: A view is made before the sandbox that locks it starts.
GRACE_SECONDS = 600.0
_DEFAULT_LIMIT = 10 * GIB  # or an eighth of the filesystem, where that is less


def trim(cache: Path) -> None:
    """Past the limit, remove the views that were idle for longest, and the wheels that only they held."""
    limit = size_setting(LIMIT_VARIABLE)
    if limit is None:
        limit = min(_DEFAULT_LIMIT, shutil.disk_usage(cache).total // 8 or _DEFAULT_LIMIT)
    views, size = by_last_use(cache / VIEWS), _size(cache, shown_only=False)
    for number, (last_use, used) in enumerate(views):
        if time.time() - last_use < GRACE_SECONDS or (size <= limit and len(views) - number <= MOST_VIEWS):
            break
        evict_idle(cache.parent, used)
        size = _size(cache, shown_only=True) if size > limit else size


def _size(cache: Path, *, shown_only: bool) -> int:
    """Of the wheels. With `shown_only`, those that no view links to are removed first."""
    size = 0
    for path in (cache / "files").glob("[0-9a-f]*"):
        with contextlib.suppress(FileNotFoundError):
            found = path.stat()
            if shown_only and found.st_nlink == 1 and time.time() - found.st_mtime >= GRACE_SECONDS:
                path.unlink()
            else:
                size += found.st_size
    return size
