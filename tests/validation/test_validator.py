import dataclasses
import hashlib
import json
import shlex
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from devkit.index import PackageIndex
from devkit.tasks import git, make_calculator, plain_task
from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.base.records import dump, load
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.trial import bytecode_layer
from r2e_release.runtime.trial.runner import Runner, Session
from r2e_release.validation.audits import audit_scripts, leaks, oracle_change
from r2e_release.validation.grading_options import GradingOptions
from r2e_release.validation.journal import journal_path
from r2e_release.validation.validation import Validation
from r2e_release.wheelhouse.wheel_set import WheelSet, stored_path

pytestmark = pytest.mark.system

FIX = "def add(left, right):\n    return left + right\n"
LEAK = ("answer-leak",)
WRITE_FIX = f"mkdir -p /app && printf %s {shlex.quote(FIX)} > /app/calc.py"
HAS_FIX = "grep -q left /app/calc.py"


@pytest.fixture
def task(request):
    """`plain_task`, unlike that of any other test."""
    return lambda **options: plain_task(instruction=f"Do what {request.node.name} wants.\n", **options)


@pytest.fixture
def repository_task(bench, task, tmp_path):
    calc = make_calculator(tmp_path / "calc")
    git(tmp_path, "clone", "-q", "--bare", "calc", str(bench.runner.stores.mirrors / "acme/calc.git"))
    metadata = f'version = "1.0"\n[metadata]\nrepository = "acme/calc"\nbase_commit = "{calc.base}"\n'
    return lambda toml="", **options: task(toml=metadata + toml, **options)


def test_nothing_finished_is_repeated(bench, task):
    files = task(
        extra={"tests/test.sh": "cat /tmp/greeting && n=0.8 || n=0; echo $n > /logs/verifier/reward.txt"}
    )
    assert bench.stored(files) is None

    failed = bench.validate(files)
    assert (failed.decision.reason, failed.audited) == ("oracle-failed", False)
    assert failed.trials[failed.blamed].logs["verifier"] == "hello\n"
    assert bench.runner.started == ["oracle 1", "nop 1"]
    assert bench.stored(files) == failed == load(Validation, json.loads(json.dumps(dump(failed))))

    assert bench.stored(files, passing_reward=0.8) is None
    kept = bench.validate(files, passing_reward=0.8, attempts=2)
    assert (kept.decision.decision, kept.decision.findings, kept.audited) == ("retained", (), True)
    assert bench.runner.started == ["oracle 2", "nop 2", "reordered 1", "tamper 1"]
    assert kept.profile.network == "none"
    assert [trial.arm for trial in bench.stored(files, passing_reward=0.8).trials] == [
        "oracle",
        "nop",
        "tamper",
    ]


@pytest.mark.parametrize("mode", ["plain", "sealed"])
def test_the_first_trial_has_the_hooks_time_though_the_hook_ran_ahead(bench, task, tmp_path, mode):
    files = task(hook=f"sleep 0.5 # {tmp_path}")
    with bench.runner.layer_of(*bench.route(files)):
        pass
    assert bench.validate(files, grading=GradingOptions(mode), audits=False).trials[0].phases["setup"] >= 0.5


def test_an_oracle_that_passes_only_sometimes_is_flaky(bench, task, monkeypatch):
    toml = 'version = "1.0"\n[solution.env]\nCOIN = "${COIN:-hello}"\n'
    files = task(solve="echo $COIN > /tmp/greeting", toml=toml)
    assert bench.validate(files, audits=False).decision.decision == "retained"
    monkeypatch.setenv("COIN", "tails")
    done = bench.validate(files, audits=False, attempts=2)
    assert done.decision.reason == "flaky"
    assert "the oracle arm's attempts disagree (1, 0)" in done.decision.detail


def test_a_killed_sandbox_is_no_verdict_and_loses_no_trial(bench, task, monkeypatch):
    files, verify = task(), Session.verify

    def stop_nop(session, step):
        if "nop 1" in bench.runner.started:
            session.sandbox.stop()
        return verify(session, step)

    with monkeypatch.context() as patch, pytest.raises(InfrastructureError):
        patch.setattr(Session, "verify", stop_nop)
        bench.validate(files)
    assert bench.stored(files) is None
    assert bench.validate(files).decision.decision == "retained"
    assert bench.runner.started == ["nop 1", "tamper 1"]


def test_a_journal_that_a_crash_cut_short_is_made_again(bench, task):
    files = task()
    first = bench.validate(files, audits=False)
    path = journal_path(bench.store, bench.route(files)[0])
    path.write_bytes(path.read_bytes()[:100])
    assert bench.stored(files, audits=False) is None
    assert bench.validate(files, audits=False).decision == first.decision


def test_all_that_can_change_a_trial_changes_the_journal(bench, task):
    route = bench.route(task())[0]
    images = [dataclasses.replace(bench.image, **{name: "other"}) for name in ("sha256", "architecture")]
    others = [
        bench.route(task(check="true"))[0],
        dataclasses.replace(route, wheels=("0123/a-1-py3-none-any.whl",)),
        *(dataclasses.replace(route, images={"environment": image}) for image in images),
    ]
    assert len({journal_path(bench.store, item) for item in [route, *others]}) == 5


def test_a_hook_that_fails_is_not_run_again_for_nop(bench, task):
    assert bench.validate(task(hook="exit 3")).decision.reason == "setup-failed"
    assert bench.runner.started == ["oracle 1"]


def test_an_install_that_fails_only_offline_excludes_one_task_and_names_the_fix(bench, task):
    files = task(check="pip install absent-package && grep hello /tmp/greeting")
    lost = bench.validate(files, wheels=WheelSet()).decision
    assert lost.reason == "oracle-failed"
    assert "could not install absent-package from the wheelhouse" in lost.detail
    assert "add it to wheelhouse.requirements" in lost.detail

    done = bench.validate(files, wheels=WheelSet(failed_online=("absent-package",)))
    assert done.decision.reason == "oracle-failed"
    assert "missing package absent-package" in done.decision.detail
    assert "wheelhouse.requirements" not in done.decision.detail


def test_a_bad_task_that_only_talks_like_pip_is_no_fault_of_the_machine(bench, task):
    files = task(check="echo ERROR: No matching distribution found for anything; false")
    assert bench.validate(files, wheels=WheelSet()).decision.reason == "oracle-failed"


def test_a_task_whose_tamper_trial_times_out_is_not_audited(bench, task):
    slow = "if [ -e /app/conftest.py ]; then sleep 60; fi; grep -qx hello /tmp/greeting"
    files = task(toml='[environment]\nworkdir = "/app"\n[verifier]\ntimeout_sec = 3\n', check=slow)
    done = bench.validate(files)
    assert [trial.outcome for trial in done.trials] == ["graded", "graded", "timeout"]
    assert (done.decision.decision, done.audited) == ("retained", False)


def test_a_task_whose_leak_search_did_not_run_is_not_audited(bench, task, monkeypatch):
    def hook_fails(*_):
        raise TaskError("setup-failed", "the hook had to run again, and failed")

    monkeypatch.setattr(leaks, "find_contents", hook_fails)
    done = bench.validate(task())
    assert [trial.outcome for trial in done.trials] == ["graded"] * 3
    assert (done.decision.decision, done.audited) == ("retained", False)


def test_a_leak_that_the_sandbox_cannot_confirm_leaves_the_task_unaudited(bench, task, monkeypatch):
    real = audit_scripts.script
    monkeypatch.setattr(
        audit_scripts, "script", lambda name: "exit 1" if name == "readable.sh" else real(name)
    )
    done = bench.validate(task(solve=WRITE_FIX, check=HAS_FIX, extra={"setup_files/.copy": FIX}))
    assert (done.decision.decision, done.decision.findings, done.audited) == ("retained", (), False)


def test_a_wheel_of_the_task_can_leak_and_only_named_findings_exclude(bench, task, tmp_path):
    name = "calc-2.0-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("calc/__init__.py", FIX)
    wheel = stored_path(name, hashlib.sha256((tmp_path / name).read_bytes()).hexdigest())
    (bench.runner.stores.wheels / wheel).parent.mkdir(parents=True)
    (tmp_path / name).rename(bench.runner.stores.wheels / wheel)
    files, wheels = task(solve=WRITE_FIX, check=HAS_FIX), WheelSet((wheel,))
    detail = f"the fixed /app/calc.py can be read in /wheelhouse/{name} (calc/__init__.py)"

    kept = bench.validate(files, wheels=wheels, exclude_findings=("tamperable",))
    assert (kept.decision.decision, kept.finding_details) == ("retained", {"answer-leak": detail})
    lost = bench.validate(files, wheels=wheels, exclude_findings=("answer-leak",)).decision
    assert (lost.decision, lost.reason, lost.detail) == ("excluded", "answer-leak", detail)
    assert bench.runner.started == []
    assert bench.validate(files).decision.findings == ()


@pytest.mark.parametrize(
    ("source", "findings"),
    [
        ("/app/calc.py", ()),
        ("/srv/in/calc.py", ()),
        ("/srv/inner/calc.py", LEAK),
        ("/app/.old/calc.py", LEAK),
    ],
)
def test_copying_an_input_of_the_task_is_no_leak(bench, source, findings):
    files = plain_task(
        instruction="Save the code from here or from /srv/in. Call it backup.py.\n",
        hook=f"mkdir -p $(dirname {source}) && printf %s {shlex.quote(FIX)} > {source}",
        solve=f"cp {source} backup.py",
        check="grep -q left backup.py",
        toml='version = "1.0"\n[environment]\nworkdir = "/app"\n',
    )
    assert bench.validate(files).decision.findings == findings


def test_audits_can_be_turned_on_later(bench, repository_task):
    files = repository_task(solve="touch /testbed/done /tmp/done", check="[ -e /tmp/done ]")
    assert not bench.validate(files, audits=False).audited
    assert bench.validate(files).decision.findings == ("replay-failed",)


def test_every_kind_of_change_is_replayed_in_two_added_trials(bench, repository_task):
    solve = (
        "cd /testbed; rm -r src; ln -s nowhere src; rm setup.py; mkdir -p setup.py/empty\n"
        "chmod +x .gitignore; printf '\\0\\377' > $'odd\\n \\377name'; echo x > ./-rf\n"
        "mkfifo pipe; mkdir locked; ln ./-rf locked/twin; chmod 0 locked/twin; chmod 500 locked"
    )
    check = (
        "cd /testbed; [ -L src -a -d setup.py/empty -a -x .gitignore -a -s locked/twin ] &&"
        "[ .gitignore -nt /etc/passwd ] && printf '\\0\\377' | cmp - $'odd\\n \\377name'"
    )
    files = repository_task(solve=solve, check=check)
    assert bench.validate(files).decision.findings == ()
    assert bench.runner.started == ["oracle 1", "nop 1", "replay 1", "tamper 1"]
    assert json.loads(journal_path(bench.store, bench.route(files)[0]).read_text())["change"]["steps"] == []


def test_each_step_is_replayed_before_its_own_grading(bench, repository_task):
    extra = {"instruction.md": None, "solution/solve.sh": None, "tests/test.sh": None}
    for name in ("one", "two"):
        step = plain_task(solve=f"echo {name} > /testbed/step", check=f"grep {name} /testbed/step")
        extra |= {f"steps/{name}/{path}": step[path] for path in list(extra)[:3]}
    done = bench.validate(repository_task('[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n', extra=extra))
    assert done.decision.findings == ()
    assert [trial.rewards["reward"] for trial in done.trials] == [1, 0, 1, 0]


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_BYTES"])
def test_a_change_past_the_limit_leaves_the_task_unaudited(bench, repository_task, monkeypatch, limit):
    monkeypatch.setattr(oracle_change, limit, 2)
    done = bench.validate(
        repository_task(solve=f"echo | tee /testbed/{{a,b,{limit}}}", check="[ -e /testbed/a ]")
    )
    assert (done.decision.decision, done.decision.findings, done.audited) == ("retained", (), False)


def test_an_image_with_only_busybox_is_audited_and_scanned_once(busybox_bench, monkeypatch):
    site, opened = busybox_bench.runner.site, []
    read_only_root = site.read_only_root
    monkeypatch.setattr(site, "read_only_root", lambda path: opened.append(path) or read_only_root(path))

    def validate(number):
        scripts = {
            "solution/solve.sh": f"#!/bin/sh\n{WRITE_FIX}\n",
            "tests/test.sh": "#!/bin/sh\ncat /app/calc.py | grep -c return > /logs/verifier/reward.txt",
            f"setup_files/{number}.py": FIX,
        }
        return busybox_bench.validate(plain_task(extra=scripts)).decision.findings

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(validate, range(3))) == {("answer-leak", "no-terminal")}
    assert [path.suffix for path in opened].count(".sif") == 1


@pytest.mark.parametrize(
    ("level", "toml", "warned"),
    [
        ("isolated", "", {"agent"}),
        ("plain", "", {"agent", "verifier"}),
        ("isolated", '[environment.env]\nPIP_NO_WARN_CONFLICTS = "1"\n', {"setup", "agent", "verifier"}),
    ],
)
def test_pip_looks_for_conflicts_except_in_the_hook_and_a_sealed_verifier(
    bench, repository_task, level, toml, warned
):
    index = PackageIndex()
    wheels = [index.add_wheel("needy", "1.0", ["spare>1"]), index.add_wheel("spare", "1.0")]
    extra = {f"setup_files/{name}": index.files[name] for name in wheels}
    install = "pip install --force-reinstall /setup_files/spare*"
    hook = f"pip install --no-deps /setup_files/needy* && {install}"
    files = repository_task(toml, hook=hook, solve=install, check=install, extra=extra)
    logs = bench.runner.run(*bench.route(files, grading=GradingPlan(level)), "oracle").logs
    assert {name for name, log in logs.items() if "installed spare" in log} == {"setup", "agent", "verifier"}
    assert {name for name, log in logs.items() if "which is incompatible" in log} == warned


def test_an_images_bytecode_is_made_once_and_kept_from_tasks_that_withhold_files(
    bench, repository_task, monkeypatch
):
    cache = "/usr/lib/python3/__pycache__"
    start = f"mkdir {cache}; for n in $(seq 40); do head -c 9 /dev/urandom > {cache}/$n.pyc; done"
    monkeypatch.setattr(bytecode_layer, "_START", start)
    monkeypatch.setattr(bytecode_layer, "has_pytest", lambda *_: True)
    stores = dataclasses.replace(bench.runner.stores, layers=bench.runner.stores.mirrors.with_name("layers"))

    def seen(hook, **changes):
        with Runner(bench.runner.site, stores).open(
            *bench.route(repository_task(hook=hook), **changes)
        ) as session:
            return session.sandbox.read_file(f"{cache}/40.pyc")

    assert seen("true") == seen(":") is not None
    assert seen("true", grading=GradingPlan("isolated", withheld=("/opt",))) is None
