"""The bytecode that pytest compiles at its first start in an image, which each trial would compile anew.

Python and pytest use such a file only while its source is unchanged, so it changes nothing but the time.
"""

from __future__ import annotations

import re
import stat
from collections.abc import Mapping
from pathlib import Path

from r2e_release.runtime.base.errors import machine_faults
from r2e_release.runtime.grading.witness import package_folders
from r2e_release.runtime.layers.changes import Change
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.sandbox_spec import DEFAULT_PATH, SandboxSpec
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.site import Site

_FOLDER = "tmp/r2e-bytecode"
_START = f"mkdir -p /{_FOLDER} && cd /{_FOLDER} && echo 'def test(): pass' >test_it.py && python -m pytest -q"
#: Never that of a checkout, which the image may hold at a later commit.
_INSTALLED = re.compile(r"(?:^|/)lib(?:64)?/python[\d.]*/(?:.*/)?__pycache__/[^/]+\.pyc$")
_SECONDS = 300
#: With fewer files, stacking the layer would cost more than it saves.
_FEWEST = 30


class Bytecode:
    """For sandboxes of a bare image. Nothing of a task goes into the layer, since all its tasks share it."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._has_pytest: dict[tuple[Path, ...], bool] = {}

    def is_of_use(self, bare: SandboxSpec) -> bool:
        if (files := (bare.image, *bare.layers)) not in self._has_pytest:
            with machine_faults("cannot read an image"), self._site.stack(bare.image, bare.layers) as stack:
                self._has_pytest[files] = has_pytest(stack, bare.env)
        return self._has_pytest[files]

    def save(self, bare: SandboxSpec, target: Path) -> str:
        with self._site.start(bare) as sandbox:
            return save_bytecode(sandbox, target)


def has_pytest(image: Stack, env: Mapping[str, str]) -> bool:
    programs = (folder.strip("/") for folder in env.get("PATH", DEFAULT_PATH).split(":"))
    return any(image.kind(f"{folder}/_pytest") for folder in package_folders(image, programs))


def save_bytecode(sandbox: Sandbox, target: Path) -> str:
    """Write the layer. Returns its log, which is empty if the layer is not worth using."""
    sandbox.mark()
    ended = not sandbox.exec(["/bin/sh", "-c", _START], cwd="/", timeout=_SECONDS).timed_out
    compiled = {
        path: it
        for path, it in sandbox.changes().written.items()
        if ended and stat.S_ISREG(it[0]) and _INSTALLED.search(path)
    }
    sandbox.save_change(Change(compiled), target, {})
    return f"{len(compiled)} files" if len(compiled) >= _FEWEST else ""
