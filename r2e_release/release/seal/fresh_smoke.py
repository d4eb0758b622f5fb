"""The fresh smoke: the release's own script, on a copy of its regular files, cut off from the build.

Passed trials are cached under a key of their inputs, so a changed release reruns only its changed tasks.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from r2e_release.runtime.base.errors import GateError, InfrastructureError, MachineError
from r2e_release.runtime.base.files import read_json, read_jsonl, remove, write_json
from r2e_release.runtime.base.integrity import read_record, write_record
from r2e_release.runtime.base.process import describe_status, run
from r2e_release.runtime.base.records import key_of, load
from r2e_release.runtime.host.programs import find_apptainer
from r2e_release.runtime.host.scratch import SCRATCH_HINT
from r2e_release.runtime.materialize.checksums import read_checksums
from r2e_release.runtime.materialize.release_folder import ReleaseFolder
from r2e_release.runtime.materialize.selection import Selection, select
from r2e_release.runtime.materialize.smoke import SMOKE_FILE, Smoke, choose_tasks
from r2e_release.runtime.mirrors.mirror import read_pins
from r2e_release.runtime.model import layout
from r2e_release.runtime.model.task_trees import copy_file
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.variables import with_variables

_PYTHON = (sys.executable, "-I", "-S")  # the standard library, and no installed r2e_release
_LAST_LINES = 40


def stored_smoke(folder: Path, cache: Path) -> Smoke | None:
    """The smoke that exactly these files passed before."""
    return read_record(_whole_path(folder, cache), Smoke)


def smoke_release(
    folder: Path,
    cache: Path,
    scratch: Path | None = None,
    jobs: int = 1,
    *,
    hidden: Iterable[Path] = (),
    progress: Callable[[str], None] = lambda line: None,
) -> Smoke:
    """Smoke what `write_release` wrote, with `hidden` out of reach. A failure is a `GateError`."""
    if stored := stored_smoke(folder, cache):
        return stored
    release = ReleaseFolder.open(folder)
    places = _trial_paths(release, cache)
    with Site.open(scratch) as site, site.temporary() as fresh:
        for architecture, by_task in places.items():
            _copy_release(select(folder, None, by_task, architecture), fresh / "release")
        write_json(
            fresh / "chosen.json", sorted({task_id for by_task in places.values() for task_id in by_task})
        )
        # In a user namespace, a setuid Apptainer would lose the privilege that it needs.
        setuid = site.profile(release.architectures[0]).privilege == "setuid"
        isolation = [] if setuid else _isolation([*hidden, folder], fresh)
        if not isolation:
            progress(
                "note: this site cannot hide the work folder from the smoke, and the release will say so"
            )
        for architecture, by_task in places.items():
            missing = [task_id for task_id, place in by_task.items() if not read_record(place, Smoke)]
            smoke = _materialize(isolation, fresh, architecture, missing, jobs, progress)
            if not smoke:
                continue
            for task_id in missing:
                trials = tuple(replace(trial, logs={}) for trial in smoke.trials if trial.task_id == task_id)
                write_record(by_task[task_id], replace(smoke, trials=trials, isolated=bool(isolation)))
    parts = [load(Smoke, read_json(place)) for by_task in places.values() for place in by_task.values()]
    whole = Smoke(
        trials=tuple(trial for part in parts for trial in part.trials),
        profiles={name: profile for part in parts for name, profile in part.profiles.items()},
        rule=release.rule,
        isolated=all(part.isolated for part in parts),
    )
    write_record(_whole_path(folder, cache), whole)
    return whole


def _copy_release(selection: Selection, copy: Path) -> None:
    """What a user who wants only those tasks would download. An image is only read, so it may be a link."""
    folder = selection.folder.root
    try:
        for path in (*filter(selection.needs, read_checksums(folder)), layout.CHECKSUMS):
            if not (copy / path).exists():
                copy_file(folder / path, copy / path, may_link=path.startswith(f"{layout.IMAGES}/"))
    except OSError as error:
        raise InfrastructureError(
            f"cannot copy the release for its smoke: {error}",
            hint=f"The smoke needs scratch space for its tasks' images, mirrors and wheels. {SCRATCH_HINT}",
        ) from error


def _whole_path(folder: Path, cache: Path) -> Path:
    return cache / f"release-{key_of(read_checksums(folder))[:32]}.json"


def _trial_paths(release: ReleaseFolder, cache: Path) -> Mapping[str, Mapping[str, Path]]:
    """Where each chosen task's trials are kept, by architecture and task."""
    code = {
        path: digest
        for path, digest in read_checksums(release.root).items()
        if path.startswith((f"{layout.CODE}/runtime/", f"{layout.CODE}/mirrors/", layout.SCRIPT))
    }
    common = key_of(code, release.rule, release.manifest["history"])
    routes = [route for name in release.architectures for route in release.routes(name)]
    mirrors = map(read_pins, release.root.glob(f"{layout.MIRRORS}/*/*.json"))
    tags = {pins.repository.lower(): key_of(pins.tags) for pins in mirrors if pins.tags}
    chosen = set(choose_tasks(routes, _proof_seconds(release)))
    places: dict[str, dict[str, Path]] = {name: {} for name in release.architectures}
    for route in routes:
        if route.task.task_id in chosen:
            keyed = replace(with_variables(route), tags=tags.get((route.task.repository or "").lower(), ""))
            name = f"task-{key_of(common, keyed)[:32]}.json"
            places[route.image.architecture][route.task.task_id] = cache / name
    return places


def _proof_seconds(release: ReleaseFolder) -> Mapping[str, float]:
    """By task: how long its hook and its first arms took in validation."""
    seconds: dict[str, float] = defaultdict(float)
    for row in read_jsonl(release.root / layout.TRIALS):
        if row["attempt"] == 1 and row["arm"].removeprefix("sealed-") in ("oracle", "nop"):
            seconds[row["task_id"]] += sum(row["phases"].values())
    return seconds


def _isolation(hidden: Sequence[Path], fresh: Path) -> list[str]:
    """A command prefix, or nothing where the site has no namespaces for it."""
    programs = (Path(sys.executable), find_apptainer())
    prefixes = {form.parent.parent for path in programs for form in (path.absolute(), path.resolve())}
    needed = [fresh.resolve(), *(prefix for prefix in prefixes if prefix != prefix.parent)]

    def hideable(path: Path) -> Iterable[str]:
        if not any(place.is_relative_to(path) for place in needed):
            yield str(path)
        elif not any(path.is_relative_to(place) for place in needed):  # say, a work folder with the scratch
            for child in path.iterdir():
                yield from () if child.is_symlink() else hideable(child)

    paths = [found for path in hidden for found in hideable(path.resolve())]
    prefix = [*_PYTHON, str(Path(__file__).with_name("isolation.py")), *paths, "--"]
    return prefix if run([*prefix, *_PYTHON, "-c", ""], check=False).returncode == 0 else []


def _materialize(
    isolation: Sequence[str],
    fresh: Path,
    architecture: str,
    task_ids: Sequence[str],
    jobs: int,
    progress: Callable[[str], None],
) -> Smoke | None:
    """Run the shipped script. With no task to try, it only materializes."""
    runtime = fresh / "runtime"
    command = [*isolation, *_PYTHON, str(fresh / "release" / layout.SCRIPT)]
    command += [
        f"--runtime-root={runtime}",
        f"--emulate={architecture}",
        "--link",
        f"--tasks={fresh / 'chosen.json'}",
    ]
    if task_ids:
        write_json(fresh / "tasks.json", task_ids)
        command += [f"--smoke-tasks={fresh / 'tasks.json'}", f"--scratch={fresh / 's'}", f"--jobs={jobs}"]
    status, words = _stream(command, fresh, progress)
    smoke = read_record(runtime / SMOKE_FILE, Smoke)
    remove(runtime)
    if smoke and smoke.failures():
        raise GateError(
            "\n  ".join([f"the fresh smoke failed: {smoke}", *smoke.failures()]),
            hint="No release was sealed. These tasks passed validation, so they are flaky or need something "
            "that the release lacks. Raise `validate.attempts`, or list them under `select.except`.",
        )
    if status:
        kind = InfrastructureError if status < 0 or status >= MachineError.exit_status else GateError
        raise kind(f"the release's own {layout.SCRIPT} {describe_status(status)}:\n{words}")
    return smoke


def _stream(command: Sequence[str], cwd: Path, progress: Callable[[str], None]) -> tuple[int, str]:
    """Its status and its last lines."""
    last: deque[str] = deque(maxlen=_LAST_LINES)
    with subprocess.Popen(
        command,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stderr or ():
                last.append(line)
                progress(line.rstrip())
        except BaseException:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=30)
            process.kill()
            raise
    return process.returncode, "".join(last).rstrip()
