"""The order of the stages."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from r2e_release.downloads.download_options import DownloadOptions
from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.config.slurm_options import SlurmOptions
from r2e_release.pipeline.executors.executor import Executor, Node
from r2e_release.pipeline.executors.local_executor import LocalExecutor
from r2e_release.pipeline.executors.lookahead import Lookahead
from r2e_release.pipeline.executors.slurm.slurm_executor import SlurmExecutor
from r2e_release.pipeline.stages import STAGES, tasks_stage
from r2e_release.pipeline.stages.fetch_stage import fetch
from r2e_release.pipeline.stages.gate import check_minimum
from r2e_release.pipeline.stages.history_stage import Tried, with_needed_history
from r2e_release.pipeline.stages.images_stage import images, pips_of
from r2e_release.pipeline.stages.package_stage import Harvest, Inheritance, package
from r2e_release.pipeline.stages.pilot_stage import pilot
from r2e_release.pipeline.stages.retries import lock_update
from r2e_release.pipeline.stages.task_cache import TaskCache
from r2e_release.pipeline.stages.task_jobs import TaskJobs
from r2e_release.pipeline.stages.validate_stage import validate
from r2e_release.pipeline.stages.wheelhouse_stage import require_locked, wheelhouse
from r2e_release.pipeline.work.failure_store import forget_failures
from r2e_release.pipeline.work.ledger import Entry, Heading, write_ledger
from r2e_release.pipeline.work.lock import Lock, LockedSource, asked_source
from r2e_release.pipeline.work.lock_session import Locking, LockMode
from r2e_release.pipeline.work.progress import Progress, recording
from r2e_release.pipeline.work.work_folder import DEFAULT_NAME, WorkFolder
from r2e_release.release.seal.out_folder import check_out
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.versions import refuse_newer
from r2e_release.runtime.host.programs import find_apptainer
from r2e_release.runtime.model import layout
from r2e_release.runtime.network.bodies import read_catalog
from r2e_release.tasks.decision import Decision
from r2e_release.tasks.task import Change


@dataclass(frozen=True)
class Execution:
    """Where and how wide jobs run. None of it changes a result."""

    executor: Literal["local", "slurm"] = "local"
    jobs: int | None = None  # sandboxes at a time on one node; None: what it holds
    scratch: Path | None = None


@dataclass(frozen=True)
class BuildResult:
    decisions: tuple[Decision, ...]  # of every source task, sorted by id
    release: Path | None  # None where the build was told to stop early
    work: Path
    warnings: tuple[str, ...]


@contextlib.contextmanager
def executing(
    execution: Execution,
    work: WorkFolder,
    progress: Progress,
    retries: int,
    slurm: SlurmOptions,
    downloads: DownloadOptions | None = None,
) -> Iterator[Executor]:
    with contextlib.ExitStack() as stack:
        executor: Executor
        if execution.executor == "slurm":
            reach = downloads.reach() if downloads else None
            executor = SlurmExecutor(work, progress, retries, slurm, execution.jobs, execution.scratch, reach)
        else:
            node = stack.enter_context(contextlib.closing(Node(work, execution.scratch, execution.jobs)))
            executor = LocalExecutor(node, progress, retries)
        yield stack.enter_context(contextlib.closing(executor))


def run_build(
    config: Config,
    out: Path | None,
    *,
    work: Path | None = None,
    until: str = STAGES[-1],
    execution: Execution | None = None,
    lock: LockMode = "follow",
    retry_failed: bool = False,
    listener: Progress | None = None,
    inheritance: Inheritance | None = None,
) -> BuildResult:
    """Run the stages up to `until`. Each does only what the work folder lacks."""
    wanted = STAGES[: STAGES.index(until) + 1]
    execution = execution or Execution()
    work = work or config.folder / DEFAULT_NAME
    out = _checked_out(out, work, config) if "smoke" in wanted else None
    folder = WorkFolder.create(work)
    if retry_failed:
        forget_failures(folder, config.mirrors)

    with (
        recording(folder, listener) as progress,
        executing(
            execution, folder, progress, config.validate.retries, config.slurm, config.downloads
        ) as executor,
        lock_update(folder, lock == "update", config.mirrors, progress),
        contextlib.closing(TaskCache(folder, config)) as cache,
    ):
        locking = Locking(config.folder, folder, lock, progress)
        selection = tasks_stage.select(
            config, folder, locking, progress, cache if "patch" in wanted else None
        )
        used = Lock(source=LockedSource(asked_source(config.source), selection.pin), time=locking.held.time)
        entries = {decision.task_id: Entry(decision) for decision in selection.decisions}

        def changes(entry: Entry) -> tuple[Change, ...]:
            earlier = inheritance.changes.get(entry.decision.task_id, ()) if inheritance else ()
            return earlier + cache.changes(entry.task.task_id) if entry.info else ()

        def settle(changed: Sequence[Entry], used: Lock) -> list[Entry]:
            """Record what a stage returned, and ask the gate. Returns the tasks that go on."""
            entries.update((entry.decision.task_id, entry) for entry in changed)
            locking.save(used)
            whole = (replace(entry, changes=changes(entry)) for entry in entries.values())
            write_ledger(folder, Heading(config.name, config.validate, config.grading), whole)
            check_minimum((entry.decision for entry in entries.values()), config.select.minimum)
            return [entry for entry in changed if entry.decision.decision == "selected"]

        patched = (
            tasks_stage.patched(selection, cache, config.validate)
            if "patch" in wanted
            else tasks_stage.Patched([], {}, frozenset())
        )
        if "images" in wanted and execution.executor == "local":
            find_apptainer()  # say so before the downloads, and before the gate, whose exit status is another
        left = settle(patched.entries, used)
        if "fetch" in wanted:
            left, bases = fetch(left, patched.plans, config, folder, locking, progress)
            left = settle(left, used := replace(used, bases=bases))
        if "images" in wanted:
            validates = "validate" in wanted
            jobs = TaskJobs(config, locking, folder, patched, validates=validates, retry_failed=retry_failed)
            onward = jobs.to_verdict if "wheelhouse" in wanted else None
            left, built = images(left, patched.plans, used, config, executor, out, onward)
            left = settle(left, used)
        if "wheelhouse" in wanted:
            require_locked(left, jobs)
            if validates:
                pilot(left, pips_of(built), jobs, executor)
            left, wheels = wheelhouse(left, pips_of(built), jobs, executor)
            find = functools.partial(read_catalog, folder.stores.downloads)
            left = settle(left, used := used.with_wheels(wheels.by_job).with_catalogs(find))
        if "validate" in wanted:
            left, validations = validate(left, jobs, executor)
            tried = Tried(left, built, wheels, validations)
            tried = with_needed_history(tried, patched.plans, used, jobs, executor)
            executor.lookahead = Lookahead()
            if tried.wheels is not wheels:
                used = used.with_wheels(tried.wheels.by_job).with_catalogs(find)
            settle(tried.entries, used)
        if "package" in wanted:
            made = Harvest(
                entries,
                changes,
                used,
                tried.images,
                tried.wheels.by_image,
                tried.validations,
                progress.warnings,
            )
            package(made, config, inheritance, executor, out)
    decisions = tuple(entry.decision for entry in entries.values())
    return BuildResult(decisions, out, folder.root, tuple(progress.warnings))


def _checked_out(out: Path | None, work: Path, config: Config) -> Path:
    if out is None:
        raise InputError("the release needs a folder", hint="Pass --out DIR, or stop earlier with --until.")
    out = Path(os.path.realpath(out))
    for what, path in (
        ("work folder", work),
        ("configuration", config.folder),
        *(("source", source.local_path) for source in config.source.each),
        ("patch script", config.patch.script),
    ):
        if path and path.resolve().is_relative_to(out):
            raise InputError(
                f"the {what} {path} lies in {out}, which the release would replace",
                hint="Choose another --out.",
            )
    check_out(out)
    refuse_newer(out / layout.MANIFEST, layout.FORMAT_VERSION)
    return out
