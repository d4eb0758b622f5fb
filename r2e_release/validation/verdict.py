"""From the trials of both arms to the one reason that excludes a task, if there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from r2e_release.runtime.model.results import RewardRule, TrialResult
from r2e_release.validation.diagnosis import (
    Clue,
    Hints,
    Logs,
    find_clues,
    nothing_ran,
    one_line,
    solution_fault,
)

UNSTEADY = "set-up passes only sometimes"
_CLUES_SHOWN = 3


@dataclass(frozen=True)
class Exclusion:
    reason: str
    detail: str
    cause: str
    trial: TrialResult  # whose logs show it


def fault_of(trial: TrialResult, rule: RewardRule) -> str | None:
    """The reason that this trial of an arm gives, taken alone."""
    if trial.outcome != "graded":
        return trial.outcome
    if not rule.values(trial.rewards or {}):
        return "no-reward"
    if trial.arm == "nop":
        return None if rule.rejects(trial.rewards) else "nop-passed"
    return None if rule.passes(trial.rewards) else "oracle-failed"


def judge(trials: Sequence[TrialResult], rule: RewardRule, hints: Hints) -> Exclusion | None:
    """Disagreement within an arm comes first, then the oracle's fault, then nop's."""
    arms = [[trial for trial in trials if trial.arm == arm] for arm in ("oracle", "nop")]
    for attempts in arms:
        if len({fault_of(trial, rule) for trial in attempts}) > 1:
            bad = next(trial for trial in attempts if fault_of(trial, rule))
            results = ", ".join(show_result(trial) for trial in attempts)
            why = _explain(bad, rule, hints)
            detail = f"the {bad.arm} arm's attempts disagree ({results}); in attempt {bad.attempt} {why.text}"
            return Exclusion("flaky", detail, f"the {bad.arm} arm's attempts disagree", bad)
    for first in (attempts[0] for attempts in arms if attempts):
        if reason := fault_of(first, rule):
            why = _explain(first, rule, hints)
            # Only the first step's set-up is the same for both arms. A later one may fail for nop alone.
            if (first.arm, reason) == ("nop", "setup-failed") and arms[0] and "agent" not in first.phases:
                return Exclusion("flaky", f"set-up passed for the oracle, then {why.text}", UNSTEADY, first)
            return Exclusion(reason, why.text, why.kind, first)
    return None


def show_result(trial: TrialResult) -> str:
    """`1`, `speed=0.5 tests=1`, or the outcome of a trial that was not graded."""
    if trial.rewards is None:
        return trial.outcome
    if list(trial.rewards) == ["reward"]:
        return f"{trial.rewards['reward']:g}"
    return one_line(" ".join(f"{key}={value:g}" for key, value in trial.rewards.items()))


def with_clues(headline: str, trial: TrialResult, hints: Hints) -> Clue:
    """`headline`, followed by what the trial's logs say."""
    phases = ("setup",) if trial.outcome == "setup-failed" else ("verifier", "agent")
    clues = find_clues(Logs.of(trial.logs, phases, hints))[:_CLUES_SHOWN]
    texts = [clue.text for clue in clues if clue.text.removeprefix("last output: ") not in headline]
    texts = [text for text in texts if "[solve.sh exited" not in text]
    return Clue(clues[0].kind if clues else headline, "; ".join([headline, *texts]))


def _explain(trial: TrialResult, rule: RewardRule, hints: Hints) -> Clue:
    """It leads with the first thing that went wrong."""
    first = solution_fault(trial.logs.get("agent", "")) if trial.arm == "oracle" else None
    then = _explain_result(trial, rule, hints)
    return Clue(first.kind, f"{first.text}; {then.text}") if first else then


def _explain_result(trial: TrialResult, rule: RewardRule, hints: Hints) -> Clue:
    reason, arm, result = fault_of(trial, rule), f"the {trial.arm} arm", show_result(trial)
    if reason == "oracle-failed":
        return with_clues(f"{arm} scored {result}, and needs {rule.passing:g}", trial, hints)
    if reason == "nop-passed":
        headline = f"{arm} scored {result} with no change made, and may score at most {rule.highest_nop:g}"
        if nothing_ran(Logs.of(trial.logs, ("verifier",), hints)):
            return Clue("no tests ran", f"{headline}; no tests ran, and the verifier takes that for a pass")
        return Clue("passes with no change made", headline)
    if trial.outcome == "graded":
        wanted = f"no reward called `{rule.key}`" if rule.key else "an empty reward.json"
        return Clue(wanted, f"{arm} got {wanted}" + (f", only {result}" if result else ""))
    why = with_clues(f"in {arm}, {one_line(trial.detail)}", trial, hints)
    if reason == "timeout":
        return Clue(one_line(trial.detail), why.text)
    if reason == "no-reward" and hints.stops_on_error:
        note = "test.sh has `set -e`, so a failing command ends it before it writes a reward"
        return Clue("`set -e` in test.sh", f"{why.text}; {note}")
    return why
