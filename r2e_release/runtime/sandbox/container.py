"""What a `Sandbox` needs from a running container, however the site starts one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from r2e_release.runtime.sandbox.channel import Message


class Job(Protocol):
    """One request under way. It and its container raise `ConnectionError` once the container has ended."""

    def fileno(self) -> int:
        """Readable once it is done."""

    def kill(self) -> None: ...

    def finish(self) -> tuple[Message, list[int]]:
        """Wait for its answer, and for the descriptors that it made."""


class Container(Protocol):
    def begin(self, request: Message, files: Sequence[int] = ()) -> Job:
        """The requests are run, extract, archive, listen and terminal: see `keeper.worker`."""

    def is_alive(self, *, ask: bool) -> bool:
        """Without `ask`, one that is just dying may still count as alive."""

    def save(self, target: Path) -> None: ...

    def stop(self) -> None:
        """Returns once its processes and mounts are gone. Jobs under way end."""
