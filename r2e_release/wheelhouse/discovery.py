"""Find a task's wheels, and its other downloads, by running its arms online, in its own image."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from r2e_release.downloads.fetcher import Fetcher
from r2e_release.downloads.recorder import Recorder, restore_bodies
from r2e_release.runtime.base.errors import MachineError, TaskError
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.model.results import RewardRule
from r2e_release.runtime.model.route import Image, Route
from r2e_release.runtime.model.sightings import Sightings
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.trial.runner import Layer, Runner
from r2e_release.tasks.formats import read_facts
from r2e_release.tasks.task_users import first_users
from r2e_release.wheelhouse.install_failures import failed_installs
from r2e_release.wheelhouse.lookout import Lookout, Traffic
from r2e_release.wheelhouse.recording_index import RecordingIndex
from r2e_release.wheelhouse.sdists import restore_wheels, with_built_wheels
from r2e_release.wheelhouse.search_runs import Run, Sequel, validated_runs
from r2e_release.wheelhouse.shared_wheels import resolve_shared
from r2e_release.wheelhouse.wheel_set import WheelSet, with_wheels
from r2e_release.wheelhouse.wheelhouse_options import WheelhouseOptions

#: Part of every key. Raise it when the same inputs would give other wheels.
_FORMAT = 1
_ROUNDS = 4
_INSTALLER = re.compile(
    rb"(?<![\w.-])(?:pip[\d.]*|pipx|uvx?|tox|nox|hatch|easy_install|setup\.py)(?![\w.-])"
    rb"|-m\W+(?:build|pip)\b|-mpip\b|\$\{?\w*PIP\b|(?:^|[;&|(])\s*make\b",
    re.MULTILINE,
)
# Files that are never run, or only while the image is built.
_INERT = re.compile(r"(?:.*/)?(?:instruction\.md|README\.md|Dockerfile)")
# A script that is not the task's own can install anything.
_FOREIGN_SCRIPT = re.compile(
    rb"(?:^|[;&|(]|\b(?:bash|sh|source|exec|then|if|do)[ \t]|[ \t]\.[ \t]|^\.[ \t])[ \t]*[\"']?"
    rb"(?!/(?:tests|solution|setup_files)/)[\w./-]+\.sh(?![\w:])",
    re.MULTILINE,
)


def wheels_key(route: Route, *, records: bool = False) -> str:
    """The same on every machine. Only whether downloads are recorded changes a task's own wheels."""
    images = {name: image.build_key for name, image in route.images.items()}
    return key_of(_FORMAT, route.task.sha256, images, *["downloads"] * records)


def image_wheels_key(image: Image, options: WheelhouseOptions) -> str:
    return key_of(_FORMAT, image.build_key, sorted(options.requirements), options.bridge)


def needs_wheels(files: TaskFiles) -> bool:
    """False where nothing in the task looks as if it could lead to an install."""
    copied = tuple(f"{folder}/" for folder in read_facts(files).fixed_folders)
    run = (path for path in files if not (_INERT.fullmatch(path) or path.startswith(copied)))
    return any(_may_install(path, files[path].data) for path in run)


def find_wheels(
    route: Route,
    files: TaskFiles,
    runner: Runner,
    locked: WheelSet | None = None,
    fetcher: Fetcher | None = None,
    rule: RewardRule | None = None,
    sequel: Sequel | None = None,
) -> WheelSet:
    """What the task's hook, solution and verifiers install, or with `locked`, exactly those downloads.

    With a `fetcher`, the same runs record their other downloads. A task that fails online still gets its set:
    validation judges it.
    """
    if locked is not None:
        if fetcher and locked.downloads:
            restore_bodies(locked.downloads, fetcher)
        return restore_wheels(locked, route.image, runner)
    if fetcher and not runner.site.serves_downloads:
        raise MachineError(
            "recording downloads takes a user and a network namespace, and this site does not allow both",
            hint="Set `downloads.record: false`, or run this stage on another node.",
        )
    with RecordingIndex(runner.stores.wheels) as index, contextlib.ExitStack() as held:
        search = _Search(route, files, runner, index, Recorder(fetcher) if fetcher else None, held)
        return search.find(rule or RewardRule(), sequel)


def image_wheels(
    image: Image, options: WheelhouseOptions, runner: Runner, locked: WheelSet | None = None
) -> WheelSet:
    """`wheelhouse.requirements` and the bridges' packages, as far as the image's Python can take them."""
    return resolve_shared(image, options, runner) if locked is None else restore_wheels(locked, image, runner)


def _may_install(path: str, data: bytes) -> bool:
    if b"\0" in data[:4096]:
        return False
    code = re.sub(rb"(?m)^[ \t]*#.*", b"", data)
    return bool(_INSTALLER.search(code) or (path.endswith(".sh") and _FOREIGN_SCRIPT.search(code)))


class _Search:
    def __init__(
        self,
        route: Route,
        files: TaskFiles,
        runner: Runner,
        index: RecordingIndex,
        recorder: Recorder | None,
        held: contextlib.ExitStack,
    ) -> None:
        self._route, self._files, self._runner = route, files, runner
        self._index, self._recorder, self._held = index, recorder, held
        self._lookout = Lookout(index, recorder, runner.site, held.enter_context(runner.site.temporary()))
        self._users = first_users(route)
        self._hook: tuple[Layer, Traffic] | None = None  # of the latest round

    def find(self, rule: RewardRule, sequel: Sequel | None) -> WheelSet:
        recorder = self._recorder

        def count() -> int:
            return len(self._index.taken) + (recorder.count if recorder else 0)

        for number in range(_ROUNDS):
            before = count()
            runs = list(self._run_arms(rule, None if number else sequel))
            has_passed = any(rule.passes(run.rewards) for run in runs)
            if not self._users and any(Sightings.in_log(run.log).relied for run in runs):
                self._users, self._hook = "needed", None  # it may get further with them
                continue
            # Slow downloads must not cut the search short. The next round finds them in the store.
            gave_up = recorder and recorder.was_slow and not has_passed
            if not (gave_up or any(run.timed_out for run in runs)) or count() == before:
                break
        if recorder and recorder.silence and not has_passed:
            raise recorder.silence
        found = self._found(runs)
        if sequel:
            self._keep_layer(with_wheels(self._route, found, sequel.shared))
        return found

    def _run_arms(self, rule: RewardRule, sequel: Sequel | None) -> Iterator[Run]:
        """The hook runs once for both arms."""
        route = dataclasses.replace(self._route, users=self._users)
        files, access = self._files, self._lookout.access
        graders = {
            path: it for path, it in files.items() if not path.startswith(("solution/", "setup_files/"))
        }
        # On unsolved code a verifier can take another branch, or read other requirements.
        arms = route.task.arms if access.web or needs_wheels(graders) else route.task.arms[:1]
        traffic, self._hook = self._lookout.watch(), None
        try:
            layer = self._held.enter_context(self._runner.prepared(route, files, access=access))
        except TaskError as error:
            yield Run(None, error.reason == "timeout", error.log)
            return
        self._hook = (layer, traffic([layer.log])) if layer else None
        done = []
        if sequel and sequel.validate:
            offline = with_wheels(self._route, self._found(()), sequel.shared)
            self._keep_layer(offline)
            done = validated_runs(offline, self._runner, self._lookout, arms, rule, sequel)
            yield from (run for _, run in done)
            yield Run(None, False, layer.log if layer else "")
        for arm in (it for it in arms if it not in dict(done)):
            self._index.check()
            yield Run.of(self._runner.run(route, files, arm, access=access, layer=layer))

    def _keep_layer(self, offline: Route) -> None:
        """A hook that would go the same way offline need not run again."""
        if self._hook and self._hook[1].is_as_offline(offline.wheels):
            self._runner.keep_layer(
                dataclasses.replace(offline, users=self._users), self._files, self._hook[0]
            )

    def _found(self, runs: Sequence[Run]) -> WheelSet:
        index, recorder = self._index, self._recorder
        index.check()
        taken = index.taken.copy()
        found = WheelSet(
            pins=tuple(sorted(taken)),
            failed_online=failed_installs(
                itertools.chain(self._lookout.pip_lines(), (it.log for it in runs))
            ),
            unserved=tuple(sorted(index.pages.keys() - {pin.name for pin in taken})),
            downloads=recorder.save() if recorder else "",
            refused=tuple(sorted(recorder.refused)) if recorder else (),
        )
        has_one_image = len({image.sha256 for image in self._route.images.values()}) == 1
        sdists = {
            pin.file: min(pythons, default="")
            for pin, pythons in taken.items()
            if has_one_image and len(pythons) <= 1 and not pin.file.endswith(".whl")
        }
        return with_built_wheels(found, sdists, self._route.image, self._runner)
