"""What a sandbox has mounted. Its supervisor takes the host's trees, and its init puts them in place."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from r2e_release.runtime.base.links import resolve_inside
from r2e_release.runtime.host import linux
from r2e_release.runtime.host.scratch import mount_table
from r2e_release.runtime.sandbox.keeper.shared_container import ENTRANCE

_INERT = linux.NO_SUID | linux.NO_DEVICES
_SAFE = _INERT | linux.NO_EXEC
# When the user is the host's root, file permissions would let a task change the host through these.
_READ_ONLY = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "driver", "mtrr", "dynamic_debug")
_HIDDEN = ("kcore", "keys", "timer_list", "sched_debug")
_DEVICES = ("null", "zero", "random", "urandom", "tty", "full")
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "/dev/pts/ptmx",
}


def enter_root(root: int, *, real_users: bool) -> int:
    """Make the tree `root` this process's root. It gets only /sys, /dev, and the /proc that is returned."""
    linux.attach_mount(root, ENTRANCE)
    if real_users:
        linux.mount("", ENTRANCE, flags=linux.REMOUNT | linux.BIND | linux.NO_DEVICES)
    else:
        linux.restrict(ENTRANCE, _INERT)
    linux.mount("proc", place := _inside("proc"), "proc", _SAFE)
    proc = os.open(place, os.O_PATH)
    _mount_sys(_inside("sys"))
    _mount_devices(_inside("dev"))
    os.chdir(ENTRANCE)
    linux.pivot_root()
    linux.unmount(".")
    os.chdir("/")
    return proc


def _inside(name: str) -> str:
    return str(resolve_inside(Path(ENTRANCE), name))


def _mount_sys(place: str) -> None:
    try:
        linux.mount("sysfs", place, "sysfs", _SAFE | linux.READ_ONLY)
    except OSError:  # with the host's network, only the host's own can be had
        linux.mount("/sys", place, flags=linux.BIND | linux.RECURSIVE)
        for point, _ in mount_table():
            if f"{point}/".startswith(f"{place}/"):
                with contextlib.suppress(PermissionError, FileNotFoundError):  # out of reach for tasks too
                    linux.make_read_only(point)


def _mount_devices(place: str) -> None:
    linux.mount("tmpfs", place, "tmpfs", linux.NO_SUID, "mode=755,size=64m,nr_inodes=4096")  # as Docker
    os.chdir(place)
    for name in _DEVICES:
        if os.path.exists(f"/dev/{name}"):
            os.mknod(name)
            linux.mount(f"/dev/{name}", name, flags=linux.BIND)
            linux.make_read_only(name)
    for name, target in _LINKS.items():
        os.symlink(target, name)
    for name in ("pts", "mqueue", "shm"):
        os.mkdir(name)
    linux.mount("devpts", "pts", "devpts", linux.NO_SUID | linux.NO_EXEC, "newinstance,mode=620,ptmxmode=666")
    with contextlib.suppress(OSError):  # a kernel may have no message queues
        linux.mount("mqueue", "mqueue", "mqueue", _INERT)


def attach(mounts: Sequence[tuple[str, bool]], trees: Sequence[int]) -> None:
    """`mounts` are targets, and whether each is writable. One is made only if it lies in another mount."""
    for (target, writable), tree in zip(mounts, trees):
        # Through /proc, an image's link could lead into the trees that are still open and writable.
        if os.path.realpath(target) != target or target.split("/")[1] in ("", "proc"):
            raise OSError(errno.EINVAL, f"nothing can be mounted at {target}")
        if not os.path.exists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.mkdir(target) if os.path.isdir(tree) else os.mknod(target)
        linux.attach_mount(tree, target)
        inert = linux.NO_SUID if target.startswith("/dev/") else _INERT
        linux.restrict(target, inert if writable else inert | linux.READ_ONLY)
    linux.mount("", "/", flags=linux.RECURSIVE | linux.PRIVATE)  # what the host mounts later stays out


def seal(proc: int, memory: int, masks: Mapping[str, str]) -> None:
    if not os.path.samestat(os.stat("/proc"), os.stat(proc)):
        raise OSError(errno.EINVAL, "the image's /proc leads elsewhere")
    for name in _READ_ONLY:
        with contextlib.suppress(FileNotFoundError):
            linux.bind_read_only(f"/proc/{name}")
    for name in _HIDDEN:
        with contextlib.suppress(FileNotFoundError):
            linux.mount("/dev/null", f"/proc/{name}", flags=linux.BIND)
    _mask(masks)
    options = f"mode=1777,size={memory // 2},nr_inodes={memory // 8192}"
    linux.mount("shm", "/dev/shm", "tmpfs", _INERT, options)


def _mask(masks: Mapping[str, str]) -> None:
    if masks:
        linux.mount("masks", "/dev/shm", "tmpfs", _SAFE)
        for number, (path, data) in enumerate(masks.items()):
            Path(f"/dev/shm/{number}").write_bytes(data.encode("latin-1"))
            with contextlib.suppress(FileNotFoundError):
                linux.mount(f"/dev/shm/{number}", path, flags=linux.BIND)
                linux.make_read_only(path)
        linux.unmount("/dev/shm")
