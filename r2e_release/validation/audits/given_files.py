"""Search all that an agent is given: its image, prepared layer, starting files, wheels and downloads."""

from __future__ import annotations

import functools
import gzip
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from r2e_release.images.stacks.part_store import searchable_parts
from r2e_release.runtime.base.files import publishing
from r2e_release.runtime.base.turns import turn_at
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.route import WHEELS_MOUNT, Image, Part, Route
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.trial.route_sandboxes import image_files
from r2e_release.runtime.trial.runner import Runner
from r2e_release.runtime.trial.trial_files import starting_files
from r2e_release.validation.audits.content_scanner import (
    SMALLEST_FILE,
    Place,
    Scanner,
    files_under,
    is_plain,
    is_searchable,
)
from r2e_release.validation.audits.fetchable_files import fetchable_contents

_INDEX_FORMAT = 3
_BY_SIZE = "size "  # in place of the id of a plain file, which is read only if it could be a sought one


@dataclass(frozen=True)
class Found:
    """The hook may have removed some of these."""

    places: Mapping[str, list[Place]]  # by content
    named: list[tuple[str, Place]]  # the content and place of each file that was sought by its name


def index_path(store: Path, part: Part) -> Path:
    return store / "indexes" / f"{part.sha256}{part.folder}-v{_INDEX_FORMAT}.jsonl.gz"


def find_contents(
    wanted: Mapping[str, int],
    endings: tuple[str, ...],
    route: Route,
    files: TaskFiles,
    runner: Runner,
    store: Path,
) -> Found:
    """The contents in `wanted`, which gives sizes by id, and the files whose names have one of `endings`."""
    if not (wanted or endings):
        return Found({}, [])
    scanner, replaced = Scanner(set(wanted.values()), endings), set[str]()
    seen = set(_contents_of_task(scanner, route, files, runner, replaced))
    needles = [*(f'["{content}"' for content in wanted), *(json.dumps(end)[1:] for end in endings)]
    needles += (f'["{_BY_SIZE}{size}"' for size in set(wanted.values()))
    seen.update(
        it for it in _contents_of_image(needles, route.image, runner, store) if it[1].path not in replaced
    )
    places: dict[str, list[Place]] = {}
    named = []
    for content, place in sorted(seen, key=lambda found: str(found[1])):
        if content in wanted:
            places.setdefault(content, []).append(place)
        if (place.inside or place.path).endswith(endings):
            named.append((content, place))
    return Found(places, named)


def _contents_of_task(
    scanner: Scanner, route: Route, files: TaskFiles, runner: Runner, replaced: set[str]
) -> Iterator[tuple[str, Place]]:
    """Adds to `replaced` the paths at which the image's own file is out of sight."""
    with runner.layer_of(route, files) as layer:
        if layer:
            with runner.site.read_only_root(layer) as root:
                for path, entry in files_under(root):
                    replaced.add(path)
                    yield from scanner.file(path, entry)
        else:
            for folder, content in starting_files(route, files).items():
                for name, file in content.items():
                    path = f"{folder.rstrip('/')}/{name}"
                    replaced.add(path)
                    yield from scanner.data(path, file.data)
    for wheel in route.wheels:
        yield from scanner.file(f"{WHEELS_MOUNT}/{wheel.rpartition('/')[2]}", runner.stores.wheels / wheel)
    if route.downloads:
        yield from fetchable_contents(scanner, runner.stores.downloads, route.downloads)


def _contents_of_image(
    needles: Sequence[str], image: Image, runner: Runner, store: Path
) -> Iterator[tuple[str, Place]]:
    """Of its base and each layer, but for what a layer above replaces or removes."""
    parts = searchable_parts(runner.stores.images, image)
    indexes = (_index(part, runner, store) for part in parts)
    hits = [{found for needle in needles for found in _look_up(index, needle)} for index in indexes]
    if not any(hits):
        return
    with runner.site.trees(*image_files(runner.stores, parts)) as trees:
        base, *layers = (tree.visible for tree in trees)
        stack, scanner = Stack(base, layers), Scanner()
        for root, found in zip((base, *(layer / "files" for layer in layers)), hits, strict=True):
            for content, place in found:
                if stack.source(place.path[1:]) == (file := root / place.path[1:]):
                    yield from (
                        scanner.file(place.path, file) if content.startswith(_BY_SIZE) else [(content, place)]
                    )


def _index(part: Part, runner: Runner, store: Path) -> bytes:
    """A JSON line `[id, path, inside]` for each content of a SIF or a layer, which is scanned once."""
    path = index_path(store, part)
    with turn_at(path):
        try:
            return _read_index(path)
        except (FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
            pass
        scanner = Scanner()
        with (
            runner.site.read_only_root(*image_files(runner.stores, [part])) as root,
            publishing(path) as private,
            gzip.open(private, "wt", compresslevel=1, encoding="ascii") as stream,
        ):
            for name, entry in files_under(root):
                if not is_plain(name):
                    for found, place in scanner.file(name, entry):
                        stream.write(json.dumps([found, place.path, place.inside]) + "\n")
                elif is_searchable(name, SMALLEST_FILE) and is_searchable(name, size := entry.stat().st_size):
                    stream.write(json.dumps([f"{_BY_SIZE}{size}", name, ""]) + "\n")
        return _read_index(path)


@functools.lru_cache(maxsize=16)
def _read_index(path: Path) -> bytes:
    return b"\n" + gzip.decompress(path.read_bytes())


def _look_up(index: bytes, text: str) -> Iterator[tuple[str, Place]]:
    """The lines that hold `text`. Searching takes a millisecond, where parsing all would take a second."""
    end, needle = 0, text.encode()
    while (at := index.find(needle, end)) >= 0:
        end = index.index(b"\n", at)
        content, path, inside = json.loads(index[index.rindex(b"\n", 0, at) : end])
        yield content, Place(path, inside)
