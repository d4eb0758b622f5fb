"""Where this machine's pip gets its packages, and how it connects."""

from __future__ import annotations

import ast
import functools
import os
import ssl
import sys
from dataclasses import dataclass
from urllib.parse import urlsplit

from r2e_release.runtime import process

_SECTIONS = ("global", "install", ":env:")  # a later one wins
_OTHER_VARIABLES = ("HOME", "XDG_", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "UV_")


@dataclass(frozen=True)
class PipSettings:
    """These can hold credentials, so they are never stored and never enter a sandbox."""

    index: str | None  # None with `no-index`
    extra_indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    ca_bundle: str | None = None
    client_certificate: str | None = None
    proxy: str | None = None


def pip_settings() -> PipSettings:
    """What pip's files and variables say now. uv's index variables count where pip's name no index."""
    variables = (item for item in os.environ.items() if item[0].startswith(("PIP_", *_OTHER_VARIABLES)))
    return _read(tuple(sorted(variables)))


def without_credentials(url: str) -> str:
    """`url` as a message may show it."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


@functools.cache
def _read(variables: tuple[tuple[str, str], ...]) -> PipSettings:
    from pip._internal.models.index import PyPI

    env = dict(variables)
    listing = process.run([sys.executable, "-m", "pip", "config", "list"]).stdout.decode()
    listed = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    values = {
        key.removeprefix(f"{section}."): value
        for section in _SECTIONS
        for key, text in listed.items()
        if key.startswith(f"{section}.") and (value := ast.literal_eval(text))
    }
    indexed = values.get("no-index", "no").lower() not in ("1", "y", "yes", "t", "true", "on")
    index = values.get("index-url") or env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL")
    bundles = (env.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"))
    return PipSettings(
        index=(index or PyPI.simple_url) if indexed else None,
        extra_indexes=tuple(values.get("extra-index-url", "").split()) if indexed else (),
        find_links=tuple(values.get("find-links", "").split()),
        trusted_hosts=tuple(values.get("trusted-host", "").split()),
        ca_bundle=values.get("cert") or next(filter(None, bundles), ssl.get_default_verify_paths().cafile),
        client_certificate=values.get("client-cert"),
        proxy=values.get("proxy"),
    )
