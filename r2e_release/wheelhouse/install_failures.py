"""The requirements that pip and uv say they could not find."""

from __future__ import annotations

import re
from collections.abc import Iterable

from r2e_release.runtime.model.results import TrialResult
from r2e_release.runtime.trial.wheel_view import normal_name
from r2e_release.wheelhouse.wheel_set import WheelSet

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_REQUIREMENT = rf"({_NAME}(?:\[[\w,.-]*\])?(?:[<>=!~]=?=?[\w.*+!]*[\w*],?)*)(?<![,.])"
_COMPLAINTS = re.compile(
    "|".join(
        pattern.replace("@", _REQUIREMENT)
        for pattern in (
            r"No matching distribution found for @",
            r"Could not find a version that satisfies the requirement @",
            r"@ was not found in the (?:package registry|provided package locations|cache)",
            r"there (?:is no version|are no versions) of @",
        )
    )
)
_SHOWN = 5
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|[│`]")


def failed_installs(logs: Iterable[str]) -> tuple[str, ...]:
    """Sorted, as the installer spelled them. uv wraps its sentences, so line ends count as spaces."""
    found = set()
    for log in logs:
        if "matching distribution" in log or "satisfies the requirement" in log or "No solution found" in log:
            text = " ".join(word[:200] for word in _DECORATION.sub("", log).split())
            found |= {"".join(groups) for groups in _COMPLAINTS.findall(text)}
    return tuple(sorted(found))


def offline_only_failure(wheels: WheelSet, trial: TrialResult) -> str | None:
    """Where an install of this offline trial failed that did not fail online, a sentence that says so."""
    # Once one requirement fails, the others of that command are left half fetched. Offline, the installer may
    # come to one of those first.
    excused = {required_project(text) for text in wheels.failed_online}
    if excused:
        excused |= set(wheels.unserved)
    missing = [text for text in failed_installs(trial.logs.values()) if required_project(text) not in excused]
    if not missing:
        return None
    return (
        f"the {trial.arm} arm could not install {', '.join(missing[:_SHOWN])} from the wheelhouse, "
        "and no such failure was seen online; add it to wheelhouse.requirements"
    )


def required_project(requirement: str) -> str:
    return normal_name(re.split(r"[^\w.-]", requirement)[0])
