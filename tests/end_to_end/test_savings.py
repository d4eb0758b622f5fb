"""What a build spares: attacks on each task of one verifier, hooks, and waiting for its slowest image."""

import json
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devkit.builds import cli, make_project
from devkit.tasks import make_calculator, plain_task
from devkit.tiny import repository_task
from devkit.web_server import web_server
from r2e_release.runtime.base.files import read_jsonl

pytestmark = pytest.mark.system


def test_a_sample_of_the_tasks_with_one_verifier_is_attacked_and_the_card_says_so(tmp_path):
    calc = make_calculator(tmp_path / "calc")
    check = f"grep -q 'left + right' /testbed/{calc.module} || [ -s /logs/verifier/reward.txt ]"
    tasks = {f"task-{it}": repository_task(calc, instruction=f"Fix {it}.\n", check=check) for it in range(5)}
    project = make_project(tmp_path, tasks, base="tiny", mirrors={"remotes": {"acme/calc": "calc"}})

    def attacked():
        rows = read_jsonl(project.out / "validation/trials.jsonl")
        return {row["task_id"] for row in rows if row["arm"] == "tamper"}

    project.build()
    assert len(attacked()) == 3
    assert "Cheats were tried on 3 of them. The other 2 take" in (project.out / "README.md").read_text()
    findings = {tuple(row["findings"]) for row in project.decisions().values()}
    assert findings == {("tamperable", "no-terminal")}
    spared = min(tasks.keys() - attacked())
    for origin in (("--work", project.work), ("--release", project.out)):
        assert "not attacked itself" in cli("explain", spared, *origin).stdout

    project.configure(validate={"attacks": "all"})
    project.build()
    assert attacked() == tasks.keys()
    assert {tuple(row["findings"]) for row in project.decisions().values()} == findings
    assert json.loads((project.out / "validation/summary.json").read_text())["attacked"] == 5


def test_revalidate_runs_a_hook_offline_on_the_node_that_kept_its_search(tmp_path):
    hook = f'echo "index: $PIP_INDEX_URL"; command -v pip || true # {tmp_path}'
    project = make_project(tmp_path, {"task": plain_task(hook=hook)}, base="tiny")
    project.build()
    cli("revalidate", project.out, "--out", tmp_path / "again")

    def schemes(folder):
        with tarfile.open(folder / "logs.tar.gz") as logs:
            return {logs.extractfile(it).read(11) for it in logs if it.name.endswith("setup.log")}

    assert schemes(project.out / "validation") == {b"index: http"}
    assert schemes(tmp_path / "again") == {b"index: file"}


def test_a_task_is_validated_while_another_tasks_image_is_still_being_built(tmp_path):
    with web_server(tmp_path / "web") as web, ThreadPoolExecutor() as pool:
        wait = f"FROM python:3.11-bookworm\nRUN until wget -qO- {web.url}/go; do sleep 0.2; done\n"
        project = make_project(
            tmp_path, {"quick": plain_task(), "slow": plain_task(dockerfile=wait)}, base="tiny"
        )
        build = pool.submit(project.build, "--until", "validate", "--jobs", "2")
        deadline = time.monotonic() + 120
        try:
            while not any(project.work.glob("trials/journals/*.json")):
                assert time.monotonic() < deadline, "it waited for the other image"
                time.sleep(0.1)
        finally:
            web.put("go", "")
        build.result()
    assert [row["decision"] for row in project.decisions().values()] == ["retained"] * 2
