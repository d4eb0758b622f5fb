"""A package index for one online run, which notes what that run takes from it.

The sandbox has no network, only a relay to this server on the host's loopback. So the host's proxy,
certificates and credentials stay outside, and pip and uv of any age resolve as they would online.
"""

from __future__ import annotations

import contextlib
import functools
import html
import re
import secrets
import socketserver
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from r2e_release.network.index_client import Link, host_upstream
from r2e_release.runtime.base.errors import ReleaseError
from r2e_release.runtime.model.route import WHEELS_MOUNT
from r2e_release.runtime.model.sandbox_spec import Access, Mount, Relay
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.wheel_view import index_environment, normal_name, upload_attribute, wheel_view
from r2e_release.wheelhouse import wheel_store
from r2e_release.wheelhouse.wheel_set import Pin

_SANDBOX_PORT = 29613  # below the ephemeral range, and no known service's
_PATIENCE = "3600"  # a large file is fetched whole before its first byte is sent
_REQUEST = re.compile(r"/([\w-]+)/([A-Za-z0-9][A-Za-z0-9._-]{0,199})/([^/]*)")
_CLIENT_PYTHON = re.compile(r'"python":\s*"(\d+\.\d+)')


class RecordingIndex:
    """A context manager. On leaving, it raises the first fault of the upstream index that a client met.

    With `only`, it offers just those files and asks the upstream index only for what the store lacks.
    """

    def __init__(self, store: Path, only: Iterable[Pin] | None = None) -> None:
        self.store = store
        self._is_listed: Callable[[Link], bool] = lambda link: True
        self.pages: Counter[str] = Counter()  # the requests for each project
        self.sent: list[tuple[str, bool]] = []  # each file, and whether it was pip that asked
        self.pythons: set[str] = set()  # the `X.Y` of all clients
        #: Each download, and the `X.Y` of the Pythons that it was for.
        self.taken: dict[Pin, set[str]] = defaultdict(set)
        self._only = None if only is None else {pin.file: pin for pin in only}
        self._token = secrets.token_hex(16)  # other users of this node can reach its loopback too
        self._fault: Exception | None = None
        self._lock = threading.Lock()
        self._open = True

    def __enter__(self) -> RecordingIndex:
        self._server = _Server(self)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        with self._lock:
            self._open = False
        if kind is None or issubclass(kind, ReleaseError):
            self.check()

    def url(self, port: int | None = None) -> str:
        return f"http://127.0.0.1:{port or self._server.server_address[1]}/{self._token}/"

    def access(self, site: Site) -> Access:
        """What a sandbox needs to use this index, and no other.

        A relay takes a network namespace. With none, the sandbox is on the host's network, as a RUN step is.
        """
        relayed = site.cut == "none"
        env = {
            **index_environment(self.url(_SANDBOX_PORT if relayed else None)),
            "PIP_DEFAULT_TIMEOUT": _PATIENCE,
            "PIP_TIMEOUT": _PATIENCE,
            "UV_HTTP_TIMEOUT": _PATIENCE,
            "no_proxy": "127.0.0.1,localhost",
            "NO_PROXY": "127.0.0.1,localhost",
        }
        relay = Relay(_SANDBOX_PORT, "127.0.0.1", self._server.server_address[1], is_named=False)
        no_wheels = Mount(wheel_view(site.scratch / "wheels", self.store, ()), WHEELS_MOUNT)
        return Access("none" if relayed else "host", (relay,) if relayed else (), (no_wheels,), env)

    def list_only(self, python: str, architecture: str) -> None:
        """Leave the files for other platforms and Pythons out of its pages: pip is slow to pass them by."""
        interface = rf"none|abi3|cp{python.replace('.', '')}[a-z]*|(?:pypy|graalpy)\w+"
        fitting = re.compile(rf"-(?:{interface})-(?:any|[^-]*linux\w*_{architecture}[^-]*)\.whl$")
        self._is_listed = lambda link: (
            _may_run_on(python, link.requires_python or "")
            and bool(fitting.search(link.file) or not link.file.endswith(".whl"))
        )

    def check(self) -> None:
        if self._fault:
            raise self._fault

    def answer(self, path: str, client: str) -> bytes | Path | HTTPStatus:
        """A project's page, a file of the store, or why there is neither."""
        request = _REQUEST.fullmatch(unquote(urlsplit(path).path))
        if not request or not secrets.compare_digest(request[1].encode(), self._token.encode()):
            return HTTPStatus.NOT_FOUND
        if self._fault:
            return HTTPStatus.BAD_GATEWAY
        project, file = normal_name(request[2]), request[3]
        try:
            links = self._links(project)
            pin = self._fetch(links[file]) if file in links else None
        except Exception as error:  # kept for `check`, or the run would seem to need no wheels
            self._fault = error
            return HTTPStatus.BAD_GATEWAY
        with self._lock:
            if self._open:
                self.pages[project] += 1
                self.pythons.update(_CLIENT_PYTHON.findall(client))
                if pin:
                    self.sent.append((pin.file, client.startswith("pip/")))
                    self.taken[pin].update(_CLIENT_PYTHON.findall(client))
        if pin:
            return self.store / pin.path
        return _page(filter(self._is_listed, links.values())) if links and not file else HTTPStatus.NOT_FOUND

    def _links(self, project: str) -> dict[str, Link]:
        if self._only is None:
            return host_upstream().links(project)
        return {
            pin.file: Link(pin.file, "", pin.sha256) for pin in self._only.values() if pin.name == project
        }

    def _fetch(self, link: Link) -> Pin:
        if self._only is None:
            return replace(wheel_store.download(self.store, host_upstream(), link), uploaded=link.uploaded)
        wheel_store.restore(self.store, host_upstream, self._only[link.file])
        return self._only[link.file]


@functools.lru_cache(maxsize=1024)
def _may_run_on(python: str, requirement: str) -> bool:
    """Whether any release of the Python `X.Y` meets it. pip ignores a requirement that it cannot read."""
    try:
        return any(SpecifierSet(requirement).filter(f"{python}.{patch}" for patch in range(40)))
    except InvalidSpecifier:
        return True


def _page(links: Iterable[Link]) -> bytes:
    lines = ["<!DOCTYPE html>"]
    for link in sorted(links, key=lambda link: link.file):
        target = quote(link.file) + (f"#sha256={quote(link.sha256)}" if link.sha256 else "")
        python = (
            f' data-requires-python="{html.escape(link.requires_python)}"' if link.requires_python else ""
        )
        yanked = ' data-yanked=""' if link.yanked else ""
        lines.append(f'<a href="{target}"{python}{yanked}{upload_attribute(link.uploaded)}>{link.file}</a>')
    return "\n".join(lines).encode()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128  # uv opens 50 connections at once

    def __init__(self, index: RecordingIndex) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.index = index


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # uv hangs up once it has read a wheel's metadata
            super().handle()

    def do_GET(self) -> None:
        answer = self.server.index.answer(self.path, self.headers.get("User-Agent", ""))
        if isinstance(answer, Path):
            with answer.open("rb") as stream:
                if self._begin(HTTPStatus.OK, "application/octet-stream", answer.stat().st_size):
                    self.connection.sendfile(stream)
        elif isinstance(answer, HTTPStatus):
            self._begin(answer, "text/plain", 0)
        elif self._begin(HTTPStatus.OK, "text/html; charset=utf-8", len(answer)):
            self.wfile.write(answer)

    do_HEAD = do_GET

    def _begin(self, status: HTTPStatus, kind: str, size: int) -> bool:
        """Send the head, and say whether a body is wanted."""
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        return self.command == "GET"

    def log_message(self, format: str, *args: object) -> None:
        pass
