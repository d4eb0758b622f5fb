"""Which tasks are attacked. Of repository tasks with one defence, a sample that agrees stands for all."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from more_itertools import map_reduce

from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.route import Route, TaskInfo
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.tasks.decision import FINDINGS
from r2e_release.tasks.formats import read_facts
from r2e_release.validation.audits.tamper_audit import attacks
from r2e_release.validation.journal import Journal
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Validation

FEWEST, ONE_IN = 3, 32
PRESUMED = "it was not attacked itself, but each attacked task with the same verifier gave way"


def spared_at_first(tasks: Iterable[TaskInfo], options: ValidateOptions) -> set[str]:
    """Defences are known only after the arms, so the sample starts from the repositories."""
    if options.attacks == "all" or "tamperable" in options.exclude_findings:
        return set()
    fit = (task for task in tasks if task.repository and task.checkout and task.has_solution)
    spared: set[str] = set()
    for ids in map_reduce(fit, lambda task: task.repository, lambda task: task.task_id).values():
        spared |= {it for it in ids if int(key_of(it), 16) % ONE_IN} - set(
            heapq.nsmallest(FEWEST, ids, key_of)
        )
    return spared


def verifier_digest(files: TaskFiles) -> str:
    """Of the scripts that run and judge a task's tests, and not of the tests."""
    facts = read_facts(files)
    scripts = {
        path: file.data.hex()
        for path, file in files.items()
        if "tests" in path.split("/")[:3] and path.endswith((".sh", *facts.graders))
    }
    return key_of(scripts, bool(facts.expected_failures))[:16]


def defence(route: Route, journal: Journal, plan: GradingPlan | None) -> str:
    """Equal for tasks that the same attacks meet in the same way."""
    guards = plan and [plan.level, plan.witness, plan.shares_workdir, sorted(plan.allowed)]
    proofs = plan and [[bool(it.witnessed), bool(it.reported or it.count)] for it in plan.expected.values()]
    planned = attacks(plan, journal.change.sources if journal.change else ())
    place = route.task.repository, route.image.base or route.image.sha256, route.image.architecture
    return key_of(journal.verifier, place, guards, proofs, planned)[:16]


def still_to_attack(validations: Sequence[Validation]) -> Iterator[int]:
    """Their places. A sample that is too small is filled up, and one that disagrees stands for nobody."""
    for sample, spared in _groups(validations):
        if len(set(sample)) > 1:
            yield from spared
        else:
            yield from heapq.nsmallest(
                FEWEST - len(sample), spared, lambda at: key_of(validations[at].decision.task_id)
            )


def with_presumptions(validations: Sequence[Validation]) -> list[Validation]:
    """For when none is still to be attacked."""
    beaten = {at for sample, spared in _groups(validations) if any(sample) for at in spared}
    return [presumed_tamperable(it) if at in beaten else it for at, it in enumerate(validations)]


def presumed_tamperable(done: Validation) -> Validation:
    found = {**done.finding_details, "tamperable": PRESUMED}
    details = {name: found[name] for name in FINDINGS if name in found}
    return replace(done, decision=replace(done.decision, findings=tuple(details)), finding_details=details)


def _groups(validations: Sequence[Validation]) -> Iterator[tuple[list[bool], list[int]]]:
    """For each defence: whether each attacked task gave way, and the places of the others."""
    defended = (at for at, done in enumerate(validations) if done.defence)
    for places in map_reduce(defended, lambda at: validations[at].defence).values():
        attacked = (validations[at] for at in places if validations[at].attacked and validations[at].audited)
        spared = [at for at in places if not validations[at].attacked]
        yield ["tamperable" in done.decision.findings for done in attacked], spared
