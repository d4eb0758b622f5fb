from __future__ import annotations

from pathlib import Path

import click

from r2e_release.cli.common_options import architecture_option, origin_option, scratch_option
from r2e_release.cli.output import plain
from r2e_release.pipeline.commands.task_history import find_origin, find_rule, sandbox_of
from r2e_release.runtime.base.errors import InputError
from r2e_release.runtime.model.results import RewardRule
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.trial.runner import Session

_INTERACTIVE = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")


@click.command()
@click.argument("task")
@click.argument("command", nargs=-1)
@origin_option
@click.option("--after-oracle", "--oracle", is_flag=True, help="Run the reference solution first.")
@click.option("--verify", is_flag=True, help="Then grade what was done. Exits 1 unless it earns the reward.")
@architecture_option("Which of the task's images.  [default: this machine's]")
@scratch_option
def shell(
    task: str,
    command: tuple[str, ...],
    folder: Path | None,
    after_oracle: bool,
    verify: bool,
    architecture: str | None,
    scratch: Path | None,
) -> None:
    """Open TASK's sandbox as the agent sees it: offline, and thrown away at the end.

    Runs a shell, or the COMMAND after `--`, and exits with its status.
    """
    origin = find_origin(folder)
    with sandbox_of(origin, task, architecture, scratch) as session:
        if after_oracle and not session.route.task.has_solution:
            raise InputError(f"{task} has no solution to run", hint="Leave out --after-oracle.")
        steps = session.route.task.settings.steps
        for step in steps if after_oracle else steps[:1]:
            session.begin(step)
            if after_oracle:
                session.solve(step)
        status = session.sandbox.attach(command or _INTERACTIVE, user=step.agent_user)
        if verify:
            status = _verify(session, step, find_rule(origin))
    raise click.exceptions.Exit(status)


def _verify(session: Session, step: Step, rule: RewardRule) -> int:
    try:
        rewards = session.verify(step)
    finally:
        click.echo(plain(session.logs.get("verifier", "")).rstrip(), err=True)
    for record in (grade.record(step.name) for grade in session.grades[-1:]):
        for omission in record.left_out:
            if omission.kind != "reward" or "reward" in record.tampering:  # the folder itself is ours
                click.echo(plain(f"left out: {omission.path} ({omission.why})"), err=True)
    for key, value in rewards.items():
        click.echo(plain(f"{key}: {value:g}"))
    return 0 if rule.passes(rewards) else 1
