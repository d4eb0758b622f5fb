"""The order of the stages."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from r2e_release.pipeline.config import Config
from r2e_release.pipeline.executor import Executor, Node
from r2e_release.pipeline.forgetting import forget_failures, lock_update
from r2e_release.pipeline.local import LocalExecutor
from r2e_release.pipeline.locking import Locking, LockMode
from r2e_release.pipeline.progress import Progress, recording
from r2e_release.pipeline.slurm.executor import SlurmExecutor
from r2e_release.pipeline.slurm.options import SlurmOptions
from r2e_release.pipeline.stages import STAGES, tasks
from r2e_release.pipeline.stages.fetch import fetch
from r2e_release.pipeline.stages.images import images
from r2e_release.pipeline.stages.package import package
from r2e_release.pipeline.stages.validate import validate
from r2e_release.pipeline.stages.wheelhouse import wheelhouse
from r2e_release.pipeline.state import Build, Inheritance, check_minimum
from r2e_release.pipeline.work import DEFAULT_NAME, WorkFolder, refuse_newer
from r2e_release.release.publishing import check_out
from r2e_release.runtime.errors import InputError
from r2e_release.runtime.release import layout
from r2e_release.runtime.sandbox.programs import find_apptainer
from r2e_release.tasks.decision import Decision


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
    execution: Execution, work: WorkFolder, progress: Progress, retries: int, slurm: SlurmOptions
) -> Iterator[Executor]:
    if execution.executor == "slurm":
        yield SlurmExecutor(work, progress, retries, slurm, execution.jobs, execution.scratch)
        return
    with contextlib.closing(Node(work, execution.scratch, execution.jobs)) as node:
        yield LocalExecutor(node, progress, retries)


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
    if until not in STAGES:
        raise InputError(f"{until!r} is not a stage", hint=f"Use one of: {', '.join(STAGES)}.")
    wanted = STAGES[: STAGES.index(until) + 1]
    execution = execution or Execution()
    work = work or config.folder / DEFAULT_NAME
    out = _checked_out(out, work, config) if "smoke" in wanted else None
    folder = WorkFolder.create(work)
    if retry_failed:
        forget_failures(folder)

    with (
        recording(folder, listener) as progress,
        executing(execution, folder, progress, config.validate.retries, config.slurm) as executor,
        lock_update(folder, lock == "update", progress),
    ):
        locking = Locking(config.folder, folder, lock, progress)
        build = Build(config, folder, locking, executor, progress, inheritance)
        source = tasks.source(build)
        tasks.select(build, source)
        if "images" in wanted and execution.executor == "local":
            find_apptainer()  # say so now, not after the downloads
        steps = {
            "select": lambda: None,
            "patch": lambda: tasks.patch(build, source),
            "fetch": lambda: fetch(build),
            "images": lambda: images(build),
            "wheelhouse": lambda: wheelhouse(build),
            "validate": lambda: validate(build, retry_failed),
        }
        for name in (name for name in steps if name in wanted or name == "select"):
            steps[name]()
            locking.save()
            build.save()
            check_minimum(build.decisions, config.select.minimum)
        if "package" in wanted:
            package(build, out)
    return BuildResult(tuple(build.decisions), out, folder.root, tuple(progress.warnings))


def _checked_out(out: Path | None, work: Path, config: Config) -> Path:
    if out is None:
        raise InputError("the release needs a folder", hint="Pass --out DIR, or stop earlier with --until.")
    out = Path(os.path.realpath(out))
    for what, path in (
        ("work folder", work),
        ("configuration", config.folder),
        ("source", config.source.path),
    ):
        if path and path.resolve().is_relative_to(out):
            raise InputError(
                f"the {what} {path} lies in {out}, which the release would replace",
                hint="Choose another --out.",
            )
    check_out(out)
    refuse_newer(out / layout.MANIFEST, layout.FORMAT_VERSION)
    return out
