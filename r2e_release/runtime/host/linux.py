"""The system calls that Python 3.9 has no function for."""

from __future__ import annotations

import contextlib
import ctypes
import os
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from r2e_release.runtime.base.architecture import host_architecture

NEW_MOUNTS, NEW_USER, NEW_PIDS, NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
NEW_NAMES, NEW_IPC = 0x4000000, 0x8000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
REMOUNT, BIND, RECURSIVE, PRIVATE, SLAVE = 0x20, 0x1000, 0x4000, 0x40000, 0x80000
SET_DEATH_SIGNAL, SET_DUMPABLE, SET_SECCOMP, DROP_BOUND, SET_SUBREAPER, NO_NEW_PRIVILEGES = (
    1,
    4,
    22,
    24,
    36,
    38,
)
_OPEN_TREE, _MOVE_MOUNT = 428, 429  # on every architecture; glibc names them only since 2.36
_EXECUTE_AT = {"aarch64": 281, "x86_64": 322}
_HERE = -100  # AT_FDCWD
_CAPABILITY_VERSION, _SYS_ADMIN = 0x20080522, 21

# Docker's default set. It lacks SYS_ADMIN and SYS_PTRACE: no mount can be undone, no helper looked into.
_TASK_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31)

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, subject: object, *arguments: object) -> int:
    words = [ctypes.c_ulong(item) if isinstance(item, int) else item for item in arguments]
    result: int = getattr(_libc, name)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} {subject}: {os.strerror(number)}")
    return result


def syscall(name: str, number: int, *arguments: object) -> int:
    return _call("syscall", name, number, *arguments)


def socket_call(name: str, descriptor: int, address: bytes) -> None:
    """`bind` or `connect`, with the address as C has it."""
    _call(name, "a socket", descriptor, address, len(address))


def filesystem_type(descriptor: int) -> int:
    found = (ctypes.c_long * 16)()  # struct statfs
    _call("fstatfs", descriptor, descriptor, found)
    return int(found[0])


def unshare(flags: int) -> None:
    _call("unshare", "of a user namespace" if flags & NEW_USER else "of a namespace", flags)


def setns(descriptor: int) -> None:
    _call("setns", "into the sandbox", descriptor, 0)


def prctl(option: int, first: object, second: object = 0) -> None:
    _call("prctl", option, option, first, second, 0, 0)


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))
    _call("mount", kind or target, *arguments)


def unmount(target: str | Path) -> None:
    _call("umount2", target, os.fsencode(target), 2)  # MNT_DETACH


def new_bell() -> int:
    """An eventfd. Each write wakes all who wait for its edge with an epoll of their own, and nobody reads."""
    return _call("eventfd", "", 0, os.O_CLOEXEC | os.O_NONBLOCK)


def clone_mount(source: Path, *, recursive: bool = False) -> int:
    """A descriptor that `attach_mount` can use in any mount namespace."""
    flags = 1 | os.O_CLOEXEC | (0x8000 if recursive else 0)  # OPEN_TREE_CLONE, AT_RECURSIVE
    return _call("syscall", f"open_tree {source}", _OPEN_TREE, _HERE, os.fsencode(source), flags)


def attach_mount(tree: int, target: str | Path) -> None:
    arguments = (tree, b"", _HERE, os.fsencode(target), 4)  # MOVE_MOUNT_F_EMPTY_PATH
    _call("syscall", f"move_mount {target}", _MOVE_MOUNT, *arguments)


def execute_at(folder: int, name: str) -> None:
    """Become the program `name` of an open folder. No mount or link can lead elsewhere."""
    words = (ctypes.c_char_p * 2)(name.encode(), None)
    syscall("execveat", _EXECUTE_AT[host_architecture()], folder, words[0], words, None, 0)


def pivot_root() -> None:
    """To the working folder. The old root lies on top of it until it is unmounted."""
    _call("pivot_root", "into the sandbox", b".", b".")


def restrict(target: str | Path, flags: int) -> None:
    """Remount with more flags. A user namespace must repeat those that the mount came with."""
    kept = os.statvfs(target).f_flag & (READ_ONLY | NO_SUID | NO_DEVICES | NO_EXEC)
    mount("", target, flags=REMOUNT | BIND | kept | flags)


def make_read_only(target: str | Path) -> None:
    restrict(target, READ_ONLY)


def bind_read_only(target: str | Path) -> None:
    mount(target, target, flags=BIND | RECURSIVE)
    make_read_only(target)


def new_user_namespace(uid: int, gid: int, flags: int = 0) -> None:
    """Enter a user namespace whose only user is this one, under these ids."""
    maps = {"setgroups": "deny", "uid_map": f"{uid} {os.geteuid()} 1", "gid_map": f"{gid} {os.getegid()} 1"}
    unshare(NEW_USER | flags)
    for name, text in maps.items():
        descriptor = os.open(f"/proc/self/{name}", os.O_WRONLY)
        os.write(descriptor, text.encode())
        os.close(descriptor)


def keep_task_capabilities() -> None:
    """Give up all others, for this process and whatever it starts."""
    for number in range(64):
        if number not in _TASK_CAPABILITIES:
            try:
                prctl(DROP_BOUND, number)
            except OSError as error:
                if error.errno != 22:  # EINVAL: past this kernel's last one
                    raise
                break
    mask = sum(1 << number for number in _TASK_CAPABILITIES)
    _call("capset", "", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)(mask, mask))


def pass_on_right_to_mount() -> None:
    """To the programs that this process starts, though it is not root."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _call("capget", "", header, sets)
    sets[2] |= 1 << _SYS_ADMIN  # the inheritable ones
    _call("capset", "", header, sets)
    _call("prctl", "ambient", 47, 2, _SYS_ADMIN, 0, 0)  # PR_CAP_AMBIENT_RAISE


def set_title(title: str) -> None:
    """Replace what `ps` shows, which would otherwise name folders of the host inside the sandbox."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = int(fields[45]), int(fields[46])
    ctypes.memset(start, 0, end - start)
    ctypes.memmove(start, title.encode(), min(len(title), end - start - 1))
    prctl(15, title.encode())  # PR_SET_NAME


def close_all_but(kept: Iterable[int]) -> None:
    first = 3
    for descriptor in sorted(kept):
        if descriptor > first:
            os.closerange(first, descriptor)
        first = descriptor + 1
    os.closerange(first, _highest_descriptor() + 1)


def _highest_descriptor() -> int:
    try:
        return max(map(int, os.listdir("/proc/self/fd")))
    except FileNotFoundError:  # the sandbox's /proc does not show its helpers
        return 4096


def fork(work: Callable[[], object], kept: Iterable[int] = ()) -> int:
    """Do `work` in a child that holds only the `kept` descriptors, and return its pid."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        close_all_but(kept)
        work()
        status = 0
    except BaseException:
        with contextlib.suppress(BaseException):
            traceback.print_exc()
    finally:
        os._exit(status)
