"""What a verifier's run showed of its tests, and whether that is all that the oracle's showed."""

from __future__ import annotations

import functools
import operator
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from r2e_release.runtime.base.text import counted
from r2e_release.runtime.grading.passed_tests import (
    Passes,
    digest_of,
    name_digests,
    read_passes,
    split_digests,
)
from r2e_release.runtime.grading.witness import END_OF_RUN, Testimony
from r2e_release.runtime.layers.changes import Change
from r2e_release.runtime.model.grading_plan import Expectation
from r2e_release.runtime.sandbox.sandbox import Sandbox

_REPORT_LIMIT = 32 << 20
_MOST_REPORTS = 50
_MAY_REPORT = re.compile(r"logs/.*|tmp/[^/]+|.*\.(?:log|xml|json|txt|out)")
_INSTALLED = re.compile(r"(?:^|/)(?:\.|[^/]*-packages/|node_modules/)|^(?:usr|var/lib)/")


@dataclass(frozen=True)
class Proof:
    testimony: Testimony = field(default_factory=Testimony)
    reports: Mapping[str, Passes] = field(default_factory=dict)  # by file
    cut: bool = False  # a report was too long, and only its end was read

    def passes(self, reports: Iterable[str]) -> Passes:
        return functools.reduce(
            operator.or_, (self.reports.get(path, Passes()) for path in reports), Passes()
        )

    def unwitnessed(self, reports: Iterable[str]) -> set[str]:
        """Reports spell a test's file in several ways, so the rest of its name is compared."""
        seen = {re.sub(r"::\(\)", "", name).partition("::")[2] for name in self.testimony.passed}
        return {name for name in self.passes(reports).names if name.partition("::")[2] not in seen - {""}}

    def count(self, reports: Iterable[str], *, witnessed: bool) -> int:
        passes = self.passes(reports)
        return passes.by_unittest + (0 if witnessed else passes.by_pytest)


def possible_reports(change: Change) -> list[str]:
    """The files that a verifier has written, and in which it may have reported on tests."""
    files = (path for path, (mode, size) in change.written.items() if stat.S_ISREG(mode) and size)
    found = (path for path in files if _MAY_REPORT.fullmatch(path) and not _INSTALLED.search(path))
    return [
        f"/{path}" for path in sorted(found, key=lambda path: not path.startswith("logs/"))[:_MOST_REPORTS]
    ]


def read_proof(sandbox: Sandbox, reports: Sequence[str], testimony: Testimony) -> Proof:
    found, cut = {}, False
    for path in reports:
        data = sandbox.read_file(path, _REPORT_LIMIT) or b""
        if len(data) == _REPORT_LIMIT:
            data, cut = sandbox.exec(["tail", "-c", "1000000", path], user="root", timeout=60).stdout, True
        if (passes := read_passes(data)) != Passes():
            found[path] = passes
    return Proof(testimony, found, cut)


def common_ground(proofs: Sequence[Proof]) -> Expectation:
    """What all of these runs showed. So a test or a file whose name changes from run to run drops out."""
    reports = sorted(set.intersection(*(set(proof.reports) for proof in proofs)))
    witnessed = frozenset.intersection(*(proof.testimony.passed for proof in proofs))
    reported = set.intersection(*(proof.unwitnessed(reports) for proof in proofs))
    count = min(proof.count(reports, witnessed=bool(witnessed)) for proof in proofs)
    return Expectation(
        name_digests(witnessed), name_digests(reported), count, tuple(reports if reported or count else ())
    )


def shortfall(proof: Proof, expected: Expectation) -> str:
    """Empty where every test that passed for the oracle has passed."""
    witnessed, reported = split_digests(expected.witnessed), split_digests(expected.reported)
    missing = witnessed - set(map(digest_of, proof.testimony.passed))
    if not proof.cut:
        missing |= reported - set(map(digest_of, proof.passes(expected.reports).names))
    if tests := missing - {digest_of(END_OF_RUN)}:
        total = len((witnessed | reported) - {digest_of(END_OF_RUN)})
        return f"{len(tests)} of the {total} tests that pass for the oracle were not seen to pass"
    if missing:
        return "pytest did not get to the end of its run"
    count = proof.count(expected.reports, witnessed=bool(witnessed))
    return (
        f"{counted(count, 'test')} passed, and {expected.count} pass for the oracle"
        if count < expected.count
        else ""
    )
