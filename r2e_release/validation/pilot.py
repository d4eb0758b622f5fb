"""Try one task of each repository and family of images first, so that a fault of them all shows early."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.model.route import Image, Route
from r2e_release.runtime.model.samples import MOST_SAMPLES, image_families
from r2e_release.validation.validation import Validation

FURTHER_SAMPLES = 5

Validate = Callable[[Sequence[Route]], Sequence[Validation]]


def run_pilot(routes: Sequence[Route], validate: Validate) -> list[str]:
    """A warning for each group whose samples all fail in the same way. Only `validate` can stop the build."""
    family_of = image_families(routes)
    groups = _groups(routes, family_of)
    results: dict[tuple[str, str], Validation] = {}

    def sample(chosen: Sequence[Route]) -> None:
        if chosen:
            results.update({(done.decision.task_id, done.architecture): done for done in validate(chosen)})

    def sampled(group: Sequence[Route]) -> list[Validation]:
        keys = ((route.task.task_id, route.image.architecture) for route in group)
        return [results[key] for key in keys if key in results]

    sample([group[0] for group in groups])
    doubtful = [group for group in groups if any(done.decision.reason for done in sampled(group))]
    sample([route for group in doubtful for route in group[1 : 1 + FURTHER_SAMPLES]])
    return [_warning(group, sampled(group), family_of) for group in doubtful if _fail_alike(sampled(group))]


def _groups(routes: Sequence[Route], family_of: Callable[[Image], str]) -> list[list[Route]]:
    """The largest, each in the order of its ids' hashes: neighbouring ids are often neighbouring commits."""
    groups: dict[tuple[str, str], list[Route]] = {}
    for route in sorted(routes, key=lambda route: key_of(route.task.task_id)):
        groups.setdefault((route.task.repository or "", family_of(route.image)), []).append(route)
    return [groups[key] for key in sorted(groups, key=lambda it: (-len(groups[it]), it))[:MOST_SAMPLES]]


def _fail_alike(samples: Sequence[Validation]) -> bool:
    return len(samples) > 1 and len({(done.decision.reason, done.cause) for done in samples}) == 1


def _warning(group: Sequence[Route], samples: Sequence[Validation], family_of: Callable[[Image], str]) -> str:
    route, first = group[0], samples[0]
    return (
        f"all {len(samples)} sampled tasks of {len(group)} with {route.task.repository or 'no repository'} "
        f"on {family_of(route.image)} ({first.architecture}) are excluded as {first.decision.reason}: "
        f"{first.cause}. For example {first.decision.task_id}: {first.decision.detail}"
    )
