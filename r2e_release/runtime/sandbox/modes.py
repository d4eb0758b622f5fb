"""The ways to put a sandbox together, best first."""

from __future__ import annotations

from dataclasses import dataclass

from r2e_release.runtime.errors import InputError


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
    Mode("instance", namespaces=False, fuse=False, overlay=False),
)


def mode_named(name: str) -> Mode:
    for mode in MODES:
        if mode.name == name.strip().lower():
            return mode
    names = ", ".join(mode.name for mode in MODES)
    raise InputError(f"there is no sandbox mode {name!r}", hint=f"The modes are {names}.")
