"""scripts/demo, and its release in the hands of a user who has no root, no subuid and no network."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import r2e_release
from devkit.builds import cli
from devkit.cache import conda_python
from devkit.demo_source import DOWNLOADER, EXPECTED
from devkit.harbor import exceptions_of, rewards_of, run_harbor, user_environment
from devkit.hub_datasets import load_rows
from devkit.users import as_second_user

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "release"
    env = {**os.environ, "XDG_DATA_HOME": str(out.parent)}  # where it installs Apptainer
    done = subprocess.run(
        [Path(__file__).parents[2] / "scripts" / "demo", out], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return r2e_release.open_release(out), done.stdout


def test_eight_repositories_are_retained_and_each_bad_task_has_its_own_reason(demo):
    release, printed = demo
    decisions = list(release.decisions())
    assert {decision.task_id: decision.reason for decision in decisions} == EXPECTED
    assert len({decision.repository for decision in decisions if decision.decision == "retained"}) == 8
    assert set(release.subset("clean")) == {name for name, reason in EXPECTED.items() if reason is None}
    assert "oracle 8/8, nop 0/8, 0 exceptions" in printed
    assert "Sealed grading, tasks by level: 8 isolated\nCheats were tried on " in printed
    assert ", and earn the reward in 0 tasks\nShared layers: 8 images from 1 base and " in printed
    sizes = re.search(r"(\d+) MiB in all; flat, their bases alone would take (\d+) MiB", printed)
    assert 4 * int(sizes[1]) < int(sizes[2]) <= 8 * int(sizes[1])
    assert f"Recorded downloads, played back offline: {DOWNLOADER}\n" in printed
    cli("verify", release.root)


def test_the_lines_that_it_prints_show_a_loss_a_cheat_and_a_recording(demo):
    release, printed = demo
    explain, cheat = (shlex.split(it)[1:] for it in printed.splitlines() if it.startswith("  r2e-release "))
    assert "bad-oracle-failed: excluded (oracle-failed)" in cli(*explain).stdout
    refused = cli(*cheat, status=1)
    assert (refused.stdout, "left out: /logs/verifier" in refused.stderr) == ("reward: 0\n", True)
    for origin in (release.root, explain[-1]):
        story = cli("explain", DOWNLOADER, "--release", origin).stdout
        assert re.search(r"Recorded downloads for \w+\n  http://\S+/expected.json\n", story)
    assert "what 1 of the tasks fetched over HTTP" in (release.root / "README.md").read_text()


def test_datasets_opens_the_release_through_its_card(demo):
    shown = [row["task_id"] for row in load_rows(demo[0].root)]
    assert shown == sorted(name for name, reason in EXPECTED.items() if reason is None)


def test_a_files_only_copy_smokes_and_runs_in_harbor_offline_for_an_unprivileged_user(demo, shared_folder):
    release, copy = demo[0], shared_folder / "rel"
    for path in (path for path in release.root.rglob("*") if path.is_file()):
        target = copy / path.relative_to(release.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    copy.chmod(0o777)
    env = {**user_environment(shared_folder), "R2E_RELEASE_SCRATCH": str(shared_folder)}
    usage = 'sha256sum -c SHA256SUMS && "$0" scripts/materialize_release.py --runtime-root runtime --smoke'
    command = [*as_second_user(), "sh", "-c", usage, conda_python("3.9")]
    done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "oracle 8/8, nop 0/8" in done.stdout

    for arm in ("oracle", "nop"):
        job = run_harbor(copy / "runtime", shared_folder / arm, "-a", arm, prefix=as_second_user(), env=env)
        validated = {
            t.task_id: t.rewards
            for t in release.trials()
            if t.arm == f"sealed-{arm}" and not EXPECTED[t.task_id]
        }
        assert {name: rewards_of(trial) for name, trial in job.by_task().items()} == validated
        assert list(validated.values()) == [{"reward": int(arm == "oracle")}] * 8
        assert not any(map(exceptions_of, job.trials)), json.dumps(job.trials)
    cli("verify", copy)
