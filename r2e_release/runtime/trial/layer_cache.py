"""The cache of prepared layers: one file per distinct set-up, its digest, and the log of its hook."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.base.files import PARTIAL_PREFIX, publishing, write_bytes
from r2e_release.runtime.base.integrity import digest_path, has_noted_digest, note_digest
from r2e_release.runtime.base.sizes import size_setting
from r2e_release.runtime.trial.claims import Claims

LIMIT_VARIABLE = "R2E_RELEASE_LAYER_LIMIT"
_DEFAULT_LIMIT = 100 << 30  # or a quarter of the filesystem, where that is less
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Layer:
    path: Path
    log: str
    below: tuple[Path, ...] = ()  # what a trial stacks between its image and this


class LayerCache:
    """Safe for threads, processes and nodes. Past its limit it drops the layers unused for longest.

    A user takes a lease and then looks for a claim; an evictor takes the claim and then looks for leases.
    So one of them sees the other, and a layer in use is never removed.
    """

    def __init__(self, folder: Path, scratch: Path, limit: int | None = None) -> None:
        self.folder = folder
        (folder / "busy").mkdir(parents=True, exist_ok=True)
        self._claims = Claims(folder / "busy", scratch)
        self.limit = _default_limit(folder) if limit is None else limit
        self._lock = threading.Lock()
        self._room = 0  # bytes that this process may add before it measures the folder again
        self._failures: dict[str, tuple[float, TaskError]] = {}
        self._sweep()

    @contextlib.contextmanager
    def use(self, key: str, prepare: Callable[[Path], str], cancel: threading.Event) -> Iterator[Layer]:
        """The layer for `key`. If none is found, one caller's `prepare(path)` makes it and gives a log."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._claims.lease(key))
                layer = None if self._claims.is_claimed(key) else find_layer(self.folder, key)
                layer = layer or self._make(key, prepare, cancel)
            except OSError as error:
                raise InfrastructureError(
                    f"cannot keep a prepared layer in {self.folder}: {error.strerror}",
                    hint=f"Free space there, or lower {LIMIT_VARIABLE}.",
                ) from error
            yield layer

    def clear(self) -> None:
        """Remove every layer that is not in use."""
        for _, _, key in list(self._measure()):
            self._evict(key)

    def _make(self, key: str, prepare: Callable[[Path], str], cancel: threading.Event) -> Layer:
        arrived = time.monotonic()
        with self._claims.holding(key, cancel):
            if found := find_layer(self.folder, key):
                return found
            # Trials that waited for a hook share its failure, instead of repeating it one after another.
            failed_at, failure = self._failures.get(key, (0.0, None))
            if failure and failed_at > arrived:
                raise TaskError(failure.reason, failure.detail, log=failure.log)
            path = self.folder / f"{key}.layer"
            try:
                with publishing(path) as private:
                    log = prepare(private)
                    write_bytes(path.with_suffix(".log"), log.encode())
                    note_digest(private, path)
            except TaskError as error:
                self._remember(key, error)
                raise
        self._make_room(path.stat().st_size)
        return Layer(path, log)

    def _remember(self, key: str, error: TaskError) -> None:
        now = time.monotonic()
        with self._lock:
            recent = {name: entry for name, entry in self._failures.items() if now - entry[0] < 60}
            self._failures = {**recent, key: (now, error)}

    def _make_room(self, added: int) -> None:
        with self._lock:
            self._room -= added
            if self._room >= 0:
                return
            layers = sorted(self._measure())
            total = sum(size for _, size, _ in layers)
            if total > self.limit:
                for _, size, key in layers:
                    if total > self.limit * 0.9 and self._evict(key):
                        total -= size
            # Others add layers too, so look again well before the room seems used up.
            self._room = min(self.limit - total, self.limit // 50)

    def _measure(self) -> Iterator[tuple[float, int, str]]:
        """Each layer's last use, size and key."""
        for path in self.folder.glob("*.layer"):
            with contextlib.suppress(FileNotFoundError):
                yield _last_use(path.with_suffix(".log")), path.stat().st_size, path.stem

    def _sweep(self) -> None:
        """Remove what killed processes left. A live one touches its files far more often."""
        for path in (*self.folder.glob(f"{PARTIAL_PREFIX}*"), *self.folder.glob("busy/*")):
            with contextlib.suppress(OSError):
                if time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()

    def _evict(self, key: str) -> bool:
        with self._claims.attempt(key) as held:
            if not held or self._claims.is_leased(key):
                return False
            layer = self.folder / f"{key}.layer"
            for path in (layer, layer.with_suffix(".log"), digest_path(layer)):
                path.unlink(missing_ok=True)
            return True


def find_layer(folder: Path, key: str) -> Layer | None:
    """A finished and undamaged layer. One with no digest, as version 0.1.0 left them, counts as damaged.

    Its log's time records the use, so that the layer's own never changes.
    """
    path, log = folder / f"{key}.layer", folder / f"{key}.log"
    try:
        text = log.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError):
        os.utime(log)
    return Layer(path, text) if has_noted_digest(path) else None


def _last_use(log: Path) -> float:
    return log.stat().st_mtime if log.exists() else 0.0


def _default_limit(folder: Path) -> int:
    if (limit := size_setting(LIMIT_VARIABLE)) is not None:
        return limit
    disk = os.statvfs(folder)
    return min(_DEFAULT_LIMIT, disk.f_blocks * disk.f_frsize // 4 or _DEFAULT_LIMIT)
