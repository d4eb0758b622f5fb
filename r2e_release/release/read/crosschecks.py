"""Whether the manifests of a release, each valid by itself, agree with each other and with the tasks."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from r2e_release.release.read.release import Release
from r2e_release.release.records.download_packs import absent_downloads
from r2e_release.release.records.evidence import count_decisions
from r2e_release.release.records.subsets import subset_column
from r2e_release.release.records.verdict_rows import count_levels, grading_columns
from r2e_release.runtime.base.text import some
from r2e_release.runtime.materialize.checksums import Problem
from r2e_release.runtime.materialize.smoke import smoke_groups
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.rows import route_from_row
from r2e_release.runtime.model.samples import MOST_SAMPLES
from r2e_release.runtime.model.taskfiles import to_tar
from r2e_release.validation.sealing.plan_search import NOP, ORACLE

Row = Mapping[str, Any]


def crosscheck(release: Release) -> Iterator[Problem]:
    decisions = list(release.decisions())
    ids = [decision.task_id for decision in decisions]
    retained = {decision.task_id for decision in decisions if decision.decision == "retained"}
    unordered = (second for first, second in itertools.pairwise(ids) if first >= second)
    yield from _some(layout.DECISIONS, "repeated or out of order", unordered)
    unexplained = (d.task_id for d in decisions if (d.reason is None) != (d.decision == "retained"))
    yield from _some(layout.DECISIONS, "the reason does not fit the decision", unexplained)
    counts = count_decisions(decisions)
    for path in (layout.MANIFEST, layout.SUMMARY):
        if release.document(path)["counts"] != counts:
            yield Problem("inconsistent", path, f"the decisions count {counts}")

    routes = list(release.rows(layout.ROUTING))
    subsets = {name: release.subset(name) for name in release.subsets}
    for name, members in subsets.items():
        yield from _some(layout.subset_path(name), "not retained", set(members) - retained)
        if len(set(members)) != release.manifest["subsets"][name]:
            yield Problem("inconsistent", layout.subset_path(name), f"{layout.MANIFEST} gives another size")
    yield from _check_routes(release, routes, retained)
    first = {row["task_id"]: row for row in routes if row["architecture"] == release.architectures[0]}
    yield from _check_tasks(release, first, subsets)
    yield from _check_trials(release, retained, routes)
    yield from _check_grading(release, routes)
    whole = (row for row in routes if set(row["images"].values()) <= release.images.keys())
    yield from _check_smoke(release, [route_from_row(row, release.images) for row in whole])


def _some(path: str, what: str, culprits: Iterable[str]) -> Iterator[Problem]:
    if names := sorted(set(culprits)):
        yield Problem("inconsistent", path, f"{what}: {some(names, 5)}")


def _check_routes(release: Release, routes: Sequence[Row], retained: set[str]) -> Iterator[Problem]:
    wheels = {(row["architecture"], row["wheel"]) for row in release.rows(layout.WHEELS)}
    for architecture in release.architectures:
        rows = [row for row in routes if row["architecture"] == architecture]
        routed = {row["task_id"] for row in rows}
        yield from _some(layout.ROUTING, f"retained, but with no route on {architecture}", retained - routed)
        yield from _some(layout.ROUTING, "routed, but not retained", routed - retained)
        held = {file for file, image in release.images.items() if image.architecture == architecture}
        images = {file for row in rows for file in (row["sif_image"], *row["images"].values())}
        yield from _some(layout.ROUTING, f"no such image for {architecture}", images - held)
        absent = (wheel for row in rows for wheel in row["wheels"] if (architecture, wheel) not in wheels)
        yield from _some(layout.ROUTING, f"no such wheel for {architecture}", absent)
    catalogs = (row["downloads"] for row in routes if "downloads" in row)
    yield from _some(
        layout.ROUTING, "no such download", absent_downloads(release.root / layout.DOWNLOADS, catalogs)
    )


def _check_tasks(
    release: Release, routes: Mapping[str, Row], subsets: Mapping[str, Collection[str]]
) -> Iterator[Problem]:
    """Checks that tasks.tar.gz and tasks.parquet both hold the tasks that were validated."""
    import pyarrow.parquet

    def differing(digests: Mapping[str, str]) -> set[str]:
        expected = {task_id: row["sha256"] for task_id, row in routes.items()}
        return {task_id for task_id, _ in digests.items() ^ expected.items()}

    archived = {name: hashlib.sha256(to_tar(files)).hexdigest() for name, files in release.task_files()}
    yield from _some(layout.TASKS_ARCHIVE, "not the task that was validated", differing(archived))
    members = {subset_column(name): set(ids) for name, ids in subsets.items()}
    grading = grading_columns(release.verdicts())
    digests, mislabelled = {}, []
    with release.reading(layout.TASKS_PARQUET) as path, pyarrow.parquet.ParquetFile(path) as table:
        batches = table.iter_batches(64, use_threads=False)
        for row in itertools.chain.from_iterable(batch.to_pylist() for batch in batches):
            task_id = row["path"]
            digests[task_id] = hashlib.sha256(row["task_binary"]).hexdigest()
            route = routes.get(task_id, row)
            expected = {key: route[key] for key in ("task_id", "sif_image", "repository", "base_commit")}
            expected |= {column: task_id in ids for column, ids in members.items()}
            expected |= grading.get(task_id, {})
            if not expected.items() <= row.items():
                mislabelled.append(task_id)
    yield from _some(layout.TASKS_PARQUET, "not the task that was validated", differing(digests))
    yield from _some(layout.TASKS_PARQUET, "columns differ from the manifests", mislabelled)


def _check_trials(release: Release, retained: set[str], routes: Sequence[Row]) -> Iterator[Problem]:
    rule = release.rule
    judges = {"oracle": rule.passes, "nop": rule.rejects, ORACLE: rule.passes, NOP: rule.rejects}
    outcomes = defaultdict(set)
    for row in release.rows(layout.TRIALS):
        if row["arm"] in judges:
            outcomes[row["task_id"], row["architecture"], row["arm"]].add(judges[row["arm"]](row["rewards"]))
    unproven = {row["task_id"] for row in routes if not row.get("has_solution", True)}
    marked = {it.task_id for it in release.decisions() if "unproven" in it.findings} & retained
    yield from _some(layout.DECISIONS, "the finding `unproven` does not fit the route", unproven ^ marked)
    for architecture, arm in itertools.product(release.architectures, judges):
        sealed = {
            row["task_id"] for row in routes if row["architecture"] == architecture and _level(row) != "plain"
        }
        # The sealed arms stand for plain ones that were not run.
        spared = {it for it in sealed if not outcomes[it, architecture, arm]}
        owing = {"oracle": retained - unproven - spared, "nop": retained - spared}.get(arm, sealed)
        against = (task_id for task_id in owing if outcomes[task_id, architecture, arm] != {True})
        yield from _some(layout.TRIALS, f"retained against its {arm} trials on {architecture}", against)


def _level(route: Row) -> str:
    return str(route["grading"]["level"]) if "grading" in route else "plain"


def _check_grading(release: Release, routes: Sequence[Row]) -> Iterator[Problem]:
    if release.manifest["format_version"] == layout.PLAIN_VERSION:
        planned = (row["task_id"] for row in routes if "grading" in row)
        yield from _some(layout.ROUTING, f"a grading plan in format version {layout.PLAIN_VERSION}", planned)
    if release.manifest["format_version"] < layout.LAYERED_VERSION:
        layered = (file for file, image in release.images.items() if image.parts)
        yield from _some(layout.MANIFEST, f"layered, before format version {layout.LAYERED_VERSION}", layered)
    verdicts = list(release.verdicts())
    shown = {(it.task_id, it.architecture): it.grading_level or "plain" for it in verdicts}
    other = (
        row["task_id"] for row in routes if shown.get((row["task_id"], row["architecture"])) != _level(row)
    )
    yield from _some(layout.VERDICTS, "another level of grading than its route's", other)
    if (levels := count_levels(verdicts)) and levels != release.grading()["levels"]:
        yield Problem("inconsistent", layout.SUMMARY, f"the verdicts count the levels {levels}")


def _check_smoke(release: Release, routes: Sequence[Route]) -> Iterator[Problem]:
    smoke = release.document(layout.SMOKE)
    unproven = {route.task.task_id for route in routes if not route.task.has_solution}
    oracles = smoke["tasks"] - len(unproven.intersection(trial["task_id"] for trial in smoke["trials"]))
    if (smoke["oracle_passed"], smoke["nop_passed"], smoke["exceptions"]) != (oracles, 0, 0):
        yield Problem("inconsistent", layout.SMOKE, "the smoke did not pass")
    tried = {(trial["task_id"], trial["architecture"]) for trial in smoke["trials"]}
    groups = smoke_groups(routes)
    smoked = (
        it
        for it, route in zip(groups, routes, strict=True)
        if (route.task.task_id, route.image.architecture) in tried
    )
    if smoke["tasks"] < MOST_SAMPLES:
        yield from _some(
            layout.SMOKE,
            "no task of this repository or image, or at this level",
            set[str]().union(*groups).difference(*smoked),
        )
