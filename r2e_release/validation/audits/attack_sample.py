"""Which tasks are attacked. Of repository tasks with one defence, a sample that agrees stands for all."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from more_itertools import interleave_longest, map_reduce, take

from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.grading.guards import has_test_name
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.route import Route, TaskInfo
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.tasks.decision import FINDINGS
from r2e_release.tasks.formats import read_facts
from r2e_release.validation.audits.tamper_audit import attacks
from r2e_release.validation.journal import Journal
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Defence, Validation

FEWEST, ONE_IN = 3, 32
_PROGRAMS = (".py", ".js", ".mjs", ".rb", ".pl")
PRESUMED = "it was not attacked itself, but each attacked task with the same verifier gave way"


def spared_at_first(
    verifiers: Mapping[str, str], bases: Mapping[str, Hashable], options: ValidateOptions
) -> set[str]:
    """Both are by task. A defence is known only after the arms, so the sample starts from these."""
    if options.attacks == "all" or "tamperable" in options.exclude_findings:
        return set()
    spared: set[str] = set()
    for ids in map_reduce(sorted(verifiers, key=key_of), verifiers.get).values():
        first = take(FEWEST, interleave_longest(*map_reduce(ids, bases.get).values()))
        spared |= {it for it in ids if int(key_of(it), 16) % ONE_IN and it not in first}
    return spared


def verifier_digest(task: TaskInfo, files: TaskFiles) -> str:
    """Of the scripts that run and judge a task's tests. Empty for a task that is always attacked."""
    if not (task.checkout and task.has_solution):
        return ""
    own = {path: file.data for path, file in files.items() if "tests" in path.split("/")[:3]}
    endings = (".sh", *read_facts(files).graders)
    scripts = {path: data for path, data in own.items() if path.endswith(endings)}
    text = b"\n".join(scripts.values())
    for path, data in own.items():
        folder, name = posixpath.split(path)
        is_program = posixpath.basename(folder) == "tests" and name.endswith(_PROGRAMS)
        if is_program and os.fsencode(name) in text and not has_test_name(name):
            scripts[path] = data
    verifiers = [replace(step.verifier, timeout_sec=0) for step in task.settings.steps]
    return key_of({path: data.hex() for path, data in scripts.items()}, verifiers)[:16]


def defence(route: Route, journal: Journal, plan: GradingPlan | None) -> Defence:
    """Forced passes cannot earn a plain reward where some tests must fail."""
    guards: object = bool(journal.hints.expected_failures)
    if plan and plan.sealed:
        proofs = [[bool(it.witnessed), bool(it.reported or it.count)] for it in plan.expected.values()]
        guards = [plan.level, plan.witness, plan.shares_workdir, sorted(plan.allowed), proofs]
    planned, image = attacks(plan, journal.change.sources if journal.change else ()), route.image
    kind = key_of(journal.verifier, guards, planned, image.architecture)[:16]
    return Defence(sys.intern(kind), image.base or image.sha256)


def still_to_attack(validations: Sequence[Validation]) -> Iterator[int]:
    """Their places. A sample gets its size and a task of each base.

    One that disagrees, or has an audit that was cut short, stands for nobody.
    """
    for sample, spared in _groups(validations):
        if len({_gave_way(done) for done in sample}) > 1 or not all(done.audited for done in sample):
            yield from spared
            continue
        bases, size = {done.defence.base for done in sample}, len(sample)
        for at in sorted(spared, key=lambda at: key_of(validations[at].decision.task_id)):
            if size < FEWEST or validations[at].defence.base not in bases:
                bases, size = bases | {validations[at].defence.base}, size + 1
                yield at


def with_presumptions(validations: Sequence[Validation]) -> list[Validation]:
    """For when none is still to be attacked."""
    beaten: set[int] = set()
    for sample, spared in _groups(validations):
        beaten.update(spared if any(map(_gave_way, sample)) else ())
    return [presumed_tamperable(it) if at in beaten else it for at, it in enumerate(validations)]


def presumed_tamperable(done: Validation) -> Validation:
    found = {**done.finding_details, "tamperable": PRESUMED}
    details = {name: found[name] for name in FINDINGS if name in found}
    return replace(done, decision=replace(done.decision, findings=tuple(details)), finding_details=details)


def _gave_way(done: Validation) -> bool:
    return "tamperable" in done.decision.findings


def _groups(validations: Sequence[Validation]) -> Iterator[tuple[list[Validation], list[int]]]:
    """For each kind of defence: the tasks that were attacked, and the places of those spared."""
    defended = (at for at, done in enumerate(validations) if done.defence.kind)
    for places in map_reduce(defended, lambda at: validations[at].defence.kind).values():
        sample = [validations[at] for at in places if validations[at].attacked]
        yield sample, [at for at in places if not validations[at].attacked]
