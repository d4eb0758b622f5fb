"""Text as people really save it: with a BOM, as UTF-16 or Windows-1252, with any line ending."""

from __future__ import annotations

import codecs
from pathlib import Path

from r2e_release.runtime.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """`data` as text, with no BOM and with LF line ends."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding:
        text = data.decode(encoding, errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str) -> str:
    """The text of a file that the user named. `what` says what it should be, for the error."""
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"cannot read the {what} {path}: {error.strerror}", hint="Check the path and its permissions."
        ) from error
