import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from devkit.cache import conda_python
from devkit.releases import make_contents, make_release
from devkit.tasks import git, plain_task
from r2e_release.release.read.release_checks import verify
from r2e_release.runtime.base.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.files import read_jsonl, remove
from r2e_release.runtime.materialize.clients import write_env
from r2e_release.runtime.materialize.materializer import materialize
from r2e_release.runtime.materialize.runtime_folder import RuntimeFolder, RuntimeState

(FOREIGN,) = set(ARCHITECTURES) - {host_architecture()}


def sourced(root, shell="bash"):
    command = [shell, "-euc", '. "$1"; . "$1"; env -0', "-", root / "env.sh"]
    printed = subprocess.check_output(command, env={"PATH": "/usr/bin:/bin"})
    return dict(os.fsdecode(entry).split("=", 1) for entry in printed.split(b"\0") if entry)


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def bridge_image(runtime, name, files):
    """The search that the forks' bridge makes."""
    digest = hashlib.sha256(files["environment/Dockerfile"].data).hexdigest()[:12]
    patterns = (f"build_{name}-{digest}.sif", f"{name}.sif", f"*-{digest}.sif")
    return next((found for pattern in patterns for found in runtime.stores.images.glob(pattern)), None)


def test_the_script_gives_all_that_env_sh_names(script, copy, tasks, calculator, tmp_path):
    before = snapshot(copy)
    done = script(copy, "--runtime-root", "my runtime", cwd=tmp_path)
    assert "Ready: 3 tasks" in done.stdout
    assert snapshot(copy) == before
    remove(copy)
    env, runtime = sourced(tmp_path / "my runtime"), RuntimeFolder.open(tmp_path / "my runtime")
    assert sorted(os.listdir(env["DATASET_PATH"])) == sorted(tasks)
    assert {name: runtime.files(name) for name in tasks} == tasks
    assert env["SIF_CACHE"] == env["HARBOR_SIF_CACHE"]
    route = runtime.route("calc-1")
    assert (
        hashlib.sha256(Path(env["SIF_CACHE"], route.image.file).read_bytes()).hexdigest()
        == route.image.sha256
    )
    assert (
        git(Path(env["BRIDGE_GIT_MIRRORS"], "acme/calc.git"), "cat-file", "-t", calculator.base) == "commit"
    )
    assert Path(env["BRIDGE_WHEELS_DIR"], "six-1.16.0-py3-none-any.whl").read_bytes() == b"six"
    assert (runtime.stores.wheels / route.wheels[0]).read_bytes() == b"six"
    assert shutil.which("harbor", path=env["PATH"]) == str(runtime.root / "bin/harbor")
    with pytest.raises(KeyError):
        runtime.route("calc")


@given(st.text(st.characters(exclude_characters="\0/:", exclude_categories=["Cs"]), max_size=30))
@example('it\'s $(touch x) `y` "z" \\ !a *\n# EXPORTS\n\udcff')
def test_env_sh_gives_back_any_path_exactly(tmp_path_factory, name):
    root = tmp_path_factory.mktemp("quoting") / f"r{name}"
    write_env(RuntimeFolder(root, RuntimeState(dataset="all")))
    for shell in ("bash", "sh"):
        env = sourced(root, shell)
        assert env["DATASET_PATH"] == f"{root}/datasets/all"
        assert env["PATH"] == f"{root}/bin:/usr/bin:/bin"


def test_a_repeat_mends_damage_and_leaves_the_rest_in_place(release, tmp_path):
    runtime = materialize(release, tmp_path)
    before, untouched = snapshot(tmp_path), (runtime.dataset_path / "odd é").stat().st_ino
    (runtime.dataset_path / "plain/tests/test.sh").write_text("edited")
    (runtime.dataset_path / "calc-1/stray").touch()
    (runtime.stores.images / runtime.route("plain").image.file).write_text("cut short")
    next(runtime.stores.wheels.rglob("*.whl")).write_text("rotten")
    next(runtime.stores.mirrors.rglob("*.pack")).unlink()
    (tmp_path / "lib/r2e_release/__init__.py").unlink()
    materialize(release, tmp_path)
    assert snapshot(tmp_path) == before
    assert (runtime.dataset_path / "odd é").stat().st_ino == untouched
    assert verify(release) == []


def test_the_jobs_of_an_array_can_share_a_runtime_folder(script, release, tasks, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: script(release, "--runtime-root", tmp_path / "r"), range(4)))
    assert RuntimeFolder.open(tmp_path / "r").task_ids() == sorted(tasks)
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_subset_or_a_list_gets_its_own_folder_and_only_its_images(script, release, tmp_path):
    root = tmp_path / "r"
    script(release, "--runtime-root", root, "--subset", "overfit-train")
    first = sourced(root)["DATASET_PATH"]
    assert len(list(root.glob("sif-cache/*build_*"))) == 1
    (tmp_path / "ids.txt").write_bytes("\ufeffcalc-1\r\nodd é\r\n".encode())
    script(release, "--runtime-root", root, "--tasks", tmp_path / "ids.txt", "--subset", "clean")
    assert (os.listdir(first), os.listdir(sourced(root)["DATASET_PATH"])) == (["plain"], ["calc-1"])
    assert "instruction.md" in RuntimeFolder.open(root).files("plain")


def test_another_release_replaces_the_first_but_not_the_users_files(release, tmp_path):
    root = materialize(release, tmp_path / "r").root
    (root / "notes.txt").write_text("mine")
    other = make_release(make_contents(tmp_path, {"new": plain_task()}), tmp_path / "other")
    assert materialize(other, root).task_ids() == ["new"]
    assert len(list(root.glob("sif-cache/*build_*"))) == 1
    assert (root / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subset": "train"}, "Its subsets: overfit-train, clean"),
        ({"task_ids": ["plain", "broken"]}, "lacks 1 of the listed tasks: broken"),
        ({"task_ids": []}, "holds no task"),
        ({"architecture": FOREIGN}, f"no images for {FOREIGN}"),
    ],
)
def test_a_wrong_selection_is_refused_before_anything_is_written(release, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        materialize(release, tmp_path / "r", **options)
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize(
    ("root", "message"),
    [(".", "holds other files"), ("README.md", "is a file"), ("a:b", "PATH"), ("mirrors/r", "own files")],
)
def test_a_root_that_would_do_harm_is_refused(script, copy, root, message):
    assert message in script(copy, "--runtime-root", root, cwd=copy, status=2).stderr
    assert verify(copy) == []


def test_damage_is_named(script, copy, tmp_path):
    (copy / "tasks.tar.gz").write_text("version https://git-lfs.github.com/spec/v1\n")
    (copy / "tasks.parquet").unlink()
    said = script(copy, "--runtime-root", tmp_path / "r", status=1).stderr
    assert "missing: tasks.parquet" in said and "changed: tasks.tar.gz (a Git LFS pointer" in said
    (copy / "dataset_manifest.json").unlink()
    assert "missing: dataset_manifest.json" in script(copy, "--runtime-root", tmp_path / "r", status=1).stderr
    (copy / "r2e_release/runtime/base/files.py").unlink()
    assert "missing or damaged" in script(copy, "--runtime-root", tmp_path / "r", status=1).stderr


def test_it_works_from_the_hubs_cache_where_each_file_is_a_link(script, release, tmp_path):
    def link(source, target):
        os.symlink(shutil.copyfile(source, tmp_path / os.urandom(8).hex()), target)

    snapshot = shutil.copytree(release, tmp_path / "snapshot", copy_function=link)
    script(snapshot, "--runtime-root", tmp_path / "r")
    assert verify(snapshot) == []


def test_it_picks_this_machines_architecture_and_refuses_a_foreign_release(script, tmp_path):
    def build(*architectures):
        contents = make_contents(tmp_path, {"a": plain_task()}, architectures=architectures)
        return make_release(contents, tmp_path / "-".join(architectures))

    runtime = materialize(build(FOREIGN, host_architecture()), tmp_path / "r")
    assert runtime.route("a").image.architecture == host_architecture()
    foreign = build(FOREIGN)
    said = script(foreign, "--runtime-root", tmp_path / "r", status=3).stderr
    assert f"is for {FOREIGN}, and this machine is {host_architecture()}" in said and "retarget" in said
    script(foreign, "--runtime-root", tmp_path / "r", "--emulate", FOREIGN)
    assert RuntimeFolder.open(tmp_path / "r").route("a").image.architecture == FOREIGN


def test_forks_find_the_right_image_or_none_and_cannot_delete_it(tmp_path):
    def named(name):
        return f'version = "1.0"\n[task]\nname = "org/{name}"\n'

    copying = "FROM debian\nCOPY data /\n"
    tasks = {
        "alone": plain_task(),
        "one": plain_task(dockerfile=copying, extra={"environment/data": "1"}),
        "two": plain_task(dockerfile=copying, toml=named("second"), extra={"environment/data": "2"}),
        "twin-a": plain_task(dockerfile=copying, toml=named("twin"), extra={"environment/data": "3"}),
        "twin-b": plain_task(dockerfile=copying, toml=named("twin"), extra={"environment/data": "4"}),
    }
    release = make_release(make_contents(tmp_path, tasks), tmp_path / "rel")
    materialize(release, tmp_path / "r", task_ids=["one"])  # alone in its selection, and still ambiguous
    assert list(read_jsonl(tmp_path / "r/image-manifest.jsonl")) == []
    notes = []
    runtime = materialize(release, tmp_path / "r", progress=notes.append)
    assert "4 tasks, such as one, share a Dockerfile" in notes[-1]
    for task_id, name in {"alone": "alone", "one": "one", "two": "second"}.items():
        found = bridge_image(runtime, name, tasks[task_id])
        assert found.read_bytes() == (release / "sif-images" / runtime.route(task_id).image.file).read_bytes()
        assert "build_" not in found.name + found.resolve().name
    assert bridge_image(runtime, "twin", tasks["twin-a"]) is None
    assert list(read_jsonl(Path(sourced(runtime.root)["HARBOR_IMAGE_MANIFEST"]))) == [
        {
            "backend": "apptainer",
            "dockerfile_hash": hashlib.sha256(tasks["alone"]["environment/Dockerfile"].data).hexdigest(),
            "sif": str(bridge_image(runtime, "alone", tasks["alone"]).resolve()),
        }
    ]
    for path in runtime.stores.images.iterdir():
        path.write_bytes(b"overwritten")
    assert verify(release) == []


@pytest.mark.system
def test_an_old_python_is_told_so(script, release, tmp_path):
    said = script(release, "--runtime-root", tmp_path, python=conda_python("3.6"), status=3).stderr
    assert "needs Python 3.9 or newer" in said and "is 3.6." in said


@pytest.mark.system
def test_a_full_disk_is_the_machines_fault_and_leaves_no_usable_half(script, release, tmp_path):
    small = 'mount -t tmpfs -o size=200k tmpfs "$0" && { "$@"; status=$?; ls -A "$0/r"; exit $status; }'
    prefix = ["unshare", "-Urm", "sh", "-c", small, tmp_path]
    done = script(release, "--runtime-root", tmp_path / "r", prefix=prefix, status=3)
    assert "No space left" in done.stderr and "Free some space" in done.stderr
    assert "datasets" in done.stdout and "env.sh" not in done.stdout


def test_a_runtime_folder_of_a_newer_format_is_neither_opened_nor_overwritten(release, tmp_path):
    (tmp_path / "r2e-release-runtime.json").write_text('{"format_version": 99}')
    before = snapshot(tmp_path)
    for use in (RuntimeFolder.open, lambda root: materialize(release, root)):
        with pytest.raises(InputError, match="format version 99"):
            use(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_runtime_folder_is_required_unless_files_are_only_listed(copy, script):
    assert "required: --runtime-root" in script(copy, status=2).stderr
    assert "SHA256SUMS" in script(copy, "--list-files").stdout
