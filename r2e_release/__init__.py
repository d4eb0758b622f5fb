"""Turn a pool of Harbor tasks into a validated release for offline, rootless clusters."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "BuildResult",
    "Config",
    "Decision",
    "GateError",
    "InputError",
    "MachineError",
    "Release",
    "ReleaseError",
    "Task",
    "build",
    "load_config",
    "open_release",
]

if TYPE_CHECKING:
    from r2e_release.api import (
        BuildResult,
        Config,
        Decision,
        GateError,
        InputError,
        MachineError,
        Release,
        ReleaseError,
        Task,
        build,
        load_config,
        open_release,
    )
else:

    def __getattr__(name: str) -> object:
        # On first use, because `runtime` is imported through here on Python 3.9, with no dependencies.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("r2e_release.api"), name)
