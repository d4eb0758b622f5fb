"""Where Apptainer and the tools that come with it are."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from r2e_release.runtime.errors import MachineError

_INSTALL_HINT = (
    "Load your site's module (`module load apptainer`), or install it without root: "
    "`r2e-release doctor --install`."
)
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def install_prefix() -> Path:
    """Where `doctor --install` puts Apptainer."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "r2e-release", "apptainer")


def find_apptainer() -> Path:
    chosen = os.environ.get("R2E_RELEASE_APPTAINER")
    if chosen:
        found = shutil.which(chosen)
        if not found:
            raise MachineError(
                f"R2E_RELEASE_APPTAINER is {chosen}, which is not a program",
                hint="Point it at `apptainer` or `singularity`, or unset it.",
            )
    else:
        found = (
            shutil.which("apptainer")
            or shutil.which("singularity")
            or shutil.which("apptainer", path=install_prefix() / "bin")
        )
    if not found:
        raise MachineError("neither `apptainer` nor `singularity` is on PATH", hint=_INSTALL_HINT)
    return Path(found).absolute()


def find_tool(name: str) -> Path:
    """A program such as mksquashfs. The copy that came with Apptainer is preferred: it knows zstd."""
    found = shutil.which(name, path=tool_path())
    if not found:
        raise MachineError(
            f"`{name}` is neither beside Apptainer nor on PATH",
            hint="Install squashfs-tools and squashfuse, or run `r2e-release doctor --install`.",
        )
    return Path(found).absolute()


def tool_path() -> str:
    """A PATH with Apptainer's own tools first."""
    folders: list[Path] = []
    try:
        prefix = find_apptainer().resolve().parent.parent
    except MachineError:
        pass
    else:
        folders = [prefix / "libexec/apptainer/bin", prefix / "libexec/singularity/bin", prefix / "bin"]
    folders.append(install_prefix() / "bin")
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PATH"), _SYSTEM_PATH]))


def tool_environment() -> dict[str, str]:
    """What the host's tools need in order to start, and no APPTAINER_* or SINGULARITY_* setting."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return {**kept, "PATH": tool_path(), "LC_ALL": "C"}


def apptainer_environment(home: Path) -> dict[str, str]:
    """Apptainer keeps its own files in `home`, and reads none from the user's."""
    own = dict.fromkeys(("HOME", "APPTAINER_CONFIGDIR", "SINGULARITY_CONFIGDIR"), str(home))
    return {**tool_environment(), **own}
