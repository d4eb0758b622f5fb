"""The last steps of an image's build. Images that are alike in what tools depend on share their layers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from r2e_release.images.build.root import Root
from r2e_release.images.build.step_cache import StepCache, StepResult
from r2e_release.images.rootfs.traits import APT, PROGRAMS, TOOL_FOLDERS, kinship
from r2e_release.images.tools import terminal_tools, verifier_tools
from r2e_release.images.tools.bundles import TOOLS
from r2e_release.images.tools.needs import Provisions
from r2e_release.images.tools.workbench import Workbench
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.layers.changes import is_under, walk
from r2e_release.runtime.layers.layer import read_contents

#: Raise it when the same root would get other tools.
_VERSION = 1
_PLACES = (TOOLS[1:], "usr/local/bin")

_Adder = Callable[[Workbench, Provisions], None]


def apply_provisions(
    provisions: Provisions, bench: Workbench, root: Root, steps: StepCache, base: str, state: str
) -> list[StepResult]:
    """Add `provisions` to `root`, a layer for each result. `base` and `state` are keys of its base and files.

    What the image cannot take is recorded. A dead network raises `InfrastructureError`.
    """
    results: list[StepResult] = []
    for add, wanted, patterns in _groups(provisions):
        alike = kinship(root.traits(), bench.variables, PROGRAMS, TOOL_FOLDERS, *patterns)
        key = key_of("tools", _VERSION, base, alike, wanted)
        state = key_of(state, key)
        result = steps.apply(
            key, root, functools.partial(_add, add, bench, wanted), narrow=(state, _is_portable)
        )
        bench.env.update(result.env)
        results.append(result)
        state = key_of(state, result.token)
    return results


def _groups(it: Provisions) -> Iterator[tuple[_Adder, Provisions, tuple[re.Pattern[str], ...]]]:
    if it.terminal:
        yield _add_terminal, Provisions(terminal=True), ()
    if it.apt or it.apt_bare or it.apt_update:
        yield _add_packages, Provisions(apt=it.apt, apt_bare=it.apt_bare, apt_update=True), (APT,)
    if it.uv or it.pythons:
        yield _add_uv, Provisions(uv=it.uv, pythons=it.pythons), ()


def _add(add: _Adder, bench: Workbench, provisions: Provisions) -> StepResult:
    before: Mapping[str, str] = dict(bench.env)
    bench.items, bench.log = [], []
    add(bench, provisions)
    env = dict(bench.env.items() - before.items())
    return StepResult.new("\n".join(bench.log), env=dict(sorted(env.items())), items=tuple(bench.items))


def _add_terminal(bench: Workbench, _: Provisions) -> None:
    with bench.trying("tmux"):
        terminal_tools.add_tmux(bench)
    with bench.trying("asciinema"):
        terminal_tools.add_asciinema(bench)


def _add_packages(bench: Workbench, provisions: Provisions) -> None:
    with bench.trying("apt packages"):
        verifier_tools.add_apt_packages(bench, provisions)


def _add_uv(bench: Workbench, provisions: Provisions) -> None:
    for version in provisions.uv:
        with bench.trying(f"uv {version}"):
            verifier_tools.add_uv_installer(bench, version)
    for version in provisions.pythons:
        with bench.trying(f"Python {version} for uv"):
            verifier_tools.add_python(bench, version)


def _is_portable(layer: Path) -> bool:
    """Whether it touches only the tools' folders. One that ran a package manager fits only its own root."""
    paths = (*(path for path, _ in walk(layer / "files")), *read_contents(layer).removed)
    return all(is_under(path, _PLACES) or TOOL_FOLDERS.fullmatch(path) for path in paths)
