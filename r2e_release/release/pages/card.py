"""README.md, the dataset card. Every figure in it is read back from the release's manifests."""

from __future__ import annotations

from typing import Any

import yaml

from r2e_release.release.pages.meanings import LEVEL_MEANINGS, MEANINGS
from r2e_release.release.pages.renderer import render
from r2e_release.release.read.release import Release
from r2e_release.runtime.base import harbor_version
from r2e_release.runtime.base.files import write_bytes
from r2e_release.runtime.materialize.smoke import smoke_counts
from r2e_release.runtime.model import layout
from r2e_release.validation.audits.attack_sample import FEWEST
from r2e_release.validation.grading_options import SHORTEST_TIMEOUT

_SIZES = {1_000: "n<1K", 10_000: "1K<n<10K", 100_000: "10K<n<100K", 1_000_000: "100K<n<1M"}


def facts(release: Release) -> dict[str, Any]:
    """What the card and the report both show."""
    summary, smoke = release.document(layout.SUMMARY), release.document(layout.SMOKE)
    return {
        "manifest": release.manifest,
        "counts": release.manifest["counts"],
        "summary": summary,
        "attacked": summary.get("attacked", summary["audited"]),
        "fewest_attacked": FEWEST,
        "unproven": summary["findings"].get("unproven", 0),
        "smoke": smoke,
        "layers": _layers(release),
        "recorded": sorted({row["task_id"] for row in release.rows(layout.ROUTING) if "downloads" in row}),
        "smoke_counts": smoke_counts(smoke),
        "meanings": MEANINGS,
        "grading": release.grading(),
        "level_meanings": LEVEL_MEANINGS,
        "shortest_timeout": SHORTEST_TIMEOUT,
    }


def write_card(release: Release) -> None:
    retained = release.manifest["counts"]["retained"]
    hubs = sorted({pin.hub for pin in release.source.parts or [release.source] if pin.hub})
    front_matter = {
        "pretty_name": release.name,
        "tags": ["harbor", "apptainer", "agents", "r2e-release"],
        "size_categories": [next((name for top, name in _SIZES.items() if retained < top), "1M<n<10M")],
        **({"source_datasets": hubs} if hubs else {}),
        "configs": [
            {"config_name": "default", "data_files": [{"split": "train", "path": layout.TASKS_PARQUET}]}
        ],
    }
    header = yaml.safe_dump(front_matter, sort_keys=False)
    card = render("card.md", front_matter=header, harbor=harbor_version, **facts(release))
    write_bytes(release.root / layout.CARD, card.encode())


def _layers(release: Release) -> dict[str, int] | None:
    """The counts and the size of what layered images are made of."""
    stacks = [image.parts for image in release.images.values() if image.parts]
    files = {part.file for parts in stacks for part in parts}
    sizes = {file: (release.root / layout.IMAGES / file).stat().st_size for file in files}
    found = {
        "bases": len({parts[0] for parts in stacks}),
        "count": len({part for parts in stacks for part in parts[1:]}),
        "files": len(files),
        "size": sum(sizes.values()),
        "least_flat_size": sum(sizes[parts[0].file] for parts in stacks),
    }
    return found if stacks else None
