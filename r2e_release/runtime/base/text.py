"""Text as people really save it: with a BOM, as UTF-16 or Windows-1252, with any line ending."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from pathlib import Path

from r2e_release.runtime.base.errors import InputError, TaskError

#: UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_SINGLE_BYTES = "r2e-release-windows-1252"
_ESCAPED_BYTES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Read each byte that is not UTF-8 as Windows-1252.

    It decodes all the rest at once, because a call for each byte would take minutes on a large binary file.
    """
    assert isinstance(error, UnicodeDecodeError)
    if error.encoding != "utf-8":
        return "\ufffd", error.end
    rest = error.object[error.start :].decode("utf-8", "surrogateescape")
    return rest.translate(_ESCAPED_BYTES), len(error.object)


codecs.register_error(_SINGLE_BYTES, _as_windows_1252)


def encoding_of(head: bytes) -> str:
    """The encoding that a byte order mark declares, or else UTF-8."""
    return next((name for name, marks in _MARKS.items() if head.startswith(marks)), "utf-8")


def decode(data: bytes) -> str:
    """`data` as text, with no BOM and with LF line ends. A byte that is not UTF-8 changes no other.

    This is one standard call, and nothing is guessed from the content. charset_normalizer is not used: it
    reads some sound UTF-8 as Windows-1252, and the runtime has only the standard library.
    """
    text = data.decode(encoding_of(data), _SINGLE_BYTES)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def task_text(data: bytes, path: str, *, comments: bool = True) -> str:
    """A task's file whose text ships. UTF-8 with a stray byte is refused, unless that is in a comment."""
    body = data.removeprefix(codecs.BOM_UTF8)
    if encoding_of(data) == "utf-8" and not body.decode(errors="ignore").isascii():
        for number, line in enumerate(body.splitlines(), 1):
            try:
                line.decode()
            except UnicodeDecodeError as error:
                if not (comments and line.lstrip().startswith(b"#")):
                    problem = f"the byte 0x{line[error.start]:02X} is not UTF-8, as other text of the file is"
                    raise TaskError(
                        "invalid-task", f"{path}:{number}: {problem}; retype that character"
                    ) from None
    return decode(data)


def read_text(path: Path, what: str) -> str:
    """The text of a file that the user named. `what` says what it should be, for the error."""
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"cannot read the {what} {path}: {error.strerror}", hint="Check the path and its permissions."
        ) from error


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], limit: int = 3) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
