"""The images and layers that a keeper has borrowed: those in use, and a few idle ones."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.host import linux, squash
from r2e_release.runtime.sandbox.keeper import lender

MOST_IDLE = 24


@dataclass
class _Mounted:
    identity: str
    loan: socket.socket
    users: int = 0


class Mounts:
    def __init__(self, home: Path) -> None:
        """`home` is a temporary folder of scratch."""
        self._home = home
        self._mounted: dict[str, _Mounted] = {}  # by folder name, least recently used first

    def acquire(self, file: Path, program: Path, circle: str) -> str:
        """The name of the folder at which `file` is mounted. Keepers of one `circle` share that mount."""
        identity = squash.identity(file)
        name = next((name for name, entry in self._mounted.items() if entry.identity == identity), "")
        if name and not lender.is_served(self._home / name):
            self._drop(name)
        if name in self._mounted:
            entry = self._mounted.pop(name)
        else:
            name = os.urandom(6).hex()
            (self._home / name).mkdir()
            place = self._home.with_name(hashlib.sha256(f"{circle} {identity}".encode()).hexdigest()[:32])
            entry = _Mounted(identity, lender.borrow(place, file, program, self._home / name))
        entry.users += 1
        self._mounted[name] = entry
        return name

    def release(self, name: str) -> None:
        if name in self._mounted:
            self._mounted[name].users -= 1
        for idle in [name for name, entry in self._mounted.items() if not entry.users][:-MOST_IDLE]:
            self._drop(idle)

    def close(self) -> None:
        for name in list(self._mounted):
            self._drop(name)

    def _drop(self, name: str) -> None:
        with contextlib.suppress(OSError):
            linux.unmount(self._home / name)
            (self._home / name).rmdir()
        lender.give_back(self._mounted.pop(name).loan)
