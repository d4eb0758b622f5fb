import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from r2e_release.cli.main import main
from r2e_release.release.read.differences import diff_releases
from r2e_release.release.read.release import open_release
from r2e_release.release.read.release_checks import SCHEMAS, verify
from r2e_release.runtime.base.files import (
    read_json,
    read_jsonl,
    sha256_file,
    write_bytes,
    write_json,
    write_jsonl,
)
from r2e_release.runtime.materialize.checksums import check_checksums, write_checksums
from r2e_release.runtime.materialize.materializer import materialize
from r2e_release.runtime.model import layout
from r2e_release.schemas import validator

FORMAT_1 = Path(__file__).parents[2] / "compatibility" / "format-1" / "release"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def reseal(release):
    """As someone would who edits a release by hand."""
    manifest = read_json(release / layout.MANIFEST)
    manifest["digests"] = {path: sha256_file(release / path) for path in manifest["digests"]}
    write_json(release / layout.MANIFEST, manifest)
    write_checksums(release)


def test_what_the_documented_usage_leaves_is_no_extra(copy):
    materialize(copy, copy / "some/where")
    for path in (
        ".gitattributes",
        ".cache/huggingface/download/README.md.metadata",
        "jobs/2026-01-01__10-00-00/result.json",
        "runs/first/job.log",
        "runs/first/config.json",
        "r2e_release/__pycache__/x.pyc",
    ):
        write_bytes(copy / path, b"")
    done = command("verify", copy)
    assert (done.exit_code, done.stdout[:3]) == (0, "OK:")


def test_every_missing_changed_and_extra_file_is_named(copy):
    sif = next((copy / "sif-images").iterdir())
    sif.write_bytes(sif.read_bytes()[:-1] + b"x")
    (copy / "README.md").unlink()
    (copy / layout.TRIALS).unlink()
    (copy / "manifests/mine.jsonl").touch()
    (copy / "link").symlink_to("manifests")
    done = command("verify", copy, "--json")
    assert done.exit_code == 1
    assert [(problem["kind"], problem["path"]) for problem in json.loads(done.stdout)["problems"]] == [
        ("missing", "README.md"),
        ("extra", "link"),
        ("extra", "manifests/mine.jsonl"),
        ("changed", f"sif-images/{sif.name}"),
        ("missing", layout.TRIALS),
    ]
    assert "missing: README.md\n" in command("verify", copy).stdout


@pytest.mark.parametrize("path", [layout.MANIFEST, layout.CHECKSUMS])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{ half")])
def test_the_loss_of_an_index_is_a_problem_like_any_other(copy, path, damage):
    damage(copy / path)
    assert [problem.path for problem in verify(copy)] == [path]


def test_a_rewritten_checksum_list_hides_nothing(copy):
    sif = next((copy / "sif-images").iterdir())
    sif.unlink()
    (copy / layout.CONFIGURATION).write_text("name: other\n")
    write_checksums(copy)
    expected = [("changed", layout.CONFIGURATION), ("missing", f"sif-images/{sif.name}")]
    assert [(problem.kind, problem.path) for problem in verify(copy)] == expected


@pytest.mark.parametrize(
    ("path", "task_id", "change", "message"),
    [
        (layout.DECISIONS, "broken", {"reason": "bad-luck"}, "line 2: $.reason: 'bad-luck' is not one of"),
        (layout.DECISIONS, "broken", {"reason": None}, "the reason does not fit the decision: broken"),
        (layout.DECISIONS, "broken", {"decision": "retained", "reason": None}, "but with no route"),
        (layout.DECISIONS, "broken", {"task_id": "zz"}, "out of order: calc-1"),
        (layout.DECISIONS, "a-unlucky", None, "the decisions count"),
        (layout.ROUTING, "plain", {"sif_image": f"{'0' * 16}--build_{'0' * 16}.sif"}, "no such image"),
        (layout.ROUTING, "plain", {"wheels": [f"{'0' * 16}/x.whl"]}, "no such wheel"),
        (
            layout.ROUTING,
            "plain",
            {"sha256": "0" * 64},
            "tasks.tar.gz (not the task that was validated: plain",
        ),
        (
            layout.ROUTING,
            "plain",
            {"sha256": "0" * 64},
            "tasks.parquet (not the task that was validated: plain",
        ),
        (layout.ROUTING, "plain", {"repository": "x/y"}, "columns differ from the manifests: plain"),
        (layout.ROUTING, "calc-1", {"task_id": "broken"}, "no task of this repository or image"),
        (layout.TRIALS, "plain", {"rewards": {"reward": 1}}, "retained against its nop trials"),
        (layout.TRIALS, "plain", {"reward": "1"}, "$.reward: '1' is not of type"),
        (layout.TRIALS, "plain", None, "retained against its oracle trials"),
        ("manifests/clean.jsonl", "plain", {"task_id": "broken"}, "not retained: broken"),
    ],
)
def test_manifests_that_are_invalid_or_disagree_are_caught(copy, path, task_id, change, message):
    rows = [row for row in read_jsonl(copy / path) if change or row["task_id"] != task_id]
    write_jsonl(copy / path, [row | change if row["task_id"] == task_id else row for row in rows])
    reseal(copy)
    assert message in "\n".join(map(str, verify(copy)))


def test_an_archive_that_leaves_its_folder_is_invalid(copy):
    with tarfile.open(copy / layout.TASKS_ARCHIVE, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("tasks/plain/../../x"))
    reseal(copy)
    assert "is in no task's folder" in str(*verify(copy))


@pytest.mark.parametrize("name", [*SCHEMAS.values(), "subset", "grading"])
def test_schemas_are_valid_and_constrain_each_key_by_itself(name):
    schema = validator(name).schema
    Draft202012Validator.check_schema(schema)
    assert schema.keys() <= {"$schema", "$defs", "title", "type", "required", "properties"}


def test_checksums_agree_with_sha256sum_on_odd_names_and_survive_crlf(tmp_path):
    for name in ("a b", "back\\slash", "new\nline", "é", "*star"):
        (tmp_path / name).write_text(name)
    write_checksums(tmp_path)
    subprocess.run(["sha256sum", "--quiet", "--strict", "-c", "SHA256SUMS"], cwd=tmp_path, check=True)
    sums = tmp_path / "SHA256SUMS"
    sums.write_bytes(b"\xef\xbb\xbf" + sums.read_bytes().replace(b"\n", b"\r\n"))
    assert check_checksums(tmp_path) == []
    sums.write_text(f"{'0' * 64}  ../outside\n")
    assert "outside the folder" in str(*check_checksums(tmp_path))


def test_what_is_no_release_is_wrong_input(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        done = command("verify", path)
        assert done.exit_code == 2 and "is not a release" in done.stderr


def test_a_newer_format_is_refused_plainly(copy):
    write_json(copy / layout.MANIFEST, {"format": "r2e-release", "format_version": 99})
    for arguments in (["verify", copy], ["diff", copy, copy]):
        done = command(*arguments)
        assert done.exit_code == 2 and "format version 99" in done.stderr and "Upgrade" in done.stderr


def test_format_1_still_opens(release, tmp_path):
    """The fixture holds the manifests of a release as version 0.1.0 wrote them. Never write it again."""
    old = open_release(shutil.copytree(FORMAT_1, tmp_path / "old"))
    assert [(d.task_id, d.reason) for d in old.decisions()] == [("bad", "nop-passed"), ("good", None)]
    (route,) = old.routes("x86_64")
    assert (route.task.task_id, route.task.settings.steps[0].verifier.timeout_sec) == ("good", 600)
    assert [trial.rewards for trial in old.trials("good")] == [{"reward": 1}, {"reward": 0}]
    assert (old.subset("clean"), old.profiles["x86_64"][0].version) == (("good",), "1.4.5")
    assert [task.task_id for task in diff_releases(old, open_release(release)).lost] == ["good"]
    for path, name in SCHEMAS.items():
        for document in old.rows(path) if path.endswith(".jsonl") else [old.document(path)]:
            validator(name).validate(document)
