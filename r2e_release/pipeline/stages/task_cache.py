"""A cache of patched tasks and their image plans, so that a rebuild skips both steps for an unchanged task.

All tasks share one file, because clusters limit the number of files. A line is a key, a digest and JSON.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import r2e_release
from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.stages.task_clones import Plans
from r2e_release.pipeline.stages.task_plans import prepare_task
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base import records
from r2e_release.runtime.base.files import PARTIAL_PREFIX, publishing, sha256_file
from r2e_release.runtime.model.route import TaskInfo
from r2e_release.runtime.model.taskfiles import TaskFiles, to_tar
from r2e_release.tasks.select.selection import fingerprint
from r2e_release.tasks.task import Change
from r2e_release.validation.audits.attack_sample import verifier_digest
from r2e_release.wheelhouse.discovery import needs_wheels


@dataclass(frozen=True)
class Prepared:
    """All that the later stages need to know of a patched task, without its files."""

    info: TaskInfo
    changes: tuple[Change, ...]
    plans: Plans
    installs: bool  # whether it may install wheels
    verifier: str  # its `verifier_digest`


class TaskCache:
    """The tasks of one build. Their records hold long diffs, so they stay on disk and are read one by one."""

    def __init__(self, work: WorkFolder, config: Config) -> None:
        self._work, self._config, self._path = work, config, work.prepared / "tasks"
        # Dumped, because a key omits a record's defaults, and the default architecture is the host's.
        images = records.dump(config.images)
        mirrors = config.mirrors.history, config.mirrors.clones, sorted(config.mirrors.remotes)
        choices = mirrors, config.validate.without_solution, config.downloads.record
        self._options = records.key_of(_tool_digest(), choices, images).encode()
        # A private copy, because another build may replace the file at any time.
        self._lines = tempfile.TemporaryFile(dir=work.root, prefix=PARTIAL_PREFIX)  # noqa: SIM115
        if self._path.exists():
            with self._path.open("rb") as earlier:
                shutil.copyfileobj(earlier, self._lines)
            self._lines.write(b"\n")  # a damaged file may end inside a line
        self._lines.seek(0)
        self._known = {line[:64]: self._lines.tell() - len(line) for line in self._lines}
        self._offsets: dict[str, int] = {}  # by task

    def add(self, task_id: str, files: TaskFiles, scripted: tuple[Change, ...] = ()) -> None:
        """Have the patched task in the work folder. Raises `TaskError` for one that cannot be used.

        `files` are as `patch.script` left them, and `scripted` is what it changed.
        """
        key = _digest(self._options + fingerprint(task_id, files) + records.key_of(scripted).encode())
        if key in self._known and self._is_intact(self._line(self._known[key])):
            self._offsets[task_id] = self._known[key]
            return
        task, changes, plans = prepare_task(task_id, files, self._config)
        self._work.save_task(task.info.sha256, to_tar(task.files))
        verifier = verifier_digest(task.info, task.files)
        prepared = Prepared(task.info, scripted + changes, plans, needs_wheels(task.files), verifier)
        text = json.dumps(records.dump(prepared)).encode() + b"\n"
        self._offsets[task_id] = self._lines.seek(0, os.SEEK_END)
        self._lines.write(b" ".join([key, _digest(key + text), text]))

    def prepared(self, task_id: str) -> Prepared:
        return records.load(Prepared, _record(self._line(self._offsets[task_id])))

    def changes(self, task_id: str) -> tuple[Change, ...]:
        rows = _record(self._line(self._offsets[task_id]))["changes"]
        return tuple(records.load(Change, row) for row in rows)

    def save(self) -> None:
        """Keep the tasks of this build, and no others, for the next."""
        with publishing(self._path) as private, private.open("wb") as stream:
            stream.writelines(map(self._line, self._offsets.values()))

    def close(self) -> None:
        self._lines.close()

    def _line(self, offset: int) -> bytes:
        self._lines.seek(offset)
        return self._lines.readline()

    def _is_intact(self, line: bytes) -> bool:
        if line[64:130] != b" %b " % _digest(line[:64] + line[130:]):
            return False
        tar = self._work.task_path(sha256 := _record(line)["info"]["sha256"])
        return tar.is_file() and sha256_file(tar) == sha256


def _record(line: bytes) -> Any:
    return json.loads(line[130:])


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _tool_digest() -> str:
    """Of our own code and templates. The version number stays the same while they are worked on."""
    paths = sorted(Path(r2e_release.__file__).parent.rglob("*"))
    return records.key_of([sha256_file(p) for p in paths if p.is_file() and p.parent.name != "__pycache__"])
