"""This machine as a place to run sandboxes: probed once, then used by any number of threads."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import stat
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from r2e_release.runtime.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.errors import InfrastructureError, MachineError
from r2e_release.runtime.process import run
from r2e_release.runtime.sandbox import squash
from r2e_release.runtime.sandbox.container import Container
from r2e_release.runtime.sandbox.health import Health
from r2e_release.runtime.sandbox.instance.container import InstanceContainer
from r2e_release.runtime.sandbox.keeper.emulation import find_emulator, host_emulates
from r2e_release.runtime.sandbox.limits import find_delegation, limited
from r2e_release.runtime.sandbox.memory import MemoryWatch
from r2e_release.runtime.sandbox.modes import MODES, Mode, mode_named
from r2e_release.runtime.sandbox.namespaces import KeeperClient
from r2e_release.runtime.sandbox.programs import apptainer_environment, find_apptainer, find_tool
from r2e_release.runtime.sandbox.rootfs import RootPlan
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.scratch import SCRATCH_HINT, open_scratch, require_room, temporary
from r2e_release.runtime.sandbox.spec import Mount, Profile, SandboxSpec
from r2e_release.runtime.sandbox.unpacked import unpacked
from r2e_release.runtime.taskfiles import TaskFile

#: All that a sandbox has mounted, besides what its spec asks for.
_MOUNTS = ("/dev", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/proc", "/sys")
_HOST_PROGRAMS = ("/bin", "/lib", "/lib64", "/usr")


class Site:
    def __init__(self, scratch: Path, program: Path, mode: Mode) -> None:
        self.scratch = scratch
        self.program = program
        self.mode = mode
        self._keeper = KeeperClient(scratch)
        self._delegation = find_delegation() if mode.namespaces else None
        self._lock = threading.Lock()
        self._profiles: dict[str, Profile] = {}
        self._emulated: set[str] = set()
        self._sandboxes: set[Sandbox] = set()
        self._starting = 0
        self._quiet = threading.Condition(self._lock)
        self._closed = False

    @classmethod
    def open(cls, scratch: Path | None = None, mode: str | None = None) -> Site:
        """The best mode that works here, or the one named. `MachineError` says why none does."""
        mode = mode or os.environ.get("R2E_RELEASE_MODE")
        wanted = (mode_named(mode),) if mode else MODES
        program, folder = find_apptainer(), open_scratch(scratch)
        causes = []
        for each in wanted:
            require_room(folder)
            site = cls(folder, program, each)
            try:
                site.probe()
            except BaseException as error:
                site.close()
                if not isinstance(error, MachineError):
                    raise
                causes.append(f"  {each.name}: {error.message}")
            else:
                return site
        raise MachineError(
            "\n".join(["no sandbox can run on this machine:", *causes]),
            hint="Use a node that has user namespaces or a setuid Apptainer. `r2e-release doctor` says more.",
        )

    def __enter__(self) -> Site:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def temporary(self) -> AbstractContextManager[Path]:
        """A folder on scratch. If this process is killed, the next one frees it."""
        return temporary(self.scratch)

    def probe(self) -> None:
        """Start a real, offline sandbox on this very scratch, and replace a folder of its image."""
        if not self.mode.namespaces and os.geteuid() == 0:
            raise MachineError("tasks would have all of root's rights; run as another user")
        try:
            self._probe()
        except MachineError:
            if not self._delegation:
                raise
            self._delegation = None  # this process may be outside that cgroup's reach
            self._probe()

    def _probe(self) -> None:
        with _machine_faults(), self.temporary() as folder:
            image = folder / "image"
            (image / "old/inner").mkdir(parents=True)
            if self.mode.fuse:
                image = image.with_suffix(".squashfs")
                squash.pack(folder / "image", image)
            else:
                find_tool("unsquashfs")
            borrowed = () if self.mode.namespaces else _HOST_PROGRAMS  # an instance needs sh and tar
            mounts = tuple(Mount(Path(path), path) for path in borrowed if os.path.isdir(path))
            with self.start(SandboxSpec(image, mounts=mounts, cpus=1, memory_mb=256)) as sandbox:
                if self.mode.overlay:
                    sandbox.put({"old": TaskFile(b"")}, "/")
                sandbox.put({"new": TaskFile(b"kept")}, "/old")
                if sandbox.read_file("/old/new") != b"kept":
                    raise MachineError("what a sandbox writes is lost", hint=SCRATCH_HINT)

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
                privilege="root" if _is_real_root() else "setuid" if setuid else "user-namespace",
                mode=self.mode.name,
                mounts=_MOUNTS,
                limits=self._delegation.limits if self._delegation else (),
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

    @contextlib.contextmanager
    def read_only_root(self, image: Path) -> Iterator[Path]:
        """A path through which this process can read the files of a SIF or a layer.

        Follow no link under it, and do not `resolve` it.
        """
        with contextlib.ExitStack() as stack:
            with _machine_faults():
                _, visible = self._open_tree(image, stack)
                root = (
                    visible / "files" if sorted(os.listdir(visible)) == ["files", "layer.json"] else visible
                )
            yield root

    def _open_tree(self, image: Path, stack: contextlib.ExitStack) -> tuple[Path, Path]:
        """Its files, as the keeper's processes see them and as this one does."""
        if self._closed:
            raise InfrastructureError("the site was closed")
        if image.is_dir():
            return image.resolve(), image
        if self.mode.fuse:
            return stack.enter_context(self._keeper.mounted(image, find_tool("squashfuse_ll")))
        folder = stack.enter_context(unpacked(self.scratch, image))
        return folder, folder

    def start(self, spec: SandboxSpec) -> Sandbox:
        if spec.in_place and (spec.layer or not spec.image.is_dir()):
            raise ValueError("only a folder with no layer can be written in place")
        self._prepare(spec.architecture)
        with self._lock:
            self._starting += 1
        try:
            with _machine_faults():
                sandbox = self._start(spec)
            with self._lock:
                self._sandboxes.add(sandbox)
        finally:
            with self._lock:
                self._starting -= 1
                self._quiet.notify_all()
        try:
            for relay in spec.relays:
                sandbox.add_relay(relay)
        except BaseException:
            sandbox.stop()
            raise
        return sandbox

    def _start(self, spec: SandboxSpec) -> Sandbox:
        with contextlib.ExitStack() as stack:
            require_room(self.scratch)
            trees = [self._open_tree(file, stack) for file in (spec.image, spec.layer) if file]
            method: Literal["overlay", "copy"] = "overlay" if self.mode.overlay else "copy"
            plan = RootPlan(
                folder=stack.enter_context(self.temporary()),
                image=trees[0][0],
                layer=trees[1][0] if spec.layer else None,
                method="in-place" if spec.in_place else method,
                mounts=tuple(map(_with_real_source, spec.mounts)),
                network=spec.network,
            )
            container: Container
            cgroup = stack.enter_context(
                limited(self._delegation, plan.folder.name, spec.cpus, spec.memory_mb)
            )
            if self.mode.namespaces:
                container = self._keeper.start(self.program, plan, cgroup)
            else:
                container = InstanceContainer(self.program, plan)
            stack.callback(container.stop)
            stack.callback(lambda: self._sandboxes.discard(sandbox))
            written = plan.image if spec.in_place else self.scratch
            health = Health(written, self.scratch, [visible for _, visible in trees], MemoryWatch(cgroup))
            sandbox = Sandbox(spec, container, health, stack.pop_all())
            return sandbox

    def close(self) -> None:
        """Stop every sandbox. Calls that are under way in other threads raise `InfrastructureError`."""
        with self._lock:
            self._closed = True
            self._quiet.wait_for(lambda: not self._starting)
            sandboxes = list(self._sandboxes)
        for sandbox in sandboxes:
            sandbox.stop()
        self._keeper.close()


def _with_real_source(mount: Mount) -> Mount:
    return dataclasses.replace(mount, source=mount.source.resolve(strict=True))


def _is_real_root() -> bool:
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


@contextlib.contextmanager
def _machine_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InfrastructureError(f"cannot set up the sandbox: {error}") from error
