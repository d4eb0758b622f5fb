"""The mirrors of a release: only its own commits, as one pack and one record for each repository."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from r2e_release.mirrors.fetching import held_commits
from r2e_release.mirrors.repository import scratch_repository
from r2e_release.runtime import files
from r2e_release.runtime.errors import InputError
from r2e_release.runtime.release.mirrors import Pins, mirror_path, mirror_pins


@dataclass(frozen=True)
class PackedMirror:
    repository: str
    history: str
    commits: tuple[str, ...]
    submodule_commits: tuple[str, ...]
    files: tuple[str, ...]  # the pack and its record, from the mirrors' folder
    size: int  # of the pack, in bytes


def pack_mirrors(
    store: Path, pins: Mapping[str, Collection[str]], history: str, out: Path
) -> list[PackedMirror]:
    """Pack each repository's commits into `out`. Names that differ only in letter case share a mirror."""
    groups: dict[str, dict[str, Collection[str]]] = defaultdict(dict)
    for repository, commits in sorted(pins.items()):
        if commits:
            groups[repository.lower()][repository] = commits
    return [_pack(store, spelled, history, out) for _, spelled in sorted(groups.items())]


def _pack(store: Path, spelled: Mapping[str, Collection[str]], history: str, out: Path) -> PackedMirror:
    repository, *spellings = spelled
    mirrors = sorted({mirror_path(store, name) for name in spelled})
    held = {commit: linked for path in mirrors for commit, linked in held_commits(path, history).items()}
    wanted = sorted({commit for commits in spelled.values() for commit in commits})
    if missing := [commit for commit in wanted if commit not in held]:
        raise InputError(
            f"the mirror of {repository} lacks {missing[0]} with `history: {history}`",
            hint="Run the build again where the remotes can be reached.",
        )
    known = {name: tag for path in mirrors for old in mirror_pins(path) for name, tag in old.tags.items()}
    names = (f"{repository}.pack", f"{repository}.json")
    (out / names[0]).parent.mkdir(parents=True, exist_ok=True)
    with scratch_repository(out / "new", borrowing=mirrors) as scratch:
        tags = scratch.tags_behind(wanted, known) if history == "ancestors" else {}
        pins = Pins(repository, history, {commit: held[commit] for commit in wanted}, tags, tuple(spellings))
        pack = scratch.write_pack(pins)
        pack.chmod(0o644)
        os.replace(pack, out / names[0])
    files.write_json(out / names[1], pins)
    size = (out / names[0]).stat().st_size
    return PackedMirror(repository, history, tuple(wanted), tuple(sorted(pins.submodules)), names, size)
