"""The nursery: a process in the shared container's PID namespace, which forks each sandbox's supervisor.

It keeps one ready for the next start. It and the container end together, and the next start makes both anew.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.records import load
from r2e_release.runtime.host import linux
from r2e_release.runtime.host.cpus import cpuinfo
from r2e_release.runtime.layers.layer import Contents
from r2e_release.runtime.sandbox.keeper import worker
from r2e_release.runtime.sandbox.keeper.sandbox_init import Kind
from r2e_release.runtime.sandbox.keeper.shared_container import start_container
from r2e_release.runtime.sandbox.keeper.supervisor import supervise
from r2e_release.runtime.sandbox.root.root_plan import RootPlan
from r2e_release.runtime.sandbox.traffic import channel

_ENDED = "the container that holds the sandboxes ended as it started"


class _Running(NamedTuple):
    apptainer: subprocess.Popen[bytes]
    pid: int
    line: socket.socket


class Nursery:
    """The keeper's side of it."""

    def __init__(self, home: Path, bell: int) -> None:
        self._home, self._bell = home, bell
        self._running: _Running | None = None

    def start_sandbox(self, request: channel.Message, caller: socket.socket) -> None:
        for _ in range(2):
            self._running = self._running or self._open(Path(request["program"]))
            line = self._running.line
            try:
                channel.send(line, request, [caller.fileno()])
                channel.answer(line)
                return
            except ConnectionError:  # nothing waits for its end, which one stuck task could hold up
                line.close()
                self._running = None
        raise InfrastructureError(_ENDED)

    def close(self) -> None:
        """Returns once every sandbox has ended."""
        if self._running:
            (apptainer, pid, line), self._running = self._running, None
            line.close()
            with contextlib.suppress(ChildProcessError):  # the keeper reaps whatever has ended
                os.waitpid(pid, 0)
            apptainer.wait()

    def _open(self, program: Path) -> _Running:
        container = start_container(program, self._home)
        ours, theirs = socket.socketpair()
        kept = [theirs.fileno(), self._bell, container.hold.fileno(), *container.namespaces.values()]

        def enter() -> None:
            linux.setns(container.namespaces["pid"])  # which only its children are born into
            pid = linux.fork(lambda: _serve(theirs, container.namespaces, self._bell), kept)
            channel.send(theirs, {"pid": pid})

        try:
            with theirs, container.hold:
                os.waitpid(linux.fork(enter, kept), 0)
            return _Running(container.apptainer, channel.receive(ours)[0]["pid"], ours)
        except ConnectionError as error:
            raise InfrastructureError(_ENDED) from error
        finally:
            for namespace in container.namespaces.values():
                os.close(namespace)


def _serve(keeper: socket.socket, container: Mapping[str, int], bell: int) -> None:
    linux.set_title("r2e-nursery")
    linux.prctl(linux.SET_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    spares = _Spares(container, bell)
    with contextlib.suppress(ConnectionError), contextlib.closing(spares):
        while True:
            request, (caller,) = channel.receive(keeper)
            try:
                starting = spares.hand_over(request, caller)
            except OSError as error:
                channel.send(keeper, channel.fault(error))
                continue
            finally:
                os.close(caller)
            with starting:  # a spare that is made sooner takes the CPU from that root's FUSE servers
                channel.send(keeper, {})
                ready = channel.ready([keeper.fileno(), starting.fileno()])
            if keeper.fileno() not in ready:
                with contextlib.suppress(OSError):
                    spares.fork(request)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all of them, since their signal is ignored


class _Spares:
    """At most one supervisor that has no sandbox yet."""

    def __init__(self, container: Mapping[str, int], bell: int) -> None:
        self._container, self._bell = container, bell
        self._line: socket.socket | None = None

    def fork(self, request: channel.Message) -> socket.socket:
        """For a start like that one. What is cached is worked out before the fork, and so only once."""
        self.close()
        like = load(RootPlan, request["plan"])
        load(Contents, {})  # for its field types
        cpuinfo()
        worker.filter_of(like, watched=True)
        gc.freeze()  # forks then copy fewer pages
        self._line, theirs = socket.socketpair()
        with theirs:
            work = functools.partial(supervise, theirs, self._container, self._bell, Kind.of(like))
            linux.fork(work, [theirs.fileno(), self._bell, *self._container.values()])
        return self._line

    def hand_over(self, request: channel.Message, caller: int) -> socket.socket:
        """Returns a channel that the supervisor closes when its root is ready."""
        is_alive = self._line and not channel.ready([self._line.fileno()], 0)
        line = self._line if self._line and is_alive else self.fork(request)
        channel.send(line, request, [caller])
        self._line = None
        return line

    def close(self) -> None:
        if self._line:
            self._line.close()
        self._line = None
