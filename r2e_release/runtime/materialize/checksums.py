"""SHA256SUMS: written as `sha256sum` writes it, and checked on every core."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.errors import GateError
from r2e_release.runtime.base.files import write_bytes
from r2e_release.runtime.base.integrity import learn_digest
from r2e_release.runtime.base.text import decode
from r2e_release.runtime.model import layout

_LINE = re.compile(r"(\\?)([0-9a-fA-F]{64}) [ *](.+)")
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_UNESCAPES = {escaped: plain for plain, escaped in _ESCAPES.items()}
#: What downloading a release and running Harbor in it leave at its top.
_LEFT_BY_USE = (".cache", ".huggingface", ".git", ".gitattributes", "jobs", "trials")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Problem:
    kind: str  # missing, changed, extra, unreadable, invalid or inconsistent
    path: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.path}" + (f" ({self.detail})" if self.detail else "")


def is_inside(path: str) -> bool:
    """Whether a relative POSIX path stays under the folder that it starts from."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def own_files(root: Path, prefix: str = "") -> Iterator[str]:
    """Every file and link under `root`, but for what the documented usage leaves there."""
    with os.scandir(root / prefix) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        path = prefix + entry.name
        if path in _LEFT_BY_USE or _is_left_by_use(entry.path):
            continue
        if entry.is_dir(follow_symlinks=False) and os.access(entry.path, os.R_OK | os.X_OK):
            yield from own_files(root, path + "/")
        else:
            yield path


def _is_left_by_use(path: str) -> bool:
    """Python's cache, a runtime folder, or a Harbor job under any name."""

    def has(name: str) -> bool:
        return os.path.exists(os.path.join(path, name))

    is_job = has("job.log") and has("config.json")
    return os.path.basename(path) == "__pycache__" or has(layout.RUNTIME_MARKER) or is_job


def hash_files(root: Path, paths: Iterable[str]) -> dict[str, str | OSError]:
    """Each file's SHA-256, or why it has none. The largest start first, so that the cores end together."""

    def size(path: str) -> int:
        return os.path.getsize(root / path) if os.path.isfile(root / path) else 0

    def digest(path: str) -> str | OSError:
        try:
            return learn_digest(root / path)
        except OSError as error:
            return error

    ordered = sorted(paths, key=size, reverse=True)
    with ThreadPoolExecutor(min(16, max(4, os.cpu_count() or 1))) as pool:
        return dict(zip(ordered, pool.map(digest, ordered)))


def write_checksums(root: Path, known: Mapping[str, str] | None = None) -> None:
    """List every other file. Those in `known` are not read again."""
    paths = sorted(set(own_files(root)) - {layout.CHECKSUMS})
    digests = {**hash_files(root, (path for path in paths if path not in (known or {}))), **(known or {})}
    lines = []
    for path in paths:
        digest = digests[path]
        if isinstance(digest, OSError):
            raise digest
        escaped = path.translate(str.maketrans(_ESCAPES))
        lines.append(("" if escaped == path else "\\") + f"{digest}  {escaped}\n")
    write_bytes(root / layout.CHECKSUMS, "".join(lines).encode())


def read_checksums(root: Path) -> dict[str, str]:
    """SHA-256 by path. Raises `OSError`, or `ValueError` for a damaged list."""
    digests = {}
    for number, line in enumerate(decode((root / layout.CHECKSUMS).read_bytes()).split("\n"), 1):
        if not line.strip():
            continue
        match = _LINE.fullmatch(line)
        if not match:
            raise ValueError(f"line {number} is not a checksum and a path")
        path = match[3].removeprefix("./")
        if match[1]:
            path = re.sub(r"\\[\\nr]", lambda escape: _UNESCAPES[escape[0]], path)
        if not is_inside(path):
            raise ValueError(f"line {number} names a path outside the folder")
        digests[path] = match[2].lower()
    if not digests:
        raise ValueError("it lists no file")
    return digests


def listed_files(root: Path) -> dict[str, str]:
    """Like `read_checksums`, but empty where the list is missing or damaged."""
    try:
        return read_checksums(root)
    except (OSError, ValueError):
        return {}


def check_checksums(root: Path, *, extras: bool = True, only: Callable[[str], bool] = bool) -> list[Problem]:
    """Every file that is missing, changed or extra, sorted by path. `only` chooses the files to read."""
    try:
        expected = read_checksums(root)
    except OSError as error:
        return [_unread(layout.CHECKSUMS, error)]
    except ValueError as error:
        return [Problem("invalid", layout.CHECKSUMS, str(error))]
    problems = []
    for path, digest in hash_files(root, filter(only, expected)).items():
        if isinstance(digest, OSError):
            problems.append(_unread(path, digest))
        elif digest != expected[path]:
            problems.append(Problem("changed", path, _how_changed(root / path)))
    if extras:
        listed = {*expected, layout.CHECKSUMS}
        problems += [Problem("extra", path) for path in own_files(root) if path not in listed]
    return sorted(problems, key=lambda problem: problem.path)


def require_intact(root: Path, only: Callable[[str], bool] = bool) -> None:
    """Raise `GateError` unless every listed file that `only` chooses is there, unchanged."""
    problems = check_checksums(root, extras=False, only=only)
    if problems:
        raise GateError(
            "\n  ".join([f"the release {root} is damaged:", *map(str, problems)]),
            hint="Download or copy these files again.",
        )


def _unread(path: str, error: OSError) -> Problem:
    if isinstance(error, (FileNotFoundError, NotADirectoryError, IsADirectoryError)):
        return Problem("missing", path)
    return Problem("unreadable", path, error.strerror or "")


def _how_changed(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        return "a Git LFS pointer stands in its place: run `git lfs pull`"
    return "" if start else "it is empty"
