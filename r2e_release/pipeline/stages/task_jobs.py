"""The jobs that take a task from its images to its verdict, for the stages and for those who run ahead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from r2e_release.downloads import body_store
from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.executors.jobs import Trials, ValidateJob, WheelsJob
from r2e_release.pipeline.executors.lookahead import Course, awaited
from r2e_release.pipeline.stages.retries import forget_doubtful_trials, forget_trials_on_damage
from r2e_release.pipeline.stages.tasks_stage import Patched
from r2e_release.pipeline.work.lock_session import Locking
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.model.route import Image, Route
from r2e_release.wheelhouse.wheel_set import WheelSet, with_wheels


class TaskJobs:
    def __init__(
        self,
        config: Config,
        lock: Locking,
        work: WorkFolder,
        patched: Patched,
        *,
        validates: bool,
        retry_failed: bool,
    ) -> None:
        self.config, self.lock = config, lock
        self._work, self._installing, self._validates = work, patched.installing, validates
        self._spared = patched.spared
        self._retry_failed = retry_failed
        self._retried: set[str] = set()  # routes, by their keys
        self._leaders: dict[tuple[str, str], WheelsJob] = {}

    def shared(self, image: Image) -> WheelsJob | None:
        """Of the wheels that every task of an image gets."""
        options = self.config.wheelhouse
        is_wanted = options.bridge or options.requirements
        return self._with_lock(WheelsJob(image=image, options=options)) if is_wanted else None

    def leader(self, job: WheelsJob, pip: str) -> WheelsJob:
        """Of the images in which pip chooses alike, the first to ask finds the shared wheels for all.

        Which one that is depends on timing, so the work folder keeps it for the next build.
        """
        work, kin = self._work, (pip, key_of(job.locked))
        if not pip or work.result_path("wheels", job.key).exists():
            return job
        if kin not in self._leaders:
            image = work.result("leaders", name := key_of(pip, job.options), Image)
            former = self.shared(image) if image else None
            if not (former and key_of(former.locked) == kin[1] and former.result(work)):
                work.save_result("leaders", name, (former := job).image)
            self._leaders[kin] = former
        return self._leaders[kin]

    def fits_others(self, found: WheelSet) -> bool:
        """A wheel that was compiled in one image may need that image's libraries. The bridges' are pure."""
        return not (found.failed_online or (found.built and self.config.wheelhouse.requirements))

    def search(self, route: Route, shared: Sequence[WheelsJob] = ()) -> WheelsJob | None:
        """`shared` are the finished jobs that give its images' wheels."""
        config = self.config
        if not (route.task.task_id in self._installing or config.downloads.record):
            return None
        job = WheelsJob(
            image=route.image,
            route=route,
            options=config.wheelhouse,
            downloads=config.downloads,
            rule=config.validate.rule,
            shared=tuple(it.key for it in shared),
            # `--retry-failed` would take what failed in the search for an earlier build's failure.
            trials=self._trials(route) if self._validates and not self._retry_failed else None,
        )
        return self._with_lock(job)

    def validation(self, route: Route, wheels: WheelSet) -> ValidateJob:
        """The trials that must not count any more are forgotten now."""
        trials = self._trials(route)
        job = ValidateJob(route, trials.options, wheels, trials.grading, trials.attacks)
        forget_trials_on_damage(self._work, [route])
        if self._retry_failed and (key := key_of(route)) not in self._retried:
            self._retried.add(key)
            forget_doubtful_trials(self._work, [job])
        return job

    def to_validation(self, route: Route, pips: Mapping[str, str]) -> Course[ValidateJob | None]:
        """From a route with no wheels yet. `pips` are by image. None where only its stage can go on."""
        shared: dict[str, tuple[WheelsJob, WheelSet]] = {}
        for image in route.images.values():
            if own := self.shared(image):
                found = yield from self._wheels(job := self.leader(own, pips[image.file]))
                if found and job.key != own.key and not self.fits_others(found):
                    found = yield from self._wheels(job := own)
                if found is None:
                    return None
                shared[image.file] = job, found
        search = self.search(route, [job for job, _ in shared.values()])
        wheels = (yield from self._wheels(search)) if search else WheelSet()
        if wheels is None or not self._validates:
            return None
        return self.validation(with_wheels(route, wheels, [found for _, found in shared.values()]), wheels)

    def to_verdict(self, route: Route, pips: Mapping[str, str]) -> Course[None]:
        if job := (yield from self.to_validation(route, pips)):
            yield from awaited(job, self._work)

    def _wheels(self, job: WheelsJob) -> Course[WheelSet | None]:
        if job.locked is None and self.lock.mode == "frozen":
            return None
        return (yield from awaited(job, self._work))

    def _trials(self, route: Route) -> Trials:
        return Trials(self.config.validate, self.config.grading, route.task.task_id not in self._spared)

    def _with_lock(self, job: WheelsJob) -> WheelsJob:
        """A locked catalog reaches the job through the store, since it can be large."""
        locked = self.lock.held.wheel_set(job.key)
        if not locked or job.is_outgrown(locked, self._work):
            return job
        store = self._work.stores.downloads
        if locked.downloads and not body_store.has(store, locked.downloads):
            catalog = self.lock.held.catalog(locked.downloads)
            if not catalog or body_store.add_catalog(store, catalog) != locked.downloads:
                raise InputError(
                    f"the lock is damaged: it does not hold the downloads of {job.label}",
                    hint="Restore it, or build with --update-lock to resolve everything again.",
                )
        return replace(job, locked=locked)
