"""`r2e-release verify`"""

from __future__ import annotations

from pathlib import Path

import click

from r2e_release.cli.output import json_option, plain, print_json
from r2e_release.release.read import release_checks
from r2e_release.rollouts.export.export_layout import is_export
from r2e_release.runtime.base.errors import GateError
from r2e_release.runtime.base.text import counted
from r2e_release.runtime.materialize.checksums import read_checksums


@click.command()
@click.argument("release", type=click.Path(path_type=Path))
@json_option
def verify(release: Path, as_json: bool) -> None:
    """Check the checksums, schemas and cross-references of RELEASE, a release or a rollout export.

    Names every file that is missing, changed or extra. A runtime folder, Harbor's jobs, the Hub's cache and
    .gitattributes are not extras.
    """
    if is_export(release):
        from r2e_release.rollouts.export.export_checks import verify_export  # it loads pyarrow, which is slow

        problems = verify_export(release)
    else:
        problems = release_checks.verify(release)
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    elif problems:
        click.echo("\n".join(plain(str(problem)) for problem in problems))
    else:
        click.echo(f"OK: {len(read_checksums(release)):,} files, and the manifests agree")
    if problems:
        raise GateError(
            f"{release} has {counted(len(problems), 'problem')}",
            hint="Download or copy missing and changed files again, and move extra ones away.",
        )
