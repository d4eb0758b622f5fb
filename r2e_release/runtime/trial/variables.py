"""The `env` tables of task.toml."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from r2e_release.runtime.errors import TaskError

_TEMPLATE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")


def resolve(table: Mapping[str, str]) -> dict[str, str]:
    """As in Harbor, a whole value of `${NAME}` or `${NAME:-default}` is read from the host."""
    resolved = dict(table)
    for key, value in table.items():
        if template := _TEMPLATE.fullmatch(value):
            found = os.environ.get(template["name"], template["default"])
            if found is None:
                raise TaskError("setup-failed", f"task.toml sets {key} to {value}, which is not set here")
            resolved[key] = found
    return resolved
