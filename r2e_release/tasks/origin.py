"""Which repository a task is about, at which commit, and where in the sandbox it belongs."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from r2e_release.runtime.errors import TaskError
from r2e_release.runtime.route import HOOK
from r2e_release.runtime.taskfiles import TaskFiles
from r2e_release.runtime.text import decode
from r2e_release.tasks.commands import Clone, find_clones, github_name
from r2e_release.tasks.hook import hooks_settings, our_hook
from r2e_release.tasks.instruction import find_preamble
from r2e_release.tasks.tables import Table

TESTBED = "/testbed"
R2E_INFO = ("tests/test_info.json", "setup_files/test_info.json")
SWE_INFO = ("metadata.json", "tests/config.json")

_REPOSITORY = re.compile(r"\w[\w.-]{0,99}/(?!-|\.+$)[\w.-]{1,100}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Origin:
    """A task that names a repository and no commit belongs to its stratum, and gets no hook."""

    repository: str | None = None
    base_commit: str | None = None
    checkout: str | None = None


@dataclass(frozen=True)
class _Claim:
    """What one file says."""

    file: str
    repository: object
    commit: object
    checkout: str | None = None


def read_origin(root: Table, files: TaskFiles) -> Origin:
    """Raises `invalid-task` where the task's files disagree, or name what is no repository or commit."""
    claims = list(_claims(root, files))
    if not claims:
        return Origin()
    repository = repository_name(claims[0].repository)
    if not any(claim.commit or claim.file in R2E_INFO for claim in claims):
        return Origin(repository)
    for claim in claims:
        name = repository_name(claim.repository)
        if not name or not repository:
            raise _invalid(
                f"{claim.file}: {claim.repository!r:.120} is not a repository name like owner/name"
            )
        if name.lower() != repository.lower():
            raise _invalid(
                f"{claims[0].file} names the repository {repository}, but {claim.file} names {name}"
            )
    checkout = next((claim.checkout for claim in claims if claim.checkout), None)
    if [claim.file for claim in claims] == ["tests/config.json"] and not _uses_repo_folder(files):
        return Origin(repository)  # SWE-bench's tasks have this file too, and their images hold the checkout
    if not checkout:
        checkout = f"{TESTBED}/repo" if any(claim.file in SWE_INFO for claim in claims) else TESTBED
    if not re.fullmatch(r"(/[\w.][\w. -]*)+", checkout) or posixpath.normpath(checkout) != checkout:
        raise _invalid(
            f"the repository cannot be checked out at {checkout!r:.120}: give a plain absolute path"
        )
    return Origin(repository, _commit(claims), checkout)


def named_repository(root: Table, files: TaskFiles) -> str | None:
    """The repository alone, which is all that selection needs of a task."""
    claim = next(_claims(root, files), None)
    return repository_name(claim.repository) if claim else None


def repository_name(value: object) -> str | None:
    """`owner/name`, given as such or as a GitHub URL. None for anything else."""
    if not isinstance(value, str):
        return None
    name = github_name(value) or value.strip().rstrip("/").removesuffix(".git")
    return name if _REPOSITORY.fullmatch(name) else None


def _uses_repo_folder(files: TaskFiles) -> bool:
    paths = ("instruction.md", "tests/test.sh", "solution/solve.sh")
    return any(
        re.search(rb"/testbed/repo\b|\bcd repo\b", files[path].data) for path in paths if path in files
    )


def _invalid(detail: str) -> TaskError:
    return TaskError("invalid-task", detail)


def _commit(claims: list[_Claim]) -> str:
    given = {claim.file: str(claim.commit).strip().lower() for claim in claims if claim.commit}
    if not given:
        raise _invalid(f"{claims[0].file} has no base_commit")
    source, commit = max(given.items(), key=lambda item: (bool(_COMMIT.fullmatch(item[1])), len(item[1])))
    if not _COMMIT.fullmatch(commit):
        raise _invalid(
            f"{source}: base_commit {commit!r:.80} is not a full commit id, 40 hex digits in quotes"
        )
    for file, other in given.items():
        if not commit.startswith(other):
            raise _invalid(f"{source} names the commit {commit}, but {file} names {other!r:.80}")
    return commit


def _lowered(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in values.items()}


def _json_object(files: TaskFiles, path: str, *, required: bool) -> dict[str, Any]:
    try:
        values = json.loads(decode(files[path].data))
    except (ValueError, RecursionError) as error:
        if required:
            raise _invalid(f"{path} is not valid JSON: {error}") from error
        return {}
    return _lowered(values) if isinstance(values, dict) else {}


def _claims(root: Table, files: TaskFiles) -> Iterator[_Claim]:
    metadata = _lowered(root.table("metadata").values)
    if "repository" in metadata:
        folder = Table(metadata, "metadata").text("checkout")
        yield _Claim("task.toml", metadata["repository"], metadata.get("base_commit"), folder)
    for path in R2E_INFO:
        if path in files:
            info = _json_object(files, path, required=True)
            if "github_repo" in info:
                yield _Claim(path, info["github_repo"], info.get("base_commit"))
    for path in SWE_INFO:
        info = _json_object(files, path, required=False) if path in files else {}
        if info.get("repo") and info.get("base_commit"):
            yield _Claim(path, info["repo"], info["base_commit"])
    if clone := _preamble_clone(files):
        yield _Claim("instruction.md", clone.repository, clone.commit, clone.folder)
    if hook := our_hook(files):  # in a release of ours, this is all that is left of the instruction's clone
        settings = hooks_settings(hook)
        yield _Claim(HOOK, settings.get("repository"), settings.get("commit"), settings.get("checkout"))


def _preamble_clone(files: TaskFiles) -> Clone | None:
    """The first clone from GitHub that the instruction asks for, if it goes on to a commit."""
    preamble = find_preamble(decode(files["instruction.md"].data)) if "instruction.md" in files else None
    clones = find_clones(preamble.script, TESTBED) if preamble else []
    pinned = (clone for clone in clones if re.fullmatch(r"[0-9a-fA-F]{7,40}", clone.commit or ""))
    return next((clone for clone in pinned if clone.repository), None)
