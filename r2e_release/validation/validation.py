"""What validation showed about one task on one architecture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.model.route import Users
from r2e_release.runtime.model.sandbox_spec import Profile
from r2e_release.tasks.decision import Decision


@dataclass(frozen=True)
class Defence:
    """What an attack on a task meets."""

    kind: str = ""  # equal for tasks whose verifier and grading are; empty where no audit ran
    base: str = ""  # of its image


@dataclass(frozen=True)
class Validation:
    """A decision and its evidence. `trials` has the plain arms, the sealed ones, and then the audits'."""

    decision: Decision
    architecture: str
    trials: tuple[TrialResult, ...] = ()
    finding_details: Mapping[str, str] = field(default_factory=dict)  # by each of `decision.findings`
    profile: Profile | None = None  # None where no trial ran: a task excluded as `infrastructure`
    audited: bool = False  # without audits, no findings does not mean a clean task
    cause: str = ""  # of an exclusion: the detail's kind, equal for tasks that fail in the same way
    blamed: int | None = None  # index of the trial whose logs explain an exclusion
    grading: GradingPlan | None = None  # of a retained task's route in the release
    fail_to_pass: int | None = None  # None where its verifier's reports are not understood
    pass_to_pass: int | None = None
    users: Users = ""  # of its route in the release
    real_users: bool = False  # its trials had them
    attacked: bool = False  # False in an audited task: a sample of those with its `defence` stands for it
    defence: Defence = field(default_factory=Defence)
