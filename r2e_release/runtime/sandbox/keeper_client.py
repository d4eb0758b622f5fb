"""The caller's side of a site with user namespaces: it asks the keeper's processes for everything."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.process import own_program
from r2e_release.runtime.base.records import dump
from r2e_release.runtime.host.programs import tool_environment
from r2e_release.runtime.model.downloads import Door
from r2e_release.runtime.sandbox.container import Container
from r2e_release.runtime.sandbox.root.root_plan import RootPlan
from r2e_release.runtime.sandbox.traffic import channel
from r2e_release.runtime.sandbox.traffic.channel import Message

_KEEPER = "r2e_release.runtime.sandbox.keeper.keeper"
_MOST_IDLE_WORKERS = 2
_LENDING_VERSION = 1  # releases with different runtimes can meet on one node


class KeeperClient:
    """Starts the keeper when it is first needed, and again after it was killed."""

    def __init__(self, scratch: Path, bell: int, *, all_ids: bool = False) -> None:
        """Supervisors wait for `bell`: see `monitor`."""
        self._scratch = scratch
        self._bell = bell
        self._ids = "all" if all_ids else "one"
        self._circle = _circle() + self._ids
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._emulators: dict[str, Message] = {}

    def _connect(self) -> socket.socket:
        if self._running and not _is_readable(self._running[1]):
            return self._running[1]
        self._end()
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*own_program(_KEEPER), self._scratch, str(self._bell), self._ids],
                pass_fds=[self._bell],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=tool_environment(),
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
        self._running = process, ours
        try:
            channel.answer(ours)
            for request in self._emulators.values():
                with channel.branch(ours, request) as line:
                    channel.answer(line)
        except BaseException:
            self._end()
            raise
        return ours

    def _ask(self, request: Message) -> tuple[socket.socket, Message]:
        with contextlib.ExitStack() as stack:
            try:
                with self._lock:
                    line = stack.enter_context(channel.branch(self._connect(), request))
                answer, _ = channel.answer(line)
            except ConnectionError as error:
                raise InfrastructureError("the process that keeps the sandboxes was killed") from error
            stack.pop_all()
        return line, answer

    @contextlib.contextmanager
    def mounted(self, files: Sequence[Path], program: Path) -> Iterator[list[tuple[Path, Path]]]:
        """Each mount's folder as the keeper's processes see it, and as this one does."""
        request = {
            "do": "mount",
            "files": [str(file.absolute()) for file in files],
            "program": str(program),
            "circle": self._circle,
        }
        lease, answer = self._ask(request)
        with lease:
            yield [(Path(it), Path(f"/proc/{answer['keeper']}/root{it}")) for it in answer["folders"]]

    def pid(self) -> int:
        with self._lock:
            self._connect()
            assert self._running
            return self._running[0].pid

    def emulate(self, architecture: str, program: Path) -> None:
        request = {"do": "emulate", "architecture": architecture, "program": str(program)}
        self._ask(request)[0].close()
        with self._lock:
            self._emulators[architecture] = request

    def output_of(self, command: Sequence[str]) -> str:
        """Run a quick program as the namespace's root. Apptainer refuses a user with no passwd entry."""
        line, answer = self._ask({"do": "output", "command": command})
        line.close()
        return str(answer["output"])

    def start(self, program: Path, plan: RootPlan, cgroup: Path | None) -> NamespaceContainer:
        request = {"do": "start", "program": str(program), "plan": dump(plan), "cgroup": dump(cgroup)}
        supervisor, answer = self._ask(request)
        if "served" not in answer:
            supervisor.close()
            raise InfrastructureError("the sandbox ended as it started")
        return NamespaceContainer(supervisor, [Path(answer["served"])] if answer["served"] else [])

    def can(self, what: Literal["try network", "try order"]) -> bool:
        line, answer = self._ask({"do": what})
        line.close()
        return bool(answer["works"])

    def close(self) -> None:
        with self._lock:
            self._end()

    def _end(self) -> None:
        if self._running:
            process, line = self._running
            self._running = None
            with line, contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)  # a forked child of this process may hold a copy
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)


class NamespaceContainer:
    def __init__(self, supervisor: socket.socket, mounts: Sequence[Path]) -> None:
        self.mounts = mounts  # its own that FUSE serves, as this process sees them
        self._supervisor = supervisor
        self._idle: list[socket.socket] = []
        self._lock = threading.Lock()
        self._stopped = False

    def begin(self, request: Message, files: Sequence[int] = ()) -> _WorkerJob:
        with self._lock:
            if self._stopped:
                raise ConnectionResetError
            if not self._idle:  # the first one gets ready while the look waits for the init
                self._idle.append(channel.branch(self._supervisor, {"do": "worker"}))
            if request["do"] in ("run", "extract"):  # what the host uploads, such as tests, must fit
                found = self._look(room=True, reserve=request["do"] == "extract")
                request = {**request, "disk_full": found["disk_full"]}
            worker = self._idle.pop()
        try:
            channel.send(worker, request, files)
        except BaseException:
            worker.close()
            raise
        return _WorkerJob(worker, self)

    def take_back(self, worker: socket.socket) -> None:
        with self._lock:
            if self._stopped or len(self._idle) >= _MOST_IDLE_WORKERS:
                worker.close()
            else:
                self._idle.append(worker)

    def is_alive(self, *, ask: bool) -> bool:
        with self._lock:
            try:
                return bool(self._look()) if ask else not (self._stopped or _is_readable(self._supervisor))
            except (ConnectionError, InfrastructureError):
                return False

    def used_up(self) -> Sequence[str]:
        with self._lock:
            return list(self._look(room=True)["used_up"])

    def track(self, request: Message) -> Message:
        with self._lock:
            return self._tell(request)

    def join(self, other: Container, folders: Sequence[str]) -> None:
        assert isinstance(other, NamespaceContainer)
        for folder in ("", *folders):  # the first stands for the network
            with other._lock:
                channel.send(other._supervisor, {"do": "offer", "folder": folder})
                _, files = channel.answer(other._supervisor)
            for file in files:
                with self._lock, contextlib.ExitStack() as stack:
                    stack.callback(os.close, file)
                    channel.send(self._supervisor, {"do": "adopt", "folder": folder}, [file])
                    channel.answer(self._supervisor)

    def open_doors(self, doors: Sequence[Door]) -> list[int]:
        with self._lock:
            channel.send(self._supervisor, {"do": "doors", "doors": dump(doors)})
            return channel.answer(self._supervisor)[1]

    def save(self, target: Path) -> None:
        self.track({"do": "save", "target": str(target.absolute())})

    def _look(self, *, room: bool = False, reserve: bool = False) -> Message:
        return self._tell({"do": "look", "room": room, "reserve": reserve})

    def _tell(self, request: Message) -> Message:
        """An empty answer is the supervisor's last word, after it has cleaned up."""
        if self._stopped:
            raise ConnectionResetError
        channel.send(self._supervisor, request)
        answer, _ = channel.answer(self._supervisor)
        if not answer:
            raise ConnectionResetError
        return answer

    def stop(self) -> None:
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            with self._supervisor, contextlib.suppress(OSError):
                self._supervisor.shutdown(socket.SHUT_WR)
                while channel.receive(self._supervisor)[0]:  # an interrupted call may have left its answer
                    pass
            while self._idle:
                self._idle.pop().close()


class _WorkerJob:
    def __init__(self, worker: socket.socket, container: NamespaceContainer) -> None:
        self._worker = worker
        self._container = container

    def fileno(self) -> int:
        return self._worker.fileno()

    def kill(self) -> None:
        with contextlib.suppress(ConnectionError):
            channel.send(self._worker, {"do": "kill"})

    def finish(self) -> tuple[Message, list[int]]:
        try:
            answer = channel.answer(self._worker)
        except BaseException:
            self._worker.close()
            raise
        self._container.take_back(self._worker)
        return answer


def _circle() -> str:
    """Names the processes of this node that can share a mount.

    The end of a job step or a container kills all its processes, so none may serve another's trials.
    FUSE admits only the group that mounted.
    """
    job = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    groups = Path("/proc/self/cgroup")
    unit = job if job[0] or not groups.exists() else groups.read_bytes()  # Slurm gives each rank a cgroup
    spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "user")]
    return repr((_LENDING_VERSION, unit, spaces, os.getegid()))


def _is_readable(line: socket.socket) -> bool:
    """On a channel on which nothing is expected, this means that the other side has gone."""
    return bool(channel.ready([line.fileno()], 0))
