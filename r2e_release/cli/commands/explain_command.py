from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from r2e_release.cli.common_options import origin_option
from r2e_release.cli.output import json_option, plain, print_json, print_table
from r2e_release.pipeline.commands.task_history import Story, find_origin, story_of
from r2e_release.release.pages.meanings import LEVEL_MEANINGS
from r2e_release.runtime.base.text import counted
from r2e_release.runtime.model.downloads import MISSED
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import TrialResult
from r2e_release.tasks.task import Change

_MOST_LINES = 15  # of a patch or a list


@click.command()
@click.argument("task")
@origin_option
@click.option(
    "--lines", type=click.IntRange(min=0), default=40, show_default=True, help="How much of the log."
)
@json_option
def explain(task: str, folder: Path | None, lines: int, as_json: bool) -> None:
    """Tell a task's story: selection, patches, image, grading, trials, and the log that matters."""
    story = story_of(find_origin(folder), task)
    if as_json:
        print_json(story)
        return
    decision = story.decision
    _say(f"{task}: {decision.decision}" + (f" ({decision.reason})" if decision.reason else ""))
    _say(decision.detail, "  ")
    _section("Selection", _selection(story))
    _section("Patches", "\n".join(map(_patch, story.changes)))
    _section("Image", "\n".join(_image(story, architecture) for architecture in story.images))
    for architecture, route in story.routes.items():
        names = " ".join(sorted({_pin(wheel) for wheel in route.wheels}, key=str.lower))
        _section(
            f"Wheels for {architecture}, with those that every task of its image gets",
            textwrap.fill(names, 100, break_on_hyphens=False),
        )
        _section(f"Recorded downloads for {architecture}", _cut(story.downloads.get(architecture, ())))
    for architecture in story.images:
        _section(f"Grading on {architecture}", "\n".join(_grading(story, architecture)))
    if story.trials:
        click.echo("\nTrials")
        print_table(map(_trial_row, story.trials), "  ")
    logs = "\n".join(log for trial in story.trials for log in trial.logs.values())
    _section("Refused downloads", "\n".join(dict.fromkeys(MISSED.findall(logs))))
    _section("Findings", "\n".join(f"{name}: {detail}" for name, detail in story.findings.items()))
    _section("The end of the log", "\n".join(story.log.splitlines()[-lines:] if lines else ()))


def _cut(lines: Sequence[str]) -> str:
    more = len(lines) - _MOST_LINES
    return "\n".join([*lines[:_MOST_LINES], *[f"({more:,} more lines; --json has them)"] * (more > 0)])


def _patch(change: Change) -> str:
    return f"{change.path}: {change.why}\n{textwrap.indent(_cut(change.diff.splitlines()), '  ')}"


def _image(story: Story, architecture: str) -> str:
    route = story.routes.get(architecture)
    layers = len(route.image.parts) - 1 if route and route.image.parts else None
    stored = "" if layers is None else f", stored as a shared base and {counted(layers, 'layer')}"
    return f"{architecture}: {story.images[architecture]}{stored}"


def _pin(wheel: str) -> str:
    """A wheel's project and version, without its tags. An sdist keeps its whole name."""
    name = wheel.rpartition("/")[2]
    return "-".join(name.split("-")[:2]) if name.endswith(".whl") else name


def _selection(story: Story) -> str:
    decision = story.decision
    lines = [decision.repository or "no repository"]
    lines[0] += f" at {story.base_commit}" if story.base_commit else ""
    for route in list(story.routes.values())[:1]:
        if route.task.cloned:
            removed = ", and later history was removed" if route.image.pruned else ""
            lines.append(f"cloned to {route.task.checkout} by its Dockerfile{removed}")
    lines.append("not in the buffer" if decision.decision == "not-selected" else "in the buffer")
    return "\n".join(lines + [f"in the subset {name}" for name in story.subsets])


def _grading(story: Story, architecture: str) -> Iterator[str]:
    """Only a retained task has a level."""
    if story.decision.decision == "retained":
        plan = story.routes[architecture].grading or GradingPlan("plain")
        yield f"level: {plan.level}. {LEVEL_MEANINGS[plan.level]}."
        if plan.shares_workdir:
            yield "also shared: the working folder and /tmp"
        yield from (f"hidden from the agent: {path}" for path in plan.hidden)
        yield from (
            f"withheld from agent and verifier: {it}" for it in (*plan.withheld, *plan.withheld_wheels)
        )
        yield from (
            f"allowed to change: /{path} ({kind})" for kind, paths in plan.allowed.items() for path in paths
        )
        for step, expected in plan.expected.items():
            if expected.timeout_sec:
                name = f"timeout of {step}" if step else "timeout"
                yield f"{name}: the reward is 0 after {expected.timeout_sec:g} s"
    if (turned := story.fail_to_pass.get(architecture)) is not None:
        yield f"tests: {turned:,} fail to pass, {story.pass_to_pass[architecture]:,} pass to pass"


def _trial_row(trial: TrialResult) -> tuple[str, ...]:
    rewards = ", ".join(f"{key} {value:g}" for key, value in (trial.rewards or {}).items())
    times = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in trial.phases.items())
    return f"{trial.arm} {trial.attempt}", trial.architecture, rewards or trial.outcome, times, trial.detail


def _section(title: str, text: str) -> None:
    if text:
        click.echo(f"\n{title}")
        _say(text, "  ")


def _say(text: str, indent: str = "") -> None:
    if text:
        click.echo(textwrap.indent(plain(text).rstrip(), indent))
