"""`python isolating.py HIDDEN... -- COMMAND...`: run it with no network and with those paths empty.

The user and group ids stay as they are, so that the command finds the same site as it would outside.
Standard library only: it runs with `-I -S`.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


def isolate(hidden: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
        check(libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None))

    user, group = os.getuid(), os.getgid()
    if libc.unshare(_NEW_MOUNTS | _NEW_NETWORK):
        check(libc.unshare(_NEW_USERS | _NEW_MOUNTS | _NEW_NETWORK))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount("none", "/", None, _RECURSIVE | _SLAVE)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    for path in hidden:
        if os.path.isdir(path):
            mount("tmpfs", path, b"tmpfs", 0)
        elif os.path.exists(path):
            mount(os.devnull, path, None, _BIND)


if __name__ == "__main__":
    split = sys.argv.index("--")
    isolate(sys.argv[1:split])
    os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
