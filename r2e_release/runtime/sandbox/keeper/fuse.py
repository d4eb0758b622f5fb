"""Each image or layer is mounted once, with squashfuse, however many sandboxes use it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.errors import InfrastructureError
from r2e_release.runtime.sandbox import squash
from r2e_release.runtime.sandbox.keeper import linux

MOST_IDLE = 16
_DEADLINE = 120


@dataclass
class _Mounted:
    identity: str
    server: subprocess.Popen[bytes]
    users: int = 0


class Mounts:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._mounted: dict[str, _Mounted] = {}  # by folder name, least recently used first

    def acquire(self, file: Path, program: Path) -> str:
        """The name of the folder at which `file` is mounted."""
        identity = squash.identity(file)
        name = next((name for name, entry in self._mounted.items() if entry.identity == identity), "")
        if name:
            entry = self._mounted.pop(name)
        else:
            name = os.urandom(6).hex()
            entry = _Mounted(identity, _mount(program, file, self._home / name))
        entry.users += 1
        self._mounted[name] = entry
        return name

    def release(self, name: str) -> None:
        if name in self._mounted:
            self._mounted[name].users -= 1
        for idle in [name for name, entry in self._mounted.items() if not entry.users][:-MOST_IDLE]:
            self._drop(idle)

    def forget(self, pid: int) -> None:
        """A child has ended. If it served a mount, the next user gets a new one."""
        for name, entry in list(self._mounted.items()):
            if entry.server.pid == pid:
                entry.server.returncode = -1
                self._drop(name)

    def close(self) -> None:
        for name in list(self._mounted):
            self._drop(name)

    def _drop(self, name: str) -> None:
        _unmount(self._mounted.pop(name).server, self._home / name)


def _mount(program: Path, file: Path, folder: Path) -> subprocess.Popen[bytes]:
    os.close(os.open("/dev/fuse", os.O_RDWR))  # for the plainest message
    options = f"ro,offset={squash.filesystem_offset(file)},uid=0,gid=0"
    folder.mkdir()
    log = folder.with_suffix(".log")
    with log.open("w+b") as words:
        log.unlink()
        server = subprocess.Popen(
            [program, "-f", "-o", options, file, folder],
            stdout=words,
            stderr=words,
            preexec_fn=lambda: linux.prctl(linux.SET_DEATH_SIGNAL, signal.SIGKILL),
        )
        started = time.monotonic()
        while not os.path.ismount(folder):
            waited = time.monotonic() - started
            if server.poll() is not None or waited > _DEADLINE:
                _unmount(server, folder)
                words.seek(0)
                cause = words.read(1000).decode(errors="replace").strip() or "it did not answer"
                raise InfrastructureError(f"{program.name} cannot mount {file.name}: {cause}")
            time.sleep(0.001 + waited / 20)
    return server


def _unmount(server: subprocess.Popen[bytes], folder: Path) -> None:
    server.kill()
    server.wait()
    with contextlib.suppress(OSError):
        linux.unmount(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()
