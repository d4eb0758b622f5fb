"""The program that holds the shared container open, and that is each sandbox's process 1.

It writes a byte, reads an order, makes that system call, and begins again. It exits when its input ends.
That is short enough to spell out here, which spares a compiler at the user's site, a binary in the source,
and a Python for each sandbox. A start-up script would not do: Apptainer gives those one minute.
"""

from __future__ import annotations

import socket
import struct

READY = b"\x01"  # it sends the top of its stack, which at first is its argument count
#: A call's number, its first two arguments, and the two words to which its third points.
_ORDER = struct.Struct("<3q2Q")
_CALLS = {
    "aarch64": {"kill": 129, "prctl": 167, "prlimit": 261},
    "x86_64": {"kill": 62, "prctl": 157, "prlimit": 302},
}
_MACHINES = {"aarch64": 0xB7, "x86_64": 0x3E}
_CODE = {
    "aarch64": (
        "200080d2 e1030091 220080d2 080880d2 010000d4"  # x0 = 1, x1 = sp, x2 = 1, x8 = 64 (write), svc
        "000080d2 020580d2 e80780d2 010000d4"  # x0 = 0, x2 = 40, x8 = 63 (read), svc
        "1fa000f1 e1000054"  # to the last line, unless x0 is 40
        "e80340a9 e10b40f9 e2630091 030080d2 010000d4"  # x8, x0, x1 = the order, x2 = sp + 24, x3 = 0, svc
        "f0ffff17"  # to the first line
        "000080d2 a80b80d2 010000d4"  # x0 = 0, x8 = 93 (exit), svc
    ),
    "x86_64": (
        "bf01000000 4889e6 ba01000000 b801000000 0f05"  # edi, edx = 1, rsi = rsp, eax = 1 (write), syscall
        "31ff ba28000000 31c0 0f05"  # edi = 0, edx = 40, eax = 0 (read), syscall
        "4883f828 751a"  # to the last line, unless rax is 40
        "488b0424 488b7c2408 488b742410"  # rax, rdi, rsi = the order
        "488d542418 4531d2 0f05 ebc1"  # rdx = rsp + 24, r10 = 0, syscall, to the first line
        "31ff b83c000000 0f05"  # edi = 0, eax = 60 (exit), syscall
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


class Holder:
    """A running one. Each method raises `ConnectionError` once it has gone."""

    def __init__(self, line: socket.socket, architecture: str) -> None:
        self.line, self._calls = line, _CALLS[architecture]
        self._owed = 1  # bytes that it has yet to send

    def order(self, name: str, first: int, second: int, words: tuple[int, int] = (0, 0)) -> None:
        self.line.sendall(_ORDER.pack(self._calls[name], first, second, *words), socket.MSG_NOSIGNAL)
        self._owed += 1

    def call(self, name: str, first: int, second: int, words: tuple[int, int] = (0, 0)) -> None:
        """Returns once it has made this system call and all earlier ones. Nobody learns their results."""
        self.order(name, first, second, words)
        while self._owed:
            if not (sent := self.line.recv(self._owed)):
                raise ConnectionResetError("the sandbox's init has gone")
            self._owed -= len(sent)
