"""package and smoke: write the release, prove a fresh copy of it, and only then let it appear."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from r2e_release.pipeline.jobs import SmokeJob, with_logs
from r2e_release.pipeline.shipping import local_inputs, shipped_configuration
from r2e_release.pipeline.state import Build
from r2e_release.release.contents import ReleaseContents
from r2e_release.release.packaging import write_release
from r2e_release.release.publishing import staging
from r2e_release.release.sealing import seal_release
from r2e_release.runtime.files import remove
from r2e_release.runtime.records import dump
from r2e_release.runtime.release.smoke import Smoke
from r2e_release.tasks.selection import draw_subsets


def package(build: Build, out: Path | None) -> None:
    """With no `out`, the unproven release stays in the work folder, to be looked at."""
    build.progress.stage("package")
    contents = _contents(build, out)
    unsealed = build.work.root / "unsealed"
    remove(unsealed)
    if out is None:
        unsealed.mkdir()
        write_release(contents, unsealed)
        return
    with staging(out) as folder:
        write_release(contents, folder)
        job = SmokeJob(folder, (build.work.root, *filter(Path.exists, local_inputs(build.config))))
        (smoke,) = build.executor.results("smoke", [job])
        assert isinstance(smoke, Smoke)
        seal_release(folder, out, smoke, cache=build.work.smokes)


def _contents(build: Build, out: Path | None) -> ReleaseContents:
    config, work, lock, entries = build.config, build.work, build.lock.used, build.entries.values()
    assert lock.source
    retained = [entry for entry in entries if entry.decision.decision == "retained"]
    return ReleaseContents(
        name=config.name,
        source=lock.source.pin,
        decisions=build.decisions,
        routes={name: [entry.routes[name] for entry in retained] for name in config.images.architectures},
        task_tar=lambda task: work.task_path(task.sha256).read_bytes(),
        stores=work.stores,
        configuration=shipped_configuration(config, lock, (entry.info for entry in retained if entry.info)),
        lock=dump(lock),
        validations=(
            with_logs(work, build.entries[found.decision.task_id].routes[found.architecture], found)
            for found in build.validations
        ),
        changes=[change for entry in entries for change in entry.changes],
        subsets=_subsets(build),
        failure_logs={entry.decision.task_id: entry.log for entry in entries if entry.log},
        excluded_images={
            (entry.decision.task_id, name): route.image.file
            for entry in entries
            if entry.decision.decision == "excluded"
            for name, route in entry.routes.items()
        },
        images=list(build.images.values()),
        history=config.mirrors.history,
        image_wheels=build.image_wheels,
        rule=config.validate.rule,
        warnings=build.progress.warnings,
        private=[str(path) for path in (work.root, config.folder, out, *local_inputs(config)) if path],
    )


def _subsets(build: Build) -> Mapping[str, Sequence[str]]:
    retained = [decision for decision in build.decisions if decision.decision == "retained"]
    if build.inheritance is None:
        return draw_subsets(retained, build.config.select)
    kept = {
        decision.task_id for decision in retained
    }  # a new draw could move a task from one subset to another
    return {name: [task for task in ids if task in kept] for name, ids in build.inheritance.subsets.items()}
