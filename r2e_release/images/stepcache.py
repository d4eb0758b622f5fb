"""The step cache: one file for each RUN or download, with a line of JSON and then the step's layer.

A step may give other files each time it runs. So each result gets a random token, and later steps are filed
under that token: two builds that race can never mix one's first step with the other's second.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from r2e_release.images.rootfs.changes import Snapshot, append_changes
from r2e_release.images.rootfs.paths import FileProblem
from r2e_release.images.rootfs.unpacking import unpack
from r2e_release.runtime.errors import InfrastructureError
from r2e_release.runtime.files import publishing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StepResult:
    token: str
    log: str


def step_path(store: Path, key: str) -> Path:
    return store / "steps" / f"{key[:32]}.v{FORMAT_VERSION}"


def save_step(path: Path, root: Path, before: Snapshot, log: str, forbidden: Sequence[bytes]) -> StepResult:
    result = StepResult(os.urandom(16).hex(), log)
    with publishing(path) as private:
        private.write_text(json.dumps({"token": result.token, "log": log}) + "\n")
        append_changes(root, before, private, forbidden)
    return result


def replay_step(path: Path, root: Path) -> StepResult | None:
    """Apply a stored step to `root`. None where there is none."""
    try:
        stream = path.open("rb")
    except FileNotFoundError:
        return None
    with stream:
        try:
            result = StepResult(**json.loads(stream.readline()))
            start = stream.tell()
            stream.seek(0, os.SEEK_END)  # empties the buffer, so that the format can be told from a full one
            stream.seek(start)
            unpack(stream, root, whiteouts=True)
        except (ValueError, TypeError, FileProblem) as error:
            path.unlink(missing_ok=True)
            raise InfrastructureError(f"a cached build step was damaged, and is removed: {error}") from None
    return result
