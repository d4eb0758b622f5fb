"""The last step of an image's build."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from r2e_release.images.provisions.needs import Provisions

if TYPE_CHECKING:
    from r2e_release.runtime.sandbox.site import Site


@dataclass(frozen=True)
class Provided:
    env: Mapping[str, str] = field(default_factory=dict)  # to set over the image's own
    items: tuple[str, ...] = ()  # what was added, and what could not be
    log: str = ""


def apply_provisions(
    provisions: Provisions, root: Path, env: Mapping[str, str], architecture: str, store: Path, site: Site
) -> Provided:
    """Add `provisions` to the root filesystem `root`, whose variables are `env`."""
    return Provided()
