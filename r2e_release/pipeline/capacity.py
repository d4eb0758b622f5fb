"""How many sandboxes this machine, or this allocation of it, can run at a time."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

GIB = 1 << 30
MEMORY_PER_JOB = GIB
DISK_PER_JOB = 2 * GIB


def parallel_jobs(scratch: Path, environ: Mapping[str, str] = os.environ) -> int:
    """One per CPU, unless memory or free space on `scratch` holds fewer."""

    def slurm(name: str) -> int | None:
        value = environ.get(f"SLURM_{name}", "")
        return int(value) or None if value.isdigit() else None

    cpus = len(os.sched_getaffinity(0))
    cpus = min(cpus, slurm("CPUS_PER_TASK") or slurm("CPUS_ON_NODE") or cpus)
    megabytes = slurm("MEM_PER_NODE") or (slurm("MEM_PER_CPU") or 0) * cpus
    memory = megabytes << 20 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cpus, memory // MEMORY_PER_JOB, shutil.disk_usage(scratch).free // DISK_PER_JOB))
