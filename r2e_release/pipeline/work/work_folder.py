"""The work folder: what each stage has finished, by the key of its inputs.

It holds no absolute path, so it can be moved, and takes no locks, so it can live on a shared filesystem.
"""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.files import PARTIAL_PREFIX, write_bytes, write_json
from r2e_release.runtime.base.integrity import damage, read_record, write_record
from r2e_release.runtime.base.versions import check_version
from r2e_release.runtime.model.route import Stores
from r2e_release.runtime.model.taskfiles import TaskFiles, from_tar

FORMAT_VERSION = 1
DEFAULT_NAME = "r2e-work"
_MARKER = "r2e-work.json"

T = TypeVar("T")


def check_format(data: Any, what: str, supported: int) -> None:
    """Refuse stored data that this version of the tool would misread."""
    if not check_version(data, what, supported):
        raise InputError(f"{what} has no format_version", hint="It is damaged. Restore it, or remove it.")


@dataclass(frozen=True)
class WorkFolder:
    root: Path

    @classmethod
    def create(cls, root: Path) -> WorkFolder:
        """Open `root`, making it first where it is missing or empty."""
        root.mkdir(parents=True, exist_ok=True)
        names = {name for name in os.listdir(root) if not name.startswith(PARTIAL_PREFIX)} - {"lost+found"}
        if not names:
            write_json(root / _MARKER, {"format_version": FORMAT_VERSION})
        elif not cls.is_one(root):
            raise InputError(
                f"{root} holds other files, so it is not used as a work folder",
                hint="Name a new or empty folder.",
            )
        return cls.open(root)

    @classmethod
    def open(cls, root: Path) -> WorkFolder:
        if not cls.is_one(root):
            raise InputError(
                f"{root} is not a work folder",
                hint="`r2e-release build` makes one. If it ran elsewhere, pass its work folder as --work.",
            )
        marker = read_record(root / _MARKER, dict)  # a node that loses power can leave a renamed file empty
        check_format(marker, f"the work folder {root}", FORMAT_VERSION)
        return cls(root.resolve())

    @staticmethod
    def is_one(root: Path) -> bool:
        return (root / _MARKER).is_file()

    @property
    def stores(self) -> Stores:
        """A layer that a wheel search left must not stand in for the offline hook of a release."""
        root = self.root
        return Stores(root / "images", root / "mirrors", root / "wheels", layer_scope=str(root))

    @property
    def source_cache(self) -> Path:
        return self.root / "source"

    @property
    def clones(self) -> Path:
        return self.root / "clones"

    @property
    def prepared(self) -> Path:
        """Caches that let a rebuild skip the static checks. Unlike results, any build may overwrite them."""
        return self.root / "prepared"

    @property
    def trials(self) -> Path:
        return self.root / "trials"

    @property
    def smokes(self) -> Path:
        return self.root / "smokes"

    @property
    def slurm(self) -> Path:
        return self.root / "slurm"

    def task_path(self, sha256: str) -> Path:
        return self.root / "tasks" / sha256[:2] / f"{sha256}.tar"

    def save_task(self, sha256: str, tar: bytes) -> None:
        path = self.task_path(sha256)
        if path.exists():
            if path.read_bytes() == tar:
                return
            self.note_damage(sha256)
        write_bytes(path, tar)

    def task_files(self, sha256: str) -> TaskFiles:
        path = self.task_path(sha256)
        tar = path.read_bytes()
        if hashlib.sha256(tar).hexdigest() != sha256:
            raise damage(path)
        return from_tar(tar)

    def note_damage(self, sha256: str) -> None:
        """Call before replacing a damaged task or image. Version 0.1.0 may have judged tasks by it."""
        write_bytes(self.root / "results" / "damaged" / sha256, b"")

    def once_damaged(self) -> set[str]:
        return {path.name for path in self.root.glob("results/damaged/*")}

    def result_path(self, kind: str, key: str) -> Path:
        return self.root / "results" / kind / key[:2] / f"{key}.json"

    def save_result(self, kind: str, key: str, value: object) -> None:
        write_record(self.result_path(kind, key), value)

    def result(self, kind: str, key: str, record: type[T]) -> T | None:
        return read_record(self.result_path(kind, key), record)
