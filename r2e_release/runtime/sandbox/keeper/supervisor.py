"""One sandbox's supervisor: puts its root together, has Apptainer start it, and cleans up after it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
from pathlib import Path

from r2e_release.runtime.errors import InfrastructureError, ReleaseError
from r2e_release.runtime.records import load
from r2e_release.runtime.sandbox import channel, layers, rootfs
from r2e_release.runtime.sandbox.container import require_isolation
from r2e_release.runtime.sandbox.keeper import init, linux, worker
from r2e_release.runtime.sandbox.keeper.holder import READY
from r2e_release.runtime.sandbox.programs import apptainer_environment
from r2e_release.runtime.sandbox.rootfs import RootPlan
from r2e_release.runtime.sandbox.scratch import remove_tree
from r2e_release.runtime.sandbox.stubs import Stubs

_NAMESPACES = ("user", "ipc", "uts", "net", "mnt", "pid")  # in the order in which they are joined
_START_DEADLINE = 300
_CREDENTIALS = struct.Struct("3i")


def supervise(caller: socket.socket, request: channel.Message, home: Path) -> None:
    supervisor = Supervisor(load(RootPlan, request["plan"]), request["cgroup"])
    last: channel.Message = {}
    try:
        supervisor.start(Path(request["program"]), home, caller)
        supervisor.serve(caller)
    except (OSError, ReleaseError) as error:
        last = {"fault": str(error)}
    finally:
        supervisor.clean_up()
    with contextlib.suppress(OSError):
        channel.send(caller, last)


class Supervisor:
    def __init__(self, plan: RootPlan, cgroup: str | None) -> None:
        self._plan = plan
        self._cgroup = cgroup
        self._stubs = Stubs(plan.root)
        self._apptainer: subprocess.Popen[bytes] | None = None
        self._holder = 0  # the container's first process
        self._hold, self._held = socket.socketpair()
        self._namespaces: dict[str, int] = {}
        self._workers: set[int] = set()
        self._started_ns = 0

    def start(self, program: Path, home: Path, caller: socket.socket) -> None:
        linux.set_title("r2e-supervisor")
        linux.prctl(linux.SET_SUBREAPER, 1)
        linux.unshare(linux.NEW_MOUNTS)
        if self._plan.method == "overlay":
            _mount_overlay(self._plan)
        elif self._plan.method == "copy":
            rootfs.copy_root(self._plan)
        self._started_ns = rootfs.mark_time(self._plan)
        self._start_container(program, home)
        require_isolation(self._holder, self._plan.network)
        for name in _NAMESPACES:
            if name != "net" or self._plan.network == "none":
                self._namespaces[name] = os.open(f"/proc/{self._holder}/ns/{name}", os.O_RDONLY)
        pulse, self._namespaces["pid"] = init.start(list(self._namespaces.values()))
        with pulse:
            channel.send(caller, {}, [pulse.fileno()])

    def _start_container(self, program: Path, home: Path) -> None:
        options = rootfs.container_options(self._plan, self._stubs, home / "metadata")
        command = [str(program), "--config", str(home / "apptainer.conf"), "exec", "--userns", "--pid"]
        command.append("--no-init")
        self._hold.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)  # tells who wrote
        self._hold.settimeout(_START_DEADLINE)
        with self._held:
            self._apptainer = subprocess.Popen(
                [*command, *options, "--pwd", "/", self._plan.root, f"{rootfs.METADATA}/hold"],
                stdin=self._held.fileno(),
                stdout=self._held.fileno(),
                stderr=self._held.fileno(),
                env=apptainer_environment(home),
            )
        said = b""
        while True:
            words, attached, _, _ = self._hold.recvmsg(65536, socket.CMSG_SPACE(_CREDENTIALS.size))
            said += words
            if not words:
                cause = said.decode(errors="replace").strip()[-2000:] or "it was killed"
                raise InfrastructureError(f"{program.name} could not start the sandbox: {cause}")
            if words == READY:
                self._holder = _CREDENTIALS.unpack(attached[0][2])[0]
                return

    def serve(self, caller: socket.socket) -> None:
        """Until the caller says stop, or has gone."""
        while True:
            try:
                request, files = channel.receive(caller)
            except ConnectionError:
                return
            if request["do"] == "worker":
                self._add_worker(files[0])
            elif request["do"] == "save":
                self._save(Path(request["target"]))
                return

    def _add_worker(self, file: int) -> None:
        self._workers = {pid for pid in self._workers if not os.waitpid(pid, os.WNOHANG)[0]}
        namespaces = list(self._namespaces.values())
        self._workers.add(
            linux.fork(lambda: worker.work(file, namespaces, self._cgroup), [file, *namespaces])
        )
        os.close(file)

    def _end_processes(self) -> None:
        """The end of the container's first process takes all others with it."""
        if self._holder and not _has_closed(self._hold):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._holder, signal.SIGKILL)
        self._hold.close()
        self._holder = 0
        if self._apptainer:
            self._apptainer.kill()
            self._apptainer.wait()
        while self._workers:
            os.kill(self._workers.pop(), signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])

    def _save(self, target: Path) -> None:
        plan = self._plan
        self._end_processes()
        self._stubs.remove()
        if plan.method == "overlay" and not plan.layer:
            linux.unmount(plan.root)
            layers.pack_upper(plan.folder / "upper", plan.image, target)
        else:
            layers.pack_difference(plan.root, plan.image, self._started_ns, plan.folder / "changed", target)

    def clean_up(self) -> None:
        self._end_processes()
        if self._plan.method == "in-place":
            self._stubs.remove()
        with contextlib.suppress(OSError):
            linux.unmount(self._plan.folder / "root")
        remove_tree(self._plan.folder)
        if self._cgroup:
            with contextlib.suppress(OSError):
                os.rmdir(self._cgroup)


def _has_closed(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def _mount_overlay(plan: RootPlan) -> None:
    """The options name links in the sandbox's folder, so /proc/mounts shows no path of the host."""
    os.chdir(plan.folder)
    for name in ("root", "upper", "work", "removed"):
        os.mkdir(name)
    os.symlink(plan.image, "image")
    lower = "image"
    if plan.layer:
        os.symlink(plan.layer / "files", "layer")
        layers.make_whiteouts(plan.layer, Path("removed"))
        lower = "layer:removed:image"
    options = f"lowerdir={lower},upperdir=upper,workdir=work,userxattr"
    try:
        linux.mount("overlay", "root", "overlay", options=f"{options},volatile")  # no sync of the whole disk
    except OSError:
        linux.mount("overlay", "root", "overlay", options=options)
    os.chdir("/")
