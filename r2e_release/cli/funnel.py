"""From source tasks to retained ones, as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import click

from r2e_release.cli.output import print_table
from r2e_release.tasks.decision import Decision

_MOST_REPOSITORIES = 30


def print_funnel(decisions: Sequence[Decision]) -> None:
    rows: list[tuple[int, str, str]] = [(len(decisions), "in the source", "")]
    for kind in ("not-selected", "excluded", "selected", "retained"):
        group = [decision for decision in decisions if decision.decision == kind]
        if group:
            rows.append((len(group), kind, ""))
        for reason, count in Counter(d.reason for d in group if d.reason).most_common():
            example = next(d.task_id for d in group if d.reason == reason)
            rows.append((count, f"  {reason}", example + (", ..." if count > 1 else "")))
        if kind == "retained":
            findings = Counter(finding for decision in group for finding in decision.findings)
            rows += [(count, f"  with the finding {name}", "") for name, count in findings.most_common()]
    print_table(rows)


def print_repositories(decisions: Sequence[Decision]) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for decision in decisions:
        counts[decision.repository or "(no repository)"][decision.decision] += 1
    kept = "retained" if any(decision.decision == "retained" for decision in decisions) else "selected"
    rows = [(name, c.total(), c.total() - c["not-selected"], c[kept]) for name, c in counts.items()]
    rows.sort(key=lambda row: (-row[1], row[0]))
    print_table([("repository", "source", "buffer", kept), *rows[:_MOST_REPOSITORIES]])
    if rows[_MOST_REPOSITORIES:]:
        click.echo(f"and {len(rows) - _MOST_REPOSITORIES} more")
