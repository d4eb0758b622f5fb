"""What the local and the Slurm executor share: `Job` (work that needs a sandbox), `Node` and `Executor`."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from r2e_release.images.build.yard import yard_of
from r2e_release.images.stacks.part_store import PARTS
from r2e_release.pipeline.executors.capacity import parallel_jobs
from r2e_release.pipeline.executors.lookahead import Lookahead
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.host.rlimits import require_width
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner

R = TypeVar("R")

_ROUNDS = 5  # a second build in the same work folder can overwrite a finished journal with a shorter one


class Node:
    """The machine that jobs run on. It is probed when the first job needs a sandbox."""

    def __init__(self, work: WorkFolder, scratch: Path | None, parallel: int | None) -> None:
        self.work = work
        self.scratch = scratch
        self._parallel = parallel
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._closed = False

    def parallel(self, jobs: Sequence[Job[Any]] = ()) -> int:
        """How many of `jobs`, or of trials, run at a time. Refuses a width that the limits cannot hold."""
        if self._parallel:
            require_width(min(self._parallel, len(jobs) or self._parallel))
            return self._parallel
        builds = any(job.builds_image for job in jobs)
        sifs = (*self.work.stores.images.glob("*.sif"), *self.work.stores.images.glob(f"{PARTS}/*/*.sif"))
        return parallel_jobs(self.runner.site, sifs, builds=builds)

    @property
    def runner(self) -> Runner:
        with self._lock:
            self.require_open()
            if self._runner is None:
                self._runner = Runner(Site.open(self.scratch), self.work.stores)
            return self._runner

    def tidy(self) -> None:
        """Between runs of jobs: free what builds kept for each other."""
        if self._runner:
            for site in self._runner.site.in_use():
                yard_of(site).clear()

    def require_open(self) -> None:
        if self._closed:
            raise InfrastructureError("the build is stopping")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._runner:
                self._runner.site.close()


class Job(ABC, Generic[R]):
    """A frozen record of one piece of work. It leaves its result in the work folder, whoever runs it."""

    needs_network: ClassVar[bool] = False
    builds_image: ClassVar[bool] = False

    @property
    @abstractmethod
    def key(self) -> str:
        """Equal for jobs that do the same."""

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def run(self, node: Node) -> str:
        """Do the work and store the result. Returns a few words on how it went."""

    @abstractmethod
    def result(self, work: WorkFolder) -> R | None:
        """The stored result, if there is one."""

    def steps_done(self, work: WorkFolder) -> int:
        """How many parts of it are stored, which another run would not repeat."""
        return 0


class Executor(ABC):
    """Runs jobs, and tries again after faults of the machine."""

    #: Whether jobs may run on different nodes, where they cannot wait for each other.
    spreads: ClassVar[bool] = False

    def __init__(self, work: WorkFolder, progress: Progress, retries: int) -> None:
        self.work = work
        self.progress = progress
        self.retries = retries
        self.lookahead = Lookahead()

    @abstractmethod
    def execute(self, stage: str, jobs: Sequence[Job[Any]], give_up: bool) -> dict[str, str]:
        """Run `jobs`, and return the lasting faults by job key.

        With `give_up`, a run of faults may end it early, since the caller will stop anyway.
        """

    @abstractmethod
    def close(self) -> None:
        """End the jobs of the `lookahead` that are still running."""

    def results(
        self, stage: str, jobs: Sequence[Job[R]], *, tolerate_faults: bool = False
    ) -> list[R | InfrastructureError]:
        """Each job's result, running only what is missing. A lasting fault raises, unless tolerated."""
        keys = [job.key for job in jobs]
        distinct = dict(zip(keys, jobs, strict=True))
        stored = {key: job.result(self.work) for key, job in distinct.items()}
        missing = [job for key, job in distinct.items() if stored[key] is None]
        self.progress.stage(stage, len(distinct), len(distinct) - len(missing))
        faults: dict[str, str] = {}
        for number in range(_ROUNDS):
            if not missing or (faults and not tolerate_faults):
                break
            if number:
                self.progress.stage(stage, len(distinct), len(distinct) - len(missing))
            faults |= self.execute(stage, missing, not tolerate_faults)
            stored.update({job.key: job.result(self.work) for job in missing})
            missing = [job for job in missing if stored[job.key] is None and job.key not in faults]
        if tolerate_faults or not faults:
            faults |= {job.key: "its result keeps vanishing from the work folder" for job in missing}
        if faults and not tolerate_faults:
            listed = "".join(f"\n  {distinct[key].label}: {fault}" for key, fault in list(faults.items())[:5])
            raise InfrastructureError(
                f"{stage}: the machine kept failing {len(faults)} of {len(distinct)} jobs:{listed}",
                hint="Finished work is kept. Fix the cause and run the same command. "
                "A build leaves such tasks out with `validate.on_infrastructure: exclude`.",
            )
        return [
            InfrastructureError(faults[key]) if result is None else result
            for key, result in ((key, stored[key]) for key in keys)
        ]
