"""The submitter's decisions, against a scripted queue. The real Slurm is in tests/end_to_end."""

import itertools
import subprocess
from dataclasses import dataclass
from functools import partial

import pytest

from r2e_release.pipeline.config.slurm_options import SlurmOptions
from r2e_release.pipeline.executors.executor import Job
from r2e_release.pipeline.executors.lookahead import Lookahead, awaited
from r2e_release.pipeline.executors.slurm import array_task, slurm_client, slurm_executor
from r2e_release.pipeline.executors.slurm.batch_script import batch_script
from r2e_release.pipeline.executors.slurm.shards import Ended, Request, Shard
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.errors import InfrastructureError, InputError
from r2e_release.runtime.base.files import write_json

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


@dataclass(frozen=True)
class Steps(Job):
    name: str
    steps: int = 1
    key = label = property(lambda self: self.name)

    def run(self, node):
        raise AssertionError("the submitter runs nothing")

    def steps_done(self, work):
        return work.result("steps", self.key, int) or 0

    def result(self, work):
        return self.name if self.steps_done(work) >= self.steps else None


class Queue:
    """An array task stays for one look at the queue. In its time it does `pace` steps of each job."""

    def __init__(self, work):
        self.work, self.limit, self.pace, self.lag = work, 1000, 1, 0
        self.tasks, self.shares, self.late = {}, [], []
        self.ended, self.reports_lag, self.cut_short = {}, False, "TIMEOUT"
        self.cpus = 1

    def granted_cpus(self, arguments):
        return self.cpus

    def submit(self, script, name, tasks, arguments):
        if len(self.tasks) + tasks > self.limit:
            raise InfrastructureError("QOSMaxSubmitJobPerUserLimit")
        for index in range(tasks):
            self.tasks[name, index] = Shard(script.parent, index)
            self.shares.append(len(self.tasks[name, index].keys()))
        return "1"

    def queued(self, prefix):
        listed = {place: ("1", "RUNNING") for place in self.tasks if place[0].startswith(prefix)}
        for place in listed:
            shard, finished = self.tasks.pop(place), 0
            keys = shard.keys()
            for key in keys if self.pace else ():
                steps = self.jobs[key].steps_done(self.work) + self.pace
                self.late.append([self.lag, partial(self.work.save_result, "steps", key, steps)])
                if steps >= self.jobs[key].steps:
                    finished += 1
                    self.late.append(
                        [self.lag * self.reports_lag, partial(shard.report, Ended(key, key, "done"))]
                    )
            self.ended[place] = "COMPLETED" if finished == len(keys) else self.cut_short
        for write in self.late:
            if write[0] == 0:
                write[1]()
            write[0] -= 1
        return listed

    def endings(self, prefix):
        return self.ended

    def run(self, jobs, max_queued=4):
        self.jobs = {job.key: job for job in jobs}
        options = SlurmOptions(max_queued=max_queued)
        return slurm_executor.SlurmExecutor(self.work, Progress(), 0, options, None, None).results("s", jobs)


@pytest.fixture
def queue(tmp_path, monkeypatch):
    queue = Queue(WorkFolder.create(tmp_path))
    monkeypatch.setattr(slurm_executor, "_POLL_SECONDS", (0, 0))
    for name in ("submit", "queued", "endings", "granted_cpus"):
        monkeypatch.setattr(slurm_client, name, getattr(queue, name))
    for name in ("require_slurm", "max_array_size", "cancel"):
        monkeypatch.setattr(slurm_client, name, lambda *_: 1000)
    return queue


def test_a_time_limit_need_only_hold_one_step(queue, monkeypatch):
    assert queue.run([Steps("long", 8)]) == ["long"]
    queue.pace = 0
    monkeypatch.setattr(slurm_executor, "_VISIBLE_SECONDS", 0.05)
    with pytest.raises(InfrastructureError, match="get nothing done"):
        queue.run([Steps("stuck")])


def test_a_site_that_allows_fewer_jobs_than_max_queued_gets_them_in_turn(queue):
    queue.limit = 3
    assert len(queue.run([Steps(str(number)) for number in range(32)], max_queued=16)) == 32


@pytest.mark.parametrize(("jobs", "shares"), [(20, [20]), (300, [300]), (600, [300, 300])])
def test_a_node_is_filled_before_another_is_taken(queue, jobs, shares):
    queue.cpus = 288
    queue.run([Steps(str(number)) for number in range(jobs)], max_queued=16)
    assert queue.shares == shares


def test_a_refusal_that_nothing_queued_explains_is_not_waited_out_for_ever(queue, monkeypatch):
    monkeypatch.setattr(slurm_executor, "_SILENCE_SECONDS", 0.05)
    queue.limit = 0
    with pytest.raises(InfrastructureError, match="MaxSubmit"):
        queue.run([Steps("a")])


def test_the_last_free_place_in_the_queue_does_not_get_all_the_work(queue, monkeypatch):
    ending = {
        (f"{slurm_executor.name_prefix(queue.work)}pilot", index): ("0", "COMPLETING") for index in range(3)
    }
    monkeypatch.setattr(
        slurm_client, "queued", lambda prefix: queue.queued(prefix) | ({} if queue.shares else ending)
    )
    queue.run([Steps(str(number)) for number in range(40)])
    assert max(queue.shares) == 10


@pytest.mark.parametrize(("reports_lag", "remembered"), [(False, True), (True, True), (True, False)])
def test_a_result_that_the_shared_filesystem_shows_late_is_waited_for(
    queue, monkeypatch, reports_lag, remembered
):
    queue.lag, queue.reports_lag = 20, reports_lag
    if not remembered:
        monkeypatch.setattr(slurm_client, "endings", lambda _: {})
    assert queue.run([Steps("a")]) == ["a"]
    assert queue.shares == [1]


def test_cancelled_work_goes_on_at_once_and_its_late_steps_are_no_fault(queue):
    queue.lag, queue.cut_short, early = 50, "CANCELLED", []

    def submit(*arguments):
        early.append(queue.work.result("steps", "a", int) is None)
        return Queue.submit(queue, *arguments)

    slurm_client.submit = submit  # the fixture restores it
    assert queue.run([Steps("a", 2)]) == ["a"]
    assert early[:4] == [True, True, True, False]


def test_an_array_task_that_was_cancelled_while_waiting_is_not_waited_for(queue, monkeypatch):
    looks = itertools.count()

    def queued(prefix):
        assert next(looks) < 20
        if len(queue.shares) > 1:
            return queue.queued(prefix)
        waiting, queue.tasks = dict.fromkeys(queue.tasks, ("1", "Priority")), {}
        return waiting

    monkeypatch.setattr(slurm_client, "queued", queued)
    assert queue.run([Steps("a")]) == ["a"]


@pytest.mark.parametrize(
    ("file", "text"),
    [("job.sh", "exec python -m r2e_release.pipeline.slurm.worker"), ("0.jobs.jsonl", '{"key": "a", "ki')],
)
def test_an_array_task_of_an_earlier_version_or_with_damaged_jobs_is_replaced(queue, monkeypatch, file, text):
    old, cancelled, looks = Shard(queue.work.slurm / "20250101-s", 0), [], itertools.count()
    old.write([Steps("a")])
    (old.folder / "submitted").write_text("7\n")
    (old.folder / "job.sh").write_text(batch_script(SlurmOptions(), old.folder))
    assert old.can_be_adopted()
    (old.folder / file).write_text(text)

    def queued(prefix):
        if cancelled:
            return queue.queued(prefix)
        if next(looks):  # the upgrade has taken away the modules that it needs
            old.report(Ended("a", "a", "fault of the machine", "the sandbox did not start"))
        return {(slurm_executor.name_prefix(queue.work) + old.folder.name, 0): ("7_0", "RUNNING")}

    monkeypatch.setattr(slurm_client, "queued", queued)
    monkeypatch.setattr(slurm_client, "cancel", cancelled.extend)
    assert queue.run([Steps("a")]) == ["a"]
    assert (cancelled, queue.shares) == (["7_0"], [1])


def test_a_bug_in_a_worker_reaches_the_submitter_with_its_traceback(queue, monkeypatch):
    def submit(script, name, tasks, arguments):
        assert array_task.work_on(Shard(script.parent, 0))
        return "1"

    monkeypatch.setattr(slurm_client, "submit", submit)
    monkeypatch.setattr(Shard, "jobs", lambda _: [Steps("a")])
    slurm = slurm_executor.SlurmExecutor(queue.work, Progress(), 0, SlurmOptions(), 1, None)
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*test_slurm_executor\.py.*runs nothing"):
        slurm.results("s", [Steps("a")], tolerate_faults=True)


def test_a_worker_reports_the_jobs_that_it_skips(tmp_path, monkeypatch):
    work = WorkFolder.create(tmp_path / "work")
    work.save_result("steps", "a", 1)
    shard = Shard(work.slurm / "1", 0)
    write_json(shard.folder / "request.json", Request(0, True, 1, tmp_path))
    monkeypatch.setattr(Shard, "jobs", lambda _: [Steps("a")])
    assert array_task.work_on(shard) == 0
    assert [(ended.key, ended.fault) for ended in shard.ended()] == [("a", None)]


@pytest.mark.parametrize(
    ("reason", "error"),
    [
        ("QOSMaxSubmitJobPerUserLimit", InfrastructureError),
        ("AssocGrpSubmitJobsLimit", InfrastructureError),
        ("QOSMaxWallDurationPerJobLimit", InputError),
        ("QOSMinGRES", InputError),
    ],
)
def test_only_a_full_queue_is_a_refusal_that_passes(monkeypatch, tmp_path, reason, error):
    words = f"sbatch: error: {reason}\nsbatch: error: Batch job submission failed: {POLICY}\n"
    monkeypatch.setattr(
        slurm_client, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, b"", words.encode())
    )
    with pytest.raises(error, match=reason):
        slurm_client.submit(tmp_path / "job.sh", "name", 1)


def test_later_jobs_are_submitted_beside_a_slow_one_and_only_once(queue, monkeypatch):
    quick, slow, later, endless = Steps("quick"), Steps("slow", 6), Steps("later"), Steps("endless", 99)
    queue.jobs, cancelled = {job.key: job for job in (quick, slow, later, endless)}, []
    monkeypatch.setattr(slurm_client, "cancel", cancelled.append)

    def course():
        for job in (quick, later, endless):
            yield from awaited(job, queue.work)

    executor = slurm_executor.SlurmExecutor(queue.work, Progress(), 0, SlurmOptions(max_queued=4), None, None)
    executor.lookahead = Lookahead([course()])
    assert executor.results("one", [quick, slow]) == ["quick", "slow"]
    assert (later.steps_done(queue.work), cancelled) == (1, [])
    assert executor.results("two", [later]) == ["later"]
    executor.close()
    assert (later.steps_done(queue.work), len(cancelled)) == (1, 1)
