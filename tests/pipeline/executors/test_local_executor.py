"""Retries and faults, with jobs that need no sandbox."""

import errno
import threading
from dataclasses import dataclass, field

import pytest

from r2e_release.pipeline.executors import local_executor
from r2e_release.pipeline.executors.executor import Job, Node
from r2e_release.pipeline.executors.lookahead import Lookahead, awaited
from r2e_release.pipeline.work.progress import Progress, Status
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base import pool
from r2e_release.runtime.base.errors import InfrastructureError, InputError, MachineError, TaskError


@dataclass
class Scripted(Job):
    name: str
    errors: list = field(default_factory=list)
    runs: int = 0
    key = label = property(lambda self: self.name)

    def run(self, node):
        self.runs += 1
        if self.errors:
            raise self.errors.pop(0)
        node.work.save_result("test", self.key, self.name)
        return "done"

    def result(self, work):
        return work.result("test", self.key, str)


@pytest.fixture
def executor(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_PAUSE_SECONDS", 0.001)
    return local_executor.LocalExecutor(
        Node(WorkFolder.create(tmp_path / "work"), tmp_path, 1), Progress(), retries=2
    )


def test_a_passing_fault_is_retried_and_a_finished_job_is_not_repeated(executor):
    job = Scripted("a", [InfrastructureError("mount"), OSError(errno.ENOSPC, "No space left on device")])
    assert executor.results("s", [job, job]) == ["a", "a"]
    assert executor.results("s", [job]) == ["a"]
    assert job.runs == 3


def test_a_lasting_fault_stops_after_the_other_jobs_and_is_not_stored(executor):
    jobs = [Scripted("a", [InfrastructureError("disk full")] * 3), Scripted("b")]
    with pytest.raises(InfrastructureError, match="a: disk full"):
        executor.results("s", jobs)
    assert jobs[1].result(executor.work) == "b"
    assert executor.results("s", jobs) == ["a", "b"]


def test_a_tolerated_fault_costs_one_job(executor):
    jobs = [Scripted("a", [InfrastructureError("x")] * 3), Scripted("c")]
    first, second = executor.results("s", jobs, tolerate_faults=True)
    assert (first.message, second) == ("x", "c")


def test_a_bug_surfaces_with_its_traceback_even_where_faults_are_tolerated(executor):
    job = Scripted("b", [KeyError("k")] * 3)
    with pytest.raises(KeyError, match="a bug in r2e-release, met while working on b") as caught:
        executor.results("s", [job], tolerate_faults=True)
    assert (job.runs, caught.traceback[-1].name) == (1, "run")


def test_a_task_error_that_escapes_its_job_does_not_end_the_others(executor):
    jobs = [Scripted("a", [TaskError("invalid-task", "x")] * 3), Scripted("b")]
    assert executor.results("s", jobs, tolerate_faults=True)[1] == "b"


def test_a_result_that_another_build_sets_back_is_made_again_and_is_no_verdict(executor, monkeypatch):
    job = Scripted("a")
    monkeypatch.setattr(job, "result", lambda work: "a" if job.runs == 2 else None)
    assert executor.results("s", [job]) == ["a"]
    job.runs += 1
    with pytest.raises(InfrastructureError, match="vanishing"):
        executor.results("s", [job])


def test_a_broken_machine_is_not_given_every_job(executor):
    jobs = [Scripted(str(number), [InfrastructureError("x")] * 3) for number in range(500)]
    with pytest.raises(InfrastructureError):
        executor.results("s", jobs)
    assert [job.runs for job in jobs] == [3] * 8 + [0] * 492


def test_what_the_machine_can_never_do_is_not_retried(executor):
    job = Scripted("a", [MachineError("no user namespaces")])
    with pytest.raises(MachineError, match="no user namespaces"):
        executor.results("s", [job], tolerate_faults=True)
    assert job.runs == 1


def test_the_rate_leaves_out_what_was_done_before():
    status = Status(total=100, done=70, cached=40, stage_started=1000, updated=1060)
    assert (status.per_minute, status.seconds_left) == (30, 60)


def test_a_folder_of_other_files_or_of_a_newer_format_is_no_work_folder(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        WorkFolder.create(tmp_path)
    (tmp_path / "r2e-work.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        WorkFolder.create(tmp_path)


@dataclass
class Held(Scripted):
    """It ends only once `free` is set, and sets `begun`."""

    free: threading.Event = field(default_factory=threading.Event)
    begun: threading.Event = field(default_factory=threading.Event)

    def run(self, node):
        self.begun.set()
        assert self.free.wait(60)
        return super().run(node)


def test_an_idle_worker_runs_ahead_and_the_next_stage_takes_its_job_over(tmp_path):
    work = WorkFolder.create(tmp_path / "work")
    executor = local_executor.LocalExecutor(Node(work, tmp_path, 2), Progress(), retries=0)
    quick, broken, later = Scripted("quick"), Scripted("broken", [InfrastructureError("x")]), Held("later")
    slow, never = Held("slow", free=later.begun), Scripted("never")

    def course(first, then):
        if (yield from awaited(first, work)):
            yield from awaited(then, work)

    executor.lookahead = Lookahead([course(broken, never), course(quick, later)])
    assert executor.results("one", [slow, broken, quick], tolerate_faults=True)[::2] == ["slow", "quick"]
    assert later.result(work) is None
    assert executor.results("two", [later, Held("last", free=later.free, begun=later.free)]) == [
        "later",
        "last",
    ]
    assert (later.runs, broken.runs, never.runs) == (1, 1, 0)
