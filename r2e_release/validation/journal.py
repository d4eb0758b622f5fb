"""One file per task and architecture, rewritten whole after each finished trial.

It holds what was seen, never a verdict, so other thresholds or more attempts repeat nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from r2e_release.runtime.base.files import remove
from r2e_release.runtime.base.integrity import read_record, write_record
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import RewardRule, TrialResult
from r2e_release.runtime.model.route import Route, Users
from r2e_release.runtime.model.sandbox_spec import Profile
from r2e_release.validation.audits.exposure import Exposure
from r2e_release.validation.audits.oracle_change import StepLayer
from r2e_release.validation.diagnosis import Hints
from r2e_release.validation.tallies import Tally

#: Part of the key. Raise the number when the same route could give other trials or findings.
#: The text is fixed, and does not follow the package's version.
_FORMAT = (1, "0.1.0")


@dataclass(frozen=True)
class OracleChange:
    steps: tuple[StepLayer, ...] = ()  # dropped once the audits are done with it
    complete: bool = True  # False: too large
    empty: bool = False
    sources: tuple[str, ...] = ()  # the files in it that the tamper audit replaces


@dataclass(frozen=True)
class Sealing:
    """What the search for a grading plan found. It is searched again under another rule."""

    rule: RewardRule
    attempts: int
    plan: GradingPlan | None
    why_not: str = ""
    stands_for: tuple[
        str, ...
    ] = ()  # the arms, of `oracle`, `nop` and `replay`, that its trials make needless


@dataclass(frozen=True)
class HunkTrial:
    name: str
    rewards: Mapping[str, float] | None  # with that hunk left out


@dataclass(frozen=True)
class Journal:
    profile: Profile | None = None
    hints: Hints = field(default_factory=Hints)
    trials: tuple[TrialResult, ...] = ()
    change: OracleChange | None = None  # None: no oracle was watched yet
    leaks: Mapping[str, str] | None = None  # details by finding; None: not searched yet
    terminal_fault: str | None = None
    exposure: Exposure | None = None  # None beside `leaks`: that search did not look for later versions
    tallies: Mapping[str, Tally] = field(default_factory=dict)  # of each arm's first attempt
    sealing: Sealing | None = None
    hunks: Mapping[str, tuple[HunkTrial, ...]] = field(default_factory=dict)  # by grading mode
    site_reorders: bool = True  # False: the site could not run a `reordered` trial
    users: Users = ""  # with which its trials ran
    real_users: bool = False  # and whether the site had them
    reliance: str = ""  # how the task was seen to rely on users
    verifier: str = ""  # the digest of its scripts
    is_unusual: bool = False  # the short proof of a sealed task was tried, and did not hold
    inspected: bool = False  # the audits that need no verifier have run, in a task that was not attacked

    def trial(self, arm: str, attempt: int = 1) -> TrialResult | None:
        return next((trial for trial in self.trials if (trial.arm, trial.attempt) == (arm, attempt)), None)

    @property
    def audit_cut_short(self) -> bool:
        """Whether the last audit has run, and yet an attack or the leak search did not get to its end."""
        attacks = [trial for trial in self.trials if trial.arm.endswith("tamper")]
        searched = self.exposure if self.trial("replay") else self.leaks  # only a repository has versions
        is_cut = searched is None or any(trial.outcome == "timeout" for trial in attacks)
        return bool(attacks or self.inspected) and is_cut


def journal_path(store: Path, route: Route) -> Path:
    """A route holds the digests of the task, its images and its wheels, and nothing of other tasks."""
    return store / "journals" / f"{key_of(*_FORMAT, route)[:32]}.json"


def read_journal(store: Path, route: Route) -> Journal:
    """An empty one where there is none, or a damaged one."""
    return read_record(journal_path(store, route), Journal) or Journal()


def write_journal(store: Path, route: Route, journal: Journal) -> None:
    write_record(journal_path(store, route), journal)


def remove_journal(store: Path, route: Route) -> None:
    """With the layers of its oracle's change."""
    path = journal_path(store, route)
    for number in range(len(route.task.settings.steps)):
        remove(path.with_suffix(f".{number}.layer"))
    remove(path)
