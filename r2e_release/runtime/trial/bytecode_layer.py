"""The bytecode that pytest compiles at its first start in an image, which each trial would compile anew.

Python and pytest use such a file only while its source is unchanged, so it changes nothing but the time.
"""

from __future__ import annotations

import re
import stat
from collections.abc import Mapping
from pathlib import Path

from r2e_release.runtime.grading.witness import package_folders
from r2e_release.runtime.layers.changes import Change
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.sandbox_spec import DEFAULT_PATH
from r2e_release.runtime.sandbox.sandbox import Sandbox

_FOLDER = "tmp/r2e-bytecode"
_START = f"mkdir -p /{_FOLDER} && cd /{_FOLDER} && echo 'def test(): pass' >test_it.py && python -m pytest -q"
#: Never that of a checkout, which the image may hold at a later commit.
_INSTALLED = re.compile(r"(?:^|/)lib(?:64)?/python[\d.]*/(?:.*/)?__pycache__/[^/]+\.pyc$")
_SECONDS = 300
#: With fewer files, stacking the layer would cost more than it saves.
_FEWEST = 30


def has_pytest(image: Stack, env: Mapping[str, str]) -> bool:
    programs = (folder.strip("/") for folder in env.get("PATH", DEFAULT_PATH).split(":"))
    return any(image.kind(f"{folder}/_pytest") for folder in package_folders(image, programs))


def save_bytecode(sandbox: Sandbox, target: Path) -> str:
    """Write the layer. Returns its log, which is empty if the layer is not worth using."""
    sandbox.mark()
    ended = not sandbox.exec(["/bin/sh", "-c", _START], cwd="/", timeout=_SECONDS).timed_out
    compiled = {
        path: it
        for path, it in sandbox.changes().written.items()
        if ended and stat.S_ISREG(it[0]) and _INSTALLED.search(path)
    }
    sandbox.save_change(Change(compiled), target, {})
    return f"{len(compiled)} files" if len(compiled) >= _FEWEST else ""
