"""The tool as users install it: from a wheel, outside the checkout, on the oldest Python that it supports."""

import os
import subprocess
from pathlib import Path

import pytest

from devkit.cache import conda_python

pytestmark = pytest.mark.system


def test_the_wheel_builds_a_release_that_materializes_and_smokes(small_project, built, outcome, tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("uv", "build", "--wheel", "--out-dir", "dist", Path(__file__).parents[2])
    run("uv", "venv", "--python", conda_python("3.11"), "venv")
    run("uv", "pip", "install", "--python", "venv", *tmp_path.glob("dist/*.whl"))
    assert list(tmp_path.glob("venv/lib/python3.11/site-packages/r2e_release/py.typed"))
    run("venv/bin/r2e-release", "init", small_project.folder / "tasks")
    run("venv/bin/r2e-release", "build", small_project.config, "--out", small_project.out)
    assert outcome(small_project) == outcome(built)  # so no result depends on the Python version
    script = small_project.out / "scripts" / "materialize_release.py"
    assert "oracle 2/2, nop 0/2" in run("venv/bin/python", script, "--runtime-root", "runtime", "--smoke")
