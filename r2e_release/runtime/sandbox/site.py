"""This machine as a place to run sandboxes: probed once, then used by any number of threads."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple

from r2e_release.runtime.base.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.base.errors import InfrastructureError, MachineError, machine_faults
from r2e_release.runtime.base.process import run
from r2e_release.runtime.base.turns import turn_at
from r2e_release.runtime.host import id_ranges
from r2e_release.runtime.host.cgroups import find_delegation, limited
from r2e_release.runtime.host.cpus import cpu_count, thread_variables
from r2e_release.runtime.host.gauges import is_real_root
from r2e_release.runtime.host.memory import MemoryWatch
from r2e_release.runtime.host.obstacles import NETWORK_HINT, setting
from r2e_release.runtime.host.programs import apptainer_environment, find_apptainer, find_tool
from r2e_release.runtime.host.rlimits import raise_own_limits, require_width
from r2e_release.runtime.host.scratch import (
    MEMORY_FILESYSTEMS,
    filesystem_of,
    lock,
    open_scratch,
    require_programs,
    require_room,
    temporary,
)
from r2e_release.runtime.host.squash import place_of
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.sandbox_spec import Mount, Profile, SandboxSpec
from r2e_release.runtime.sandbox.bounds.health import Health
from r2e_release.runtime.sandbox.bounds.monitor import Monitor
from r2e_release.runtime.sandbox.bounds.shares import Shares, find_shares
from r2e_release.runtime.sandbox.instance.instance import InstanceContainer
from r2e_release.runtime.sandbox.keeper.calls import CAN_LISTEN
from r2e_release.runtime.sandbox.keeper.emulation import find_emulator, host_emulates
from r2e_release.runtime.sandbox.keeper_client import KeeperClient, NamespaceContainer
from r2e_release.runtime.sandbox.probe import probe
from r2e_release.runtime.sandbox.root.modes import MODES, Mode, mode_named
from r2e_release.runtime.sandbox.root.root_plan import RootPlan
from r2e_release.runtime.sandbox.root.unpacked_trees import evict_owned, unpacked
from r2e_release.runtime.sandbox.sandbox import Sandbox

#: The kernel stacks 500 folders, and a layer that removes something takes two.
MOST_LAYERS = 249
_CANNOT_START = "cannot set up the sandbox"
#: All that a sandbox has mounted, besides what its spec asks for.
_MOUNTS = ("/dev", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/proc", "/sys")


class Tree(NamedTuple):
    """The folder of an image or a layer."""

    kept: Path  # as the keeper's processes see it
    visible: Path  # as this process does


class Site:
    def __init__(self, scratch: Path, program: Path, mode: Mode, *, real_users: bool = False) -> None:
        self.scratch = scratch
        self.program = program
        self.mode = mode
        self.real_users = real_users  # in every sandbox: see `with_users`
        #: Why `with_users` gave this site itself.
        self.why_one_user = ""
        self._twin = self if real_users else None
        #: How offline sandboxes are cut off: as a profile's `network`, or None where they cannot be.
        self.cut: Literal["none", "no-sockets"] | None = "none"
        self.in_memory = filesystem_of(scratch) in MEMORY_FILESYSTEMS
        raise_own_limits()
        self._monitor = Monitor(scratch)
        self._keeper = KeeperClient(scratch, self._monitor.bell, all_ids=real_users)
        self._delegation = find_delegation() if mode.namespaces else None
        self._lock = threading.Lock()
        self._profiles: dict[str, Profile] = {}
        self._emulated: set[str] = set()
        self._sandboxes: set[Sandbox] = set()
        self._starting = 0
        # Hundreds that start together only slow each other down, and each holds more while it starts.
        self._turns = threading.Semaphore(min(64, max(8, len(os.sched_getaffinity(0)))))
        self._quiet = threading.Condition(self._lock)
        self._closed = False
        #: What ends with the site, after its sandboxes.
        self.belongings = contextlib.ExitStack()

    @classmethod
    def open(cls, scratch: Path | None = None, mode: str | None = None) -> Site:
        """The best mode that works here, or the one named. `MachineError` says why none does."""
        mode = mode or os.environ.get("R2E_RELEASE_MODE")
        wanted = (mode_named(mode),) if mode else MODES
        program, folder = find_apptainer(), open_scratch(scratch)
        causes: dict[str, MachineError] = {}
        for each in wanted:
            require_room(folder)
            site = cls(folder, program, each)
            try:
                site.probe()
            except BaseException as error:
                site.close()
                if not isinstance(error, MachineError):
                    raise
                causes[each.name] = error
            else:
                return site
        lines = (f"  {name}: {error.message}" for name, error in causes.items())
        # The modes that need the least come last, so what keeps `copy` from working is what to fix.
        hint = causes.get("copy", causes[wanted[0].name]).hint
        raise MachineError(
            "\n".join(["no sandbox can run on this machine:", *lines]),
            hint=hint or "`r2e-release doctor` says more.",
        )

    def __enter__(self) -> Site:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def temporary(self) -> AbstractContextManager[Path]:
        """A folder on scratch. If this process is killed, the next one frees it."""
        return temporary(self.scratch)

    def probe(self) -> None:
        """Find how the network can be cut, and try a real sandbox on this very scratch."""
        if not self.mode.namespaces and os.geteuid() == 0:
            raise MachineError("tasks would have all of root's rights; run as another user")
        if self.mode.namespaces:
            self.cut = "none" if self._keeper.can("try network") else "no-sockets"
        elif setting("user.max_net_namespaces") == 0:
            self.cut = None
        try:
            self._probe()
        except MachineError:
            if not self._delegation:
                raise
            self._delegation = None  # this process may be outside that cgroup's reach
            self._probe()

    def _probe(self) -> None:
        with machine_faults(_CANNOT_START), self.temporary() as folder:
            probe(self, folder)

    def with_users(self) -> Site:
        """This site with Docker's users in each sandbox, where that works. It ends with this one."""
        with turn_at(("users", id(self))):
            if self._twin is None:
                self._require_open()
                self._twin = self._open_twin()
            return self._twin

    def in_use(self) -> set[Site]:
        """This site, and the one of `with_users` if that has been opened."""
        return {self, self._twin or self}

    def _open_twin(self) -> Site:
        lacking = "" if self.mode.namespaces else "`instance` mode has no user namespace"
        self.why_one_user = lacking or id_ranges.why_one_user()
        if self.why_one_user:
            return self
        # A root on fuse-overlayfs admits either the sandbox's other users or this process, but not both.
        mode = mode_named("copy") if self.mode.method == "fuse-overlayfs" else self.mode
        twin = Site(self.scratch, self.program, mode, real_users=True)
        self.belongings.callback(evict_owned, self.scratch)
        self.belongings.enter_context(twin)
        try:
            twin.probe()
        except MachineError as error:
            self.why_one_user = f"a sandbox with your range of ids does not start: {error.message}"
            return self
        return twin

    def require_builds(self) -> None:
        """Raise unless a RUN step can work here, so that no task is blamed for it."""
        if not self.mode.namespaces:
            raise MachineError(
                "images cannot be built in `instance` mode, which has no root emulation",
                hint="Build --until images on a node with user namespaces, and move the work folder here.",
            )
        require_programs(self.scratch)

    def require_offline(self, *, relays: bool = False) -> None:
        """Raise unless a sandbox can be cut off, and with `relays`, have a loopback of its own."""
        if self.cut is None or (relays and self.cut != "none"):
            what = "a relay needs" if self.cut else "in `instance` mode, an offline sandbox needs"
            raise MachineError(
                f"{what} a network namespace, and this site allows none",
                hint=f"Under Harbor, pass network=host. {NETWORK_HINT}",
            )

    @property
    def serves_downloads(self) -> bool:
        """Whether a sandbox can have a `web` here."""
        return self.mode.namespaces and self.cut == "none"

    def reorders(self) -> bool:
        """Whether a spec's `order` has effect here."""
        return self.mode.namespaces and self._keeper.can("try order")

    def profile(self, architecture: str) -> Profile:
        self._prepare(architecture)
        if architecture not in self._profiles:
            setuid = not self.mode.namespaces and self._is_setuid()
            number = re.search(r"\d+\.\d+(\.\d+)?", self._ask_apptainer("--version"))
            self._profiles[architecture] = Profile(
                architecture=architecture,
                emulated=architecture != host_architecture(),
                program="singularity" if "singularity" in self.program.name else "apptainer",
                version=number.group() if number else "unknown",
                privilege="root" if is_real_root() else "setuid" if setuid else "user-namespace",
                mode=self.mode.name,
                network=self.cut or "host",
                mounts=_MOUNTS,
                limits=self._delegation.limits if self._delegation else (),
                container="shared" if self.mode.namespaces else "own",
            )
        return self._profiles[architecture]

    def _ask_apptainer(self, question: str) -> str:
        if self.mode.namespaces:
            return self._keeper.output_of([str(self.program), question])
        with self.temporary() as home:
            return run([self.program, question], env=apptainer_environment(home)).stdout.decode(
                errors="replace"
            )

    def _is_setuid(self) -> bool:
        folder = re.search(r"^LIBEXECDIR=(.*)", self._ask_apptainer("buildcfg"), re.MULTILINE)
        starters = Path(folder[1]).glob("*/bin/starter-suid") if folder else ()
        return any(starter.stat().st_mode & stat.S_ISUID for starter in starters)

    def _prepare(self, architecture: str) -> None:
        """See that programs of that architecture run."""
        if architecture == host_architecture() or architecture in self._emulated:
            return
        cause = "no static qemu-user is on PATH"
        emulator = find_emulator(architecture) if architecture in ARCHITECTURES else None
        if emulator and self.mode.namespaces:
            try:
                self._keeper.emulate(architecture, emulator)
                self._emulated.add(architecture)
                return
            except InfrastructureError as error:
                cause = f"an emulator cannot be registered without root before Linux 6.7 ({error.message})"
        if architecture not in ARCHITECTURES or not host_emulates(architecture):
            raise MachineError(
                f"this {host_architecture()} machine cannot run {architecture} programs: {cause}",
                hint=f"Use an {architecture} node, or install qemu-user-static with its binfmt_misc entries.",
            )
        self._emulated.add(architecture)

    def keeper_pid(self) -> int:
        """The process whose user and mount namespaces every sandbox starts from."""
        self._require_open()
        return self._keeper.pid()

    @contextlib.contextmanager
    def trees(self, *files: Path) -> Iterator[list[Tree]]:
        """The files of SIFs and layers. Follow no link under them, and do not `resolve` them."""
        with contextlib.ExitStack() as held:
            with machine_faults(_CANNOT_START):
                trees = self._open_trees(files, held)
            yield trees

    @contextlib.contextmanager
    def read_only_root(self, image: Path) -> Iterator[Path]:
        """A path through which this process can read the files of a SIF or a layer."""
        with self.trees(image) as ((_, visible),):
            with machine_faults(_CANNOT_START):
                is_layer = sorted(os.listdir(visible)) == ["files", "layer.json"]
            yield visible / "files" if is_layer else visible

    @contextlib.contextmanager
    def stack(self, image: Path, layers: Sequence[Path]) -> Iterator[Stack]:
        """What a sandbox on these would see at its start."""
        with self.trees(image, *layers) as (lowest, *others):
            with machine_faults(_CANNOT_START):
                stack = Stack(lowest.visible, [tree.visible for tree in others])
            yield stack

    @functools.cached_property
    def _squashfuse(self) -> Path:
        return find_tool("squashfuse_ll")

    def _require_open(self) -> None:
        if self._closed:
            raise InfrastructureError("the site was closed")

    def _open_trees(self, paths: Sequence[Path], stack: contextlib.ExitStack) -> list[Tree]:
        self._require_open()
        places = {path: place_of(path) for path in paths if not path.is_dir()}
        mounts: dict[Path, tuple[Path, Path]] = {}
        if self.mode.fuse and places:
            files = list(dict.fromkeys(file for file, _ in places.values()))  # layers may share a pack
            mounts = dict(zip(files, stack.enter_context(self._keeper.mounted(files, self._squashfuse))))

        def open_one(path: Path) -> Tree:
            if path not in places:
                return Tree(path.resolve(), path)
            file, inner = places[path]
            if self.mode.fuse:
                return Tree(*(folder / inner for folder in mounts[file]))
            folder = stack.enter_context(unpacked(self.scratch, file, inner, owned=self.real_users)) / inner
            return Tree(folder, folder)

        return list(map(open_one, paths))

    def start(self, spec: SandboxSpec) -> Sandbox:
        # A folder that is written in place has the ids of the site that made it.
        if spec.users and not spec.in_place and self.with_users() is not self:
            return self.with_users().start(spec)
        if spec.order or not (CAN_LISTEN and self.mode.namespaces):
            spec = dataclasses.replace(spec, watch="")
        if spec.in_place and (spec.layers or not spec.image.is_dir()):
            raise ValueError("only a folder with no layer can be written in place")
        if len(spec.layers) > MOST_LAYERS:
            raise ValueError(f"a sandbox stacks at most {MOST_LAYERS} layers")
        self._prepare(spec.architecture)
        if spec.access.network == "none":
            self.require_offline(relays=bool(spec.access.relays))
        with self._lock:
            # A trial may have two sandboxes for a while, and a width leaves room for that.
            require_width((len(self._sandboxes) + self._starting) * 2 // 3 + 1, InfrastructureError)
            self._starting += 1
        try:
            with self._turns, machine_faults(_CANNOT_START):
                sandbox = self._start(spec)
            with self._lock:
                self._sandboxes.add(sandbox)
        finally:
            with self._lock:
                self._starting -= 1
                self._quiet.notify_all()
        try:
            for relay in spec.access.relays:
                sandbox.add_relay(relay)
            if spec.access.web is not None:
                sandbox.add_gateway(spec.access.web)
        except BaseException:
            sandbox.stop()
            raise
        return sandbox

    def _start(self, spec: SandboxSpec) -> Sandbox:
        with contextlib.ExitStack() as stack:
            require_room(self.scratch)
            trees = self._open_trees((spec.image, *spec.layers), stack)
            for path in filter(None, (mount.lock for mount in spec.mounts)):
                stack.callback(os.close, lock(path, fcntl.LOCK_SH))
            shares = find_shares(self.scratch, in_memory=self.in_memory, task_memory_mb=spec.memory_mb)
            plan = RootPlan(
                folder=stack.enter_context(self.temporary()),
                image=trees[0][0],
                layers=tuple(folder for folder, _ in trees[1:]),
                method="in-place" if spec.in_place else self.mode.method,
                mounts=tuple(map(_with_real_source, (*spec.access.mounts, *spec.mounts))),
                network=self.cut if self.cut and spec.access.network == "none" else "host",
                cpus=cpu_count(spec.cpus),
                shares=shares,
                own_tmpfs=self._gives_tmpfs(spec, shares),
                order=spec.order,
                users="real"
                if self.real_users
                else "stand-ins"
                if spec.users and self.mode.namespaces
                else "one",
                watch=spec.watch,
                fittings=spec.fittings,
                now=spec.now,
                has_gateway=spec.access.web is not None,
            )
            spec = dataclasses.replace(spec, env={**thread_variables(plan.cpus), **spec.variables})
            container: NamespaceContainer | InstanceContainer
            cgroup = stack.enter_context(
                limited(self._delegation, plan.folder.name, spec.cpus, spec.memory_mb)
            )
            if self.mode.namespaces:
                container = self._keeper.start(self.program, plan, cgroup)
            else:
                container = InstanceContainer(self.program, plan)
            stack.callback(container.stop)
            stack.callback(lambda: self._sandboxes.discard(sandbox))
            disk = None if plan.own_tmpfs else plan.image if spec.in_place else self.scratch
            images = [visible for _, visible in trees]
            health = Health(disk, self.scratch, images, container.mounts, MemoryWatch(cgroup))
            stack.enter_context(self._monitor.watching(health, shares))
            sandbox = Sandbox(spec, shares, container, health, self._monitor, stack.pop_all())
            return sandbox

    def _gives_tmpfs(self, spec: SandboxSpec, shares: Shares) -> bool:
        """A share that is set above the size of scratch must not get round that size."""
        fits = self.in_memory and shares.scratch <= (shutil.disk_usage(self.scratch).total or shares.scratch)
        return fits and self.mode.namespaces and not spec.in_place

    def close(self) -> None:
        """Stop every sandbox. Calls that are under way in other threads raise `InfrastructureError`."""
        with self._lock:
            self._closed = True
            self._quiet.wait_for(lambda: not self._starting)
            sandboxes = list(self._sandboxes)
        for sandbox in sandboxes:
            sandbox.stop()
        self.belongings.close()
        self._keeper.close()


def _with_real_source(mount: Mount) -> Mount:
    return dataclasses.replace(mount, source=mount.source.resolve(strict=True))
