"""What became of one source task, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

NOT_SELECTED_REASONS = ("repository-excluded", "outside-buffer")
STATIC_REASONS = (
    "invalid-task",
    "empty-instruction",
    "no-solution",
    "unsupported",
    "commit-unavailable",
    "already-solved",
    "image-build-failed",
)
TRIAL_REASONS = (
    "setup-failed",
    "oracle-failed",
    "nop-passed",
    "no-reward",
    "timeout",
    "flaky",
    "infrastructure",
)
#: One of these is also the reason of a task that `validate.exclude_findings` excludes.
FINDINGS = ("answer-leak", "tests-visible", "replay-failed", "tamperable", "no-terminal")


@dataclass(frozen=True)
class Decision:
    """One line of manifests/source-task-decisions.jsonl. `selected` is what `plan` says before any trial."""

    task_id: str
    repository: str | None
    decision: Literal["retained", "excluded", "not-selected", "selected"]
    reason: str | None = None
    detail: str = ""
    findings: tuple[str, ...] = ()
