"""What this node can do for sandboxes. Each thing is really tried."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.base.errors import InputError, MachineError
from r2e_release.runtime.base.sizes import show_size
from r2e_release.runtime.host import squash
from r2e_release.runtime.host.obstacles import NETWORK_HINT
from r2e_release.runtime.host.programs import find_apptainer, find_tool
from r2e_release.runtime.host.rlimits import widest
from r2e_release.runtime.host.scratch import (
    MEMORY_FILESYSTEMS,
    SCRATCH_HINT,
    SHARED_FILESYSTEMS,
    filesystem_of,
    open_scratch,
    require_room,
    temporary,
)
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.bounds.monitor import Monitor
from r2e_release.runtime.sandbox.bounds.shares import find_shares
from r2e_release.runtime.sandbox.keeper.holder import holder_program
from r2e_release.runtime.sandbox.keeper_client import KeeperClient
from r2e_release.runtime.sandbox.root.modes import mode_named
from r2e_release.runtime.sandbox.site import Site

_ADVISED_GIB = 5
#: For a failure that brings no hint of its own.
_FIXES = {
    "scratch": SCRATCH_HINT,
    "fuse": "Images are unpacked once per node instead. Mounting takes squashfuse and access to /dev/fuse.",
    "overlay": "Trials use fuse-overlayfs instead, or without FUSE a copy of their image. A kernel overlay "
    "needs Linux 5.11 and ext4 or XFS as scratch, or Linux 6.6 and tmpfs.",
    "emulation": "Only a build for the other architecture needs it: install qemu-user-static.",
    "limits": "Tasks get their shares instead. Set R2E_RELEASE_CGROUP to a cgroup that is delegated to you.",
}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str


def site_checks(scratch: Path | None) -> list[Check]:
    """A problem has one fix, at the first check that meets it. Checks that it blocks have none."""
    with contextlib.ExitStack() as stack:
        opened: list[Site] = []

        def sandbox() -> str:
            opened.append(stack.enter_context(Site.open(scratch)))
            profile = opened[0].profile(host_architecture())
            return f"mode {profile.mode}, as {profile.privilege}, with {profile.program} {profile.version}"

        namespaces = ("apptainer", "user namespaces")
        attempts: dict[str, tuple[tuple[str, ...], Callable[[], str]]] = {
            "apptainer": ((), _programs),
            "scratch": ((), lambda: _scratch(scratch)),
            "user namespaces": ((), lambda: _user_namespaces(scratch)),
            "fuse": (namespaces, lambda: _fuse(scratch)),
            "overlay": (namespaces, lambda: _overlay(scratch)),
            "sandbox": (("apptainer",), sandbox),
            "image builds": (("sandbox", "user namespaces"), lambda: _builds(opened[0])),
            "subuid": (("sandbox",), lambda: _subuid(opened[0])),
            "network cut": (("sandbox",), lambda: _network_cut(opened[0])),
            "emulation": (("sandbox",), lambda: _emulation(opened[0])),
            "limits": (("sandbox",), lambda: _limits(opened[0])),
            "shares": (("sandbox",), lambda: _shares(opened[0])),
        }
        checks: dict[str, Check] = {}
        for name, (needs, attempt) in attempts.items():
            failed = next((need for need in needs if not checks[need].ok), None)
            check = Check(name, False, f"not tried: see {failed}", "") if failed else _try(name, attempt)
            repeated = any(check.fix == earlier.fix for earlier in checks.values())
            checks[name] = dataclasses.replace(check, fix="") if repeated else check
        return list(checks.values())


def _try(name: str, attempt: Callable[[], str]) -> Check:
    try:
        return Check(name, True, attempt(), "")
    except (MachineError, InputError) as error:
        optional = name in ("overlay", "emulation")  # their hints speak to one who cannot do without
        return Check(
            name, False, error.message, _FIXES[name] if optional else error.hint or _FIXES.get(name, "")
        )
    except OSError as error:
        return Check(name, False, str(error), _FIXES.get(name, ""))


@contextlib.contextmanager
def _keeper(scratch: Path | None) -> Iterator[KeeperClient]:
    folder = open_scratch(scratch)
    monitor = Monitor(folder)
    with contextlib.closing(KeeperClient(folder, monitor.bell)) as keeper:
        yield keeper


def _programs() -> str:
    program = find_apptainer()
    for tool in ("mksquashfs", "unsquashfs"):
        find_tool(tool)
    return str(program)


def _scratch(chosen: Path | None) -> str:
    folder = open_scratch(chosen)
    require_room(folder)
    with temporary(folder) as trial:
        (trial / "file").write_bytes(b"written")
    kind, free = filesystem_of(folder), shutil.disk_usage(folder).free / 2**30
    detail = f"{folder} is on {kind}, with {free:.1f} GiB free"
    if kind in SHARED_FILESYSTEMS:
        raise MachineError(f"{detail}; a shared filesystem is slow, and takes no overlay")
    if free < _ADVISED_GIB:
        raise MachineError(f"{detail}; {_ADVISED_GIB} GiB or more is advised")
    return detail + ("; what trials write counts as memory" if kind in MEMORY_FILESYSTEMS else "")


def _user_namespaces(scratch: Path | None) -> str:
    with _keeper(scratch) as keeper:
        keeper.output_of([str(find_tool("true"))])
    return "this user can make one, and mount in it"


def _subuid(site: Site) -> str:
    """Most tasks need no range, so its lack is no failure."""
    if site.with_users().real_users:
        return "image builds, and the tasks that need them, get real users"
    return f"one user id, because {site.why_one_user}; a task that needs more gets the finding needs-users"


def _fuse(scratch: Path | None) -> str:
    folder = open_scratch(scratch)
    with temporary(folder) as trial, _keeper(scratch) as keeper:
        (trial / "image/inside").mkdir(parents=True)
        squash.pack(trial / "image", trial / "image.squashfs")
        with keeper.mounted([trial / "image.squashfs"], find_tool("squashfuse_ll")) as ((_, visible),):
            (visible / "inside").stat()
    return "squashfuse mounts an image"


def _overlay(scratch: Path | None) -> str:
    with Site(open_scratch(scratch), find_apptainer(), mode_named("unpacked-overlay")) as site:
        site.probe()
    return "an overlay on scratch takes writes and removals"


def _builds(site: Site) -> str:
    site.require_builds()
    return "RUN steps get root emulation, and programs run from scratch"


def _network_cut(site: Site) -> str:
    """The probe has started an offline sandbox, and each start confirms that it has a network of its own."""
    if site.cut == "no-sockets":
        raise MachineError(
            "there are no network namespaces, so offline sandboxes get no IP sockets, not even loopback",
            hint=f"Tasks that talk to a local server fail, and `relay` is refused. {NETWORK_HINT}",
        )
    site.require_offline()
    return "a sandbox has a network of its own, with no way out"


def _shares(site: Site) -> str:
    shares = find_shares(site.scratch, in_memory=site.in_memory)
    if not site.mode.namespaces:
        raise MachineError("in `instance` mode only the share of logs is held")
    return (
        f"a sandbox may have {shares.processes} processes, {show_size(shares.memory)} of memory, "
        f"{show_size(shares.scratch)} of scratch and {show_size(shares.logs)} of logs; "
        f"the hard limits hold {widest()} sandboxes"
    )


def _emulation(site: Site) -> str:
    other = next(name for name in ARCHITECTURES if name != host_architecture())
    if not site.mode.namespaces:
        site.profile(other)
        return f"the host has a binfmt_misc entry for {other}"
    with site.temporary() as folder, site.start(SandboxSpec(folder, architecture=other)) as sandbox:
        sandbox.put({"program": TaskFile(holder_program(other), 0o755)}, "/")
        result = sandbox.exec(["/program"], timeout=60)
    if result.status:
        raise MachineError(
            f"a program for {other} does not run: {result.stderr.decode(errors='replace').strip()}"
        )
    return f"programs for {other} run under qemu-user"


def _limits(site: Site) -> str:
    limits = site.profile(host_architecture()).limits
    if not limits:
        raise MachineError("memory and CPU limits are not enforced: no cgroup is delegated to this user")
    return f"enforced: {', '.join(limits)}"
