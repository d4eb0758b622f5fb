"""From a route to a running sandbox: the hook's, the agent's, or a separate verifier's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from r2e_release.runtime.base.errors import machine_faults
from r2e_release.runtime.base.integrity import damage, has_digest
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.mirrors.mirror import mirror_path, stale_files, tag_lines
from r2e_release.runtime.mirrors.mirror_checks import damaged_file
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.route import HOOK, MIRRORS_MOUNT, OFFLINE_APT, Image, Part, Route, Stores
from r2e_release.runtime.model.sandbox_spec import HOST, OFFLINE, Access, Mount, SandboxSpec, Watch
from r2e_release.runtime.model.task_settings import Environment
from r2e_release.runtime.model.taskfiles import TaskFile, TaskFiles
from r2e_release.runtime.network.playback import playback
from r2e_release.runtime.network.trust import write_trust
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial import trial_files, variables
from r2e_release.runtime.trial.bytecode_layer import Bytecode
from r2e_release.runtime.trial.hook import confirm_checkout, inputs_digest, run_hook
from r2e_release.runtime.trial.layer_cache import Layer, LayerCache, find_layer
from r2e_release.runtime.trial.wheel_view import offline_environment, wheel_mounts

#: Part of every layer's key. Raise it when the same inputs would give another layer.
_LAYER_FORMAT = 2


@dataclasses.dataclass(frozen=True)
class Started:
    sandbox: Sandbox
    clean: SandboxSpec  # its own, but with the hidden tests


class Containers:
    """Thread-safe. Starts the sandboxes of routes, and keeps their prepared layers."""

    def __init__(self, site: Site, stores: Stores, layer_limit: int | None = None, watch: Watch = "") -> None:
        self.site = site
        self.stores = stores
        self._layer_limit, self._watch = layer_limit, watch
        self._cache: LayerCache | None = None
        self._bytecode = Bytecode(site)
        self._hook_seconds: dict[tuple[str, str], float] = {}
        self._lock = threading.Lock()

    def spec(self, route: Route, environment: Environment, access: Access | None = None) -> SandboxSpec:
        """One of a task's containers, with no prepared layer or mirror. By default pip sees its wheels."""
        image = route.images[environment.context]
        env = {**image.env, **variables.resolve(environment.env)}
        if access == HOST and env.get("APT_CONFIG") == OFFLINE_APT:
            del env["APT_CONFIG"]
        base, *layers = image_files(self.stores, image.pieces)
        return SandboxSpec(
            image=base,
            layers=tuple(layers),
            architecture=image.architecture,
            env=env if access else {**env, **offline_environment(route, image)},
            workdir=trial_files.workdir_of(route, environment),
            user=image.user,
            mounts=wheel_mounts(self.site, self.stores, route) if access in (None, HOST) else (),
            access=access or self._offline(route),
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            users=_takes_users(route),
            fittings=image.fittings,
            now=int(time.time()),
            watch=self._watch,
        )

    def _offline(self, route: Route) -> Access:
        if not (route.downloads and self.site.serves_downloads):
            return OFFLINE
        return Access(web=playback(self.stores.downloads, route.downloads))

    def has_real_users(self, route: Route) -> bool:
        """Whether the route's sandboxes get them here."""
        return _takes_users(route) and self.site.with_users().real_users

    @contextlib.contextmanager
    def layer(
        self,
        route: Route,
        files: TaskFiles,
        *,
        access: Access | None = None,
        cancel: threading.Event | None = None,
    ) -> Iterator[Layer | None]:
        """What the task's hook leaves; None without a hook. One who passes `cancel` keeps the time.

        Under sealed grading starting files alone make a layer too, so that they are no part of a change.
        """
        is_sealed = route.grading and route.grading.sealed
        if HOOK not in files and not (is_sealed and trial_files.starting_files(route, files)):
            yield None
            return
        spec = self.spec(route, route.task.settings.environment, access)
        prepare = functools.partial(self._prepare, route, files, spec, cancel)
        if access:
            with self.site.temporary() as folder:
                yield Layer(folder / "layer", prepare(folder / "layer"))
            return
        with contextlib.ExitStack() as held:
            layer = held.enter_context(self._cached(self._layer_key(route, files, spec), prepare, cancel))
            # With real users, the folders of its bytecode would lose their owners.
            if HOOK in files and route.task.checkout and not spec.users:
                layer = dataclasses.replace(layer, below=self._bytecode_of(route.image, cancel, held))
            yield layer

    def _bytecode_of(
        self, image: Image, cancel: threading.Event | None, held: contextlib.ExitStack
    ) -> tuple[Path, ...]:
        base, *layers = image_files(self.stores, image.pieces)
        bare = SandboxSpec(base, layers=tuple(layers), architecture=image.architecture, env=image.env)
        if not self._bytecode.is_of_use(bare):
            return ()
        key = key_of(_LAYER_FORMAT, "bytecode", image.sha256)[:32]
        made = held.enter_context(self._cached(key, functools.partial(self._bytecode.save, bare), cancel))
        return (made.path,) if made.log else ()

    def _cached(
        self, key: str, prepare: Callable[[Path], str], cancel: threading.Event | None
    ) -> contextlib.AbstractContextManager[Layer]:
        cache, shared = self._layers(), self.stores.layers
        if shared and cache.folder != shared and (found := find_layer(shared, key)):
            return contextlib.nullcontext(found)
        return cache.use(key, prepare, cancel or threading.Event())

    def keep_layer(self, route: Route, files: TaskFiles, made: Layer) -> None:
        """Take a layer that was made with an `access` for the route's own."""

        def copy(target: Path) -> str:
            shutil.copyfile(made.path, target)
            return made.log

        key = self._layer_key(route, files, self.spec(route, route.task.settings.environment))
        with self._layers().use(key, copy, threading.Event()):
            pass

    def take_hook_seconds(self, route: Route) -> float:
        """How long its layer last took to make here. Only the first to ask is told."""
        return self._hook_seconds.pop((route.task.sha256, route.image.sha256), 0.0)

    def _layer_key(self, route: Route, files: TaskFiles, spec: SandboxSpec) -> str:
        task = route.task
        mirror = self._mirror(route)
        return key_of(
            _LAYER_FORMAT,
            (route.image.sha256, spec.env, spec.workdir, sorted(route.wheels)),
            (task.repository, task.base_commit, task.checkout),
            inputs_digest(trial_files.starting_files(route, files)),
            *(tag_lines(mirror) if mirror else ()),
            *([self.has_real_users(route)] if spec.users else ()),
            *([route.downloads] if spec.access.web else ()),
            *filter(None, [self.stores.layer_scope]),
        )[:32]

    @contextlib.contextmanager
    def start(
        self,
        route: Route,
        files: TaskFiles,
        environment: Environment,
        spec: SandboxSpec,
        layer: Layer | None,
        *,
        for_agent: bool,
    ) -> Iterator[Started]:
        """A sandbox as a trial first sees it, under Harbor and in validation alike.

        One of a verifier's own image gets neither the task's files nor its layer.
        """
        own = is_tasks_own(route, environment)
        layer = layer if own else None
        plan = (own and route.grading) or GradingPlan("plain")
        if layer:  # bytecode could be that of a withheld file
            below = () if plan.withheld else layer.below
            spec = dataclasses.replace(spec, layers=(*spec.layers, *below, layer.path))
        with contextlib.ExitStack() as held:
            spec = self._trusting(spec, held)
            spec = self._without_wheels(plan.withheld_wheels, route, spec)
            spec = self._without(plan.withheld, spec, held, keep_folders=False)
            # Instructions and solutions copy the tests' folder, so it stays.
            seen = self._without(plan.hidden if for_agent else (), spec, held, keep_folders=True)
            sandbox = held.enter_context(self.site.start(seen))
            if not layer:
                _furnish(sandbox, trial_files.starting_files(route, files) if own else {})
                if own:
                    confirm_checkout(sandbox, route)
            elif spec.workdir != trial_files.workdir_of(route, route.task.settings.environment):
                _furnish(sandbox, {})
            if entrypoint := route.images[environment.context].entrypoint:
                sandbox.exec(["/bin/sh", "-c", _entrypoint_script(), "sh", *entrypoint], timeout=60)
            yield Started(sandbox, spec)

    def start_verifier(
        self,
        agent: Started,
        layers: Sequence[Path],
        files: TaskFiles,
        beside: Sandbox | None,
        folders: Sequence[str],
    ) -> Sandbox:
        """A fresh sandbox like the agent's, with `layers` and `files` on top.

        The image's entrypoint is not started, because it could run the agent's code.
        """
        spec = dataclasses.replace(agent.clean, layers=(*agent.clean.layers, *layers))
        if beside:  # its relays come with its network
            spec = dataclasses.replace(spec, access=dataclasses.replace(spec.access, relays=()))
        with contextlib.ExitStack() as stack:
            sandbox = stack.enter_context(self.site.start(spec))
            if beside:
                sandbox.join(beside, folders)
            _furnish(sandbox, {"": files})
            stack.pop_all()
        return sandbox

    def _trusting(self, spec: SandboxSpec, held: contextlib.ExitStack) -> SandboxSpec:
        """Only a sandbox with no way out trusts our authority."""
        if spec.access.web is None:
            return spec
        with machine_faults("cannot add a certificate"), self.site.stack(spec.image, spec.layers) as below:
            folder = held.enter_context(self.site.temporary())
            env = write_trust(below, folder, spec.access.web, spec.env)
        return dataclasses.replace(spec, layers=(*spec.layers, folder), env=env)

    def _without(
        self, paths: Sequence[str], spec: SandboxSpec, held: contextlib.ExitStack, *, keep_folders: bool
    ) -> SandboxSpec:
        if not paths:
            return spec
        with machine_faults("cannot hide a task's files"), self.site.stack(spec.image, spec.layers) as below:
            folder = held.enter_context(self.site.temporary())
            below.write_removal([path.lstrip("/") for path in paths], folder, keep_folders=keep_folders)
        return dataclasses.replace(spec, layers=(*spec.layers, folder))

    def _without_wheels(self, files: Sequence[str], route: Route, spec: SandboxSpec) -> SandboxSpec:
        if not files:
            return spec
        shown = tuple(wheel for wheel in route.wheels if wheel.rpartition("/")[2] not in files)
        (view,) = wheel_mounts(self.site, self.stores, dataclasses.replace(route, wheels=shown))
        return dataclasses.replace(
            spec, mounts=tuple(view if it.target == view.target else it for it in spec.mounts)
        )

    def _prepare(
        self, route: Route, files: TaskFiles, spec: SandboxSpec, cancel: threading.Event | None, target: Path
    ) -> str:
        mirror, began = self._mirror(route), time.perf_counter()
        if mirror and (
            damaged := damaged_file(mirror) or next((mirror / name for name in stale_files(mirror)), None)
        ):
            raise damage(damaged)
        mirrors = (Mount(self.stores.mirrors, MIRRORS_MOUNT),) if self.stores.mirrors.is_dir() else ()
        with contextlib.ExitStack() as held:
            spec = self._trusting(dataclasses.replace(spec, user=None, mounts=spec.mounts + mirrors), held)
            sandbox = held.enter_context(self.site.start(spec))
            held.enter_context(sandbox.fetching_for("setup"))
            _furnish(sandbox, trial_files.starting_files(route, files))
            log = (
                run_hook(sandbox, route, cancel, real_users=self.has_real_users(route))
                if HOOK in files
                else ""
            )
            sandbox.save_layer(target)
        self._hook_seconds[route.task.sha256, route.image.sha256] = round(time.perf_counter() - began, 4)
        return log

    def _mirror(self, route: Route) -> Path | None:
        repository = route.task.repository
        return (
            mirror_path(self.stores.mirrors, repository)
            if repository and route.task.mirrored_commit
            else None
        )

    def _layers(self) -> LayerCache:
        """The stores' cache, or the node's where they have none that this user may write."""
        with self._lock:
            if self._cache is None:
                shared = self.stores.layers
                folder = shared if shared and _is_writable(shared) else self.site.scratch / "layers"
                with machine_faults(f"cannot keep layers in {folder}"):
                    self._cache = LayerCache(folder, self.site.scratch, self._layer_limit)
            return self._cache


def image_files(stores: Stores, pieces: Sequence[Part]) -> list[Path]:
    """Their places. The bytes of each file are checked the first time that this process asks."""
    for part in pieces:
        if not has_digest(stores.images / part.file, part.sha256):
            raise damage(stores.images / part.file)
    return [stores.images / part.file / part.folder for part in pieces]


def _takes_users(route: Route) -> bool:
    """Where an image records no owners, its users could not write their own files."""
    return bool(route.users and route.image.time)


def is_tasks_own(route: Route, environment: Environment) -> bool:
    """Whether a container is made from the task's environment/, as a separate verifier's may be too."""
    return environment.context == route.task.settings.environment.context


def _furnish(sandbox: Sandbox, starting: Mapping[str, TaskFiles]) -> None:
    """Make the working folder and the log folders, and put the `starting` files there, all in one call."""
    files = {sandbox.spec.workdir: TaskFile(b"", 0o755, "folder")}
    files.update(dict.fromkeys(trial_files.LOG_FOLDERS, TaskFile(b"", 0o777, "folder")))
    for folder, content in starting.items():
        files.update({f"{folder}/{path}": file for path, file in content.items()})
    sandbox.put({path.lstrip("/") or ".": file for path, file in files.items()}, "/")


@functools.cache
def _entrypoint_script() -> str:
    return Path(__file__).with_name("entrypoint.sh").read_text(encoding="utf-8")


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder / "busy", folder, *folder.absolute().parents) if path.exists())
    return os.access(nearest, os.W_OK)
