"""Finishes a release that passed its smoke, and moves it to `--out`."""

from __future__ import annotations

from pathlib import Path

from r2e_release.release.pages.card import write_card
from r2e_release.release.pages.report import write_report
from r2e_release.release.read.release import open_release
from r2e_release.release.seal.credential_gate import refuse_credentials
from r2e_release.release.seal.out_folder import publish
from r2e_release.runtime.base.errors import GateError
from r2e_release.runtime.base.files import write_json
from r2e_release.runtime.materialize.checksums import read_checksums, write_checksums
from r2e_release.runtime.materialize.smoke import Smoke
from r2e_release.runtime.model import layout


def seal_release(
    folder: Path, out: Path, smoke: Smoke, cache: Path | None = None, store: Path | None = None
) -> None:
    """`folder` is what `write_release` filled, beside `out`.

    `cache` records scanned images, and `store` is where they were built.
    """
    if smoke.failures() or not smoke.trials:
        raise GateError(f"no release was sealed, because its smoke did not pass: {smoke}")
    release = open_release(folder)
    write_json(folder / layout.SMOKE, smoke.document())
    write_card(release)
    write_report(release)
    added = (layout.SMOKE, layout.CARD, layout.REPORT)
    write_checksums(folder, {path: sha for path, sha in read_checksums(folder).items() if path not in added})
    refuse_credentials(release, cache, store)
    publish(folder, out)
