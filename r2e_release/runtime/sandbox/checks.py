"""What this node can do for sandboxes. Each thing is really tried."""

from __future__ import annotations

import contextlib
import os
import pwd
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.errors import InputError, MachineError
from r2e_release.runtime.sandbox import squash
from r2e_release.runtime.sandbox.keeper.holder import holder_program
from r2e_release.runtime.sandbox.modes import mode_named
from r2e_release.runtime.sandbox.namespaces import KeeperClient
from r2e_release.runtime.sandbox.programs import find_apptainer, find_tool
from r2e_release.runtime.sandbox.scratch import (
    SCRATCH_HINT,
    SHARED_FILESYSTEMS,
    filesystem_of,
    open_scratch,
    require_room,
    temporary,
)
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.sandbox.spec import SandboxSpec
from r2e_release.runtime.taskfiles import TaskFile

_ADVISED_GIB = 5
_FIXES = {
    "scratch": SCRATCH_HINT,
    "user namespaces": "Use a compute node, or a setuid Apptainer. Root can raise user.max_user_namespaces.",
    "fuse": "Images are unpacked once per node instead. Mounting takes squashfuse and access to /dev/fuse.",
    "overlay": "Each trial copies its image instead. An overlay needs Linux 5.11 and ext4 or XFS as scratch, "
    "or Linux 6.6 and tmpfs.",
    "network cut": "Trials are refused here. Root can raise user.max_net_namespaces.",
    "emulation": "Only a build for the other architecture needs it: install qemu-user-static.",
    "limits": "Tasks run without them. Set R2E_RELEASE_CGROUP to a cgroup that is delegated to you.",
}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str


def site_checks(scratch: Path | None) -> list[Check]:
    with contextlib.ExitStack() as stack:
        opened: list[Site] = []

        def sandbox() -> str:
            opened.append(stack.enter_context(Site.open(scratch)))
            profile = opened[0].profile(host_architecture())
            return f"mode {profile.mode}, as {profile.privilege}, with {profile.program} {profile.version}"

        def with_site(check: Callable[[Site], str]) -> Callable[[], str]:
            def attempt() -> str:
                if not opened:
                    raise MachineError("not tried, since no sandbox starts")
                return check(opened[0])

            return attempt

        attempts = {
            "apptainer": _programs,
            "scratch": lambda: _scratch(scratch),
            "user namespaces": lambda: _user_namespaces(scratch),
            "subuid": _subuid,
            "fuse": lambda: _fuse(scratch),
            "overlay": lambda: _overlay(scratch),
            "sandbox": sandbox,
            "network cut": with_site(_network_cut),
            "emulation": with_site(_emulation),
            "limits": with_site(_limits),
        }
        return [_try(name, attempt) for name, attempt in attempts.items()]


def _try(name: str, attempt: Callable[[], str]) -> Check:
    try:
        return Check(name, True, attempt(), "")
    except (MachineError, InputError) as error:
        return Check(name, False, error.message, _FIXES.get(name, error.hint))
    except OSError as error:
        return Check(name, False, str(error), _FIXES.get(name, ""))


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
    return detail + ("; what trials write counts as memory" if kind == "tmpfs" else "")


def _user_namespaces(scratch: Path | None) -> str:
    with contextlib.closing(KeeperClient(open_scratch(scratch))) as keeper:
        keeper.output_of([str(find_tool("true"))])
    return "this user can make one, and mount in it"


def _subuid() -> str:
    names = {str(os.getuid())}
    with contextlib.suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    with contextlib.suppress(OSError):
        if any(line.partition(":")[0] in names for line in Path("/etc/subuid").read_text().splitlines()):
            return "this user has a range, which is not used"
    return "no range, and none is needed"


def _fuse(scratch: Path | None) -> str:
    folder = open_scratch(scratch)
    with temporary(folder) as trial, contextlib.closing(KeeperClient(folder)) as keeper:
        (trial / "image/inside").mkdir(parents=True)
        squash.pack(trial / "image", trial / "image.squashfs")
        with keeper.mounted(trial / "image.squashfs", find_tool("squashfuse_ll")) as (_, visible):
            (visible / "inside").stat()
    return "squashfuse mounts an image"


def _overlay(scratch: Path | None) -> str:
    with Site(open_scratch(scratch), find_apptainer(), mode_named("unpacked-overlay")) as site:
        site.probe()
    return "an overlay on scratch takes writes and removals"


def _network_cut(site: Site) -> str:
    site.probe()  # which starts an offline sandbox; each start confirms that it has a network of its own
    return "a sandbox has a network of its own, with only loopback"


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
