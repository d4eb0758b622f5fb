"""Whatever happens to a build, the next one ends as an undisturbed one does."""

import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest

from devkit.builds import COMMAND, cli
from devkit.tasks import plain_task, write_folder
from r2e_release.runtime.host.scratch import open_scratch
from r2e_release.runtime.materialize.checksums import check_checksums

pytestmark = pytest.mark.system

#: A kill comes a seeded moment after the line that starts one of these stages.
KILLS = {"select": 1, "patch": 1, "fetch": 2, "images": 4, "wheelhouse": 1, "pilot": 5, "validate": 1}
KILLS |= {"package": 2, "smoke": 3}


def start(project, *arguments, **options):
    command = [*COMMAND, "build", project.config, "--out", project.out, *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
def test_twenty_kills_lose_nothing_and_never_damage_the_old_release(small_project, built, outcome, tmp_path):
    shutil.copytree(built.out, small_project.out)
    (small_project.out / "notes.txt").write_text("mine")
    small_project.configure(name="after the kills")
    scratch, chance, killed = tmp_path / "scratch", random.Random(5), 0
    for stage in (stage for stage, count in KILLS.items() for _ in range(count)):
        longest = (
            0.02 if stage in ("select", "patch") else 0.4 if stage in ("images", "pilot", "smoke") else 0.1
        )
        with start(small_project, "--scratch", scratch, start_new_session=True) as process:
            log = ""
            while not re.search(rf"^\S+ {stage}\b", log, re.MULTILINE):
                line = process.stderr.readline()
                assert line, f"it never came to {stage}:\n{log}"
                log += line
            time.sleep(chance.uniform(0, longest))
            chance.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
        killed += process.returncode == -signal.SIGKILL
        assert [problem.path for problem in check_checksums(small_project.out)] == ["notes.txt"]
    assert killed == 20
    small_project.build("--scratch", scratch)
    assert outcome(small_project) == outcome(built)
    assert "after the kills" in (small_project.out / "README.md").read_text()
    assert (small_project.out / "notes.txt").read_text() == "mine"
    assert not list(small_project.folder.glob(".partial-*/"))
    assert not list(scratch.glob("*/run/*"))


def test_two_builds_share_a_work_folder(small_project, built, outcome):
    with start(small_project) as first, start(small_project) as second:
        errors = [process.communicate()[1] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), errors
    assert outcome(small_project) == outcome(built)
    cli("verify", small_project.out)


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs in a mount namespace of our own: its path, a prefix to run in there, and how to resize it."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs none "$0" && echo ready && exec cat'
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, disk], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"ready\n"
        prefix = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt"]
        yield (
            disk,
            prefix,
            lambda size: subprocess.run([*prefix, "mount", f"-oremount,size={size}k", disk], check=True),
        )


@pytest.mark.parametrize("place", ["--work", pytest.param("--scratch", marks=pytest.mark.slow)])
def test_a_full_disk_stops_the_build_unsealed_and_is_never_a_verdict(
    small_project, built, outcome, small_disk, place
):
    disk, prefix, resize = small_disk
    small_project.configure(validate={"retries": 0})
    size, stops = 64, 0
    while True:  # it fills at a later point each time
        resize(size)
        done = small_project.build(place, disk / "folder", prefix=prefix, status=None)
        if done.returncode == 0:
            break
        assert done.returncode == 3, done.stderr
        assert "Traceback" not in done.stderr
        assert not small_project.out.exists()
        size, stops = size * 4, stops + 1
        assert size < 2**22, done.stderr
    assert stops >= 3
    assert outcome(small_project) == outcome(built)


def test_a_lasting_fault_stops_the_build_unless_the_user_excludes_those_tasks(rebuilt, tmp_path):
    (
        open_scratch(tmp_path / "scratch") / "wheels"
    ).touch()  # the probe needs no such folder, but each trial does
    env = {**os.environ, "R2E_RELEASE_SCRATCH": str(tmp_path / "scratch")}
    write_folder(
        rebuilt.folder / "tasks", {"new": plain_task(instruction="Greet the user in /tmp/greeting.")}
    )
    rebuilt.configure(validate={"retries": 0})
    assert "on_infrastructure" in rebuilt.build(status=3, env=env).stderr
    rebuilt.configure(validate={"on_infrastructure": "exclude"})
    rebuilt.build(env=env)
    assert rebuilt.decisions()["new"]["reason"] == "infrastructure"
    rebuilt.build()
    assert rebuilt.decisions()["new"]["decision"] == "retained"
