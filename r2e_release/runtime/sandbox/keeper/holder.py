"""The program that Apptainer runs to hold a container open, so that the image needs none.

It writes the byte 1, waits for its input to end, and exits. That is short enough to spell out here, which
spares a compiler at the user's site and a binary in the source. A start-up script would not do: Apptainer
gives those one minute.
"""

from __future__ import annotations

import struct

READY = b"\x01"  # it sends the top of its stack, which is its argument count
_MACHINES = {"aarch64": 0xB7, "x86_64": 0x3E}
_CODE = {
    "aarch64": (
        "200080d2 e1030091 220080d2 080880d2 010000d4"  # x0 = 1, x1 = sp, x2 = 1, x8 = 64 (write), svc
        "000080d2 e80780d2 010000d4"  # x0 = 0, x8 = 63 (read), svc
        "000080d2 a80b80d2 010000d4"  # x0 = 0, x8 = 93 (exit), svc
    ),
    "x86_64": (
        "bf01000000 4889e6 ba01000000 b801000000 0f05"  # edi, edx = 1, rsi = rsp, eax = 1 (write), syscall
        "31ff 31c0 0f05"  # edi = 0, eax = 0 (read), syscall
        "b83c000000 0f05"  # eax = 60 (exit), syscall
    ),
}
_ADDRESS, _HEADER, _SEGMENT = 0x400000, 64, 56


def elf_magic(architecture: str) -> bytes:
    """How every executable for that architecture begins."""
    return b"\x7fELF\x02\x01\x01" + bytes(9) + bytes([2, 0, _MACHINES[architecture], 0])


def holder_program(architecture: str) -> bytes:
    """A static ELF file with one segment."""
    code, start = bytes.fromhex(_CODE[architecture]), _HEADER + _SEGMENT
    header = struct.pack("<IQQQI6H", 1, _ADDRESS + start, _HEADER, 0, 0, _HEADER, _SEGMENT, 1, 0, 0, 0)
    segment = struct.pack("<II6Q", 1, 5, 0, _ADDRESS, _ADDRESS, start + len(code), start + len(code), 0x10000)
    return elf_magic(architecture) + header + segment + code
