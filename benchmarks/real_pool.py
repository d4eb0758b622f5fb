"""A pool of your own, from built images to a release: sealed by this version, against the released one.

Set R2E_RELEASE_BENCHMARK_POOL to its configuration, with absolute paths and only the keys of version 0.1.0.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Ratio, cpu_seconds
from devkit.builds import Project, cli
from devkit.released import COMMIT, released_cli


def measure(folder: Path) -> Iterator[Ratio]:
    if not (named := os.environ.get("R2E_RELEASE_BENCHMARK_POOL")):
        print("real_pool is left out: R2E_RELEASE_BENCHMARK_POOL is not set", file=sys.stderr)
        return
    costs, retained = [], []
    for name, run in (("ours", cli), ("released", released_cli)):
        project = Project(folder / name)
        project.folder.mkdir()
        shutil.copyfile(named, project.config)
        if name == "ours":
            project.configure(grading={"mode": "sealed"})
        options = ("--out", project.out, "--scratch", project.folder / "scratch")
        build = functools.partial(run, "build", project.config, *options)
        build("--until", "images")
        costs.append(cpu_seconds(build))
        retained.append([task for task, row in project.decisions().items() if row["decision"] == "retained"])
    assert retained[0] == retained[1]
    what = f"CPU time for {len(retained[0])} real tasks, from built images to a sealed release"
    yield Ratio(what, *costs, f"commit {COMMIT}", 0.5)
