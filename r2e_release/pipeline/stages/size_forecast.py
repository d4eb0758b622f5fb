"""The least size of a release's images, which is known as soon as its bases are."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from r2e_release.archives.opener import compression_of
from r2e_release.images.pins import BasePin, blob_path
from r2e_release.pipeline.work.progress import Progress
from r2e_release.runtime.base.sizes import show_size
from r2e_release.runtime.host.sif import is_sif

#: A plain tar of a system shrinks to about a third. A quarter keeps the figure a lower bound.
_SHRINKS = 4


def least_sizes(bases: Collection[BasePin | None], store: Path) -> dict[str, int]:
    """By layout. `bases` has one entry for each image."""
    blobs = [blob for base in bases if base for blob in base.layers]
    sizes = {blob: _packed_size(blob_path(store, blob)) for blob in set(blobs)}
    return {"flat": sum(map(sizes.__getitem__, blobs)), "layered": sum(sizes.values())}


def forecast(
    bases: Collection[BasePin | None],
    built: Collection[BasePin | None],
    layout: str,
    store: Path,
    out: Path | None,
    progress: Progress,
) -> None:
    """`built` are the bases of the images that `store` has already."""
    if not any(bases):
        return
    sizes = least_sizes(bases, store)
    progress.note(
        f"{len(bases):,} image{'s take' if len(bases) > 1 else ' takes'} at least "
        f"{show_size(sizes['flat'])} flat, or {show_size(sizes['layered'])} layered"
    )
    needs = {store: sizes[layout] - least_sizes(built, store)[layout]}
    if out:  # a release is written beside the one that it replaces
        parent = next(folder for folder in out.parents if folder.exists())
        place = store if parent.stat().st_dev == store.stat().st_dev else parent
        needs[place] = needs.get(place, 0) + sizes[layout]
    for folder, need in needs.items():
        if need > (free := shutil.disk_usage(folder).free):
            saves = layout == "flat" and sizes["layered"] < sizes["flat"]
            progress.warn(
                f"the images need at least {show_size(need)} more on the disk of {folder}, which has "
                f"{show_size(free)} free. Make room, or lower select.buffer"
                + (", or set `images.layout: layered`" if saves else "")
            )


def _packed_size(blob: Path) -> int:
    with blob.open("rb") as stream:
        is_packed = compression_of(stream.read(10)) or is_sif(blob)
    return blob.stat().st_size // (1 if is_packed else _SHRINKS)
