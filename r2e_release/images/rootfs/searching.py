"""Look for texts in files of a root filesystem. Compressed files are not opened."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from r2e_release.images.rootfs.paths import FileProblem

_CHUNK = 1 << 18


def search(root: Path, paths: Iterable[str], forbidden: Sequence[bytes], marks: Sequence[bytes]) -> list[str]:
    """The files that hold one of `marks`, other than inside a longer name. None may hold `forbidden` text."""
    if not (forbidden or marks):
        return []
    overlap, found = max(map(len, (*forbidden, *marks))) + 1, []
    patterns = [_whole(mark) for mark in marks]
    for path in paths:
        with open(f"{root}/{path}", "rb", buffering=0) as stream:
            tail, marked, more = b"\n", False, True
            while more:
                more = bool(chunk := stream.read(_CHUNK))
                window = tail + (chunk or b"\n")
                if any(text in window for text in forbidden):
                    raise FileProblem(
                        f"it wrote a credential of this machine's proxy or package index to /{path}"
                    )
                marked = marked or any(
                    mark in window and pattern.search(window, 1)
                    for mark, pattern in zip(marks, patterns, strict=True)
                )
                tail = window[-overlap:]
        if marked:
            found.append(path)
    return found


def _whole(mark: bytes) -> re.Pattern[bytes]:
    text = re.escape(mark)
    before = rb"(?<![\w.-]%b)" % text if mark[:1].isalnum() else b""
    return re.compile(text + before + rb"(?=[^\w-])")
