"""One Apptainer instance on a private copy of the image."""

from __future__ import annotations

import contextlib
import csv
import errno
import functools
import io
import itertools
import os
import shlex
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.host import cpus
from r2e_release.runtime.host.programs import apptainer_environment
from r2e_release.runtime.host.rlimits import fix_task_limits
from r2e_release.runtime.model.downloads import Door
from r2e_release.runtime.model.sandbox_spec import Mount
from r2e_release.runtime.sandbox.container import (
    METADATA,
    OPTIONS,
    Container,
    kill_marked,
    require_isolation,
    set_mark,
)
from r2e_release.runtime.sandbox.root import root_plan
from r2e_release.runtime.sandbox.root.finishing import finish_root
from r2e_release.runtime.sandbox.root.root_plan import HOSTNAME, RootPlan
from r2e_release.runtime.sandbox.root.stubs import Stubs
from r2e_release.runtime.sandbox.root.tracker import Tracker
from r2e_release.runtime.sandbox.traffic.channel import Message

_HERE = Path(__file__).parent
_SHELL = ("/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"')
_NOTHING_THERE = 66
_EXITING = 4  # PF_EXITING
_marks = itertools.count(1)


class InstanceContainer:
    def __init__(self, program: Path, plan: RootPlan) -> None:
        self._program, self._plan = program, plan
        self._name = f"r2e-{plan.folder.name}"
        self._env = apptainer_environment(plan.folder)
        self._jobs = plan.folder / "metadata/jobs"
        self._stubs = Stubs(plan.root)
        self._lock = threading.Lock()
        self._watcher: subprocess.Popen[bytes] | None = None
        self._process: int | None = None  # the /proc folder of its first process, which no later one can take
        self.mounts: Sequence[Path] = ()
        self._cpus, self._seats = cpus.take_cpus(plan.folder.parent.parent, plan.cpus)
        try:
            self._start()
        except BaseException:
            self.stop()
            raise

    def _start(self) -> None:
        plan = self._plan
        if plan.method == "copy":
            root_plan.copy_root(plan)
        self._tracker = Tracker(plan, touched=finish_root(plan))
        self._jobs.mkdir(parents=True)
        self._jobs.with_name("env").mkdir()
        self._jobs.with_name("startscript").write_bytes((_HERE / "startscript.sh").read_bytes())
        self._jobs.with_name("startscript").chmod(0o755)
        options = [*OPTIONS, "--contain", "--hostname", HOSTNAME, "--pid-file", str(plan.folder / "pid")]
        options += ["--net", "--network", "none"] if plan.network == "none" else []
        metadata = Mount(self._jobs.parent, self._stubs.add(METADATA))  # it hides the image's own scripts
        for mount in (metadata, *root_plan.make_mounts(plan, self._stubs, address="")):
            options += ["--mount", _spelt(mount)]
        with tempfile.TemporaryFile(dir=plan.folder) as words:
            self._watcher = watcher = subprocess.Popen(
                ["/bin/sh", _HERE / "watch.sh", self._program, self._name, *options, plan.root],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=words,
                cwd="/",
                env=self._env,
                start_new_session=True,
            )
            assert watcher.stdout
            if not watcher.stdout.readline():
                words.seek(0)
                cause = words.read().decode(errors="replace").strip()[-2000:]
                raise InfrastructureError(f"{self._program.name} could not start the sandbox: {cause}")
        pid = int((plan.folder / "pid").read_text())
        self._process = os.open(f"/proc/{pid}", os.O_RDONLY)
        require_isolation(pid, plan.network)

    def begin(self, request: Message, files: Sequence[int] = ()) -> _ExecJob:
        if not self.is_alive(ask=False):
            raise ConnectionResetError
        mark = os.getpid() << 24 | next(_marks) % (1 << 24)
        script = self._jobs / str(mark)
        script.write_bytes(os.fsencode(f"set -- {shlex.join(_arguments(request))}\n") + _job_script())
        command = [str(self._program), "--silent", "exec", "--cleanenv", "--pwd", "/"]
        command += [f"instance://{self._name}", "/bin/sh", f"{METADATA}/jobs/{mark}"]
        return _ExecJob(command, self._env, request, files, script, mark, self._cpus)

    def is_alive(self, *, ask: bool) -> bool:
        with self._lock:
            if self._process is None:
                return False
            try:
                with open("stat", "rb", opener=functools.partial(os.open, dir_fd=self._process)) as stream:
                    return not int(stream.read().rpartition(b")")[2].split()[6]) & _EXITING
            except OSError:
                return False

    def used_up(self) -> Sequence[str]:
        return ()

    def track(self, request: Message) -> Message:
        return self._tracker.answer(request)

    def join(self, other: Container, folders: Sequence[str]) -> None:
        raise TaskError(
            "setup-failed",
            "its sealed verifier must reach the agent's servers, which `instance` mode cannot arrange; "
            "use a node with user namespaces, or a release with `grading.mode: plain`",
        )

    def open_doors(self, doors: Sequence[Door]) -> list[int]:
        raise NotImplementedError("see `Site.serves_downloads`")

    def save(self, target: Path) -> None:
        self.stop()
        self._tracker.save_all(target)

    def stop(self) -> None:
        with self._lock:
            if self._watcher:
                self._watcher.communicate(b"\n")
                self._watcher = None
            if self._process is not None:
                os.close(self._process)
                self._process = None
            if self._seats >= 0:
                os.close(self._seats)
                self._seats = -1
            self._stubs.remove()


def _spelt(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    line = io.StringIO()
    csv.writer(line).writerow(fields if mount.writable else [*fields, "ro"])
    return line.getvalue().removesuffix("\r\n")


@functools.cache
def _job_script() -> bytes:
    return (_HERE / "job.sh").read_bytes()


def _take_limits(mark: int, allowed: Sequence[int]) -> None:
    set_mark(mark)
    os.sched_setaffinity(0, allowed)
    fix_task_limits()


def _arguments(request: Message) -> list[str]:
    if request["do"] == "run":
        command = request["command"]
        env = [f"{name}={value}" for name, value in {"HOME": "/root", **request["env"]}.items()]
        return ["run", request["cwd"], *env, *([*_SHELL, command] if isinstance(command, str) else command)]
    if request["do"] == "extract":
        return ["extract", request["path"], request["name"] or ""]
    if request["do"] == "archive":
        return ["archive", request["path"], "" if request["limit"] is None else "only-files"]
    return ["hand_out", f"listen({request['port']:d})" if request["do"] == "listen" else "os.openpty()"]


class _ExecJob:
    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        request: Message,
        files: Sequence[int],
        script: Path,
        mark: int,
        allowed: Sequence[int],
    ) -> None:
        self._request, self._mark = request, mark
        with contextlib.ExitStack() as stack:
            stack.callback(script.unlink, missing_ok=True)
            self._words = stack.enter_context(tempfile.TemporaryFile(dir=script.parent))
            self._line, theirs = socket.socketpair()
            stack.enter_context(self._line)
            streams = {
                "run": [*files],
                "extract": [*files, subprocess.DEVNULL, self._words.fileno()],
                "archive": [subprocess.DEVNULL, *files, self._words.fileno()],
            }.get(request["do"], [theirs.fileno(), subprocess.DEVNULL, self._words.fileno()])
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=streams[0],
                    stdout=streams[1],
                    stderr=streams[2],
                    cwd="/",
                    env=env,
                    start_new_session=True,
                    preexec_fn=functools.partial(_take_limits, mark, allowed),
                )
            self._done, ending = os.pipe()
            stack.callback(os.close, self._done)
            threading.Thread(target=self._wait, args=(ending,), daemon=True).start()
            self._resources = stack.pop_all()

    def _wait(self, ending: int) -> None:
        self._process.wait()
        os.close(ending)

    def fileno(self) -> int:
        return self._done

    def kill(self) -> None:
        kill_marked(self._mark)
        self._process.kill()

    def finish(self) -> tuple[Message, list[int]]:
        with self._resources:
            status = self._process.wait()
            self._words.seek(0)
            words = self._words.read(2000).decode(errors="replace").strip()
            if self._request["do"] == "run":
                return {"status": status if status >= 0 else 128 - status}, []
            if status == _NOTHING_THERE:
                return {"errno": errno.ENOENT, "error": os.strerror(errno.ENOENT)}, []
            if status and self._request.get("limit") is None:  # with a limit, the reader hangs up early
                number = next(
                    (number for number in errno.errorcode if f": {os.strerror(number)}" in words), 0
                )
                return {"errno": number, "error": words or f"status {status}"}, []
            if self._request["do"] in ("listen", "terminal"):
                return {"error": words}, socket.recv_fds(self._line, 1, 2)[1]
            return {}, []
