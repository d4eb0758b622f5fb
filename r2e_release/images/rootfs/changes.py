"""What a step changed in a root filesystem, as one compressed layer."""

from __future__ import annotations

import os
import stat
import tarfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from r2e_release.images.rootfs.paths import FileProblem
from r2e_release.images.rootfs.unpacking import WHITEOUT, zstd

#: By path: mode, inode and the time of the last change, which no program can set.
Snapshot = dict[str, tuple[int, int, int]]

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Every relative path in the tree, a folder before what it holds. No link is followed."""
    pending = [""]
    while pending:
        folder = pending.pop()
        with os.scandir(f"{root}/{folder}") as entries:
            found = [(folder + entry.name, entry.stat(follow_symlinks=False)) for entry in entries]
        yield from found
        pending += (f"{path}/" for path, status in found if stat.S_ISDIR(status.st_mode))


def take_snapshot(root: Path) -> Snapshot:
    """Returns once the filesystem's clock has moved on, so that any later change gets a later time."""
    snapshot = {path: (status.st_mode, status.st_ino, status.st_ctime_ns) for path, status in walk(root)}
    os.utime(root)
    then = root.stat().st_ctime_ns
    while root.stat().st_ctime_ns == then:
        time.sleep(0.001)
        os.utime(root)
    return snapshot


def append_changes(root: Path, before: Snapshot, target: Path, forbidden: Sequence[bytes]) -> None:
    """Append a layer of what differs from `before` to `target`. No file may hold `forbidden` text."""
    now = {}
    for path, status in walk(root):
        if stat.S_IFMT(status.st_mode) in _TYPES:
            now[path] = status
        else:
            os.unlink(f"{root}/{path}")  # a socket: no layer can hold it, so no image may
    with (
        target.open("ab") as stream,
        zstd.ZstdFile(stream, "w", options={zstd.CompressionParameter.checksum_flag: 1}) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", format=tarfile.GNU_FORMAT, bufsize=1 << 18) as archive,
    ):
        for path in sorted(before.keys() - now.keys()):
            parent, slash, name = path.rpartition("/")
            if not parent or (parent in now and stat.S_ISDIR(now[parent].st_mode)):
                archive.addfile(tarfile.TarInfo(f"{parent}{slash}{WHITEOUT}{name}"))
        linked: dict[int, str] = {}
        for path, status in sorted(now.items()):
            if before.get(path) != (status.st_mode, status.st_ino, status.st_ctime_ns):
                _add(archive, root, path, status, linked, forbidden)


def _add(
    archive: tarfile.TarFile,
    root: Path,
    path: str,
    status: os.stat_result,
    linked: dict[int, str],
    forbidden: Sequence[bytes],
) -> None:
    if path.rpartition("/")[2].startswith(WHITEOUT):
        raise FileProblem(f"/{path}: no image can hold a name that starts with {WHITEOUT}")
    member = tarfile.TarInfo(path)
    member.type, member.mode = _TYPES[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
    member.mtime = max(0, int(status.st_mtime))
    if member.issym():
        member.linkname = os.readlink(f"{root}/{path}")
    elif member.isfile() and linked.setdefault(status.st_ino, path) != path:
        member.type, member.linkname = tarfile.LNKTYPE, linked[status.st_ino]
    if not member.isfile():
        archive.addfile(member)
        return
    member.size = status.st_size
    with open(f"{root}/{path}", "rb") as stream:
        if forbidden and _holds(stream, forbidden):
            raise FileProblem(f"it wrote a credential of this machine's proxy or package index to /{path}")
        stream.seek(0)
        archive.addfile(member, stream)


def _holds(stream: IO[bytes], texts: Sequence[bytes]) -> bool:
    overlap, window = max(map(len, texts)), b""
    while chunk := stream.read(1 << 20):
        window = window[-overlap:] + chunk
        if any(text in window for text in texts):
            return True
    return False
