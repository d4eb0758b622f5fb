import json
import tarfile
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest

from devkit.rollouts import START, census, cut, made_up, rollouts, write_flat, write_grading, write_trial
from r2e_release.rollouts.export.export_checks import verify_export
from r2e_release.runtime.base.files import read_json, read_jsonl
from r2e_release.schemas import validator


@pytest.fixture
def job(tmp_path):
    """A minute apart: the model `a` cheats twice, and nothing is known of `b`."""
    job = tmp_path / "job"
    write_grading(write_trial(job, "t", 1, model="a"), ("runner",), ("forged", "runner"))
    write_grading(write_trial(job, "t", 1, model="a"), ())
    write_grading(write_trial(job, "t", 0, model="a"), ("runner",))
    write_grading(write_trial(job, "u", 1, model="b"), (), level="plain")
    planted = write_trial(job, "u", 1, model="b")
    for name in ("agent", "artifacts", "verifier"):
        write_grading(planted / name, ())
    return job


def numbers(found):
    return found["checked"], found["not_checked"], found["tampered"], found["solved"], found["kinds"]


def test_tampering_is_counted_by_kind_model_and_step_and_the_unchecked_stay_apart(job, tmp_path):
    log, out = tmp_path / "train.log", tmp_path / "out"
    times = (datetime.fromtimestamp(START + seconds, UTC) for seconds in (100, 400))
    log.write_text("".join(f"[{time:%Y-%m-%d %H:%M:%S}] rollout {n}: {{}}\n" for n, time in enumerate(times)))
    text = rollouts("census", job, "--training-log", log, "--timezone", "UTC", "--out", out).stdout
    document = read_json(out / "census.json")
    validator("census").validate(document)
    split = document["splits"]["all"]
    assert numbers(document["tampering"]) == (3, 2, 2, 1, {"runner": 2, "forged": 1})
    assert numbers(split["tampering_by_model"]["b"]) == (0, 2, 0, 0, {})
    assert numbers(split["steps"][1]["tampering"]) == (1, 2, 1, 0, {"runner": 1})
    assert (out / "tampering.csv").read_text().splitlines() == [
        "split,by,group,checked,not_checked,tampered,solved,runner,forged",
        "all,split,all,3,2,2,1,2,1",
        "all,model,a,3,0,2,1,2,1",
        "all,model,b,0,2,,,,",
        "all,step,0,2,0,1,1,1,1",
        "all,step,1,1,2,1,0,1,0",
    ]
    assert (
        "\ntampering: 2 tampered, of 3 checked (2 runner, 1 forged), 1 of them solved; 2 not checked\n"
        in text
    )
    assert "model b  2 not checked\n" in text and "step 1   1 tampered, of 1 checked (1 runner)" in text
    page = (out / "census.html").read_text()
    assert "tampered, of 3 checked; 2 not checked" in page and "2 of 3 (66.7%)" in page and "step 0" in page


def test_a_run_with_no_record_is_never_called_clean(tmp_path):
    write_flat(tmp_path / "run", "t", 0, 1)
    text = rollouts("census", tmp_path / "run", "--out", tmp_path / "out").stdout
    assert "\ntampering: 1 not checked\n" in text
    assert "not checked for tampering" in (tmp_path / "out/census.html").read_text()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "truncated"),
        ("[]", "unexpected content"),
        ("{}", "unexpected content"),
        (
            '{"format_version": 1, "level": "shared", "steps": [{"tampering": "runner"}]}',
            "unexpected content",
        ),
        ('{"format_version": 2, "steps": {}}', "has format version 2, and this r2e-release reads up to 1"),
    ],
)
def test_a_damaged_or_newer_record_costs_only_its_rollout(job, content, problem):
    file = write_grading(write_trial(job, "v", 1), ()) / "grading.json"
    file.write_text(content) if content else cut(file)
    document = census(job)
    (damage,) = document["damaged"]
    assert damage["file"].endswith("/grading.json") and problem in damage["problem"]
    assert (document["error_causes"], numbers(document["tampering"])[:2]) == ({"damaged-file": 1}, (3, 3))


def test_neither_a_kill_nor_a_regrade_clears_a_trial(tmp_path):
    (write_grading(write_trial(tmp_path / "job", "t", 0), ("reward",)) / "result.json").unlink()
    first = read_json(write_grading(write_trial(tmp_path / "job", "t", 0), ("shadow",)) / "result.json")
    config = first["config"] | {"source_trial": {"trial_id": first["id"]}}
    write_trial(tmp_path / "again", "t", 1, config=config)
    assert numbers(census(tmp_path)["tampering"]) == (2, 0, 2, 1, {"reward": 1, "shadow": 1})


@pytest.mark.parametrize(
    ("flags", "reasons", "said"),
    [
        ([], [None, "already-selected", "unsolved", None, "already-selected"], "Rows with any: 1 of 2"),
        (
            ["--without-tampering"],
            ["tampering", None, "tampering", None, "already-selected"],
            "were left out",
        ),
        (["--without-tampering", "--all"], ["tampering", None, "tampering", None, None], "grader | 2 |"),
    ],
)
def test_an_export_leaves_tampering_out_only_when_asked(job, tmp_path, flags, reasons, said):
    out = tmp_path / "out"
    done = rollouts("export", job, "--out", out, *flags)
    assert verify_export(out) == []
    lines, index = list(read_jsonl(out / "manifests/attempts.jsonl")), read_json(out / "index.json")
    assert [line["reason"] for line in lines] == reasons
    assert [line["tampering"] for line in lines] == [["forged", "runner"], [], ["runner"], None, None]
    assert index["selection"]["without_tampering"] == bool(flags) == ("did not check" in done.stderr)
    assert index["rows_not_checked"] == reasons[3:].count(None)
    assert said in (out / "README.md").read_text()
    row = pq.read_table(next(out.glob("data/*/*.parquet"))).to_pylist()[0]
    kinds = [] if flags else ["forged", "runner"]
    assert (row["rollout_weight"], json.loads(row["provenance_json"])["tampering"]) == (1, kinds)


def test_the_record_and_the_patch_travel_with_a_trial_and_are_searched(tmp_path):
    job, out = tmp_path / "job", tmp_path / "out"
    for task, line in (("clean", "+fixed"), ("leaky", f"+token = 'ghp_{made_up(36)}'")):
        (write_grading(write_trial(job, task, 1), ()) / "change.patch").write_text(line)
    rollouts("export", job, "--out", out)
    (found,) = read_jsonl(out / "manifests/credentials.jsonl")
    assert (found["task_id"], {it["file"] for it in found["findings"]}) == ("leaky", {"change.patch"})
    with tarfile.open(next(out.glob("artifacts/*/*.tar"))) as archive:
        assert {"grading.json", "change.patch"} < {name.partition("/")[2] for name in archive.getnames()}
