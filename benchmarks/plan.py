"""`plan` on 100,000 tasks, against a tenth of them."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Ratio
from devkit.tasks import r2e_task, task_binary, write_parquet

TASKS = 100_000
_REPOSITORIES = 200
_DISTINCT = 2_000  # packing every task anew would take longer than the plan
_TEST = "def test_case_{0}():\n    assert solve({0}) == {0}\n\n\n"


def measure(folder: Path) -> Iterator[Ratio]:
    tests = {"test_1.py": "".join(map(_TEST.format, range(100)))}
    binaries = [
        task_binary(
            r2e_task(
                f"org/project-{index % _REPOSITORIES}",
                os.urandom(20).hex(),
                patched={"module.py": os.urandom(10_000).hex()},
                tests=tests,
            )
        )
        for index in range(_DISTINCT)
    ]
    few_seconds, _ = _plan(folder / "few", binaries, TASKS // 10)
    seconds, mebibytes = _plan(folder / "many", binaries, TASKS)
    yield Ratio(f"plan on {TASKS:,} tasks", seconds, few_seconds, "a tenth of them", at_most=12)
    yield Ratio(f"memory of plan on {TASKS:,} tasks", mebibytes, 1024, "1 GiB", at_most=1, unit="MiB")


def _plan(folder: Path, binaries: list[bytes], count: int) -> tuple[float, float]:
    """The seconds and the peak memory of the command."""
    # A different tail keeps parquet from storing equal rows once. gzip readers skip trailing zeros.
    rows = ((f"task-{n:06}", binaries[n % _DISTINCT] + bytes(n // _DISTINCT)) for n in range(count))
    write_parquet(folder / "tasks.parquet", rows)
    (folder / "release.yaml").write_text(
        "name: plan\nsource: {path: tasks.parquet}\nselect: {buffer: 1280}\n"
    )
    # A child's peak starts at its parent's, so a small process stands between this one and the command.
    wrapper = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", wrapper, "r2e-release", "plan", "release.yaml", "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start, int(done.stdout) / 1024
