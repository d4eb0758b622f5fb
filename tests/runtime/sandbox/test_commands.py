import os
import pty
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from r2e_release.runtime.base.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.model.sandbox_spec import ExecResult, SandboxSpec
from r2e_release.runtime.sandbox.keeper.emulation import find_emulator
from r2e_release.runtime.sandbox.keeper.holder import Holder, holder_program

pytestmark = pytest.mark.system

SLEEPERS = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -o 'sleep 90[0-9]' | sort | xargs"


def test_statuses_and_streams_are_exact(sandbox):
    assert sandbox.exec("printf out; printf err >&2; exit 255") == ExecResult(255, b"out", b"err")
    assert sandbox.exec("kill -TERM $$").status == 143
    assert sandbox.exec("kill -KILL $$").status == 137
    assert sandbox.exec("echo 1; echo 2 >/dev/stderr; echo 3", merge_output=True).stdout == b"1\n2\n3\n"
    data = os.urandom(3_000_000)
    assert sandbox.exec(["cat"], stdin=data).stdout == data
    assert sandbox.exec(["true"], stdin=data).status == 0
    assert sandbox.exec(["printf", "%s", "$HOME é" * 10_000]).stdout == "$HOME é".encode() * 10_000


@pytest.mark.parametrize(
    ("command", "options", "status", "words"),
    [
        (["absent"], {}, 127, b"absent"),
        (["/etc/passwd"], {}, 126, b"Permission denied"),
        ("true", {"cwd": "/absent"}, 126, b"/absent"),
        ("true", {"user": "absent"}, 126, b"unable to find user absent"),
        ("echo \0", {}, 126, b"null byte"),
    ],
)
def test_a_command_that_cannot_start_says_why(sandbox, command, options, status, words):
    result = sandbox.exec(command, **options)
    assert (result.status, words in result.stderr) == (status, True)


def test_long_output_keeps_its_start_and_its_end(sandbox):
    result = sandbox.exec("printf start; head -c 50000000 /dev/zero; printf end", output_limit=10)
    assert result.stdout == b"start\n[... 49999998 bytes left out ...]\n\0\0end"


def test_settings_of_the_spec_and_of_a_command(site, debian, output):
    with site.start(SandboxSpec(debian, env={"A": "1", "B": "2"}, workdir="/usr")) as sandbox:
        assert output(sandbox, "echo $A $B $PWD $HOME", env={"B": "a b"}) == "1 a b /usr /root"
        assert output(sandbox, "pwd", cwd="lib") == "/usr/lib"


def test_background_processes_last_and_may_keep_writing(sandbox, output, eventually):
    output(sandbox, "(until [ -e /go ]; do sleep 0.02; done; seq 500000 && touch /survived) &")
    output(sandbox, "touch /go")
    eventually(lambda: sandbox.read_file("/survived") is not None)


def test_tmux_lasts_between_commands(sandbox, output, eventually):
    output(sandbox, "tmux new-session -d -s main bash")
    output(sandbox, "tmux send-keys -t main 'echo $((6 * 7))th' Enter")
    eventually(lambda: "42th" in output(sandbox, "tmux capture-pane -p -t main"))


def test_orphans_are_reaped(sandbox, output, eventually):
    pid = output(sandbox, "sleep 0.1 >/dev/null 2>&1 & echo $!")
    eventually(lambda: sandbox.exec(f"kill -0 {pid}").status)


def test_cancelling_kills_all_of_that_command_and_nothing_else(sandbox, output, eventually):
    output(sandbox, "sleep 901 >/dev/null 2>&1 &")
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.exec, "echo begun; (setsid sleep 902 &); sleep 903; :", cancel=cancel)
        eventually(lambda: output(sandbox, SLEEPERS).count("sleep") == 5)  # two are in bash's arguments
        cancel.set()
    assert running.result() == ExecResult(137, b"begun\n", b"", timed_out=False)
    eventually(lambda: output(sandbox, SLEEPERS) == "sleep 901")


@pytest.mark.parametrize("command", ["trap '' TERM; sleep 900", "yes"])
def test_a_timeout_ends_a_command(sandbox, output, command):
    assert sandbox.exec(command, timeout=0.2, output_limit=100).timed_out
    assert output(sandbox, "echo alive") == "alive"


def test_commands_run_side_by_side(sandbox, output):
    meet = "touch /tmp/{0}; until [ $(ls /tmp | wc -l) = 6 ]; do sleep 0.02; done; echo {0}"
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda name: output(sandbox, meet.format(name)), "abcdef")) == list("abcdef")


def test_root_is_emulated_and_users_have_their_ids(sandbox, output):
    output(sandbox, "useradd -m -u 1234 ann && chown -R ann:ann /srv && su ann -c true && mknod /n c 1 3")
    assert output(sandbox, "mkfifo /pipe && stat -c %F /pipe") == "fifo"
    assert output(sandbox, "echo $(id -un) $(id -g) $HOME", user="ann") == "ann 1234 /home/ann"
    assert output(sandbox, "touch /srv/hers; echo $(id -u) $(id -g)", user="77:users") == "77 100"
    assert output(sandbox, "id -u") == "0"


def test_what_programs_expect_of_a_machine(sandbox, output):
    program = """if True:
        import multiprocessing, os, shutil, socket
        multiprocessing.Lock(), os.openpty()
        server = socket.create_server(("localhost", 80))
        socket.create_connection(("localhost", 80))
        socket.gethostbyname(socket.gethostname())
        print(min(shutil.disk_usage(path).total for path in ("/tmp", "/var/tmp", "/root", "/home")) >> 30)
    """
    assert int(output(sandbox, ["python3", "-c", program])) >= 2
    assert b"No space left" in sandbox.exec("echo >/dev/full").stderr
    output(sandbox, "rm -r /usr/share/perl5 && mkdir /usr/share/perl5 && mv /etc/apt /etc/moved")


def test_asking_for_a_birth_time_does_not_hang(sandbox, output):
    assert output(sandbox, "stat -c '%W %F' /etc/passwd") == "0 regular file"


def test_an_image_with_no_bash(site, busybox, output):
    with site.start(SandboxSpec(busybox)) as sandbox:
        assert output(sandbox, "echo $0") == "/bin/sh"


def test_a_foreign_architecture_runs_under_emulation(site, tmp_path):
    (other,) = set(ARCHITECTURES) - {host_architecture()}
    (tmp_path / "program").write_bytes(holder_program(other))
    (tmp_path / "program").chmod(0o755)
    with site.start(SandboxSpec(tmp_path, architecture=other)) as sandbox:
        assert sandbox.exec(["/program"]) == ExecResult(0, b"\x01", b"")
    assert site.profile(other).emulated
    assert not site.profile(host_architecture()).emulated


ATTACH = """
import sys
from pathlib import Path
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
with Site.open(Path(sys.argv[1])) as site, site.start(SandboxSpec(Path(sys.argv[2]))) as sandbox:
    sys.exit(sandbox.attach(["sh", "-c", sys.argv[3]]))
"""


def test_attaching_through_pipes(tmp_path, busybox):
    command = [sys.executable, "-c", ATTACH, tmp_path, busybox, "cat; echo err >&2; exit 4"]
    done = subprocess.run(command, input=b"typed", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (4, b"typed", b"err\n")


def test_attaching_to_a_terminal_passes_on_ctrl_c(tmp_path, busybox):
    ours, theirs = pty.openpty()
    script = "trap 'exit 5' INT; tty; while :; do sleep 0.05; done"
    command = [sys.executable, "-c", ATTACH, tmp_path, busybox, script]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs) as process, open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        assert terminal.readline().strip() == b"/dev/pts/0"
        terminal.write(b"\x03")
        assert process.wait(120) == 5


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_holder_makes_the_calls_that_it_is_told_to(tmp_path, architecture):
    program = tmp_path / "holder"
    program.write_bytes(holder_program(architecture))
    program.chmod(0o755)
    command = [program] if architecture == host_architecture() else [find_emulator(architecture), program]
    ours, theirs = socket.socketpair()
    with (
        subprocess.Popen(["sleep", "900"]) as other,
        subprocess.Popen(command, stdin=theirs, stdout=theirs) as running,
    ):
        with ours, theirs:
            holder = Holder(ours, architecture)
            holder.call("prlimit", other.pid, resource.RLIMIT_FSIZE, (5, 7))
            limits = resource.prlimit(other.pid, resource.RLIMIT_FSIZE)
            holder.call("kill", other.pid, signal.SIGKILL)
        assert (limits, other.wait(), running.wait()) == ((5, 7), -signal.SIGKILL, 0)
