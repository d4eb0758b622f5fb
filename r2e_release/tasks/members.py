"""Gather one task's files from an archive or a folder, refusing what is unsafe or past the limits."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import replace

from r2e_release.runtime.errors import TaskError
from r2e_release.runtime.taskfiles import TaskFile

MAX_TASK_BYTES = 512 << 20
MAX_MEMBERS = 50_000
MAX_PATH_BYTES = 1024

_MAX_LINK_HOPS = 40
_MARKERS = ("task.toml", "instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_READ_BY_NAME = ("test.sh", "solve.sh", "setup.sh", "Dockerfile", "instruction.md", "task.toml")


def invalid(detail: str) -> TaskError:
    return TaskError("invalid-task", printable(detail))


def printable(name: str) -> str:
    """A name that is not UTF-8, with its bytes spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_task(exists: Callable[[str], bool]) -> bool:
    """Whether a folder is meant as a task, even a broken one."""
    return any(exists(marker) for marker in _MARKERS)


def task_folder(path: str) -> str | None:
    """The folder that the file `path` shows to be a task."""
    marker = next((marker for marker in _MARKERS if f"/{path}".endswith(f"/{marker}")), None)
    return path[: -len(marker)].rstrip("/") if marker else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class Members:
    """`admit` each member before reading it, `add` it, then `finish`. Each raises `invalid-task`."""

    def __init__(self) -> None:
        self.files: dict[str, TaskFile] = {}
        self._count = 0
        self._size = 0

    def admit(self, name: str, size: int) -> str:
        """The member's path in the task, which is empty for the task's own folder."""
        self._spend(size)
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts:
            raise invalid(f"the member {name:.200} leaves the task's folder")
        if printable(name) != name or "\0" in name:
            raise invalid(f"the name {name:.200} is not UTF-8 text: rename it")
        if len(name.encode()) > MAX_PATH_BYTES or any(len(part.encode()) > 255 for part in parts):
            raise invalid(f"the path {name:.80}... is longer than {MAX_PATH_BYTES} bytes, or 255 in one part")
        return "/".join(parts)

    def add(self, path: str, file: TaskFile) -> None:
        name = path.rpartition("/")[2]
        if not path or name == ".DS_Store" or (name.startswith("._") and file.data.startswith(_APPLE_DOUBLE)):
            return
        if path.partition("/")[0] == ".git":
            return
        earlier = self.files.setdefault(path, file)
        if (earlier.kind, earlier.data) != (file.kind, file.data):
            raise invalid(f"{path} is there twice, with different contents")

    def finish(self) -> dict[str, TaskFile]:
        """The same files for a task however it was stored, and under whichever umask."""
        folders = _folders(self.files)
        for path in folders & self.files.keys():
            if (kind := self.files.pop(path).kind) != "folder":
                raise invalid(f"{path} is a {kind}, but other members lie under it")
        for path in [path for path, file in self.files.items() if file.kind == "link"]:
            self._settle_link(path, folders)
        usual = self.files["task.toml"].mode & 0o777 if "task.toml" in self.files else 0o644
        return {path: _with_plain_mode(file, usual) for path, file in sorted(self.files.items())}

    def _spend(self, size: int) -> None:
        self._count += 1
        self._size += size
        if self._count > MAX_MEMBERS:
            raise invalid(f"the task has more than the limit of {MAX_MEMBERS:,} files and folders")
        if self._size > MAX_TASK_BYTES or size < 0:
            raise invalid(f"the task is larger than the limit of {MAX_TASK_BYTES >> 20} MiB")

    def _resolve(self, link: str) -> str:
        """Where a link really leads, through any other links."""
        reached, waiting, hops = link.split("/")[:-1], link.split("/")[-1:], 0
        while waiting:
            part = waiting.pop()
            file = self.files.get("/".join([*reached, part]))
            if file and file.kind == "link":
                target, hops = file.data.decode(errors="surrogateescape"), hops + 1
                if target.startswith("/") or not target or "\0" in target:
                    break
                if hops > _MAX_LINK_HOPS:
                    raise invalid(f"the link {link} leads in a circle")
                waiting.extend(reversed(target.split("/")))
            elif part == "..":
                if not reached:
                    break
                reached.pop()
            elif part not in ("", "."):
                reached.append(part)
        else:
            return "/".join(reached)
        raise invalid(f"the link {link} leaves the task's folder: put a copy in its place")

    def _settle_link(self, link: str, folders: set[str]) -> None:
        """tests/, solution/ and environment/ each travel alone, so a link out of one becomes a copy."""
        target = self._resolve(link)
        if f"{link}/".startswith(f"{target}/") or not target:
            raise invalid(f"the link {link} leads in a circle")
        top = "/".join(link.split("/")[: 3 if link.startswith("steps/") else 1])
        if target.startswith(f"{top}/") and posixpath.basename(link) not in _READ_BY_NAME:
            return
        if target not in self.files and target not in folders:
            return
        del self.files[link]
        for path in [path for path in self.files if f"{path}/".startswith(f"{target}/")]:
            file = self.files[path]
            if file.kind == "link" and not f"{self._resolve(path)}/".startswith(f"{target}/"):
                file = self.files.get(self._resolve(path), file)
            self._spend(len(file.data))
            self.files[link + path[len(target) :]] = file
            if file.kind == "link":
                self._resolve(link + path[len(target) :])  # from its new place, it must still stay inside


def _folders(paths: Iterable[str]) -> set[str]:
    found = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


def _with_plain_mode(file: TaskFile, usual: int) -> TaskFile:
    """`usual` is task.toml's mode, which shows the umask. Any other mode was chosen, and stays."""
    mode = file.mode & 0o777 | 0o400
    if file.kind != "file":
        mode = 0o755 if file.kind == "folder" else 0o777
    elif mode & 0o666 == usual & 0o666:
        mode = 0o755 if mode & 0o100 else 0o644
    return file if mode == file.mode else replace(file, mode=mode)
