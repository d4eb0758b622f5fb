"""One build as it moves through the stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from r2e_release.images.plan import BuildPlan
from r2e_release.pipeline.config import Config
from r2e_release.pipeline.executor import Executor
from r2e_release.pipeline.jobs import Failure
from r2e_release.pipeline.ledger import Entry, Heading, write_ledger
from r2e_release.pipeline.locking import Locking
from r2e_release.pipeline.progress import RecordedProgress
from r2e_release.pipeline.work import WorkFolder
from r2e_release.release.contents import ImageSource
from r2e_release.runtime.errors import GateError
from r2e_release.runtime.route import TaskInfo
from r2e_release.tasks.decision import Decision
from r2e_release.tasks.model import Change
from r2e_release.validation.record import Validation

#: By architecture, then by the context of each container.
Plans = dict[str, dict[str, BuildPlan]]


@dataclass(frozen=True)
class Inheritance:
    """What a retargeted release keeps of the one that it was made from."""

    changes: Mapping[str, tuple[Change, ...]]  # by task
    subsets: Mapping[str, Sequence[str]]


@dataclass
class Build:
    config: Config
    work: WorkFolder
    lock: Locking
    executor: Executor
    progress: RecordedProgress
    inheritance: Inheritance | None = None
    entries: dict[str, Entry] = field(default_factory=dict)  # every source task, sorted by id
    plans: dict[str, Plans] = field(default_factory=dict)  # by task
    images: dict[str, ImageSource] = field(default_factory=dict)  # by `Image.file`
    image_wheels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by `Image.file`
    validations: list[Validation] = field(default_factory=list)

    @property
    def tolerates_faults(self) -> bool:
        return self.config.validate.on_infrastructure == "exclude"

    @property
    def decisions(self) -> list[Decision]:
        return [entry.decision for entry in self.entries.values()]

    def candidates(self) -> list[TaskInfo]:
        """The patched tasks that nothing has excluded yet."""
        return [e.info for e in self.entries.values() if e.info and e.decision.decision == "selected"]

    def exclude(self, task_id: str, failure: Failure) -> None:
        """The first reason stands."""
        entry = self.entries[task_id]
        if entry.decision.decision == "selected":
            self.entries[task_id] = replace(
                entry, decision=excluded(entry.decision, failure), log=failure.log
            )

    def save(self) -> None:
        write_ledger(self.work, Heading(self.config.name, self.config.validate), self.entries.values())


def excluded(decision: Decision, failure: Failure) -> Decision:
    return replace(decision, decision="excluded", reason=failure.reason, detail=failure.detail)


def check_minimum(decisions: Iterable[Decision], minimum: int) -> None:
    """The gate. It is asked after every stage, because a later one can only lose tasks."""
    decisions = list(decisions)
    left = sum(decision.decision in ("selected", "retained") for decision in decisions)
    if left >= minimum:
        return
    lost = [decision for decision in decisions if decision.decision == "excluded"] or decisions
    lines = ""
    for reason, count in Counter(d.reason for d in lost if d.reason).most_common():
        first = next(decision for decision in lost if decision.reason == reason)
        lines += f"\n  {count} {reason}, such as {first.task_id}: {first.detail[:300]}".rstrip(": ")
    raise GateError(
        f"no release: {left} of {len(decisions)} tasks are left, under the minimum of {minimum}{lines}",
        hint="Fix the tasks (see `r2e-release explain TASK`), raise select.buffer or lower select.minimum.",
    )
