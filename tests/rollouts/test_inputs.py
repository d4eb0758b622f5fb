import io
import json
import shutil
import tarfile

import pytest
from harbor.models.trial.error_policy import ERROR_POLICIES, policy_for

from devkit.rollouts import census, counts, cut, generate_run, rollouts, write_flat, write_trial
from r2e_release.rollouts import trees
from r2e_release.rollouts.policy import AGENT_GAVE_OUT, INVALID_REWARD
from r2e_release.schemas import validator


def test_the_error_policy_is_harbors():
    assert {name for name, policy in ERROR_POLICIES.items() if not policy.has_valid_reward} == INVALID_REWARD
    assert all(policy_for(name).has_valid_reward for name in (*AGENT_GAVE_OUT, "NeverHeardOfError"))


def raised(name, **fields):
    return {"exception_info": {"exception_type": name, **fields}}


@pytest.mark.parametrize(
    ("reward", "changes", "solved", "errors"),
    [
        (1, {}, 1, 0),
        (0.99, {}, 0, 0),
        ({"accuracy": 1}, {}, 1, 0),
        ({"reward": 0, "style": 1}, {}, 0, 0),
        (1, raised("AgentTimeoutError"), 1, 0),
        (None, raised("AgentTimeoutError"), 0, 0),
        (None, raised("ContextLengthExceededError"), 0, 0),
        (1, raised("ApiRateLimitError"), 0, 1),
        (0, raised("ApiRateLimitError"), 0, 1),
        (None, raised("RewardFileNotFoundError"), 0, 1),
        (None, raised("RuntimeError"), 0, 1),
        (None, {}, 0, 1),
        (float("nan"), {}, 0, 1),
        (1, raised("ApiError", policy_override={"has_valid_reward": True}), 1, 0),
        (1, raised("NewError", policy={"has_valid_reward": False}), 0, 1),
        (1, {"step_results": [{}, raised("VerifierTimeoutError")]}, 0, 1),
    ],
)
def test_a_trial_is_solved_unsolved_or_an_error(tmp_path, reward, changes, solved, errors):
    write_trial(tmp_path, "t", reward, **changes)
    class_ = "unscored" if errors else "always-solved" if solved else "never-solved"
    assert counts(census(tmp_path)) == {"t": (1, solved, errors, class_)}


@pytest.mark.parametrize(
    ("reward", "info", "expected"),
    [
        (True, {}, (1, 0)),
        ("1.0", {}, (1, 0)),
        (None, {}, (0, 0)),
        ({"reward": None}, {}, (0, 0)),
        ("n/a", {}, (0, 1)),
        (None, {"exit_status": "Submitted", "submission": "\n"}, (0, 0)),
        (None, {"exit_status": "LimitsExceeded", "submission": "+x"}, (0, 0)),
        (None, {"exit_status": "Submitted", "submission": "+x"}, (0, 1)),
        (0, {"exit_status": "RateLimitError"}, (0, 1)),
    ],
)
def test_a_flat_rollout_is_solved_unsolved_or_an_error(tmp_path, reward, info, expected):
    write_flat(tmp_path, "a__b_rewards_12", 3, reward, info=info)
    assert counts(census(tmp_path))["a__b_rewards_12"][:3] == (1, *expected)


def test_a_task_is_named_by_its_folder(tmp_path):
    write_trial(tmp_path, "folder", 1, task_name="org/other")
    assert list(census(tmp_path)["tasks"]) == ["folder"]


def test_the_reward_key_is_named_by_the_user(tmp_path):
    write_flat(tmp_path, "t", 0, {"resolved": True, "tests": {"share": 0.5}})
    assert "resolved, tests" in rollouts("census", tmp_path, status=2).stderr
    assert census(tmp_path, "--reward-key", "resolved")["totals"]["solved"] == 1
    assert census(tmp_path, "--reward-key", "tests.share")["totals"]["unsolved"] == 1
    assert census(tmp_path, "--reward-key", "tests.share", "--solved-at", 0.5)["totals"]["solved"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_are_read_as_people_save_them(tmp_path, encoding):
    (tmp_path / "t_0.json").write_text('{"model": "café",\r\n"loss": NaN}', encoding)
    (tmp_path / "t_0_rewards.json").write_text('{"reward": 1}\r\n', encoding)
    (tmp_path / "._t_0.json").write_bytes(b"\0\5\26\7")
    document = census(tmp_path)
    assert counts(document) == {"t": (1, 1, 0, "always-solved")}
    assert list(document["splits"]["all"]["by"]["model"]) == ["café"]


def test_damaged_files_are_reported_and_count_as_errors(tmp_path):
    long_name = "a-task-whose-name-is-longer-than-harbor-keeps"
    cut(write_trial(tmp_path / "job", long_name, 1) / "result.json")
    cut(write_trial(tmp_path / "job", "b", 1) / "agent/trajectory.json")
    (write_trial(tmp_path / "job", "c", 1) / "result.json").unlink()
    (write_trial(tmp_path / "job", "d", 1) / "result.json").write_text("[]")
    (tmp_path / "job/result.json").write_text('{"id": "1", "n_total_trials": 4, "sta')
    cut(write_flat(tmp_path / "flat", "e", 0, 1))
    write_flat(tmp_path / "flat", "f", 0, 1).with_name("f_0_rewards.json").write_text("")
    result = rollouts("census", tmp_path / "job", tmp_path / "flat", "--json")
    document = json.loads(result.stdout)
    assert counts(document) == dict.fromkeys([long_name, *"bcdef"], (1, 0, 1, "unscored"))
    assert document["error_causes"] == {"damaged-file": 5, "interrupted": 1}
    assert "flat/e_0.json: truncated" in result.stderr
    assert document["splits"]["all"]["rate"]["pass_at"] == []
    validator("census").validate(document)


def test_a_trial_seen_twice_counts_once_and_the_whole_copy_wins(tmp_path):
    names = [write_trial(tmp_path / "job", "t", reward).name for reward in (1, 1, 0)]
    shutil.copytree(tmp_path / "job", tmp_path / "early")
    cut(tmp_path / "early" / names[0] / "result.json")
    cut(tmp_path / "early" / names[1] / "agent/trajectory.json")
    write_trial(tmp_path / "restart", "t", 0)
    document = census(tmp_path / "early", tmp_path / "job", tmp_path / "restart", tmp_path / "job" / names[2])
    assert counts(document) == {"t": (4, 2, 0, "mixed")}
    assert (document["totals"]["repeats"], document["damaged"]) == (4, [])


def test_a_regrade_replaces_the_trial_that_it_grades(tmp_path):
    first = json.loads((write_trial(tmp_path / "job", "t", 0) / "result.json").read_text())
    write_trial(tmp_path / "regrade", "t", 1, config={"source_trial": {"trial_id": first["id"]}})
    assert counts(census(tmp_path)) == {"t": (1, 1, 0, "always-solved")}


def test_a_restart_may_reuse_sample_numbers(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for task in ("copied", "cut", "graded-later"):
        write_flat(second, task, 0, 1)
    write_flat(first, "copied", 0, 1)
    cut(write_flat(first, "cut", 0))
    write_flat(first, "graded-later", 0)
    write_flat(first, "rerun", 0, 0, seed=1)
    write_flat(second, "rerun", 0, 1, seed=2)
    write_flat(first, "apart", 0)
    write_flat(second, "apart", 0, 1).unlink()
    once = dict.fromkeys(("copied", "cut", "graded-later", "apart"), (1, 1, 0, "always-solved"))
    assert (
        counts(census(first, second)) == counts(census(second, first)) == once | {"rerun": (2, 1, 0, "mixed")}
    )


@pytest.mark.parametrize("compression", ["", "gz", "xz", "bz2", "zst"])
def test_an_archive_reads_like_its_folder(tmp_path, compression):
    run = tmp_path / "run"
    write_trial(run / "job", "h", 1)
    for sample in range(3):
        write_flat(run / "flat", "f_1", sample, sample % 2)
    path = tmp_path / "archive"
    with tarfile.open(path, "w:" + compression.replace("zst", "")) as archive:
        for file in sorted(run.rglob("*.json"), key=lambda file: "rewards" in file.name):
            archive.add(file, f"./{file.relative_to(tmp_path)}")
    if compression == "zst":
        path.write_bytes(trees.zstd.compress(path.read_bytes()))
    document = census(path)
    assert counts(document) == {"f_1": (3, 1, 0, "mixed"), "h": (1, 1, 0, "always-solved")}
    assert document["damaged"] == []
    assert counts(census(path, run)) == counts(document)


@pytest.mark.parametrize(("length", "errors"), [(2048, 0), (2048 + 100, 0), (2048 + 515, 1)])
def test_a_truncated_archive_gives_what_it_holds(tmp_path, length, errors):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name in ("a_0.json", "a_0_rewards.json", "b_0.json"):
            member = tarfile.TarInfo(name)
            member.size = 13
            archive.addfile(member, io.BytesIO(b'{"reward": 1}'))
    (tmp_path / "cut.tar").write_bytes(stream.getvalue()[:length])
    document = census(tmp_path / "cut.tar")
    assert (document["totals"]["solved"], document["totals"]["errors"]) == (1, errors)
    assert "truncated" in document["damaged"][0]["problem"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_flat(tmp_path / "elsewhere", "t", 0, 1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "run")
    totals = census(tmp_path / "run")["totals"]
    assert (totals["solved"], totals["repeats"]) == (1, 0)


def test_a_file_past_the_limit_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_FILE_BYTES", 1000)
    write_flat(tmp_path, "t", 0, 1, padding="x" * 1000)
    assert "larger than the limit" in census(tmp_path)["damaged"][0]["problem"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no such file or folder"),
        (["empty"], "found no rollouts"),
        (["notes.txt"], "neither a folder nor a readable tar"),
        ([], "at least one"),
        (["run", "--split", "train"], "NAME=FILE"),
        (["run", "--split", "unclaimed=notes.txt"], "is taken"),
        (["run", "--tasks", "nowhere"], "cannot read the task list"),
        (["run", "--release", "empty"], "is not a release"),
        (["run", "--training-log", "notes.txt"], "no usable `rollout N:` marker"),
        (["run", "--timezone", "Mars"], "is unknown"),
        (["run", "--out", "notes.txt"], "is a file"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_flat(tmp_path / "run", "t", 0, 1)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("t\n")
    assert message in rollouts("census", *arguments, status=2).stderr


def test_a_large_restarted_run_gives_exactly_the_known_counts(tmp_path):
    run = generate_run(tmp_path)
    document = census(*run.folders, "--training-log", run.log, "--timezone", "UTC")
    totals = document["totals"]
    assert (totals["attempts"], totals["rewards"], totals["errors"]) == (23_139, 20_248, 0)
    assert (totals["repeats"], sum(document["unrewarded_causes"].values())) == (139, 23_139 - 20_248)
    expected = {task: (attempts, run.solved[task]) for task, attempts in run.attempts.items()}
    assert {task: found[:2] for task, found in counts(document).items()} == expected
    assert [step["rate"]["attempts"] for step in document["splits"]["all"]["steps"]] == [512] * 45 + [99]
    index = json.loads(rollouts("export", *run.folders, "--out", tmp_path / "out", "--json").stdout)
    assert (index["attempts"], index["rows"]) == (23_139, len(run.solved_early))
    shutil.rmtree(tmp_path)
