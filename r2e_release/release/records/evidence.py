"""The validation/ folder: each trial, each verdict, their logs and the totals."""

from __future__ import annotations

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from r2e_release.release.records.release_archives import writing_archive
from r2e_release.release.records.release_contents import ReleaseContents
from r2e_release.release.records.verdict_rows import Verdict, count_levels
from r2e_release.runtime.base.files import write_jsonl
from r2e_release.runtime.base.records import dump, key_of
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.rows import trial_row
from r2e_release.runtime.model.sandbox_spec import Profile
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.secrets.mask import Masker
from r2e_release.tasks.decision import Decision
from r2e_release.validation.grading_options import GradingOptions


@dataclass(frozen=True)
class Evidence:
    verdicts: Sequence[Verdict]
    trials: Sequence[Mapping[str, Any]]  # lines of trials.jsonl
    profiles: Mapping[str, Sequence[Profile]]  # by architecture, the most used first


def trial_logs(task_id: str, architecture: str, arm: str, attempt: int) -> str:
    """A trial's folder in logs.tar.gz."""
    return f"trials/{task_id}/{architecture}/{arm}-{attempt}/"


def failure_log(log: str) -> str:
    """A log's path in logs.tar.gz. It is named by its content, so the tasks of one image share it."""
    return f"failures/{key_of(log)[:16]}.log"


def image_log(file: str) -> str:
    return f"images/{file}.log"


def write_evidence(contents: ReleaseContents, folder: Path, mask: Masker) -> Evidence:
    """Write trials, verdicts and logs. Logs go straight into their archive, one task's at a time."""

    def text_files(logs: Iterable[tuple[str, str]]) -> dict[str, TaskFile]:
        return {path: TaskFile(mask(log).encode()) for path, log in logs if log}

    images = {
        (route.task.task_id, architecture): route.image.file
        for architecture, routes in contents.routes.items()
        for route in routes
    } | dict(contents.excluded_images)
    levels = {
        (route.task.task_id, architecture): route.grading.level if route.grading else "plain"
        for architecture, routes in contents.routes.items()
        for route in routes
    }
    verdicts, trials = [], []
    profiles: dict[str, Counter[Profile]] = {architecture: Counter() for architecture in contents.routes}
    with writing_archive(folder / layout.LOGS) as add:
        add("", text_files((image_log(source.image.file), source.log) for source in contents.images))
        add("", text_files((failure_log(log), log) for log in set(contents.failure_logs.values())))
        for validation in contents.validations:
            decision, architecture, profile = validation.decision, validation.architecture, validation.profile
            emulated = bool(profile and profile.emulated)
            if profile:
                profiles[architecture][profile] += 1
            places = []
            for trial in validation.trials:
                places.append(trial_logs(trial.task_id, architecture, trial.arm, trial.attempt))
                add(places[-1], text_files((f"{name}.log", log) for name, log in trial.logs.items()))
                masked = dataclasses.replace(trial, detail=mask(trial.detail), logs={})
                trials.append(trial_row(masked, contents.rule, emulated=emulated))
            verdicts.append(
                Verdict(
                    task_id=decision.task_id,
                    architecture=architecture,
                    decision=decision.decision,
                    reason=decision.reason,
                    detail=mask(decision.detail),
                    cause=mask(validation.cause),
                    findings={
                        key: mask(validation.finding_details.get(key, "")) for key in decision.findings
                    },
                    audited=validation.audited,
                    emulated=emulated,
                    sif_image=images.get((decision.task_id, architecture)),
                    blamed_logs=None if validation.blamed is None else places[validation.blamed],
                    grading_level=levels.get((decision.task_id, architecture)),
                    fail_to_pass=validation.fail_to_pass,
                    pass_to_pass=validation.pass_to_pass,
                    real_users=validation.real_users,
                    attacked=validation.attacked,
                )
            )
    verdicts.sort(key=lambda verdict: (verdict.task_id, verdict.architecture))
    trials.sort(key=lambda row: (row["task_id"], row["architecture"]))
    write_jsonl(folder / layout.VERDICTS, verdicts)
    write_jsonl(folder / layout.TRIALS, trials)
    ranked = {name: [profile for profile, _ in counts.most_common()] for name, counts in profiles.items()}
    return Evidence(verdicts, trials, ranked)


def clean_tasks(decisions: Iterable[Decision], verdicts: Iterable[Verdict], *, sealed: bool) -> list[str]:
    """Retained tasks that were audited on every architecture, with no finding.

    Under plain grading nearly every task is `tamperable`, so there that finding does not count. Nor does
    `needs-users` where the trials had real users.
    """

    def is_sound(verdict: Verdict) -> bool:
        return verdict.audited and (verdict.real_users or "needs-users" not in verdict.findings)

    tolerated = {"needs-users"} if sealed else {"needs-users", "tamperable"}
    audited = map_reduce(verdicts, lambda verdict: verdict.task_id, is_sound, all)
    return [
        decision.task_id
        for decision in decisions
        if decision.decision == "retained"
        and audited.get(decision.task_id)
        and set(decision.findings) <= tolerated
    ]


def count_decisions(decisions: Iterable[Decision]) -> dict[str, int]:
    counts = Counter(decision.decision for decision in decisions)
    return {
        "source": counts.total(),
        "not_selected": counts["not-selected"],
        "excluded": counts["excluded"],
        "retained": counts["retained"],
    }


def summarize(
    decisions: Sequence[Decision], evidence: Evidence, grading: GradingOptions, warnings: Sequence[str]
) -> dict[str, Any]:
    """validation/summary.json"""
    retained = {decision.task_id for decision in decisions if decision.decision == "retained"}
    repositories = map_reduce(decisions, lambda decision: decision.repository)
    arms = map_reduce(evidence.trials, lambda trial: (trial["architecture"], trial["arm"], trial["emulated"]))
    unaudited = {verdict.task_id for verdict in evidence.verdicts if not verdict.audited}
    findings = (name for decision in decisions if decision.task_id in retained for name in decision.findings)
    return {
        "counts": count_decisions(decisions),
        "tried": len({trial["task_id"] for trial in evidence.trials}),
        "audited": len(retained - unaudited),
        "attacked": len(retained - unaudited - {it.task_id for it in evidence.verdicts if not it.attacked}),
        "reasons": dict(Counter(filter(None, (decision.reason for decision in decisions))).most_common()),
        "findings": dict(Counter(findings).most_common()),
        "grading": {**dump(grading), "levels": count_levels(evidence.verdicts)},
        "repositories": [
            {"repository": name, **count_decisions(group)}
            for name, group in sorted(repositories.items(), key=lambda item: (-len(item[1]), item[0] or ""))
        ],
        "arms": [
            {"architecture": architecture, "arm": arm, "emulated": emulated, **_count_trials(trials)}
            for (architecture, arm, emulated), trials in arms.items()
        ],
        "profiles": dump(evidence.profiles),
        "warnings": list(warnings),
    }


def _count_trials(trials: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    times = [sum(trial["phases"].values()) for trial in trials]
    return {
        "trials": len(trials),
        "graded": sum(trial["outcome"] == "graded" for trial in trials),
        "median_seconds": round(statistics.median(times), 3),
        "total_seconds": round(sum(times), 3),
    }
