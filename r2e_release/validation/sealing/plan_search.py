"""Loosen the strictest plan until the oracle passes, and no further. Then prove it with both arms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.grading.grade import Grade
from r2e_release.runtime.grading.proof import common_ground
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.sightings import Sightings
from r2e_release.validation.verdict import show_result

ORACLE, NOP = "sealed-oracle", "sealed-nop"


@dataclass(frozen=True)
class Probe:
    trial: TrialResult
    grades: Sequence[Grade]  # by step


@dataclass(frozen=True)
class Found:
    plan: GradingPlan | None
    proof: Sequence[Probe] = ()  # the oracle's runs under it, then nop's
    why_not: str = ""
    stands_for: tuple[str, ...] = ()  # as in a journal


#: Runs an arm's attempt under a plan.
Prober = Callable[[GradingPlan, str, int], Probe]


@dataclass(frozen=True)
class Known:
    """What was seen before the search."""

    reports: str = ""  # the `reports_digest` of a plain oracle
    first: Probe | None = None  # of the oracle under the strictest plan


def find_plan(
    strict: GradingPlan, steps: Sequence[str], probe: Prober, attempts: int, known: Known, *, joins: bool
) -> Found:
    """Without `joins`, this site cannot let one sandbox reach into another."""
    plan, first = _loosened(strict, known.first or probe(strict, ORACLE, 1), probe, joins)
    if plan is None:
        return Found(None, why_not=f"under the weakest sealing the oracle {_failure(first)}")
    runs = attempts if plan == strict and _is_repeat(first, known.reports) else max(2, attempts)
    oracles = [first, *(probe(plan, ORACLE, attempt) for attempt in range(2, runs + 1))]
    if bad := next((it for it in oracles if not passes(plan, it)), None):
        return Found(None, why_not=f"under sealing the oracle passes once, and then {_failure(bad)}")
    expected = {}
    for step, grades in zip(steps, zip(*(it.grades for it in oracles), strict=False), strict=False):
        ground = common_ground([grade.proof for grade in grades])
        expected[step] = replace(
            ground, reward_file=grades[0].reward_file, reward_keys=tuple(grades[0].rewards or ())
        )
    plan = replace(plan, expected=expected)
    nops = [probe(plan, NOP, attempt) for attempt in range(1, attempts + 1)]
    if bad := next((it for it in nops if not plan.rule.rejects(it.trial.rewards)), None):
        return Found(None, why_not=f"under sealing the nop arm gives {show_result(bad.trial)}")
    is_whole = not (plan.withheld or plan.withheld_wheels)
    return Found(plan, [*oracles, *nops], stands_for=("nop",) * (is_whole and all(map(_is_plain_nop, nops))))


def reports_digest(grades: Sequence[Grade]) -> str:
    """Of the tests that a run's reports say have passed, and of where they say it."""
    reports = [
        {path: [sorted(it.names), it.by_pytest, it.by_unittest] for path, it in grade.proof.reports.items()}
        for grade in grades
    ]
    return key_of(reports)[:16]


def _is_repeat(run: Probe, reports: str) -> bool:
    """Whether the plain oracle passed the very same tests. Then no second run has to show that names last."""
    return reports_digest(run.grades) == reports and not any(it.proof.unreported() for it in run.grades)


def _is_plain_nop(run: Probe) -> bool:
    """Whether the verifier itself rejected it, and it showed nothing that the plain arms are watched for."""
    seen = Sightings.in_log("\n".join(run.trial.logs.values()))
    return not (seen.relied or any(grade.refusal for grade in run.grades))


def _loosened(
    strict: GradingPlan, first: Probe, probe: Prober, joins: bool
) -> tuple[GradingPlan | None, Probe]:
    """The plan and the oracle's run under it; or None and its last failure."""
    run = first
    if passes(strict, first):
        return strict, first
    guards = (it.guard for grade in first.grades for it in grade.screened.left_out)
    needs = map_reduce((it for it in guards if it.kind != "reward"), lambda it: it.kind, lambda it: it.unit)
    allowed = {kind: tuple(sorted({*units, *strict.allowed.get(kind, ())})) for kind, units in needs.items()}
    for place in _places(strict, joins):
        plan = replace(
            place,
            allowed={**strict.allowed, **allowed},
            hidden=(),
            withheld=(),
            withheld_wheels=(),
            witness=False,
        )
        if not passes(plan, run := probe(plan, ORACLE, 1)):
            continue
        if place != strict and passes(place, tried := probe(place, ORACLE, 1)):
            return place, tried
        for tighten in _tightenings(strict, sorted(allowed)):
            tighter = tighten(plan)
            if tighter not in (plan, place) and passes(tighter, tried := probe(tighter, ORACLE, 1)):
                plan, run = tighter, tried
        return plan, run
    return None, run


def _places(strict: GradingPlan, joins: bool) -> Iterator[GradingPlan]:
    yield strict
    if joins and strict.level == "isolated":
        yield replace(strict, level="connected")
        yield replace(strict, level="shared")
        yield replace(strict, level="shared", shares_workdir=True)


def _tightenings(strict: GradingPlan, kinds: Sequence[str]) -> Iterator[Callable[[GradingPlan], GradingPlan]]:
    def without(kind: str) -> Callable[[GradingPlan], GradingPlan]:
        return lambda plan: replace(
            plan,
            allowed={**strict.allowed, **{it: units for it, units in plan.allowed.items() if it != kind}},
        )

    yield lambda plan: replace(plan, hidden=strict.hidden)
    yield lambda plan: replace(plan, witness=True)
    yield from map(without, kinds)
    yield lambda plan: replace(plan, withheld=strict.withheld)
    yield lambda plan: replace(plan, withheld_wheels=strict.withheld_wheels)


def passes(plan: GradingPlan, run: Probe) -> bool:
    return plan.rule.passes(run.trial.rewards) and not any(it.exposed or it.refusal for it in run.grades)


def _failure(run: Probe) -> str:
    if any(grade.exposed for grade in run.grades):
        return (
            "passes, but its verifier puts its own programs or tests into a folder that the agent must share"
        )
    why = next((f" ({grade.why})" for grade in run.grades if grade.refusal), "")
    return f"gives {show_result(run.trial)}{why}"
