"""The web of a task's online runs: it passes reads on to the allowed hosts, and notes who asked."""

from __future__ import annotations

import re
import threading
import time
from typing import IO

from r2e_release.downloads import body_store
from r2e_release.downloads.fetcher import MOST_BYTES, Fetcher, NoAnswer
from r2e_release.network.addresses import addresses_in
from r2e_release.network.reach import OutOfReach, endpoints
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.base.sizes import GIB
from r2e_release.runtime.model.downloads import Catalog, Exchange, Phase, Recording, Refused, Request
from r2e_release.runtime.network.bodies import open_body, read_catalog
from r2e_release.runtime.network.playback import doors_to, endpoint_of

_MOST_REQUESTS = 50_000
_MOST_REFUSED = 20
_SLOW_SECONDS = 5
_JAVA = re.compile(r"Java|Gradle|Maven|Coursier|okhttp|Ivy|Bazel", re.IGNORECASE)


class Recorder:
    """Thread-safe, for one task. A request that is made again gets the answer that it got first."""

    java = True  # until it is known whether any client needs that

    def __init__(self, fetcher: Fetcher) -> None:
        reach = fetcher.reach
        self.doors = doors_to(endpoints((*reach.allow, *reach.indexes)))
        self.env = fetcher.indexes.env
        self.refused: set[str] = set()  # what `downloads.allow` lacks
        # A body is fetched whole before its first byte is sent, so a client may give up.
        self.was_slow = False
        self.contacts = 0  # the names that were looked up, and the requests
        self._unanswered: dict[str, NoAnswer] = {}  # by URL
        self._fetcher = fetcher
        self._exchanges: dict[str, Exchange] = {}  # by the key of the request
        self._phases: dict[str, set[str]] = {}
        self._size = 0
        self._saw_java = False
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return len(self._exchanges)

    @property
    def silence(self) -> NoAnswer | None:
        """Of a request to an allowed host that got no answer, also not when it was made again."""
        return next(iter(self._unanswered.copy().values()), None)

    def look_up(self, host: str, phase: Phase) -> None:
        self.contacts += 1
        if not self._fetcher.reach.names(host):
            raise self._refuse(host)

    def answer(self, request: Request, phase: Phase, client: str) -> Exchange:
        self.contacts += 1
        key = key_of(request)
        exchange = self._exchanges.get(key) or self._fetch(request, client)
        with self._lock:
            self._size += 0 if key in self._exchanges or not exchange.sha256 else exchange.size
            self._phases.setdefault(phase, set()).add(key)
            self._saw_java |= request.url.startswith("https:") and bool(_JAVA.search(client))
            return self._exchanges.setdefault(key, exchange)

    def open_body(self, sha256: str) -> IO[bytes]:
        return open_body(self._fetcher.store, sha256)

    def save(self) -> str:
        """The digest of its catalog, or nothing for a task that fetched nothing."""
        with self._lock:
            names = {key: key_of(exchange)[:16] for key, exchange in self._exchanges.items()}
            phases = {
                phase: tuple(sorted(names[key] for key in keys)) for phase, keys in self._phases.items()
            }
            exchanges = {name: self._exchanges[key] for key, name in names.items()}
        asked = {endpoint_of(it.request.url) for it in exchanges.values()}
        env = {
            name: it
            for name, it in self.env.items()
            if asked.intersection(endpoints([a.host for a in addresses_in(it)]))
        }
        catalog = Catalog(Recording(phases, env, self._saw_java), exchanges)
        return body_store.add_catalog(self._fetcher.store, catalog) if exchanges else ""

    def _fetch(self, request: Request, client: str) -> Exchange:
        if len(self._exchanges) >= _MOST_REQUESTS or self._size > MOST_BYTES:
            raise Refused(f"a task may record {_MOST_REQUESTS:,} requests and {MOST_BYTES // GIB} GiB")
        began = time.monotonic()
        try:
            exchange = self._fetcher.exchange(request, client)
        except OutOfReach as entry:
            raise self._refuse(str(entry)) from None
        except NoAnswer as error:
            host, port = endpoint_of(request.url)
            if not self._fetcher.reach.is_guess(host, port):
                self._unanswered[request.url] = error
            raise Refused(error.message) from None
        self._unanswered.pop(request.url, None)
        self.was_slow |= time.monotonic() - began > _SLOW_SECONDS
        return exchange

    def _refuse(self, entry: str) -> Refused:
        with self._lock:
            if len(self.refused) < _MOST_REFUSED and re.search(r"[.:]", entry):  # others are local names
                self.refused.add(entry)
        return Refused(f"{entry} is not in downloads.allow")


def restore_bodies(catalog: str, fetcher: Fetcher) -> None:
    """Have exactly the locked bodies. A host is asked only for what the store lacks, and no task runs."""
    hint = "Build in the work folder that recorded it, or record again with --update-lock."
    for locked in read_catalog(fetcher.store, catalog).exchanges.values():
        if not locked.sha256 or body_store.has(fetcher.store, locked.sha256):
            continue
        url = locked.request.url
        try:
            found = fetcher.exchange(locked.request, "r2e-release")
        except OutOfReach as entry:
            raise InputError(f"the lock names {url}", hint=f"Add {entry} to downloads.allow.") from None
        except Refused as refusal:
            raise InputError(f"the lock names {url}, but {refusal}", hint=hint) from None
        if found.sha256 != locked.sha256:
            raise InputError(f"{url} has changed since the lock was written", hint=hint)
