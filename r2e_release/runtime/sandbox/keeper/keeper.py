"""The keeper: holds the image mounts, and the container in which the sandboxes start.

A request comes with a channel of its own. Its mounts are in use for as long as that channel is open.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import sys
from pathlib import Path

from r2e_release.runtime.base.errors import MachineError, ReleaseError
from r2e_release.runtime.base.process import run
from r2e_release.runtime.host import id_ranges, linux, scratch
from r2e_release.runtime.host.obstacles import no_user_namespace
from r2e_release.runtime.host.programs import apptainer_environment
from r2e_release.runtime.sandbox.keeper import lister, shared_container
from r2e_release.runtime.sandbox.keeper.borrowed_mounts import Mounts
from r2e_release.runtime.sandbox.keeper.emulation import register_emulator
from r2e_release.runtime.sandbox.keeper.nursery import Nursery
from r2e_release.runtime.sandbox.traffic import channel


class Keeper:
    def __init__(self, home: Path, caller: socket.socket, bell: int) -> None:
        self._home = home
        self._mounts = Mounts(home)
        self._caller = caller
        self._leases: dict[int, tuple[socket.socket, list[str]]] = {}
        self._nursery = Nursery(home, bell)

    def serve(self) -> None:
        """Until the caller has gone."""
        while True:
            for descriptor in channel.ready([self._caller.fileno(), *self._leases]):
                if descriptor in self._leases:
                    lease, names = self._leases.pop(descriptor)
                    lease.close()
                    for name in names:
                        self._mounts.release(name)
                    continue
                try:
                    request, (file,) = channel.receive(self._caller)
                except ConnectionError:
                    return
                self._answer(request, socket.socket(fileno=file))
            self._reap()

    def close(self) -> None:
        """Waits for no lender that other keepers still use."""
        self._mounts.close()
        self._nursery.close()
        self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def _lease(self, request: channel.Message, asker: socket.socket) -> list[str]:
        """If one file fails, those before it are released when the asker closes its channel."""
        lease = asker.dup()
        names: list[str] = []
        self._leases[lease.fileno()] = lease, names
        for file in request["files"]:
            names.append(self._mounts.acquire(Path(file), Path(request["program"]), request["circle"]))
        return [str(self._home / name) for name in names]

    def _answer(self, request: channel.Message, asker: socket.socket) -> None:
        with asker, contextlib.suppress(ConnectionError):
            try:
                if request["do"] == "mount":
                    channel.send(asker, {"folders": self._lease(request, asker), "keeper": os.getpid()})
                elif request["do"] == "emulate":
                    register_emulator(self._home, request["architecture"], Path(request["program"]))
                    channel.send(asker, {})
                elif request["do"] == "output":
                    done = run(request["command"], env=apptainer_environment(self._home))
                    channel.send(asker, {"output": done.stdout.decode(errors="replace")})
                elif request["do"] == "try network":
                    status = os.waitpid(linux.fork(lambda: linux.unshare(linux.NEW_NETWORK)), 0)[1]
                    channel.send(asker, {"works": status == 0})
                elif request["do"] == "try order":
                    status = os.waitpid(linux.fork(lambda: lister.try_on(self._home)), 0)[1]
                    channel.send(asker, {"works": status == 0})
                else:
                    self._nursery.start_sandbox(request, asker)
            except (OSError, ReleaseError) as error:
                channel.send(asker, channel.fault(error))


def main() -> None:
    """Arguments: the scratch folder, the descriptor of the monitor's bell, and `all` or `one` for its ids.

    The channel to the caller is standard input.
    """
    caller = socket.socket(fileno=os.dup(0))
    try:
        if sys.argv[-1] != "inside":
            _enter_namespaces()
        bell = int(sys.argv[2])
        os.set_inheritable(bell, False)
        with scratch.temporary(Path(sys.argv[1])) as home:
            _furnish(home)
            keeper = Keeper(home, caller, bell)
            try:
                channel.send(caller, {})
                keeper.serve()
            finally:
                keeper.close()
                linux.unmount(home)
    except (OSError, ReleaseError) as error:
        with contextlib.suppress(OSError):
            channel.send(caller, channel.fault(error))


def _enter_namespaces() -> None:
    """Then start again from a read-only mount of Python: a task could reach that file as /proc/self/exe."""
    try:
        id_ranges.enter() if sys.argv[3] == "all" else linux.new_user_namespace(0, 0)
        linux.unshare(linux.NEW_MOUNTS)
        # As a slave, it also gets what is mounted later, such as an automounted project folder.
        linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
    except OSError as error:  # "No space left on device" is how the kernel says that their limit is 0
        raise no_user_namespace(str(error.strerror), at_limit=error.errno == errno.ENOSPC) from error
    linux.bind_read_only(os.readlink("/proc/self/exe"))
    words = Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1]
    os.execv(sys.executable, [*words, b"inside"])


def _furnish(home: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)  # what the caller ignores, commands must not
    linux.set_title("r2e-keeper")
    linux.prctl(linux.SET_SUBREAPER, 1)
    if id_ranges.has_all_ids():  # NFS and Lustre refuse this
        os.chown(home, 1, 1)
        os.chown(home, 0, 0)
    linux.mount("tmpfs", home, "tmpfs", options="mode=700")
    try:
        os.close(linux.clone_mount(home))
    except OSError as error:
        raise MachineError(
            f"this kernel cannot hand a mount to a sandbox ({error.strerror})",
            hint="Every mode but `instance` needs open_tree and move_mount, which came with Linux 5.2.",
        ) from error
    shared_container.furnish(home)
