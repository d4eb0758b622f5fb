"""A real one-node Slurm whose compute node, like a cluster's, can reach only the login node. Needs root.

Both nodes are network namespaces of our own, joined by a veth pair.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

LOGIN, COMPUTE = "10.77.0.1", "10.77.0.2"
#: An address that only the login node has a route to: it stands for the internet.
OUTSIDE = "10.78.0.1"
MAX_ARRAY_SIZE = 2


def wait_for(condition: Callable[[], object], what: str, seconds: float = 240) -> object:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(0.1)
    return found


@dataclass(frozen=True)
class Cluster:
    login: tuple[str, ...]  # a command prefix that runs on the login node
    compute: tuple[str, ...]

    def run(self, *command: str) -> str:
        return subprocess.run([*self.login, *command], check=True, capture_output=True, text=True).stdout

    def running(self) -> list[str]:
        return self.run("squeue", "--noheader", "--array", "--states=RUNNING", "--format=%i").split()


@contextlib.contextmanager
def _daemon(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serve_slurm(folder: Path) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:

        def start(*command: object) -> subprocess.Popen[bytes]:
            return stack.enter_context(_daemon(list(map(str, command)), folder / "daemons.log"))

        def node() -> tuple[int, tuple[str, ...]]:
            holder = start("unshare", "--net", "sleep", "infinity")
            wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "a network namespace")
            return holder.pid, ("nsenter", f"--net=/proc/{holder.pid}/ns/net", "env", f"SLURM_CONF={conf}")

        def ip(prefix: tuple[str, ...], *lines: str) -> None:
            subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(lines).encode(), check=True)

        conf = _configure(folder)
        (_, login), (compute_pid, compute) = node(), node()
        ip(
            login,
            f"link add eth0 type veth peer name eth0 netns {compute_pid}",
            f"addr add {OUTSIDE}/32 dev lo",
        )
        for prefix, address in ((login, LOGIN), (compute, COMPUTE)):
            ip(prefix, "link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up")
        munge = {name: folder / f"munge.{name}" for name in ("key", "pid", "seed", "log")}
        files = [f"--{name}-file={path}" for name, path in munge.items()]
        start("munged", "--foreground", "--force", f"--socket={folder / 'munge.socket'}", *files)
        wait_for((folder / "munge.socket").exists, "munged")
        start(*login, "slurmctld", "-D")
        start(*compute, "slurmd", "-D", "-N", "node")
        cluster = Cluster(login, compute)
        sinfo = [*login, "sinfo", "--noheader", "--format=%t"]
        wait_for(
            lambda: subprocess.run(sinfo, capture_output=True, check=False).stdout == b"idle\n", "slurmd"
        )
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--partition=batch")
            wait_for(lambda: not cluster.run("squeue", "--noheader"), "the queue to empty")


def _configure(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    template = Path(__file__).with_name("slurm.conf.in").read_text()
    host = socket.gethostname().partition(".")[0]
    values = {"folder": folder, "host": host, "login": LOGIN, "compute": COMPUTE, "array": MAX_ARRAY_SIZE}
    (folder / "slurm.conf").write_text(template.format(**values))
    return folder / "slurm.conf"
