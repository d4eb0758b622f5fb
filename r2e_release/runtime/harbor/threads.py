"""Blocking calls to a sandbox, from Harbor's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    # Not asyncio's own few threads: each running command holds one, and a `stop` must never queue.
    return ThreadPoolExecutor(max_workers=1 << 16, thread_name_prefix="sandbox")


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """`work(cancel)`. A cancellation sets `cancel` and waits for the work to end, so none of it lives on."""
    cancel = threading.Event()
    future = asyncio.wrap_future(_pool(os.getpid()).submit(work, cancel))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancel.set()
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.cancelled():
            future.exception()  # the cancellation takes its place
        raise
