"""The one container that Apptainer makes for a keeper. Every sandbox is nested in it.

It holds a few devices, /proc and /sys, and no file of the host or of any image.
"""

from __future__ import annotations

import functools
import os
import socket
import struct
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.host import id_ranges, linux
from r2e_release.runtime.host.programs import apptainer_environment
from r2e_release.runtime.sandbox.container import METADATA, OPTIONS, require_isolation
from r2e_release.runtime.sandbox.keeper.holder import READY, holder_program

#: Where a sandbox puts its root, in its own copy of the container's mounts.
ENTRANCE = "/sandbox"
#: The holder's name as a sandbox's process 1.
INIT = "init"
_START_DEADLINE = 300
_CREDENTIALS = struct.Struct("3i")


@dataclass(frozen=True)
class SharedContainer:
    apptainer: subprocess.Popen[bytes]
    hold: socket.socket  # the container ends when the last copy of it is closed
    namespaces: Mapping[str, int]


def furnish(home: Path) -> None:
    """Write the container's root and Apptainer's configuration into the keeper's folder."""
    for folder in ("/proc", "/sys", "/dev", ENTRANCE, f"{METADATA}/env"):
        Path(f"{home}/container{folder}").mkdir(parents=True)
    holder = Path(f"{home}/container{METADATA}/hold")
    holder.write_bytes(holder_program(host_architecture()))
    holder.chmod(0o755)
    holder.with_name(INIT).symlink_to(holder.name)
    (home / "apptainer.conf").write_bytes(Path(__file__).with_name("apptainer.conf").read_bytes())


def start_container(program: Path, home: Path) -> SharedContainer:
    command = [str(program), "--config", str(home / "apptainer.conf"), "exec", "--pid", "--no-init", *OPTIONS]
    # Apptainer's own user namespace would have one id.
    users = id_ranges.new_namespace() if id_ranges.has_all_ids() else None
    command += ["--userns"] if users is None else []
    hold, held = socket.socketpair()
    try:
        hold.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)  # tells who wrote
        hold.settimeout(_START_DEADLINE)
        with held:
            apptainer = subprocess.Popen(
                [*command, "--pwd", "/", home / "container", f"{METADATA}/hold"],
                stdin=held.fileno(),
                stdout=held.fileno(),
                stderr=held.fileno(),
                env={**apptainer_environment(home), "GOMAXPROCS": "2"},
                preexec_fn=None if users is None else functools.partial(linux.setns, users),
            )
        holder = _first_process(hold, program)
        require_isolation(holder, "host")
        names = ("user", "mnt", "pid")
        return SharedContainer(
            apptainer, hold, {name: os.open(f"/proc/{holder}/ns/{name}", os.O_RDONLY) for name in names}
        )
    except BaseException:
        hold.close()
        raise
    finally:
        if users is not None:
            os.close(users)


def _first_process(hold: socket.socket, program: Path) -> int:
    said = b""
    while True:
        words, attached, _, _ = hold.recvmsg(65536, socket.CMSG_SPACE(_CREDENTIALS.size))
        said += words
        if not words:
            cause = said.decode(errors="replace").strip()[-2000:] or "it was killed"
            raise InfrastructureError(f"{program.name} could not start the sandbox: {cause}")
        if words == READY:
            return int(_CREDENTIALS.unpack(attached[0][2])[0])
