"""Mount points that a root filesystem lacks: made for one sandbox, and taken away again."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path


def resolve_inside(root: Path, path: str) -> Path:
    """Where `path` leads if `root` is `/`. No link or `..` leads out of it."""
    waiting, here, links = path.split("/")[::-1], root, 0
    while waiting:
        name = waiting.pop()
        if name == "..":
            here = here if here == root else here.parent
        elif (here / name).is_symlink() and name not in ("", "."):
            links += 1
            if links > 40:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = os.readlink(here / name)
            here = root if target.startswith("/") else here
            waiting += target.split("/")[::-1]
        else:
            here /= name
    return here


class Stubs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._made: list[str] = []

    def add(self, target: str, *, folder: bool = True) -> str:
        """See that `target` exists, and return its path in the sandbox with links resolved."""
        place = resolve_inside(self._root, target)
        for path in [*reversed(place.parents), place]:
            if self._root in path.parents and not os.path.lexists(path):
                with _same_times(path.parent):
                    if folder or path != place:
                        path.mkdir()
                    else:
                        path.touch()
                self._made.append(str(path.relative_to(self._root)))
        return os.path.normpath("/" + str(place.relative_to(self._root)))

    def remove(self) -> None:
        """Once nothing runs there. A folder in which something was put stays."""
        while self._made:
            path = self._root / self._made[-1]
            with contextlib.suppress(OSError):
                if resolve_inside(self._root, self._made[-1]) == path:  # not moved, with a link in its place
                    with _same_times(path.parent):
                        if path.is_dir():
                            path.rmdir()
                        elif not path.stat().st_size:
                            path.unlink()
            self._made.pop()


@contextlib.contextmanager
def _same_times(folder: Path) -> Iterator[None]:
    before = folder.stat()
    yield
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
