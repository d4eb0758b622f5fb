"""source, select and patch: from the configuration to patched tasks in the work folder."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.stages.configured_source import open_configured
from r2e_release.pipeline.stages.task_cache import TaskCache
from r2e_release.pipeline.stages.task_clones import Plans, find_repository
from r2e_release.pipeline.stages.task_plans import check_task
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.pipeline.work.lock_session import Locking
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.records import dump
from r2e_release.tasks.patch.user_script import open_script
from r2e_release.tasks.select.selection import Selection, plan_selection
from r2e_release.validation.audits.attack_sample import spared_at_first
from r2e_release.validation.validate_options import ValidateOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Patched:
    entries: Sequence[Entry]  # of the selected tasks
    plans: Mapping[str, Plans]  # by task
    installing: frozenset[str]  # the tasks that may install wheels
    spared: frozenset[str] = frozenset()  # the tasks that the first sample of attacks leaves out


def select(
    config: Config, work: WorkFolder, lock: Locking, progress: Progress, cache: TaskCache | None
) -> Selection:
    """With a `cache`, each task of the buffer is checked, patched and cached in one reading of it."""
    progress.stage("source")
    pin = lock.held.source_pin(config.source)
    if pin is None:
        lock.stale("the configuration names a source that it does not hold")
    with open_script(config.patch.script) as script:
        sha256 = script.sha256 if script else None
        if pin and pin.patch_script != sha256:
            lock.stale("patch.script has changed")
        source = open_configured(config, work.source_cache, lock.held)
        progress.stage("select")
        stratum = partial(find_repository, config=config)
        plan = partial(plan_selection, source, config.select, script=script, stratum=stratum)
        if cache:
            selection = plan(cache.add, lambda: progress.stage("patch"))
            cache.save()
        else:
            selection = plan(lambda task_id, files, _: check_task(task_id, files, config))
    if pin and replace(pin, patch_script=sha256) != selection.pin:
        lock.stale("the source's tasks have changed")
    for warning in selection.warnings:
        progress.warn(warning)
    return selection


def patched(selection: Selection, cache: TaskCache, options: ValidateOptions) -> Patched:
    known: dict[tuple[type, str], Any] = {}

    def shared(record: T) -> T:
        """One object for equal records: thousands of tasks have a few plans and settings between them."""
        return cast(T, known.setdefault((type(record), json.dumps(dump(record))), record))

    entries, plans, installing, verifiers, bases = [], {}, set(), {}, {}
    for decision in (decision for decision in selection.decisions if decision.decision == "selected"):
        task = cache.prepared(decision.task_id)
        entries.append(Entry(decision, replace(task.info, settings=shared(task.info.settings))))
        plans[decision.task_id] = {
            architecture: {context: shared(plan) for context, plan in some.items()}
            for architecture, some in task.plans.items()
        }
        if task.installs:
            installing.add(decision.task_id)
        if task.verifier:
            verifiers[decision.task_id] = task.verifier
            its_plans = (plan for some in task.plans.values() for plan in some.values())
            bases[decision.task_id] = frozenset(name for plan in its_plans for name in plan.references)
    spared = spared_at_first(verifiers, bases, options)
    return Patched(entries, plans, frozenset(installing), frozenset(spared))
