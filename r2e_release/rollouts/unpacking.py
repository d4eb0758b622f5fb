"""What is packed inside a file, known by its first bytes and never by its name."""

from __future__ import annotations

import io
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO

from r2e_release.rollouts.trees import STREAM_FAULTS, Unreadable, compression_of

#: Of all that one file unpacks to.
MAX_BYTES = 256 << 20
MAX_MEMBERS = 10_000
MAX_DEPTH = 8


def unpacked(data: bytes) -> Iterator[bytes]:
    """`data`, then every layer and member inside it. Raises `Unreadable` rather than skip one."""
    room, members = MAX_BYTES, 0

    def walk(content: bytes, depth: int) -> Iterator[bytes]:
        nonlocal room, members
        yield content
        for stream in _members(content):
            with stream:
                inner = stream.read(room + 1)
            room, members = room - len(inner), members + 1
            if room < 0 or members > MAX_MEMBERS or depth == MAX_DEPTH:
                raise Unreadable("it holds an archive too large or too deep to be searched for credentials")
            yield from walk(inner, depth + 1)

    try:
        yield from walk(data, 0)
    except (*STREAM_FAULTS, zipfile.BadZipFile, RuntimeError, ValueError) as error:
        raise Unreadable("it holds an archive that cannot be searched for credentials") from error


def _members(data: bytes) -> Iterator[IO[bytes]]:
    if _is_tar(data):
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:", ignore_zeros=True) as tar:
            yield from filter(None, (tar.extractfile(member) for member in tar if member.isfile()))
    elif module := compression_of(data):
        yield module.open(io.BytesIO(data), "rb")
    elif data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist():
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("zipfile would unpack this method with no limit on memory")
                yield archive.open(entry)


def _is_tar(data: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(data[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
