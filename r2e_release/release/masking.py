"""Keeps the building machine's paths, proxies and package indexes out of the text that a release ships."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from r2e_release.images.hostnetwork import pip_settings

MASK = "<builder>"
URL_PASSWORD = re.compile(r"://[^\s/:@\"'<>]*:(?P<password>(?!\*+@)[^\s/@\"'<>]+)@(?=[\w\[])")
_NETWORK_VARIABLE = re.compile(
    r"(?i)(https?|all|ftp)_proxy|pip_proxy|(pip|uv)_[\w-]*index[\w-]*|npm_config_registry"
)
#: Passwords in the URLs of test suites and manuals, and stand-ins such as `${TOKEN}` or `%s`.
_EXAMPLE = re.compile(r"(?i).{1,4}|(my|your|test|proxy)?[-_]?(pass(w(or)?d)?|secret|token)\d?|[$%{].*")


class Masker:
    def __init__(self, private: Iterable[str]) -> None:
        self._private = _whole_words(private)
        self._in_logs = _whole_words([*private, *_network_names()])

    def find(self, text: str) -> str | None:
        """The first of the private strings that `text` holds."""
        match = self._private.search(text)
        return match[0] if match else None

    def __call__(self, text: str) -> str:
        """`text` fit to ship. A URL with what may be a real password stays, and stops the sealing."""
        text = text.encode(errors="replace").decode()
        return URL_PASSWORD.sub(_mask_example, self._in_logs.sub(MASK, text))


def _mask_example(match: re.Match[str]) -> str:
    if not _EXAMPLE.fullmatch(match["password"]):
        return match[0]
    return match[0][: match.start("password") - match.start()] + "****@"


def _whole_words(strings: Iterable[str]) -> re.Pattern[str]:
    """`/work` matches in `/work/x`, but not in `/workspace` or `/my/work`."""
    longest_first = sorted({text.rstrip("/") for text in strings} - {""}, key=len, reverse=True)
    choices = "|".join(rf"{re.escape(text)}(?<![\w.-]{re.escape(text)})" for text in longest_first)
    return re.compile(rf"(?:{choices})(?![\w-])" if choices else r"\A(?!)")


def _network_names() -> Iterator[str]:
    pip = {f"pip_{name}": value for name, value in pip_settings().items()}
    for name, value in {**pip, **os.environ}.items():
        for url in value.split() if _NETWORK_VARIABLE.fullmatch(name) else ():
            try:
                parts = urlsplit(url if "//" in url else f"//{url}")
            except ValueError:
                continue
            host = parts.hostname or ""
            if "." in host or ":" in parts.netloc:
                yield parts.netloc
            if "." in host and not host.startswith("127."):
                yield host
