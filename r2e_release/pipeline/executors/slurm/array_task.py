"""What one array task runs: `python -m r2e_release.pipeline.executors.slurm.array_task SUBMISSION INDEX`.

SIGTERM keeps its default action. Slurm signals a task's processes too, and a worker that lived on for
a moment could take a killed verifier for a verdict.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from r2e_release.pipeline.executors.executor import Job, Node
from r2e_release.pipeline.executors.local_executor import Workers
from r2e_release.pipeline.executors.lookahead import Lookahead
from r2e_release.pipeline.executors.slurm.login_relay import proxy_environment
from r2e_release.pipeline.executors.slurm.shards import BUG, Ended, Request, Shard
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base import records
from r2e_release.runtime.base.errors import ReleaseError
from r2e_release.runtime.base.files import read_json

log = logging.getLogger("r2e-release")


def work_on(shard: Shard) -> int:
    work = WorkFolder.open(shard.folder.parent.parent)
    request = records.load(Request, read_json(shard.folder / "request.json"))
    jobs = shard.jobs()

    def ended(job: Job[Any], outcome: str, fault: str | None) -> None:
        log.info("%s: %s", job.label, fault or outcome)
        shard.report(Ended(job.key, job.label, outcome, fault))

    node = Node(work, request.scratch, request.parallel)
    try:
        if any(job.needs_network for job in jobs):
            os.environ.update(proxy_environment(work))
        log.info("%d jobs, %d at a time", len(jobs), node.parallel(jobs))
        missing = []
        for job in jobs:
            if job.result(work) is None:
                missing.append(job)
            else:  # the submitter may not see that yet
                ended(job, "finished earlier", None)
        with contextlib.closing(Workers(node, request.retries)) as workers:
            workers.run(missing, request.give_up, ended, Lookahead())
    except ReleaseError as error:
        log.error("%s", error)
        shard.report(Ended("", os.uname().nodename, "", str(error), error.exit_status))
        return error.exit_status
    except (OSError, MemoryError):
        raise  # the node's fault: the submitter gives the jobs to another array task
    except Exception:
        log.exception("a bug in r2e-release")
        shard.report(Ended("", os.uname().nodename, "", traceback.format_exc(), BUG))
        return BUG
    finally:
        node.close()
    return 0


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    sys.exit(work_on(Shard(Path(sys.argv[1]), int(sys.argv[2]))))
