"""The hook's script, run with real git on mirrors that `fetch_commits` made."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from devkit.cache import made_once
from devkit.tasks import git, make_repository
from devkit.users import as_second_user
from r2e_release import conda
from r2e_release.mirrors.commits import fetch_commits
from r2e_release.mirrors.mirror_options import MirrorOptions
from r2e_release.runtime.model.route import TaskInfo
from r2e_release.tasks.patch.hook_script import write_hook


@pytest.fixture(scope="module")
def store(upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    assert upstream.fetch(folder, 1, 2, 3, history="ancestors") == {}
    return folder


@pytest.fixture(params=["this git", pytest.param("git 2.20", marks=pytest.mark.system)])
def git_folder(request):
    if request.param == "this git":
        return Path(shutil.which("git")).parent
    return made_once("git-2.20", lambda path: conda.install(path, ["git=2.20"])) / "bin"


def assert_holds_only(checkout, commits):
    rows = git(checkout, "cat-file", "--batch-all-objects", "--batch-check").splitlines()
    assert {row.split()[0] for row in rows if " commit " in row} == set(commits)
    assert git(checkout, "rev-parse", "HEAD") == commits[-1]
    assert git(checkout, "fsck", "--full", "--unreachable", "--no-reflogs") == ""
    assert git(checkout, "remote") == git(checkout, "for-each-ref", "refs/heads", "refs/remotes") == ""
    assert not any(
        (checkout / ".git" / name).exists() for name in ("logs", "FETCH_HEAD", "objects/info/alternates")
    )


@pytest.mark.parametrize(("history", "first", "tags"), [("commit", 2, []), ("ancestors", 0, ["v0", "v1"])])
def test_the_checkout_holds_nothing_later(
    upstream, store, run_hook, tmp_path, git_folder, history, first, tags
):
    done = run_hook(store, upstream.commits[2], history=history, path=git_folder)
    assert (done.returncode, done.stderr) == (0, "")
    checkout = tmp_path / "test bed"
    assert_holds_only(checkout, upstream.commits[first:3])
    assert git(checkout, "tag").split() == tags
    assert git(checkout, "status", "--porcelain") == ""
    assert (checkout / "lib.py").read_text() == "version = 2\n"
    assert not any(bytes(store) in path.read_bytes() for path in checkout.rglob("*") if path.is_file())


def test_submodules_come_from_the_mirror(superproject, run_hook, tmp_path, git_folder):
    superproject.fetch(tmp_path / "store", 0)
    done = run_hook(tmp_path / "store", superproject.commits[0], path=git_folder)
    assert (done.returncode, done.stderr) == (0, "")
    vendor = tmp_path / "test bed/vendor"
    assert {path.read_text() for path in vendor.rglob("file")} == {"inner 1", "sibling 1", "foreign 1"}
    git(vendor, "submodule", "update", "--init", "--recursive", "theme", "sibling", "foreign")
    assert git(vendor, "status", "--porcelain") == ""
    assert_holds_only(vendor.parent, superproject.commits[:1])
    assert_holds_only(vendor / "sibling", [git(vendor, "rev-parse", "HEAD:vendor/sibling")])


def test_mirrors_may_belong_to_another_user(upstream, store, run_hook, shared_folder):
    shutil.copytree(store, shared_folder / "mirrors")
    (shared_folder / "mirrors").chmod(0o755)
    options = {"own": "git ls-remote https://github.com/acme/lib", "prefix": as_second_user()}
    done = run_hook(shared_folder / "mirrors", upstream.commits[1], folder=shared_folder, **options)
    assert (done.returncode, done.stderr) == (0, "")
    assert (shared_folder / "test bed/lib.py").read_text() == "version = 1\n"


def test_a_failed_checkout_fails_loudly_and_installs_nothing(store, run_hook, tmp_path):
    for mirrors, words in ((store, "the mirror lacks the commit"), (tmp_path, "there is no mirror")):
        done = run_hook(mirrors, "1" * 40, commands="echo installed")
        assert (done.returncode, done.stdout) == (1, "")
        assert f"cannot check out ACME/lib at {'1' * 40}: {words}" in done.stderr


@pytest.mark.parametrize(
    ("commands", "own", "status", "output"),
    [
        ("false\ncat lib.py\nfalse", None, 0, "version = 1\n"),
        ("set -e\nfalse\necho late", "echo own", 1, ""),
        ("echo installs", "cat 'test bed/lib.py'", 0, "installs\nversion = 1\n"),
        ("", "exit 7", 1, ""),
    ],
)
def test_installs_keep_their_tolerance_and_an_own_hook_runs_last(
    upstream, store, run_hook, commands, own, status, output
):
    done = run_hook(store, upstream.commits[1], commands=commands, own=own)
    assert (done.returncode, done.stdout) == (status, output)


def test_an_own_hook_that_clones_gets_the_mirror_and_keeps_its_edits(upstream, store, run_hook, tmp_path):
    own = (
        "set -e\ngit clone -q https://github.com/acme/lib.git 'test bed'\ncd 'test bed'\n"
        f"git checkout -q {upstream.commits[1]}\necho edited > lib.py"
    )
    assert run_hook(store, upstream.commits[1], own=own).returncode == 0
    assert_holds_only(tmp_path / "test bed", upstream.commits[1:2])
    assert git(tmp_path / "test bed", "status", "--porcelain") == "M lib.py"


def test_a_later_clone_in_the_image_gives_way_but_its_build_products_stay(
    upstream, store, run_hook, tmp_path
):
    git(tmp_path, "clone", str(upstream.path), "test bed")
    (tmp_path / "test bed/built.so").touch()
    assert run_hook(store, upstream.commits[1]).returncode == 0
    assert_holds_only(tmp_path / "test bed", upstream.commits[1:2])
    assert git(tmp_path / "test bed", "status", "--porcelain") == "?? built.so"


@pytest.mark.parametrize("is_fresh", [False, True], ids=["the image's copy", "a copy that pip fell back to"])
def test_the_checkout_replaces_an_installed_copy(run_hook, tmp_path, is_fresh):
    sources = {"src/lib/__init__.py": "", "tests/__init__.py": ""}
    (commit,) = make_repository(tmp_path / "lib", [sources])
    fetch_commits(
        tmp_path / "store", "acme/lib", [commit], MirrorOptions(remotes={"acme/lib": f"{tmp_path}/lib"})
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    install = f"cd {site} && mkdir lib tests && touch lib/__init__.py lib/built.py tests/__init__.py"
    if not is_fresh:
        subprocess.run(install, shell=True, check=True)
    commands = f"pip() {{ false; }}\npip install -e . || {f'(sleep 0.05; {install})' if is_fresh else 'true'}"
    assert run_hook(tmp_path / "store", commit, commands=commands, path=tmp_path / "venv/bin").returncode == 0
    where = subprocess.check_output([tmp_path / "venv/bin/python", "-Ic", "import lib; print(lib.__file__)"])
    assert where.decode() == f"{tmp_path}/test bed/src/lib/__init__.py\n"
    assert (tmp_path / "test bed/src/lib/built.py").exists() == is_fresh
    assert (site / "tests/__init__.py").exists()


@pytest.mark.system
def test_the_hook_passes_shellcheck():
    hook = write_hook(
        TaskInfo("t", "", "acme/lib", "1" * 40, "/testbed"), "commit", "pip install -e .", "true"
    )
    done = subprocess.run(
        ["shellcheck", "--severity=warning", "-"], input=hook, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")
