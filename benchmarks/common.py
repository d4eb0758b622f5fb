"""What every benchmark reports, and how it times."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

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


def medians(*works: Callable[[], object], repeat: int = 5) -> list[float]:
    """The median time of each, after one warm-up. They take turns, so that noise hits all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(repeat + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
