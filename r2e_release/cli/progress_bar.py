"""Progress on standard error: a bar on a terminal, plain lines in a batch log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

import click
from rich import progress as bars
from rich.console import Console

from r2e_release.cli.output import plain
from r2e_release.pipeline.work.progress import Progress

_EVERY_PIECE_UP_TO = 200  # pieces of work; past that, a line now and then
_SECONDS_BETWEEN_LINES = 15


class Lines(Progress):
    def __init__(self) -> None:
        self._name, self._total, self._done, self._last_line = "", 0, 0, 0.0

    def note(self, message: str) -> None:
        click.echo(f"{time.strftime('%H:%M:%S')} {plain(message)}", err=True)

    def stage(self, name: str, total: int | None = None, cached: int = 0) -> None:
        self._name, self._total, self._done = name, total or 0, cached
        if total is None:
            self.note(name)
        elif total:
            earlier = f", {cached} done in an earlier stage or build" if cached else ""
            self.note(f"{name}: {total - cached} to do{earlier}")

    def advance(self, label: str, outcome: str = "") -> None:
        self._done += 1
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if due or self._total <= _EVERY_PIECE_UP_TO or self._done == self._total:
            self._last_line = time.monotonic()
            self.note(f"{self._name} {self._done}/{self._total} {label}{f': {outcome}' if outcome else ''}")

    def warn(self, message: str) -> None:
        self.note(f"warning: {message}")


class Bar(Lines):
    def __init__(self, display: bars.Progress) -> None:
        super().__init__()
        self._display = display
        self._bar = display.add_task("", total=None, last="")

    def note(self, message: str) -> None:
        self._display.console.print(
            plain(message), markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def stage(self, name: str, total: int | None = None, cached: int = 0) -> None:
        super().stage(name, total, cached)
        self._display.remove_task(self._bar)
        self._bar = self._display.add_task(name, total=total, completed=cached, last="")

    def advance(self, label: str, outcome: str = "") -> None:
        self._display.update(self._bar, advance=1, last=plain(f"{label} {outcome}")[:48])


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines()
        return
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[last]}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        yield Bar(display)
