"""A route joins one task to the images and wheels that it runs with on one architecture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Optional

from r2e_release.runtime.model.fittings import Fittings
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.task_settings import TaskSettings

#: Paths in a task.
HOOK = "setup_files/setup.sh"

#: Paths in a sandbox. Only the hook's sandbox has the mirrors.
MIRRORS_MOUNT = "/git_mirrors"
WHEELS_MOUNT = "/wheelhouse"
#: As APT_CONFIG, it makes apt see only the packages that the build put into the image.
OFFLINE_APT = "/opt/r2e-release/apt/apt.conf"

#: `needed`: it relies on users. `wanted`: it only runs as one other than root, or passes only with them.
Users = Literal["", "wanted", "needed"]


@dataclass(frozen=True)
class TaskInfo:
    """A task without its files."""

    task_id: str
    sha256: str  # of its canonical tar
    repository: Optional[str] = None  # owner/name
    base_commit: Optional[str] = None
    checkout: Optional[str] = None  # where the repository is in the sandbox
    difficulty: Optional[str] = None
    settings: TaskSettings = field(default_factory=TaskSettings)
    has_solution: bool = True
    cloned: bool = False  # by its Dockerfile, which may have changed the checkout since `base_commit`

    @property
    def mirrored_commit(self) -> str | None:
        """The commit that its hook checks out from a mirror."""
        return None if self.cloned else self.base_commit

    @property
    def arms(self) -> tuple[str, ...]:
        """Those that it can be tried with."""
        return ("oracle", "nop") if self.has_solution else ("nop",)


@dataclass(frozen=True)
class Part:
    """The base SIF or a layer of a layered image."""

    file: str  # under `Stores.images`
    sha256: str  # of that file
    folder: str = ""  # where the layer is in the file, if that is a pack of several


@dataclass(frozen=True)
class Image:
    """A SIF or a stack of parts, and the defaults that its Dockerfile gave it."""

    file: str  # <16 hex of sha256>--build_<16 hex of build_key>.sif; of a layered image, only its name
    sha256: str  # of the SIF, or a key of the parts' contents
    build_key: str
    architecture: str
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str = "/"
    user: Optional[str] = None
    entrypoint: tuple[str, ...] = ()  # under Docker, Harbor's idle command is started through it
    base: str = ""  # equal for images that start FROM the same files; empty where that was not noted
    parts: tuple[Part, ...] = ()  # the base first; none in a flat image
    time: int = 0  # the lock's; 0 in an image whose files are all root's, and all have one time
    users: str = ""  # how its build relied on users, if it did
    users_in_passing: str = ""  # as in `Sightings`
    fittings: Fittings = field(default_factory=Fittings)
    pruned: bool = False  # later history was taken out of its clone

    @property
    def pieces(self) -> tuple[Part, ...]:
        """What a sandbox stacks."""
        return self.parts or (Part(self.file, self.sha256),)


@dataclass(frozen=True)
class Route:
    task: TaskInfo
    images: Mapping[str, Image]  # by `Environment.context`
    wheels: tuple[str, ...] = ()  # `<16 hex of its SHA-256>/<file name>`, under `Stores.wheels`
    # Keys of what else a verdict depends on, or empty for a task that uses none. A release holds neither.
    variables: str = ""  # the host's values for each `${NAME}` of task.toml
    tags: str = ""  # the tags that its checkout gets
    grading: Optional[GradingPlan] = None  # None: as Harbor grades
    users: Users = ""
    downloads: str = ""  # the SHA-256 of its `Catalog`, under `Stores.downloads`
    uploads: Mapping[str, int] = field(default_factory=dict)  # when each wheel's file came to the index

    @property
    def image(self) -> Image:
        """The agent's image."""
        return self.images[self.task.settings.environment.context]


@dataclass(frozen=True)
class Stores:
    """Where the files that routes name are: in a work folder, or in a materialized release."""

    images: Path
    mirrors: Path  # holds <owner>/<name>.git
    wheels: Path
    layers: Optional[Path] = None  # prepared layers; None keeps them on the node's scratch
    layer_scope: str = ""  # only stores with an equal one share prepared layers

    @property
    def downloads(self) -> Path:
        return self.wheels.with_name("downloads")
