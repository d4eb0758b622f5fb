"""What a `Sandbox` needs from a running container, however the site starts one."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.downloads import Door
from r2e_release.runtime.sandbox.traffic.channel import Message

#: RLIMIT_LOCKS, which Linux no longer enforces. Every descendant of a command inherits its value, even a
#: daemon, so a value of its own tells which processes a timeout must kill.
MARK = 10
#: Where Apptainer looks for a container's start-up scripts.
METADATA = "/.singularity.d"
#: Of every container that Apptainer makes for us.
OPTIONS = (
    *("--writable", "--ipc", "--cleanenv"),
    *("--no-mount", "bind-paths,cwd,home,hostfs,tmp", "--bind", "/dev/full"),
)


class Job(Protocol):
    """One request under way. It and its container raise `ConnectionError` once the container has ended."""

    def fileno(self) -> int:
        """Readable once it is done."""

    def kill(self) -> None: ...

    def finish(self) -> tuple[Message, list[int]]:
        """Wait for its answer, and for the descriptors that it made."""


class Container(Protocol):
    def begin(self, request: Message, files: Sequence[int] = ()) -> Job:
        """The requests are run, extract, archive, append, listen and terminal: see `keeper.worker`."""

    def is_alive(self, *, ask: bool) -> bool:
        """Without `ask`, one that is just dying may still count as alive."""

    def used_up(self) -> Sequence[str]:
        """The shares that the sandbox has used up at some time."""

    def track(self, request: Message) -> Message:
        """Ask its `Tracker`."""

    def join(self, other: Container, folders: Sequence[str]) -> None:
        """As `Sandbox.join`."""

    def open_doors(self, doors: Sequence[Door]) -> list[int]:
        """The descriptors of its name server's socket, and then of the doors'."""

    def save(self, target: Path) -> None: ...

    def stop(self) -> None:
        """Returns once its processes and mounts are gone. Jobs under way end."""


def set_mark(mark: int) -> None:
    hard = resource.getrlimit(MARK)[1]
    resource.setrlimit(MARK, (mark if hard < 0 else mark % (hard + 1), hard))


def kill_marked(mark: int) -> None:
    """Kill each other process in /proc that has this mark. Repeats, because processes fork."""
    marked = re.compile(rb"^Max file locks +%d " % mark, re.MULTILINE)
    seen = {os.getpid()}
    for _ in range(1000):
        count = len(seen)
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - seen:
            with contextlib.suppress(OSError):  # `prlimit` would be refused for a setuid starter
                if marked.search(Path(f"/proc/{pid}/limits").read_bytes()):
                    seen.add(pid)
                    os.kill(pid, signal.SIGKILL)
        if len(seen) == count:
            return


def require_isolation(pid: int, network: str) -> None:
    """A site's configuration can make Apptainer leave out a namespace, so look at its first process."""
    lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    pids = next(line.split()[1:] for line in lines if line.startswith(b"NSpid:"))
    if len(pids) < 2 or pids[-1] != b"1":
        raise InfrastructureError("Apptainer gave the sandbox no PID namespace")
    if network == "none" and os.stat(f"/proc/{pid}/net/dev").st_ino == os.stat("/proc/self/net/dev").st_ino:
        raise InfrastructureError("Apptainer did not cut the sandbox's network")
