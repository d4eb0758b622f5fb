"""The rules that need no sandbox."""

import hashlib
from types import SimpleNamespace

import pytest

from devkit.tasks import make_calculator, plain_task
from devkit.tiny import repository_task
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import HOOK, TaskInfo
from r2e_release.runtime.model.sandbox_spec import ExecResult
from r2e_release.runtime.trial.wheel_view import wheel_view
from r2e_release.tasks.formats.task_reader import read_task
from r2e_release.tasks.patch.patches import patch_task
from r2e_release.wheelhouse.discovery import needs_wheels
from r2e_release.wheelhouse.install_failures import failed_installs, offline_only_failure
from r2e_release.wheelhouse.wheel_set import WheelSet, join_wheels, stored_path
from r2e_release.wheelhouse.wheel_store import pin_of
from r2e_release.wheelhouse.workshop import Workshop


@pytest.mark.parametrize(
    ("file", "name", "version"),
    [
        ("Zope.Interface-6.0-cp311-cp311-manylinux2014_aarch64.whl", "zope-interface", "6.0"),
        ("python-dateutil-2.9.0.post0.tar.gz", "python-dateutil", "2.9.0.post0"),
        ("flake8-2020-1.8.1.tar.gz", "flake8-2020", "1.8.1"),
        ("pytz-2013b.zip", "pytz", "2013b"),
        ("py-1.0-beta1.tar.bz2", "py", "1.0-beta1"),
    ],
)
def test_a_file_names_its_project_and_version(file, name, version):
    pin = pin_of(file, "0" * 64)
    assert (pin.name, pin.version) == (name, version)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("python3.11 -m pip install x", True),
        ("/opt/venv/bin/pip3 install x", True),
        ("uvx pytest", True),
        ("cd /app && make test", True),
        ("bash /app/run_tests.sh", True),
        ("cd /app && ./run_tests.sh", True),
        ("$PIP install x", True),
        ("# pip install x\necho make a pipeline", False),
        ("bash /tests/helper.sh", False),
    ],
)
def test_only_a_task_that_may_install_runs_online(script, expected):
    task = plain_task(solve=script, dockerfile="FROM x\nRUN pip install y\n", instruction="pip install z")
    assert needs_wheels(task) is expected


def test_a_hook_that_only_checks_out_needs_no_online_run(tmp_path):
    task, _ = patch_task(read_task("task", repository_task(make_calculator(tmp_path / "calc"))), "commit")
    assert HOOK in task.files
    assert not needs_wheels(task.files)


def test_shared_wheels_give_way_to_the_tasks_own_and_never_hold_its_project():
    own = WheelSet(("a/Chardet-3.0-py3-none-any.whl",))
    shared = WheelSet(tuple(f"b/{name}-9.0-py3-none-any.whl" for name in ("chardet", "click", "h11")))

    joined = join_wheels(TaskInfo("t", "", "pallets/Click"), own, [shared, shared])

    assert joined == ("a/Chardet-3.0-py3-none-any.whl", "b/h11-9.0-py3-none-any.whl")


def test_complaints_are_read_through_colour_and_wrapped_lines():
    logs = [
        "\x1b[31mERROR: No matching distribution found for numpy[all]<2,>=1.20\x1b[0m\r\n",
        "No solution found when resolving dependencies:\n  Because scipy was not found\n      in the "
        "package registry and there is no\n      version of torch==2.1.*, we can conclude",
        "a test printed: there is no version of anything",
    ]
    assert failed_installs(logs) == ("numpy[all]<2,>=1.20", "scipy", "torch==2.1.*")


@pytest.mark.parametrize(
    ("wheels", "is_ours"),
    [
        (WheelSet(), True),
        (WheelSet(failed_online=("other==1",)), True),
        (WheelSet(unserved=("my-lib",)), True),
        (WheelSet(failed_online=("my-lib>1",)), False),
        (WheelSet(failed_online=("other==1",), unserved=("my-lib",)), False),
    ],
)
def test_an_install_is_our_fault_unless_its_command_failed_online(wheels, is_ours):
    logs = {"setup": "ERROR: No matching distribution found for My_Lib>1"}
    trial = TrialResult("t", "x86_64", "oracle", 1, "setup-failed", logs=logs)
    assert bool(offline_only_failure(wheels, trial)) is is_ours


def stored(store, file, data):
    wheel = stored_path(file, hashlib.sha256(data).hexdigest())
    (store / wheel).parent.mkdir(parents=True)
    (store / wheel).write_bytes(data)
    return wheel


def test_views_share_copies_that_are_not_the_stores_files(tmp_path):
    store, cache = tmp_path / "store", tmp_path / "cache"
    one, two = (stored(store, f"{name}-1-py3-none-any.whl", name.encode()) for name in ("one", "two"))
    file = "one-1-py3-none-any.whl"

    both, single = wheel_view(cache, store, [one, two]), wheel_view(cache, store, [one])

    assert wheel_view(cache, store, [two, one]) == both
    assert sorted(path.name for path in single.iterdir()) == [file, "simple"]
    assert (both / file).samefile(single / file)
    assert not (both / file).samefile(store / one)

    (single / file).unlink()
    assert (wheel_view(cache, store, [one]) / file).read_bytes() == b"one"


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"on"), lambda path: path.unlink()])
def test_a_damaged_store_is_the_machines_fault(tmp_path, damage):
    wheel = stored(tmp_path, "one-1-py3-none-any.whl", b"one")
    damage(tmp_path / wheel)

    with pytest.raises(InfrastructureError, match="one-1-py3"):
        wheel_view(tmp_path / "cache", tmp_path, [wheel])
    assert not [it for it in (tmp_path / "cache/shown").iterdir() if it.suffix != ".used"]


def test_a_killed_pip_is_not_taken_for_a_package_that_cannot_be_built():
    def run(result):
        workshop = Workshop(SimpleNamespace(file="a.sif"), None, SimpleNamespace(check=lambda: None))
        workshop.sandbox = SimpleNamespace(exec=lambda *_, **__: result)
        return workshop.run("build", "3.11", "a-1.tar.gz")

    assert run(ExecResult(1, b"", b"error: no compiler")) is None
    assert run(ExecResult(137, b"", b"", timed_out=True)) is None
    with pytest.raises(InfrastructureError, match="killed"):
        run(ExecResult(137, b"", b""))
