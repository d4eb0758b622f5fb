"""What the oracle really changed, kept as a layer, and how to do it again."""

from __future__ import annotations

import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.base.files import publishing, sha256_file
from r2e_release.runtime.base.integrity import has_digest
from r2e_release.runtime.layers.changes import Change, is_under
from r2e_release.runtime.layers.layer import read_contents
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.model.task_trees import read_tree
from r2e_release.runtime.model.taskfiles import TaskFile, subtree
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.trial_files import AGENT_LOGS, SOLUTION, workdir_of
from r2e_release.runtime.trial.trial_session import Session
from r2e_release.validation.audits.audit_scripts import null_separated, run_script
from r2e_release.validation.audits.content_scanner import LARGEST_FILE

#: Past either, the change is not recorded and the task counts as not audited.
MOST_FILES = 20_000
MOST_BYTES = 128 << 20

_INSTALLED = re.compile(
    r"/(?:\.[^/]+|site-packages|dist-packages|node_modules|[^/]*\.(?:egg|egg-info|dist-info))/"
)
_NOT_THE_TASKS = re.compile(
    r"(?:bin|boot|dev|etc|lib[^/]*|opt|proc|run|sbin|sys|usr|var|logs|setup_files|solution|tests|wheelhouse)"
    r"(?:/|$)"
)
_OWN = (SOLUTION[1:], AGENT_LOGS[1:])


@dataclass(frozen=True)
class StepLayer:
    """Names the layer of one step's change. It is empty where nothing changed."""

    file: str = ""
    sha256: str = ""
    # Version 0.1.0 kept the change in these. Its journals load only if every key is known here.
    archive: str = ""  # a change of that form is recorded again where an audit needs it
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def is_intact(self, store: Path) -> bool:
        return has_digest(store / self.file, self.sha256) if self.file else not self.archive


@dataclass(frozen=True)
class StepChange:
    """One step's change, by absolute paths."""

    written: Mapping[str, TaskFile]
    added: tuple[str, ...] = ()  # those of them that were not there before
    removed: tuple[str, ...] = ()


class Recorder:
    """The oracle's turn. Watches the checkout; in a task without one, all but the system's folders."""

    def __init__(self, place: Callable[[int], Path]) -> None:
        """`place` gives the file for a step's layer, by the step's number."""
        self.layers: list[StepLayer] = []
        self.complete = True
        self.confined = True  # all that it changed was watched, but for its own script and logs
        self._place = place

    def __call__(self, session: Session, step: Step) -> None:
        task, sandbox = session.route.task, session.sandbox
        home = task.checkout or workdir_of(session.route, task.settings.environment)
        (real,) = sandbox.mark(home)
        session.solve(step)
        whole = sandbox.changes()
        change = _watched(whole, real, in_checkout=bool(task.checkout))
        self.confined &= all(is_under(it, {real, *_OWN}) or _is_bytecode(it) for it in _touched(whole))
        if len(change.written) > MOST_FILES or sum(size for _, size in change.written.values()) > MOST_BYTES:
            self.complete = False
        elif change.written or change.removed:
            path = self._place(len(self.layers))
            with publishing(path) as private:
                sandbox.save_change(change, private, {"added": change.added, "real": real, "home": home})
            self.layers.append(StepLayer(path.name, sha256_file(path)))
        else:
            self.layers.append(StepLayer())


def is_installed(path: str) -> bool:
    """Whether a tool put this file there, rather than the solution's author: a package, a cache, git."""
    return bool(_INSTALLED.search(path))


def _is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"/{path}/"


def _touched(change: Change) -> set[str]:
    """Without the folders that only hold a change."""
    files = (path for path, (mode, _) in change.written.items() if not stat.S_ISDIR(mode))
    return {*files, *change.added, *change.removed}


def _watched(change: Change, home: str, *, in_checkout: bool) -> Change:
    def is_watched(path: str) -> bool:
        elsewhere = not (in_checkout or path.startswith(".") or _NOT_THE_TASKS.match(path))
        at_home = is_under(path, {home}) or (in_checkout and home == ".")
        return (at_home or elsewhere) and not _is_bytecode(path)

    def is_kept(path: str, mode: int, size: int) -> bool:
        if in_checkout:
            return not stat.S_ISFIFO(mode) and (path in new or not stat.S_ISDIR(mode))
        # Nothing is replayed, so keep only what could be an answer.
        return stat.S_ISREG(mode) and size <= LARGEST_FILE and not is_installed(f"/{path}")

    new = {*change.added, *change.removed}
    written = {path: it for path, it in change.written.items() if is_watched(path) and is_kept(path, *it)}
    added = tuple(path for path in change.added if path in written)
    return Change(written, added, tuple(filter(is_watched, change.removed)))


def read_change(layer: StepLayer, store: Path, site: Site) -> StepChange:
    if not layer.file:
        return StepChange({})
    with site.read_only_root(store / layer.file) as root:
        contents, files = read_contents(root.parent), read_tree(root)
    real, home = contents.notes["real"], contents.notes["home"].rstrip("/")

    def absolute(path: str) -> str:
        """A checkout that is reached through a link keeps the name that the task gives it."""
        return home + path.removeprefix(real) if is_under(path, {real}) else f"/{path}"

    written = {absolute(path): file for path, file in files.items()}
    added, removed = (tuple(map(absolute, paths)) for paths in (contents.notes["added"], contents.removed))
    return StepChange(written, added, removed)


def replay(sandbox: Sandbox, checkout: str, change: StepChange) -> None:
    files = [path for path, file in change.written.items() if file.kind != "folder"]
    _for_paths(sandbox, [*change.removed, *files], "rm", "-rf")
    if change.written:
        sandbox.put(subtree(change.written, checkout), checkout)
    # As after an edit: compiled files and build products must see that these are newer.
    _for_paths(sandbox, [path for path in files if change.written[path].kind == "file"], "touch")


def _for_paths(sandbox: Sandbox, paths: list[str], *command: str) -> None:
    if paths:
        run_script(sandbox, "for-paths.sh", *command, stdin=null_separated(paths))
