"""`verify`: checksums, then schemas, then whether the manifests agree with each other and with the files."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from r2e_release.release.read.crosschecks import crosscheck
from r2e_release.release.read.release import Release, open_release
from r2e_release.runtime.base.errors import GateError
from r2e_release.runtime.materialize.checksums import Problem, check_checksums, listed_files, read_checksums
from r2e_release.runtime.materialize.release_folder import is_release
from r2e_release.runtime.model import layout
from r2e_release.schemas import validator

#: The schema of each manifest; of each line, for JSONL.
SCHEMAS = {
    layout.MANIFEST: "dataset-manifest",
    layout.DECISIONS: "decision",
    layout.ROUTING: "task-route",
    layout.WHEELS: "wheel",
    layout.SOURCE: "source-manifest",
    layout.PATCHES: "patch",
    layout.TRIALS: "trial",
    layout.VERDICTS: "verdict",
    layout.SUMMARY: "summary",
    layout.SMOKE: "smoke",
}
_REQUIRED = (
    *SCHEMAS,
    layout.CARD,
    layout.TASKS_PARQUET,
    layout.TASKS_ARCHIVE,
    layout.CONFIGURATION,
    layout.LOCK,
    layout.LOGS,
    layout.REPORT,
    layout.SCRIPT,
)
#: A folder whose SHA256SUMS lists these is a release, even if its manifest is damaged.
_SIGNS = {layout.SCRIPT, layout.MANIFEST, layout.VERDICTS}
_MOST_PER_FILE = 20


def verify(path: Path) -> list[Problem]:
    """Every problem of a release. Raises `InputError` for what is no release, or one of a newer format."""
    if not is_release(path) and listed_files(path).keys() >= _SIGNS:
        return check_checksums(path) or [
            Problem("invalid", layout.MANIFEST, "it is not a release's manifest")
        ]
    release = open_release(path)
    with ThreadPoolExecutor(1) as pool:  # hash the large files while the manifests are read
        bulk = pool.submit(check_checksums, release.root, extras=False, only=_is_bulk)
        problems = check_checksums(release.root, only=lambda path: not _is_bulk(path))
        problems += _check_manifests(
            release, {problem.path for problem in problems if problem.kind != "extra"}
        )
        return sorted(dict.fromkeys([*problems, *bulk.result()]), key=lambda problem: problem.path)


def _is_bulk(path: str) -> bool:
    return path.endswith((".sif", ".layer", ".pack", ".pack.xz", ".tar"))


def _check_manifests(release: Release, damaged: set[str]) -> list[Problem]:
    """Files in `damaged` have been reported already, and are not read."""
    if layout.CHECKSUMS in damaged or layout.MANIFEST in damaged:
        return []
    found = list(check_schema(release.root, layout.MANIFEST, SCHEMAS[layout.MANIFEST]))
    if found:
        return found
    found += _check_listing(release, read_checksums(release.root))
    damaged |= {problem.path for problem in found if problem.kind == "missing"}
    schemas = SCHEMAS | {layout.subset_path(name): "subset" for name in release.subsets}
    for file, schema in schemas.items():
        if file not in damaged and file != layout.MANIFEST:
            found += check_schema(release.root, file, schema)
    if not damaged and not any(problem.kind == "invalid" for problem in found):
        try:
            found += crosscheck(release)
        except GateError as error:
            found.append(Problem("invalid", ".", error.message))
    return found


def _check_listing(release: Release, digests: Mapping[str, str]) -> Iterator[Problem]:
    """Compare SHA256SUMS with the manifest, in case it was rewritten after a file changed or went missing."""
    named = dict(release.manifest["digests"])
    named |= {
        f"{layout.IMAGES}/{it.file}": it.sha256 for image in release.images.values() for it in image.pieces
    }
    for path in sorted({*_REQUIRED, *named, *map(layout.subset_path, release.subsets)}):
        if path not in digests:
            yield Problem("missing", path, f"{layout.CHECKSUMS} does not list it")
        elif named.get(path, digests[path]) != digests[path]:
            yield Problem("changed", path, f"{layout.MANIFEST} has another digest for it")


def check_schema(root: Path, path: str, schema: str) -> Iterator[Problem]:
    """The first faults of a JSON file, or of the lines of a JSONL file."""
    return itertools.islice(_schema_faults(root, path, schema), _MOST_PER_FILE)


def _schema_faults(root: Path, path: str, schema: str) -> Iterator[Problem]:
    check = validator(schema)
    passed: set[str] = set()
    with (root / path).open("rb") as stream:
        lines = path.endswith(".jsonl")
        for number, text in enumerate(stream if lines else [stream.read()], 1):
            where = f"line {number}: " if lines else ""
            try:
                document = json.loads(text)
            except ValueError as error:
                yield Problem("invalid", path, f"{where}not JSON: {error}")
                continue
            for fault in _line_errors(check, document, passed) if lines else check.iter_errors(document):
                yield Problem("invalid", path, f"{where}{fault.json_path}: {fault.message[:200]}")


def _line_errors(check: Any, document: Any, passed: set[str]) -> list[Any]:
    """Validating is slow, and lines share most values. So a value that passed before is let through.

    That holds because the schemas of lines constrain each key by itself.
    """
    if not isinstance(document, dict) or not document.keys() >= set(check.schema["required"]):
        return list(check.iter_errors(document))
    errors = []
    for key, value in document.items():
        entry = f"{key}={value!r}"
        if entry not in passed and key in check.schema["properties"]:
            wrong = list(check.descend(value, check.schema["properties"][key], path=key))
            errors += wrong
            if not wrong and len(passed) < 100_000:
                passed.add(entry)
    return errors
