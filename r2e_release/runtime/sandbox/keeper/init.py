"""The sandbox's init: process 1 of a PID namespace inside Apptainer's.

No signal from a task reaches it, so `kill -9 -1` ends only the task's own processes. It reaps orphans,
and echoes what it is sent, which is how the caller knows that the sandbox lives.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Sequence

from r2e_release.runtime.errors import InfrastructureError
from r2e_release.runtime.sandbox import channel
from r2e_release.runtime.sandbox.keeper import linux
from r2e_release.runtime.sandbox.rootfs import METADATA
from r2e_release.runtime.sandbox.scratch import mount_table

_SAFE = linux.NO_SUID | linux.NO_DEVICES | linux.NO_EXEC
# When the user is the host's root, file permissions would let a task change the host through these.
_READ_ONLY = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "driver", "mtrr", "dynamic_debug")
_HIDDEN = ("kcore", "keys", "timer_list", "sched_debug")
_DEVICES = ("null", "zero", "random", "urandom", "tty", "full")


def start(namespaces: Sequence[int]) -> tuple[socket.socket, int]:
    """Returns the channel to it, and its PID namespace."""
    ours, theirs = socket.socketpair()

    def join() -> None:
        linux.set_title("init")
        for namespace in namespaces:
            linux.setns(namespace)
        linux.fork(nest, [theirs.fileno()])

    def nest() -> None:
        linux.unshare(linux.NEW_PIDS)
        linux.fork(lambda: _be_init(theirs), [theirs.fileno()])

    with theirs:
        linux.fork(join, [theirs.fileno(), *namespaces])
    try:
        return ours, channel.answer(ours)[1][0]
    except ConnectionError as error:
        raise InfrastructureError("the sandbox ended as it started") from error


def _be_init(pulse: socket.socket) -> None:
    try:
        _seal_mounts()
        namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    except OSError as error:
        channel.send(pulse, {"fault": f"cannot finish the sandbox's mounts: {error}"})
        return
    linux.prctl(linux.SET_DUMPABLE, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.send(pulse, {}, [namespace])
    with contextlib.suppress(ConnectionError):
        while data := pulse.recv(1):
            pulse.send(data)


def _seal_mounts() -> None:
    linux.mount("proc", "/proc", "proc", _SAFE)
    try:
        linux.mount("sysfs", "/sys", "sysfs", _SAFE | linux.READ_ONLY)
    except OSError:  # with the host's network, only the host's own can be had
        for point, _ in mount_table():
            if f"{point}/".startswith("/sys/"):
                with contextlib.suppress(PermissionError, FileNotFoundError):  # out of reach for tasks too
                    linux.make_read_only(point)
    for name in _READ_ONLY:
        with contextlib.suppress(FileNotFoundError):
            linux.bind_read_only(f"/proc/{name}")
    for name in _DEVICES:
        with contextlib.suppress(FileNotFoundError):
            linux.make_read_only(f"/dev/{name}")
    for name in _HIDDEN:
        with contextlib.suppress(FileNotFoundError):
            linux.mount("/dev/null", f"/proc/{name}", flags=linux.BIND)
    linux.mount("shm", "/dev/shm", "tmpfs", linux.NO_SUID | linux.NO_DEVICES, "mode=1777")
    linux.unmount(METADATA)
