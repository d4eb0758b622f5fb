"""The `env` tables of task.toml, and what we add to them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.base.records import key_of
from r2e_release.runtime.model.route import Route

_TEMPLATE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")
#: pip takes the value for "warn about conflicts", whatever the name says.
_NO_SURVEY = {"PIP_NO_WARN_CONFLICTS": "0"}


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


def quick_pip(route: Route, env: Mapping[str, str]) -> dict[str, str]:
    """For a repository task's hook and sealed verifier, whose variables are `env`.

    Each `pip install` reads the metadata of all installed packages, only to warn of conflicts among them.
    """
    return {name: value for name, value in _NO_SURVEY.items() if route.task.checkout and name not in env}


def with_variables(route: Route, setup: Sequence[str] = ()) -> Route:
    """`route` with a key of the values that its task reads from this host. They may be secrets.

    `setup` are the shell lines that run before a job on another node, and may give it other values.
    """
    settings = route.task.settings
    tables = [settings.environment.env, settings.solution_env]
    for verifier in (step.verifier for step in settings.steps):
        tables += [verifier.env, verifier.environment.env if verifier.environment else {}]
    templates = filter(None, (_TEMPLATE.fullmatch(value) for table in tables for value in table.values()))
    values = {template[0]: os.environ.get(template["name"], template["default"]) for template in templates}
    return replace(route, variables=key_of(route.task.sha256, values, setup) if values else "")
