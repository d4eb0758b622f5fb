"""A real Slurm, with a login node and a compute node in network namespaces of their own."""

import json
import os
import re
import subprocess
import sys

import pytest

from devkit.builds import COMMAND, cli, make_project
from devkit.slurm import LOGIN, OUTSIDE, serve_slurm, wait_for
from devkit.tasks import plain_task, write_folder
from r2e_release.runtime.base.files import read_json, read_jsonl

pytestmark = pytest.mark.system

SETTINGS = {"partition": "batch", "time": "10:00", "cpus": 1, "memory": "1.5G", "max_queued": 3}
#: Like many login nodes, this one cannot start a sandbox. Its jobs can.
NO_SANDBOX = {**os.environ, "R2E_RELEASE_APPTAINER": "/nonexistent"}
SETUP = ["unset R2E_RELEASE_APPTAINER", f"export PATH={os.environ['PATH']}"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with serve_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def journals(project):
    return {
        path: json.loads(path.read_text())["trials"]
        for path in project.work.glob("trials/journals/[!.]*.json")
    }


def test_a_cancelled_array_task_and_a_killed_submitter_change_no_decision(
    cluster, small_project, built, outcome
):
    project, gate = small_project, small_project.folder / "gate"
    project.configure(slurm={**SETTINGS, "setup": SETUP})
    project.build("--executor", "slurm", "--until", "wheelhouse", prefix=cluster.login, env=NO_SANDBOX)
    # From here on, a worker freezes after its first finished trial, until the gate opens.
    freeze = (
        f'(cd "{project.work}"; [ -e "{gate}" ] && exit; '
        "until ls trials/journals/*.json >/dev/null 2>&1; do sleep 0.05; done; "
        f'kill -STOP $$; touch "frozen-$$"; until [ -e "{gate}" ]; do sleep 0.1; done; kill -CONT $$) &'
    )
    project.configure(slurm={"setup": [*SETUP, freeze]})
    command = [*cluster.login, *COMMAND, "build", project.config, "--out", project.out, "--executor", "slurm"]
    with subprocess.Popen(command, env=NO_SANDBOX, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: len(list(project.work.glob("frozen-*"))) == 2, "both array tasks of the pilot")
        first.kill()
    running, finished = cluster.running(), journals(project)
    status = json.loads(cli("status", "--work", project.work, "--json", prefix=cluster.login).stdout)
    assert status["slurm"] == {"running": 2}
    submissions = len(list(project.work.glob("slurm/*/job.sh")))

    with subprocess.Popen(command, env=NO_SANDBOX, stderr=subprocess.PIPE, text=True) as second:
        assert any("following 2 array tasks" in line for line in second.stderr)
        cli("status", "--work", project.work)  # time for a second submission, if it were to make one
        assert len(list(project.work.glob("slurm/*/job.sh"))) == submissions
        cluster.run("scancel", running[0])
        assert any("1 job unfinished" in line for line in second.stderr)
        gate.touch()
        log = second.communicate()[1]
    assert second.returncode == 0, log
    assert outcome(project) == outcome(built)
    assert any(finished.values())
    for path, trials in finished.items():  # equal to the timings, so not repeated
        assert journals(project)[path][: len(trials)] == trials
    script = next(project.work.glob("slurm/*/job.sh")).read_text()
    assert "#SBATCH --time=10:00\n#SBATCH --cpus-per-task=1\n#SBATCH --mem=1536M\n" in script
    arrays = [len(list(folder.glob("*.log"))) for folder in project.work.glob("slurm/*-images-*")]
    assert sorted(arrays) == [1, 2]  # three images, where an array holds two


@pytest.fixture
def outside(cluster, tmp_path):
    """The URL of the word hello, on a server that only the login node reaches."""
    (tmp_path / "www").mkdir()
    (tmp_path / "www" / "word").write_text("hello\n")
    serve = [*cluster.login, sys.executable, "-um", "http.server", "--bind", OUTSIDE, "-d", tmp_path / "www"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert b"Serving" in server.stdout.readline()
            yield f"http://{OUTSIDE}:8000/word"
        finally:
            server.kill()


def test_downloads_are_recorded_through_the_relay(cluster, outside, tmp_path):
    project = make_project(tmp_path, {"t": plain_task(solve=f"wget -O /tmp/greeting {outside}")}, base="tiny")
    downloads = {"record": True, "allow": [f"{OUTSIDE}:8000"]}
    project.configure(slurm={**SETTINGS, "setup": SETUP}, validate={"retries": 0}, downloads=downloads)
    flags = ("--executor", "slurm", "--until", "validate")
    said = project.build(*flags, prefix=cluster.login, env=NO_SANDBOX, status=3).stderr
    assert f"cannot record from {OUTSIDE}:8000" in said
    project.configure(slurm={"relay": {"listen": LOGIN, "allow": ["other.test"]}})
    project.build(*flags, prefix=cluster.login, env=NO_SANDBOX)
    assert project.decisions()["t"]["decision"] == "retained"
    assert LOGIN not in (project.folder / "release.lock.json").read_text()


def test_jobs_reach_the_network_only_through_the_relay(cluster, outside, tmp_path):
    dockerfile = f"FROM python:3.11-bookworm\nRUN wget -O /word {outside}\n"
    project = make_project(
        tmp_path, {"t": plain_task(dockerfile=dockerfile, solve="cp /word /tmp/greeting")}, base="tiny"
    )
    project.configure(slurm={**SETTINGS, "setup": SETUP}, validate={"retries": 0})

    def build(*flags, status):
        return project.build(
            "--executor", "slurm", *flags, prefix=cluster.login, env=NO_SANDBOX, status=status
        )

    assert "unreachable" in build(status=3).stderr
    project.configure(slurm={"relay": {"listen": LOGIN, "allow": [f"{OUTSIDE}:8001"]}})
    assert f"the relay refused a request for {OUTSIDE}:8000" in build(status=None).stderr
    project.configure(slurm={"relay": {"listen": LOGIN, "allow": [f"{OUTSIDE}:8000"]}})
    build("--retry-failed", status=0)
    assert project.decisions()["t"]["decision"] == "retained"
    for path in (
        path for path in project.out.rglob("*") if path.is_file() and "r2e_release" not in path.parts
    ):
        assert LOGIN.encode() not in path.read_bytes(), path


def test_a_whole_node_is_filled_and_no_variable_beats_the_configuration(cluster, tmp_path):
    cluster.run("scontrol", "create", "PartitionName=whole", "Nodes=node", "OverSubscribe=EXCLUSIVE")
    tasks = {str(n): plain_task(dockerfile=f"FROM python:3.11-bookworm\nENV N={n}\n") for n in range(3)}
    project = make_project(tmp_path, tasks, base="tiny")
    record = f'scontrol show job "$SLURM_JOB_ID" >>"{tmp_path}/jobs"'
    settings = {"partition": "whole", "time": "10:00", "memory": "1G", "options": ["--comment='a b' # c"]}
    project.configure(slurm={**settings, "setup": [*SETUP, record]})
    variables = {
        "SBATCH_PARTITION": "batch",
        "SBATCH_TIMELIMIT": "1",
        "SBATCH_MEM_PER_CPU": "1",
        "SBATCH_REQUEUE": "1",
        "SBATCH_ARRAY_INX": "0-1",
        "SBATCH_OUTPUT": str(tmp_path / "elsewhere"),
        "SBATCH_ERROR": str(tmp_path / "elsewhere"),
        "SBATCH_ACCOUNT": "mine",
    }
    flags = ("--executor", "slurm", "--until", "images")
    done = project.build(*flags, prefix=cluster.login, env=NO_SANDBOX | variables)
    assert "3 jobs in 1 array tasks" in done.stderr
    assert "sbatch reads SBATCH_ACCOUNT" in done.stderr
    job = (tmp_path / "jobs").read_text()
    wanted = "Partition=whole NumCPUs=4 TimeLimit=00:10:00 MinMemoryNode=1G Requeue=0 Account=mine"
    assert set(wanted.split()) <= set(job.split())
    assert "Comment=a b" in job and "ArrayTaskId" not in job
    assert not (tmp_path / "elsewhere").exists()


def test_revalidate_runs_as_an_array(cluster, rebuilt, tmp_path):
    rebuilt.configure(slurm={**SETTINGS, "setup": SETUP})
    flags = ["--out", tmp_path / "site", "--executor", "slurm", "--config", rebuilt.config]
    done = cli("revalidate", rebuilt.out, *flags, prefix=cluster.login, env=NO_SANDBOX)
    assert re.search(r"submitted job \d+", done.stderr)
    assert (
        sorted(row["reward"] for row in read_jsonl(tmp_path / "site" / "trials.jsonl")) == [0] * 3 + [1] * 3
    )


@pytest.mark.parametrize(
    ("slurm", "status", "words"),
    [
        ({"partition": "nonesuch"}, 2, "invalid partition"),
        ({"setup": ["module-that-is-missing"]}, 3, "module-that-is-missing: command not found"),
        ({"setup": []}, 3, "on the compute node"),
    ],
)
def test_a_site_that_cannot_run_our_jobs_gets_one_clear_message(cluster, rebuilt, slurm, status, words):
    write_folder(
        rebuilt.folder / "tasks", {"new": plain_task(instruction="Greet the user in /tmp/greeting.")}
    )
    rebuilt.configure(slurm={**SETTINGS, **slurm})
    done = rebuilt.build("--executor", "slurm", prefix=cluster.login, env=NO_SANDBOX, status=status)
    assert words in done.stderr.partition("error:")[2]


@pytest.mark.slow
def test_nodes_build_a_common_beginning_once(cluster, tmp_path):
    common = "FROM python:3.11-bookworm\nRUN sleep 2; head -c 32 /dev/urandom > /id\n"
    tasks = {str(n): plain_task(dockerfile=f"{common}RUN touch /{n}\n") for n in range(3)}
    project = make_project(tmp_path, tasks, base="tiny", images={"layout": "layered"})
    project.configure(slurm={**SETTINGS, "setup": SETUP}, validate={"audits": False})
    project.build("--executor", "slurm", prefix=cluster.login, env=NO_SANDBOX)
    stacks = [image["parts"] for image in read_json(project.out / "dataset_manifest.json")["images"]]
    assert [len({str(part) for part in level}) for level in zip(*stacks, strict=True)] == [1, 1, 3]
