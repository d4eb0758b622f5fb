"""The command line of a release's scripts/materialize_release.py."""

from __future__ import annotations

import argparse
import errno
import os
import shlex
import signal
import sys
from pathlib import Path

from r2e_release.runtime.base.errors import GateError, InputError, MachineError, ReleaseError
from r2e_release.runtime.base.files import write_json
from r2e_release.runtime.base.harbor_version import INSTALL_COMMAND, SERIES
from r2e_release.runtime.base.idlists import read_ids, respelled
from r2e_release.runtime.base.text import counted
from r2e_release.runtime.materialize.checksums import read_checksums
from r2e_release.runtime.materialize.materializer import materialize
from r2e_release.runtime.materialize.runtime_folder import RuntimeFolder
from r2e_release.runtime.materialize.selection import select
from r2e_release.runtime.materialize.smoke import SMOKE_FILE, choose_tasks
from r2e_release.runtime.model import layout

_INTERRUPTED = 130


def main(release: str) -> int:
    parser = _parser()
    options = parser.parse_args()
    if not (options.runtime_root or options.list_files):
        parser.error("the following arguments are required: --runtime-root")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(Path(release), options)
    except KeyboardInterrupt:
        _say("\nInterrupted. Run the same command to go on.")
        return _INTERRUPTED
    except (ReleaseError, OSError) as caught:
        error = caught if isinstance(caught, ReleaseError) else _explained(caught)
        _say(f"error: {error}")
        return error.exit_status
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Check this release, and unpack it into a runtime folder that Harbor can use.",
        epilog="Exit status: 0 done; 1 a check failed; 2 wrong usage or input; 3 this machine can't do it.",
    )
    add = parser.add_argument
    add("--runtime-root", type=_path, metavar="DIR", help="a new folder, or an earlier one")
    add("--subset", metavar="NAME", help="only the tasks of this subset, such as `clean`")
    add("--tasks", type=_path, metavar="FILE", help="only the tasks in this list: text, CSV, JSON or JSONL")
    add("--leave-out", choices=["needs-users"], help="without the tasks that need root or a subuid range")
    add("--emulate", metavar="ARCH", help="use the images of this architecture, under qemu-user if foreign")
    add("--list-files", action="store_true", help="only print the release's files that the selection needs")
    add("--flatten", action="store_true", help="also make one SIF of each layered image, for other clients")
    add(
        "--link",
        action="store_true",
        help="hard-link flat SIFs to the release's, if nothing will write to them",
    )
    add("--prepare", action="store_true", help="run every task's set-up hook now, and keep the results")
    add("--smoke", action="store_true", help="run oracle and nop on a task per repository, base and level")
    add("--smoke-tasks", type=_path, metavar="FILE", help="run the smoke on these tasks instead")
    add("--scratch", type=_path, metavar="DIR", help="node-local folder for sandboxes, and for flattening")
    add("--jobs", type=_count, default=min(8, _cores()), metavar="N", help="how many run at once")
    return parser


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def _run(release: Path, options: argparse.Namespace) -> None:
    smoke_ids = read_ids(options.smoke_tasks) if options.smoke_tasks else None
    task_ids = read_ids(options.tasks) if options.tasks else None
    if options.list_files:
        needs = select(
            release, options.subset, task_ids, options.emulate, one_user=bool(options.leave_out)
        ).needs
        print(*filter(needs, read_checksums(release)), layout.CHECKSUMS, sep="\n")
        return
    runtime = materialize(
        release,
        options.runtime_root,
        subset=options.subset,
        task_ids=task_ids,
        architecture=options.emulate,
        link=options.link,
        one_user=bool(options.leave_out),
        progress=_say,
    )
    if options.flatten:
        from r2e_release.runtime.materialize.flat_images import flatten_images

        flatten_images(runtime, options.scratch, options.jobs, _say)
    if options.prepare:
        _prepare(runtime, options)
    if options.smoke or smoke_ids is not None:
        _smoke(runtime, smoke_ids, options)
    state, count = runtime.state, len(runtime.task_ids())
    print(f"Ready: {counted(count, 'task')} of {state.name} for {state.architecture}. Next:")
    print(f"  # It needs Harbor {SERIES}: {INSTALL_COMMAND}")
    print(f"  source {shlex.quote(str(runtime.root / 'env.sh'))}")
    agent = "oracle" if any(route.task.has_solution for route in runtime.routes()) else "nop"
    print(
        f'  harbor run -p "$DATASET_PATH" -e apptainer --environment-kwarg sif_cache="$SIF_CACHE" -a {agent}'
    )


def _prepare(runtime: RuntimeFolder, options: argparse.Namespace) -> None:
    from r2e_release.runtime.materialize.site_runs import prepare_layers

    failures = prepare_layers(runtime, options.scratch, options.jobs, _say)
    if failures:
        raise GateError(
            "\n  ".join(["set-up failed here for:", *failures]),
            hint="The others are prepared. `r2e-release revalidate` lists the tasks that work on this site.",
        )


def _smoke(runtime: RuntimeFolder, task_ids: tuple[str, ...] | None, options: argparse.Namespace) -> None:
    from r2e_release.runtime.materialize.site_runs import run_smoke

    present = runtime.task_ids()
    task_ids = task_ids and tuple(respelled(task_ids, present))
    if task_ids is None:
        task_ids = choose_tasks(runtime.routes())
    elif not task_ids or set(task_ids) - set(present):
        raise InputError(f"{options.smoke_tasks} must list one or more of the tasks that were materialized")
    smoke = run_smoke(runtime, task_ids, options.scratch, options.jobs, _say)
    write_json(runtime.root / SMOKE_FILE, smoke)
    print(f"Smoke: {smoke}", flush=True)
    failures = smoke.failures()
    if failures:
        raise GateError(
            "\n  ".join(["the smoke failed:", *failures]),
            hint=f"The whole logs are in {runtime.root / SMOKE_FILE}.",
        )


def _explained(error: OSError) -> ReleaseError:
    """Unlike in `pipeline.os_errors`, a missing file is the machine's fault here: its exit status is 3."""
    message = f"{error.strerror or error}: {error.filename}" if error.filename else str(error)
    if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return InputError(message, hint="Give --runtime-root a folder that you can write to.")
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return MachineError(message, hint="Free some space, then run this again." if full else "")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
