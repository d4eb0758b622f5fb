"""The wheels that every task of an image gets: `wheelhouse.requirements`, and those of the bridges."""

from __future__ import annotations

from collections.abc import Sequence

from r2e_release.runtime.model.route import Image
from r2e_release.runtime.trial.runner import Runner
from r2e_release.runtime.trial.wheel_view import project_of
from r2e_release.wheelhouse.install_failures import failed_installs
from r2e_release.wheelhouse.recording_index import RecordingIndex
from r2e_release.wheelhouse.sdists import with_built_wheels
from r2e_release.wheelhouse.wheel_set import WheelSet
from r2e_release.wheelhouse.wheelhouse_options import WheelhouseOptions
from r2e_release.wheelhouse.workshop import Workshop

#: pip stops at the first that it lacks, and old Pythons have no uv.
BRIDGE = ("uv", "asciinema", "chardet", "fastapi", "uvicorn")
# Old Pythons need a few pure sdists. These two would take a Rust compiler.
_BRIDGE_OPTIONS = ("--prefer-binary", "--only-binary", "uv,pydantic-core")


def resolve_shared(image: Image, options: WheelhouseOptions, runner: Runner) -> WheelSet:
    """`failed_online` holds the requirements that this image's Python cannot take."""
    if not (options.requirements or options.bridge):
        return WheelSet()
    with RecordingIndex(runner.stores.wheels) as index, Workshop(image, runner, index) as workshop:
        python = (workshop.run("python") or [""])[0]
        if not python:
            return WheelSet(failed_online=options.requirements)
        index.list_only(python, image.architecture)
        files, failed = _required(workshop, python, options.requirements)
        if options.bridge:
            required = {project_of(file) for file in files}
            offered, _ = _download(workshop, python, BRIDGE, *_BRIDGE_OPTIONS)
            files |= {file for file in offered if project_of(file) not in required}
    pins = tuple(sorted(pin for pin in index.taken if pin.file in files))
    sdists = {pin.file: python for pin in pins if not pin.file.endswith(".whl")}
    return with_built_wheels(WheelSet(pins=pins, failed_online=failed), sdists, image, runner)


def _required(
    workshop: Workshop, python: str, requirements: Sequence[str]
) -> tuple[set[str], tuple[str, ...]]:
    """Resolve with pip-tools, or with pip if that does not run on this Python or finds a conflict."""
    if not requirements:
        return set(), ()
    pinned = workshop.run("compile", python, *requirements)
    files = workshop.run("download", python, "--no-deps", *pinned) if pinned else None
    return (set(files), ()) if files else _download(workshop, python, requirements)


def _download(
    workshop: Workshop, python: str, requirements: Sequence[str], *options: str
) -> tuple[set[str], tuple[str, ...]]:
    """The files of all requirements together, or else of each that works alone; and those that don't."""
    if (files := workshop.run("download", python, *options, *requirements)) is not None:
        return set(files), ()
    lacked = set(failed_installs([workshop.complaints]))
    if 0 < len(others := [text for text in requirements if text not in lacked]) < len(requirements):
        found, failed = _download(workshop, python, others, *options)
        return found, tuple(text for text in requirements if text in lacked or text in failed)
    alone = {text: workshop.run("download", python, *options, text) for text in requirements}
    failed = tuple(text for text, files in alone.items() if files is None)
    return {file for files in alone.values() for file in files or ()}, failed
