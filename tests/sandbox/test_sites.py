"""Each kind of site that this machine can show, with the mode that it should choose by itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import r2e_release
from devkit.cache import conda_python
from devkit.users import as_mapped_user, as_second_user
from r2e_release.runtime.errors import InputError, MachineError
from r2e_release.runtime.sandbox.checks import site_checks
from r2e_release.runtime.sandbox.programs import find_apptainer
from r2e_release.runtime.sandbox.site import Site

pytestmark = pytest.mark.system

WORKOUT = Path(__file__).with_name("workout.py")
NOBODY = ["unshare", "--map-user=65534", "--map-group=65534"]  # outside a namespace, Apptainer needs a name


def after(preparation):
    """A command prefix: prepare a private namespace, so that the host stays as it is."""
    return ["unshare", "-Urm", "sh", "-c", f'{preparation} && exec "$@"', "sh"]


@pytest.fixture
def work_out(shared_folder, busybox):
    code = shared_folder / "code"
    shutil.copytree(Path(r2e_release.__file__).parent / "runtime", code / "r2e_release/runtime")
    shutil.copy(WORKOUT, code)

    def work_out(prefix, python=sys.executable, **env):
        command = [*prefix, python, "-S", code / WORKOUT.name, shared_folder, busybox]
        done = subprocess.run(
            command, cwd=shared_folder, env={**os.environ, **env}, capture_output=True, text=True
        )
        return json.loads(done.stdout) if done.returncode == 0 else {"failure": done.stderr}

    return work_out


def test_user_namespaces_with_fuse_on_the_oldest_python(work_out):
    profile = work_out(as_mapped_user(), conda_python("3.9"))
    assert (profile.get("mode"), profile.get("privilege")) == ("fuse-overlay", "user-namespace"), profile
    assert (profile["program"], profile["version"]) == ("apptainer", "1.4.5")


def test_a_second_user(work_out):
    assert work_out(as_second_user()).get("privilege") == "user-namespace"


def test_without_fuse(work_out):
    assert work_out(after("mount --bind /dev/null /dev/fuse")).get("mode") == "unpacked-overlay"


def test_a_scratch_that_takes_no_overlay(work_out):
    """An overlay cannot write to another overlay, as it cannot to Lustre or NFS."""
    options = "lowerdir=code,upperdir=upper,workdir=work,userxattr"
    prefix = after(f"mkdir upper work scratch && mount -t overlay -o {options} none scratch")
    assert work_out(prefix).get("mode") == "copy"


def test_a_diskless_node(work_out):
    profile = work_out(after("mkdir scratch && mount -t tmpfs -o noexec none scratch"))
    assert profile.get("mode") == "fuse-overlay", profile


def test_the_name_singularity(work_out, shared_folder):
    (shared_folder / "singularity").symlink_to(find_apptainer())
    assert work_out([], R2E_RELEASE_APPTAINER=str(shared_folder / "singularity"))["program"] == "singularity"


def test_instances_as_on_a_setuid_site(work_out):
    """The commands are those that a setuid Apptainer gets. This one makes a user namespace for them."""
    profile = work_out(NOBODY, R2E_RELEASE_MODE="instance")
    assert profile.get("mode") == "instance", profile


@pytest.mark.parametrize("kind", ["net", "user"])
def test_a_site_that_cannot_isolate_is_refused(work_out, kind):
    failure = work_out(after(f"echo 0 >/proc/sys/user/max_{kind}_namespaces"))["failure"]
    assert "MachineError: no sandbox can run on this machine" in failure
    assert ("user.max_user_namespaces" in failure) == (kind == "user")


def test_wrong_settings_are_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="fuse-overlay, unpacked-overlay"):
        Site.open(tmp_path, "quick")
    (tmp_path / "file").touch()
    with pytest.raises(MachineError, match="R2E_RELEASE_SCRATCH"):
        Site.open(tmp_path / "file/under")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with pytest.raises(MachineError, match="doctor --install"):
        Site.open(tmp_path)
    failed = {check.name: check.fix for check in site_checks(tmp_path) if not check.ok}
    assert "doctor --install" in failed["apptainer"]
    assert {"sandbox", "network cut"} <= failed.keys()


def test_the_checks_pass_where_sandboxes_run(tmp_path):
    passed = {check.name for check in site_checks(tmp_path) if check.ok}
    assert passed >= {
        "apptainer",
        "user namespaces",
        "fuse",
        "overlay",
        "sandbox",
        "network cut",
        "emulation",
    }
