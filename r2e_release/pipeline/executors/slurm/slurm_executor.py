"""Runs jobs as Slurm job arrays. All state is in the work folder and squeue, so a submitter may be killed."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import r2e_release
from r2e_release.network.reach import Reach
from r2e_release.pipeline.config.slurm_options import SlurmOptions
from r2e_release.pipeline.executors.executor import Executor, Job
from r2e_release.pipeline.executors.slurm import slurm_client
from r2e_release.pipeline.executors.slurm.batch_script import batch_script, sbatch_arguments
from r2e_release.pipeline.executors.slurm.login_relay import relaying
from r2e_release.pipeline.executors.slurm.shards import BUG, Request, Shard
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.errors import (
    GateError,
    InfrastructureError,
    InputError,
    MachineError,
    ReleaseError,
)
from r2e_release.runtime.base.files import publishing, remove, write_bytes, write_json
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.base.text import counted

_POLL_SECONDS = (0.5, 30.0)  # a tenth of the time waited so far, within these: squeue loads the controller
_IN_FLIGHT_SECONDS = 20.0  # how long the sbatch of a killed submitter may still be on its way
_SILENCE_SECONDS = 900.0  # how long the controller may not answer, or refuse a user who has nothing queued
_VISIBLE_SECONDS = 90.0  # how long a shared filesystem may hide what another node wrote
_FRUITLESS_ROUNDS = 3
_LOOKAHEAD_SECONDS = 5.0  # of each poll
_THREADS_PER_CORE = 2  # Slurm rounds a request up to whole cores, which wastes nothing
_ERRORS = {kind.exit_status: kind for kind in (GateError, InputError, MachineError)} | {BUG: RuntimeError}


def name_prefix(work: WorkFolder) -> str:
    """Our job names start with this, so a new submitter finds the jobs of an earlier one."""
    return f"r2e-{key_of(work.root)[:8]}-"


@dataclass
class _Watched:
    keys: list[str]
    reports: int = 0
    fruitful: bool = False
    unseen: list[str] = field(default_factory=list)  # reported as finished, with no result to be seen yet
    left: float | None = None  # when it was first missed in the queue
    waiting: bool = False  # whether it was still pending when it was last seen in the queue
    ending: str | None = None  # its last state, where that is known


@dataclass
class _Run:
    """One call of `execute`. A job is open until it has a result or a lasting fault."""

    stage: str
    open: dict[str, Job[Any]]
    own: set[str]  # those of them that are the stage's, and not the lookahead's
    request: Request
    array_size: int
    say_once: Callable[[str], None]
    faults: dict[str, str] = field(default_factory=dict)
    watched: dict[Shard, _Watched] = field(default_factory=dict)
    fruitless: Counter[str] = field(default_factory=Counter)
    steps: Counter[str] = field(default_factory=Counter)  # stored parts of unfinished jobs


def _need_network(jobs: Iterable[Job[Any]]) -> bool:
    return any(job.needs_network for job in jobs)


class SlurmExecutor(Executor):
    spreads = True

    def __init__(
        self,
        work: WorkFolder,
        progress: Progress,
        retries: int,
        options: SlurmOptions,
        parallel: int | None,
        scratch: Path | None,
        reach: Reach | None = None,
    ) -> None:
        """`reach` is the recorder's, which a relay serves too."""
        self._reach = reach
        super().__init__(work, progress, retries)
        slurm_client.require_slurm()
        self._options, self._parallel, self._scratch = options, parallel, scratch
        self._prefix = name_prefix(work)
        self._most_rounds = max(_FRUITLESS_ROUNDS, retries + 1)
        self._arguments = sbatch_arguments(options)
        self._granted: int | None = None
        self._ahead: dict[str, Job[Any]] = {}  # what the last stage left open
        self._relay: contextlib.ExitStack | None = None
        if names := slurm_client.sbatch_variables():
            progress.note(f"sbatch reads {', '.join(names)}, but only where the `slurm` section is silent")

    def execute(self, stage: str, jobs: Sequence[Job[Any]], give_up: bool) -> dict[str, str]:
        request = Request(self.retries, give_up, self._parallel, self._scratch)
        say_once = functools.cache(self.progress.note)
        own = {job.key: job for job in jobs}
        run = _Run(stage, self._ahead | own, set(own), request, self._options.max_queued, say_once)
        try:
            # Array tasks that are in the queue already may have run ahead, into a stage that needs it.
            if _need_network(jobs) or any(Shard.all(self.work)):
                self._open_relay()
            self._adopt(run)
            self._follow(run)
        except (KeyboardInterrupt, ReleaseError, RuntimeError):
            self._cancel()
            raise
        finally:
            self._ahead = {key: job for key, job in run.open.items() if key not in run.own}
        return run.faults

    def close(self) -> None:
        if self._ahead:
            self._cancel()
        if self._relay:
            self._relay.close()

    def _cancel(self) -> None:
        with contextlib.suppress(MachineError):
            slurm_client.cancel(job_id for job_id, _ in slurm_client.queued(self._prefix).values())

    def _open_relay(self) -> None:
        if not self._relay:
            with contextlib.ExitStack() as stack:
                stack.enter_context(relaying(self.work, self._options.relay, self.progress, self._reach))
                self._relay = stack.pop_all()

    def _adopt(self, run: _Run) -> None:
        """Take over the array tasks of an earlier submitter, and forget those that have ended."""
        shards = list(Shard.all(self.work))
        while True:
            queue = slurm_client.queued(self._prefix)
            unknown = {s.folder for s in shards if not (s.folder / "submitted").exists()}
            unknown -= {s.folder for s in shards if self._place(s) in queue}
            if all(abs(time.time() - folder.stat().st_mtime) > _IN_FLIGHT_SECONDS for folder in unknown):
                break
            time.sleep(1)
        if unfit := [shard for shard in shards if self._place(shard) in queue and not shard.can_be_adopted()]:
            slurm_client.cancel([queue.pop(self._place(shard))[0] for shard in unfit])
            self.progress.note(
                f"cancelled {len(unfit)} array tasks that are damaged or from an earlier version; "
                "their unfinished jobs are submitted again"
            )
        for shard in shards:
            if self._place(shard) in queue:
                # Jobs that it reported as faults are tried again: the relay was down while no submitter ran.
                ended = shard.ended()
                unseen = [report.key for report in ended if not report.fault]
                run.watched[shard] = _Watched(shard.keys(), len(ended), unseen=unseen)
            else:
                shard.retire()
        if (self._taken(run) & run.own) - self._ahead.keys():
            self.progress.note(f"following {len(run.watched)} array tasks that were submitted earlier")
        self._close_finished(run, list(run.open))

    def _follow(self, run: _Run) -> None:
        started = answered = time.monotonic()
        while run.own:
            try:
                everything = slurm_client.queued("")
                if everything:  # sbatch may accept our jobs once one of the user's others ends
                    answered = time.monotonic()
                queue = {place: job for place, job in everything.items() if place[0].startswith(self._prefix)}
                self._collect(run, queue)
                if run.faults and run.request.give_up and run.own.isdisjoint(self._taken(run)):
                    return
                if not (run.faults and run.request.give_up):
                    self._submit(run, self._options.max_queued - len(queue))
                answered = time.monotonic()
            except InfrastructureError as error:
                if time.monotonic() - answered > _SILENCE_SECONDS:
                    raise
                run.say_once(f"waiting for Slurm: {error.message}")
            if run.own:
                time.sleep(min(max((time.monotonic() - started) / 10, _POLL_SECONDS[0]), _POLL_SECONDS[1]))

    def _collect(self, run: _Run, queue: dict[tuple[str, int], tuple[str, str]]) -> None:
        endings = functools.cache(slurm_client.endings)
        for shard, watched in list(run.watched.items()):
            for ended in shard.ended(watched.reports):
                watched.reports += 1
                if ended.exit_status and any(key in run.open for key in watched.keys):
                    shard.retire()
                    raise _ERRORS[ended.exit_status](f"on the compute node {ended.label}: {ended.fault}")
                if ended.key in run.open and ended.fault:
                    self._close(run, ended.key, ended.outcome, ended.fault)
                    watched.fruitful = True
                else:
                    watched.unseen.append(ended.key)
                    watched.fruitful |= self._close_finished(run, [ended.key], ended.outcome)
            watched.unseen = [key for key in watched.unseen if key in run.open]
            watched.fruitful |= self._close_finished(run, watched.unseen)
            _, state = queue.get(self._place(shard), (None, None))
            if state is None:
                if watched.left is None:
                    # The controller keeps no record of an array task that was cancelled before its start.
                    unrecorded = "CANCELLED" if watched.waiting else None
                    watched.ending = endings(self._prefix).get(self._place(shard), unrecorded)
                    watched.left = time.monotonic()
                watched.fruitful |= self._close_finished(run, watched.keys)
                waited = time.monotonic() - watched.left > _VISIBLE_SECONDS
                if waited or not self._may_show_more(run, shard, watched):
                    self._settle(run, shard, watched)
                continue
            watched.waiting = state not in ("RUNNING", "COMPLETING")
            if any(
                word in state.lower() for word in ("limit", "invalid", "held", "partition", "bad", "down")
            ):
                run.say_once(f"Slurm keeps a job waiting, for the reason {state}")

    def _may_show_more(self, run: _Run, shard: Shard, watched: _Watched) -> bool:
        """Whether to wait for the files of an ended array task. Its reports can be as late as its results."""
        lost = [key for key in watched.keys if key in run.open]
        if not lost or (run.faults and run.request.give_up):
            return False
        if any(key in run.open for key in watched.unseen):
            return True
        if watched.ending in ("COMPLETED", None):  # a worker that gets to its end reports every job
            return watched.reports < len(watched.keys)
        if watched.fruitful or (watched.ending == "FAILED" and shard.logs()):
            return False
        # It was cut short. Submit its jobs again at once, but wait for late files before giving up on them.
        last_round = any(run.fruitless[key] + 1 >= self._most_rounds for key in lost)
        return last_round and all(run.open[key].steps_done(self.work) <= run.steps[key] for key in lost)

    def _settle(self, run: _Run, shard: Shard, watched: _Watched) -> None:
        """An array task has left the queue. What it did not finish is free to be submitted again."""
        fruitful = watched.fruitful
        lost = [key for key in watched.keys if key in run.open]
        if lost:
            self.progress.note(
                f"an array task ended with {counted(len(lost), 'job')} unfinished; {shard.log_tail()}"
            )
        for key in [] if fruitful else lost:  # one more trial within the time limit counts as progress
            if (steps := run.open[key].steps_done(self.work)) > run.steps[key]:
                run.steps[key], fruitful = steps, True
        for key in lost:
            run.fruitless[key] = 0 if fruitful else run.fruitless[key] + 1
            if run.fruitless[key] >= self._most_rounds:
                fault = f"its array tasks get nothing done (is slurm.time enough?); {shard.log_tail()}"
                self._close(run, key, "fault of the machine", fault)
        del run.watched[shard]
        shard.retire()

    @staticmethod
    def _taken(run: _Run) -> set[str]:
        return {key for watched in run.watched.values() for key in watched.keys}

    def _submit(self, run: _Run, room: int) -> None:
        """The stage's own jobs, and after them those of the lookahead.

        These leave one place in the queue for the next stage, and wait until they fill an array task.
        """
        taken = self._taken(run)
        if own := [job for key, job in run.open.items() if key in run.own and key not in taken]:
            self._submit_shares(run, own, len(run.own), room)
        elif run.own and room > 1:
            deadline = time.monotonic() + _LOOKAHEAD_SECONDS
            while job := self.lookahead.take(run.open, lambda: time.monotonic() > deadline):
                run.open[job.key] = job
            ahead = [job for key, job in run.open.items() if key not in taken]
            if ahead and len(ahead) >= self._width(run):
                if _need_network(ahead):
                    self._open_relay()
                self._submit_shares(run, ahead, len(run.open), room - 1)

    def _submit_shares(self, run: _Run, free: list[Job[Any]], total: int, room: int) -> None:
        """Split the jobs into shares, one for each array task, and submit as many as there is room for.

        Shares are sized as if the whole queue were free for all `total` jobs, or a single free place would
        get all of the work. Each fills its array task's CPUs, because a site bills idle ones too.
        """
        if room <= 0:
            return
        count = math.ceil(len(free) / math.ceil(total / self._options.max_queued))
        count = max(1, min(count, len(free) // self._width(run)))
        shares = [free[index::count] for index in range(min(room, count))]
        size = min(run.array_size, slurm_client.max_array_size())
        for start in range(0, len(shares), size):
            self._submit_array(run, shares[start : start + size])

    def _width(self, run: _Run) -> int:
        """How many jobs one array task runs at a time, at most."""
        self._granted = self._granted or slurm_client.granted_cpus(self._arguments)
        asked = self._parallel or self._options.cpus
        if not (asked or self._granted):
            run.say_once("Slurm does not say how many CPUs a job gets; set slurm.cpus to fill each node")
        elif asked and self._granted and self._granted > asked * _THREADS_PER_CORE:
            setting = "--jobs" if self._parallel else "slurm.cpus"
            run.say_once(
                f"each array task gets {self._granted} CPUs here, and {setting} uses {asked} of them; "
                "leave it out to fill them",
            )
        return asked or self._granted or 1

    def _submit_array(self, run: _Run, shares: list[list[Job[Any]]]) -> None:
        folder = self.work.slurm / f"{time.strftime('%Y%m%d-%H%M%S')}-{run.stage}-{os.urandom(3).hex()}"
        with publishing(folder) as private:
            write_json(private / "request.json", run.request)
            (private / "r2e_release").symlink_to(Path(r2e_release.__file__).resolve().parent)
            write_bytes(private / "job.sh", batch_script(self._options, folder).encode())
            for index, jobs in enumerate(shares):
                Shard(private, index).write(jobs)
        name = self._prefix + folder.name
        try:
            job_id = slurm_client.submit(folder / "job.sh", name, len(shares), self._arguments)
        except InfrastructureError:
            # sbatch can time out although the controller took the job.
            job_id = "unknown"
            with contextlib.suppress(InfrastructureError):
                job_id, _ = slurm_client.queued(name).get((name, 0), ("", ""))
            if not job_id:
                run.array_size = max(1, len(shares) // 2)  # the site may allow fewer than `max_queued`
                remove(folder)
                raise
        except InputError:
            write_bytes(folder / "submitted", b"refused\n")
            raise
        write_bytes(folder / "submitted", f"{job_id}\n".encode())
        for index, jobs in enumerate(shares):
            run.watched[Shard(folder, index)] = _Watched([job.key for job in jobs])
        self.progress.note(
            f"submitted job {job_id}: {sum(map(len, shares))} jobs in {len(shares)} array tasks"
        )

    def _close_finished(self, run: _Run, keys: list[str], outcome: str = "") -> bool:
        """Whether any had a result."""
        finished = [key for key in keys if key in run.open and run.open[key].result(self.work) is not None]
        for key in finished:
            self._close(run, key, outcome, None)
        return bool(finished)

    def _close(self, run: _Run, key: str, outcome: str, fault: str | None) -> None:
        job = run.open.pop(key)
        self.lookahead.ended(key, failed=bool(fault))
        if key in run.own:
            run.own.remove(key)
            run.faults.update({key: fault} if fault else {})
            self.progress.advance(job.label, outcome)

    def _place(self, shard: Shard) -> tuple[str, int]:
        return self._prefix + shard.folder.name, shard.index
