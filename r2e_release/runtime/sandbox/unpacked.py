"""Images and layers unpacked once per node, for sites without FUSE.

Each user of a tree holds a shared flock on it. Whoever unpacks a new one evicts the oldest idle ones.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from r2e_release.runtime.sandbox import squash
from r2e_release.runtime.sandbox.scratch import lock, temporary

MOST_TREES = 48
_LOW_SHARE = 0.1  # below this share of free space, every idle tree goes


@contextlib.contextmanager
def unpacked(scratch: Path, file: Path) -> Iterator[Path]:
    tree = scratch / "unpacked" / squash.identity(file)
    tree.parent.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock(tree.with_suffix(".used"), fcntl.LOCK_SH))
        os.utime(tree.with_suffix(".used"))
        if not tree.exists():
            _unpack_once(scratch, file, tree)
        yield tree / "root"


def _unpack_once(scratch: Path, file: Path, tree: Path) -> None:
    descriptor = lock(tree.with_suffix(".making"), fcntl.LOCK_EX)
    try:
        if not tree.exists():
            room = shutil.disk_usage(scratch)
            tight = room.free < min(room.total * _LOW_SHARE, 20 << 30)
            evict(scratch, 0 if tight else MOST_TREES)
            with temporary(scratch) as folder:
                squash.unpack(file, folder / "root")
                folder.rename(tree)
    finally:
        tree.with_suffix(".making").unlink()
        os.close(descriptor)


def evict(scratch: Path, keep: int) -> None:
    """Remove the trees that nothing uses, but for the `keep` most recently used."""
    used = {}
    for path in (scratch / "unpacked").glob("*.used"):
        with contextlib.suppress(FileNotFoundError):
            used[path] = path.stat().st_mtime
    for path in sorted(used, key=used.__getitem__, reverse=True)[keep:]:
        with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as stack:
            stack.callback(os.close, lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
            with temporary(scratch) as folder, contextlib.suppress(FileNotFoundError):
                path.with_suffix("").rename(folder / "evicted")  # first, so that a kill leaves no half tree
            path.unlink()
