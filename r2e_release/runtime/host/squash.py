"""The squashfs filesystem in a SIF or a layer: where it starts, and packing and unpacking one."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.process import run
from r2e_release.runtime.host.programs import find_tool, tool_environment
from r2e_release.runtime.host.sif import FILESYSTEM_OFFSET, finish_sif, is_sif, read_sif

#: The time of every file in an image, 2000-01-01. It differs from that of a task's files, or a solution's
#: file of the same size would pass for the source of the image's .pyc.
IMAGE_TIME = 946684800

_SQUASHFS = b"hsqs"
_COMPRESSORS = {"zstd": ("-comp", "zstd", "-Xcompression-level", "3"), "gzip": ("-comp", "gzip")}


def identity(path: Path) -> str:
    """A name that changes when the file is replaced. Its content is not read."""
    found = path.stat()
    facts = (path.resolve(), found.st_ino, found.st_size, found.st_mtime_ns)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def filesystem_offset(path: Path) -> int:
    """Where the root filesystem starts. A file that is cut short is refused here, not at some later read."""
    with contextlib.suppress(ValueError), path.open("rb") as stream:
        offset = read_sif(path).offset if is_sif(path) else 0
        stream.seek(offset)
        superblock = stream.read(48).ljust(48, b"\0")
        if superblock[:4] == _SQUASHFS and offset + int.from_bytes(superblock[40:], "little") <= stream.seek(
            0, 2
        ):
            return offset
    raise InfrastructureError(
        f"{path} is not a whole SIF or squashfs file", hint="Copy or download it again."
    )


def processors(most: int = 8) -> list[str]:
    """The option that keeps a squashfs tool from starting threads for every CPU of the node.

    mksquashfs 4.7 refuses to start with less than about 5.5 MB of `-mem` for each.
    """
    return ["-processors", str(min(most, len(os.sched_getaffinity(0))))]


def place_of(path: Path) -> tuple[Path, str]:
    """The file that holds an image or a layer, and the layer's folder in it if that file is a pack."""
    return (path.parent, path.name) if path.parent.is_file() else (path, "")


def unpack(path: Path, folder: Path, only: str = "") -> None:
    """With `only`, `folder` gets just that folder of the file."""
    options = ["-no-progress", "-no-xattrs", *processors(), "-offset", str(filesystem_offset(path))]
    command = [str(find_tool("unsquashfs")), *options, "-dest", str(folder), str(path), *filter(None, [only])]
    done = run(command, env=tool_environment(), check=False)
    lines = done.stderr.decode(errors="replace").splitlines()
    faults = [line for line in lines if line.strip() and " device " not in line]  # /dev is mounted over
    if done.returncode and (faults or not lines):
        raise InfrastructureError(
            f"cannot unpack {path.name}: {' '.join(faults[:3]) or 'unsquashfs was killed'}"
        )


def pack(folder: Path, path: Path) -> None:
    options = ["-noappend", "-all-root", "-no-xattrs", "-no-progress", "-exit-on-error"]
    options += ["-comp", "zstd", "-Xcompression-level", "1", *processors(4), "-mem", "128M"]
    run([find_tool("mksquashfs"), folder, path, *options], env=tool_environment())


def pack_for_good(
    folder: Path, path: Path, compression: str, *, offset: int = 0, append: bool = False
) -> None:
    """As `pack`, for what ships: the bytes depend on the files' names, contents and modes alone.

    Equal files are stored once, also where `append` adds the folder's entries to those in `path`.
    """
    options = (
        ["-no-recovery"] if append else ["-noappend", "-offset", str(offset), *_COMPRESSORS[compression]]
    )
    options += ["-all-root", "-no-xattrs", "-mkfs-time", str(IMAGE_TIME), "-all-time", str(IMAGE_TIME)]
    options += [*processors(16), "-mem", "256M", "-exit-on-error", "-no-progress", "-quiet"]
    run([find_tool("mksquashfs"), folder, path, *options], env=tool_environment())


def pack_sif(root: Path, path: Path, compression: str, architecture: str, config: Mapping[str, Any]) -> None:
    """`config` is OCI's."""
    root.chmod(0o755)
    pack_for_good(root, path, compression, offset=FILESYSTEM_OFFSET)
    finish_sif(path, architecture, config, IMAGE_TIME)
