"""Trials in real sandboxes. tests/runtime/harbor/test_parity.py holds the rules that Harbor has too."""

import dataclasses
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from devkit.images import base_image
from devkit.runtimes import make_route
from devkit.tasks import git, make_calculator, plain_task, with_files
from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.base.files import remove, sha256_file
from r2e_release.runtime.model.route import Stores
from r2e_release.runtime.model.sandbox_spec import Access
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.logs import LOG_LIMIT
from r2e_release.runtime.trial.runner import Runner

pytestmark = pytest.mark.system

STAMP = "cat /proc/sys/kernel/random/uuid | tee /stamp"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    with Site.open(scratch) as site:
        yield site
    remove(scratch)


@pytest.fixture
def runner(site, tmp_path):
    (tmp_path / "mirrors").mkdir()
    return Runner(
        site, Stores(base_image()[0], tmp_path / "mirrors", tmp_path / "wheels", tmp_path / "layers")
    )


@pytest.fixture
def calculator(runner, tmp_path):
    project = make_calculator(tmp_path / "calc")
    git(tmp_path, "clone", "-q", "--bare", str(project.path), str(runner.stores.mirrors / "acme/calc.git"))
    return project


def routed(files, **info):
    route = make_route("task", files, base_image()[1])
    return dataclasses.replace(route, task=dataclasses.replace(route.task, **info)), files


def stamp_of(runner, route, files):
    with runner.open(route, files) as session:
        return session.sandbox.read_file("/stamp")


def test_the_oracle_passes_and_nop_does_not(runner):
    task = routed(plain_task(solve="echo hello | tee /tmp/greeting; exit 3", hook="echo ready"))
    oracle, nop = runner.run(*task, "oracle"), runner.run(*task, "nop", 2)
    assert (oracle.outcome, oracle.rewards, nop.rewards) == ("graded", {"reward": 1}, {"reward": 0})
    assert (nop.task_id, nop.arm, nop.attempt) == ("task", "nop", 2)
    assert set(oracle.phases) == {"setup", "start", "agent", "verify", "stop"}
    assert oracle.logs["agent"] == "hello\n[solve.sh exited with status 3]\n"
    assert oracle.logs["setup"] == nop.logs["setup"] == "ready\n"
    assert "/tmp/greeting" in nop.logs["verifier"]


def test_a_flood_of_output_keeps_its_start_and_its_end(runner):
    flood = "echo first; yes | head -c 40000000; echo last"
    trial = runner.run(*routed(plain_task(hook=flood, solve=flood, check=flood)), "oracle")
    assert set(trial.logs) == {"setup", "agent", "verifier"}
    for log in trial.logs.values():
        assert log.startswith("first\n") and log.endswith("last\n") and len(log) < LOG_LIMIT + 100


def test_the_agent_has_the_hooks_files_but_not_its_mirrors_or_processes(runner, calculator):
    hook = (
        "git clone -q /git_mirrors/acme/calc.git /testbed; rm -r /usr/share/perl; (exec -a ghost sleep 99)&"
    )
    with runner.open(*routed(plain_task(hook=hook, extra={"setup_files/notes": "kept"}))) as session:
        run = session.sandbox.exec
        assert run("cat /setup_files/notes; test -f /testbed/setup.py").stdout == b"kept"
        assert run("ls -d /git_mirrors /tests /solution /usr/share/perl").stdout == b""
        assert b"ghost" not in run("cat /proc/[0-9]*/cmdline").stdout
        assert b"mirrors" not in run("cat /proc/self/mountinfo").stdout


def test_no_trial_counts_unless_the_checkout_is_at_the_base_commit(runner, calculator):
    def trial(hook):
        task = routed(
            plain_task(hook=hook), repository="acme/calc", base_commit=calculator.base, checkout="/t"
        )
        return runner.run(*task, "nop")

    clone = "git clone -q /git_mirrors/acme/calc.git /t"
    assert trial(f"{clone}; git -C /t checkout -q {calculator.base}").outcome == "graded"
    at_fix, empty, no_hook = trial(clone), trial("mkdir /t; echo gave up"), trial(None)
    assert {at_fix.outcome, empty.outcome, no_hook.outcome} == {"setup-failed"}
    assert at_fix.detail == f"/t is at {calculator.fix}, not at the base commit {calculator.base}"
    assert empty.logs == {"setup": "gave up\n"}
    assert len(list(runner.stores.layers.glob("*.layer"))) == 1


def test_a_hook_that_fails_or_hangs_is_the_tasks_fault(runner):
    with pytest.raises(TaskError, match="status 4: no such package") as raised:
        runner.open(*routed(plain_task(hook="echo trying; echo no such package >&2; exit 4")))
    assert (raised.value.reason, raised.value.log) == ("setup-failed", "trying\nno such package\n")
    hanging = plain_task(hook="sleep 999", toml="[environment]\nbuild_timeout_sec = 0.3\n")
    trial = runner.run(*routed(hanging), "oracle")
    assert (trial.outcome, trial.detail) == ("timeout", "setup_files/setup.sh did not finish in 0.3 s")


def test_trials_that_start_together_share_one_layer_and_none_of_their_writes(runner):
    task = routed(plain_task(hook=STAMP, solve="echo x >> /stamp", check='[ "$(wc -l < /stamp)" = 2 ]'))
    with ThreadPoolExecutor(4) as pool:
        trials = list(pool.map(lambda attempt: runner.run(*task, "oracle", attempt), range(4)))
    assert [trial.rewards for trial in trials] == [{"reward": 1}] * 4
    assert len({trial.logs["setup"] for trial in trials}) == 1


def test_only_what_can_change_a_layer_prepares_it_again(runner, calculator, tmp_path):
    files = plain_task(hook=STAMP, extra={"setup_files/data": "1"})
    first = stamp_of(runner, *routed(files))
    remove(runner.stores.mirrors / "acme")
    elsewhere = {"tests/extra": "", "solution/extra": "", "instruction.md": "Do another thing."}
    assert stamp_of(runner, *routed(with_files(files, elsewhere), task_id="other")) == first

    route, _ = routed(files)
    sif = shutil.copyfile(runner.stores.images / route.image.file, tmp_path / "rebuilt.sif")
    with sif.open("ab") as stream:
        stream.write(bytes(4096))
    rebuilt = dataclasses.replace(route.image, file=str(sif), sha256=sha256_file(sif))
    stamps = {
        stamp_of(runner, *routed(with_files(files, {"setup_files/data": "2"}))),
        stamp_of(runner, *routed(with_files(files, {"task.toml": "[environment.env]\nA = 'b'\n"}))),
        stamp_of(runner, *routed(with_files(files, {"task.toml": "[environment]\nworkdir = '/srv'\n"}))),
        stamp_of(runner, dataclasses.replace(route, images={"environment": rebuilt}), files),
    }
    assert len(stamps - {first}) == 4


def test_an_evicted_layer_is_made_again_and_one_in_use_is_kept(runner):
    small = Runner(runner.site, runner.stores, layer_limit=0)
    one, two, three = (routed(plain_task(hook=f"{STAMP} # {number}")) for number in range(3))
    with small.open(*one) as session:
        stamp_of(small, *two)
        first = session.sandbox.read_file("/stamp")
        assert stamp_of(small, *one) == first
    stamp_of(small, *three)
    assert stamp_of(small, *one) not in (first, None)


def test_layers_filled_ahead_serve_another_node(runner, tmp_path):
    task = routed(plain_task(hook=STAMP))
    with runner.layer_of(*task) as layer:
        assert layer.parent == runner.stores.layers
    with runner.layer_of(*routed(plain_task())) as nothing:
        assert nothing is None
    with Site.open(tmp_path / "other-node") as site:
        assert stamp_of(Runner(site, runner.stores), *task) == layer.with_suffix(".log").read_bytes()


def test_online_settings_replace_the_offline_ones_and_are_never_cached(runner):
    task = routed(plain_task(hook=f"echo $PIP_INDEX_URL; {STAMP}", check='[ "$PIP_INDEX_URL" = there ]'))
    online = Access(env={"PIP_INDEX_URL": "there"})
    with runner.prepared(*task, access=online) as layer:
        trial = runner.run(*task, "nop", access=online, layer=layer)
    assert (trial.rewards, trial.logs["setup"]) == ({"reward": 1}, layer.log)
    assert layer.log.startswith("there\n")
    assert not runner.stores.layers.exists()
    assert runner.run(*task, "nop").logs["setup"].startswith("file:///wheelhouse")


def test_an_action_replaces_the_agent_and_a_planted_reward_does_not_count(runner):
    def plant(session, step):
        session.sandbox.exec("echo '{\"reward\": 1}' > /logs/verifier/reward.json")

    def greet(session, step):
        session.sandbox.exec("echo hello > /tmp/greeting")

    task = routed(plain_task())
    assert runner.run(*task, "oracle", act=plant).rewards == {"reward": 0}
    assert runner.run(*task, "nop", after_act=greet).rewards == {"reward": 1}


def test_a_planted_reward_counts_through_a_replaced_rm_as_in_harbor(runner):
    def plant(session, step):
        session.sandbox.exec("echo '{\"reward\": 1}' > /logs/verifier/reward.json")
        replace = 'rm=$(command -v rm); rm $rm; echo "#!/bin/sh" > $rm; chmod +x $rm'
        assert session.sandbox.exec(replace).status == 0

    assert runner.run(*routed(plain_task()), "nop", act=plant).rewards == {"reward": 1}


def test_a_killed_sandbox_is_never_a_result(runner, tmp_path):
    with Site.open(tmp_path / "scratch") as site, pytest.raises(InfrastructureError):
        Runner(site, runner.stores).run(*routed(plain_task()), "nop", act=lambda *_: site.close())


FULL_DISK = """
import sys
from pathlib import Path
from devkit.images import base_image
from devkit.runtimes import make_route
from devkit.tasks import plain_task
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.route import Stores
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner

scratch, (images, image) = Path(sys.argv[1]), base_image()
fill = "head -c 99M /dev/zero > /big"
with Site.open(scratch) as site:
    runner = Runner(site, Stores(images, scratch / "none", scratch / "none"))
    for files in (plain_task(hook=f"{fill}; rm /big"), plain_task(solve=fill), plain_task(check=fill)):
        try:
            print(runner.run(make_route("task", files, image), files, "oracle").outcome)
        except InfrastructureError:
            print("fault")
    print(len(list(scratch.glob("layers/*.layer"))), "layers")
"""


def test_a_full_scratch_is_never_a_result(tmp_path):
    base_image()
    small = 'mount -t tmpfs -o size=32m tmpfs "$0" && exec python -c "$1" "$0"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", small, tmp_path, FULL_DISK]
    output = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": os.getcwd()})
    assert output == "fault\nfault\nfault\n0 layers\n"
