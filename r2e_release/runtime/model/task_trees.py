"""A task's files as a folder, and copies of files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
from pathlib import Path

from r2e_release.runtime.model.taskfiles import TaskFile, TaskFiles

_FICLONE = 0x40049409


def copy_file(source: Path, target: Path, *, may_link: bool = False) -> None:
    """Content only, as a reflink where the filesystem has them. Only with `may_link`, else as a hard link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer, contextlib.suppress(OSError):
        fcntl.ioctl(writer, _FICLONE, reader.fileno())
        return
    if may_link:
        target.unlink()
        with contextlib.suppress(OSError):
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)


def write_tree(folder: Path, files: TaskFiles) -> None:
    """Fill a new or empty `folder`. Links come last, so that nothing is written through one."""
    folder.mkdir(parents=True, exist_ok=True)
    for parent in {os.path.dirname(path) for path in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for path, file in sorted(files.items(), key=lambda item: item[1].kind == "link"):
        target = folder / path
        if file.kind == "link":
            target.symlink_to(os.fsdecode(file.data))
            continue
        if file.kind == "folder":
            target.mkdir(exist_ok=True)
        else:
            target.write_bytes(file.data)
        target.chmod(file.mode)


def read_tree(folder: Path, prefix: str = "") -> dict[str, TaskFile]:
    files = {}
    for name in os.listdir(folder / prefix):
        path = prefix + name
        status = (folder / path).lstat()
        mode = status.st_mode & 0o777
        if stat.S_ISLNK(status.st_mode):
            files[path] = TaskFile(os.fsencode(os.readlink(folder / path)), mode, "link")
        elif stat.S_ISDIR(status.st_mode):
            files.update(read_tree(folder, path + "/") or {path: TaskFile(b"", mode, "folder")})
        else:
            files[path] = TaskFile((folder / path).read_bytes(), mode)
    return files
