"""The sandbox's init: process 1 of the namespaces that it makes inside those of the shared container.

Once all is mounted it becomes the holder. No signal from a task reaches it, so `kill -9 -1` ends only the
task's own processes. It reaps orphans, and makes the calls that the warden cannot make from outside.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.errors import InfrastructureError, ReleaseError
from r2e_release.runtime.host import id_ranges, linux
from r2e_release.runtime.host.gauges import kernel_version
from r2e_release.runtime.model.sandbox_spec import Mount
from r2e_release.runtime.sandbox.container import METADATA
from r2e_release.runtime.sandbox.keeper import sandbox_mounts
from r2e_release.runtime.sandbox.keeper.holder import Holder
from r2e_release.runtime.sandbox.keeper.interface import add_interface
from r2e_release.runtime.sandbox.keeper.shared_container import INIT
from r2e_release.runtime.sandbox.keeper.warden import RESERVED_PIDS, Warden
from r2e_release.runtime.sandbox.root.root_plan import HOSTNAME, RootPlan
from r2e_release.runtime.sandbox.traffic import channel

#: In the order in which they are joined, after the user namespace.
_NAMESPACES = {
    "ipc": linux.NEW_IPC,
    "uts": linux.NEW_NAMES,
    "net": linux.NEW_NETWORK,
    "mnt": linux.NEW_MOUNTS,
    "pid": linux.NEW_PIDS,
}
#: Before Linux 6.14, the one pid_max is the host's.
_HAS_OWN_PID_MAX = kernel_version() >= (6, 14)
_ARCHITECTURE = host_architecture()


@dataclass(frozen=True)
class Kind:
    """What the namespaces depend on."""

    own_network: bool
    real_users: bool

    @classmethod
    def of(cls, plan: RootPlan) -> Kind:
        return cls(plan.network == "none", plan.users == "real")


class Init:
    """A child of this process. It is made with its namespaces, and gets its root from `start`."""

    def __init__(self, container: Mapping[str, int], kind: Kind) -> None:
        """`container` has the namespaces of the shared one."""
        self.kind = kind
        own = {name: flag for name, flag in _NAMESPACES.items() if name != "net" or kind.own_network}
        self.line, theirs = socket.socketpair()

        def nest() -> None:
            try:
                _leave_container(container, kind, sum(own.values()))
                linux.fork(lambda: _be_init(theirs, kind, ["user", *own]), [theirs.fileno()])
            except (OSError, ReleaseError) as error:
                channel.send(theirs, {"fault": f"cannot make the sandbox's namespaces: {error}"})

        with theirs:
            os.waitpid(linux.fork(nest, [theirs.fileno(), *container.values()]), 0)
        answer, namespaces = self._answer()
        self.pid: int = answer["pid"]
        self.namespaces = dict(zip(["user", *own], namespaces))

    def fits(self, plan: RootPlan) -> bool:
        return self.kind == Kind.of(plan) and not channel.ready([self.line.fileno()], 0)

    def discard(self) -> None:
        self.line.close()
        os.waitpid(self.pid, 0)
        for namespace in self.namespaces.values():
            os.close(namespace)

    def start(self, plan: RootPlan, mounts: Sequence[Mount], masks: Mapping[str, bytes]) -> Warden:
        """`masks` stand in for files of /proc and /sys."""
        order = {
            "memory": plan.shares.memory,
            "processes": plan.shares.processes,
            "mounts": [(mount.target, mount.writable) for mount in mounts],
            "masks": {path: data.decode("latin-1") for path, data in masks.items()},
        }
        with contextlib.ExitStack() as stack:
            trees = []
            for source in (plan.root, *(mount.source for mount in mounts)):
                trees.append(linux.clone_mount(source, recursive=True))
                stack.callback(os.close, trees[-1])
            channel.send(self.line, order, trees)
        _, (proc, shm) = self._answer()
        holder = Holder(self.line, _ARCHITECTURE)
        holder.order("prctl", linux.SET_DUMPABLE, 0)  # the warden's look before each command waits for it
        return Warden(plan.shares, holder, proc, shm)

    def _answer(self) -> tuple[channel.Message, list[int]]:
        try:
            return channel.answer(self.line)
        except ConnectionError as error:
            raise InfrastructureError("the sandbox ended as it started") from error


def _leave_container(container: Mapping[str, int], kind: Kind, flags: int) -> None:
    """Go into it, and from there into new namespaces. Processes are counted by user namespace."""
    linux.setns(container["user"])
    linux.setns(container["mnt"])
    sys.meta_path.clear()  # from here on, an import would load the task's code
    if kind.real_users:
        id_ranges.enter()
        linux.unshare(flags)
    else:
        linux.new_user_namespace(0, 0, flags)


def _be_init(supervisor: socket.socket, kind: Kind, names: Sequence[str]) -> None:
    try:
        pid = int(os.readlink("/proc/self"))  # this /proc is still the container's
        programs = os.open(METADATA, os.O_PATH)
        socket.sethostname(HOSTNAME)
        if kind.own_network:
            add_interface()
        channel.send(supervisor, {"pid": pid}, [os.open(f"/proc/self/ns/{it}", os.O_RDONLY) for it in names])
        order, (root, *trees) = channel.receive(supervisor)
        _set_kernel_limits(order["memory"], order["processes"])
        proc = sandbox_mounts.enter_root(root, real_users=kind.real_users)
        sandbox_mounts.attach(order["mounts"], trees)
        sandbox_mounts.seal(proc, order["memory"], order["masks"])
        watched = [proc, os.open("/dev/shm", os.O_PATH)]
    except ConnectionError:  # no sandbox needs it
        return
    except OSError as error:
        channel.send(supervisor, {"fault": f"cannot finish the sandbox's mounts: {error}"})
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.send(supervisor, {}, watched)
    for stream in (0, 1):
        os.dup2(supervisor.fileno(), stream)
    linux.execute_at(programs, INIT)


def _set_kernel_limits(memory: int, processes: int) -> None:
    """Each belongs to one of the sandbox's namespaces. An older kernel lets only the host's root set them."""
    limits = {"shmall": memory // 4 // os.sysconf("SC_PAGE_SIZE")}
    if _HAS_OWN_PID_MAX:  # unlike RLIMIT_NPROC, it holds root too
        limits["pid_max"] = processes + RESERVED_PIDS
    for name, value in limits.items():
        with contextlib.suppress(OSError):
            Path("/proc/sys/kernel", name).write_bytes(b"%d" % value)
