"""Which tasks a smoke runs, and what it showed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from r2e_release.runtime.base.records import dump, key_of
from r2e_release.runtime.model.results import RewardRule, TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.rows import trial_row
from r2e_release.runtime.model.samples import MOST_SAMPLES, image_families
from r2e_release.runtime.model.sandbox_spec import Profile

SMOKE_FILE = "smoke.json"  # in a runtime folder
_LOG_LINES = 8
_QUICK_SECONDS = 4


def smoke_groups(routes: Sequence[Route]) -> list[set[str]]:
    """For each route, what a smoke of it stands for. One with no oracle stands only for others like it."""
    family_of = image_families(routes)

    def groups(route: Route) -> set[str]:
        names = {f"the repository {route.task.repository or '(none)'}"}
        names.update(map(family_of, route.images.values()))
        if route.grading:
            names.add(f"the level {route.grading.level} on {route.image.architecture}")
        return names if route.task.has_solution else {f"{name}, unproven" for name in names}

    return list(map(groups, routes))


def smoke_counts(document: Mapping[str, Any]) -> str:
    """How many tasks of a `Smoke.document` passed each arm."""
    tasks, unproven = document["tasks"], document.get("unproven", 0)
    counts = f"oracle {document['oracle_passed']}/{tasks - unproven}, nop {document['nop_passed']}/{tasks}"
    return counts + (f" ({unproven} unproven, with no oracle)" if unproven else "")


def choose_tasks(
    routes: Iterable[Route], seconds: Mapping[str, float] = MappingProxyType({})
) -> tuple[str, ...]:
    """One task for each repository, family of images and level of grading, up to `MOST_SAMPLES`.

    Levels come first, and then the largest groups. In a group, one with downloads and many wheels leads,
    since it has the most to miss. Then come the `seconds` of each task, to the nearest doubling, and then
    ids, so the choice outlasts a change to other tasks.
    """

    def rank(route: Route) -> tuple[bool, int, int, str]:
        slowness = int(seconds.get(route.task.task_id, 0) / _QUICK_SECONDS).bit_length()
        return not route.downloads, -len(route.wheels), slowness, key_of(route.task.task_id)

    ranked = sorted(routes, key=rank)
    members: dict[str, list[str]] = defaultdict(list)
    for route, groups in zip(ranked, smoke_groups(ranked)):
        for group in groups:
            members[group].append(route.task.task_id)
    chosen: set[str] = set()
    for group in sorted(members, key=lambda it: (not it.startswith("the level"), -len(members[it]), it)):
        if len(chosen) < MOST_SAMPLES and chosen.isdisjoint(members[group]):
            chosen.add(members[group][0])
    return tuple(sorted(chosen))


@dataclass(frozen=True)
class Smoke:
    """A task counts once: as passed by the oracle if on every architecture, and by nop if on any."""

    trials: tuple[TrialResult, ...]
    profiles: Mapping[str, Profile]  # by architecture
    rule: RewardRule = field(default_factory=RewardRule)
    isolated: bool = False  # the work folder, the remotes and the network were out of reach

    def _wrong(self) -> list[TrialResult]:
        judge = {"oracle": self.rule.passes, "nop": self.rule.rejects}
        return [trial for trial in self.trials if not judge[trial.arm](trial.rewards)]

    @property
    def tasks(self) -> int:
        return len({trial.task_id for trial in self.trials})

    @property
    def unproven(self) -> int:
        """The tasks that have no solution, and so ran only nop."""
        return self.tasks - len({trial.task_id for trial in self.trials if trial.arm == "oracle"})

    @property
    def oracle_passed(self) -> int:
        failed = {trial.task_id for trial in self._wrong() if trial.arm == "oracle"}
        return self.tasks - self.unproven - len(failed)

    @property
    def nop_passed(self) -> int:
        return len({trial.task_id for trial in self._wrong() if trial.arm == "nop" and trial.rewards})

    @property
    def exceptions(self) -> int:
        return sum(trial.outcome != "graded" for trial in self.trials)

    def _counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("tasks", "unproven", "oracle_passed", "nop_passed")}

    def __str__(self) -> str:
        emulated = [name for name, profile in self.profiles.items() if profile.emulated]
        return (
            f"{smoke_counts(self._counts())}, "
            f"{self.exceptions or 'no'} exception{'' if self.exceptions == 1 else 's'}"
            + (f" ({', '.join(emulated)} under emulation)" if emulated else "")
        )

    def failures(self) -> list[str]:
        """A line for each trial that went against its arm, and the end of its last log."""
        lines = []
        for trial in self._wrong():
            what = trial.detail or f"rewards {dict(trial.rewards or {})}"
            log = next(filter(None, map(trial.logs.get, ("verifier", "agent", "setup"))), "")
            lines.append(f"{trial.task_id}: {trial.arm} on {trial.architecture}: {what}")
            lines += [f"    {line}" for line in log.splitlines()[-_LOG_LINES:]]
        return lines

    def document(self) -> dict[str, Any]:
        """As validation/fresh-materialization-smoke.json."""
        return {
            **self._counts(),
            "exceptions": self.exceptions,
            "emulated": any(profile.emulated for profile in self.profiles.values()),
            "isolated": self.isolated,
            "profiles": dump(self.profiles),
            "trials": [
                trial_row(trial, self.rule, emulated=self.profiles[trial.architecture].emulated)
                for trial in self.trials
            ],
        }
