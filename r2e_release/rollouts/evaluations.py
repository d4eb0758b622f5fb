"""An evaluation is one model under one harness on one split. Only complete ones can be compared."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from r2e_release.rollouts.model import Rollout
from r2e_release.rollouts.rates import PassAt, Rate, rate, tally, usual_count

_STEP = re.compile(r"(?:(?<![a-z])(?:step|checkpoint|ckpt|iter|iteration)[-_=/ ]?|^(?=\d+$))(\d{1,9})", re.I)


@dataclass(frozen=True)
class Evaluation:
    harness: str
    model: str | None
    step: int | None  # from the model's name
    complete: bool
    expected_tasks: int
    expected_attempts: int  # at each task
    unscored_tasks: int  # never attempted, or only errors
    short_tasks: int  # scored, but with fewer attempts than expected
    rate: Rate


@dataclass(frozen=True)
class Point:
    step: int
    model: str
    pass_at_1: PassAt


@dataclass(frozen=True)
class Curve:
    harness: str
    family: str  # the checkpoints' name, with N for the step
    points: tuple[Point, ...]


def evaluate(
    rollouts: Sequence[Rollout], tasks: Set[str], ks: Sequence[int], samples: int | None
) -> Evaluation:
    """`rollouts` share a harness and a model, and should cover `tasks` with `samples` attempts each."""
    tallies = tally(rollouts)
    planned = max(rollout.job.attempts if rollout.job else 1 for rollout in rollouts)
    samples = samples or max(planned, usual_count(task.attempts for task in tallies.values()))
    scored = [task for task_id, task in tallies.items() if task.scored and task_id in tasks]
    short = sum(task.attempts < samples for task in scored)
    model = rollouts[0].model
    match = _step_in(model)
    return Evaluation(
        harness=rollouts[0].harness,
        model=model,
        step=int(match[1]) if match else None,
        complete=len(scored) == len(tasks) and not short,
        expected_tasks=len(tasks),
        expected_attempts=samples,
        unscored_tasks=len(tasks) - len(scored),
        short_tasks=short,
        rate=rate(tallies.values(), ks),
    )


def curves(evaluations: Sequence[Evaluation]) -> tuple[Curve, ...]:
    points = defaultdict(list)
    for evaluation in evaluations:
        match, pass_at_1 = _step_in(evaluation.model), evaluation.rate.at(1)
        if evaluation.complete and match and pass_at_1:
            family = f"{match.string[: match.start(1)]}N{match.string[match.end(1) :]}"
            points[evaluation.harness, family].append(Point(int(match[1]), match.string, pass_at_1))
    return tuple(
        Curve(harness, family, tuple(sorted(found, key=lambda point: point.step)))
        for (harness, family), found in sorted(points.items())
    )


def _step_in(model: str | None) -> re.Match[str] | None:
    """The last one: a base model's own name may hold a step too."""
    return [None, *_STEP.finditer(model or "")][-1]
