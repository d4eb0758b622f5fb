"""Mount points that a root filesystem lacks: made for one sandbox, and taken away again."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from r2e_release.runtime.base.links import follow, link_on_disk, resolve_inside
from r2e_release.runtime.layers.changes import OPAQUE


class Stubs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._made: list[str] = []

    def add(self, target: str, *, folder: bool = True) -> str:
        """See that `target` exists, and return its path in the sandbox with links resolved."""
        place = follow(target, functools.partial(link_on_disk, self._root))
        for name in itertools.accumulate(place.split("/"), os.path.join):
            if not os.path.lexists(path := f"{self._root}/{name}"):
                with _same_times(os.path.dirname(path)):
                    if folder or name != place:
                        os.mkdir(path)
                    else:
                        os.close(os.open(path, os.O_CREAT, 0o666))
                self._made.append(name)
        return f"/{place}"

    def remove(self, upper: Path | None = None) -> None:
        """Once nothing runs there; of an overlay, from its `upper`. A folder that holds something stays."""
        root = upper or self._root
        while self._made:
            path = root / self._made[-1]
            with contextlib.suppress(OSError):
                if resolve_inside(root, self._made[-1]) == path:  # not moved, with a link in its place
                    with _same_times(path.parent):
                        if path.is_dir():
                            if os.listdir(path) == [OPAQUE]:  # as fuse-overlayfs marks a new folder
                                (path / OPAQUE).unlink()
                            path.rmdir()
                        elif not path.stat().st_size:
                            path.unlink()
            self._made.pop()


@contextlib.contextmanager
def _same_times(folder: Path | str) -> Iterator[None]:
    before = os.stat(folder)
    yield
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
