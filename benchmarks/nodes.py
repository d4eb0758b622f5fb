"""What trials cost on a crowded node, and on one with no disk and no kernel overlay. Needs root."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import Ratio, medians
from devkit.images import base_image, busybox_root, pack_sif
from r2e_release.runtime.base.sizes import MIB
from r2e_release.runtime.host.gauges import read_counters
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.site import Site

BLOCKED, SECONDS = 100, 60
IMAGE_FILES, FILE_BYTES = 20_000, 50_000
WRITTEN_MIB = 32


def measure(folder: Path) -> Iterator[Ratio]:
    yield from _blocked(folder)
    yield from _diskless(folder)


def _blocked(folder: Path) -> Iterator[Ratio]:
    store, image = base_image("busybox")
    with ThreadPoolExecutor(BLOCKED) as pool, Site.open(folder) as site:
        site.start(SandboxSpec(store / image.file)).stop()
        empty = _mebibytes()
        for _ in range(BLOCKED):
            sandbox = site.start(SandboxSpec(store / image.file))
            sandbox.put({"task": TaskFile(b"sleep 9000")}, "/")
            pool.submit(sandbox.exec, "exec sh /task", timeout=9000)
        time.sleep(5)
        each = (_mebibytes() - empty) / BLOCKED
        before = _cpu_seconds()
        time.sleep(SECONDS)
        used = _cpu_seconds() - before
    yield Ratio(f"CPU of all our processes, with {BLOCKED} blocked trials", used, SECONDS, "one core", 0.02)
    yield Ratio("Their memory, for each live sandbox with a command running", each, 6, "the limit", 1, "MiB")


def _family() -> list[int]:
    """This process and all under it."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
        except OSError:
            continue
    family = [os.getpid()]
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
    return family


def _mebibytes() -> float:
    """A page that several processes share counts once."""
    return sum(read_counters(f"/proc/{pid}/smaps_rollup").get("Pss", 0) for pid in _family()) / MIB


def _cpu_seconds() -> float:
    """But for the thread that asks, from the scheduler's own count."""
    files = (file for pid in _family() for file in Path(f"/proc/{pid}").glob("task/*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9 - time.thread_time()


def _diskless(folder: Path) -> Iterator[Ratio]:
    root, sif, scratch = folder / "root", folder / "image.sif", folder / "tmpfs"
    busybox_root(root)
    for number in range(IMAGE_FILES):
        (root / f"data/{number % 200}").mkdir(parents=True, exist_ok=True)
        (root / f"data/{number % 200}/{number}").write_bytes(os.urandom(FILE_BYTES // 5) * 5)
    pack_sif(root, sif)
    scratch.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", scratch], check=True)
    try:
        with Site.open(scratch, "fuse-overlayfs") as ours, Site.open(scratch, "copy") as copy:

            def start(site: Site) -> None:
                with site.start(SandboxSpec(sif)) as sandbox:
                    assert sandbox.exec("true").status == 0

            times = medians(lambda: start(ours), lambda: start(copy))
            yield Ratio("A trial of a 1 GB image on tmpfs, in `fuse-overlayfs`", *times, "`copy`", 0.1)
            work = f"The tmpfs that it takes, when it writes {WRITTEN_MIB} MiB"
            yield Ratio(work, _tmpfs_mib(ours, sif), WRITTEN_MIB, "what it writes", 1.1, "MiB")
            yield Ratio(
                "The same in `copy`", _tmpfs_mib(copy, sif), WRITTEN_MIB, "what it writes", unit="MiB"
            )
    finally:
        subprocess.run(["umount", "--lazy", scratch], check=True)


def _tmpfs_mib(site: Site, sif: Path) -> float:
    def on_node() -> int:
        time.sleep(2)  # the kernel adds up its counters once a second
        return read_counters("/proc/meminfo")["Shmem"]

    before = on_node()
    with site.start(SandboxSpec(sif)) as sandbox:
        assert sandbox.exec(f"head -c {WRITTEN_MIB * MIB} /dev/urandom >/written").status == 0
        return (on_node() - before) / MIB
