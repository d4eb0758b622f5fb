import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.sandbox_spec import Mount, SandboxSpec
from r2e_release.runtime.sandbox.site import Site

pytestmark = pytest.mark.system


@pytest.fixture
def own(tmp_path, descendants):
    """A site for this test alone, and a function that gives its processes."""
    others = set(descendants(os.getpid()))
    with Site.open(tmp_path / "scratch") as site:
        yield site, lambda: {pid: line for pid, line in descendants(os.getpid()).items() if pid not in others}


def test_what_a_task_does_to_itself_is_no_fault_of_the_machine(sandbox, output):
    output(sandbox, "sleep 900 >/dev/null 2>&1 & kill -9 -1; kill -9 1; kill -STOP 1; kill -SEGV 1")
    assert sandbox.exec("sh -c 'kill -9 -1'; :").status == 137
    assert sandbox.exec("echo No space left on device; exit 1").status == 1
    output(sandbox, "rm -rf /usr/bin /etc/passwd")
    assert sandbox.exec("true").status == 127
    assert sandbox.read_file("/etc/hostname") == b"sandbox\n"
    sandbox.check()


@pytest.mark.parametrize(
    "victim",
    [
        "Apptainer",
        "init",
        "r2e-worker",
        "r2e-supervisor",
        "r2e-nursery",
        "r2e-keeper",
        "r2e-lender",
        "squashfuse",
    ],
)
def test_a_killed_part_is_a_fault_and_the_next_sandbox_works(own, busybox, eventually, output, victim):
    site, processes = own
    with site.start(SandboxSpec(busybox)) as sandbox, ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.exec, "sleep 900; :", timeout=120)
        eventually(lambda: "sleep 900" in processes().values())
        for pid, line in processes().items():
            if victim in line.partition(" ")[0]:
                os.kill(pid, signal.SIGKILL)
        with pytest.raises(InfrastructureError):
            assert running.result().timed_out is None, "it should have raised"
        with pytest.raises(InfrastructureError):
            sandbox.exec("true")
    with site.start(SandboxSpec(busybox)) as sandbox:
        assert output(sandbox, "echo again") == "again"


def test_closing_a_site_ends_calls_and_leaves_nothing(own, busybox, eventually):
    site, processes = own
    sandbox = site.start(SandboxSpec(busybox))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.exec, "mkdir -p /a/b; chmod 0 /a; setsid sleep 901 & sleep 900")
        eventually(lambda: "sleep 901" in processes().values())
        started = processes()
        site.close()
    with pytest.raises(InfrastructureError, match="stopped"):
        running.result()
    with pytest.raises(InfrastructureError, match="closed"):
        site.start(SandboxSpec(busybox))
    assert not [pid for pid in started if Path(f"/proc/{pid}").exists()]
    assert not list(site.scratch.glob("run/*"))


def test_the_container_is_held_by_a_program_of_its_own(own, busybox):
    """Apptainer ends a container that is still in its start-up scripts after a minute."""
    site, processes = own
    with site.start(SandboxSpec(busybox)):
        assert "/.singularity.d/hold" in processes().values()


def test_a_very_deep_tree_is_freed(own, debian, output):
    site, _ = own
    with site.start(SandboxSpec(debian)) as sandbox:
        output(sandbox, ["python3", "-c", "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"])
    assert not list(site.scratch.glob("run/*/upper"))


def test_many_sandboxes_leak_no_descriptor(own, busybox):
    site, _ = own

    def trial(number):
        with site.start(SandboxSpec(busybox)) as sandbox:
            return sandbox.exec(f"echo {number}", timeout=120).stdout

    before = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trial, range(12))) == [b"%d\n" % number for number in range(12)]
    assert len(os.listdir("/proc/self/fd")) <= before


HOLDER = """
import sys
from pathlib import Path
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
with Site.open(Path(sys.argv[1])) as site, site.temporary() as folder:
    (folder / "file").touch()
    site.start(SandboxSpec(Path(sys.argv[2]))).exec("setsid sleep 901 & sleep 900")
"""


def test_a_killed_caller_leaves_nothing(tmp_path, busybox, descendants, eventually):
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, busybox]) as caller:
        eventually(lambda: "sleep 901" in descendants(caller.pid).values())
        started = descendants(caller.pid)
        caller.kill()
    eventually(lambda: not started.keys() & descendants(1).keys())
    assert list(tmp_path.glob("*/run/*/file"))
    Site.open(tmp_path).close()
    assert not list(tmp_path.glob("*/run/*"))


def test_a_bad_image_or_mount_is_named(site, busybox, tmp_path):
    (tmp_path / "short.sif").write_bytes(busybox.read_bytes()[:100_000])
    (tmp_path / "empty.sif").touch()
    for name in ("short.sif", "empty.sif", "absent.sif"):
        with pytest.raises(InfrastructureError, match=name):
            site.start(SandboxSpec(tmp_path / name))
    with pytest.raises(InfrastructureError, match="absent"):
        site.start(SandboxSpec(busybox, mounts=(Mount(tmp_path / "absent", "/mnt"),)))


FILLER = """
import json, sys
from pathlib import Path
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
from r2e_release.runtime.model.taskfiles import TaskFile
seen = []
with Site.open(Path(sys.argv[1])) as site:
    for act in (
        lambda sandbox: sandbox.exec("cat /dev/zero >/big 2>/dev/null; exit 1"),
        lambda sandbox: sandbox.exec("cat /dev/zero >/big; rm /big; exit 1"),
        lambda sandbox: sandbox.exec("cd /tmp; seq 3000 | xargs touch 2>/dev/null"),
        lambda sandbox: sandbox.put({"big": TaskFile(b"x" * (40 << 20))}, "/"),
        lambda sandbox: sandbox.exec("exit 1"),
    ):
        with site.start(SandboxSpec(Path(sys.argv[2]))) as sandbox:
            try:
                seen.append(act(sandbox).status)
            except InfrastructureError as error:
                seen.append(error.message)
print(json.dumps(seen))
"""


def fill_a_small_scratch(folder, image, **env):
    small = ["sh", "-c", 'mount -t tmpfs -o size=24m,nr_inodes=2000 none "$0" && exec "$@"', folder]
    command = ["unshare", "-Urm", *small, sys.executable, "-c", FILLER, folder, image]
    return json.loads(subprocess.check_output(command, env={**os.environ, **env}))


def test_a_full_scratch_is_a_fault_of_the_machine(tmp_path, busybox):
    """The share is more than scratch holds, so nobody can be blamed."""
    kept, cleaned, inodes, put, afterwards = fill_a_small_scratch(
        tmp_path, busybox, R2E_RELEASE_SCRATCH_SHARE="1G"
    )
    assert all("scratch disk is full" in words for words in (kept, cleaned, put))
    assert "inodes" in inodes
    assert afterwards == 1


def test_a_share_that_a_small_scratch_made_small_is_not_held_against_the_task(tmp_path, busybox):
    kept, cleaned, _, put, afterwards = fill_a_small_scratch(tmp_path, busybox)
    assert all("only 12 MiB for one sandbox" in words for words in (kept, cleaned, put))
    assert afterwards == 1
