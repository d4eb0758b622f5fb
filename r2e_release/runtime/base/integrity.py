"""Whether a cached file still has the bytes that were written. Nothing may decide a verdict before that."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.files import sha256_file, write_bytes
from r2e_release.runtime.base.records import dump, load
from r2e_release.runtime.base.turns import turn_at

T = TypeVar("T")

MEND_HINT = (
    "Run the build again, or for a runtime folder materialize_release.py. Both replace what is damaged."
)
_DIGEST_LINE = b'{"record_sha256": "%b",\n'


_passed: set[object] = set()


def _version(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def passes_once(path: Path, claim: str, test: Callable[[], bool]) -> bool:
    """Whether `test` confirms `claim` about a file. Once it has, only a changed file is read again."""
    try:
        check = (_version(path), claim)
        with turn_at(check):
            if check not in _passed and test():
                _passed.add(check)
        return check in _passed
    except FileNotFoundError:
        return False


def has_digest(path: Path, sha256: str) -> bool:
    """Whether the file is there, and its SHA-256 is `sha256` or starts with it."""
    return bool(sha256) and passes_once(path, sha256, lambda: sha256_file(path).startswith(sha256))


def learn_digest(path: Path) -> str:
    """The file's SHA-256, which `has_digest` then knows without reading it again."""
    version, digest = _version(path), sha256_file(path)
    _passed.add((version, digest))
    return digest


def damage(path: Path) -> InfrastructureError:
    return InfrastructureError(f"{path} is missing or damaged", hint=MEND_HINT)


def digest_path(path: Path) -> Path:
    """Where the digest of a file is kept whose name does not give it."""
    return path.with_suffix(".sha256")


def note_digest(private: Path, path: Path) -> None:
    """Call before the finished file `private` is renamed to `path`."""
    write_bytes(digest_path(path), learn_digest(private).encode())


def has_noted_digest(path: Path) -> bool:
    try:
        return has_digest(path, digest_path(path).read_text(encoding="ascii", errors="replace"))
    except FileNotFoundError:
        return False


def write_record(path: Path, record: object) -> None:
    """As JSON. The first line of an object holds the digest of the other lines."""
    opening, _, rest = (json.dumps(dump(record), indent=2) + "\n").encode().partition(b"\n")
    write_bytes(path, (_digest_line(rest) if opening == b"{" else opening + b"\n") + rest)


def read_record(path: Path, kind: type[T]) -> T | None:
    """None where it is missing or damaged. Version 0.1.0 wrote no digest: its records must fit their type."""
    try:
        data = path.read_bytes()
        return load(kind, json.loads(data), strict=not carries_digest(data))
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return None


def carries_digest(data: bytes) -> bool:
    """Whether these are the bytes that `write_record` wrote."""
    return data.startswith(_digest_line(data.partition(b"\n")[2]))


def _digest_line(rest: bytes) -> bytes:
    return _DIGEST_LINE % hashlib.sha256(rest).hexdigest().encode()
