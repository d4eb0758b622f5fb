import dataclasses
import os
import shutil
import socket
import subprocess
import sys

import pytest

from devkit.cache import conda_python
from devkit.images import pack_sif
from devkit.releases import make_contents, store_image, stores_in
from devkit.tasks import make_calculator, plain_task
from devkit.tiny import repository_task, tiny_base
from devkit.users import as_mapped_user, as_second_user
from r2e_release.mirrors.commits import fetch_commits
from r2e_release.mirrors.mirror_options import MirrorOptions
from r2e_release.release.read.release_checks import verify
from r2e_release.release.seal import isolation
from r2e_release.release.seal.fresh_smoke import smoke_release, stored_smoke
from r2e_release.release.seal.seal import seal_release
from r2e_release.release.write.release_writer import write_release
from r2e_release.runtime.base.errors import GateError
from r2e_release.runtime.base.files import read_json, read_jsonl, write_jsonl
from r2e_release.runtime.materialize.checksums import write_checksums
from r2e_release.runtime.materialize.smoke import choose_tasks
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.route import Route, TaskInfo
from r2e_release.tasks.formats.task_reader import read_task
from r2e_release.tasks.patch.patches import patch_task


@pytest.fixture(scope="module")
def runnable(tmp_path_factory):
    """Writes a release of a repository's task and a plain one, on a real image, with the given changes."""
    work = tmp_path_factory.mktemp("work")
    calculator = make_calculator(work / "calc")
    remotes = MirrorOptions(remotes={"acme/calc": str(calculator.path)})
    fetch_commits(stores_in(work).mirrors, "acme/calc", [calculator.base], remotes)
    checkout = read_task("calc", repository_task(calculator))
    tasks = {"calc": patch_task(checkout, "commit")[0].files, "plain": plain_task()}
    shutil.unpack_archive(tiny_base(), work / "root", filter="fully_trusted")
    pack_sif(work / "root", work / "tiny.sif")
    image = store_image(work, (work / "tiny.sif").read_bytes())

    def write(folder, **changes):
        write_release(make_contents(work, tasks | changes, image=image), folder)
        return folder

    return write


def smoke_with_trials(folder, cache):
    lines = []
    smoke = smoke_release(folder, cache, jobs=2, hidden=[cache], progress=lines.append)
    return smoke, sorted(line.split(": ")[1] for line in lines if line.startswith("smoke "))


def path_without_git(folder):
    folder.mkdir()
    for name in {name for place in filter(os.path.isdir, os.get_exec_path()) for name in os.listdir(place)}:
        if not name.startswith("git") and (program := shutil.which(name)):
            (folder / name).symlink_to(program)
    return str(folder)


def test_the_choice_covers_each_repository_and_image_whatever_the_order(tmp_path):
    images = [store_image(tmp_path, bytes([n])) for n in range(3)]
    routes = [
        Route(TaskInfo(f"t{n}", "", ("a/a", "b/b", None)[n % 3]), {"environment": images[n == 7]})
        for n in range(30)
    ]
    routes[11] = dataclasses.replace(routes[11], images={"environment": images[0], "tests": images[2]})
    chosen = choose_tasks(routes)
    assert chosen == choose_tasks(reversed(routes))
    passed_over = next(route for route in routes if route.task.task_id not in chosen)
    with_wheels = [dataclasses.replace(r, wheels=("a.whl",)) if r is passed_over else r for r in routes]
    assert passed_over.task.task_id in choose_tasks(with_wheels)
    assert {"t7", "t11"} <= set(chosen) and len(chosen) <= 5
    assert {int(name[1:]) % 3 for name in chosen} == {0, 1, 2}


def test_of_tasks_with_as_much_to_miss_a_much_quicker_one_is_chosen(tmp_path):
    images = {"environment": store_image(tmp_path, b"image")}
    routes = [Route(TaskInfo(name, "", "a/a"), images) for name in "abc"]
    (first,) = choose_tasks(routes)
    assert choose_tasks(routes, {**dict.fromkeys("abc", 70), first: 90}) == (first,)
    assert choose_tasks(routes, {**dict.fromkeys("abc", 70), first: 140}) != (first,)
    routes = [dataclasses.replace(it, wheels=("a.whl",) * (it.task.task_id == first)) for it in routes]
    assert choose_tasks(routes, {first: 140}) == (first,)


@pytest.mark.system
@pytest.mark.parametrize(("slow", "quick"), [("plain", "other"), ("other", "plain")])
def test_a_smoke_goes_by_the_times_in_the_releases_trials(runnable, tmp_path, slow, quick):
    folder = runnable(tmp_path / "release", other=plain_task(instruction="Greet."))
    rows = list(read_jsonl(folder / layout.TRIALS))
    write_jsonl(
        folder / layout.TRIALS, (row | {"phases": {"setup": 60 * (row["task_id"] == slow)}} for row in rows)
    )
    write_checksums(folder)
    assert {trial.task_id for trial in smoke_release(folder, tmp_path / "cache").trials} == {"calc", quick}


@pytest.mark.system
def test_a_smoke_needs_no_git_reruns_only_what_changed_and_keeps_no_failure(runnable, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    first = runnable(tmp_path / "first")
    assert stored_smoke(first, cache) is None
    monkeypatch.setenv("PATH", path_without_git(tmp_path / "bin"))
    smoke, ran = smoke_with_trials(first, cache)
    monkeypatch.undo()
    assert ran == ["calc nop", "calc oracle", "plain nop", "plain oracle"]
    assert (str(smoke), smoke.isolated) == ("oracle 2/2, nop 0/2, no exceptions", True)
    assert stored_smoke(runnable(tmp_path / "same"), cache) == smoke

    smoke, ran = smoke_with_trials(
        runnable(tmp_path / "edited", plain=plain_task(instruction="Say hello.")), cache
    )
    assert (ran, smoke.oracle_passed) == (["plain nop", "plain oracle"], 2)

    broken = runnable(tmp_path / "broken", plain=plain_task(check="echo needs the builder; false"))
    with pytest.raises(GateError, match=r"(?s)plain: oracle on .*needs the builder"):
        smoke_release(broken, cache)
    assert stored_smoke(broken, cache) is None


@pytest.mark.system
def test_a_release_without_its_mirror_fails_the_smoke(runnable, tmp_path):
    folder = runnable(tmp_path / "staged")
    sums = folder / "SHA256SUMS"
    sums.write_text("".join(line for line in sums.read_text().splitlines(True) if "  mirrors/" not in line))
    with pytest.raises(GateError, match=r"2 exceptions\n  calc: oracle on \w+: setup_files/setup.sh"):
        smoke_release(folder, tmp_path / "cache", jobs=2)


@pytest.mark.system
@pytest.mark.parametrize("prefix", [[], as_mapped_user(network=True)], ids=["as-is", "unprivileged"])
def test_isolation_hides_paths_and_the_hosts_network_and_keeps_the_user(tmp_path, prefix):
    (tmp_path / "work/cache").mkdir(parents=True)
    (tmp_path / "base.tar").write_text("data")
    with socket.create_server(("127.0.0.1", 0)) as server:
        probe = (
            "import os, socket; print(os.listdir('work'), repr(open('base.tar').read()), os.getuid(), "
            f"socket.socket().connect_ex({server.getsockname()}) == 0)"
        )
        hiding = [sys.executable, "-I", isolation.__file__, "work", "base.tar", "--"]
        outside, inside = (
            subprocess.check_output(
                [*prefix, *more, sys.executable, "-c", probe], cwd=tmp_path, text=True
            ).split()
            for more in ([], hiding)
        )
    assert outside == ["['cache']", "'data'", outside[2], "True"]
    assert inside == ["[]", "''", outside[2], "False"]


@pytest.mark.system
def test_a_read_only_copy_smokes_and_prepares_for_another_user_offline_on_python_39(
    runnable, script, tmp_path, shared_folder
):
    staged = runnable(tmp_path / "staged")
    seal_release(staged, tmp_path / "rel", smoke_release(staged, tmp_path / "cache", jobs=2))
    document = read_json(tmp_path / "rel/validation/fresh-materialization-smoke.json")
    assert {"tasks": 2, "oracle_passed": 2, "nop_passed": 0, "exceptions": 0}.items() <= document.items()
    copy = shutil.copytree(tmp_path / "rel", shared_folder / "rel", copy_function=shutil.copyfile)
    subprocess.run(["chmod", "-R", "a+rX,a-w", copy], check=True)
    done = script(
        copy,
        *("--runtime-root", shared_folder / "runtime", "--smoke", "--prepare", "--scratch", shared_folder),
        python=conda_python("3.9"),
        prefix=as_second_user(),
        env={"PATH": os.environ["PATH"], "HOME": str(shared_folder)},
    )
    assert "Smoke: oracle 2/2, nop 0/2, no exceptions" in done.stdout
    assert len(list(shared_folder.glob("runtime/layers/*.layer"))) == 1
    assert verify(copy) == []
