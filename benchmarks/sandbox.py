"""The sandbox against stock Apptainer and against bare namespaces, on the same image."""

from __future__ import annotations

import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import IMPORTS, Ratio, medians
from devkit.images import base_image
from devkit.users import as_second_user
from r2e_release.runtime.host.programs import find_apptainer, find_tool
from r2e_release.runtime.host.squash import filesystem_offset
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.site import Site

_BARE = Path(__file__).with_name("bare_namespaces.sh")


def measure(folder: Path) -> Iterator[Ratio]:
    store, image = base_image()
    sif = store / image.file
    with Site.open(folder) as site:
        yield _trivial_trial(site, sif)
        with site.start(SandboxSpec(sif)) as sandbox:
            yield _one_command(sandbox, sif)
            yield _imports(sandbox, sif, folder)
        yield _layered_start(site, sif, folder / "layer")


def _apptainer(*arguments: str | Path, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, find_apptainer(), "--silent", *arguments], check=True, cwd="/")


def _run(sandbox: Sandbox, command: str | list[str]) -> None:
    result = sandbox.exec(command)
    if result.status:
        raise RuntimeError(result)


def _trivial_trial(site: Site, sif: Path) -> Ratio:
    def trial() -> None:
        with site.start(SandboxSpec(sif)) as sandbox:
            _run(sandbox, "mkdir -p /logs/verifier")
            sandbox.put({"solve.sh": TaskFile(b"touch /solved")}, "/solution")
            _run(sandbox, "bash /solution/solve.sh")
            sandbox.put(
                {"test.sh": TaskFile(b"[ -e /solved ] && echo 1 >/logs/verifier/reward.txt")}, "/tests"
            )
            _run(sandbox, "bash /tests/test.sh")
            assert sandbox.read_file("/logs/verifier/reward.txt") == b"1\n"

    ours, stock = medians(
        trial,
        lambda: _apptainer("exec", "--userns", "--containall", "--writable-tmpfs", sif, "true"),
        repeat=15,
    )
    return Ratio(
        "Sandbox alone: start, six small calls, stop", ours, stock, "one stock `apptainer exec`", 0.25
    )


def _one_command(sandbox: Sandbox, sif: Path) -> Ratio:
    """Root would put the instance in a cgroup of the host, so another user starts it."""
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o777)
        user = as_second_user(network=True) if os.getuid() == 0 else []
        stock = functools.partial(_apptainer, prefix=[*user, "env", f"APPTAINER_CONFIGDIR={home}"])
        Path(home, "startscript").write_text("#!/bin/sh\n")  # the bare base has none
        Path(home, "startscript").chmod(0o755)
        start = ["instance", "start", "--userns", "--unsquash", "--containall"]  # that user may have no FUSE
        stock(*start, "--bind", f"{home}:/.singularity.d", sif, "benchmark")
        try:
            ours, theirs = medians(
                lambda: _run(sandbox, "true"),
                lambda: stock("exec", "--userns", "--pwd", "/", "instance://benchmark", "bash", "-c", "true"),
                repeat=25,
            )
        finally:
            stock("instance", "stop", "--force", "benchmark")
    return Ratio("One command in a live sandbox", ours, theirs, "`apptainer exec instance://`", 0.1)


def _imports(sandbox: Sandbox, sif: Path, folder: Path) -> Ratio:
    (folder / "bare").mkdir()
    command = ["unshare", "-Urmnpf", "--kill-child", "sh", _BARE, find_tool("squashfuse_ll"), sif]
    command += [str(filesystem_offset(sif)), IMPORTS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder / "bare", bufsize=0, **pipes) as bare:

        def run_bare() -> None:
            bare.stdin.write(b"\n")
            assert bare.stdout.readline() == b"0\n"

        ours, floor = medians(lambda: _run(sandbox, ["python3", "-c", IMPORTS]), run_bare, repeat=9)
    return Ratio("An import-heavy run, warm", ours, floor, "bare namespaces", 1.3)


def _layered_start(site: Site, sif: Path, layer: Path) -> Ratio:
    """Each start meets a layer that is not mounted yet."""
    with site.start(SandboxSpec(sif)) as sandbox:
        files = {f"{n % 50}/{n}.py": TaskFile(os.urandom(10_000).hex().encode()) for n in range(2500)}
        sandbox.put(files, "/testbed")
        sandbox.save_layer(layer)

    def start(with_layer: Path | None) -> None:
        os.utime(layer)
        with site.start(SandboxSpec(sif, layers=(with_layer,) if with_layer else ())) as sandbox:
            _run(sandbox, "true")

    ours, trivial = medians(lambda: start(layer), lambda: start(None), repeat=15)
    return Ratio("Sandbox alone: a start on a new layer of 50 MB", ours, trivial, "a trivial start", 2)
