"""One sandbox's supervisor: puts its root together, starts its init, and cleans up after it."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from r2e_release.runtime.base.errors import ReleaseError
from r2e_release.runtime.base.records import dump, load
from r2e_release.runtime.host import cpus, linux
from r2e_release.runtime.host.gauges import is_real_root
from r2e_release.runtime.host.scratch import remove_tree
from r2e_release.runtime.model.downloads import Door
from r2e_release.runtime.sandbox.keeper import doors, neighbours
from r2e_release.runtime.sandbox.keeper.mounted_folders import mount_tmpfs, take_back
from r2e_release.runtime.sandbox.keeper.observer import Observer
from r2e_release.runtime.sandbox.keeper.overlays import mount_overlay
from r2e_release.runtime.sandbox.keeper.quota import DiskQuota, MemoryQuota, Quota
from r2e_release.runtime.sandbox.keeper.sandbox_init import Init, Kind
from r2e_release.runtime.sandbox.keeper.warden import Warden
from r2e_release.runtime.sandbox.keeper.worker import IdleWorker
from r2e_release.runtime.sandbox.root import root_plan
from r2e_release.runtime.sandbox.root.finishing import finish_root, pass_owners_up
from r2e_release.runtime.sandbox.root.root_plan import RootPlan
from r2e_release.runtime.sandbox.root.stubs import Stubs
from r2e_release.runtime.sandbox.root.tracker import Tracker
from r2e_release.runtime.sandbox.traffic import channel

_CLOSE_SECONDS = 0.1  # between looks at a sandbox that is close to using up a share


def supervise(nursery: socket.socket, container: Mapping[str, int], bell: int, likely: Kind) -> None:
    """It is forked ahead of its sandbox, and makes a worker and namespaces of the `likely` kind meanwhile."""
    linux.set_title("r2e-supervisor")
    linux.prctl(linux.SET_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    init = idle = None
    with contextlib.suppress(OSError, ReleaseError):  # the start will try again, and say why
        init = Init(container, likely)
        idle = IdleWorker()
    try:
        request, (file,) = channel.receive(nursery)
    except ConnectionError:
        return
    caller = socket.socket(fileno=file)
    supervisor = Supervisor(request, init, idle)
    last: channel.Message = {}
    try:
        supervisor.start(container, caller, nursery)
        supervisor.serve(caller, bell)
    except ConnectionError:  # the caller has gone, or the init was killed
        pass
    except (OSError, ReleaseError) as error:
        last = channel.fault(error)
    finally:
        supervisor.clean_up()
    with contextlib.suppress(OSError):
        channel.send(caller, last)


class Supervisor:
    _warden: Warden
    _tracker: Tracker

    def __init__(self, request: channel.Message, init: Init | None, idle: IdleWorker | None) -> None:
        self._request = request
        self._plan = plan = load(RootPlan, request["plan"])
        self._cgroup: str | None = request["cgroup"]
        self._stubs = Stubs(plan.root)
        self._init = init
        self._held: list[int] = []  # descriptors that end with the processes
        self._namespaces: dict[str, int] = {}
        self._idle = idle
        self._workers = {idle.pid} if idle else set()
        self._server: subprocess.Popen[bytes] | None = None  # of a root on fuse-overlayfs
        self._quota = Quota(plan.folder, plan.shares.scratch)
        self._cpus: list[int] = []
        self._used_up: set[str] = set()  # the shares
        self._removed = 0  # bytes in files that are open and have no name
        self._close = False  # to using up a share
        self._events = select.epoll()
        self._observer = Observer(plan)
        self._listeners: set[int] = set()

    def start(self, container: Mapping[str, int], caller: socket.socket, nursery: socket.socket) -> None:
        if self._init and not self._init.fits(self._plan):
            unfit, self._init = self._init, None
            unfit.discard()
        init = self._init = self._init or Init(container, Kind.of(self._plan))
        self._namespaces = init.namespaces
        linux.unshare(linux.NEW_MOUNTS)
        served = f"/proc/{os.readlink('/proc/self')}/root{self._plan.root}"
        linux.mount("proc", "/proc", "proc")  # for the pids of the container, in which this process is
        self._make_root()
        self._cpus, _ = cpus.take_cpus(self._plan.folder.parent.parent, self._plan.cpus)  # until this ends
        mounts, masks = root_plan.make_mounts(self._plan, self._stubs), cpus.cpu_files(self._cpus)
        nursery.close()  # it may now fork the next supervisor
        self._warden = init.start(self._plan, mounts, masks)
        self._held += self._warden.descriptors
        self._events.register(init.line, select.EPOLLRDHUP)
        channel.send(caller, {"served": served if self._server else ""})

    def _make_root(self) -> None:
        plan = self._plan
        if plan.method != "in-place":
            self._quota = (MemoryQuota if plan.own_tmpfs else DiskQuota)(plan.folder, plan.shares.scratch)
        if plan.users == "real":
            pass_owners_up(plan)
        if plan.method == "copy":
            root_plan.copy_root(plan)
        elif plan.method != "in-place":
            self._server = mount_overlay(plan.folder, plan.image, plan.layers, plan.method)
        for tmpfs, folder in root_plan.tmpfs_folders(plan):
            mount_tmpfs(tmpfs, folder, plan)
        self._tracker = Tracker(plan, touched=finish_root(plan))
        self._quota.begin(root_plan.mark_time(plan))

    def serve(self, caller: socket.socket, bell: int) -> None:
        """Until the caller says stop. `ConnectionError` once it or the sandbox has gone."""
        events = self._events
        events.register(caller, select.EPOLLIN)
        events.register(bell, select.EPOLLIN | select.EPOLLET)
        pause = _CLOSE_SECONDS
        while True:
            ready = dict(events.poll(pause if self._close else None))
            calls = {file: ready.pop(file) for file in self._listeners & ready.keys()}
            self._answer_calls(calls)
            if calls and not ready:
                continue
            if caller.fileno() not in ready or bell in ready:
                began = time.monotonic()
                self._look()
                pause = max(_CLOSE_SECONDS, 4 * (time.monotonic() - began))
            if caller.fileno() not in ready:
                continue
            request, files = channel.receive(caller)
            if request["do"] == "worker":
                self._add_worker(files[0])
            elif request["do"] == "look":
                full = self._look(room=request["room"], reserve=request["reserve"])
                channel.send(caller, {"used_up": sorted(self._used_up), "disk_full": full})
            elif request["do"] == "sightings":
                channel.send(caller, dump(self._observer.report()))
            elif request["do"] == "low-port":
                channel.send(caller, {"wanted": self._observer.wants_low_port})
            elif request["do"] == "offer":
                with neighbours.offered(self._plan, self._namespaces, request["folder"]) as offer:
                    channel.send(caller, {}, offer)
            elif request["do"] == "adopt":
                self._namespaces = neighbours.adopt(self._namespaces, request["folder"], files[0])
                channel.send(caller, {})
            elif request["do"] == "doors":
                network, wanted = self._namespaces["net"], [load(Door, it) for it in request["doors"]]
                work = functools.partial(doors.open_doors, network, wanted, caller)
                os.waitpid(linux.fork(work, [network, caller.fileno()]), 0)
            elif request["do"] == "save":
                self._save(Path(request["target"]))
                channel.send(caller, {"saved": True})
                return
            else:
                with self._quota.lifted():
                    channel.send(caller, self._tracker.answer(request))

    def _answer_calls(self, ready: Mapping[int, int]) -> None:
        for listener, event in ready.items():
            if event & select.EPOLLIN:
                self._observer.answer(listener)
            else:
                self._listeners.remove(listener)
                self._events.unregister(listener)
                os.close(listener)

    def _look(self, *, room: bool = False, reserve: bool = False) -> bool:
        """Hold the sandbox to its shares. Returns whether a new command's writes must be made to fail.

        With `reserve`, a full sandbox gets more scratch, and loses the processes that would take it.
        """
        disk = self._quota.state(self._removed)
        full, counted = disk in ("full", "growing"), isinstance(self._quota, DiskQuota)
        told = "growing" if full and reserve else disk if counted else ""
        found = self._warden.look(told, room=room)
        self._removed = found.removed
        self._close = found.close or (
            counted and (disk != "roomy" or self._removed > self._plan.shares.scratch / 8)
        )
        self._used_up.update(found.used_up, ["scratch"] if full else [])
        if reserve:
            self._quota.add_reserve()
        return full and counted and not reserve

    def _add_worker(self, file: int) -> None:
        self._workers = {pid for pid in self._workers if not os.waitpid(pid, os.WNOHANG)[0]}
        idle, self._idle = self._idle, None
        # One that was forked ahead may be dead, and lacks this process's /proc, which a lister reads.
        if idle and (idle.pid not in self._workers or self._plan.order):
            idle.line.close()
            idle = None
        worker = idle or IdleWorker()
        self._workers.add(worker.pid)
        with worker.line as ours, socket.socket(fileno=file) as caller, contextlib.suppress(ConnectionError):
            post = {**self._request, "cpus": self._cpus}
            channel.send(ours, post, [caller.fileno(), *self._namespaces.values()])
            for listener in channel.receive(ours)[1] if self._plan.watch else ():
                self._listeners.add(listener)
                self._events.register(listener, select.EPOLLIN)

    def _end_processes(self) -> None:
        """The end of the init takes all of the task's processes with it."""
        if self._init:
            os.kill(self._init.pid, signal.SIGKILL)
        self._init = None
        if self._server:
            self._server.kill()
            self._server.wait()
        while self._workers:
            os.kill(self._workers.pop(), signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        for descriptor in (*self._namespaces.values(), *self._held):
            os.close(descriptor)
        self._namespaces, self._held = {}, []

    def _save(self, target: Path) -> None:
        self._end_processes()
        self._stubs.remove(self._tracker.folder)
        with self._quota.lifted():
            self._tracker.save_all(target)

    def clean_up(self) -> None:
        self._end_processes()
        if self._plan.method == "in-place":
            self._stubs.remove()
        elif self._plan.users == "real" and not is_real_root():
            for mount in self._plan.mounts:
                if mount.writable:
                    take_back(mount.source)
        for _, folder in ((None, self._plan.folder / "root"), *root_plan.tmpfs_folders(self._plan)):
            with contextlib.suppress(OSError):
                linux.unmount(folder)
        if isinstance(self._quota, MemoryQuota):
            linux.unmount(self._plan.folder)
        remove_tree(self._plan.folder)
        if self._cgroup:
            with contextlib.suppress(OSError):
                os.rmdir(self._cgroup)
