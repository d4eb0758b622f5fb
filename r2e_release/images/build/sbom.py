"""The packages that an image has installed, read from their databases, as a CycloneDX document."""

from __future__ import annotations

import contextlib
import re
import sqlite3
import struct
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from r2e_release import __version__
from r2e_release.images.rootfs.paths import FileProblem, Folder
from r2e_release.images.rootfs.traits import PYTHON_METADATA
from r2e_release.runtime.model.route import Image
from r2e_release.runtime.trial.wheel_view import normal_name

_LARGEST_DATABASE = 256 << 20
_RPM_FOLDERS = ("var/lib/rpm", "usr/lib/sysimage/rpm")
_RPM_TAGS = {1000: "name", 1001: "version", 1002: "release", 1022: "arch"}


@dataclass(frozen=True, order=True)
class Package:
    kind: str  # a package URL's type and namespace, like deb/debian
    name: str
    version: str
    architecture: str = ""
    location: str = ""

    @property
    def url(self) -> str:
        name, version = (urllib.parse.quote(part, safe=":") for part in (self.name, self.version))
        return f"pkg:{self.kind}/{name}@{version}" + (
            f"?arch={self.architecture}" if self.architecture else ""
        )


@dataclass(frozen=True)
class Inventory:
    packages: Sequence[Package]
    unread: Sequence[str]  # databases in a format that cannot be read here


def list_packages(root: Path, paths: Iterable[str] = ()) -> Inventory:
    """`paths` include those of the metadata of Python's packages, so that the root need not be searched."""
    tree = Folder(root)
    found = re.search(r"(?m)^ID=\"?([\w.-]+)", _text(tree, "etc/os-release"))
    system = found[1] if found else "unknown"
    packages = [*_dpkg(tree, system), *_apk(tree, system), *_python(tree, paths)]
    unread = []
    for folder in _RPM_FOLDERS:
        try:
            packages += _rpm(tree, folder, system)
        except (sqlite3.Error, struct.error, ValueError, KeyError):
            unread.append(f"/{folder}/rpmdb.sqlite")
        unread += [f"/{folder}/{it}" for it in ("Packages", "Packages.db") if _file(tree, f"{folder}/{it}")]
    return Inventory(sorted(set(packages)), unread)


def bill_of_materials(image: Image, inventory: Inventory) -> dict[str, Any]:
    """Has no time and no serial number, so that equal images have equal documents."""
    properties = [{"name": "r2e-release:unread-database", "value": path} for path in inventory.unread]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "r2e-release", "version": __version__}]},
            "component": {
                "type": "container",
                "name": image.file,
                "hashes": [{"alg": "SHA-256", "content": image.sha256}],
            },
            "properties": [{"name": "r2e-release:architecture", "value": image.architecture}, *properties],
        },
        "components": [
            {"type": "library", "name": package.name, "version": package.version, "purl": package.url}
            | ({"evidence": {"occurrences": [{"location": package.location}]}} if package.location else {})
            for package in inventory.packages
        ],
    }


def _file(tree: Folder, path: str) -> Path | None:
    with contextlib.suppress(FileProblem):
        file = tree.locate(path)
        if file.is_file() and file.stat().st_size <= _LARGEST_DATABASE:
            return file
    return None


def _text(tree: Folder, path: str) -> str:
    file = _file(tree, path)
    return file.read_text(encoding="utf-8", errors="replace") if file else ""


def _paragraphs(text: str) -> Iterator[dict[str, str]]:
    return (dict(re.findall(r"(?m)^([\w-]+):[ \t]*(.*)", part)) for part in text.split("\n\n"))


def _dpkg(tree: Folder, system: str) -> Iterator[Package]:
    for it in _paragraphs(_text(tree, "var/lib/dpkg/status")):
        if it.get("Status", "").endswith(" installed") and "Package" in it:
            yield Package(f"deb/{system}", it["Package"], it.get("Version", ""), it.get("Architecture", ""))


def _apk(tree: Folder, system: str) -> Iterator[Package]:
    for it in _paragraphs(_text(tree, "lib/apk/db/installed")):
        if "P" in it:
            yield Package(f"apk/{system}", it["P"], it.get("V", ""), it.get("A", ""))


def _python(tree: Folder, paths: Iterable[str]) -> Iterator[Package]:
    for path in paths:
        if (match := PYTHON_METADATA.fullmatch(path)) and tree.link_target(path) is None:
            fields = next(_paragraphs(_text(tree, path)))
            if "Name" in fields:
                name = normal_name(fields["Name"].strip())
                yield Package("pypi", name, fields.get("Version", "").strip(), location=f"/{match[1]}")


def _rpm(tree: Folder, folder: str, system: str) -> list[Package]:
    file = _file(tree, f"{folder}/rpmdb.sqlite")
    if file is None:
        return []
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
        headers = [_rpm_header(blob) for (blob,) in database.execute("SELECT blob FROM Packages")]
    return [
        Package(f"rpm/{system}", it["name"], f"{it['version']}-{it['release']}", it.get("arch", ""))
        for it in headers
        if it["name"] != "gpg-pubkey"
    ]


def _rpm_header(blob: bytes) -> dict[str, str]:
    """A count, a length, an index of (tag, type, offset, count), then the values."""
    end = 8 + 16 * struct.unpack_from(">I", blob)[0]
    return {
        _RPM_TAGS[tag]: blob[end + offset : blob.index(b"\0", end + offset)].decode(errors="replace")
        for tag, _, offset, _ in struct.iter_unpack(">4I", blob[8:end])
        if tag in _RPM_TAGS
    }
