"""Base SIFs, layers and packs in the store of images, each named by its content."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.files import sha256_file
from r2e_release.runtime.base.integrity import has_digest, read_record, write_record
from r2e_release.runtime.model.route import Image, Part

#: Its 256 folders keep each far below the Hub's limit on entries.
PARTS = "parts"


@dataclass(frozen=True)
class _Twin:
    parts: tuple[Part, ...] = ()


def add_part(store: Path, private: Path, ending: str) -> Part:
    """Move the finished file into the store. One that is there and sound stays, as it may be mounted."""
    digest = sha256_file(private)
    part = Part(f"{PARTS}/{digest[:2]}/{digest[:32]}{ending}", digest)
    if not has_parts(store, [part]):
        (store / part.file).parent.mkdir(parents=True, exist_ok=True)
        private.replace(store / part.file)
    return part


def has_parts(store: Path, parts: Iterable[Part]) -> bool:
    return all(has_digest(store / part.file, part.sha256) for part in parts)


def sketch_path(store: Path, part: Part) -> Path:
    return (store / part.file).with_suffix(".json")


def note_twin(store: Path, image: Image, parts: tuple[Part, ...]) -> None:
    """Note that the flat `image` has the files of these parts."""
    write_record(_twin_path(store, image), _Twin(parts))


def searchable_parts(store: Path, image: Image) -> tuple[Part, ...]:
    """What to search for an image's files. A flat image's layered twin has its base searched once."""
    twin = None if image.parts else read_record(_twin_path(store, image), _Twin)
    return twin.parts if twin and twin.parts and has_parts(store, twin.parts) else image.pieces


def _twin_path(store: Path, image: Image) -> Path:
    return store / "steps" / f"twin-{image.sha256[:32]}.json"
