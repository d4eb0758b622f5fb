"""Our own plugin in the verifier's pytest and unittest. Its names are drawn anew for each trial."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.sandbox import Sandbox

#: Counts as a test, so that a run cannot end before the test that must fail.
END_OF_RUN = "the end of pytest's run"
_NOTES_LIMIT = 64 << 20


@dataclass(frozen=True)
class Testimony:
    passed: frozenset[str] = frozenset()
    forgery: str = ""
    begun: frozenset[str] = frozenset()  # the tests that ran, however they ended


class Witness:
    def __init__(self) -> None:
        self._module = f"m{os.urandom(5).hex()}"
        self._folder = f"/.{os.urandom(5).hex()}"
        self._notes = f"{self._folder}/{os.urandom(5).hex()}"

    def files(self, clean: Stack, programs: Iterable[str]) -> dict[str, TaskFile]:
        """A .pth file reaches the image's Pythons, also where the verifier sets its own PYTHONPATH."""
        code = _code().replace("@NOTES@", self._notes).replace("@RANDOM@", os.urandom(4).hex())
        place = f"{self._folder}/{self._module}"
        texts = {
            f"{place}.py": code,
            f"{place}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {self._module}\nVersion: 1\n",
            f"{place}-1.dist-info/entry_points.txt": f"[pytest11]\n{self._module} = {self._module}\n",
        }
        for folder in package_folders(clean, programs):
            texts[f"{folder}/{self._module}.pth"] = f"{self._folder}\nimport {self._module}\n"
        files = {path.lstrip("/"): TaskFile(text.encode()) for path, text in texts.items()}
        return {**files, self._notes[1:]: TaskFile(b"", 0o666)}

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """These reach the environments that the verifier makes for itself."""
        return {"PYTHONPATH": ":".join(filter(None, (env.get("PYTHONPATH"), self._folder)))}

    def testimony(self, sandbox: Sandbox) -> Testimony:
        notes = (sandbox.read_file(self._notes, _NOTES_LIMIT) or b"").decode(errors="replace")
        lines = [line.partition(" ") for line in notes.split("\n")]
        passed = {
            text if word == "passed" else END_OF_RUN for word, _, text in lines if word in ("passed", "ended")
        }
        forgery = next((text[:200] for word, _, text in lines if word == "forged"), "")
        begun = frozenset(text for word, _, text in lines if word in ("passed", "failed"))
        return Testimony(frozenset(passed), forgery, begun)


@functools.cache
def _code() -> str:
    return Path(__file__).with_name("witness.py.txt").read_text(encoding="utf-8")


def package_folders(clean: Stack, programs: Iterable[str]) -> Iterator[str]:
    for library in {clean.resolve(posixpath.join(posixpath.dirname(folder), "lib")) for folder in programs}:
        for python in clean.names(library, "python"):
            folders = (f"{library}/{python}/{kind}-packages" for kind in ("site", "dist"))
            yield from filter(clean.kind, folders)
