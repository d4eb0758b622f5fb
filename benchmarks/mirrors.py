"""The mirror of 100 commits, against a full clone.

Set R2E_RELEASE_BENCHMARK_CLONE to a clone of a large repository. Without it, the history is generated.
"""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Ratio, seconds
from devkit.tasks import git, make_repository
from r2e_release.mirrors.fetching import fetch_commits
from r2e_release.mirrors.options import MirrorOptions
from r2e_release.mirrors.packing import pack_mirrors

PINNED = 100


def measure(folder: Path) -> Iterator[Ratio]:
    named = os.environ.get("R2E_RELEASE_BENCHMARK_CLONE")
    upstream = Path(named).resolve() if named else _generate(folder / "upstream")
    history = git(upstream, "rev-list", "--first-parent", "HEAD").split()
    commits = history[:: max(1, len(history) // PINNED)][:PINNED]  # spread over all of it: the worst case
    options = MirrorOptions(remotes={"org/large": str(upstream)})

    def mirror() -> None:
        if errors := fetch_commits(folder / "store", "org/large", commits, options):
            raise next(iter(errors.values()))
        pack_mirrors(folder / "store", {"org/large": commits}, "commit", folder / "packed")

    mirror_time = seconds(mirror)
    clone_time = seconds(lambda: git(folder, "clone", "-q", "--bare", upstream.as_uri(), "clone"))
    ours, clone = (_mebibytes(folder / name) for name in ("packed", "clone"))
    work = f"mirror of {len(commits)} commits ({upstream.name if named else 'generated history'})"
    yield Ratio(work, ours, clone, "a full clone", at_most=0.1, unit="MiB")
    yield Ratio(f"fetching and packing the {work}", mirror_time, clone_time, "a full clone")


def _mebibytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20


def _generate(folder: Path) -> Path:
    """Small edits to a tree of 400 files, over 30,000 commits."""
    chance = random.Random(0)

    def line() -> str:
        return f"    value_{chance.randrange(500)} = compute({chance.randrange(1000)})\n"

    tree = {f"package/part_{n % 20}/module_{n}.py": [line() for _ in range(150)] for n in range(400)}
    paths = list(tree)
    commits = [{path: "".join(lines) for path, lines in tree.items()}]
    for _ in range(30_000):
        path = chance.choice(paths)
        tree[path][chance.randrange(150)] = line()
        commits.append({path: "".join(tree[path])})
    make_repository(folder, commits)
    git(folder, "repack", "-adfq")
    return folder
