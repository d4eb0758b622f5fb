"""Threads that want the same result take turns, so that the later ones find it in the cache."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

_guard = threading.Lock()
_turns: weakref.WeakValueDictionary[Path, threading.Semaphore] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Between processes there is no lock: both do the work, and publishing it twice is harmless."""
    with _guard:
        turn = _turns.setdefault(path, threading.Semaphore())
    with turn:
        yield
