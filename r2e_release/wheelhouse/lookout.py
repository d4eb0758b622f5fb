"""Tells whether a run in the wheel search would have gone the same way offline, and so is a trial already."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from r2e_release.downloads.recorder import Recorder
from r2e_release.runtime.model.route import WHEELS_MOUNT
from r2e_release.runtime.model.sandbox_spec import Mount
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.wheel_view import normal_name, project_of
from r2e_release.wheelhouse.install_failures import failed_installs, required_project
from r2e_release.wheelhouse.recording_index import RecordingIndex

_PIP_LOG = "/.r2e-pip.log"
_LONGEST_LINE = 1 << 16
_SATISFIED = re.compile(r"Requirement already (?:satisfied|up-to-date): ([\w.-]+)")
_INSTALLED = re.compile(r"Successfully installed (.*)")


@dataclass(frozen=True)
class Traffic:
    """What one run had from outside."""

    got_something: bool  # besides `took`
    took: frozenset[str] = frozenset()  # the wheels that pip downloaded
    lacked: frozenset[str] = frozenset()  # the projects that it could not install
    was_cut_off: bool = False  # it lacked one for which the index was never asked

    def is_as_offline(self, wheels: Iterable[str]) -> bool:
        """`wheels` must leave pip no choice: of each project that it needed, just the file that it took."""
        needed = self.lacked | set(map(project_of, self.took))
        offered = {wheel.rpartition("/")[2] for wheel in wheels if project_of(wheel) in needed}
        is_forced = offered == self.took and len(offered) == len(needed - self.lacked)
        return is_forced and not (self.got_something or self.was_cut_off)


class Lookout:
    def __init__(self, index: RecordingIndex, recorder: Recorder | None, site: Site, folder: Path) -> None:
        """Scripts often discard what pip says, so it keeps a log in `folder`."""
        self._index, self._recorder, self._log = index, recorder, folder / "pip.log"
        self._log.touch()
        self._log.chmod(0o666)
        bare = index.access(site)
        log = Mount(self._log, _PIP_LOG, writable=True)  # only the file, so a task cannot swap it for a link
        env = {**bare.env, "PIP_LOG": _PIP_LOG}
        #: In place of the wheelhouse.
        self.access = replace(bare, env=env, mounts=(*bare.mounts, log), web=recorder)
        env = {name: value for name, value in env.items() if name.lower() != "no_proxy"}  # tests may read it
        env["PIP_FIND_LINKS"] = f"{WHEELS_MOUNT}/simple"
        #: Beside the wheelhouse, which pip then does not use.
        self.beside = replace(self.access, env=env, mounts=(log,))

    def pip_lines(self, start: int = 0) -> Iterator[str]:
        with self._log.open(errors="replace") as stream:
            stream.seek(start)
            yield from iter(lambda: stream.readline(_LONGEST_LINE), "")

    def watch(self) -> Callable[[Iterable[str]], Traffic]:
        """Call it before a run, and what it returns afterwards, with the run's logs.

        A look at a project's page counts for nothing where the installer then found that it had the
        newest version, or that there is none to install.
        """
        start, pages = self._log.stat().st_size, Counter(self._index.pages)
        sent_before, contacts = len(self._index.sent), self._contacts()

        def traffic(logs: Iterable[str]) -> Traffic:
            self._index.check()
            failed = failed_installs(itertools.chain(self.pip_lines(start), logs))
            lacked = frozenset(map(required_project, failed))
            asked = (Counter(self._index.pages) - pages).keys()
            had = {normal_name(it) for line in self.pip_lines(start) for it in _SATISFIED.findall(line)}
            sent = self._index.sent[sent_before:]
            took = frozenset(file for file, _ in sent)
            got = (
                self.access.network != "none"
                or self._contacts() != contacts
                or (sent and not self._are_plain_installs(sent, start))
                or asked - lacked - had - set(map(project_of, took))
            )
            return Traffic(bool(got), took, lacked, was_cut_off=not lacked <= asked)

        return traffic

    def _are_plain_installs(self, sent: Sequence[tuple[str, bool]], start: int) -> bool:
        """Whether each file is a wheel that pip installed, and no other version of its project was.

        Offline, every pip command sees that wheel, even one of a Python for which the index would hide it.
        """
        if len(self._index.pythons) > 1 or not all(by_pip and it.endswith(".whl") for it, by_pip in sent):
            return False
        taken = {(project_of(file), file.split("-")[1]) for file, _ in sent}
        lists = (names for line in self.pip_lines(start) for names in _INSTALLED.findall(line))
        releases = (release.rpartition("-") for names in lists for release in names.split())
        installed = {(normal_name(name), version) for name, _, version in releases}
        return taken == {it for it in installed if it[0] in dict(taken)}

    def _contacts(self) -> int:
        return self._recorder.contacts if self._recorder else 0
