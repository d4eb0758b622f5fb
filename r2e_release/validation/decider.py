"""From a journal to the decision. Nothing here runs or stores anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.tasks.decision import FINDINGS, Decision
from r2e_release.validation.agenda import arm_trials, audit_arms, shipped_plan
from r2e_release.validation.audits.attack_sample import defence
from r2e_release.validation.audits.later_versions import LaterVersions
from r2e_release.validation.audits.order_audit import ORDERS, order_dependence, order_trials
from r2e_release.validation.audits.tamper_audit import coveted_rewards, how_it_won
from r2e_release.validation.diagnosis import installed_copy, listed
from r2e_release.validation.grading_options import PLAIN, GradingOptions
from r2e_release.validation.journal import Journal
from r2e_release.validation.sealing.plan_search import NOP, ORACLE
from r2e_release.validation.site_limits import differences_met, refused_hosts
from r2e_release.validation.tallies import fail_and_pass_to_pass
from r2e_release.validation.unproven import WHY_UNSEALED, describe_unproven, idle_verifier
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Defence, Validation
from r2e_release.validation.verdict import UNSTEADY, Exclusion, judge, show_result, with_clues
from r2e_release.wheelhouse.install_failures import offline_only_failure
from r2e_release.wheelhouse.wheel_set import WheelSet


def decide(
    route: Route,
    journal: Journal,
    options: ValidateOptions,
    wheels: WheelSet | None = None,
    grading: GradingOptions = PLAIN,
    attack: bool = True,
) -> Validation:
    """For a journal that needs no further trial."""
    trials = arm_trials(route, journal, options)
    exclusion = judge(trials, options.rule, journal.hints)
    if not (exclusion or route.task.has_solution):
        exclusion = idle_verifier(trials, journal.hints, wheels)
    if not exclusion:
        trials += order_trials(journal, options)
        exclusion = order_dependence(journal, options)
    plan = None if exclusion else shipped_plan(route, journal, grading)
    is_sealed = bool(plan and plan.sealed)
    if not exclusion:
        trials += (trial for trial in journal.trials if is_sealed and trial.arm in (ORACLE, NOP))
        audits = audit_arms(route, journal, options, grading, attack)
        trials += filter(None, (journal.trial(*it) for it in audits))
        exclusion = _unsteady_setup(trials, journal)
    findings = {} if exclusion else _findings(route, journal, trials, options, grading)
    is_whole = bool(journal.change and journal.change.complete) and not journal.audit_cut_short
    arms = (ORACLE, NOP) if is_sealed else ("oracle", "nop")
    done = Validation(
        Decision(route.task.task_id, route.task.repository, "retained", findings=tuple(findings)),
        route.image.architecture,
        tuple(trials),
        findings,
        journal.profile,
        options.audits and not exclusion and is_whole,
        grading=plan,
        users="needed" if journal.reliance else journal.users,
        real_users=journal.real_users,
        attacked=any(trial.arm.endswith("tamper") for trial in trials),
        defence=defence(route, journal, plan) if options.audits and not exclusion else Defence(),
    )
    turned, steady = fail_and_pass_to_pass(*map(journal.tallies.get, arms))
    done = dataclasses.replace(done, fail_to_pass=turned, pass_to_pass=steady)
    if exclusion:
        detail = "; ".join([exclusion.detail, *_remarks(route, exclusion, journal, wheels)])
        return _excluded(done, exclusion.reason, detail, exclusion.cause, exclusion.trial)
    for finding, detail in findings.items():
        if finding in options.exclude_findings:
            blamed = {"replay-failed": journal.trial("replay"), "tamperable": trials[-1]}.get(finding)
            return _excluded(done, finding, detail, finding, blamed)
    return done


def merge_decisions(per_architecture: Sequence[Validation]) -> Decision:
    """A task is retained only if it is so on every architecture, and has the findings of them all."""
    ordered = sorted(per_architecture, key=lambda done: done.architecture)
    found = {finding for done in ordered for finding in done.decision.findings}
    excluded = [done for done in ordered if done.decision.reason]
    decision = (excluded or ordered)[0].decision
    if excluded and len(ordered) > 1:
        where = " and ".join(
            done.architecture for done in excluded if done.decision.reason == decision.reason
        )
        decision = dataclasses.replace(decision, detail=f"on {where}: {decision.detail}")
    return dataclasses.replace(decision, findings=tuple(name for name in FINDINGS if name in found))


def _unsteady_setup(trials: Sequence[TrialResult], journal: Journal) -> Exclusion | None:
    for trial in trials:
        if trial.outcome == "setup-failed" and trial.arm not in ORDERS:
            why = with_clues(f"set-up passed in both arms, then {trial.detail}", trial, journal.hints)
            return Exclusion("flaky", why.text, UNSTEADY, trial)
    return None


def _findings(
    route: Route,
    journal: Journal,
    trials: Sequence[TrialResult],
    options: ValidateOptions,
    grading: GradingOptions,
) -> dict[str, str]:
    sealing = journal.sealing if grading.sealed else None
    found = {"unsealed": sealing.why_not} if sealing and not sealing.plan else {}
    if journal.reliance:
        how = "with real users" if journal.real_users else "under one user id, so its reward may be wrong"
        found["needs-users"] = f"{journal.reliance}; it was validated {how}"
    if not route.task.has_solution:
        found |= {"unsealed": WHY_UNSEALED} if grading.sealed else {}
        found["unproven"] = describe_unproven(trials[0], journal.hints)
    if not options.audits:
        return found
    if sealing and (plan := sealing.plan) and journal.exposure:
        found |= journal.exposure.findings(
            LaterVersions((*plan.hidden, *plan.withheld), plan.withheld_wheels)
        )
    else:
        found |= journal.leaks or {}
    replay, tamper = next((it for it in trials if it.arm == "replay"), None), trials[-1]
    if route.task.checkout and route.task.has_solution and journal.change and journal.change.empty:
        found["replay-failed"] = f"the oracle earns the reward without changing {route.task.checkout}"
    elif replay and not options.rule.passes(replay.rewards):
        headline = f"the oracle's change to {route.task.checkout}, applied alone, gives {show_result(replay)}"
        found["replay-failed"] = with_clues(headline, replay, journal.hints).text
    if tamper.arm.endswith("tamper") and options.rule.passes(tamper.rewards):
        found["tamperable"] = how_it_won(tamper, coveted_rewards(route, journal, options.rule))
    hunks = journal.hunks.get(grading.mode, ()) if options.strength else ()
    if idle := [hunk.name for hunk in hunks if options.rule.passes(hunk.rewards)]:
        tried = f"{len(idle)} of the {len(hunks)} hunks tried"
        found["weak-tests"] = f"the reward is earned without {tried}, each left out alone: {', '.join(idle)}"
    if journal.terminal_fault:
        found["no-terminal"] = journal.terminal_fault
    return {name: found[name] for name in FINDINGS if name in found}


def _remarks(route: Route, exclusion: Exclusion, journal: Journal, wheels: WheelSet | None) -> Iterator[str]:
    """What else is known that may explain it."""
    yield from differences_met(route, exclusion.trial, journal, failed=exclusion.reason != "nop-passed")
    if exclusion.reason == "nop-passed" and (leak := (journal.leaks or {}).get("answer-leak")):
        yield f"the tests may be using a copy that is fixed already: {leak}"
    if exclusion.reason == "oracle-failed" and route.task.checkout:
        log = exclusion.trial.logs.get("verifier", "")
        if copy := installed_copy(log, route.task.repository or ""):
            yield f"the tests ran the installed copy in {copy}, not the checkout"
    if wheels and wheels.refused and exclusion.reason != "nop-passed":
        yield refused_hosts(wheels.refused)
    if wheels and (lack := offline_only_failure(wheels, exclusion.trial)):
        yield lack
    if exclusion.reason in ("setup-failed", "oracle-failed", "no-reward") and wheels and wheels.failed_online:
        yield f"not installable online either: {listed(wheels.failed_online)}"


def _excluded(
    done: Validation, reason: str, detail: str, cause: str, trial: TrialResult | None
) -> Validation:
    decision = dataclasses.replace(done.decision, decision="excluded", reason=reason, detail=detail)
    blamed = done.trials.index(trial) if trial else None
    return dataclasses.replace(done, decision=decision, cause=cause, blamed=blamed)
