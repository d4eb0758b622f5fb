"""A process that does builds' file operations as the root of the keeper's user namespace.

Images hold read-only folders and files of mode 000, which their unprivileged owner could neither fill nor
pack. The process sees the keeper's mounts, and sandboxes see those that it makes. It also has a umask of its
own, and lets parallel builds use more than one core.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import r2e_release
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.process import describe_status
from r2e_release.runtime.host import linux

P = ParamSpec("P")
T = TypeVar("T")

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class Worker:
    def __init__(self, keeper: int) -> None:
        self.keeper = keeper
        code = str(Path(r2e_release.__file__).parent.parent)
        places = map(os.path.abspath, (*filter(None, sys.path), code))
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-X", "utf8", "-c", _START, str(keeper), *places],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """A call that is under way in another thread raises `InfrastructureError`."""
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`function(...)` in the worker. It, its arguments and its result must be picklable."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((function, args, kwargs), self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError, ValueError):
            self._process.kill()
            status = describe_status(self._process.wait())
            raise InfrastructureError(f"the process that writes the image's files {status}") from None
        except BaseException:  # its answer would be taken for the next call's
            self.close()
            raise
        if error is not None:
            raise error
        return cast(T, result)


def serve(keeper: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.umask(0o022)
    for namespace in [os.open(f"/proc/{keeper}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt")]:
        linux.setns(namespace)
        os.close(namespace)
    while True:
        try:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer: tuple[object, Exception | None]
        try:
            answer = (function(*args, **kwargs), None)
        except Exception as error:
            answer = (None, error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
