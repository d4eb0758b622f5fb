"""Faults of the machine that a command would only show as a failure of its own.

Once seen, a fault stays: what the sandbox holds can no longer be trusted.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

from r2e_release.runtime.errors import InfrastructureError
from r2e_release.runtime.sandbox.memory import MemoryWatch
from r2e_release.runtime.sandbox.scratch import SCRATCH_HINT, require_room

_WATCH_SECONDS = 0.04
_FULL_WORDS = (b"No space left on device", b"Disk quota exceeded")
_PROBE_BYTES = 256 << 20


class Health:
    def __init__(self, written: Path, scratch: Path, mounts: Sequence[Path], memory: MemoryWatch) -> None:
        """`written` is on the disk that takes the sandbox's writes. `mounts` are its FUSE mounts."""
        self._written = written
        self._scratch = scratch
        self._mounts = mounts
        self._memory = memory
        self._fault: InfrastructureError | None = None
        self._watched = time.monotonic()

    def watch(self) -> bool:
        """Whether all is well while a command runs: it may fill the disk, and clean up before it ends."""
        if time.monotonic() - self._watched > _WATCH_SECONDS:
            try:
                self.check()
            except InfrastructureError as fault:
                self._fault = fault
        return not self._fault

    def check(self) -> None:
        self._look_at_disk()
        if not self._fault and self._memory.ran_out():
            self._fault = InfrastructureError(
                "the job or the node ran out of memory, and the kernel killed a process",
                hint="Run fewer trials at once, or ask for more memory.",
            )
        if self._fault:
            raise InfrastructureError(self._fault.message, hint=self._fault.hint)
        self.check_mounts()

    def check_mounts(self) -> None:
        for mount in self._mounts:
            try:
                os.statvfs(mount)  # never answered from the kernel's cache
            except OSError as error:
                raise InfrastructureError(
                    f"the mount of the sandbox's image failed: {error.strerror}"
                ) from error

    def check_output(self, *outputs: bytes) -> None:
        """A quota, or a disk that was full for an instant, shows only in what a command says.

        Those words alone prove nothing, so they count only if the disk is short of room even now.
        """
        if any(words in output for output in outputs for words in _FULL_WORDS) and not self._has_room():
            self._fault = InfrastructureError(
                "the scratch disk is full, or over its quota", hint=SCRATCH_HINT
            )
            self.check()

    def _has_room(self) -> bool:
        room = os.statvfs(self._written)
        if (room.f_files and room.f_favail < 10_000) or (0 < room.f_bavail * room.f_frsize < _PROBE_BYTES):
            return False
        probe = self._scratch / "run" / os.urandom(8).hex()
        try:
            with probe.open("wb") as stream:
                probe.unlink(missing_ok=True)
                os.posix_fallocate(stream.fileno(), 0, _PROBE_BYTES)
        except OSError:
            return False
        return True

    def _look_at_disk(self) -> None:
        self._watched = time.monotonic()
        try:
            require_room(self._written)
        except InfrastructureError as fault:
            self._fault = fault
        except OSError as error:
            self._fault = InfrastructureError(f"the scratch disk has failed: {error.strerror}")
