"""The ways to put a sandbox together, best first."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    name: str
    namespaces: bool  # this process may make user namespaces
    fuse: bool  # images are mounted, not unpacked
    overlay: bool  # writes go to a kernel overlay, not to a copy of the image


MODES = (
    Mode("fuse-overlay", namespaces=True, fuse=True, overlay=True),
    Mode("unpacked-overlay", namespaces=True, fuse=False, overlay=True),
    Mode("copy", namespaces=True, fuse=False, overlay=False),
)
