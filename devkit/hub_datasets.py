"""A folder's rows, as its users get them from `datasets.load_dataset`."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_LOAD = """import datasets, pickle, sys
splits = datasets.load_dataset(*sys.argv[1:])
assert list(splits) == ["train"], list(splits)
sys.stdout.buffer.write(pickle.dumps(list(splits["train"])))"""


def load_rows(folder: Path, *configuration: str) -> list[dict[str, Any]]:
    """In a process of its own: the Hub's client reads HF_HUB_OFFLINE once, and then stays offline."""
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "HF_HOME": home, "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
        command = [sys.executable, "-c", _LOAD, str(folder), *configuration]
        rows: list[dict[str, Any]] = pickle.loads(subprocess.check_output(command, env=env))
    return rows
