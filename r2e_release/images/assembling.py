"""Carry out a recipe's steps on folders in scratch."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import posixpath
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from r2e_release.images import faults
from r2e_release.images.bases import missing_layers
from r2e_release.images.hostnetwork import host_network
from r2e_release.images.once import turn_at
from r2e_release.images.origins import http
from r2e_release.images.packing import IMAGE_TIME
from r2e_release.images.rootfs.changes import take_snapshot
from r2e_release.images.rootfs.copying import CopyRules, copy, write_tree
from r2e_release.images.rootfs.layers import shell_architecture, unpack_base
from r2e_release.images.rootfs.paths import FileProblem, Folder
from r2e_release.images.rootfs.worker import Worker
from r2e_release.images.running import CommandRunner, StepFailed
from r2e_release.images.stepcache import replay_step, save_step, step_path
from r2e_release.images.steps import BUILDER_VERSION, Copy, Download, Inputs, Recipe, Run, Stage, Step
from r2e_release.runtime.errors import InfrastructureError, InputError, TaskError
from r2e_release.runtime.files import remove
from r2e_release.runtime.records import key_of
from r2e_release.runtime.sandbox.programs import find_tool
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.sandbox.spec import Mount
from r2e_release.runtime.taskfiles import TaskFile, TaskFiles

#: What a task's names and paths can cause on a sound machine.
_TASK_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EEXIST, errno.EMLINK)


@dataclass
class Tree:
    root: Path
    state: str  # names exactly these files, the results of earlier steps included
    time: int = IMAGE_TIME  # for copied files; it moves on, so that no .pyc outlives its source


class Assembler:
    def __init__(
        self,
        recipe: Recipe,
        context: TaskFiles,
        store: Path,
        site: Site,
        folder: Path,
        worker: Worker,
        timeout_sec: float,
    ) -> None:
        self.recipe, self.context, self.store, self.worker = recipe, context, store, worker
        self.log = [f"note: {note}" for note in recipe.notes]
        self._folders = (folder / str(number) for number in itertools.count())
        self._network = host_network(folder / "host")
        self._hidden = {str(folder): "<scratch>", str(site.scratch): "<scratch>", str(store): "<work>"}
        self._runner = CommandRunner(site, worker, self._network, timeout_sec)
        self._built: dict[str, Tree] = {}
        self._caches: dict[str, Path] = {}

    def scrub(self, text: str) -> str:
        """`text` with nothing of this machine in it."""
        for path, name in self._hidden.items():
            text = text.replace(path, name)
        return self._network.scrub(text)

    def failure(self, detail: str, output: str = "") -> TaskError:
        log = "\n".join([*self.log, output])
        return TaskError("image-build-failed", self.scrub(detail), log=self.scrub(log))

    def assemble(self, stage: Stage) -> Tree:
        tree = Tree(self._new_folder(), key_of(BUILDER_VERSION, dataclasses.replace(stage, steps=()).key))
        self._unpack_base(stage, tree.root)
        for step in stage.steps:
            try:
                self._carry_out(step, stage.architecture, tree)
            except StepFailed as error:
                raise self.failure(f"{step.where}: {error.problem}", error.output) from None
            except (FileProblem, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _TASK_ERRORS:
                    raise
                problem = error.strerror if isinstance(error, OSError) else error
                raise self.failure(f"{step.where}: {step.text.split()[0]} failed: {problem}") from None
            except InfrastructureError as error:
                raise InfrastructureError(
                    self.scrub(f"{step.where}: {error.message}"), hint=error.hint
                ) from None
        return tree

    def _new_folder(self) -> Path:
        folder = next(self._folders)
        self.worker.call(Path.mkdir, folder)
        return folder

    def _unpack_base(self, stage: Stage, root: Path) -> None:
        base = stage.base
        self.log.append(f"==> FROM {base.reference}@{base.digest}" if base else "==> FROM scratch")
        if base is None:
            return
        if missing_layers(base, self.store):
            raise InputError(
                f"the base {base.reference} has not been fetched", hint="Run the fetch stage first."
            )
        try:
            self.worker.call(unpack_base, base, self.store, root, find_tool("unsquashfs"))
        except FileProblem as error:
            raise self.failure(f"the base {base.reference}: {error}") from None
        found = self.worker.call(shell_architecture, root) if base.kind == "tar" else None
        if found not in (None, stage.architecture):
            raise InputError(
                f"images.bases: the file for {base.reference} is for {found}, not {stage.architecture}",
                hint="Give each architecture its own file: {arch} in a path stands for its name.",
            )

    def _carry_out(self, step: Step, architecture: str, tree: Tree) -> None:
        action = step.action
        inputs = [action.inputs] if isinstance(action, Copy) else []
        inputs += [mount.inputs for mount in action.mounts] if isinstance(action, Run) else []
        states = [self._stage_tree(it.stage).state for it in inputs if it.stage]
        self.log.append(f"==> {step.text}")
        tree.state, tree.time = key_of(tree.state, action, states), tree.time + 2
        if isinstance(action, Run):
            self._cached(tree, lambda: self._run(action, architecture, tree))
        elif isinstance(action, Download):
            self._cached(tree, lambda: self._download(action, tree))
        elif isinstance(action, Copy):
            self.worker.call(
                copy, self._lay_out(action.inputs, tree), action.sources, tree.root, action.rules
            )
        else:
            self.worker.call(Folder(tree.root).make_folders, action.path)

    def _cached(self, tree: Tree, work: Callable[[], str]) -> None:
        path = step_path(self.store, tree.state)
        with turn_at(path):
            result = self.worker.call(replay_step, path, tree.root)
            if result is None:
                before = self.worker.call(take_snapshot, tree.root)
                log = self.scrub(work())
                forbidden = [credential.encode() for credential in self._network.credentials]
                result = self.worker.call(save_step, path, tree.root, before, log, forbidden)
        tree.state = result.token
        self.log += filter(None, [result.log.rstrip("\n")])

    def _stage_tree(self, key: str) -> Tree:
        if key not in self._built:
            self._built[key] = self.assemble(self.recipe.stages[key])
        return self._built[key]

    def _lay_out(self, inputs: Inputs, tree: Tree) -> Path:
        if inputs.stage:
            return self._stage_tree(inputs.stage).root
        files = {name: TaskFile(text.encode()) for name, text in inputs.texts.items()}
        for path, file in inputs.files.items():
            files[path] = TaskFile(b"", file.mode, "folder") if file.kind == "folder" else self.context[path]
        folder = self._new_folder()
        self.worker.call(write_tree, files, folder, tree.time)
        return folder

    def _run(self, action: Run, architecture: str, tree: Tree) -> str:
        mounts = []
        for mount in action.mounts:
            if mount.kind == "cache" and mount.cache_id in self._caches:
                source = self._caches[mount.cache_id]
            elif mount.kind == "bind" or mount.inputs.stage:
                folder = self._lay_out(mount.inputs, tree)
                source = self.worker.call(Folder(folder).locate, mount.source)
                if not self.worker.call(Path.exists, source):
                    raise FileProblem(f"the mount's source {mount.source} does not exist")
                if mount.inputs.stage and mount.writable:
                    private = self._new_folder()
                    self.worker.call(copy, folder, [mount.source], private, CopyRules("/copy"))
                    source = private / "copy"
            else:
                source = self._new_folder()
                source.chmod(0o1777 if mount.kind == "tmpfs" else 0o755)
            if mount.kind == "cache":
                self._caches[mount.cache_id] = source
            mounts.append(Mount(source, mount.target, mount.writable))
        return self._runner.run(action, architecture, tree.root, mounts, self._new_folder())

    def _download(self, action: Download, tree: Tree) -> str:
        try:
            address = urllib.parse.urlsplit(action.url)
        except ValueError as error:
            raise FileProblem(f"{action.url} is not a URL: {error}") from None
        name = posixpath.basename(urllib.parse.unquote(address.path).rstrip("/"))
        name = "download" if name in ("", ".", "..") or "\0" in name else name
        try:
            response = http.get(action.url, address.hostname or "the server")
        except http.Unreachable as error:
            if faults.network_works():
                raise FileProblem(error.message) from None
            raise
        if response.status_code != 200:
            response.close()
            raise FileProblem(f"{action.url} answered {response.status_code} {response.reason}")
        folder = self._new_folder()
        algorithm = (action.checksum or "sha256").partition(":")[0]
        digest = http.save(response, folder / name, action.url, algorithm)
        if action.checksum not in (None, digest):
            raise FileProblem(f"{action.url} has the checksum {digest}, not {action.checksum}")
        (folder / name).chmod(0o600)
        self.worker.call(copy, folder, ["*"], tree.root, action.rules)
        remove(folder)
        return f"{action.url} has the checksum {digest}"
