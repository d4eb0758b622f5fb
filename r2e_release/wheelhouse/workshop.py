"""A sandbox of a bare image, in which its own pip resolves and builds."""

from __future__ import annotations

from pathlib import Path

from r2e_release.images.build import blame
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.model.route import Image
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
from r2e_release.runtime.model.taskfiles import FIXED_TIME
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.trial.route_sandboxes import image_files
from r2e_release.runtime.trial.runner import Runner
from r2e_release.wheelhouse.recording_index import RecordingIndex

_SCRIPT = Path(__file__).with_name("workshop.sh")
_SECONDS = 4 * 3600.0  # a large library can take hours to compile under emulation


class Workshop:
    """A context manager. Its commands are those of workshop.sh."""

    sandbox: Sandbox
    complaints = ""  # of the latest command

    def __init__(self, image: Image, runner: Runner, index: RecordingIndex) -> None:
        self._image, self._runner, self._index = image, runner, index

    def __enter__(self) -> Workshop:
        image = self._image
        base, *layers = image_files(self._runner.stores, image.pieces)
        spec = SandboxSpec(
            image=base,
            layers=tuple(layers),
            architecture=image.architecture,
            env={**image.env, "PIP_NO_CACHE_DIR": "1", "SOURCE_DATE_EPOCH": str(FIXED_TIME)},
            access=self._index.access(self._runner.site),
        )
        self.sandbox = self._runner.site.start(spec)
        return self

    def __exit__(self, *_: object) -> None:
        self.sandbox.stop()

    def run(self, *arguments: str) -> list[str] | None:
        """The lines that the command printed; None if it failed through no fault of this machine."""
        command = ["sh", "-c", _SCRIPT.read_text(), _SCRIPT.name, *arguments]
        result = self.sandbox.exec(command, timeout=_SECONDS)
        self._index.check()
        self.complaints = result.stderr.decode(errors="replace")
        has_failed = result.status != 0 and not result.timed_out
        if has_failed and (fault := blame.machine_fault(result.status, self.complaints, online=False)):
            raise InfrastructureError(f"pip failed in {self._image.file} because {fault}")
        return result.stdout.decode(errors="replace").splitlines() if result.status == 0 else None
