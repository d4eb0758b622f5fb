"""Holds a sandbox's processes to their shares, where the kernel does not.

It reads the sandbox's own /proc, which shows the task's processes and no others, and acts through the init.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import signal
import time
from collections import Counter
from typing import NamedTuple

from r2e_release.runtime.host.gauges import kernel_version, read_counters
from r2e_release.runtime.sandbox.bounds.shares import Shares
from r2e_release.runtime.sandbox.keeper.holder import Holder

_PAGE = os.sysconf("SC_PAGE_SIZE")
#: A PID namespace uses its lowest pids only once, so its pid_max must be this much above a share.
RESERVED_PIDS = 300
#: Where the kernel can make `fork` fail, the warden leaves that to it.
_TOLERATED = RESERVED_PIDS if kernel_version() >= (5, 14) else 0
_ENDLESS = (1 << 64) - 1


class _Process(NamedTuple):
    pid: int
    group: int
    threads: int
    resident: int


class Findings(NamedTuple):
    used_up: list[str]  # the shares
    close: bool  # to using one up
    removed: int  # the bytes of removed files that are still open


class Warden:
    def __init__(self, shares: Shares, init: Holder, proc: int, shm: int) -> None:
        """`proc` and `shm` are descriptors of the sandbox's /proc and /dev/shm."""
        self._shares, self._init = shares, init
        self._proc, self._shm = f"/proc/self/fd/{proc}", shm
        self.descriptors = proc, shm  # they keep the memory of /dev/shm
        self._writes_fail = False

    def look(self, disk: str, *, room: bool) -> Findings:
        """`disk` is a quota's state, or empty. With `room`, also leave some processes for a new command.

        `ConnectionError` once the init has gone.
        """
        self._init.call("kill", 1, 0)
        proc, shares, used_up = self._proc, self._shares, []
        processes = _processes(proc)
        most = shares.processes + (-min(64, shares.processes // 4) if room else _TOLERATED)
        threads = sum(process.threads for process in processes)
        if threads > most:
            used_up.append("processes")
            self._cull(processes, most)
        unnamed, removed = _nameless_files(proc, processes)
        with contextlib.suppress(OSError):
            shm = os.statvfs(self._shm)
            unnamed += (shm.f_blocks - shm.f_bfree) * shm.f_frsize
        memory = unnamed + sum(process.resident for process in processes)
        if memory > shares.memory:  # a quick bound, which counts shared pages many times
            charges = _charges(proc, processes, unnamed)
            memory = sum(charges.values())
            used_up += ["memory"] if memory > shares.memory else []
            for process in sorted(processes, key=lambda each: charges[each.pid], reverse=True):
                if memory > shares.memory:
                    self._kill(process.pid)
                    memory -= charges[process.pid]
        self._stop_writes(processes, disk)
        close = threads > shares.processes / 2 or memory > shares.memory / 2
        return Findings(used_up, close, removed)

    def _stop_writes(self, processes: list[_Process], disk: str) -> None:
        """A limit of 0 on the size of files makes each write to one fail. It is lifted once there is room."""
        if disk == "growing":
            self._kill(-1)
        elif disk and (disk == "full" or self._writes_fail):
            self._writes_fail = disk == "full"
            for process in processes:
                if (hard := _largest_file(self._proc, process.pid)) is not None:
                    limits = (0 if self._writes_fail else hard, hard)
                    self._init.call("prlimit", process.pid, resource.RLIMIT_FSIZE, limits)

    def _cull(self, processes: list[_Process], most: int) -> None:
        """End the largest groups until half of `most` are left. No fork outruns a group's signal."""
        groups = Counter[int]()
        for process in processes:
            groups[process.group] += process.threads
        left = sum(groups.values())
        for group, threads in groups.most_common():
            if left > most // 2:
                # Many small groups cannot be outrun.
                self._kill(-group if group > 1 and threads * 8 > left else -1)
                left -= threads
        for _ in range(500):  # a process is counted until it has gone
            if sum(process.threads for process in _processes(self._proc)) <= most:
                break
            time.sleep(0.01)

    def _kill(self, pid: int) -> None:
        self._init.call("kill", pid, signal.SIGKILL)


def _largest_file(proc: str, pid: int) -> int | None:
    """Its hard limit, unless it has ended."""
    with contextlib.suppress(OSError), open(f"{proc}/{pid}/limits", "rb") as stream:
        if found := re.search(rb"Max file size +\S+ +(\S+)", stream.read()):
            return int(found[1]) if found[1].isdigit() else _ENDLESS
    return None


def _processes(proc: str) -> list[_Process]:
    found = []
    for name in os.listdir(proc):
        if name.isdigit() and name != "1":
            with contextlib.suppress(OSError, IndexError), open(f"{proc}/{name}/stat", "rb", 0) as stream:
                fields = stream.read().rpartition(b")")[2].split()
                found.append(_Process(int(name), int(fields[2]), int(fields[17]), int(fields[21]) * _PAGE))
    return found


def _nameless_files(proc: str, processes: list[_Process]) -> tuple[int, int]:
    """The bytes in open files that no folder holds: those in memory, and those on scratch."""
    in_memory: dict[int, int] = {}
    on_scratch: dict[int, int] = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for entry in os.scandir(f"{proc}/{process.pid}/fd"):
                with contextlib.suppress(OSError):
                    name = os.readlink(entry)
                    if name.endswith(" (deleted)") and not name.startswith("/dev/"):
                        found = os.stat(entry)
                        files = in_memory if name.startswith("/memfd:") else on_scratch
                        files[found.st_ino] = found.st_blocks * 512
    return sum(in_memory.values()), sum(on_scratch.values())


def _charges(proc: str, processes: list[_Process], unnamed: int) -> dict[int, int]:
    """By pid: each page once, and none that the kernel could read from a file again. 0 stands for nobody."""
    charges, shared = {}, 0
    for process in processes:
        sizes = read_counters(f"{proc}/{process.pid}/smaps_rollup")
        own = max(
            sizes.get("Pss_Shmem", 0), min(_nameless_files(proc, [process])[0], max(0, unnamed - shared))
        )
        charges[process.pid] = own + sizes.get("Pss_Anon", sizes.get("Pss", 0))  # told apart since Linux 5.3
        shared += own
    return {**charges, 0: max(0, unnamed - shared)}
