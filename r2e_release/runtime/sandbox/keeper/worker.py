"""A worker runs commands and moves files inside one sandbox, one request at a time.

It shares the sandbox's filesystem and a task's rights, so no link can lead it to the host. It stays outside
the sandbox's PID namespace, so tasks can neither see it nor signal it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.records import load
from r2e_release.runtime.host import linux, rlimits, seccomp
from r2e_release.runtime.host.gauges import kernel_version
from r2e_release.runtime.host.id_ranges import IDS
from r2e_release.runtime.sandbox.accounts import Account, find_account
from r2e_release.runtime.sandbox.container import MARK, kill_marked, set_mark
from r2e_release.runtime.sandbox.keeper import lister
from r2e_release.runtime.sandbox.keeper.observer import WORKER_TITLE
from r2e_release.runtime.sandbox.root.root_plan import RootPlan
from r2e_release.runtime.sandbox.traffic import channel, transfer
from r2e_release.runtime.sandbox.traffic.channel import Message

_filter = functools.cache(functools.partial(seccomp.program, host_architecture()))
#: Before this, the kernel counts all of a user's processes against the limit, not those of one sandbox.
_COUNTS_BY_NAMESPACE = kernel_version() >= (5, 14)
_HELPERS = 8  # our processes in a sandbox's user namespace


def filter_of(plan: RootPlan, *, watched: bool) -> bytes:
    """Cached, so a process that forks workers asks first."""
    watch = plan.watch if watched else ""
    return _filter(ip_sockets=plan.network != "no-sockets", real_users=plan.users == "real", watch=watch)


class IdleWorker:
    """A child of this process. It can be forked ahead of its sandbox, which it is then told on `line`."""

    def __init__(self) -> None:
        self.line, theirs = socket.socketpair()
        with theirs:
            self.pid = linux.fork(functools.partial(_work, theirs), [theirs.fileno()])


def _work(supervisor: socket.socket) -> None:
    """If the plan has a watch, `supervisor` is sent the descriptor on which its commands' calls arrive."""
    linux.set_title(WORKER_TITLE)
    try:
        post, (file, *namespaces) = channel.receive(supervisor)
    except ConnectionError:  # no sandbox needs it
        return
    caller, plan, cgroup = socket.socket(fileno=file), load(RootPlan, post["plan"]), post["cgroup"]
    if plan.order:
        with contextlib.suppress(OSError):  # then folders list as usual, which harms no task
            lister.start(plan.order)
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text("0")
    _take_limits(plan, post["cpus"])
    mark = os.getpid() << 24
    linux.prctl(linux.SET_DEATH_SIGNAL, signal.SIGKILL)
    for namespace in namespaces:
        linux.setns(namespace)
        os.close(namespace)
    sys.meta_path.clear()  # from here on, an import would load the task's code
    linux.prctl(linux.SET_DUMPABLE, 0)
    with supervisor:
        _install_filter(plan, supervisor)
    linux.keep_task_capabilities()
    with contextlib.suppress(ConnectionError):
        while True:
            request, files = channel.receive(caller)
            if request["do"] == "run":
                mark += 1
                channel.send(caller, _run({**request, "users": plan.users}, files, caller, mark))
            elif request["do"] != "kill":  # which came too late
                _serve(request, files, caller)


def _install_filter(plan: RootPlan, observer: socket.socket) -> None:
    if plan.watch:
        with contextlib.suppress(OSError):  # such as under a container runtime that has a listener of its own
            listener = seccomp.listen(filter_of(plan, watched=True))
            channel.send(observer, {}, [listener])
            os.close(listener)
            return
    seccomp.install(filter_of(plan, watched=False))


def _take_limits(plan: RootPlan, cpus: Sequence[int]) -> None:
    """Commands inherit them."""
    os.sched_setaffinity(0, cpus)
    rlimits.fix_task_limits()
    if _COUNTS_BY_NAMESPACE:
        rlimits.cap(resource.RLIMIT_NPROC, plan.shares.processes + _HELPERS)
    if plan.method != "in-place" and not plan.own_tmpfs:  # one `fallocate` could fill a disk at once
        rlimits.cap(resource.RLIMIT_FSIZE, plan.shares.scratch)


def _serve(request: Message, files: list[int], caller: socket.socket) -> None:
    made: list[int] = []
    answer: Message = {}
    try:
        if request["do"] == "extract":
            with open(files[0], "rb") as source:
                transfer.extract_inside(source, request["path"], request["name"])
        elif request["do"] == "archive":
            with open(files[0], "wb") as sink:
                transfer.archive_inside(sink, request["path"], request["limit"])
        elif request["do"] == "append":
            with open(request["path"], "ab") as file:
                file.write(request["text"].encode())
        elif request["do"] == "listen":
            made = [socket.create_server(("127.0.0.1", request["port"]), backlog=512).detach()]
        elif request["do"] == "terminal":
            made = list(os.openpty())
    except (OSError, ValueError, tarfile.TarError) as error:
        answer = {"errno": getattr(error, "errno", 0), "error": getattr(error, "strerror", "") or str(error)}
    channel.send(caller, answer, made)
    for descriptor in made:
        os.close(descriptor)


def _run(request: Message, files: list[int], caller: socket.socket, mark: int) -> Message:
    try:
        set_mark(mark)
        process = _spawn(request, files)
    except (LookupError, ValueError, subprocess.SubprocessError) as error:
        return {"status": 126, "complaint": str(error)}
    except OSError as error:
        if error.filename is None:  # it is the fork that failed
            return {"fault": f"cannot start a process in the sandbox: {error.strerror}"}
        missing = isinstance(error, FileNotFoundError) and error.filename != request["cwd"]
        return {"status": 127 if missing else 126, "complaint": f"{error.filename}: {error.strerror}"}
    finally:
        for file in files:
            os.close(file)
    if not _ends_first(process, caller):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with contextlib.suppress(BlockingIOError):  # its daemons hold the whole share, which the warden frees
            # Only a child is in the sandbox's PID namespace. It has the command's mark too.
            os.waitpid(linux.fork(lambda: kill_marked(resource.getrlimit(MARK)[0])), 0)
    status = process.wait()
    return {"status": status if status >= 0 else 128 - status}


def _spawn(request: Message, files: list[int]) -> subprocess.Popen[bytes]:
    account = find_account(request["user"], _read_table("/etc/passwd"), _read_table("/etc/group"))
    env = {"HOME": account.home, **request["env"]}
    arguments = request["command"]
    if isinstance(arguments, str):
        shell = shutil.which("bash", path=f"{env['PATH']}:/bin:/usr/bin") or "/bin/sh"
        arguments = [shell, "-c", arguments]
    plain = (account.uid, account.gid) == (0, 0) and not (request["terminal"] or request["disk_full"])
    return subprocess.Popen(
        arguments,
        stdin=files[0],
        stdout=files[1],
        stderr=files[2],
        cwd=request["cwd"],
        env=env,
        start_new_session=True,
        preexec_fn=None if plain else lambda: _prepare(account, request),  # None allows vfork
    )


def _prepare(account: Account, request: Message) -> None:
    if request["disk_full"]:
        rlimits.set_soft_limit(resource.RLIMIT_FSIZE, 0)
    if request["terminal"]:
        os.close(os.open(os.ttyname(0), os.O_RDWR))  # the first that a session's leader opens controls it
    if (account.uid, account.gid) == (0, 0):
        return
    if request["users"] != "real" or max(account.uid, account.gid) >= IDS:
        linux.new_user_namespace(account.uid, account.gid)
        return
    for stream in range(3):  # or else it could not open /dev/stdout
        if os.isatty(stream) or stat.S_ISFIFO(os.fstat(stream).st_mode):
            with contextlib.suppress(OSError):
                os.fchown(stream, account.uid, -1)
    os.setgroups([account.gid, *(it for it in account.groups if it < IDS)])
    os.setgid(account.gid)
    os.setuid(account.uid)


def _read_table(path: str) -> bytes:
    """Read again only after a change: opening a file of the image costs three round trips through FUSE."""
    try:
        found = os.stat(path)
    except OSError:
        return b""
    return _read_version(path, (found.st_ino, found.st_size, found.st_ctime_ns))


@functools.lru_cache(maxsize=4)
def _read_version(path: str, version: tuple[int, int, int]) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            return stream.read(1 << 22) if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) else b""
    except OSError:
        return b""


@functools.cache
def _child_signal() -> int:
    """A descriptor that becomes readable when a child ends."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader


def _ends_first(process: subprocess.Popen[bytes], caller: socket.socket) -> bool:
    """False if the caller asks for a kill before that, or goes."""
    child_ended = _child_signal()
    while process.poll() is None:
        if caller.fileno() in channel.ready([caller.fileno(), child_ended]):
            return False
        os.read(child_ended, 4096)
    return True
