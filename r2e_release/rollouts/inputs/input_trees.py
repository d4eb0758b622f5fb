"""Folders and tar archives behind one interface, so that each layout is read by one piece of code."""

from __future__ import annotations

import contextlib
import os
import posixpath
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from r2e_release.archives.opener import DAMAGE, Tar, decompressed, zstd
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.text import counted

#: A file is parsed and scanned whole, in memory.
MAX_FILE_BYTES = 1 << 30


class Unreadable(Exception):
    """One file or folder is damaged or out of reach. That costs one rollout, never the run."""


@dataclass(frozen=True)
class Listing:
    folders: list[str]
    files: list[str]


@dataclass(frozen=True, slots=True)
class File:
    """A file or folder in an input. Its name is relative, with forward slashes; the top's is empty."""

    tree: Folder | Archive
    name: str = ""

    def __truediv__(self, name: str) -> File:
        return File(self.tree, posixpath.join(self.name, name))

    @property
    def parent(self) -> File:
        return File(self.tree, posixpath.dirname(self.name))

    def listing(self, *, links: bool = True) -> Listing:
        return self.tree.listing(self.name, links=links)

    def read(self) -> bytes:
        return self.tree.read(self.name)

    def modified(self) -> float | None:
        return self.tree.modified(self.name)

    def is_link(self) -> bool:
        return isinstance(self.tree, Folder) and self.tree.is_link(self.name)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Unreadable(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


class Folder:
    def __init__(self, root: Path, label: str) -> None:
        self.label = label
        self._root = os.path.realpath(root)

    def listing(self, folder: str, *, links: bool = True) -> Listing:
        path = os.path.join(self._root, folder)
        folders, files = [], []
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if entry.is_symlink() and not (links and self._leads_on(folder, entry.path)):
                        continue
                    if entry.is_dir():
                        folders.append(entry.name)
                    elif entry.is_file():
                        files.append(entry.name)
        except OSError as error:
            raise Unreadable(error.strerror) from error
        return Listing(sorted(folders), sorted(files))

    def _leads_on(self, folder: str, link: str) -> bool:
        """False for a link that is broken, or leads back to a folder on the way here."""
        if not os.path.isdir(link):
            return os.path.exists(link)
        target, parts = Path(link).resolve(), folder.split("/")
        passed = (Path(self._root, *parts[:count]).resolve() for count in range(len(parts) + 1))
        return not any(path.is_relative_to(target) for path in passed)

    def read(self, name: str) -> bytes:
        try:
            with open(os.path.join(self._root, name), "rb", buffering=0) as stream:
                _check_size(os.fstat(stream.fileno()).st_size)
                return stream.readall()
        except OSError as error:
            raise Unreadable(error.strerror) from error

    def modified(self, name: str) -> float | None:
        try:
            return os.stat(os.path.join(self._root, name)).st_mtime
        except OSError:
            return None

    def is_link(self, name: str) -> bool:
        return os.path.islink(os.path.join(self._root, name))


@dataclass(frozen=True, slots=True)
class _Member:
    offset: int
    length: int
    modified: float
    fault: str | None = None


class Archive:
    """A tar archive, read once.

    A compressed stream cannot be read out of order, and a rollout's files may lie far apart in it. So each
    member goes, compressed by itself, into one nameless temporary file.
    """

    def __init__(self, path: Path, label: str, spool: IO[bytes]) -> None:
        self.label = label
        #: Set when the archive ends before it should. The members before that point are still read.
        self.fault: str | None = None
        self._spool = spool
        self._members: dict[str, _Member] = {}
        self._folders: defaultdict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for name, member, data in self._contents(path):
            packed = zstd.compress(data, 1) if isinstance(data, bytes) else b""
            fault = data if isinstance(data, str) else None
            self._add(name, _Member(spool.tell(), len(packed), member.mtime, fault))
            spool.write(packed)
        spool.flush()
        if self.fault and not self._members:
            raise InputError(
                f"{path} is neither a folder nor a readable tar archive",
                hint="Name a Harbor job folder, a folder of <task>_<sample>.json files, or a tar of either.",
            )

    def _contents(self, path: Path) -> Iterator[tuple[str, tarfile.TarInfo, bytes | str]]:
        """Each regular member with its bytes, or with the reason why they cannot be had."""
        reading = None
        try:
            with path.open("rb") as stream:
                archive = Tar(decompressed(stream))
                for member in archive:
                    name = _member_name(member.name)
                    if member.islnk() and (first := self._members.get(_member_name(member.linkname))):
                        self._add(name, first)
                    elif member.isfile():
                        reading = name, member
                        try:
                            _check_size(member.size)
                            data: bytes | str = archive.read(member)
                        except Unreadable as error:
                            data = str(error)
                        reading = None
                        yield name, member, data
            if archive.has_more:
                raise tarfile.ReadError("members follow the end mark")
        except DAMAGE:
            self.fault = f"the archive is truncated or damaged after {counted(len(self._members), 'file')}"
            if reading:
                yield *reading, "truncated with its archive"

    def _add(self, name: str, member: _Member) -> None:
        self._members[name] = member
        folder, child = posixpath.split(name)
        self._folders[folder][1].add(child)
        while folder:
            folder, child = posixpath.split(folder)
            self._folders[folder][0].add(child)

    def listing(self, folder: str, *, links: bool = True) -> Listing:
        folders, files = self._folders.get(folder, ((), ()))
        return Listing(sorted(folders), sorted(files))

    def read(self, name: str) -> bytes:
        member = self._members.get(name)
        if member is None or member.fault:
            raise Unreadable(member.fault if member else "not in the archive")
        return zstd.decompress(os.pread(self._spool.fileno(), member.length, member.offset))

    def modified(self, name: str) -> float | None:
        return self._members[name].modified if name in self._members else None


def _member_name(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


@contextlib.contextmanager
def open_tree(path: Path, label: str) -> Iterator[Folder | Archive]:
    if not os.access(path, os.R_OK):
        reason = "permission denied" if os.path.exists(path) else "there is no such file or folder"
        raise InputError(f"cannot read {path}: {reason}", hint="Check the path and its permissions.")
    if path.is_dir():
        yield Folder(path, label)
        return
    with tempfile.TemporaryFile() as spool:
        yield Archive(path, label, spool)
