"""Keep .pyc files as valid, or as stale, as they were, when every source gets one fixed time."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from r2e_release.images.rootfs.paths import FileProblem, Folder

_PYTHON_3_7, _PYTHON_2 = 3392, 20000  # the magic numbers at which the header changed


def restamp_bytecode(root: Path, paths: Iterable[str], time: int) -> None:
    """`paths` are the regular .pyc files under `root`."""
    tree = Folder(root)
    stamps: dict[int, tuple[str, int, bool]] = {}  # by inode, as hard links share one header
    for path in paths:
        with open(f"{root}/{path}", "rb") as stream:
            header, inode = stream.read(16), os.fstat(stream.fileno()).st_ino
        offset = _time_offset(header)
        if offset is not None and not stamps.get(inode, (path, 0, False))[2]:
            stamps[inode] = (path, offset, _source_time(tree, path) == header[offset : offset + 4])
    for path, offset, is_valid in stamps.values():
        with open(f"{root}/{path}", "r+b") as stream:
            stream.seek(offset)
            stream.write(struct.pack("<I", time if is_valid else 0))


def _time_offset(header: bytes) -> int | None:
    """None for what is not bytecode, or is checked by hash."""
    if len(header) < 16 or header[2:4] != b"\r\n":
        return None
    if not _PYTHON_3_7 <= int.from_bytes(header[:2], "little") < _PYTHON_2:
        return 4
    return None if header[4] & 1 else 8


def _source_time(tree: Folder, path: str) -> bytes | None:
    folder, _, name = path.rpartition("/")
    source = path[:-1]
    if folder.rpartition("/")[2] == "__pycache__":
        source = f"{folder}/../{name.partition('.')[0]}.py"
    try:
        return struct.pack("<I", int(tree.locate(source).lstat().st_mtime) & 0xFFFFFFFF)
    except (FileNotFoundError, NotADirectoryError, FileProblem):
        return None
