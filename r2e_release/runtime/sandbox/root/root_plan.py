"""A sandbox's writable root filesystem, and what is mounted in it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Optional, Union

from r2e_release.runtime.base.links import resolve_inside
from r2e_release.runtime.layers.layer import copy_tree, merge
from r2e_release.runtime.model.downloads import GATEWAY
from r2e_release.runtime.model.fittings import Fittings, Tmpfs
from r2e_release.runtime.model.sandbox_spec import Mount, Order, Watch
from r2e_release.runtime.sandbox.bounds.shares import Shares
from r2e_release.runtime.sandbox.root.modes import Method
from r2e_release.runtime.sandbox.root.stubs import Stubs

HOSTNAME = "sandbox"
#: Of a sandbox with a network of its own. Docker gives its first container the same.
ADDRESS = "172.17.0.2"
_LOOPBACK = ("127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback")
_SWITCHES = {"su": "bin", "sudo": "bin", "runuser": "sbin"}


@dataclass(frozen=True)
class RootPlan:
    """`image` and `layers` are folders, mounted or unpacked. `folder` is this sandbox's own."""

    folder: Path
    image: Path
    layers: tuple[Path, ...]
    method: Union[Method, Literal["in-place"]]
    mounts: tuple[Mount, ...]
    network: Literal["none", "no-sockets", "host"]
    cpus: int
    shares: Shares
    own_tmpfs: bool  # `folder` gets one, of the size of the share of scratch
    order: Optional[Order] = None
    users: Literal["one", "stand-ins", "real"] = "one"
    watch: Watch = ""
    fittings: Fittings = field(default_factory=Fittings)
    now: int = 0
    has_gateway: bool = False

    @property
    def root(self) -> Path:
        return self.image if self.method == "in-place" else self.folder / "root"


def copy_root(plan: RootPlan) -> None:
    copy_tree(plan.image, plan.root)
    for number, layer in enumerate(plan.layers):
        merge(copy_tree(layer, plan.folder / str(number)), plan.root)


def mark_time(plan: RootPlan) -> int:
    """Now, by the clock that stamps files on scratch."""
    os.utime(plan.folder)
    return plan.folder.stat().st_ctime_ns


def tmpfs_folders(plan: RootPlan) -> list[tuple[Tmpfs, Path]]:
    return [(tmpfs, plan.folder / f"tmpfs-{number}") for number, tmpfs in enumerate(plan.fittings.tmpfs)]


def make_mounts(plan: RootPlan, stubs: Stubs, address: str = ADDRESS) -> list[Mount]:
    """Make the mount points and the sandbox's own files. The targets that come back lead through no link."""
    for folder in ("/proc", "/sys", "/dev"):
        stubs.add(folder)
    own = [*_name_files(plan, address if plan.network == "none" else ""), *_stand_ins(plan)]
    for tmpfs, place in tmpfs_folders(plan):
        place.mkdir(exist_ok=True)
        own.append(Mount(place, tmpfs.target, writable=True))
    own += plan.mounts
    return [replace(it, target=stubs.add(it.target, folder=it.source.is_dir())) for it in own]


def _stand_ins(plan: RootPlan) -> list[Mount]:
    """They come first on PATH, and are given only where the image has the real program."""

    def has(path: str) -> bool:
        return resolve_inside(plan.root, path).is_file()

    if plan.users != "stand-ins" or not resolve_inside(plan.root, "usr/local/bin").is_dir():
        return []
    script = plan.folder / "switch_user"
    script.write_bytes(Path(__file__).with_name("switch_user.sh").read_bytes())
    script.chmod(0o755)
    return [
        Mount(script, f"/usr/local/bin/{name}")
        for name, folder in _SWITCHES.items()
        if (has(f"usr/{folder}/{name}") or has(f"{folder}/{name}")) and not has(f"usr/local/bin/{name}")
    ]


def _name_files(plan: RootPlan, address: str) -> list[Mount]:
    """As with Docker, these are the container's own: writable, and in no image or layer."""
    hosts = "\n".join([*_LOOPBACK, *plan.fittings.hosts, f"{address or '127.0.1.1'}\t{HOSTNAME}", ""])
    contents = {"hosts": hosts.encode(), "hostname": f"{HOSTNAME}\n".encode(), "resolv.conf": b""}
    if plan.has_gateway:
        contents["resolv.conf"] = f"nameserver {GATEWAY}\n".encode()
    if plan.network == "host":
        for name in ("hosts", "resolv.conf"):
            if os.path.isfile(f"/etc/{name}"):
                contents[name] += Path("/etc", name).read_bytes()
    taken = {mount.target for mount in plan.mounts}
    mounts = []
    for name, data in contents.items():
        if f"/etc/{name}" not in taken and not resolve_inside(plan.root, f"/etc/{name}").is_dir():
            (plan.folder / name).write_bytes(data)
            (plan.folder / name).chmod(0o644)
            mounts.append(Mount(plan.folder / name, f"/etc/{name}", writable=True))
    return mounts
