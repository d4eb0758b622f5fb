"""Carry out a recipe's steps, each as a layer on its base."""

from __future__ import annotations

import dataclasses
import errno
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from r2e_release.images.build.add_url import download
from r2e_release.images.build.command_runner import CommandRunner, StepFailed
from r2e_release.images.build.root import Root, Workplace
from r2e_release.images.build.step_cache import StepCache, StepResult
from r2e_release.images.pins import BasePin, missing_layers
from r2e_release.images.recipe import (
    BUILDER_VERSION,
    Copy,
    Download,
    Inputs,
    Recipe,
    Run,
    RunMount,
    Stage,
    Step,
)
from r2e_release.images.rootfs.base_root import shell_architecture, unpack_base
from r2e_release.images.rootfs.copier import CopyRules, copy, lay_out
from r2e_release.images.rootfs.paths import FileProblem, Folder
from r2e_release.network.host_settings import host_network
from r2e_release.runtime.base.errors import InfrastructureError, InputError, TaskError
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.base.text import some
from r2e_release.runtime.host.flaws import OLDEST, READS_BASES
from r2e_release.runtime.host.programs import find_tool
from r2e_release.runtime.host.squash import IMAGE_TIME
from r2e_release.runtime.model.sandbox_spec import Mount
from r2e_release.runtime.model.taskfiles import TaskFile, TaskFiles
from r2e_release.secrets.mask import scrub

#: What a task's names and paths can cause on a sound machine.
_TASK_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EEXIST, errno.EMLINK)
_SHOWN = 3  # files in one warning


@dataclass
class Tree:
    root: Root
    state: str  # a key of exactly these files, including the results of earlier steps
    time: int = IMAGE_TIME  # for copied files; each step raises it, so a new source makes its .pyc stale


def base_state(stage: Stage, blobs: int) -> str:
    """A key of the files of a stage's base, up to that many of its blobs."""
    base = stage.base and dataclasses.replace(stage.base, layers=stage.base.layers[:blobs])
    return key_of(BUILDER_VERSION, Stage(stage.architecture, base).key)


class Assembler:
    def __init__(
        self, recipe: Recipe, context: TaskFiles, store: Path, place: Workplace, timeout_sec: float
    ) -> None:
        site, folder, worker = place.site, place.folder, place.worker
        self.recipe, self.context, self.store, self.worker = recipe, context, store, worker
        self._place = place
        self.log = [f"note: {note}" for note in recipe.notes]
        self.warnings: list[str] = []
        self._network = host_network(folder / "host")
        self._hidden = {str(folder): "<scratch>", str(site.scratch): "<scratch>", str(store): "<work>"}
        self._runner = CommandRunner(site, worker, self._network, timeout_sec)
        forbidden, marks = self._network.credentials, self._network.marks
        self._steps = StepCache(store, worker, [*map(os.fsencode, forbidden)], [*map(os.fsencode, marks)])
        self._failures = place.yard.failures
        self._built: dict[str, Tree] = {}
        self._caches: dict[str, Path] = {}
        self._shared_caches = recipe.shared_caches()

    def scrub(self, text: str) -> str:
        """`text` with nothing of this machine in it."""
        for path, name in self._hidden.items():
            text = text.replace(path, name)
        return scrub(self._network.addresses, text)

    def failure(self, detail: str, output: str = "") -> TaskError:
        log = "\n".join([*self.log, output])
        return TaskError("image-build-failed", self.scrub(detail), log=self.scrub(log))

    def assemble(
        self, stage: Stage, cuts: Sequence[int] = (), at_cut: Callable[[Root, str], None] | None = None
    ) -> Tree:
        """`at_cut` gets the root and its state at each of `cuts`, which are as in `Sharing`."""
        base, blobs = stage.base, stage.base.layers if stage.base else ()
        self.log.append(f"==> FROM {base.reference} ({base.digest})" if base else "==> FROM scratch")

        def reach(at: int) -> None:
            if at_cut and at in cuts:
                at_cut(tree.root, tree.state)

        first = cuts[0] if cuts else len(blobs)
        unpack = functools.partial(self._unpack_base, base, blobs[:first])
        state = base_state(stage, first)
        folder = self._place.held.enter_context(self._place.yard.base(self._place.site, state, unpack))
        tree = Tree(Root(self._place, folder), state)
        reach(first)
        for at in range(first + 1, len(blobs) + 1):
            tree.state = base_state(stage, at)
            work = functools.partial(self._unpack_blob, base, blobs[at - 1], tree.root)
            StepCache(self.store, self.worker).apply(key_of("blob", tree.state), tree.root, work)
            reach(at)
        for at, step in enumerate(stage.steps, len(blobs) + 1):
            try:
                self._carry_out(step, stage.architecture, tree)
                reach(at)
            except StepFailed as error:
                raise self.failure(f"{step.where}: {error.problem}", error.output) from None
            except (FileProblem, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _TASK_ERRORS:
                    raise
                problem = error.strerror if isinstance(error, OSError) else error
                raise self.failure(
                    f"{step.where}: {step.text.split()[0].upper()} failed: {problem}"
                ) from None
            except InfrastructureError as error:
                raise InfrastructureError(
                    self.scrub(f"{step.where}: {error.message}"), hint=error.hint
                ) from None
        return tree

    def _unpack_blob(self, base: BasePin | None, blob: str, root: Root) -> StepResult:
        self._unpack_base(base, [blob], root.open())
        return StepResult.new()

    def _unpack_base(self, base: BasePin | None, blobs: Sequence[str], root: Path) -> None:
        self.worker.call(Path.mkdir, root, exist_ok=True)
        if base is None:
            return
        name, again = base.reference, "Run the build again: its fetch stage gets what is missing."
        if missing_layers(base, self.store):
            raise InputError(f"the base {name} has not been fetched, or is damaged", hint=again)
        try:
            unsquashfs = find_tool("unsquashfs", oldest=READS_BASES if base.kind == "sif" else OLDEST)
            self.worker.call(unpack_base, base, blobs, self.store, root, unsquashfs)
        except FileProblem as error:
            if base.repository:
                raise self.failure(f"the base {name}: {error}") from None
            raise InputError(f"images.bases: the file for {name}: {error}", hint="Make it again.") from None
        found = self.worker.call(shell_architecture, root) if base.kind == "tar" else None
        if found not in (None, base.architecture):
            raise InputError(
                f"images.bases: the file for {name} is for {found}, not {base.architecture}",
                hint="Give each architecture its own file: {arch} in a path stands for its name.",
            )

    def _carry_out(self, step: Step, architecture: str, tree: Tree) -> None:
        action = step.action
        mounts = action.mounts if isinstance(action, Run) else ()
        inputs = [action.inputs] if isinstance(action, Copy) else [mount.inputs for mount in mounts]
        states = [self._stage_tree(it.stage).state for it in inputs if it.stage]
        caches = {it.cache_id: self._source(it, tree) for it in mounts if it.cache_id in self._shared_caches}
        self.log.append(f"==> {step.text}")
        tree.state, tree.time = key_of(tree.state, action, states, sorted(caches)), tree.time + 2
        if isinstance(action, Run):
            self._cached(step, tree, lambda: self._run(action, architecture, tree), caches)
        elif isinstance(action, Download):
            self._cached(step, tree, lambda: self._download(action, tree), {})
        elif isinstance(action, Copy):
            self.worker.call(
                copy, self._lay_out(action.inputs, tree), action.sources, tree.root.open(), action.rules
            )
        else:
            self.worker.call(Folder(tree.root.open()).make_folders, action.path)

    def _cached(self, step: Step, tree: Tree, work: Callable[[], str], caches: Mapping[str, Path]) -> None:
        result = self._steps.apply(tree.state, tree.root, lambda: StepResult.new(self.scrub(work())), caches)
        tree.state = result.token
        self.log += filter(None, [result.log.rstrip("\n")])
        if result.marked:
            files = some([ascii(f"/{path}") for path in result.marked], _SHOWN)
            warning = f"{step.where}: wrote the address of this site's proxy or package index to {files}"
            self.warnings.append(self.scrub(warning))
            self.log.append(f"warning: {warning}")

    def _stage_tree(self, key: str) -> Tree:
        if key not in self._built:
            self._built[key] = self.assemble(self.recipe.stages[key])
        return self._built[key]

    def _lay_out(self, inputs: Inputs, tree: Tree) -> Path:
        if inputs.stage:
            return self._stage_tree(inputs.stage).root.open()
        files = {name: TaskFile(text.encode()) for name, text in inputs.texts.items()}
        for path, file in inputs.files.items():
            files[path] = TaskFile(b"", file.mode, "folder") if file.kind == "folder" else self.context[path]
        folder = self._place.new_folder()
        self.worker.call(lay_out, files, folder, tree.time)
        return folder

    def _source(self, mount: RunMount, tree: Tree) -> Path:
        """The host's side of a RUN's mount."""
        if mount.cache_id in self._caches:
            return self._caches[mount.cache_id]
        if mount.kind == "bind" or mount.inputs.stage:
            folder = self._lay_out(mount.inputs, tree)
            source = self.worker.call(Folder(folder).locate, mount.source)
            if not self.worker.call(Path.exists, source):
                raise FileProblem(f"the mount's source {mount.source} does not exist")
            if mount.inputs.stage:  # only the worker sees its root
                source = self._place.new_folder() / "copy"
                self.worker.call(copy, folder, [mount.source], source.parent, CopyRules("/copy"))
        else:
            source = self._place.new_folder()
            source.chmod(0o1777 if mount.kind == "tmpfs" else 0o755)
        if mount.cache_id:
            self._caches[mount.cache_id] = source
        return source

    def _run(self, action: Run, architecture: str, tree: Tree) -> str:
        key = key_of(self.store, tree.state, self._runner.timeout_sec)
        if key in self._failures:
            raise StepFailed(*self._failures[key])
        mounts = [Mount(self._source(it, tree), it.target, it.writable) for it in action.mounts]
        try:
            return self._runner.run(action, architecture, tree.root.open(), mounts, self._place.new_folder())
        except StepFailed as error:
            self._place.require_mounts()
            self._failures[key] = (error.problem, error.output[-(64 << 10) :])
            raise

    def _download(self, action: Download, tree: Tree) -> str:
        folder = self._place.new_folder()
        log = download(action, folder)
        for file in folder.iterdir():
            os.utime(file, (tree.time, tree.time))
        self.worker.call(copy, folder, ["*"], tree.root.open(), action.rules)
        return log
