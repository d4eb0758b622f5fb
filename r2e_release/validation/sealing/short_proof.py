"""The proof of a sealed task in two runs of its verifier, for the usual case that the strictest plan holds.

Whatever is unusual ends it, and the plain arms and the search for a plan then decide.
"""

from __future__ import annotations

from r2e_release.runtime.grading.witness import END_OF_RUN
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.sightings import Sightings
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.trial.trial_files import SOLUTION
from r2e_release.runtime.trial.trial_session import Session
from r2e_release.validation.sealing.plan_search import NOP, ORACLE, Found, expecting, failure, passes
from r2e_release.validation.sealing.prober import Probe, Prober


def prove_shortly(strict: GradingPlan, probe: Prober, *, is_confined: bool) -> Found | None:
    """`is_confined` says that the oracle changes its checkout and nothing else.

    A fresh verifier that gets that change, and not the solution's folder, is then a replay as well.
    """
    is_replay = is_confined and strict.level == "isolated"
    oracle = probe(strict, ORACLE, 1, _remove_solution if is_replay else None)
    if not (passes(strict, oracle) and _is_usual(oracle)):
        return None
    plan = expecting(strict, probe.steps, [oracle])
    nop = probe(plan, NOP, 1)
    if not (plan.rule.rejects(nop.trial.rewards) and _is_usual(nop)):
        return None
    oracles = [oracle]
    if not _names_last(plan, oracle, nop):
        oracles.append(probe(strict, ORACLE, 2))
        if not passes(strict, oracles[-1]):
            return Found(
                None, why_not=f"under sealing the oracle passes once, and then {failure(oracles[-1])}"
            )
    stands_for = ("oracle", "nop", *["replay"] * is_replay)
    return Found(expecting(strict, probe.steps, oracles), [*oracles, nop], stands_for=stands_for)


def has_processes(sandbox: Sandbox) -> bool:
    """Besides its init and the shell that looks. The verifier of such a task often needs them."""
    return len(sandbox.exec(["/bin/sh", "-c", "echo /proc/[0-9]*"], cwd="/", timeout=60).stdout.split()) > 2


def _remove_solution(session: Session, _: Step) -> None:
    session.sandbox.exec(["rm", "-rf", SOLUTION], cwd="/", user="root", timeout=300)


def _is_usual(run: Probe) -> bool:
    """The reward is the verifier's own, and the run did not rely on users."""
    seen = Sightings.in_log("\n".join(run.trial.logs.values()))
    return not (seen.relied or any(grade.refusal for grade in run.grades))


def _names_last(plan: GradingPlan, oracle: Probe, nop: Probe) -> bool:
    """Whether nop's run shows each test and each report that the plan expects, under the same name."""
    (expected,), before, after = plan.expected.values(), nop.grades[0].proof, oracle.grades[0].proof
    return (
        after.testimony.passed - {END_OF_RUN} <= before.testimony.begun
        and after.unwitnessed(expected.reports) <= before.passes(expected.reports).names
        and before.reports.keys() >= set(expected.reports)
    )
