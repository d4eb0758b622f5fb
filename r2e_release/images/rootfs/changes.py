"""What a step changed in a root filesystem, as one compressed layer."""

from __future__ import annotations

import os
import stat
import tarfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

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


def survey(root: Path) -> dict[str, os.stat_result]:
    """The tree as a step left it."""
    now = {}
    for path, status in walk(root):
        if stat.S_IFMT(status.st_mode) in _TYPES:
            now[path] = status
        else:
            os.unlink(f"{root}/{path}")  # a socket: no layer can hold it, so no image may
    return now


def changed_files(before: Snapshot, now: Mapping[str, os.stat_result]) -> list[str]:
    """One name of each regular file that is new or changed."""
    return list({it.st_ino: path for path, it in _changed(before, now) if stat.S_ISREG(it.st_mode)}.values())


def _changed(before: Snapshot, now: Mapping[str, os.stat_result]) -> list[tuple[str, os.stat_result]]:
    return sorted(
        (path, it) for path, it in now.items() if before.get(path) != (it.st_mode, it.st_ino, it.st_ctime_ns)
    )


def append_changes(root: Path, before: Snapshot, now: Mapping[str, os.stat_result], target: Path) -> None:
    """Append a layer of what differs from `before` to `target`."""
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
        for path, status in _changed(before, now):
            _add(archive, root, path, status, linked)


def _add(
    archive: tarfile.TarFile, root: Path, path: str, status: os.stat_result, linked: dict[int, str]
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
        archive.addfile(member, stream)
