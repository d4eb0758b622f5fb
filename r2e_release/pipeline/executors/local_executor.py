"""Runs jobs in threads on this machine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from r2e_release.pipeline.executors.executor import Executor, Job, Node
from r2e_release.pipeline.work.progress import Progress
from r2e_release.runtime.base.errors import InfrastructureError, ReleaseError, TaskError
from r2e_release.runtime.base.pool import run_each

_FAULTS_IN_A_ROW = 8  # then the machine is broken, and more tries only waste the allocation


def run_jobs(
    node: Node,
    jobs: Sequence[Job[Any]],
    retries: int,
    give_up: bool,
    ended: Callable[[Job[Any], str, str | None], None],
) -> None:
    """Call `ended(job, outcome, fault)` in this thread as each job ends. A bug of ours ends them all."""
    in_a_row = 0
    broken = False

    def run(job: Job[Any]) -> str:
        try:
            return job.run(node)
        except OSError as error:
            raise InfrastructureError(error.strerror or str(error)) from error
        except (TaskError, MemoryError) as error:  # no verdict on the task, and no end to the other jobs
            raise InfrastructureError(str(error) or "out of memory") from error
        except Exception as error:
            if not isinstance(error, ReleaseError):
                error.add_note(f"This is a bug in r2e-release, met while working on {job.label}.")
            raise

    def report(job: Job[Any], result: str | InfrastructureError) -> None:
        nonlocal in_a_row, broken
        if isinstance(result, str):
            in_a_row = 0
            ended(job, result, None)
        else:
            in_a_row += 1
            broken |= give_up and in_a_row >= _FAULTS_IN_A_ROW
            ended(job, "fault of the machine", str(result))

    wanted = itertools.takewhile(lambda _: not broken, jobs)
    # Closing the node ends the running trials at once, and they store nothing.
    run_each(run, wanted, report, width=node.parallel(jobs), retries=retries, cancel=node.close)
    node.tidy()


class LocalExecutor(Executor):
    def __init__(self, node: Node, progress: Progress, retries: int) -> None:
        super().__init__(node.work, progress, retries)
        self._node = node

    def execute(self, stage: str, jobs: Sequence[Job[Any]], give_up: bool) -> dict[str, str]:
        faults: dict[str, str] = {}

        def ended(job: Job[Any], outcome: str, fault: str | None) -> None:
            if fault:
                faults[job.key] = fault
            self.progress.advance(job.label, outcome)

        run_jobs(self._node, jobs, self.retries, give_up, ended)
        return faults
