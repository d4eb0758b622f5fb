"""Name every content that a folder holds: in plain files, in archives and in git's object stores.

A content's name is the id that git gives it as a blob, so a pack's index and a loose object's file name say
what a repository holds, reachable or not. Nothing is run on it, git least of all: its settings can run code.
"""

from __future__ import annotations

import errno
import functools
import io
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from r2e_release.archives.walker import Member, Walker
from r2e_release.mirrors.repository import content_id
from r2e_release.validation.audits.gitpacks import blobs_in_pack, ids_in_index
from r2e_release.validation.audits.pip_cache import download_in, is_cache_entry

#: Larger files are taken to be data or programs, not answers or tests.
LARGEST_FILE = 8 << 20
SMALLEST_FILE = 16
LARGEST_NESTED = 256 << 20  # of an archive that is read into memory
GIT_OBJECT = "a git object"

_ARCHIVE_BYTES = 1 << 30  # read from one archive
_DEPTH = 3
_COMPILED = (".pyc", ".pyo", ".so", ".a", ".o", ".mo", ".class", ".rlib")
_ZIPS = (".whl", ".zip", ".egg", ".jar", ".pyz")
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".crate")
_PACKS = (".bundle", ".pack")
_CONTAINERS = (*_ZIPS, *_TARS, *_PACKS, ".gz", ".idx")
_LOOSE_OBJECT = re.compile(r"(?:^|/)objects/([0-9a-f]{2})/([0-9a-f]{38})$")
_PACK_INDEX = re.compile(r"\.idx$")
_FILES_FAULT = (None, errno.EACCES, errno.EINVAL, errno.ENAMETOOLONG)  # any other is the machine's


@dataclass(frozen=True)
class Place:
    """Where a content is: a file of the sandbox, and the member of it if that is an archive."""

    path: str
    inside: str = ""

    @property
    def is_download(self) -> bool:
        """Then `path` is a URL."""
        return not self.path.startswith("/")

    def __str__(self) -> str:
        return f"{self.path} ({self.inside})" if self.inside else self.path


def is_searchable(name: str, size: int) -> bool:
    return SMALLEST_FILE <= size <= LARGEST_FILE and not name.endswith(_COMPILED)


def is_plain(path: str) -> bool:
    """Whether a file can hold no content but its own."""
    return not (path.endswith(_CONTAINERS) or is_cache_entry(path) or _LOOSE_OBJECT.search(path))


def files_under(root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each regular file, with its path as a sandbox sees it. No link is followed."""
    pending = [""]
    while pending:
        folder = pending.pop()
        try:
            entries = list(os.scandir(f"{root}{folder}"))
        except OSError as error:
            if error.errno not in _FILES_FAULT:
                raise
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending.append(f"{folder}/{entry.name}")
            elif entry.is_file(follow_symlinks=False):
                yield f"{folder}/{entry.name}", entry


class Scanner:
    """With `sizes`, it reads no file of another size, which makes a search for a few contents cheap.

    It also reads the files whose names have one of `endings`. With `keep`, `kept` has what it read, by id.
    """

    def __init__(
        self, sizes: Collection[int] | None = None, endings: tuple[str, ...] = (), *, keep: bool = False
    ) -> None:
        self.kept: dict[str, bytes] = {}
        self._sizes, self._endings, self._keep = sizes, endings, keep

    def file(self, path: str, source: os.DirEntry[str] | Path) -> Iterator[tuple[str, Place]]:
        """The contents of the host's file `source`, which is `path` in the sandbox."""
        if path.endswith(_COMPILED) or (
            path.endswith(".pack") and os.path.lexists(f"{os.fspath(source)[:-5]}.idx")
        ):
            return
        size = source.stat().st_size
        for found, inside in self._contents(path, size, lambda: open(source, "rb")):  # noqa: SIM115
            # An index is only a list: what must be readable is its pack.
            yield found, Place(_PACK_INDEX.sub(".pack", path) if inside else path, inside)

    def data(self, path: str, data: bytes) -> Iterator[tuple[str, Place]]:
        for found, inside in self._contents(path, len(data), lambda: io.BytesIO(data)):
            yield found, Place(path, inside)

    def download(self, url: str, size: int, opener: Callable[[], IO[bytes]]) -> Iterator[tuple[str, Place]]:
        """A URL need not say that it is an archive's, so each is also tried as one."""
        for name in (url,) if url.endswith(_CONTAINERS) else (url, f"{url}.tar"):
            yield from (
                (found, Place(url, inside))
                for found, inside in self._contents(name, size, opener)
                if inside or name == url
            )

    def _contents(self, path: str, size: int, opener: Callable[[], IO[bytes]]) -> list[tuple[str, str]]:
        """Images hold archives that are broken on purpose, so a damaged one gives what can be read of it."""
        found: list[tuple[str, str]] = []
        if is_cache_entry(path):
            # The name only has it opened as an archive. The walker tells which kind by its bytes.
            path, opener = f"{path}.tar", functools.partial(_open_download, opener)

        def visit(member: Member) -> bool:
            inside = [name for name in member.names if name]
            name, length = (inside[-1], member.size) if inside else (path, size)
            if member.is_layer:
                if name.endswith(_TARS):
                    return len(member.names) < 2 * _DEPTH
                data = member.stream.read(LARGEST_FILE + 1)
                if self._wants("", len(data)):
                    found.append((content_id(data), ": ".join([*inside, "gzip"])))
                return False
            in_git = ": ".join([*inside, GIT_OBJECT])
            if loose := _LOOSE_OBJECT.search(name):
                found.append((loose[1] + loose[2], in_git))
                return False
            data = member.stream.read(length) if self._wants(name, length) else b""
            if data:
                found.append((content_id(data), ": ".join(inside)))
                if self._keep:
                    self.kept[found[-1][0]] = data
            if len(inside) >= _DEPTH or (inside and length > LARGEST_NESTED):
                return False
            if name.endswith((".idx", *_PACKS)):
                read = ids_in_index if name.endswith(".idx") else blobs_in_pack
                found.extend((blob, in_git) for blob in read(io.BytesIO(data) if data else member.stream))
                return False
            return name.endswith(_CONTAINERS)

        try:
            Walker(visit, damaged=lambda *_: None, most_bytes=_ARCHIVE_BYTES).walk(opener)
        except OSError as error:
            if error.errno not in _FILES_FAULT:
                raise
        return found

    def _wants(self, name: str, size: int) -> bool:
        is_sought = self._sizes is None or size in self._sizes or name.endswith(self._endings)
        return is_sought and is_searchable(name, size)


def _open_download(opener: Callable[[], IO[bytes]]) -> IO[bytes]:
    with opener() as stream:
        return io.BytesIO(download_in(stream.read(LARGEST_NESTED)))
