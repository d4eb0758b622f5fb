"""What a later build makes of an earlier one's pins and failures. No sandbox is needed up to `fetch`."""

import io
import os
import shutil
import socket
import subprocess
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from devkit.builds import COMMAND, Project
from devkit.dockerfiles import plan
from devkit.tasks import make_calculator, make_repository, plain_task, write_folder
from devkit.tiny import repository_task
from r2e_release.pipeline import jobs
from r2e_release.pipeline.building import run_build
from r2e_release.pipeline.config import load_config
from r2e_release.pipeline.jobs import Failure, ImageJob
from r2e_release.pipeline.lock import LOCK_NAME, read_lock
from r2e_release.pipeline.work import WorkFolder
from r2e_release.runtime.errors import GateError, TaskError
from r2e_release.runtime.taskfiles import to_tar

BASE = "docker.io/library/python:3.11-bookworm"  # the tasks spell it short


def write_base(path, word):
    with tarfile.open(path, "w") as archive:
        for name in ("bin/sh", f"etc/{word}"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    write_folder(tmp_path / "tasks", {"plain": plain_task()})
    write_base(tmp_path / "base.tar", "one")
    project.configure(name="x", source={"path": "tasks"}, images={"bases": {BASE: "./base.tar"}})
    return project


def fetched(project, **options):
    result = run_build(load_config(project.config), None, until="fetch", **options)
    return {decision.task_id: decision.reason for decision in result.decisions}


def test_a_changed_base_file_is_seen_under_any_spelling_of_its_reference(project):
    fetched(project)
    before = read_lock(project.folder / LOCK_NAME).bases
    write_base(project.folder / "base.tar", "two")
    with pytest.raises(GateError, match="stale"):
        fetched(project, lock="frozen")
    fetched(project)
    assert read_lock(project.folder / LOCK_NAME).bases != before


def test_a_commit_that_came_later_is_not_missing_once_the_clone_is_left_behind(project):
    clone, calculator = project.folder / "clone", make_calculator(project.folder / "full")
    make_repository(clone, [{"other": "x"}])
    write_folder(project.folder / "tasks", {"calc": repository_task(calculator)})
    project.configure(mirrors={"remotes": {calculator.repository: "clone"}})
    assert fetched(project)["calc"] == "commit-unavailable"
    shutil.rmtree(clone)
    calculator.path.rename(clone)
    assert fetched(project)["calc"] is None
    shutil.rmtree(clone)
    assert fetched(project)["calc"] is None


def test_a_stop_does_not_wait_for_a_download(project):
    with socket.create_server(("127.0.0.1", 0)) as registry:  # it never answers
        project.configure(images={"bases": {BASE: f"127.0.0.1:{registry.getsockname()[1]}/python:3"}})
        command = [*COMMAND, "build", project.config, "--until", "fetch"]
        registry.settimeout(120)
        with subprocess.Popen(command, env={**os.environ, "no_proxy": "127.0.0.1"}) as process:
            try:
                with registry.accept()[0]:
                    process.terminate()
                    assert process.wait(30) == 130
            finally:
                process.kill()


def test_a_failed_image_is_tried_again_with_more_time_or_more_hosts(tmp_path, monkeypatch):
    def fail(*_):
        raise TaskError("image-build-failed", "timed out")

    monkeypatch.setattr(jobs, "build_image", fail)
    work = WorkFolder.create(tmp_path)
    work.save_task("task", to_tar(plain_task()))
    job = ImageJob("key", plan(plain_task()), {}, "task")
    job.run(SimpleNamespace(work=work, runner=SimpleNamespace(site=None)))
    assert job.result(work) == Failure("image-build-failed", "timed out")
    assert replace(job, plan=replace(job.plan, timeout_sec=7531)).result(work) is None
    assert replace(job, relayed=("mirror.example.org",)).result(work) is None
