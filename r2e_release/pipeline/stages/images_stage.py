"""images: one image per distinct build input, and a route from each task to its own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from more_itertools import map_reduce

from r2e_release.images.build.builder import BuiltImage, recipe_key, recipe_of, sbom_path
from r2e_release.images.build.pruning import sharable_steps
from r2e_release.images.pins import BasePin
from r2e_release.images.stacks.cuts import Chain, plan_sharing, rounds
from r2e_release.mirrors.tags import tag_keys
from r2e_release.pipeline.config.config import Config
from r2e_release.pipeline.executors.executor import Executor
from r2e_release.pipeline.executors.jobs import ImageJob
from r2e_release.pipeline.executors.lookahead import Course, Lookahead, awaited
from r2e_release.pipeline.stages.fetch_stage import base_name
from r2e_release.pipeline.stages.size_forecast import forecast
from r2e_release.pipeline.stages.task_clones import Plans
from r2e_release.pipeline.work.failure_store import RETRY_HINT, Failure
from r2e_release.pipeline.work.ledger import Entry
from r2e_release.pipeline.work.lock import Lock
from r2e_release.pipeline.work.work_folder import WorkFolder
from r2e_release.release.records.release_contents import ImageSource
from r2e_release.release.write.hub_limits import image_warnings
from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.mirrors.mirror import mirror_path
from r2e_release.runtime.model.route import Image, Route, TaskInfo
from r2e_release.runtime.model.taskfiles import TaskFiles, subtree
from r2e_release.runtime.trial.variables import with_variables


def images(
    entries: Sequence[Entry],
    plans: Mapping[str, Plans],
    lock: Lock,
    config: Config,
    executor: Executor,
    out: Path | None = None,
    onward: Callable[[Route, Mapping[str, str]], Course[None]] | None = None,
) -> tuple[list[Entry], list[ImageSource]]:
    """The entries with their routes, and the images that were built. `out` is where the release will go.

    `onward` is the course of a route, given its images' pips. Tasks take it while other images are built.
    """
    work, progress = executor.work, executor.progress
    relayed = config.slurm.relay.allow if config.slurm.relay else ()
    jobs: dict[int, ImageJob] = {}  # by the identity of a plan, which tasks share
    failures: dict[str, Failure] = {}  # each task's first
    chains: dict[str, Chain] = {}  # by build key
    starts: dict[str, BasePin | None] = {}
    uses = []
    for task in (entry.task for entry in entries):
        for architecture, some in plans[task.task_id].items():
            for context, plan in some.items():
                if id(plan) not in jobs:
                    pins = {name: lock.bases[base_name(architecture, name)].pin for name in plan.references}
                    dated = replace(plan, time=lock.time)
                    try:
                        recipe = recipe_of(dated, pins)
                    except TaskError as error:
                        failures.setdefault(task.task_id, Failure.of(error))
                        continue
                    key = recipe_key(dated, recipe)
                    jobs[id(plan)] = ImageJob(key, dated, pins, task.sha256, relayed)
                    chains[key] = Chain.of(recipe.final, sharable_steps(recipe.final, plan.pruning))
                    starts[key] = recipe.final.base
                uses.append((task, architecture, context, id(plan)))
    layout = config.images.layout
    for warning in image_warnings(len(chains), layout):
        progress.warn(warning)
    sharing = plan_sharing(chains, layered=layout == "layered")
    # Images that begin alike are neighbours, so that a node unpacks each base once. The executor runs the
    # last of the jobs for one image, so the longest timeout is sorted last.
    order = sorted(jobs, key=lambda it: (chains[jobs[it].build_key].keys, jobs[it].plan.timeout_sec))
    jobs = {it: replace(jobs[it], sharing=sharing[jobs[it].build_key]) for it in order}
    by_key = {job.build_key: job for job in jobs.values()}
    stored = {key: type(job.result(work)) for key, job in by_key.items()}
    if Failure in stored.values():
        progress.note(f"some images failed in an earlier build; {RETRY_HINT}")
    built = [starts[key] for key in stored if stored[key] is BuiltImage]
    forecast(starts.values(), built, layout, work.stores.images, out, progress)
    tolerate = config.validate.tolerates_faults
    if executor.spreads and layout == "layered":
        missing = (key for key in stored if stored[key] not in (BuiltImage, Failure))
        for keys in rounds({key: [chains[key].keys[at] for at in sharing[key].cuts] for key in missing}):
            executor.results("shared layers", [by_key[key] for key in keys], tolerate_faults=tolerate)
    by_repository = map_reduce((entry.task for entry in entries), lambda task: task.repository)
    tags_of = cache(lambda repository: _tags(by_repository[repository], config, work))

    def course(own: Sequence[tuple[TaskInfo, str, str, int]]) -> Course[None]:
        assert onward
        task, by_architecture, pips = own[0][0], defaultdict[str, dict[str, Image]](dict), {}
        for _, architecture, context, plan_id in own:
            built = yield from awaited(by_key[jobs[plan_id].build_key], work)
            if not isinstance(built, BuiltImage):
                return
            by_architecture[architecture][context], pips[built.image.file] = built.image, built.pip
        for found in by_architecture.values():
            yield from onward(_route(task, found, tags_of(task.repository), config), pips)

    if onward:
        by_task = itertools.groupby(uses, lambda use: use[0].task_id)
        executor.lookahead = Lookahead(course(list(own)) for name, own in by_task if name not in failures)
    found = executor.results("images", list(jobs.values()), tolerate_faults=tolerate)
    results = dict(zip(jobs, found, strict=True))

    sources: dict[str, ImageSource] = {}
    routed: dict[tuple[str, str], dict[str, Image]] = {}
    for task, architecture, context, plan_id in uses:
        result = results[plan_id]
        if isinstance(result, BuiltImage):
            image = result.image
            routed.setdefault((task.task_id, architecture), {})[context] = image
            sbom, files = sbom_path(work.stores.images, image), partial(_context, work, task.sha256, context)
            sources.setdefault(
                image.file, ImageSource(image, result.log, result.provided, sbom, files, result.pip)
            )
            for warning in result.warnings:
                progress.warn(f"{image.file}: {warning}")
        else:
            failures.setdefault(task.task_id, Failure.of(result))
    for file, source in sources.items():
        for item in source.provided:
            if item.startswith("not added:"):
                progress.warn(f"{file}: {item}")

    def settled(entry: Entry) -> Entry:
        task_id = entry.task.task_id
        if task_id in failures:
            return entry.excluded_by(failures[task_id])
        tags = tags_of(entry.task.repository)
        routes = {name: _route(entry.task, routed[task_id, name], tags, config) for name in plans[task_id]}
        return replace(entry, routes=routes)

    return list(map(settled, entries)), list(sources.values())


def pips_of(sources: Sequence[ImageSource]) -> dict[str, str]:
    return {source.image.file: source.pip for source in sources}


def _route(task: TaskInfo, images: Mapping[str, Image], tags: Mapping[str, str], config: Config) -> Route:
    return with_variables(Route(task, images, tags=tags.get(task.task_id, "")), config.slurm.setup)


def _tags(tasks: Sequence[TaskInfo], config: Config, work: WorkFolder) -> dict[str, str]:
    """`Route.tags`, by task."""
    commits: dict[str, dict[str, str]] = defaultdict(dict)  # by repository, then by task
    for task in tasks if config.mirrors.history == "ancestors" else ():
        if task.repository and task.mirrored_commit:
            commits[task.repository][task.task_id] = task.mirrored_commit
    tags: dict[str, str] = {}
    for repository, by_task in commits.items():
        keys = tag_keys(mirror_path(work.stores.mirrors, repository), set(by_task.values()))
        tags |= {task_id: keys[commit] for task_id, commit in by_task.items() if commit in keys}
    return tags


def _context(work: WorkFolder, task_sha256: str, context: str) -> TaskFiles:
    return subtree(work.task_files(task_sha256), context)
