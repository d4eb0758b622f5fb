"""A task's pre-agent hook, and the check of what it checked out."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Mapping
from pathlib import Path

from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.model.route import HOOK, Route
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.trial.logs import bounded, last_line, notice_lines
from r2e_release.runtime.trial.variables import quick_pip

_GIT_SECONDS = 300.0


def run_hook(sandbox: Sandbox, route: Route, cancel: threading.Event | None, *, real_users: bool) -> str:
    """Run the hook as root, confirm the checkout, and return the log."""
    user = route.task.settings.steps[0].agent_user or route.image.user or "root"
    tend = functools.partial(_tend_checkout, sandbox, route, user if real_users else "")
    tend("before", "")
    seconds = route.task.settings.environment.build_timeout_sec
    result = sandbox.exec(
        f'exec "${{BASH:-sh}}" /{HOOK}',
        env=quick_pip(route, sandbox.spec.variables),
        timeout=None if cancel else seconds,
        merge_output=True,
        cancel=cancel,
    )
    if cancel and cancel.is_set():
        raise InfrastructureError(f"stopped while {HOOK} ran")
    log = bounded(result.stdout) + notice_lines(sandbox)
    if result.timed_out:
        raise TaskError("timeout", f"{HOOK} did not finish in {seconds:g} s", log=log)
    if result.status != 0:
        raise TaskError(
            "setup-failed", f"{HOOK} exited with status {result.status}: {last_line(log)}", log=log
        )
    confirm_checkout(sandbox, route, log)
    tend("after", log)
    return log


def _tend_checkout(sandbox: Sandbox, route: Route, user: str, when: str, log: str) -> None:
    """This is no part of the hook, whose text is in the digest of a task, and so in locks."""
    wanted, checkout = route.task.mirrored_commit, route.task.checkout
    if wanted and checkout:
        script = Path(__file__).with_name("checkout.sh").read_text(encoding="utf-8")
        command = ["/bin/sh", "-c", script, "checkout.sh", when, checkout, wanted, user]
        result = sandbox.exec(command, cwd="/", timeout=_GIT_SECONDS, merge_output=True)
        if result.status != 0:
            detail = f"cannot put {checkout} on a branch: {last_line(bounded(result.stdout))}"
            raise TaskError("setup-failed", detail, log=log)


def confirm_checkout(sandbox: Sandbox, route: Route, log: str = "") -> None:
    """No trial counts on an empty folder or on another commit."""
    wanted, checkout = route.task.mirrored_commit, route.task.checkout
    if not (wanted and checkout):
        return
    # Naming the repository outright keeps git from finding one further up, and from asking who owns it.
    command = ["git", f"--git-dir={checkout}/.git", "rev-parse", "--verify", "HEAD^{commit}"]
    result = sandbox.exec(command, cwd="/", user="root", timeout=_GIT_SECONDS)
    head = result.stdout.decode(errors="replace").strip()
    if result.status != 0:
        detail = f"{checkout} is no checkout of {wanted}: {last_line(bounded(result.stderr))}"
        raise TaskError("setup-failed", detail, log=log)
    if not head.startswith(wanted.lower()):
        raise TaskError("setup-failed", f"{checkout} is at {head}, not at the base commit {wanted}", log=log)


def inputs_digest(starting: Mapping[str, TaskFiles]) -> list[tuple[str, str, str, bool, str]]:
    """The files that a hook can read, for a layer's key. Of a mode only the run bit survives a umask."""
    return [
        (folder, path, file.kind, file.kind == "file" and bool(file.mode & 0o100), _sha256(file.data))
        for folder, files in sorted(starting.items())
        for path, file in sorted(files.items())
    ]


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
