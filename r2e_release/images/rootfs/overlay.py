"""A base and its layers as one folder that can be changed. These functions run in the file worker."""

from __future__ import annotations

import stat
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from r2e_release.runtime.base.files import remove
from r2e_release.runtime.host import linux
from r2e_release.runtime.layers import layer
from r2e_release.runtime.layers.changes import Snapshot, compare, is_under, take_baseline, take_snapshot
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.sandbox.keeper.overlays import mount_overlay
from r2e_release.runtime.sandbox.root.modes import Method

_servers: dict[Path, subprocess.Popen[bytes] | None] = {}
_baselines: dict[Path, Snapshot] = {}


@dataclass(frozen=True)
class Overlay:
    folder: Path  # its own
    base: Path
    layers: Sequence[Path]
    method: Method

    @property
    def root(self) -> Path:
        return self.folder / "root"

    def open(self, earlier: Overlay | None) -> None:
        """A copy goes on from the `earlier` one, whose files are those of its layers and of one more."""
        self.folder.mkdir()
        if self.method != "copy":
            _servers[self.folder] = mount_overlay(self.folder, self.base, self.layers, self.method)
            return
        if earlier:
            earlier.root.rename(self.root)
        else:
            layer.copy_tree(self.base, self.root)
        for each in self.layers[len(earlier.layers) + 1 if earlier else 0 :]:
            layer.merge(layer.copy_tree(each, self.folder / "next"), self.root)
            remove(self.folder / "next")
        _baselines[self.folder] = take_baseline(self.root)

    def save(self, target: Path) -> None:
        """Make the new folder `target` the layer of what was changed. Change nothing here after that."""
        below = Stack(self.base, self.layers)
        if self.method == "copy":
            written = self.root
            change = compare(_baselines.pop(self.folder), take_snapshot(written))
        else:
            written = self.folder / "upper"
            change = compare(Snapshot(), take_snapshot(written, self.method), below.kind)
        gone = set(change.removed)

        def is_as_before(path: str, mode: int) -> bool:
            source = below.source(path) if stat.S_ISDIR(mode) and not is_under(path, gone) else None
            return bool(source and source.lstat().st_mode == mode)

        kept = {path: it for path, it in change.written.items() if not is_as_before(path, it[0])}
        linked = self.folder / "linked" if self.method == "copy" else target
        layer.save_unpacked(written, replace(change, written=kept), linked)
        if linked != target:  # the next step writes into the same files
            layer.copy_tree(linked, target)

    def close(self) -> None:
        _baselines.pop(self.folder, None)
        if self.folder in _servers:
            linux.unmount(self.root)
            if server := _servers.pop(self.folder):
                server.kill()
                server.wait()
        remove(self.folder)
