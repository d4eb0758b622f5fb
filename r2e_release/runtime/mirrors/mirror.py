"""Git mirrors: `<owner>/<name>.pack` (or `.pack.xz`) and `.json` in a release, bare repositories elsewhere.

A mirror grows only by whole files: a pack, and then the record of what that pack holds. Its refs are
derived from the records. So it needs no lock, and a kill leaves nothing that the next run must undo.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from r2e_release.runtime.base import files, process, records
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.mirrors.packs import write_index

FORMAT_VERSION = 1

_CONFIG = b"""[core]
\trepositoryformatversion = 0
\tbare = true
[gc]
\tauto = 0
[uploadpack]
\tallowAnySHA1InWant = true
"""


@dataclass(frozen=True)
class Tag:
    id: str
    commit: str


@dataclass(frozen=True)
class Pins:
    """What one pack holds. Submodules' commits, nested ones too, are in their superproject's pack."""

    repository: str
    history: str
    commits: Mapping[str, tuple[str, ...]]  # each with the commits of its submodules
    tags: Mapping[str, Tag] = field(default_factory=dict)
    spellings: tuple[str, ...] = ()  # of `repository`, in other letter cases
    format_version: int = FORMAT_VERSION

    @property
    def submodules(self) -> set[str]:
        return {commit for linked in self.commits.values() for commit in linked}


def mirror_path(store: Path, repository: str) -> Path:
    """The mirror of `repository` under any letter case, or where it would be."""
    exact = store / f"{repository}.git"
    if exact.is_dir() or not store.is_dir():
        return exact
    owner, name = f"{repository}.git".lower().split("/")
    folders = (store / entry for entry in sorted(os.listdir(store)) if entry.lower() == owner)
    found = (path for folder in folders for path in sorted(folder.iterdir()) if path.name.lower() == name)
    return next(found, exact)


def read_pins(path: Path) -> Pins:
    pins = records.load(Pins, files.read_json(path))
    if pins.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer r2e-release", hint="Upgrade r2e-release.")
    return pins


def mirror_pins(mirror: Path) -> list[Pins]:
    return [read_pins(path) for path in sorted(mirror.glob("pins/*.json"))]


def add_pack(mirror: Path, pack: Path, pins: Pins) -> None:
    """Move `pack` and the index beside it, both on the mirror's filesystem, into the mirror."""
    with pack.open("rb") as stream:
        stream.seek(-20, os.SEEK_END)
        name = f"pack-{stream.read().hex()}"
    folder = mirror / "objects" / "pack"
    folder.mkdir(parents=True, exist_ok=True)
    for suffix in (".pack", ".idx"):  # git sees a pack once it has an index
        os.replace(pack.with_suffix(suffix), folder / f"{name}{suffix}")
    files.write_json(_record_path(mirror, pins), pins)
    derive_refs(mirror)


def tag_lines(mirror: Path) -> list[str]:
    """The tags, as a hook reads them."""
    return [
        line for line in os.fsdecode(_content(mirror / "packed-refs")).split("\n") if " refs/tags/" in line
    ]


def stale_files(mirror: Path) -> dict[str, bytes]:
    """The files that git reads and that differ from the records, with what they should hold."""
    return {
        name: data for name, data in _derived(mirror_pins(mirror)).items() if _content(mirror / name) != data
    }


def derive_refs(mirror: Path) -> None:
    """Bring the files that git reads in line with the records. Writes nothing where they already are."""
    while stale := stale_files(mirror):
        for name, data in stale.items():  # then again, in case another build has added a record meanwhile
            if data:
                files.write_bytes(mirror / name, data)
            else:
                files.remove(mirror / name)
    if (mirror / "HEAD").exists() and not (mirror / "refs").is_dir():
        (mirror / "refs").mkdir(exist_ok=True)


def unpack_mirrors(packed: Path, out: Path, only: Container[str] | None = None) -> None:
    """From a release's mirrors/ folder to `out/<owner>/<name>.git`. Can be repeated.

    `only` are repositories, in lower case.
    """
    out.mkdir(parents=True, exist_ok=True)
    for record in sorted(packed.glob("*/*.json")):
        if only is not None and f"{record.parent.name}/{record.stem}".lower() not in only:
            continue
        pins = read_pins(record)
        mirror = out / record.parent.name / f"{record.stem}.git"
        if not _record_path(mirror, pins).exists():
            _unpack(record.with_suffix(".pack"), pins, mirror)
        derive_refs(mirror)
        for spelling in pins.spellings:  # for clients that map a URL straight to a folder
            alias = out / f"{spelling}.git"
            if f"{spelling}.git".lower() == mirror.relative_to(out).as_posix().lower():
                alias.parent.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    alias.symlink_to(os.path.relpath(mirror, alias.parent))


def _unpack(plain: Path, pins: Pins, mirror: Path) -> None:
    source = plain if plain.exists() else plain.with_suffix(".pack.xz")
    with files.private_beside(mirror.parent) as private:
        private.mkdir()
        pack = private / "new.pack"
        try:
            if source == plain:
                shutil.copyfile(source, pack)
            else:
                _decompress(source, pack)
            write_index(pack)
        except ValueError as error:
            raise InputError(f"{source} is damaged: {error}", hint="Copy or download it again.") from error
        add_pack(mirror, pack, pins)


def _decompress(source: Path, target: Path) -> None:
    try:
        import lzma
    except ImportError:  # a Python that was compiled on site often lacks it
        shutil.copyfile(source, f"{target}.xz")
        process.run(["xz", "--decompress", target.name + ".xz"], cwd=target.parent)
        return
    try:
        with lzma.open(source) as stream, target.open("wb") as sink:
            shutil.copyfileobj(stream, sink, 1 << 20)
    except (lzma.LZMAError, EOFError) as error:
        raise ValueError(str(error)) from error


def _record_path(mirror: Path, pins: Pins) -> Path:
    return mirror / "pins" / f"{records.key_of(pins)[:32]}.json"


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _derived(every: list[Pins]) -> dict[str, bytes]:
    if not every:
        return {}
    # Marking a lone commit as shallow would cut off any whole history that runs through it.
    whole = [pins for pins in every if pins.history == "ancestors"]
    commits = {commit for pins in whole or every for commit in pins.commits}
    submodules = {commit for pins in every for commit in pins.submodules}
    refs = {f"refs/heads/pinned/{commit}": commit for commit in commits}
    refs.update({f"refs/submodules/{commit}": commit for commit in submodules})
    refs.update({f"refs/tags/{name}": tag.id for pins in whole for name, tag in pins.tags.items()})
    shallow = submodules - commits if whole else submodules | commits
    return {
        "config": _CONFIG,
        "shallow": "".join(f"{commit}\n" for commit in sorted(shallow)).encode(),
        "packed-refs": os.fsencode("".join(f"{refs[name]} {name}\n" for name in sorted(refs))),
        "HEAD": f"ref: refs/heads/pinned/{min(commits)}\n".encode(),
    }
