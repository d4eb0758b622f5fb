"""What every benchmark reports, and how it times."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

IMPORTS = (
    "import asyncio, decimal, doctest, email.mime.text, http.server, logging.handlers, multiprocessing.pool, "
    "pdb, pydoc, sqlite3, unittest.mock, xml.dom.minidom, pip._internal.commands.install"
)


@dataclass(frozen=True)
class Ratio:
    """`ours / reference`, which meets its target at or under `at_most`. Ten times faster is 0.1."""

    work: str
    ours: float
    reference: float
    against: str  # what the reference is
    at_most: float | None = None
    unit: str = "s"

    @property
    def value(self) -> float:
        return self.ours / self.reference

    @property
    def met(self) -> bool:
        return self.at_most is None or self.value <= self.at_most


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def busy_seconds() -> float:
    """The CPU time of the whole machine so far, which also counts detached processes."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(work: Callable[[], object]) -> float:
    start = busy_seconds()
    work()
    return busy_seconds() - start


def medians(*works: Callable[[], object], repeat: int = 5) -> list[float]:
    """The median time of each, after one warm-up. They take turns, so that noise hits all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(repeat + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def peak_mib(command: Sequence[str | Path]) -> float:
    """The most memory of that one process. Its `ru_maxrss` would count ours, and mksquashfs's."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1])
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1024
