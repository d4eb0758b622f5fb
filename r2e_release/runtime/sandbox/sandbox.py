"""A running sandbox: commands, files in and out, and its end."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import posixpath
import signal
import socket
import tarfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.files import publishing
from r2e_release.runtime.base.records import dump, load
from r2e_release.runtime.base.sizes import GIB
from r2e_release.runtime.layers.changes import Change
from r2e_release.runtime.model.downloads import Phase, Web
from r2e_release.runtime.model.sandbox_spec import DEFAULT_PATH, ExecResult, Relay, SandboxSpec
from r2e_release.runtime.model.sightings import Sightings
from r2e_release.runtime.model.taskfiles import TaskFiles, add_to_tar
from r2e_release.runtime.network.gateway import Gateway
from r2e_release.runtime.sandbox.bounds.health import Health
from r2e_release.runtime.sandbox.bounds.monitor import Monitor
from r2e_release.runtime.sandbox.bounds.shares import Shares
from r2e_release.runtime.sandbox.container import Container
from r2e_release.runtime.sandbox.traffic import terminal, transfer
from r2e_release.runtime.sandbox.traffic.channel import Message
from r2e_release.runtime.sandbox.traffic.relay import RunningRelay
from r2e_release.runtime.sandbox.traffic.streams import OUTPUT_LIMIT, Streams

_LONGEST_WAIT = 60
_TAIL = 1 << 16
_FULL_WORDS = (b"No space left on device", b"File size limit", b"File too large")
_FILE_TOO_LARGE = 128 + signal.SIGXFSZ
_KILLED = 128 + signal.SIGKILL
_MACHINE_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOTCONN, errno.ENOMEM, errno.EMFILE, errno.ENFILE),
    *(errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.EREMOTEIO),  # of NFS and Lustre
)
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.EACCES)


class Sandbox:
    """Made by `Site.start`. Any thread may call it. A fault of the machine raises `InfrastructureError`."""

    def __init__(
        self,
        spec: SandboxSpec,
        shares: Shares,
        container: Container,
        health: Health,
        monitor: Monitor,
        resources: contextlib.ExitStack,
    ) -> None:
        self.spec = spec
        self.shares = shares
        self._container = container
        self._health = health
        self._monitor = monitor
        self._resources = resources
        self._downloaded: dict[Path, int] = {}  # bytes, by target
        self._used_up: set[str] = set()  # the shares that the container cannot tell of
        self._relays: list[RunningRelay] = []
        self._gateway: Gateway | None = None
        self._stopped = self._lost = False
        self._stopping = threading.Lock()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        stdin: bytes = b"",
        merge_output: bool = False,
        cancel: threading.Event | None = None,
        output_limit: int = OUTPUT_LIMIT,
    ) -> ExecResult:
        """Run a string with `bash -c` (`sh` where there is no bash), or a list of arguments as it is.

        A timeout or `cancel` kills all that this command started, and nothing else. A command that cannot
        start, for want of its program, `cwd` or `user`, gives status 127 or 126 and says why on stderr.
        """
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        killed = threading.Lock()
        timed_out = False

        def kill() -> bool:
            first = killed.acquire(blocking=False)
            if first:
                job.kill()
            return first

        def tick() -> None:
            if (cancel and cancel.is_set()) or self._health.fault:
                kill()

        def wake() -> float:
            """A mount that dies sends no word here, so ask it, ever more seldom."""
            nonlocal timed_out
            now = time.monotonic()
            if now >= deadline:
                timed_out = kill() or timed_out
            elif now - began > 0.1:
                self._health.look_at_mounts()
            later = now + min(max(0.5, now - began), _LONGEST_WAIT)
            return later if now >= deadline else min(later, deadline)

        with (
            self._faults(),
            contextlib.closing(Streams(stdin, merge=merge_output, limit=output_limit)) as streams,
        ):
            job = self._container.begin(self._command(command, cwd, env, user), streams.theirs)
            streams.hand_over()
            try:
                with self._monitor.ticking(tick):
                    streams.pump(job.fileno(), wake)
            except BaseException:
                kill()
                raise
            finally:
                answer, _ = job.finish()
        if "complaint" in answer:
            complaint = f"{answer['complaint']}\n".encode(errors="replace")
            (streams.stdout if merge_output else streams.stderr).add(complaint)
        result = ExecResult(answer["status"], streams.stdout.value(), streams.stderr.value(), timed_out)
        self._check(ask=result.status == _KILLED)
        self._health.check_output(result.stdout, result.stderr)
        self._check_shares(result.stdout[-_TAIL:] + result.stderr[-_TAIL:], result.status)
        return result

    def attach(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> int:
        """Run a command on this process's standard streams, and return its status."""
        with self._faults():
            status = terminal.attach(self._container, self._command(command, cwd, env, user))
        self._check(ask=status == _KILLED)
        return status

    def put(self, files: TaskFiles, folder: str) -> None:
        """Write `files` under `folder`, which is made where missing."""
        self._send(lambda archive: add_to_tar(archive, files), folder, None)

    def upload(self, source: Path, target: str) -> None:
        """Copy a file to `target`, or a folder's contents into it. Links inside a folder stay links."""
        source.stat()
        name = None if source.is_dir() else source.name
        self._send(lambda archive: transfer.add_tree(archive, str(source), name or "."), target, name)

    def append(self, path: str, text: str) -> None:
        """Add to a file where it is, which on an overlay copies it up. Not in `instance` mode."""
        with self._faults():
            answer, _ = self._container.begin({"do": "append", "path": path, "text": text}).finish()
        if "error" in answer:
            raise InfrastructureError(f"cannot change {path}: {answer['error']}")

    def read_file(self, path: str, limit: int = OUTPUT_LIMIT) -> bytes | None:
        """At most the first `limit` bytes. None if no regular file is there."""
        found = []

        def read(source: IO[bytes]) -> None:
            with transfer.reader(source) as archive:
                member = archive.next()
                content = archive.extractfile(member) if member and member.isfile() else None
                if content:
                    found.append(content.read(limit))

        try:
            self._transfer({"do": "archive", "path": self._absolute(path), "limit": limit}, read)
        except OSError as error:
            if error.errno not in _NO_FILE:
                raise
        return found[0] if found else None

    def download(self, source: str, target: Path) -> bool:
        """Copy a file to `target`, or a folder's contents into it. `FileNotFoundError` if it is missing.

        A link that leaves the folder arrives as the file that it leads to in the sandbox, or not at all.
        Returns False if the sandbox's share of logs cut it short.
        """
        taken = sum(size for place, size in self._downloaded.items() if place != target)
        # However much the agent left in its logs, some of the verifier's arrive.
        allowance = transfer.Allowance(max(self.shares.logs - taken, self.shares.logs // 16))
        request = {"do": "archive", "path": self._absolute(source), "limit": None}

        def extract(stream: IO[bytes]) -> bool:
            transfer.extract_outside(stream, target, allowance)
            return allowance.exceeded

        try:
            self._transfer(request, extract)
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ELOOP) and error.filename == request["path"]:
                raise FileNotFoundError(errno.ENOENT, error.strerror, source) from error
            raise
        self._downloaded[target] = allowance.taken
        self._used_up.update(["logs"] if allowance.exceeded else [])
        return not allowance.exceeded

    def used_up(self) -> list[str]:
        """The shares that the sandbox has used up at some time."""
        with self._faults():
            return sorted({*self._container.used_up(), *self._used_up})

    def notices(self) -> list[str]:
        refused = self._gateway.notices() if self._gateway else ()
        return [*map(self.shares.notice, self.used_up()), *self.sightings().notices(), *refused]

    def sightings(self) -> Sightings:
        return load(Sightings, self._track({"do": "sightings"})) if self.spec.watch else Sightings()

    def wants_low_port(self) -> bool:
        """As `sightings` would say, but it may be asked while a command runs."""
        return bool(self._track({"do": "low-port"})["wanted"])

    def add_relay(self, relay: Relay) -> None:
        with self._faults():
            answer, files = self._container.begin({"do": "listen", "port": relay.port}).finish()
        if not files:
            raise InfrastructureError(f"cannot relay port {relay.port} of the sandbox: {answer['error']}")
        running = RunningRelay(socket.socket(fileno=files[0]), relay)
        with self._stopping:
            if self._stopped:
                running.close()
            else:
                self._resources.callback(running.close)
                self._relays.append(running)

    def add_gateway(self, web: Web) -> None:
        with self._faults():
            names, *doors = (socket.socket(fileno=file) for file in self._container.open_doors(web.doors))
        self._gateway = Gateway(web, names, doors)
        with self._stopping:
            if self._stopped:
                self._gateway.close()
            else:
                self._resources.callback(self._gateway.close)

    def fetching_for(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        """Within it the sandbox gets the downloads of that phase, and otherwise the agent's."""
        return self._gateway.serving(phase) if self._gateway else contextlib.nullcontext()

    def check_relays(self) -> None:
        """Raise if a relay's latest connection found nobody. Inside, that only looks like a reset."""
        for relay in self._relays:
            if failure := relay.failure:
                raise InfrastructureError(failure)

    def check(self) -> None:
        """Raise if the sandbox has died, lost a mount, or filled the disk. Every other call does so too."""
        self._check(ask=True)

    def mark(self, *paths: str) -> list[str]:
        """Make `changes` start from now. Returns where `paths` lead, as a `Change` would name them."""
        return list(self._track({"do": "mark", "paths": paths})["paths"])

    def changes(self, *, whole: bool = False) -> Change:
        """Since the last `mark`, or the start. Its processes go on, and none of its programs is run."""
        return load(Change, self._track({"do": "changes", "whole": whole})["change"])

    def read_changed(self, paths: Sequence[str], limit: int) -> dict[str, bytes]:
        """Those of a `Change`'s paths that are regular files of at most `limit` bytes, read from outside."""
        files = self._track({"do": "read", "paths": paths, "limit": limit})["files"] if paths else {}
        return {path: text.encode("latin-1") for path, text in files.items()}

    def lend_change(self, change: Change, target: Path) -> None:
        """Make the new folder `target`, on scratch, a layer of `change` for another sandbox."""
        self._track({"do": "lend", "change": dump(change), "target": str(target)})

    def join(self, other: Sandbox, folders: Sequence[str] = ()) -> None:
        """Take the network of `other`, and its live `folders`. Call it before anything has run here."""
        with self._faults():
            self._container.join(other._container, folders)
        self._gateway = other._gateway

    def save_change(self, change: Change, target: Path, notes: Mapping[str, Any]) -> None:
        """Keep `change`, or a part of it, as a layer."""
        self._track({"do": "pack", "change": dump(change), "target": str(target.absolute()), "notes": notes})

    def _track(self, request: Message) -> Message:
        with self._faults():
            answer = self._container.track(request)
        self._check(ask=False)
        return answer

    def save_layer(self, target: Path) -> None:
        """End its processes, keep all that it changed as a layer, and stop."""
        if self.spec.in_place:
            raise ValueError("a sandbox that writes in place has no layer")
        try:
            self.check()
            with self._faults(), publishing(target) as private:
                self._container.save(private)
                self._health.check_images()
        finally:
            self.stop()

    def stop(self) -> None:
        with self._stopping:
            self._stopped = True
            self._resources.close()

    def _absolute(self, path: str) -> str:
        return posixpath.join("/", self.spec.workdir, path)

    def _command(
        self,
        command: str | Sequence[str],
        cwd: str | None,
        env: Mapping[str, str] | None,
        user: str | int | None,
    ) -> Message:
        return {
            "do": "run",
            "command": command if isinstance(command, str) else list(command),
            "cwd": self._absolute(cwd) if cwd else posixpath.join("/", self.spec.workdir),
            "env": {"PATH": DEFAULT_PATH, **self.spec.variables, **(env or {})},
            "user": (self.spec.user or "") if user is None else str(user),
            "terminal": False,
        }

    def _send(self, add: Callable[[tarfile.TarFile], None], path: str, name: str | None) -> None:
        def write(sink: IO[bytes]) -> None:
            with transfer.writer(sink) as archive:
                add(archive)

        self._transfer({"do": "extract", "path": self._absolute(path), "name": name}, write)

    def _transfer(self, request: Message, use: Callable[[IO[bytes]], bool | None]) -> None:
        """Let `use` write or read the tar stream, and say if it stopped early on purpose.

        The sandbox's side of a failure is the one that counts.
        """
        enough = None
        sending = request["do"] == "extract"
        failure: Exception | None = None
        with self._faults():
            ours, theirs = os.pipe()[:: -1 if sending else 1]
            try:
                job = self._container.begin(request, [theirs])
            except BaseException:
                os.close(ours)
                raise
            finally:
                os.close(theirs)
            try:
                with open(ours, "wb" if sending else "rb") as stream:
                    enough = use(stream)
            except (OSError, tarfile.TarError) as error:
                failure = error
            finally:
                answer, _ = job.finish()
        self._check(ask=False)
        if enough:  # the sandbox's side has only met a closed pipe
            return
        if sending:
            self._check_shares(str(answer.get("error")).encode())
        if isinstance(failure, OSError) and failure.errno == errno.EROFS:  # the host's disk has given up
            raise InfrastructureError(f"cannot copy {request['path']}: {failure}")
        if answer.get("errno") and answer["errno"] != errno.EPIPE:
            failure = OSError(answer["errno"], answer["error"], request["path"])
        if isinstance(failure, OSError) and failure.errno not in (*_MACHINE_ERRORS, errno.EPIPE):
            raise failure
        if failure or "error" in answer:
            raise InfrastructureError(f"cannot copy {request['path']}: {answer.get('error') or failure}")

    def _check(self, *, ask: bool) -> None:
        if self._lost or not self._container.is_alive(ask=ask):
            raise self._ended()
        if self._gateway and self._gateway.fault:
            raise self._gateway.fault
        self._monitor.check_processes()
        self._health.check()

    def _check_shares(self, output: bytes, status: int = 0) -> None:
        """Using up a share that the machine made small is no fault of the task."""
        tiny = "scratch" in self.shares.short and self.shares.scratch < GIB
        if status == _FILE_TOO_LARGE or (tiny and any(words in output for words in _FULL_WORDS)):
            self._used_up.add("scratch")
        for name in set(self.shares.short).intersection(self.used_up() if self.shares.short else ()):
            self._health.fail(self.shares.shortage(name))
            self._health.check()

    def _ended(self) -> InfrastructureError:
        return InfrastructureError("the sandbox was stopped" if self._stopped else "the sandbox was killed")

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError as error:
            self._lost = True  # what it was doing may be half done
            raise self._ended() from error
        except OSError as error:
            raise InfrastructureError(f"cannot use the sandbox: {error}") from error
