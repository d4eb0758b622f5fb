"""Everything that goes into a release."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from r2e_release.runtime.model.results import RewardRule
from r2e_release.runtime.model.route import Image, Part, Route, Stores, TaskInfo
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.tasks.decision import Decision
from r2e_release.tasks.source_options import SourcePin
from r2e_release.tasks.task import Change
from r2e_release.validation.grading_options import PLAIN, GradingOptions
from r2e_release.validation.validation import Validation


@dataclass(frozen=True)
class ImageSource:
    """How an image was built. Only images that a retained task runs on are shipped."""

    image: Image
    log: str = ""
    provided: tuple[str, ...] = ()  # what the build added to the Dockerfile's result
    sbom: Path | None = None
    context: Callable[[], TaskFiles] = dict  # gives the Dockerfile and the files beside it
    pip: str = ""  # as in `BuiltImage`


@dataclass(frozen=True)
class ReleaseContents:
    name: str
    source: SourcePin
    decisions: Sequence[Decision]  # of every source task, in any order
    routes: Mapping[str, Sequence[Route]]  # by architecture, each with every retained task
    task_tar: Callable[[TaskInfo], bytes]  # a retained task's canonical tar; one is held at a time
    stores: Stores
    configuration: str  # YAML, with no local path
    lock: Mapping[str, Any]  # JSON data, with no local path
    validations: Iterable[Validation] = ()  # per task and architecture, excluded tasks too; read once
    changes: Iterable[Change] = ()  # read once
    subsets: Mapping[str, Sequence[str]] = field(default_factory=dict)  # packaging adds `clean`
    failure_logs: Mapping[str, str] = field(default_factory=dict)  # by task excluded before its trials
    #: (task id, architecture) -> the agent's SIF, for tasks that were tried and excluded.
    excluded_images: Mapping[tuple[str, str], str] = field(default_factory=dict)
    images: Sequence[ImageSource] = ()
    packed: Mapping[Part, Part] = field(default_factory=dict)  # the layers that ship in packs, and where
    history: str = "commit"  # of the mirrors
    #: `Image.file` -> the wheels of `wheelhouse.requirements` and of the bridges, named as in `Route.wheels`.
    image_wheels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    rule: RewardRule = field(default_factory=RewardRule)
    grading: GradingOptions = PLAIN
    warnings: Sequence[str] = ()
    #: Local paths and names. They are masked in logs and details, and refused in the configuration and lock.
    private: Sequence[str] = ()
