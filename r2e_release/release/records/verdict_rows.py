"""A task's verdict on one architecture, and what its verdicts say of its grading together."""

from __future__ import annotations

import typing
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from more_itertools import map_reduce

from r2e_release.runtime.model.grading_plan import Level

#: From the strongest to the weakest.
LEVELS: tuple[str, ...] = typing.get_args(Level)


@dataclass(frozen=True)
class Verdict:
    """One line of validation/verdicts.jsonl: what the trials of one task showed on one architecture."""

    task_id: str
    architecture: str
    decision: str
    reason: str | None = None
    detail: str = ""
    cause: str = ""  # equal for tasks that fail in the same way
    findings: Mapping[str, str] = field(default_factory=dict)  # each with its detail
    audited: bool = False
    emulated: bool = False
    sif_image: str | None = None
    blamed_logs: str | None = None  # the folder in logs.tar.gz that explains an exclusion
    grading_level: str | None = None  # only of a task that the release retains
    fail_to_pass: int | None = None  # None where the verifier's reports are not understood
    pass_to_pass: int | None = None
    real_users: bool = False  # its trials had them
    attacked: bool = False  # False in an audited task: a sample of the tasks with its verifier stands for it


def grading_columns(verdicts: Iterable[Verdict]) -> dict[str, dict[str, Any]]:
    """Each task's part of tasks.parquet, from the first of the verdicts with its weakest level."""
    levelled = (verdict for verdict in verdicts if verdict.grading_level)
    columns = {}
    for task_id, found in map_reduce(levelled, lambda verdict: verdict.task_id).items():
        weakest = max(found, key=lambda verdict: LEVELS.index(verdict.grading_level))
        columns[task_id] = {
            "grading_level": weakest.grading_level,
            "fail_to_pass": weakest.fail_to_pass,
            "pass_to_pass": weakest.pass_to_pass,
        }
    return columns


def count_levels(verdicts: Iterable[Verdict]) -> dict[str, int]:
    """Tasks by their weakest level, the strongest first."""
    counts = Counter(columns["grading_level"] for columns in grading_columns(verdicts).values())
    return {level: counts[level] for level in LEVELS if counts[level]}
