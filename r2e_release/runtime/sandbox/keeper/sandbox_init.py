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
from pathlib import Path
from typing import NamedTuple

from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.errors import InfrastructureError, ReleaseError
from r2e_release.runtime.host import id_ranges, linux
from r2e_release.runtime.host.gauges import kernel_version
from r2e_release.runtime.model.sandbox_spec import Mount
from r2e_release.runtime.sandbox.bounds.shares import Shares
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


class Init(NamedTuple):
    pid: int
    holder: Holder
    namespaces: dict[str, int]
    warden: Warden


def start(
    container: Mapping[str, int], plan: RootPlan, mounts: Sequence[Mount], masks: Mapping[str, bytes]
) -> Init:
    """`container` has the namespaces of the shared one. The init ends up a child of this process."""
    own = {name: flag for name, flag in _NAMESPACES.items() if name != "net" or plan.network == "none"}
    names = ["user", *own]
    ours, theirs = socket.socketpair()

    def nest() -> None:
        try:
            sources = (plan.root, *(mount.source for mount in mounts))
            trees = [linux.clone_mount(source, recursive=True) for source in sources]
            _leave_container(container, plan, sum(own.values()))
            linux.fork(lambda: _be_init(theirs, plan, mounts, trees, masks, names), [theirs.fileno(), *trees])
        except (OSError, ReleaseError) as error:
            channel.send(theirs, {"fault": f"cannot make the sandbox's namespaces: {error}"})

    with theirs:
        os.waitpid(linux.fork(nest, [theirs.fileno(), *container.values()]), 0)
    try:
        answer, (proc, shm, *namespaces) = channel.answer(ours)
        holder = Holder(ours, _ARCHITECTURE)
        holder.call("prctl", linux.SET_DUMPABLE, 0)
    except ConnectionError as error:
        raise InfrastructureError("the sandbox ended as it started") from error
    warden = Warden(plan.shares, holder, proc, shm)
    return Init(answer["pid"], holder, dict(zip(names, namespaces)), warden)


def _leave_container(container: Mapping[str, int], plan: RootPlan, flags: int) -> None:
    """Go into it, and from there into new namespaces. Processes are counted by user namespace."""
    linux.setns(container["user"])
    linux.setns(container["mnt"])
    sys.meta_path.clear()  # from here on, an import would load the task's code
    if plan.users == "real":
        id_ranges.enter()
        linux.unshare(flags)
    else:
        linux.new_user_namespace(0, 0, flags)


def _be_init(
    supervisor: socket.socket,
    plan: RootPlan,
    mounts: Sequence[Mount],
    trees: Sequence[int],
    masks: Mapping[str, bytes],
    names: Sequence[str],
) -> None:
    try:
        pid = int(os.readlink("/proc/self"))  # this /proc is still the container's
        namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in names]
        programs = os.open(METADATA, os.O_PATH)
        socket.sethostname(HOSTNAME)
        _set_kernel_limits(plan.shares)
        if plan.network == "none":
            add_interface()
        sandbox_mounts.enter_root(plan, trees[0])
        sandbox_mounts.attach(mounts, trees[1:])
        sandbox_mounts.seal(plan, masks)
        watched = [os.open(folder, os.O_PATH) for folder in ("/proc", "/dev/shm")]
    except OSError as error:
        channel.send(supervisor, {"fault": f"cannot finish the sandbox's mounts: {error}"})
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.send(supervisor, {"pid": pid}, [*watched, *namespaces])
    for stream in (0, 1):
        os.dup2(supervisor.fileno(), stream)
    os.execve(f"/proc/self/fd/{programs}/{INIT}", [INIT], {})


def _set_kernel_limits(shares: Shares) -> None:
    """Each belongs to one of the sandbox's namespaces. An older kernel lets only the host's root set them."""
    limits = {"shmall": shares.memory // 4 // os.sysconf("SC_PAGE_SIZE")}
    if _HAS_OWN_PID_MAX:  # unlike RLIMIT_NPROC, it holds root too
        limits["pid_max"] = shares.processes + RESERVED_PIDS
    for name, value in limits.items():
        with contextlib.suppress(OSError):
            Path("/proc/sys/kernel", name).write_bytes(b"%d" % value)
