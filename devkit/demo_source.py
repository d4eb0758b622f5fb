"""The demo's source: a good task from each real project, and bad tasks named after their faults."""

from __future__ import annotations

from pathlib import Path

import yaml

from devkit.projects import PROJECTS, Clone, make_clone
from devkit.tasks import R2E_DOCKERFILE, with_files, write_parquet
from devkit.web_server import WebServer
from r2e_release.runtime.base.files import remove
from r2e_release.runtime.model.taskfiles import TaskFiles

_BAD = (
    "invalid-task",
    "empty-instruction",
    "no-solution",
    "unsupported",
    "commit-unavailable",
    "already-solved",
    "oracle-failed",
    "nop-passed",
)
DOWNLOADER = "demo-cachetools"
#: The reason for which each task is excluded, or None where it is retained.
EXPECTED: dict[str, str | None] = {
    **{f"demo-{name}": None for name in PROJECTS},
    **{f"bad-{reason}": reason for reason in _BAD},
}


def write_demo_source(folder: Path, base: Path | str | None, web: WebServer) -> Path:
    """Write tasks.parquet, clones/ and release.yaml, which it returns. Can be repeated.

    `base` stands in for the Dockerfiles' base image; with None, that comes from its registry. One verifier
    downloads from `web`, which must run during the build.
    """
    remove(folder / "clones")
    clones = {name: make_clone(project, folder / "clones" / name) for name, project in PROJECTS.items()}
    tasks = {f"demo-{name}": _good_task(clone) for name, clone in clones.items()}
    url = web.put("expected.json", tasks[DOWNLOADER]["tests/test_info.json"].data)
    tasks[DOWNLOADER] = _downloading(tasks[DOWNLOADER], url)
    tasks |= {f"bad-{reason}": task for reason, task in _bad_tasks(clones["cachetools"]).items()}
    write_parquet(folder / "tasks.parquet", tasks)
    config = {
        "name": "r2e-demo",
        "source": {"path": "tasks.parquet"},
        "select": {"minimum": len(PROJECTS)},
        "grading": {"mode": "sealed"},
        "images": {"layout": "layered", "bases": {"python:3.11-bookworm": str(base)} if base else {}},
        "downloads": {"record": True, "allow": [web.host]},
        "mirrors": {"remotes": {project.repository: f"clones/{name}" for name, project in PROJECTS.items()}},
    }
    path = folder / "release.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def _good_task(clone: Clone) -> TaskFiles:
    """Each has an image of its own, as in most public suites."""
    return clone.task(dockerfile=f"{R2E_DOCKERFILE}RUN echo {clone.project.name} > /etc/project\n")


def _downloading(task: TaskFiles, url: str) -> TaskFiles:
    """Its verifier fetches the expected results, and gives no reward without them."""
    fetch = "import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])"
    first, rest = task["tests/test.sh"].data.decode().split("\n", 1)
    script = f"{first}\npython -c '{fetch}' {url} /tests/test_info.json || exit\n{rest}"
    return with_files(task, {"tests/test.sh": script})


def _bad_tasks(clone: Clone) -> dict[str, TaskFiles]:
    module = "src/cachetools/__init__.py"
    return {
        "invalid-task": clone.task(extra={"tests/test.sh": None}),
        "empty-instruction": clone.task(issue=""),
        "no-solution": clone.task(patched={}, extra={"solution/solve.sh": None}),
        "unsupported": clone.task(extra={"task.toml": 'version = "1.0"\n\n[environment]\ngpus = 1\n'}),
        "commit-unavailable": clone.task("0123456789abcdef0123456789abcdef01234567"),
        "already-solved": clone.task(clone.fix),
        "oracle-failed": clone.task(patched={module: clone.old[module].data + b"# This fixes nothing.\n"}),
        "nop-passed": clone.task(expected=dict.fromkeys(clone.project.passing, "PASSED")),
    }
