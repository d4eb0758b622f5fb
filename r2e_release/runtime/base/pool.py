"""Run many pieces of work in threads, and try each again after a fault of the machine."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from r2e_release.runtime.base.errors import InfrastructureError

T = TypeVar("T")
R = TypeVar("R")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0


class Pool(Generic[T, R]):
    """One thread calls it. It has a thread of its own for each item that is running."""

    def __init__(self, work: Callable[[T], R], retries: int, cancel: Callable[[], None] | None) -> None:
        """`cancel` must make the running work end. Without it, `close` leaves that work behind."""
        self.running = 0
        self._work, self._retries, self._cancel = work, retries, cancel
        self._waiting: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[tuple[T, Any]] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, item: T) -> None:
        self.running += 1
        if len(self._threads) < self.running:
            thread = threading.Thread(target=self._serve, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._waiting.put((item,))

    def has_ended(self) -> bool:
        """Whether `next_ended` would return at once."""
        return not self._finished.empty()

    def next_ended(self) -> tuple[T, R | InfrastructureError]:
        """An item with its result or lasting fault. Any other error of its work is raised here."""
        item, result = self._finished.get()
        self.running -= 1
        if isinstance(result, BaseException) and not isinstance(result, InfrastructureError):
            raise result
        return item, result

    def close(self, *, failed: bool = False) -> None:
        self._stopping.set()
        try:
            if self._cancel and (failed or self.running):
                self._cancel()
        finally:
            for _ in self._threads:
                self._waiting.put(None)
            while self._cancel and self._threads:
                self._threads.pop().join()

    def _serve(self) -> None:
        for (item,) in iter(self._waiting.get, None):
            self._finished.put((item, self._attempt(item)))

    def _attempt(self, item: T, number: int = 0) -> R | BaseException:
        try:
            return self._work(item)
        except InfrastructureError as fault:
            pause = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 4**number)
            if number >= self._retries or self._stopping.wait(pause):
                return fault
        except BaseException as error:
            return error
        return self._attempt(item, number + 1)


def run_each(
    work: Callable[[T], R],
    items: Iterable[T],
    ended: Callable[[T, R | InfrastructureError], None],
    *,
    width: int,
    retries: int,
    cancel: Callable[[], None] | None = None,
) -> None:
    """Call `ended` in this thread with each item and its result or lasting fault, as they finish.

    An item is taken from `items` only when a thread is free. Any other error, of `work` or of `ended`, is
    raised here with its traceback, after `cancel`.
    """
    pool, items = Pool(work, retries, cancel), iter(items)
    try:
        while True:
            for item in itertools.islice(items, width - pool.running):
                pool.start(item)
            if not pool.running:
                break
            ended(*pool.next_ended())
    except BaseException:
        pool.close(failed=True)
        raise
    pool.close()
