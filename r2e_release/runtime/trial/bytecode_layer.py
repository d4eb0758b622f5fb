"""The bytecode that pytest compiles at its first start in an image, which each trial would compile anew.

Python and pytest use such a file only while its source is unchanged, so it changes nothing but the time.
"""

from __future__ import annotations

import stat
from pathlib import Path

from r2e_release.runtime.layers.changes import Change
from r2e_release.runtime.sandbox.sandbox import Sandbox

_FOLDER = "tmp/r2e-bytecode"
_START = f"mkdir -p /{_FOLDER} && cd /{_FOLDER} && echo 'def test(): pass' >test_it.py && python -m pytest -q"
_SECONDS = 300
#: With fewer files, stacking the layer would cost more than it saves.
_FEWEST = 30


def save_bytecode(sandbox: Sandbox, target: Path) -> str:
    """Write the layer. Returns its log, which is empty if the layer is not worth using."""
    sandbox.mark()
    ended = not sandbox.exec(["/bin/sh", "-c", _START], cwd="/", timeout=_SECONDS).timed_out
    compiled = {
        path: it
        for path, it in sandbox.changes().written.items()
        if ended and stat.S_ISREG(it[0]) and _is_bytecode(path) and not path.startswith(_FOLDER)
    }
    if len(compiled) < _FEWEST:
        target.touch()
        return ""
    sandbox.save_change(Change(compiled), target, {})
    return f"{len(compiled)} files"


def _is_bytecode(path: str) -> bool:
    return path.endswith(".pyc") and path.split("/")[-2:-1] == ["__pycache__"]
