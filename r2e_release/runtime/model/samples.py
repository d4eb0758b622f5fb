"""How the pilot and the smoke bound their samples, where each task may have an image of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from r2e_release.runtime.model.route import Image, Route

#: The most groups that a sample takes a task from.
MOST_SAMPLES = 64
FEW_IMAGES = 16


def image_families(routes: Iterable[Route]) -> Callable[[Image], str]:
    """Names what an image stands for in a sample: itself where images are few, and else all of its base."""
    few = len({image.file for route in routes for image in route.images.values()}) <= FEW_IMAGES
    return lambda image: image.file if few or not image.base else f"the base {image.base}"
