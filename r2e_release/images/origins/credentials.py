"""Registry credentials, from where Apptainer, Podman and Docker keep them."""

from __future__ import annotations

import base64
import json
import os
from pathlib import Path

from r2e_release.images.origins.references import DEFAULT_REGISTRY, canonical_registry
from r2e_release.runtime.errors import InputError
from r2e_release.runtime.text import read_text


def basic_credentials(registry: str, *, named_by_user: bool) -> str | None:
    """The value for `Authorization: Basic`, or None.

    Apptainer's variables name no registry. A task can name any, so they go only to Docker Hub and to those
    that the configuration names.
    """
    for prefix in ("APPTAINER", "SINGULARITY") if named_by_user or registry == DEFAULT_REGISTRY else ():
        user, password = (os.environ.get(f"{prefix}_DOCKER_{part}") for part in ("USERNAME", "PASSWORD"))
        if user and password:
            return base64.b64encode(f"{user}:{password}".encode()).decode()
    for path in filter(os.path.isfile, _files()):
        if found := _from_file(path, registry):
            return found
    return None


def _files() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return [
        *map(Path, filter(None, [os.environ.get("REGISTRY_AUTH_FILE")])),
        home / ".apptainer/docker-config.json",
        home / ".singularity/docker-config.json",
        *([Path(runtime, "containers/auth.json")] if runtime else []),
        Path(os.environ.get("DOCKER_CONFIG") or home / ".docker", "config.json"),
    ]


def _from_file(path: Path, registry: str) -> str | None:
    from oras.auth.base import AuthBackend

    try:
        config = json.loads(read_text(path, "registry credentials file"))
        names = [*(config.get("auths") or ()), *(config.get("credHelpers") or ())]
        backend = AuthBackend()
        backend._auth_config = config
        found = any(backend._load_auth(name) for name in names if canonical_registry(name) == registry)
    except (ValueError, AttributeError, TypeError, KeyError):
        raise InputError(
            f"{path} is not a registry credentials file", hint="Remove it, or log in to the registry again."
        ) from None
    return str(backend._basic_auth) if found else None
