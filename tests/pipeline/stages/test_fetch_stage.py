"""What a later build makes of an earlier one's pins and failures. No sandbox is needed up to `fetch`."""

import hashlib
import io
import os
import shutil
import socket
import subprocess
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

import r2e_release
from devkit.builds import COMMAND, Project
from devkit.dockerfiles import plan
from devkit.tasks import make_calculator, make_repository, plain_task, write_folder
from devkit.tiny import repository_task
from r2e_release.images.bases import base_files
from r2e_release.pipeline.config.config import load_config
from r2e_release.pipeline.executors import jobs
from r2e_release.pipeline.executors.jobs import Failure, ImageJob
from r2e_release.pipeline.stages import stage_order, task_cache, task_plans
from r2e_release.pipeline.stages.stage_order import run_build
from r2e_release.pipeline.stages.wheelhouse_stage import Wheels
from r2e_release.pipeline.work.lock import LOCK_NAME, read_lock
from r2e_release.pipeline.work.progress import Progress
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.release.write import hub_limits
from r2e_release.runtime.base.errors import GateError, InputError, TaskError
from r2e_release.runtime.base.files import read_jsonl, write_json
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.taskfiles import to_tar
from r2e_release.wheelhouse.wheel_set import WheelSet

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


def test_a_base_file_is_read_again_only_after_a_change_even_one_that_keeps_its_size_and_time(
    project, monkeypatch
):
    base, read, pin_file = project.folder / "base.tar", [], base_files.pin_file
    monkeypatch.setattr(base_files, "pin_file", lambda *it: read.append(it[0]) or pin_file(*it))
    fetched(project)
    fetched(project, lock="frozen")
    assert read == [base]
    before = base.stat()
    write_base(base, "two")
    os.utime(base, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert base.stat().st_size == before.st_size
    with pytest.raises(GateError, match="stale"):
        fetched(project, lock="frozen")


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


def test_a_mistyped_clone_is_named_and_not_remembered_and_a_moved_work_folder_needs_none(project):
    calculator = make_calculator(project.folder / "clone")
    tasks = {"calc": repository_task(calculator), "lost": repository_task(calculator, "1" * 40)}
    write_folder(project.folder / "tasks", tasks)
    (project.folder / "empty").mkdir()
    for wrong in ("clnoe", "empty"):
        project.configure(mirrors={"remotes": {calculator.repository: wrong}})
        with pytest.raises(InputError, match=f"mirrors.remotes: .*{project.folder / wrong}"):
            fetched(project)
    project.configure(mirrors={"remotes": {calculator.repository: "clone"}})
    expected = {"calc": None, "lost": "commit-unavailable", "plain": None}
    assert fetched(project) == expected
    shutil.rmtree(calculator.path)
    assert fetched(project) == fetched(project, retry_failed=True) == expected


@pytest.mark.parametrize("damage", [b"", b"[]"])
def test_a_damaged_record_of_missing_commits_is_written_anew(project, damage):
    calculator = make_calculator(project.folder / "clone")
    write_folder(project.folder / "tasks", {"lost": repository_task(calculator, "1" * 40)})
    project.configure(mirrors={"remotes": {calculator.repository: "clone"}})
    fetched(project)
    (record,) = project.work.glob("mirrors/.unavailable/*")
    whole = record.read_bytes()
    record.write_bytes(damage)
    assert fetched(project) == {"lost": "commit-unavailable", "plain": None}
    assert record.read_bytes() == whole


def test_retry_failed_clears_every_stored_failure(project):
    """The files have the names and the form that version 0.1.0 gave them."""
    work = WorkFolder.create(project.work).root
    failures = {
        work / "results/failures/ab/abcd.json": {"reason": "image-build-failed", "detail": "x", "log": ""},
        work / "mirrors/.unavailable/abcd.json": {"1" * 40: "no such commit"},
        work / "wheels/built/abcd.json": {"wheel": None, "pins": []},
    }
    built = work / "wheels/built/ef01.json"
    for path, value in {**failures, built: {"wheel": "0123/x-1-py3-none-any.whl", "pins": []}}.items():
        write_json(path, value)
    fetched(project)
    assert all(path.exists() for path in failures)
    fetched(project, retry_failed=True)
    assert [path for path in (*failures, built) if path.exists()] == [built]


def test_a_rebuild_prepares_only_what_has_changed_or_is_damaged(project, monkeypatch):
    calculator = make_calculator(project.folder / "clone")
    write_folder(project.folder / "tasks", {"calc": repository_task(calculator)})
    project.configure(mirrors={"remotes": {calculator.repository: "clone"}})
    seen = []

    def prepare_task(task_id, *rest):
        seen.append(task_id)
        return task_plans.prepare_task(task_id, *rest)

    def prepared():
        seen.clear()
        assert fetched(project) == {"calc": None, "plain": None}
        return seen

    monkeypatch.setattr(task_cache, "prepare_task", prepare_task)
    assert prepared() == ["calc", "plain"]
    _, calc, _ = ledger = list(read_jsonl(project.work / "ledger.jsonl"))
    assert calc["changes"]
    with monkeypatch.context() as patch:
        patch.delattr(WorkFolder, "task_files")
        assert prepared() == []
    assert list(read_jsonl(project.work / "ledger.jsonl")) == ledger
    (project.folder / "tasks/plain/instruction.md").write_text("Do something else.")
    assert prepared() == ["plain"]
    WorkFolder(project.work).task_path(calc["info"]["sha256"]).write_bytes(b"damaged")
    assert prepared() == ["calc"]
    cache = project.work / "prepared/tasks"
    cache.write_bytes(cache.read_bytes().replace(b"/testbed", b"/testbad", 1)[:-9])
    assert prepared() == ["calc", "plain"]
    assert prepared() == []
    project.configure(mirrors={"history": "ancestors", "remotes": {calculator.repository: "clone"}})
    assert prepared() == ["calc", "plain"]
    monkeypatch.setattr(task_cache, "_tool_digest", lambda: "another")
    assert prepared() == ["calc", "plain"]


class At(Progress):
    def __init__(self, name, act):
        self.name, self.act = name, act

    def stage(self, name, *_):
        if name == self.name:
            self.act()


def test_a_folder_too_full_for_the_hub_is_named_before_any_image_is_built(project, monkeypatch):
    calculator = make_calculator(project.folder / "clone")
    tasks = {str(n): plain_task(dockerfile=f"FROM python:3.11-bookworm\nENV N={n % 2}\n") for n in range(4)}
    write_folder(project.folder / "tasks", {**tasks, "calc": repository_task(calculator)})
    project.configure(mirrors={"remotes": {calculator.repository: "clone"}}, select={"except": ["plain"]})

    def planned(limit):
        monkeypatch.setattr(hub_limits, "MOST_IN_A_FOLDER", limit)
        return task_plans.plan(load_config(project.config))[1]

    assert planned(3) == []
    warnings = planned(1)
    assert [warning.partition(" entries")[0] for warning in warnings] == [
        "mirrors/acme/ will hold up to 2",
        "sif-images/ will hold up to 3",
    ]
    said, listener = [], At("images", lambda: 1 / 0)
    listener.warn = said.append
    with pytest.raises(ZeroDivisionError):
        run_build(load_config(project.config), None, until="images", listener=listener)
    assert said == warnings


def test_a_task_that_leaves_the_source_midway_does_not_count(project):
    write_folder(project.folder / "tasks", {"gone": plain_task()})
    project.configure(select={"minimum": 2, "buffer": 2})
    with pytest.raises(GateError, match="1 invalid-task, such as gone"):
        fetched(project, listener=At("patch", lambda: shutil.rmtree(project.folder / "tasks" / "gone")))


def test_locked_refuses_a_missing_lock_although_the_work_folder_has_a_copy(project):
    fetched(project)
    (project.folder / LOCK_NAME).unlink()
    with pytest.raises(GateError, match="is missing"):
        fetched(project, lock="frozen")


def test_only_an_update_drops_the_pins_of_other_tasks(project, monkeypatch):
    def wheelhouse(entries, *_):
        return entries, Wheels({e.task.task_id: WheelSet(unserved=(e.task.task_id,)) for e in entries}, {})

    def pins(**options):
        run_build(load_config(project.config), None, until="wheelhouse", **options)
        lock = read_lock(project.folder / LOCK_NAME)
        return len(lock.bases), len(lock.wheels), len(lock.wheel_sets)

    monkeypatch.setattr(stage_order, "wheelhouse", wheelhouse)
    monkeypatch.setattr(stage_order, "images", lambda entries, *_: (entries, []))
    monkeypatch.setattr(stage_order, "find_apptainer", lambda: None)
    write_folder(project.folder / "tasks", {"other": plain_task(dockerfile="FROM debian\n")})
    project.configure(images={"bases": {BASE: "./base.tar", "debian": "./base.tar"}})
    assert pins() == (2, 2, 2)
    project.configure(select={"only": ["plain"]})
    assert pins() == (2, 2, 2)
    assert pins(lock="update") == (1, 1, 1)


@pytest.mark.parametrize(("stop", "kept"), [(KeyboardInterrupt(), 1), (GateError("too few"), None)])
def test_an_interrupted_update_goes_on_and_an_ended_one_starts_anew(project, stop, kept):
    work = WorkFolder.create(project.work)
    work.save_result("wheels", "old", 1)

    def search_and_stop():
        work.save_result("wheels", "new", 1)
        raise stop

    with pytest.raises(type(stop)):
        fetched(project, lock="update", listener=At("fetch", search_and_stop))
    fetched(project, lock="update")
    assert [work.result("wheels", key, int) for key in ("old", "new")] == [None, kept]
    fetched(project, lock="update")
    assert work.result("wheels", "new", int) is None


def test_a_lock_or_a_release_of_a_newer_format_is_not_overwritten(project):
    (project.folder / LOCK_NAME).write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        fetched(project, lock="update")
    (project.folder / LOCK_NAME).write_text("damaged")
    fetched(project, lock="update")
    write_json(project.out / layout.MANIFEST, {"format": layout.FORMAT, "format_version": 99})
    with pytest.raises(InputError, match="format version 99"):
        run_build(load_config(project.config), project.out)


def test_the_api_raises_its_own_error_where_the_command_would_exit(project):
    with pytest.raises(InputError, match=r"base\.tar"):
        r2e_release.build(load_config(project.config), project.out, work=project.folder / "base.tar")
    with pytest.raises(r2e_release.ReleaseError):
        r2e_release.load_config("x" * 300)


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
    tar = to_tar(plain_task())
    digest = hashlib.sha256(tar).hexdigest()
    work.save_task(digest, tar)
    job = ImageJob("key", plan(plain_task()), {}, digest)
    job.run(SimpleNamespace(work=work, runner=SimpleNamespace(site=None)))
    assert job.result(work) == Failure("image-build-failed", "timed out")
    assert replace(job, plan=replace(job.plan, timeout_sec=7531)).result(work) is None
    assert replace(job, relayed=("mirror.example.org",)).result(work) is None
