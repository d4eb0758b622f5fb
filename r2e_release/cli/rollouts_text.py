"""A census and an export, for people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

from r2e_release.cli.output import plain, print_table
from r2e_release.rollouts.census.census import Census, Split
from r2e_release.rollouts.census.rates import Rate
from r2e_release.rollouts.census.tamper_counts import Tampering
from r2e_release.rollouts.export.export_layout import CREDENTIALS, REASONS, Index
from r2e_release.rollouts.inputs.rollout import UNKNOWN, Damage
from r2e_release.runtime.base.text import counted

_DAMAGE_SHOWN = 10


def warn(damage: Sequence[Damage], warnings: Sequence[str]) -> None:
    lines = [f"{item.input}{'/' if item.file else ''}{item.file}: {item.problem}" for item in damage]
    if len(lines) > _DAMAGE_SHOWN:
        lines[_DAMAGE_SHOWN:] = [
            f"and {len(lines) - _DAMAGE_SHOWN} more; `rollouts census --json` lists them all"
        ]
    for line in (*lines, *warnings):
        click.echo(f"warning: {plain(line)}", err=True)


def print_census(census: Census, out: Path | None) -> None:
    totals = census.totals
    repeats = f" ({totals.repeats:,} repeats not counted)" if totals.repeats else ""
    click.echo(
        f"{counted(totals.attempts, 'attempt')}{repeats}: {totals.solved:,} solved, "
        f"{totals.unsolved:,} unsolved, {totals.errors:,} errors"
    )
    for title, causes in (
        ("errors", census.error_causes),
        ("unsolved with no reward", census.unrewarded_causes),
    ):
        if causes:
            click.echo(f"{title}: {_counts(causes)}")
    click.echo(f"tampering: {_tampering(census.tampering)}")
    for name, split in census.splits.items():
        click.echo(f"\n{name}: {sum(split.classes.values()):,} tasks; {_counts(split.classes)}")
        if split.rate.attempts:
            heading = "", "tasks", "solved", "errors", *(f"pass@{k} (95%; tasks)" for k in census.ks)
            print_table([heading, *(_row(*group, census.ks) for group in _groups(split))], "  ")
        if split.tampering.tampered:
            click.echo("  tampering:")
            groups = split.tampering_groups()
            print_table(
                ((f"{by} {'(none)' if name is None else name}", _tampering(it)) for by, name, it in groups),
                "    ",
            )
    if out:
        click.echo(f"\nWrote {out / 'census.html'}, with JSON, CSV files and task lists beside it.")


def _tampering(found: Tampering) -> str:
    parts = [f"{found.tampered:,} tampered, of {found.checked:,} checked"] if found.checked else []
    if found.tampered:
        parts[0] += f" ({_counts(found.kinds)}), {found.solved:,} of them solved"
    if found.not_checked:
        parts.append(f"{found.not_checked:,} not checked")
    return "; ".join(parts)


def _groups(split: Split) -> Iterator[tuple[str, Rate]]:
    if len(split.evaluations) > 1:
        yield "together", split.rate
    for item in split.evaluations:
        mark = "" if item.complete else " (incomplete)"
        yield f"{item.model or UNKNOWN + ' model'}, {item.harness}{mark}", item.rate
    for dimension in ("repository", "difficulty"):
        if len(split.by[dimension]) > 1:
            yield from ((f"{dimension} {name}", rate) for name, rate in split.by[dimension].items())
    yield from ((f"step {'(none)' if item.step is None else item.step}", item.rate) for item in split.steps)


def _row(label: str, rate: Rate, ks: Sequence[int]) -> Sequence[object]:
    cells = (
        f"{at.value:.1%} ({at.low:.0%}-{at.high:.0%}; {at.tasks})" if at else "-" for at in map(rate.at, ks)
    )
    return label, rate.tasks, f"{rate.solved}/{rate.attempts - rate.errors}", rate.errors, *cells


def _counts(counts: Mapping[str, int]) -> str:
    return plain(", ".join(f"{count:,} {name}" for name, count in counts.items() if count))


def print_export(index: Index, out: Path) -> None:
    click.echo(f"Exported {index.rows:,} of {index.attempts:,} attempts to {out}")
    rows = (
        (name, c.tasks, c.attempts, c.rows, c.rows_with_tokens) for name, c in index.configurations.items()
    )
    print_table([("configuration", "tasks", "attempts", "rows", "with tokens"), *rows], "  ")
    if index.left_out:
        click.echo("Left out:")
        print_table(((count, reason, REASONS[reason]) for reason, count in index.left_out.items()), "  ")
    if index.redacted:
        click.echo(f"Redacted, text-only copies: {index.redacted:,}")


def export_warnings(index: Index) -> Iterator[str]:
    if count := index.left_out.get("credential"):
        yield f"Rollouts left out for a credential: {count:,}. See {CREDENTIALS}, and revoke real keys."
    if index.selection.without_tampering and index.rows_not_checked:
        yield f"Rows that sealed grading did not check for tampering: {index.rows_not_checked:,}."
    if index.release is None:
        yield "The index pins no release. Name the one that was run with --release."
