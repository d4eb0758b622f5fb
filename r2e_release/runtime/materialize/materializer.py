"""Unpacks a release into a runtime folder.

Each part is compared first and replaced in one step where it differs. So a repeat mends damage and disturbs
no running job, and the jobs of an array can all materialize into one folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tarfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.files import (
    PARTIAL_PREFIX,
    private_name,
    publishing,
    read_json,
    read_object,
    remove,
    sha256_file,
    write_bytes,
    write_json,
    write_jsonl,
)
from r2e_release.runtime.base.idlists import format_ids
from r2e_release.runtime.base.text import counted, some
from r2e_release.runtime.host import id_ranges
from r2e_release.runtime.materialize import clients
from r2e_release.runtime.materialize.checksums import hash_files, is_inside, read_checksums, require_intact
from r2e_release.runtime.materialize.launcher import write_launcher
from r2e_release.runtime.materialize.release_folder import ReleaseFolder, members
from r2e_release.runtime.materialize.runtime_folder import (
    DATASETS,
    ROUTES,
    RuntimeFolder,
    RuntimeState,
    refuse_newer_runtime,
)
from r2e_release.runtime.materialize.selection import select
from r2e_release.runtime.mirrors.mirror import unpack_mirrors
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.task_trees import copy_file, read_tree, write_tree
from r2e_release.runtime.model.taskfiles import TaskFiles

_CODE = "lib"
_MIRRORS_STAMP = "unpacked.json"
_NEED_USERS = "needs-users.txt"


def materialize(
    release: Path,
    runtime_root: Path,
    *,
    subset: str | None = None,
    task_ids: Collection[str] | None = None,
    architecture: str | None = None,
    link: bool = False,
    one_user: bool = False,
    progress: Callable[[str], None] = lambda line: None,
) -> RuntimeFolder:
    """Only reads `release`. A foreign `architecture` must be named: the default is this machine's.

    With `link`, a flat SIF may be a hard link to the release's. The parts of layered images always may,
    because no other program is given them.
    """
    selection = select(release, subset, task_ids, architecture, one_user=one_user)
    folder, architecture, selected = selection.folder, selection.architecture, selection.task_ids
    root = _check_root(folder, runtime_root)
    progress("checking the checksums")
    require_intact(folder.root, selection.needs)
    digests = read_checksums(folder.root)

    def rows() -> Iterator[Mapping[str, Any]]:
        return (row for row in folder.rows(layout.ROUTING) if row["architecture"] == architecture)

    images = {file: image for file, image in folder.images.items() if image.architecture == architecture}
    state = RuntimeState(
        format_version=folder.manifest["format_version"],
        release=digests[layout.MANIFEST],
        name=folder.name,
        architecture=architecture,
        dataset=selection.name,
        rule=folder.rule,
        images=images,
    )
    runtime = RuntimeFolder(root, state)
    _claim(runtime)

    progress(f"unpacking {counted(len(selected), 'task')}, with images, mirrors and wheels")
    _unpack_tasks(folder, runtime, selected)
    sifs = {f"{layout.IMAGES}/{it.file}": clients.safe_name(it) for it in selection.images if not it.parts}
    _copy_files(folder, digests, sifs, runtime.stores.images, may_link=link)
    parts = {f"{layout.IMAGES}/{part.file}": part.file for it in selection.images for part in it.parts}
    _copy_files(folder, digests, parts, runtime.stores.images, may_link=True)
    packs = {path: path for path in digests if path.startswith(f"{layout.DOWNLOADS}/")}
    _copy_files(folder, digests, packs if selection.downloads else {}, root, may_link=True)
    code = {path: path for path in digests if path.startswith(f"{layout.CODE}/")}
    _copy_files(folder, digests, code, root / _CODE)
    _unpack_mirrors(folder, runtime, selection.repositories)
    _unpack_wheels(folder, runtime)
    write_jsonl(root / ROUTES, rows())
    ambiguous = selected.intersection(clients.write_image_names(runtime, rows()))
    if ambiguous and sifs:
        progress(
            f"note: {len(ambiguous):,} tasks, such as {min(ambiguous)}, share a Dockerfile but not an image. "
            "HARBOR_IMAGE_MANIFEST, which only forks read, leaves them out."
        )
    if selection.need_users:
        _tell_of_users(selection.need_users, root / _NEED_USERS, progress)
    write_launcher(root / "bin", root / _CODE)
    clients.write_env(runtime)
    write_json(root / layout.RUNTIME_MARKER, state)
    return runtime


def _tell_of_users(task_ids: Sequence[str], listing: Path, progress: Callable[[str], None]) -> None:
    write_bytes(listing, format_ids(task_ids))
    if lack := id_ranges.why_one_user():
        progress(
            f"warning: sandboxes on this node have one user id, because {lack}. So the rewards of the tasks "
            f"that need real users may be wrong: {some(task_ids, 5)}. {listing} lists them, and "
            "`--leave-out needs-users` leaves them out."
        )
    else:
        progress(f"{listing} lists the tasks that need real users. A run says so if a node has none.")


def _check_root(folder: ReleaseFolder, path: Path) -> Path:
    root = path.resolve()
    hint = "Give --runtime-root a new or empty folder."
    if os.pathsep in str(root):
        raise InputError(f"{root} has `{os.pathsep}` in it, which PATH cannot hold", hint=hint)
    if any(folder.root / part in root.parents for part in (layout.CODE, layout.MIRRORS)):
        raise InputError(f"{root} is among the release's own files", hint=hint)
    if root.exists():
        if not root.is_dir():
            raise InputError(f"{root} is a file", hint=hint)
        names = {name for name in os.listdir(root) if not name.startswith((PARTIAL_PREFIX, "lost+found"))}
        if names and not (root / layout.RUNTIME_MARKER).exists():
            raise InputError(f"{root} holds other files, such as {min(names)}", hint=hint)
        refuse_newer_runtime(root)
    return root


def _claim(runtime: RuntimeFolder) -> None:
    """Mark the folder as a runtime, and clear it of what another release or architecture left."""
    marker, state = runtime.root / layout.RUNTIME_MARKER, runtime.state
    if marker.exists():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            before = read_json(marker)
            if (before["release"], before["architecture"]) == (state.release, state.architecture):
                return
        stores = runtime.stores
        write_json(marker, RuntimeState())
        held = (stores.images, stores.wheels, stores.mirrors, stores.downloads)
        for part in (DATASETS, _CODE, clients.BRIDGE_WHEELS, *held):
            remove(runtime.root / part)
    write_json(marker, dataclasses.replace(state, dataset=""))


@contextlib.contextmanager
def _replacing(runtime: RuntimeFolder, target: Path, existed: bool) -> Iterator[Path]:
    """Like `publishing` a folder, but built where Harbor does not look, and over a damaged one."""
    private, old = (private_name(runtime.root / target.name) for _ in range(2))
    try:
        yield private
        if existed:
            with contextlib.suppress(FileNotFoundError):
                target.rename(old)
        with publishing(target) as beside:
            private.rename(beside)
    finally:
        remove(private)
        remove(old)


def _unpack_tasks(folder: ReleaseFolder, runtime: RuntimeFolder, selected: Collection[str]) -> None:
    for task_id, files in folder.task_files():
        target = runtime.dataset_path / task_id
        if task_id not in selected:
            continue
        existed = os.path.lexists(target)
        if not (existed and _holds(target, files)):
            with _replacing(runtime, target, existed) as private:
                write_tree(private, files)


def _holds(folder: Path, files: TaskFiles) -> bool:
    try:
        found = read_tree(folder)
    except OSError:
        return False
    return found.keys() == files.keys() and all(
        found[path] == (dataclasses.replace(file, mode=0o777) if file.kind == "link" else file)
        for path, file in files.items()
    )


def _copy_files(
    folder: ReleaseFolder,
    digests: Mapping[str, str],
    names: Mapping[str, str],
    out: Path,
    *,
    may_link: bool = False,
) -> None:
    """`names` maps paths in the release to paths under `out`."""
    found = hash_files(out, names.values())
    for path, name in names.items():
        if found[name] != digests[path]:
            with publishing(out / name) as private:
                copy_file(folder.root / path, private, may_link=may_link)


def _unpack_mirrors(folder: ReleaseFolder, runtime: RuntimeFolder, wanted: Set[str]) -> None:
    """Adds to those of earlier selections."""
    target = runtime.stores.mirrors
    existed, packed = target.exists(), folder.root / layout.MIRRORS
    held = {f"{it.parent.name}/{it.stem}".lower() for it in target.glob("*/*.git") if (it / "HEAD").exists()}

    def fill(place: Path, repositories: Set[str]) -> None:
        unpack_mirrors(packed, place, repositories)
        files = (str(path.relative_to(place)) for path in place.glob("*/*.git/**/*") if path.is_file())
        finished = (path for path in files if PARTIAL_PREFIX not in path)
        write_json(place / _MIRRORS_STAMP, {path: sha256_file(place / path) for path in finished})

    digests = read_object(target / _MIRRORS_STAMP)
    if digests and hash_files(target, digests) == digests:
        if not wanted <= held:
            fill(target, wanted)
    elif wanted or held or not existed:
        with _replacing(runtime, target, existed) as private:
            fill(private, wanted | held)


def _unpack_wheels(folder: ReleaseFolder, runtime: RuntimeFolder) -> None:
    """The store that routes name, and the flat folder that bridges read."""
    store, flat = runtime.stores.wheels, runtime.root / clients.BRIDGE_WHEELS
    store.mkdir(exist_ok=True)
    flat.mkdir(exist_ok=True)
    architecture = runtime.state.architecture
    rows = [row for row in folder.rows(layout.WHEELS) if row["architecture"] == architecture]
    found = hash_files(store, (row["wheel"] for row in rows))
    wrong = {row["wheel"] for row in rows if found[row["wheel"]] != row["sha256"]}
    with folder.reading(layout.wheels_path(architecture)) as path:
        archive = tarfile.open(path, encoding="utf-8")  # noqa: SIM115 - a full disk is not the release's fault
    with archive:
        for member in members(archive):
            source = archive.extractfile(member)
            if source and member.name in wrong and is_inside(member.name):
                with publishing(store / member.name) as private, private.open("wb") as target:
                    shutil.copyfileobj(source, target)
    rows.sort(key=lambda row: row["for_image"])  # of two builds of one name, the bridge's own wins
    for name, row in {row["wheel"].rpartition("/")[2]: row for row in rows}.items():
        if not (flat / name).exists() or sha256_file(flat / name) != row["sha256"]:
            with publishing(flat / name) as private:
                try:
                    os.link(store / row["wheel"], private)
                except OSError:
                    copy_file(store / row["wheel"], private)
