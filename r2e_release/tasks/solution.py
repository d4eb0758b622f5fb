"""Solutions that are the fixed files themselves, as R2E-Gym's are."""

from __future__ import annotations

import posixpath

from r2e_release.runtime.taskfiles import TaskFiles, subtree
from r2e_release.runtime.text import decode

PATCHED_FILES = "solution/patched_files"
DELETED_FILES = "solution/deleted_files.txt"


def solution_files(files: TaskFiles) -> tuple[dict[str, bytes], tuple[str, ...]] | None:
    """The fixed contents and the deleted paths, by path in the repository. None for any other solution."""
    patched = {path: file.data for path, file in subtree(files, PATCHED_FILES).items() if file.kind == "file"}
    lines = decode(files[DELETED_FILES].data).split("\n") if DELETED_FILES in files else []
    deleted = tuple(posixpath.normpath(line.strip()) for line in lines if line.strip())
    return (patched, deleted) if patched or deleted else None
