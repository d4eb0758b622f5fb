import os
import shutil
import socket
import socketserver
import threading
from pathlib import Path

import pytest

from devkit.images import busybox_root
from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.sandbox_spec import HOST, Access, Mount, Relay, SandboxSpec
from r2e_release.runtime.sandbox.site import Site

pytestmark = pytest.mark.system

CLIENT = """
import socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
connection.sendall(sys.stdin.buffer.read())
connection.shutdown(socket.SHUT_WR)
sys.stdout.buffer.write(connection.makefile("rb").read())
"""


@pytest.fixture
def port():
    """Of a server on the host's loopback that answers with what it was sent, reversed."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(self.rfile.read()[::-1])

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server.server_address[1]
        server.shutdown()


def ask(sandbox, port, data=b"abc"):
    return sandbox.exec(["python3", "-c", CLIENT, str(port)], stdin=data, timeout=300)


def test_nothing_of_the_host_shows(tmp_path, monkeypatch, debian, output):
    (tmp_path / "private").mkdir()
    monkeypatch.chdir(tmp_path / "private")
    monkeypatch.setenv("HOME", str(tmp_path / "private"))
    monkeypatch.setenv("APPTAINER_BIND", f"{tmp_path}/private:/mnt")
    for name in ("PLANTED", "APPTAINERENV_PLANTED", "SINGULARITYENV_PLANTED"):
        monkeypatch.setenv(name, "planted")
    (tmp_path / "private/note").touch()
    before = os.umask(0o077)
    try:
        with Site.open(tmp_path / "odd, name: é") as site, site.start(SandboxSpec(debian)) as sandbox:
            names = {line.partition("=")[0] for line in output(sandbox, ["env"]).split()}
            assert names == {"HOME", "PATH", *(["OMP_NUM_THREADS"] if os.cpu_count() > 8 else [])}
            assert output(sandbox, "echo $(umask) $PWD $(hostname) $(ls /mnt /root/note 2>&-)") == (
                "0022 / sandbox /mnt:"
            )
            assert output(sandbox, "stat -c %a / /etc/hosts /tmp").split() == ["755", "644", "1777"]
            assert output(sandbox, "cat /etc/resolv.conf; grep SigIgn /proc/self/status").endswith("0" * 16)
            assert output(sandbox, "ls /proc/self/fd").split() == ["0", "1", "2", "3"]
            assert output(sandbox, "tr -d '\\0' </proc/1/cmdline") == "init"
            assert sandbox.exec(["ls", str(tmp_path)]).status
            with site.read_only_root(debian) as root:
                assert sandbox.read_file("/etc/passwd") == (root / "etc/passwd").read_bytes()
    finally:
        os.umask(before)


def test_the_network_is_cut_unless_asked_for(site, debian, sandbox, port):
    assert b"ConnectionRefusedError" in ask(sandbox, port).stderr
    with site.start(SandboxSpec(debian, access=HOST)) as online:
        assert ask(online, port).stdout == b"cba"


def test_a_relay_reaches_its_one_address(site, debian, port):
    data = os.urandom(2_000_000)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        relays = (Relay(443, "127.0.0.1", port), Relay(444, *closed.getsockname()))
        with site.start(SandboxSpec(debian, access=Access(relays=relays))) as sandbox:
            assert ask(sandbox, 444).stdout == b""
            assert ask(sandbox, 443, data).stdout == data[::-1]
            assert b"ConnectionRefusedError" in ask(sandbox, port).stderr


def test_sandboxes_share_no_files_processes_or_ports(site, debian, sandbox, output, eventually):
    output(
        sandbox, "touch /tmp/mine /dev/shm/mine; python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &"
    )
    eventually(lambda: not sandbox.exec(": </dev/tcp/127.0.0.1/8000").status)
    with site.start(SandboxSpec(debian)) as other:
        assert other.exec(": </dev/tcp/127.0.0.1/8000").status
        assert output(other, "find /tmp /dev/shm -type f") == ""
        assert "python" not in output(other, "cat /proc/[0-9]*/comm")


def test_a_read_only_mount_stays_so(site, debian, tmp_path, output):
    kept, shared = tmp_path / 'kept, "a": b', tmp_path / "shared"
    kept.mkdir(), shared.mkdir()
    (kept / "file").write_text("kept")
    mounts = (Mount(kept, "/lib/new/kept"), Mount(kept / "file", "/file"), Mount(shared, "/s", writable=True))
    tools = Mount(Path(shutil.which("busybox")), "/busybox")
    with site.start(SandboxSpec(debian, mounts=(*mounts, tools))) as sandbox:
        for attempt in (
            "mount -o remount,bind,rw /file",
            "umount /file",
            "unshare -rm /busybox umount /file",
        ):
            assert sandbox.exec(f"/busybox {attempt}").status not in (0, 127)
        assert b"Read-only" in sandbox.exec("echo changed >/usr/lib/new/kept/file").stderr
        with pytest.raises(OSError, match="Read-only"):
            sandbox.upload(kept / "file", "/lib/new/kept/other")
        assert output(sandbox, "echo written >/s/new; cat /file") == "kept"
    assert (shared / "new").read_text() == "written\n"


@pytest.mark.parametrize("network", ["none", "host"])
def test_the_kernels_settings_are_read_only(site, debian, output, network):
    """They belong to the host's root, who may be the one that runs this."""
    with site.start(SandboxSpec(debian, access=Access(network))) as sandbox:
        assert output(sandbox, "find /proc/sys/kernel /sys/fs /sys/kernel -maxdepth 3 -writable; :") == ""
        assert output(sandbox, "readlink /proc/1/exe /proc/1/root /proc/1/fd/0; :") == ""


def test_no_program_of_the_host_can_be_reached_for_writing(site, sandbox, descendants):
    """A command is a fork of a helper until it starts, so /proc/self/exe is then the helper's Python."""
    helpers = [pid for pid, command in descendants(os.getpid()).items() if command.startswith("r2e-")]
    assert helpers
    assert all(os.statvfs(f"/proc/{pid}/exe").f_flag & os.ST_RDONLY for pid in helpers)


def test_an_images_own_start_up_scripts_do_not_run(site, tmp_path):
    (tmp_path / ".singularity.d/env").mkdir(parents=True)
    (tmp_path / ".singularity.d/env/00-first.sh").write_text("echo >/ran\n")
    with site.start(SandboxSpec(tmp_path)) as sandbox:
        assert sandbox.read_file("/ran") is None
        assert sandbox.read_file("/.singularity.d/env/00-first.sh")


def test_writing_in_place_leaves_only_what_was_written(site, tmp_path, output):
    root, outside = tmp_path / "root", tmp_path / "outside"
    busybox_root(root)
    outside.mkdir()
    (root / "link").symlink_to(outside)
    before = set(root.rglob("*"))
    mounts = (Mount(outside, "/link/inner"), Mount(outside, "/cache/a/b"), Mount(outside, "/used/c"))
    with site.start(SandboxSpec(root, in_place=True, access=HOST, mounts=mounts)) as sandbox:
        output(sandbox, "touch /used/new")
    assert set(root.rglob("*")) - before == {root / "used", root / "used/new"}
    assert not list(outside.iterdir())


def test_sandboxes_share_one_apptainer_and_no_namespace(site, debian, sandbox, output, descendants):
    names = "cd /proc/self/ns; readlink user mnt pid net ipc uts"
    output(sandbox, "ipcmk -Q; touch /dev/mine /dev/mqueue/mine")
    with site.start(SandboxSpec(debian)) as other:
        assert set(output(sandbox, names).split()).isdisjoint(output(other, names).split())
        assert output(other, "tail -n +2 /proc/sysvipc/msg; find /dev -name mine") == ""
        assert len(output(other, "echo /proc/[0-9]*").split()) == 2
        assert output(other, "stat -c %d:%i / /.. | uniq | wc -l") == "1"
        assert list(descendants(site.keeper_pid()).values()).count("/.singularity.d/hold") == 1
    assert site.profile(host_architecture()).container == "shared"


def test_an_images_links_do_not_lead_into_the_folders_that_are_being_mounted(site, tmp_path):
    root, kept = tmp_path / "root", tmp_path / "kept"
    (root / "etc").mkdir(parents=True)
    kept.mkdir()
    for number in range(3, 25):
        (root / "etc/hosts").unlink(missing_ok=True)
        (root / "etc/hosts").symlink_to(f"/{('proc/self', 'dev')[number % 2]}/fd/{number}/planted")
        with pytest.raises(InfrastructureError, match="nothing can be mounted"):
            site.start(SandboxSpec(root, mounts=(Mount(kept, "/kept"),)))
    assert not list(kept.iterdir())


def test_nothing_can_stand_in_for_proc(site, busybox, tmp_path):
    with pytest.raises(InfrastructureError, match="nothing can be mounted at /proc"):
        site.start(SandboxSpec(busybox, mounts=(Mount(tmp_path, "/proc"),)))
