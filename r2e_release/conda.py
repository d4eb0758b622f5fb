"""Install conda-forge packages into a folder, with no conda and no root.

`python -m r2e_release.conda PREFIX SPEC...` needs only py-rattler, so set-up scripts use it before the
project itself is installed.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from r2e_release.runtime.errors import MachineError

APPTAINER = ("apptainer=1.4.5", "squashfuse")


def install(prefix: Path, specs: Sequence[str]) -> None:
    """Make `prefix` hold `specs` and what they depend on, for this machine."""
    import rattler

    async def solve_and_install() -> None:
        records = await rattler.solve(
            ["conda-forge"], list(specs), virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's exceptions have no common base
        raise MachineError(
            f"could not install {', '.join(specs)} from conda-forge: {error}",
            hint="Run this on a node that reaches the internet, or set HTTPS_PROXY.",
        ) from error


if __name__ == "__main__":
    install(Path(sys.argv[1]), sys.argv[2:] or APPTAINER)
