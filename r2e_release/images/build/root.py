"""A root filesystem while it is built: a base that is unpacked once, and a layer for each step on it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from r2e_release.images.build.yard import build_folder, yard_of
from r2e_release.images.rootfs.file_worker import Worker
from r2e_release.images.rootfs.overlay import Overlay
from r2e_release.images.rootfs.traits import Traits, traits_of
from r2e_release.runtime.base.errors import InfrastructureError, TaskError, machine_faults
from r2e_release.runtime.layers.layer import combine
from r2e_release.runtime.sandbox.site import Site

_MOST_STACKED = 100


class Workplace:
    """What one build holds until it ends. Its paths are as the worker and the sandboxes see them."""

    def __init__(self, site: Site, folder: Path, worker: Worker, held: contextlib.ExitStack) -> None:
        self.site, self.folder, self.worker, self.held = site, folder, worker, held
        self.yard = yard_of(site)
        self._names = (folder / str(number) for number in itertools.count())
        self._mounts: list[Path] = []

    def new_path(self) -> Path:
        return next(self._names)

    def new_folder(self) -> Path:
        folder = self.new_path()
        self.worker.call(Path.mkdir, folder)
        return folder

    def opened(self, layer: Path) -> Path:
        """The folder of a layer's file."""
        (tree,) = self.held.enter_context(self.site.trees(layer))
        self._mounts.append(tree.visible)
        return tree.kept

    def require_mounts(self) -> None:
        """A step fails on a root that has lost a mount, and that is no fault of its task."""
        if self.site.keeper_pid() != self.worker.keeper:
            raise InfrastructureError("the process that keeps the sandboxes was killed")
        for mount in self._mounts:
            os.statvfs(mount)


@contextlib.contextmanager
def workplace(site: Site) -> Iterator[Workplace]:
    with (
        machine_faults("cannot write an image's files"),
        build_folder(site) as folder,
        yard_of(site).worker(site) as worker,
        contextlib.ExitStack() as held,
    ):
        place = Workplace(site, folder, worker, held)
        try:
            yield place
        except TaskError:
            place.require_mounts()
            raise


class Root:
    def __init__(self, place: Workplace, base: Path) -> None:
        self.base = base
        self.layers: list[Path] = []  # the lowest first
        self.place = place
        self._stacked: list[Path] = []  # the same changes, in no more layers than an overlay takes
        self._open: Overlay | None = None
        self._copy: Overlay | None = None  # where the site has no overlay: the last one, to go on from
        place.held.callback(self.close)

    def open(self) -> Path:
        """The whole root as a folder, for the worker and for sandboxes. It is valid until the next layer."""
        if not self._open:
            place = self.place
            if len(self._stacked) > _MOST_STACKED:
                place.worker.call(combine, self._stacked, combined := place.new_path())
                self._stacked, self._copy = [combined], None
            self._open = Overlay(place.new_path(), self.base, tuple(self._stacked), place.site.mode.method)
            place.worker.call(self._open.open, self._copy)
        return self._open.root

    def open_here(self) -> Path:
        """The same folder, for this process."""
        return Path(f"/proc/{self.place.worker.keeper}/root{self.open()}")

    def settle(self) -> Sequence[Path]:
        """End the layer that takes the changes made through `open`, if there is one. Returns all layers."""
        if overlay := self._open:
            self.place.require_mounts()
            self.place.worker.call(overlay.save, layer := self.place.new_path())
            if overlay.method == "copy":
                self._open, self._copy = None, overlay
            self.close()
            self.push(layer)
        return self.layers

    def push(self, layer: Path) -> None:
        self.settle()
        self.layers.append(layer)
        self._stacked.append(layer)

    def traits(self) -> Traits:
        return self.place.worker.call(traits_of, self.base, self.settle())

    def close(self) -> None:
        """Forget the changes that are in no layer yet."""
        if overlay := self._open:
            self._open = self._copy = None
            if self.place.worker.is_alive:
                self.place.worker.call(overlay.close)
