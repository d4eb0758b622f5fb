"""From a journal to the work that comes next. Nothing here runs or stores anything."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from r2e_release.runtime.model.grading_plan import Expectation, GradingPlan
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.tasks.task_users import other_users
from r2e_release.validation.audits.order_audit import order_arms, order_dependence
from r2e_release.validation.audits.tamper_audit import attacks
from r2e_release.validation.grading_options import PLAIN, SHORTEST_TIMEOUT, GradingOptions
from r2e_release.validation.journal import Journal, Sealing
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.verdict import judge


def next_trial(
    route: Route,
    journal: Journal,
    options: ValidateOptions,
    grading: GradingOptions = PLAIN,
    attack: bool = True,
) -> tuple[str, int] | None:
    """The arm and attempt still needed, or one of these:

    `prove` is the short proof of a sealed task, `watch` an oracle that is run only to record its change,
    `seal` the search for a grading plan, `inspect` the audits that need no verifier in a task with no
    `attack`, and `hunks` the trials of `validate.strength`.
    """
    seals = grading.sealed and route.task.has_solution
    sealing = _current_sealing(journal, options) if seals else None
    if seals and not (journal.trials or journal.is_unusual) and _may_be_short(route, options):
        return "prove", 1
    for arm, attempt in _arms(route, journal, options):
        if not (journal.trial(arm, attempt) or (sealing and arm in sealing.stands_for)):
            return arm, attempt
    is_excluded = judge(arm_trials(route, journal, options), options.rule, journal.hints)
    if is_excluded or not (options.audits or grading.sealed):
        return None
    for arm, attempt in order_arms(journal, options) if route.task.has_solution else ():
        if not journal.trial(arm, attempt):
            return arm, attempt
    if order_dependence(journal, options):
        return None
    if journal.change is None:
        return "watch", 1
    if seals and not sealing:
        return "seal", 1
    for arm, attempt in audit_arms(route, journal, options, grading, attack):
        if not journal.trial(arm, attempt):
            return arm, attempt
    if options.audits and not (journal.inspected or is_attacked(route, journal, grading)):
        return "inspect", 1
    replay = journal.trial("replay")
    is_replayed = options.strength and replay and options.rule.passes(replay.rewards)
    return ("hunks", 1) if is_replayed and grading.mode not in journal.hunks else None


def arm_trials(route: Route, journal: Journal, options: ValidateOptions) -> list[TrialResult]:
    return [trial for which in _arms(route, journal, options) if (trial := journal.trial(*which))]


def audit_arms(
    route: Route, journal: Journal, options: ValidateOptions, grading: GradingOptions, attack: bool
) -> Iterator[tuple[str, int]]:
    """Replaying an empty change would repeat the nop arm. The attacks end with one that wins."""
    change = journal.change
    if not (options.audits and change):
        return
    is_covered = grading.sealed and journal.sealing and "replay" in journal.sealing.stands_for
    if has_replay(route, journal) and (options.strength or not is_covered):
        yield "replay", 1
    if not (attack or is_attacked(route, journal, grading)):
        return
    for which in attacks(shipped_plan(route, journal, grading), change.sources):
        yield which
        if (trial := journal.trial(*which)) and options.rule.passes(trial.rewards):
            return


def has_replay(route: Route, journal: Journal) -> bool:
    return bool(
        route.task.checkout and journal.change and journal.change.complete and not journal.change.empty
    )


def is_attacked(route: Route, journal: Journal, grading: GradingOptions) -> bool:
    """Whether the attacks on its own grading have begun."""
    return bool(journal.trial(*attacks(shipped_plan(route, journal, grading), ())[0]))


def shipped_plan(route: Route, journal: Journal, grading: GradingOptions) -> GradingPlan | None:
    """For a task whose arms have passed. None: it is graded as Harbor grades."""
    if grading == PLAIN:
        return None
    plan = (journal.sealing and grading.sealed and journal.sealing.plan) or GradingPlan(
        "plain", witness=False
    )
    runs = [trial for trial in journal.trials if trial.arm.endswith(route.task.arms[0]) and trial.rewards]
    seconds = max(trial.phases.get("verify", 0.0) for trial in runs)
    # The time that it takes to reject nop says nothing about a solution's.
    factor = grading.timeout_factor if route.task.has_solution else None
    timeout = factor and round(max(SHORTEST_TIMEOUT, factor * seconds))
    unknown = Expectation(reward_keys=tuple(runs[0].rewards or ()))
    steps = (step.name or "" for step in route.task.settings.steps)
    return replace(
        plan, expected={it: replace(plan.expected.get(it, unknown), timeout_sec=timeout) for it in steps}
    )


def _may_be_short(route: Route, options: ValidateOptions) -> bool:
    """Not where more evidence is asked for, or where only the plain arms show whether it needs users."""
    is_simple = len(route.task.settings.steps) == 1 and not other_users(route)
    return is_simple and options.attempts == 1 and not options.strength


def _current_sealing(journal: Journal, options: ValidateOptions) -> Sealing | None:
    found = journal.sealing
    return found if found and found.rule == options.rule and found.attempts >= options.attempts else None


def _arms(route: Route, journal: Journal, options: ValidateOptions) -> list[tuple[str, int]]:
    """The trials to run. nop is left out if the hook failed for every oracle, as it would only fail again."""
    oracle = [("oracle", attempt) for attempt in range(1, options.attempts + 1)]
    nop = [("nop", attempt) for _, attempt in oracle]
    if not route.task.has_solution:
        return nop
    tried = [journal.trial(*which) for which in oracle]
    if all(trial and trial.outcome != "graded" and "start" not in trial.phases for trial in tried):
        return oracle
    return oracle + nop
