"""The `validate` section of the configuration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from r2e_release.runtime.model.results import RewardRule


@dataclass(frozen=True)
class ValidateOptions:
    attempts: int = 1
    audits: bool = True
    exclude_findings: tuple[str, ...] = ()
    passing_reward: float = 1.0
    highest_nop_reward: float = 0.0
    reward_key: str | None = None
    retries: int = 2  # after a fault of the machine
    on_infrastructure: Literal["stop", "exclude"] = "stop"
    strength: bool = False
    without_solution: Literal["exclude", "keep"] = "exclude"
    attacks: Literal["sample", "all"] = "sample"

    @property
    def tolerates_faults(self) -> bool:
        return self.on_infrastructure == "exclude"

    @property
    def rule(self) -> RewardRule:
        return RewardRule(self.passing_reward, self.highest_nop_reward, self.reward_key)
