"""Whether the kernel has killed a process because the job or the node ran out of memory."""

from __future__ import annotations

import functools
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


class MemoryWatch:
    def __init__(self, cgroup: Path | None) -> None:
        """`cgroup` is the sandbox's own. Without one, a kill among its neighbours looks the same."""
        own = cgroup / "memory.events" if cgroup else None
        self._limited = bool(own and own.exists())
        self._file = own if own and self._limited else shared_counters()
        self._before = _read(self._file).get("oom_kill", 0)

    def ran_out(self) -> bool:
        """A task that meets its own limit has only failed."""
        counters = _read(self._file)
        return counters.get("oom_kill", 0) > self._before and not (self._limited and counters.get("oom"))


@functools.cache
def shared_counters() -> Path:
    """The file that counts kills in the cgroup that this process's memory is charged to, else on the node."""
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text(errors="replace").splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            top, names = _CGROUPS / controllers, ["memory.oom_control"]
        elif not controllers:
            top, names = _CGROUPS, ["memory.events.local", "memory.events"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for file in (top / folder / name for folder in (own, *own.parents) for name in names):
            if "oom_kill" in _read(file):
                return file
    return Path("/proc/vmstat")


def _read(file: Path) -> dict[str, int]:
    try:
        lines = file.read_text().splitlines()
    except OSError:
        return {}
    return {line.split()[0]: int(line.split()[1]) for line in lines if line.startswith("oom")}
