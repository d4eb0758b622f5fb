from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import click

from r2e_release.cli.common_options import FOLDER, PATH, execution_options, retry_option
from r2e_release.cli.funnel import print_funnel
from r2e_release.cli.progress_bar import showing_progress
from r2e_release.pipeline.config.config import load_config
from r2e_release.pipeline.stages import STAGES
from r2e_release.pipeline.stages.stage_order import BuildResult, Execution, run_build
from r2e_release.pipeline.work.work_folder import DEFAULT_NAME
from r2e_release.release.pages.card import facts
from r2e_release.release.read.release import Release, open_release
from r2e_release.runtime.base.files import read_json
from r2e_release.runtime.base.sizes import show_size
from r2e_release.runtime.base.text import counted, some
from r2e_release.runtime.materialize.smoke import smoke_counts
from r2e_release.runtime.model import layout


@click.command()
@click.argument("config_path", metavar="CONFIG", type=PATH)
@click.option("--out", type=FOLDER, metavar="DIR", help="Where the release appears, whole, at the end.")
@click.option(
    "--work", type=FOLDER, metavar="DIR", help=f"Finished work.  [default: {DEFAULT_NAME} beside CONFIG]"
)
@click.option(
    "--until",
    type=click.Choice(STAGES, case_sensitive=False),
    default=STAGES[-1],
    metavar="STAGE",
    help=f"Stop after this one of: {', '.join(STAGES)}.",
)
@execution_options
@click.option("--locked", is_flag=True, help="Refuse to go on if release.lock.json is missing or stale.")
@click.option(
    "--update-lock", is_flag=True, help="Resolve branches, tags and versions again, and drop unused pins."
)
@retry_option
def build(
    config_path: Path,
    out: Path | None,
    work: Path | None,
    until: str,
    jobs: int | None,
    executor: Literal["local", "slurm"],
    scratch: Path | None,
    locked: bool,
    update_lock: bool,
    retry_failed: bool,
) -> None:
    """Build, validate and package a release.

    Run it again to go on, or after a change: it does only what is missing.
    """
    if locked and update_lock:
        raise click.UsageError("--locked and --update-lock contradict each other.")
    config = load_config(config_path)
    with showing_progress() as progress:
        result = run_build(
            config,
            out,
            work=work,
            until=until,
            execution=Execution(executor, jobs, scratch),
            lock="frozen" if locked else "update" if update_lock else "follow",
            retry_failed=retry_failed,
            listener=progress,
        )
    print_result(result)


def print_result(result: BuildResult) -> None:
    print_funnel(result.decisions)
    if result.release is None:
        click.echo(f"\nStopped as asked. Without --until, the build goes on from {result.work}.")
        return
    if features := "\n".join(_features(open_release(result.release))):
        click.echo(f"\n{features}")
    smoke = read_json(result.release / layout.SMOKE)
    emulated = ", with emulated trials" if smoke["emulated"] else ""
    exceptions = counted(smoke["exceptions"], "exception")
    agent = "oracle" if smoke["oracle_passed"] else "nop"
    folder = min(str(result.release), os.path.relpath(result.release), key=len)
    click.echo(
        f"\nSmoke of a fresh copy{emulated}: {smoke_counts(smoke)}, {exceptions}\n"
        f"The release is in {folder}, and its report is {Path(folder, layout.REPORT)}. To use it:\n\n"
        f"  cd {shlex.quote(folder)} && sha256sum --quiet -c SHA256SUMS\n"
        "  python3 scripts/materialize_release.py --runtime-root runtime\n"
        "  source runtime/env.sh\n"
        f'  harbor run -p "$DATASET_PATH" -e apptainer --environment-kwarg sif_cache="$SIF_CACHE" -a {agent}'
    )


def _features(release: Release) -> Iterator[str]:
    if (grading := release.grading())["mode"] == "sealed":
        levels = ", ".join(f"{count:,} {level}" for level, count in grading["levels"].items())
        yield f"Sealed grading, tasks by level: {levels}"
    shown = facts(release)
    if shown["attacked"]:
        beaten = counted(shown["summary"]["findings"].get("tamperable", 0), "task")
        yield f"Cheats were tried on {counted(shown['attacked'], 'task')}, and earn the reward in {beaten}"
    if layers := shown["layers"]:
        parts = f"{counted(layers['bases'], 'base')} and {counted(layers['count'], 'layer')}"
        images = counted(len(release.images), "image")
        size, flat = layers["size"], layers["least_flat_size"]
        saved = f"; flat, their bases alone would take {show_size(flat)}" if flat > size else ""
        yield f"Shared layers: {images} from {parts}, {show_size(size)} in all{saved}"
    if shown["recorded"]:
        yield f"Recorded downloads, played back offline: {some(shown['recorded'])}"
