"""Tar archives from elsewhere: one task in a parquet row, or many in a file. Nothing is unpacked to disk."""

from __future__ import annotations

import gzip
import io
import lzma
import sys
import tarfile
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from r2e_release.runtime.errors import InputError, TaskError
from r2e_release.runtime.taskfiles import TaskFile, TaskFiles
from r2e_release.tasks.members import Members, invalid, is_hidden, printable, task_folder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAX_HEADER_BYTES = 1 << 20
_MAX_PADDING_BYTES = 16 << 20
_DAMAGE = (
    tarfile.TarError,
    EOFError,
    OSError,
    zlib.error,
    zstd.ZstdError,
    lzma.LZMAError,
    ValueError,
    RecursionError,
)


class _Guarded:
    """A stream for `tarfile`, which would read a header of any size and take any damage for the end."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.allowed = _MAX_HEADER_BYTES
        self.last = b""
        self._stream = stream
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowed:
            raise tarfile.ReadError("a member's header is absurdly large")
        self.last = self._stream.read(size)
        return self.last


class _Archive:
    """The members of a tar, in order, in constant memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = _decompressed(stream)
        self._guarded = _Guarded(self._stream)
        self._tar = tarfile.TarFile(fileobj=cast(IO[bytes], self._guarded), encoding="utf-8")

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while member := self._tar.next():
            self._tar.members.clear()  # type: ignore[attr-defined]
            yield member
        if self._guarded.last != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short, or a member's header is damaged")
        for _ in range(_MAX_PADDING_BYTES >> 16):  # a compressed stream's checksum is at its end
            if not self._stream.read(1 << 16):
                break

    def read(self, member: tarfile.TarInfo) -> TaskFile:
        if member.issym():
            return TaskFile(member.linkname.encode(errors="surrogateescape"), kind="link")
        if member.isdir():
            return TaskFile(b"", kind="folder")
        if not member.isreg():
            raise invalid(f"{member.name:.200} is a device or a pipe, not a file")
        if member.issparse():
            self._guarded.allowed = _MAX_HEADER_BYTES + member.size
            data = cast(IO[bytes], self._tar.extractfile(member)).read()
            self._guarded.allowed = _MAX_HEADER_BYTES
        else:
            data = self._stream.read(member.size)
        if len(data) != member.size:
            raise tarfile.ReadError(f"it is cut short in {member.name:.200}")
        return TaskFile(data, member.mode)


def _decompressed(stream: IO[bytes]) -> IO[bytes]:
    magic = stream.read(6)
    stream.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream))
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        return cast(IO[bytes], zstd.ZstdFile(stream))
    return cast(IO[bytes], lzma.LZMAFile(stream)) if magic == b"\xfd7zXZ\0" else stream


def _clean(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def read_task_archive(data: bytes) -> TaskFiles:
    """The task in one `task_binary`. Raises `invalid-task`."""
    members = Members()
    try:
        archive = _Archive(io.BytesIO(data))
        for member in archive:
            if not member.islnk():
                members.add(members.admit(member.name, member.size), archive.read(member))
            elif not member.linkname.startswith("/") and (file := members.files.get(_clean(member.linkname))):
                members.add(members.admit(member.name, len(file.data)), file)
            else:
                raise invalid(f"the hard link {member.name:.200} leaves the task's folder")
    except _DAMAGE as error:
        raise invalid(f"task_binary is not a readable tar archive: {error}") from error
    top = next(iter(members.files), "").partition("/")[0]
    if f"{top}/task.toml" in members.files and all(path.partition("/")[0] == top for path in members.files):
        members.files = {path[len(top) + 1 :]: file for path, file in members.files.items() if path != top}
    return members.finish()


@dataclass(frozen=True)
class _Index:
    ends: dict[str, int]  # by a task's folder, the position of its last member
    linked: set[str]  # the members that hard links name


class TaskArchive:
    """A file of many tasks. Their members may come in any order, so a first pass finds where each ends."""

    def __init__(self, path: Path, subdirectory: str = "") -> None:
        self._path = path
        self._under = f"{subdirectory}/" if subdirectory else ""
        self._index: _Index | None = None

    def read(self, only: Container[str] | None) -> Iterator[tuple[str, TaskFiles | TaskError]]:
        try:
            self._index = self._index or self._make_index()
            with self._path.open("rb") as stream:
                yield from self._tasks(_Archive(stream), self._index, only)
        except _DAMAGE as error:
            raise InputError(
                f"{self._path} is not a readable tar archive: {error}",
                hint="A source file is parquet or tar (plain, gzip, zstd, xz). If it is, download it again.",
            ) from error

    def _make_index(self) -> _Index:
        ends, linked, roots = {}, set(), set()
        with self._path.open("rb") as stream:
            for position, member in enumerate(_Archive(stream)):
                name = _clean(member.name)
                ends[name if member.isdir() else name.rpartition("/")[0]] = position
                if member.islnk():
                    linked.add(_clean(member.linkname))
                root = task_folder(name) if name.startswith(self._under) and not member.isdir() else None
                if root is None or (not root and name != "task.toml"):
                    continue
                if not any(part != ".." and is_hidden(part) for part in root.split("/")):
                    roots.add(root)
        last: dict[str, int] = {}
        for folder, position in ends.items():
            if (root := _outermost(folder, roots)) is not None:
                last[root] = max(position, last.get(root, 0))
        return _Index(last, linked)

    def _tasks(
        self, archive: _Archive, index: _Index, only: Container[str] | None
    ) -> Iterator[tuple[str, TaskFiles | TaskError]]:
        unfinished: dict[str, Members | TaskError] = {}
        linked: dict[str, TaskFile] = {}
        for position, member in enumerate(archive):
            name = _clean(member.name)
            root = _outermost(name, index.ends)
            if root is None:
                continue
            task_id = printable(root.rpartition("/")[2] or self._path.name.partition(".t")[0])
            is_wanted = only is None or task_id in only
            if not is_wanted and name not in index.linked:
                continue
            members = unfinished.setdefault(root, Members()) if is_wanted else Members()
            try:
                file = linked.get(_clean(member.linkname)) if member.islnk() else None
                if member.name.startswith("/") or ".." in name.split("/") or (member.islnk() and not file):
                    raise invalid(f"the member {member.name:.200} leaves the task's folder")
                tally = members if isinstance(members, Members) else Members()
                if tally is members or name in index.linked:
                    path = tally.admit(name[len(root) :].lstrip("/"), len(file.data) if file else member.size)
                    file = file or archive.read(member)
                    if name in index.linked:
                        linked[name] = file
                    tally.add(path, file)
            except TaskError as error:
                unfinished[root] = error
            if is_wanted and position == index.ends[root]:
                yield task_id, _finished(unfinished.pop(root))


def _outermost(path: str, folders: Container[str]) -> str | None:
    """The first of `folders` on the way down to `path`."""
    parts = path.split("/")
    return next((at for depth in range(len(parts) + 1) if (at := "/".join(parts[:depth])) in folders), None)


def _finished(members: Members | TaskError) -> TaskFiles | TaskError:
    try:
        return members if isinstance(members, TaskError) else members.finish()
    except TaskError as error:
        return error
