"""Files that appear whole or not at all, and their hashes.

A writer finishes a private file and renames it, so a kill leaves no half file and losing a race is harmless.
Nothing here locks: that cannot be relied on over a shared filesystem.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from r2e_release.runtime.base.records import dump

PARTIAL_PREFIX = ".partial-"


def private_name(path: Path) -> Path:
    """An unused name beside `path`, which readers skip and `clean` removes."""
    return path.with_name(f"{PARTIAL_PREFIX}{os.urandom(8).hex()}")


@contextlib.contextmanager
def private_beside(path: Path) -> Iterator[Path]:
    """Yield a `private_name` in a folder that exists. What is still there afterwards is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    private = private_name(path)
    try:
        yield private
    finally:
        remove(private)


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a private path to make a file or a folder at; on success it becomes `path`.

    A file replaces an existing one. A folder gives way to an existing one, which is taken to be equal.
    """
    with private_beside(path) as private:
        yield private
        try:
            os.replace(private, path)
        except OSError:
            if not (private.is_dir() and path.is_dir()):
                raise


def write_bytes(path: Path, data: bytes) -> None:
    with publishing(path) as private:
        private.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(dump(value), indent=2) + "\n").encode())


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with publishing(path) as private, private.open("w", encoding="utf-8", newline="\n") as stream:
        for row in rows:
            stream.write(json.dumps(dump(row)) + "\n")


def read_json(path: Path) -> Any:
    with path.open("rb", buffering=0) as stream:  # a buffer costs one more call to a FUSE server
        return json.load(stream)


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Empty where the file is missing, damaged or something else."""
    try:
        data = read_json(path)
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def read_jsonl(path: Path) -> Iterator[Any]:
    with path.open("rb") as stream:
        yield from (json.loads(line) for line in stream if line.strip())


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as stream:
        # Large reads, because after each one a thread may have to wait for the interpreter's lock.
        buffer = memoryview(bytearray(min(os.fstat(stream.fileno()).st_size + 4096, 16 << 20)))
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def remove(path: Path) -> None:
    """Remove a file, a link or a tree, read-only folders included. A missing path is fine."""
    try:
        is_folder = stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return
    if not is_folder:
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
    with contextlib.suppress(FileNotFoundError):  # another process may be removing it too
        path.chmod(0o700)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                folder = os.path.join(parent, name)
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(path)
