"""source, select and patch: from the configuration to patched tasks in the work folder."""

from __future__ import annotations

from dataclasses import replace

from r2e_release.images.plan import BuildPlan
from r2e_release.pipeline.jobs import Failure
from r2e_release.pipeline.ledger import Entry
from r2e_release.pipeline.lock import LockedSource, asked_source
from r2e_release.pipeline.planning import prepare_tasks
from r2e_release.pipeline.state import Build
from r2e_release.runtime.records import key_of
from r2e_release.runtime.taskfiles import to_tar
from r2e_release.tasks.selection import plan_selection
from r2e_release.tasks.sources import Source, open_source


def source(build: Build) -> Source:
    build.progress.stage("source")
    options = build.config.source
    pin = build.lock.held.source_pin(options)
    if pin is None:
        build.lock.stale("the configuration names a source that it does not hold")
    return open_source(options, build.work.source_cache, pin)


def select(build: Build, tasks: Source) -> None:
    build.progress.stage("select")
    selection = plan_selection(tasks, build.config.select)
    if build.lock.held.source_pin(build.config.source) not in (None, selection.pin):
        build.lock.stale("the source's tasks have changed")
    build.lock.used.source = LockedSource(asked_source(build.config.source), selection.pin)
    build.entries = {decision.task_id: Entry(decision) for decision in selection.decisions}
    for warning in selection.warnings:
        build.progress.warn(warning)


def patch(build: Build, tasks: Source) -> None:
    build.progress.stage("patch")
    shared: dict[str, BuildPlan] = {}  # thousands of tasks have a few plans between them
    for task_id, prepared in prepare_tasks(tasks, build.decisions, build.config):
        if isinstance(prepared, Failure):
            build.exclude(task_id, prepared)
            continue
        task = prepared.task
        build.work.save_task(task.info.sha256, to_tar(task.files))
        earlier = build.inheritance.changes.get(task_id, ()) if build.inheritance else ()
        build.entries[task_id] = replace(
            build.entries[task_id], info=task.info, changes=earlier + prepared.changes
        )
        build.plans[task_id] = {
            architecture: {context: shared.setdefault(key_of(plan), plan) for context, plan in plans.items()}
            for architecture, plans in prepared.plans.items()
        }
