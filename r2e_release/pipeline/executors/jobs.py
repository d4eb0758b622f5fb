"""The kinds of work that need a sandbox."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from r2e_release.downloads import body_store
from r2e_release.downloads.download_options import DownloadOptions
from r2e_release.downloads.fetcher import Fetcher, shared_fetcher
from r2e_release.images.build.builder import BuiltImage, build_image, is_whole
from r2e_release.images.build_plan import BuildPlan
from r2e_release.images.pins import BasePin
from r2e_release.images.stacks.cuts import UNSHARED, Sharing
from r2e_release.images.stacks.packs import make_pack
from r2e_release.images.stacks.part_store import has_parts
from r2e_release.mirrors.clone_store import served_clones
from r2e_release.pipeline.executors.executor import Job, Node
from r2e_release.pipeline.work.failure_store import Failure, recall_failure, remember_failure
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.release.seal.fresh_smoke import smoke_release, stored_smoke
from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.base.integrity import has_digest
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.base.text import counted
from r2e_release.runtime.materialize.smoke import Smoke
from r2e_release.runtime.model.results import RewardRule
from r2e_release.runtime.model.route import Image, Part, Route
from r2e_release.runtime.model.sandbox_spec import Profile
from r2e_release.runtime.trial.runner import Runner
from r2e_release.validation.grading_options import PLAIN, GradingOptions
from r2e_release.validation.journal import journal_path, read_journal, remove_journal
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Validation
from r2e_release.validation.validator import stored_validation, validate_task
from r2e_release.wheelhouse import wheel_store
from r2e_release.wheelhouse.discovery import find_wheels, image_wheels, image_wheels_key, wheels_key
from r2e_release.wheelhouse.search_runs import Sequel
from r2e_release.wheelhouse.wheel_set import WheelSet, with_wheels
from r2e_release.wheelhouse.wheelhouse_options import WheelhouseOptions


@dataclass(frozen=True)
class ImageJob(Job[BuiltImage | Failure]):
    build_key: str
    plan: BuildPlan
    pins: Mapping[str, BasePin]
    task_sha256: str  # any task with this build context
    relayed: tuple[str, ...] = ()  # the hosts that a relay allows
    sharing: Sharing = UNSHARED
    needs_network = True
    builds_image = True

    @property
    def key(self) -> str:
        """Where an image is cut changes none of its files."""
        return key_of(self.build_key, "layered") if self.sharing.layered else self.build_key

    @property
    def label(self) -> str:
        return f"build_{self.build_key[:16]}"

    @property
    def _failure_key(self) -> str:
        """A longer timeout, more relayed hosts or served clones give the same image, or mend a failed one."""
        return key_of(self.build_key, self.plan.timeout_sec, sorted(self.relayed), *self.plan.clones)

    def run(self, node: Node) -> str:
        work = node.work
        files = work.task_files(self.task_sha256)
        if earlier := work.result("images", self.key, BuiltImage):
            path = work.stores.images / earlier.image.file
            if path.exists() and not has_digest(path, earlier.image.sha256):
                work.note_damage(earlier.image.sha256)
        served = served_clones(work.clones, (clone.url for clone in self.plan.clones))
        try:
            built = build_image(
                self.plan, files, self.pins, work.stores.images, node.runner.site, self.sharing, served
            )
        except TaskError as error:
            return remember_failure(work, self._failure_key, error).reason
        work.save_result("images", self.key, built)
        return "built"

    def result(self, work: WorkFolder) -> BuiltImage | Failure | None:
        built = work.result("images", self.key, BuiltImage)
        if built and is_whole(work.stores.images, built.image):
            return built
        return recall_failure(work, self._failure_key)


@dataclass(frozen=True)
class PackJob(Job[Part]):
    layers: tuple[Part, ...]
    compression: str
    builds_image = True

    @cached_property
    def key(self) -> str:
        return key_of(self)

    @property
    def label(self) -> str:
        return f"{len(self.layers)} layers"

    def run(self, node: Node) -> str:
        pack = make_pack(self.layers, self.compression, node.work.stores.images, node.runner.site)
        node.work.save_result("packs", self.key, pack)
        return "packed"

    def result(self, work: WorkFolder) -> Part | None:
        pack = work.result("packs", self.key, Part)
        return pack if pack and has_parts(work.stores.images, [pack]) else None


@dataclass(frozen=True)
class _Found:
    wheels: WheelSet
    locked: str  # the key of the lock's entry that it was made from


@dataclass(frozen=True)
class Trials:
    """How a task will be validated."""

    options: ValidateOptions
    grading: GradingOptions
    attacks: bool


@dataclass(frozen=True, kw_only=True)
class WheelsJob(Job[WheelSet]):
    """The wheels of one task, or with no task those that every task of one image gets."""

    image: Image
    route: Route | None = None
    options: WheelhouseOptions
    locked: WheelSet | None = None
    downloads: DownloadOptions = field(default_factory=DownloadOptions)
    rule: RewardRule = field(default_factory=RewardRule)
    shared: tuple[str, ...] = ()  # the keys of the finished jobs that give its images' wheels
    trials: Trials | None = None  # with these, the search's runs count as trials where they can
    needs_network = True

    @cached_property
    def key(self) -> str:
        if self.route:
            return wheels_key(self.route, records=self.downloads.record)
        return image_wheels_key(self.image, self.options)

    @property
    def label(self) -> str:
        return self.route.task.task_id if self.route else self.image.file

    def run(self, node: Node) -> str:
        if self.route:
            found = self._search(self.route, node)
        else:
            found = image_wheels(self.image, self.options, node.runner, self.locked)
        node.work.save_result("wheels", self.key, _Found(found, key_of(self.locked)))
        return counted(len(found.wheels), "wheel") + ", and recorded downloads" * bool(found.downloads)

    def _search(self, route: Route, node: Node) -> WheelSet:
        work, trials = node.work, self.trials
        files, begun = work.task_files(route.task.sha256), list[Route]()

        def validate(offline: Route, runner: Runner) -> None:
            """A job that was cut short is only a search the next time, so that a time limit can hold it."""
            if trials and not journal_path(work.trials, offline).exists():
                begun.append(offline)
                validate_task(
                    offline, files, trials.options, runner, work.trials, None, trials.grading, trials.attacks
                )

        shared = [it.wheels for key in self.shared if (it := work.result("wheels", key, _Found))]
        sequel = Sequel(shared, validate if trials else None) if len(shared) == len(self.shared) else None
        found = find_wheels(route, files, node.runner, self.locked, self._fetcher(work), self.rule, sequel)
        if begun and begun[0] != with_wheels(route, found, shared):
            remove_journal(work.trials, begun[0])
        return found

    def _fetcher(self, work: WorkFolder) -> Fetcher | None:
        return shared_fetcher(work.stores.downloads, self.downloads.allow) if self.downloads.record else None

    def is_outgrown(self, found: WheelSet, work: WorkFolder) -> bool:
        """Whether a host that it was refused has been allowed since, so that it must be recorded again."""
        fetcher = self._fetcher(work) if found.refused else None
        return bool(fetcher and any(map(fetcher.reach.grants, found.refused)))

    def result(self, work: WorkFolder) -> WheelSet | None:
        found = work.result("wheels", self.key, _Found)
        if not found or not all(wheel_store.has(work.stores.wheels, wheel) for wheel in found.wheels.wheels):
            return None
        if found.wheels.downloads and not body_store.has_all(work.stores.downloads, found.wheels.downloads):
            return None
        if self.is_outgrown(found.wheels, work):
            return None
        return (
            found.wheels
            if self.locked in (None, found.wheels) or found.locked == key_of(self.locked)
            else None
        )


@dataclass(frozen=True)
class ValidateJob(Job[Validation]):
    route: Route
    options: ValidateOptions
    wheels: WheelSet | None = None
    grading: GradingOptions = PLAIN
    attacks: bool = True

    @cached_property
    def key(self) -> str:
        """The same with and without `attacks`, so that two never write one journal at once."""
        return key_of(replace(self, attacks=True))

    @property
    def label(self) -> str:
        return self.route.task.task_id

    def run(self, node: Node) -> str:
        files = node.work.task_files(self.route.task.sha256)
        decision = validate_task(
            self.route,
            files,
            self.options,
            node.runner,
            node.work.trials,
            self.wheels,
            self.grading,
            self.attacks,
        ).decision
        return decision.reason or decision.decision

    def result(self, work: WorkFolder) -> Validation | None:
        """Without the logs, which for a large build would not fit in memory. `with_logs` has them."""
        found = stored_validation(
            self.route, self.options, work.trials, self.wheels, self.grading, self.attacks
        )
        if found is None:
            return None
        trials = tuple(replace(trial, logs={}) for trial in found.trials)
        return replace(found, trials=trials, profile=_shared(found.profile))

    def steps_done(self, work: WorkFolder) -> int:
        journal = read_journal(work.trials, self.route)
        return len(journal.trials) + journal.is_unusual


@cache
def _shared(profile: Profile | None) -> Profile | None:
    """One object for equal profiles, of which every task has a copy."""
    return profile


def with_logs(work: WorkFolder, route: Route, validation: Validation) -> Validation:
    journal = read_journal(work.trials, route)
    trials = (replace(t, logs=(journal.trial(t.arm, t.attempt) or t).logs) for t in validation.trials)
    return replace(validation, trials=tuple(trials))


@dataclass(frozen=True)
class SmokeJob(Job[Smoke]):
    folder: Path  # a release that is not sealed yet
    hidden: tuple[Path, ...]

    @property
    def key(self) -> str:
        return key_of(self.folder)

    @property
    def label(self) -> str:
        return "a fresh copy"

    def run(self, node: Node) -> str:
        smoke = smoke_release(
            self.folder,
            node.work.smokes,
            node.scratch,
            node.parallel(),
            hidden=self.hidden,
            progress=lambda line: node.require_open(),  # raises when the build stops, which ends the smoke
        )
        return str(smoke)

    def result(self, work: WorkFolder) -> Smoke | None:
        return stored_smoke(self.folder, work.smokes)


JOB_KINDS: dict[str, type[Job[Any]]] = {
    kind.__name__: kind for kind in (ImageJob, PackJob, WheelsJob, ValidateJob, SmokeJob)
}
