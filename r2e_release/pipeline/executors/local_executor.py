"""Runs jobs in threads on this machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from r2e_release.pipeline.executors.executor import Executor, Job, Node
from r2e_release.pipeline.executors.lookahead import Lookahead
from r2e_release.pipeline.work.progress import Progress
from r2e_release.runtime.base.errors import InfrastructureError, ReleaseError, TaskError
from r2e_release.runtime.base.pool import Pool

_FAULTS_IN_A_ROW = 8  # then the machine is broken, and more tries only waste the allocation


class Workers:
    """The threads of one node. Jobs of a `Lookahead` go on from one call of `run` to the next."""

    def __init__(self, node: Node, retries: int) -> None:
        self._node = node
        # Closing the node ends the running trials at once, and they store nothing.
        self._pool = Pool(self._work_on, retries, node.close)
        self._running: set[str] = set()

    def run(
        self,
        jobs: Sequence[Job[Any]],
        give_up: bool,
        ended: Callable[[Job[Any], str, str | None], None],
        lookahead: Lookahead,
    ) -> None:
        """Call `ended(job, outcome, fault)` in this thread as each of `jobs` ends."""
        pool, width, in_a_row = self._pool, self._node.parallel(jobs), 0
        unfinished = {job.key for job in jobs}
        waiting = deque(job for job in jobs if job.key not in self._running)
        while unfinished:
            while pool.running < width and (
                job := waiting.popleft() if waiting else lookahead.take(self._running, pool.has_ended)
            ):
                self._running.add(job.key)
                pool.start(job)
            job, result = pool.next_ended()
            self._running.remove(job.key)
            lookahead.ended(job.key, failed=not isinstance(result, str))
            if job.key not in unfinished:
                continue
            unfinished.remove(job.key)
            if isinstance(result, str):
                in_a_row = 0
                ended(job, result, None)
                continue
            in_a_row += 1
            ended(job, "fault of the machine", str(result))
            lookahead = Lookahead() if give_up else lookahead  # the build will stop after this stage
            if give_up and in_a_row >= _FAULTS_IN_A_ROW:
                unfinished &= self._running
                waiting.clear()
        self._node.tidy()

    def close(self) -> None:
        self._pool.close()

    def _work_on(self, job: Job[Any]) -> str:
        try:
            return job.run(self._node)
        except OSError as error:
            raise InfrastructureError(error.strerror or str(error)) from error
        except (TaskError, MemoryError) as error:  # no verdict on the task, and no end to the other jobs
            raise InfrastructureError(str(error) or "out of memory") from error
        except Exception as error:
            if not isinstance(error, ReleaseError):
                error.add_note(f"This is a bug in r2e-release, met while working on {job.label}.")
            raise


class LocalExecutor(Executor):
    def __init__(self, node: Node, progress: Progress, retries: int) -> None:
        super().__init__(node.work, progress, retries)
        self._workers = Workers(node, retries)

    def execute(self, stage: str, jobs: Sequence[Job[Any]], give_up: bool) -> dict[str, str]:
        faults: dict[str, str] = {}

        def ended(job: Job[Any], outcome: str, fault: str | None) -> None:
            if fault:
                faults[job.key] = fault
            self.progress.advance(job.label, outcome)

        try:
            self._workers.run(jobs, give_up, ended, self.lookahead)
        except BaseException:  # such as a bug of ours, which ends all jobs
            self.close()
            raise
        return faults

    def close(self) -> None:
        self._workers.close()
