"""An image's root filesystem while provisions are added to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from r2e_release.images.build import blame
from r2e_release.images.build.root import Root
from r2e_release.images.rootfs.paths import FileProblem, Folder
from r2e_release.images.tools.bundles import TOOLS, WITHOUT_TOOLS, Bundle, Bundles, Unavailable
from r2e_release.network.host_settings import host_network
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.files import remove
from r2e_release.runtime.model.sandbox_spec import DEFAULT_PATH, OFFLINE, SandboxSpec
from r2e_release.runtime.sandbox.site import Site

_SCRIPTS = Path(__file__).with_name("scripts")
_SECONDS = 3600.0


class Workbench:
    def __init__(
        self, root: Root, env: Mapping[str, str], architecture: str, store: Path, site: Site
    ) -> None:
        self.bundles = Bundles(store, site, architecture)
        self.env: dict[str, str] = {}  # to set over the image's own
        self.items: list[str] = []  # what was added, and what could not be
        self.log: list[str] = []
        self._root = root
        self._own_env = {"PATH": DEFAULT_PATH, **env}
        self._architecture = architecture
        self._site = site

    @property
    def variables(self) -> dict[str, str]:
        """The image's, with what the tools have added so far."""
        return {**self._own_env, **self.env}

    @property
    def _tree(self) -> Folder:
        return Folder(self._root.open_here())

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """What probe.sh says of the image."""
        output = self.run("probe.sh")
        if output is None:
            raise Unavailable("the image has no shell")
        return {name: value for name, _, value in (line.partition("=") for line in output.splitlines())}

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """An image that cannot take `what` is built all the same, and that is recorded."""
        try:
            yield
        except (Unavailable, FileProblem) as error:
            self.items.append(f"not added: {what}: {error}")
        except PermissionError:
            self.items.append(f"not added: {what}: a folder of the image is not writable")

    def run(self, script: str, *arguments: str, online: bool = False) -> str | None:
        """A script's standard output; None if it failed through no fault of this machine."""
        with self._site.temporary() as folder:
            spec = SandboxSpec(
                image=self._root.open(),
                in_place=True,
                architecture=self._architecture,
                env={**self._own_env, "PATH": self._path},
                access=host_network(folder).access() if online else OFFLINE,
            )
            with self._site.start(spec) as sandbox:
                command = ["/bin/sh", "-c", (_SCRIPTS / script).read_text(), script, *arguments]
                result = sandbox.exec(command, timeout=_SECONDS)
        complaints = result.stderr.decode(errors="replace")
        self.log += [complaints] if online else []
        if result.timed_out:
            raise InfrastructureError(f"{script} did not finish in {_SECONDS:g} s")
        output = result.stdout.decode(errors="replace") if result.status == 0 else None
        # apt only warns of a source that it cannot reach, and then that source's packages seem unknown.
        failed = output is None or "not added:" in output
        if failed and (fault := blame.machine_fault(result.status, complaints, online=online)):
            raise InfrastructureError(
                f"could not add tools to an image because {fault}",
                hint=f"Build again once that is fixed. {WITHOUT_TOOLS}",
            )
        return output

    def unpack(self, bundle: Bundle) -> str:
        """Returns the bundle's path in the image. It replaces what a base built by this tool has there."""
        self.discard(bundle.folder)
        bundle.unpack(self._tree.make_folders(TOOLS))
        return f"{TOOLS}/{bundle.folder}"

    def discard(self, path: str) -> None:
        """Remove a path under `TOOLS`."""
        remove(self._slot(f"{TOOLS}/{path}"))

    def install(self, script: str, path: str, **values: str) -> None:
        """Put a file of scripts/ at `path` under `TOOLS`, with each `@NAME@` filled in."""
        text = (_SCRIPTS / script).read_text()
        for name, value in values.items():
            text = text.replace(f"@{name}@", value)
        target = self._slot(f"{TOOLS}/{path}")
        remove(target)
        target.write_text(text)
        target.chmod(0o755 if text.startswith("#!") else 0o644)

    def expose(self, name: str, target: str) -> None:
        """Make the command `name` run `target`, also in a login shell, which sets its own PATH."""
        self.put_tools_on_path()
        for folder in (f"{TOOLS}/bin", "/usr/local/bin"):
            link = self._slot(f"{folder}/{name}")
            remove(link)
            link.symlink_to(target)

    def put_tools_on_path(self) -> None:
        self._tree.make_folders(f"{TOOLS}/bin")
        if f"{TOOLS}/bin" not in self._path.split(":"):
            self.env["PATH"] = f"{TOOLS}/bin:{self._path}"

    @property
    def _path(self) -> str:
        return self.env.get("PATH", self._own_env["PATH"])

    def _slot(self, path: str) -> Path:
        """The host's path of `path`, in a folder that exists. A link at its end is not followed."""
        folder, _, name = path.rpartition("/")
        return self._tree.make_folders(folder) / name
