"""All that is known about one task, from a work folder or from a release alike."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from r2e_release.pipeline.work.ledger import read_decisions, read_ledger
from r2e_release.pipeline.work.work_folder import DEFAULT_NAME, WorkFolder
from r2e_release.release.read.release import Release, open_release
from r2e_release.release.records.evidence import trial_logs
from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.errors import InfrastructureError, InputError
from r2e_release.runtime.base.idlists import respelled
from r2e_release.runtime.materialize.materializer import materialize
from r2e_release.runtime.materialize.release_folder import is_release
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.results import RewardRule, TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.network.bodies import read_catalog
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner, Session
from r2e_release.tasks.decision import Decision
from r2e_release.tasks.task import Change
from r2e_release.validation.audits.attack_sample import presumed_tamperable
from r2e_release.validation.diagnosis import solution_fault
from r2e_release.validation.journal import read_journal
from r2e_release.validation.validator import stored_validation

Origin = WorkFolder | Release


@dataclass(frozen=True)
class Story:
    decision: Decision
    base_commit: str | None = None
    subsets: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    images: Mapping[str, str] = field(default_factory=dict)  # the agent's SIF, by architecture
    routes: Mapping[str, Route] = field(default_factory=dict)  # by architecture; only where it can be run
    trials: tuple[TrialResult, ...] = ()
    findings: Mapping[str, str] = field(default_factory=dict)  # each with its detail
    log: str = ""  # the one that explains an exclusion
    fail_to_pass: Mapping[str, int | None] = field(default_factory=dict)  # by architecture
    pass_to_pass: Mapping[str, int | None] = field(default_factory=dict)
    downloads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the recorded URLs, likewise


def find_origin(folder: Path | None) -> Origin:
    """With no folder named: the current one, or the default work folder in it."""
    for path in [folder] if folder else [Path.cwd(), Path(DEFAULT_NAME)]:
        if is_release(path):
            return open_release(path)
        if WorkFolder.is_one(path):
            return WorkFolder.open(path)
    raise InputError(
        f"{folder} is neither a release nor a work folder"
        if folder
        else "there is no release or work folder here",
        hint="Name one with --release DIR or --work DIR.",
    )


def find_rule(origin: Origin) -> RewardRule:
    return read_ledger(origin)[0].validate.rule if isinstance(origin, WorkFolder) else origin.rule


def story_of(origin: Origin, task_id: str) -> Story:
    return _from_work(origin, task_id) if isinstance(origin, WorkFolder) else _from_release(origin, task_id)


def _from_work(work: WorkFolder, task_id: str) -> Story:
    (task_id,) = respelled([task_id], (decision.task_id for decision in read_decisions(work)))
    heading, entries = read_ledger(work, task_id)
    entry = next(entries, None)
    if entry is None:
        raise _unknown(task_id, read_decisions(work))
    stored = [
        stored_validation(
            route,
            heading.validate,
            work.trials,
            entry.wheels.get(architecture),
            heading.grading,
            attack=False,
        )
        for architecture, route in entry.routes.items()
    ]
    validations = [validation for validation in stored if validation]
    if entry.decision.decision == "selected" and validations and all(stored):  # the build is still validating
        entry = entry.judged_by(validations)
    if "tamperable" in entry.decision.findings:
        validations = [it if it.attacked else presumed_tamperable(it) for it in validations]
    blamed = (found.trials[found.blamed] for found in validations if found.blamed is not None)
    return Story(
        decision=entry.decision,
        base_commit=entry.info.base_commit if entry.info else None,
        changes=entry.changes,
        images={architecture: route.image.file for architecture, route in entry.routes.items()},
        routes={architecture: entry.shipped_route(architecture) for architecture in entry.routes},
        trials=tuple(
            trial for route in entry.routes.values() for trial in read_journal(work.trials, route).trials
        ),
        findings={name: detail for found in validations for name, detail in found.finding_details.items()},
        log=entry.log or _log_that_matters(next(blamed, None)),
        fail_to_pass={found.architecture: found.fail_to_pass for found in validations},
        pass_to_pass={found.architecture: found.pass_to_pass for found in validations},
        downloads=_recorded(entry.routes, work.stores.downloads),
    )


def _from_release(release: Release, task_id: str) -> Story:
    try:
        decision = release.decision(task_id)
    except KeyError:
        raise _unknown(task_id, release.decisions()) from None
    task_id = decision.task_id
    architectures = release.architectures if decision.decision == "retained" else ()
    routes = {architecture: release.route(task_id, architecture) for architecture in architectures}
    verdicts, trials = list(release.verdicts(task_id)), release.trials_with_logs(task_id)
    places = {verdict.blamed_logs for verdict in verdicts}
    blamed = (t for t in trials if trial_logs(task_id, t.architecture, t.arm, t.attempt) in places)
    return Story(
        decision=decision,
        base_commit=next((route.task.base_commit for route in routes.values()), None),
        subsets=tuple(name for name in release.subsets if task_id in release.subset(name)),
        changes=tuple(release.changes(task_id)),
        images={verdict.architecture: verdict.sif_image for verdict in verdicts if verdict.sif_image},
        routes=routes,
        trials=tuple(trials),
        findings={name: detail for verdict in verdicts for name, detail in verdict.findings.items()},
        log=release.failure_log(task_id) or _log_that_matters(next(blamed, None)),
        fail_to_pass={verdict.architecture: verdict.fail_to_pass for verdict in verdicts},
        pass_to_pass={verdict.architecture: verdict.pass_to_pass for verdict in verdicts},
        downloads=_recorded(routes, release.root / layout.DOWNLOADS),
    )


def _recorded(routes: Mapping[str, Route], store: Path) -> dict[str, tuple[str, ...]]:
    """A part of a release, or a cleaned work folder, may lack them."""
    found = {}
    for architecture, route in routes.items():
        with contextlib.suppress(InfrastructureError):
            exchanges = read_catalog(store, route.downloads).exchanges if route.downloads else {}
            found[architecture] = tuple(sorted({it.request.url for it in exchanges.values()}))
    return found


def _log_that_matters(trial: TrialResult | None) -> str:
    """That of a solution that went wrong, or else of the last phase that the trial reached."""
    logs = trial.logs if trial else {}
    if trial and trial.arm == "oracle" and solution_fault(logs.get("agent", "")):
        return logs["agent"]
    return next((logs[name] for name in ("verifier", "agent", "setup") if logs.get(name)), "")


def _unknown(task_id: str, decisions: Iterable[Decision]) -> InputError:
    known = [decision.task_id for decision in decisions]
    close = difflib.get_close_matches(task_id, known[:20_000]) or known[:3]
    return InputError(f"the source has no task {task_id!r}", hint=f"Its tasks include: {', '.join(close)}")


@contextlib.contextmanager
def sandbox_of(
    origin: Origin, task_id: str, architecture: str | None, scratch: Path | None
) -> Iterator[Session]:
    """The task's sandbox as the agent first sees it."""
    story = story_of(origin, task_id)
    if not story.routes:
        raise InputError(
            f"{task_id} has no image here: it is {story.decision.reason or 'not built yet'}",
            hint="A release holds only retained tasks; a work folder, all that got past the images stage.",
        )
    route = story.routes.get(architecture or host_architecture())
    if route is None and architecture:
        raise InputError(f"{task_id} has no {architecture} image", hint=f"It has: {', '.join(story.routes)}.")
    route = route or next(iter(story.routes.values()))
    with Site.open(scratch) as site, site.temporary() as folder:
        if isinstance(origin, WorkFolder):
            stores, files = origin.stores, origin.task_files(route.task.sha256)
        else:
            runtime = materialize(
                origin.root, folder, task_ids=[task_id], architecture=route.image.architecture
            )
            stores, files = runtime.stores, runtime.files(route.task.task_id)
        with Runner(site, stores).open(route, files) as session:
            yield session
