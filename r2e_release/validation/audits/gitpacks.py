"""The objects of git's packs and bundles, read without git. A malformed one raises `ValueError`."""

from __future__ import annotations

import hashlib
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO

_INDEX_START = b"\xfftOc\0\0\0\2"
_PACK_START = re.compile(rb"(?:\A|\n\n)PACK\0\0\0\x02(....)", re.DOTALL)
_ID_BYTES = 20
_BLOB, _OFFSET_DELTA, _ID_DELTA = 3, 6, 7
_PACK_BYTES = 256 << 20  # read of a pack that has no index
_BLOB_BYTES = 512 << 20  # unpacked from it


def ids_in_index(stream: IO[bytes]) -> Iterator[str]:
    """The ids that a pack's `.idx` lists."""
    header = stream.read(len(_INDEX_START) + 256 * 4)
    if header.startswith(_INDEX_START):
        for _ in range(int.from_bytes(header[-4:])):
            yield _exactly(stream, _ID_BYTES).hex()


def blobs_in_pack(source: IO[bytes]) -> Iterator[str]:
    """The ids of the files in a bundle or a bare pack, but for deltas against objects that it lacks."""
    data = source.read(_PACK_BYTES)
    if not (start := _PACK_START.search(data, 0, 16 << 20)):
        return
    stream, left = io.BytesIO(data), _BLOB_BYTES
    stream.seek(start.end())
    blobs: dict[int | bytes, bytes] = {}  # by offset and by id
    for _ in range(int.from_bytes(start[1])):
        offset = stream.tell()
        kind, base = _object_header(stream, offset)
        body = _inflate(stream, left)
        if base in blobs:
            body = _apply_delta(blobs[base], body, left)
        elif kind != _BLOB:
            continue
        left -= len(body)
        digest = hashlib.sha1(b"blob %d\0%b" % (len(body), body), usedforsecurity=False).digest()
        blobs[offset] = blobs[digest] = body
        yield digest.hex()


def _exactly(stream: IO[bytes], count: int) -> bytes:
    data = stream.read(count)
    if len(data) != count:
        raise ValueError("cut short")
    return data


def _number_bytes(stream: IO[bytes]) -> bytes:
    """The bytes of one variable-length number: all but the last have their high bit set."""
    found = _exactly(stream, 1)
    while found[-1] & 0x80 and len(found) < 10:
        found += _exactly(stream, 1)
    return found


def _object_header(stream: IO[bytes], offset: int) -> tuple[int, int | bytes]:
    """The object's kind and, for a delta, the offset or the id of its base."""
    kind = _number_bytes(stream)[0] >> 4 & 7
    if kind == _OFFSET_DELTA:
        distance = -1
        for byte in _number_bytes(stream):
            distance = (distance + 1) << 7 | byte & 0x7F
        return kind, offset - distance
    return kind, _exactly(stream, _ID_BYTES) if kind == _ID_DELTA else b""


def _inflate(stream: IO[bytes], limit: int) -> bytes:
    inflater, body = zlib.decompressobj(), bytearray()
    while not inflater.eof:
        chunk = stream.read(8192)
        body += inflater.decompress(chunk)
        if not chunk or len(body) > limit:
            raise ValueError("cut short, or too large")
    stream.seek(-len(inflater.unused_data), io.SEEK_CUR)
    return bytes(body)


def _apply_delta(base: bytes, delta: bytes, limit: int) -> bytes:
    stream, result = io.BytesIO(delta), bytearray()
    _number_bytes(stream)  # the sizes of base and result
    _number_bytes(stream)
    while code := stream.read(1):
        if code[0] & 0x80:  # copy: each low bit says whether one byte of the offset or the size follows
            fields = b"".join(_exactly(stream, 1) if code[0] >> bit & 1 else b"\0" for bit in range(7))
            start, size = int.from_bytes(fields[:4], "little"), int.from_bytes(fields[4:], "little")
            result += base[start : start + (size or 0x10000)]
        else:
            result += _exactly(stream, code[0])
        if len(result) > limit:
            raise ValueError("too large")
    return bytes(result)
