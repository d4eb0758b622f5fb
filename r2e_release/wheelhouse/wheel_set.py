"""The wheels that one task, or every task of one image, was found to need."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from r2e_release.runtime.model.route import Route, TaskInfo
from r2e_release.runtime.trial.wheel_view import normal_name, project_of


@dataclass(frozen=True, order=True)
class Pin:
    """One file of the package index. It names no URL, so a lock works with any mirror."""

    name: str
    version: str
    file: str
    sha256: str
    uploaded: int = field(default=0, compare=False)  # as in `Link`

    @property
    def path(self) -> str:
        """Where it is in the store."""
        return stored_path(self.file, self.sha256)


@dataclass(frozen=True)
class WheelSet:
    wheels: tuple[str, ...] = ()  # for `Route.wheels`: the downloads, and the wheels built from them
    pins: tuple[Pin, ...] = ()  # the downloads
    built: Mapping[str, str] = field(default_factory=dict)  # an sdist's file -> the Python that built it
    build_pins: tuple[Pin, ...] = ()  # what else it took to build the sdists; no trial sees these
    failed_online: tuple[str, ...] = ()  # requirements that could not be installed online either
    unserved: tuple[str, ...] = ()  # projects that were looked up online, and never downloaded
    downloads: str = ""  # for `Route.downloads`
    refused: tuple[str, ...] = ()  # the hosts that it asked for, and that `downloads.allow` lacked


def stored_path(file: str, sha256: str) -> str:
    return f"{sha256[:16]}/{file}"


def with_wheels(route: Route, own: WheelSet, shared: Sequence[WheelSet]) -> Route:
    wheels = join_wheels(route.task, own, shared)
    return replace(
        route, wheels=wheels, downloads=own.downloads, uploads=upload_times(wheels, [*shared, own])
    )


def join_wheels(task: TaskInfo, own: WheelSet, shared: Iterable[WheelSet]) -> tuple[str, ...]:
    """`Route.wheels`: the task's own wheels, and those of its images that cannot change what it installs.

    A shared wheel is left out where the task has one of that project, and where it is the task's own
    project: a later version holds the answer.
    """
    taken = {project_of(wheel) for wheel in own.wheels}
    if task.repository:
        name = normal_name(task.repository.rpartition("/")[2])
        taken |= {name, name.removeprefix("python-"), name.removesuffix("-py"), name.removesuffix("py")}
    extra = {wheel for found in shared for wheel in found.wheels if project_of(wheel) not in taken}
    return tuple(sorted({*own.wheels, *extra}))


def upload_times(wheels: Sequence[str], sets: Iterable[WheelSet]) -> dict[str, int]:
    """`Route.uploads`. A wheel that was built here has the time of its sdist."""
    pins = [pin for found in sets for pin in found.pins if pin.uploaded]
    by_file = {pin.file: pin.uploaded for pin in pins}
    by_project = {pin.name: pin.uploaded for pin in pins if not pin.file.endswith(".whl")}
    files = (sys.intern(wheel.rpartition("/")[2]) for wheel in wheels)
    return {file: time for file in files if (time := by_file.get(file) or by_project.get(project_of(file)))}
