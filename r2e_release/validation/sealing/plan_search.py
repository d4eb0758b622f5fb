"""Loosen the strictest plan until the oracle passes, and no further. Then prove it with both arms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from r2e_release.runtime.grading.proof import common_ground
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.validation.sealing.prober import Probe, Prober
from r2e_release.validation.verdict import show_result

ORACLE, NOP = "sealed-oracle", "sealed-nop"


@dataclass(frozen=True)
class Found:
    plan: GradingPlan | None
    proof: Sequence[Probe] = ()  # the oracle's runs under it, then nop's
    why_not: str = ""
    stands_for: tuple[str, ...] = ()  # as in a journal


def find_plan(strict: GradingPlan, probe: Prober, attempts: int, *, joins: bool) -> Found:
    """Without `joins`, this site cannot let one sandbox reach into another."""
    plan, first = _loosened(strict, probe, joins)
    if plan is None:
        return Found(None, why_not=f"under the weakest sealing the oracle {failure(first)}")
    oracles = [first, *(probe(plan, ORACLE, attempt) for attempt in range(2, max(2, attempts) + 1))]
    if bad := next((it for it in oracles if not passes(plan, it)), None):
        return Found(None, why_not=f"under sealing the oracle passes once, and then {failure(bad)}")
    plan = expecting(plan, probe.steps, oracles)
    nops = [probe(plan, NOP, attempt) for attempt in range(1, attempts + 1)]
    if bad := next((it for it in nops if not plan.rule.rejects(it.trial.rewards)), None):
        return Found(None, why_not=f"under sealing the nop arm gives {show_result(bad.trial)}")
    return Found(plan, [*oracles, *nops])


def expecting(plan: GradingPlan, steps: Sequence[str], oracles: Sequence[Probe]) -> GradingPlan:
    """The plan, which then asks for what all these runs showed."""
    expected = {}
    for step, grades in zip(steps, zip(*(it.grades for it in oracles), strict=False), strict=False):
        ground = common_ground([grade.proof for grade in grades])
        expected[step] = replace(
            ground, reward_file=grades[0].reward_file, reward_keys=tuple(grades[0].rewards or ())
        )
    return replace(plan, expected=expected)


def _loosened(strict: GradingPlan, probe: Prober, joins: bool) -> tuple[GradingPlan | None, Probe]:
    """The plan and the oracle's run under it; or None and its last failure."""
    run = first = probe(strict, ORACLE, 1)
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


def failure(run: Probe) -> str:
    if any(grade.exposed for grade in run.grades):
        return (
            "passes, but its verifier puts its own programs or tests into a folder that the agent must share"
        )
    why = next((f" ({grade.why})" for grade in run.grades if grade.refusal), "")
    return f"gives {show_result(run.trial)}{why}"
