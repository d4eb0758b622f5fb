import re
import tomllib
from pathlib import Path

import pytest

import r2e_release
from devkit.tasks import plain_task, r2e_task, write_folder
from r2e_release.pipeline.config.config import parse_config
from r2e_release.pipeline.stages.task_plans import plan
from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.tasks.formats import read_facts
from r2e_release.tasks.formats.task_reader import read_repository
from r2e_release.tasks.sources import folders

NAMES = re.compile(
    r"test_info|r2e_tests|patched_files|deleted_files|expected_output_json|github_repo|trusted_test_paths"
    r"|metadata\\?\.json|tests/config\\?\.json|issue_description"
)


def test_only_the_formats_know_their_file_names():
    root = Path(r2e_release.__file__).parent
    knowing = {path.parent for path in root.rglob("*.py") if NAMES.search(path.read_text())}
    assert knowing == {root / "tasks" / "formats"}


def test_an_r2e_task_gives_one_record_of_facts():
    expected = {"test_a": "PASSED", "test_b": "FAILED"}
    files = r2e_task("a/b", "0" * 40, patched={"m.py": "x"}, tests={"test_1.py": "y"}, expected=expected)
    facts = read_facts(files)
    assert {(claim.repository, claim.commit) for claim in facts.claims} == {("a/b", "0" * 40)}
    assert {"test_1.py", "test_info.json"} <= {Path(path).name for path in facts.hidden_tests}
    assert facts.expected_failures == ("test_b",)
    assert "pip install" in "".join(setup(files, "a/b") for setup in facts.setups)


def test_selection_sees_a_repository_in_task_toml_however_it_is_written():
    def named(toml):
        return read_repository({**plain_task(), "task.toml": TaskFile(toml)})

    assert named(b'[Metadata]\nRepository = "a/b"') == "a/b"
    assert named(b'[metadata]\n"\\u0072epository" = "a/b"') == "a/b"
    assert named('[metadata]\nrepository = "a/b"'.encode("utf-16")) == "a/b"
    assert named(b"[metadata]\nother = 1") is None
    for toml in (b"metadata = 1", b"[[metadata]]"):
        with pytest.raises(TaskError, match="must be a table"):
            named(toml)


def test_a_plan_reads_and_parses_each_task_once(tmp_path, monkeypatch):
    task = r2e_task("a/b", "0" * 40, patched={"m.py": "x"}, tests={"test_1.py": "y"})
    write_folder(tmp_path / "tasks", dict.fromkeys("xyz", task))
    for path in tmp_path.glob("tasks/*/task.toml"):
        path.write_text(f"# {path}\n{path.read_text()}")
    calls = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda argument: calls.append(name) or real(argument))

    count(folders, "read_task_folder")
    count(tomllib, "loads")
    decisions, *_ = plan(parse_config("name: x\nsource: {path: tasks}\n", tmp_path / "release.yaml"))
    assert [decision.decision for decision in decisions] == ["selected"] * 3
    assert calls == ["read_task_folder", "loads"] * 3
