"""A sandbox's root as an overlay on its image: the kernel's, or fuse-overlayfs where scratch takes none."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from r2e_release.runtime.host import linux
from r2e_release.runtime.host.programs import find_tool
from r2e_release.runtime.layers.layer import make_whiteouts
from r2e_release.runtime.sandbox.keeper import fuse


def mount_overlay(
    folder: Path, image: Path, layers: Sequence[Path], method: str
) -> subprocess.Popen[bytes] | None:
    """At `folder/root`, with its writes in `folder/upper`. Returns the process that serves it, if any."""
    with contextlib.ExitStack() as stack:
        # The options name links in the sandbox's folder, so /proc/mounts shows no path of the host.
        os.chdir(folder)
        stack.callback(os.chdir, "/")
        for name in ("root", "upper", "work"):
            os.mkdir(name)
        os.symlink(image, "image")
        lower = "image"
        for number, layer in enumerate(layers):
            if make_whiteouts(layer, Path(f"-{number}"), named=method == "fuse-overlayfs"):
                lower = f"-{number}:{lower}"
            os.symlink(layer / "files", str(number))
            lower = f"{number}:{lower}"
        options = f"lowerdir={lower},upperdir=upper,workdir=work"
        if method == "fuse-overlayfs":
            command = [str(find_tool("fuse-overlayfs")), "-f", "-o", f"{options},noacl,fsync=0", "root"]
            return fuse.serve(command, folder / "root", "the sandbox's root")
        try:  # `volatile` spares a sync of the whole disk
            linux.mount("overlay", "root", "overlay", options=f"{options},userxattr,volatile")
        except OSError:
            linux.mount("overlay", "root", "overlay", options=f"{options},userxattr")
        return None
