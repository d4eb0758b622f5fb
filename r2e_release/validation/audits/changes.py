"""What the oracle really changed, from listings of its sandbox before and after, and how to do it again."""

from __future__ import annotations

import base64
import re
import stat
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from r2e_release.runtime.route import Route
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.streams import OUTPUT_LIMIT
from r2e_release.runtime.settings import Step
from r2e_release.runtime.taskfiles import TaskFile, TaskFiles, from_tar, subtree, to_tar
from r2e_release.runtime.trial.inputs import workdir_of
from r2e_release.runtime.trial.session import Session
from r2e_release.validation.audits.scanning import LARGEST_FILE
from r2e_release.validation.audits.shell import null_separated, run_script, text_of

#: Past either, the change is not recorded and the task counts as not audited.
MOST_FILES = 20_000
MOST_BYTES = 128 << 20

_LINE = re.compile(r"([0-9a-f]+) (\d+) ([^/]*) //(.*?)//\n", re.DOTALL)
_INSTALLED = re.compile(
    r"/(?:\.[^/]+|site-packages|dist-packages|node_modules|[^/]*\.(?:egg|egg-info|dist-info))/"
)


@dataclass(frozen=True)
class _Entry:
    mode: int
    size: int
    changed: str


@dataclass(frozen=True)
class StepChange:
    """One step's change. Paths are absolute, but in `archive`."""

    archive: str  # the files written, as a tar from the root: deflated, in base64
    added: tuple[str, ...] = ()  # those of them that were not there before
    removed: tuple[str, ...] = ()

    @property
    def written(self) -> dict[str, TaskFile]:
        files = from_tar(zlib.decompress(base64.b64decode(self.archive)))
        return {f"/{path}": file for path, file in files.items()}


class Recorder:
    """The oracle's turn, with read-only looks at the sandbox around it.

    It watches the checkout; in a task without one, all but the system's folders.
    """

    def __init__(self) -> None:
        self.changes: list[StepChange] = []
        self.complete = True

    def __call__(self, session: Session, step: Step) -> None:
        before = _list(session.sandbox, session.route)
        session.solve(step)
        after = _list(session.sandbox, session.route)
        change = None if before is None or after is None else _compare(session, before, after)
        if change:
            self.changes.append(change)
        else:
            self.complete = False


def is_installed(path: str) -> bool:
    """Whether a tool put this file there, rather than the solution's author: a package, a cache, git."""
    return bool(_INSTALLED.search(path))


def replay(sandbox: Sandbox, checkout: str, change: StepChange) -> None:
    written = change.written
    files = [path for path, file in written.items() if file.kind != "folder"]
    _for_paths(sandbox, [*change.removed, *files], "rm", "-rf")
    if written:
        sandbox.put(subtree(written, checkout), checkout)
    # As after an edit: compiled files and build products must see that these are newer.
    _for_paths(sandbox, [path for path in files if written[path].kind == "file"], "touch")


def _for_paths(sandbox: Sandbox, paths: list[str], *command: str) -> None:
    if paths:
        run_script(sandbox, "for-paths.sh", *command, stdin=null_separated(paths))


def _list(sandbox: Sandbox, route: Route) -> dict[str, _Entry] | None:
    """None where the image has no `find` or `stat`, or the listing was cut short."""
    workdir = workdir_of(route, route.task.settings.environment)
    folders = (
        [route.task.checkout] if route.task.checkout else ["--all", *([workdir] if workdir != "/" else [])]
    )
    listing = run_script(sandbox, "list-files.sh", *folders).stdout
    if len(listing) > OUTPUT_LIMIT:  # its middle is left out
        return None
    output = text_of(listing)
    entries, position = {}, 0
    while line := _LINE.match(output, position):
        entries[line[4]] = _Entry(int(line[1], 16), int(line[2]), line[3])
        position = line.end()
    return entries if output[position:] == "end\n" else None


def _compare(
    session: Session, before: Mapping[str, _Entry], after: Mapping[str, _Entry]
) -> StepChange | None:
    def kind(path: str, listing: Mapping[str, _Entry]) -> int | None:
        return stat.S_IFMT(listing[path].mode) if path in listing else None

    changed = {
        path: entry
        for path, entry in after.items()
        if kind(path, before) != kind(path, after) or (entry != before[path] and not stat.S_ISDIR(entry.mode))
    }
    removed = [path for path in before if kind(path, before) != kind(path, after)]
    if not session.route.task.checkout:  # nothing is replayed, so keep only what could be an answer
        changed = {
            path: entry
            for path, entry in changed.items()
            if stat.S_ISREG(entry.mode) and entry.size <= LARGEST_FILE and not is_installed(path)
        }
    if len(changed) > MOST_FILES or sum(entry.size for entry in changed.values()) > MOST_BYTES:
        return None
    archive = to_tar(_read(session.sandbox, changed.items()))
    added = sorted(path for path in changed if path not in before)
    return StepChange(
        base64.b64encode(zlib.compress(archive, 1)).decode(), tuple(added), tuple(sorted(removed))
    )


def _read(sandbox: Sandbox, entries: Iterable[tuple[str, _Entry]]) -> TaskFiles:
    files = {}
    for path, entry in entries:
        name, mode = path.lstrip("/"), stat.S_IMODE(entry.mode)
        if stat.S_ISDIR(entry.mode):
            files[name] = TaskFile(b"", mode, "folder")
        elif stat.S_ISLNK(entry.mode):
            target = sandbox.exec(["readlink", path], cwd="/", user="root").stdout
            files[name] = TaskFile(target.removesuffix(b"\n"), mode, "link")
        elif stat.S_ISREG(entry.mode) and (data := sandbox.read_file(path, MOST_BYTES)) is not None:
            files[name] = TaskFile(data, mode)
    return files
