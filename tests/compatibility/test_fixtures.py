"""What version 0.1.0 wrote, from the files under format-1. Never write them again."""

from pathlib import Path

import pytest

from devkit.builds import cli
from devkit.options import command_options
from r2e_release.pipeline.work.lock import read_lock
from r2e_release.runtime.base.files import read_json
from r2e_release.tasks.source_options import SourceOptions

FORMAT_1 = Path(__file__).with_name("format-1")


def test_the_lock_opens():
    lock = read_lock(FORMAT_1 / "release.lock.json")
    assert lock.source_pin(SourceOptions(path=Path("tasks.parquet"))).kind == "parquet"
    assert lock.bases["x86_64 python:3.11-bookworm"].pin.kind == "tar"
    (found,) = map(lock.wheel_set, lock.wheels)
    assert found.wheels == (found.pins[0].path,)


@pytest.mark.parametrize(("command", "before"), read_json(FORMAT_1 / "options.json").items())
def test_every_option_stays_and_no_new_one_is_required(command, before):
    now = {flag: set(words.split()) for flag, words in command_options()[command].items()}
    for flag, words in before.items():
        allowed = now[flag] | ({"required"} if "value" in now[flag] else set())  # it may become optional
        assert set(words.split()) <= allowed, flag
    assert [flag for flag in now.keys() - before.keys() if "required" in now[flag]] == []


def test_exit_statuses(tmp_path):
    (tmp_path / "tasks" / "broken").mkdir(parents=True)
    (tmp_path / "tasks" / "broken" / "task.toml").touch()
    (tmp_path / "release.yaml").write_text("name: test\nsource: {path: tasks}\n")
    cli("--version", status=0)
    cli("build", "release.yaml", "--until", "select", "--locked", cwd=tmp_path, status=1)
    cli("build", "release.yaml", "--no-such-flag", cwd=tmp_path, status=2)
    cli("verify", "nowhere", cwd=tmp_path, status=2)
    cli("doctor", env={"PATH": str(tmp_path), "HOME": str(tmp_path)}, status=3)
