"""Name every content that a folder holds: in plain files, in archives and in git's object stores.

A content's name is the id that git gives it as a blob, so a pack's index and a loose object's file name say
what a repository holds, reachable or not. Nothing is run on it, git least of all: its settings can run code.
"""

from __future__ import annotations

import errno
import functools
import gzip
import hashlib
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from r2e_release.validation.audits.gitpacks import blobs_in_pack, ids_in_index

#: Larger files are taken to be data or programs, not answers or tests.
LARGEST_FILE = 8 << 20
SMALLEST_FILE = 16
GIT_OBJECT = "a git object"

_ARCHIVE_BYTES = 1 << 30  # read from one archive
_NESTED_BYTES = 256 << 20
_DEPTH = 3
_COMPILED = (".pyc", ".pyo", ".so", ".a", ".o", ".mo", ".class", ".rlib")
_ZIPS = (".whl", ".zip", ".egg", ".jar", ".pyz")
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".crate")
_LOOSE_OBJECT = re.compile(r"(?:^|/)objects/([0-9a-f]{2})/([0-9a-f]{38})$")
_PACK_INDEX = re.compile(r"\.idx$")
_MALFORMED = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RuntimeError,
)
_FILES_FAULT = (None, errno.EACCES, errno.EINVAL, errno.ENAMETOOLONG)  # any other is the machine's

Opener = Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Place:
    """Where a content is: a file of the sandbox, and the member of it if that is an archive."""

    path: str
    inside: str = ""

    def __str__(self) -> str:
        return f"{self.path} ({self.inside})" if self.inside else self.path


def content_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def is_searchable(name: str, size: int) -> bool:
    return SMALLEST_FILE <= size <= LARGEST_FILE and not name.endswith(_COMPILED)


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
    """With `sizes`, it reads no file of another size, which makes a search for a few contents cheap."""

    def __init__(self, sizes: Collection[int] | None = None) -> None:
        self._sizes = sizes

    def file(self, path: str, source: os.DirEntry[str] | Path) -> Iterator[tuple[str, Place]]:
        """The contents of the host's file `source`, which is `path` in the sandbox."""
        if path.endswith(_COMPILED) or (
            path.endswith(".pack") and os.path.lexists(f"{os.fspath(source)[:-5]}.idx")
        ):
            return
        for found, inside in self._contents(path, source.stat().st_size, lambda: open(source, "rb"), 0):  # noqa: SIM115
            # An index is only a list: what must be readable is its pack.
            yield found, Place(_PACK_INDEX.sub(".pack", path) if inside else path, inside)

    def data(self, path: str, data: bytes) -> Iterator[tuple[str, Place]]:
        for found, inside in self._contents(path, len(data), lambda: io.BytesIO(data), 0):
            yield found, Place(path, inside)

    def _contents(self, name: str, size: int, opener: Opener, depth: int) -> Iterator[tuple[str, str]]:
        """A damaged archive gives what could be read of it."""
        if loose := _LOOSE_OBJECT.search(name):
            yield loose[1] + loose[2], GIT_OBJECT
            return
        wanted = is_searchable(name, size) and (self._sizes is None or size in self._sizes)
        look_inside = self._reader(name) if depth < _DEPTH and (depth == 0 or size <= _NESTED_BYTES) else None
        if not (wanted or look_inside):
            return
        try:
            with opener() as opened:
                stream = opened
                if wanted or depth:
                    data = opened.read(size)
                    stream = io.BytesIO(data)
                    if wanted:
                        yield content_id(data), ""
                if look_inside:
                    yield from look_inside(stream, depth + 1)
        except OSError as error:
            if error.errno not in _FILES_FAULT:
                raise
        except _MALFORMED:
            pass

    def _reader(self, name: str) -> Callable[[IO[bytes], int], Iterator[tuple[str, str]]] | None:
        if name.endswith(_ZIPS):
            return self._zip
        if name.endswith(_TARS):
            return self._tar
        if name.endswith(".gz"):
            return self._gzip
        if name.endswith(".idx"):
            return lambda stream, _: ((found, GIT_OBJECT) for found in ids_in_index(stream))
        if name.endswith((".bundle", ".pack")):
            return lambda stream, _: ((found, GIT_OBJECT) for found in blobs_in_pack(stream))
        return None

    def _member(self, name: str, size: int, opener: Opener, depth: int) -> Iterator[tuple[str, str]]:
        for found, inside in self._contents(name, size, opener, depth):
            yield found, f"{name}: {inside}" if inside else name

    def _zip(self, stream: IO[bytes], depth: int) -> Iterator[tuple[str, str]]:
        left = _ARCHIVE_BYTES
        with zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                left -= min(member.file_size, LARGEST_FILE)
                if left < 0:
                    return
                opener = functools.partial(archive.open, member)
                yield from self._member(member.filename, member.file_size, opener, depth)

    def _tar(self, stream: IO[bytes], depth: int) -> Iterator[tuple[str, str]]:
        with tarfile.open(fileobj=stream, mode="r|*") as archive:
            for member in archive:
                if member.offset_data + member.size > _ARCHIVE_BYTES:
                    return
                if member.isfile():
                    opener = functools.partial(_open_member, archive, member)
                    yield from self._member(member.name, member.size, opener, depth)

    def _gzip(self, stream: IO[bytes], depth: int) -> Iterator[tuple[str, str]]:
        with gzip.open(stream) as unpacked:
            data = unpacked.read(LARGEST_FILE + 1)
        yield from self._member("gzip", len(data), lambda: io.BytesIO(data), depth)


def _open_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return archive.extractfile(member) or io.BytesIO()
