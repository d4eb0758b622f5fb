"""The launcher, in front of a `harbor` that prints what it is given."""

import os
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from r2e_release.runtime.materialize.launcher import write_launcher

PATH = "r2e_release.runtime.harbor:ApptainerEnvironment"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher") / "it's a $(folder) é"
    for runtime in ("one", "two"):
        write_launcher(folder / runtime / "bin", folder / runtime / "lib")
    (folder / "real").mkdir()
    (folder / "real/harbor").write_text('#!/bin/sh\nprintf "%s\\0" "$PYTHONPATH" "$@"\nexit 7\n')
    (folder / "real/harbor").chmod(0o755)
    return folder


def launch(folder, arguments, path=("one/bin", "two/bin", "real"), **env):
    env["PATH"] = os.pathsep.join(str(folder / part) for part in path)
    return subprocess.run([folder / "one/bin/harbor", *arguments], env=env, capture_output=True)


def passed(folder, arguments, **env):
    return launch(folder, arguments, **env).stdout.decode().split("\0")[1:-1]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("run -e apptainer -n 2", f"run -e {PATH} -n 2"),
        ("run -eapptainer", f"run -e {PATH}"),
        ("run --env apptainer", f"run --env {PATH}"),
        ("run --env=apptainer -y", f"run --env {PATH} -y"),
        ("run -qye apptainer", f"run -qye {PATH}"),
        ("run -yeapptainer", f"run -ye {PATH}"),
        ("run -e Apptainer", f"run -e {PATH}"),
        ("trial start --environment-type apptainer", f"trial start --env {PATH}"),
        ("trial start --environment-type=apptainer", f"trial start --env {PATH}"),
        ("run -aoracle apptainer -e apptainer", f"run -aoracle apptainer -e {PATH}"),
    ],
)
def test_every_spelling_becomes_the_import_path(folder, typed, expected):
    assert passed(folder, shlex.split(typed)) == shlex.split(expected)


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "run -e docker --job-name apptainer",
        "run -p apptainer --ae X=apptainer --job-name=apptainer -papptainer",
        "run --env-file apptainer --job-name e apptainer",
        "run -e",
        "run --env",
        "run -- -e apptainer",
        "run -e apptainer --ek bridge_url=http://127.0.0.1:9",
        "run --environment-kwarg=bridge_url=http://127.0.0.1:9 -e apptainer",
    ],
)
def test_everything_else_is_left_alone(folder, typed):
    assert passed(folder, shlex.split(typed)) == shlex.split(typed)


def test_a_bridge_named_by_its_variable_is_left_alone(folder):
    arguments = ["run", "-e", "apptainer"]
    assert passed(folder, arguments, APPTAINER_BRIDGE_URL="http://127.0.0.1:9") == arguments


@given(st.lists(st.text(" \n\t'\"\\$`*?;&é-=a", max_size=6).filter(lambda word: word != "--"), max_size=5))
def test_arguments_stay_text(folder, words):
    assert passed(folder, [*words, "-e", "apptainer", *words]) == [*words, "-e", PATH, *words]


def test_the_code_goes_first_on_the_import_path_and_the_status_comes_back(folder):
    done = launch(folder, [], PYTHONPATH="/mine")
    assert (done.returncode, done.stdout.decode()) == (7, f"{folder}/one/lib:/mine\0")


def test_without_harbor_it_says_so(folder):
    done = launch(folder, ["run"], path=("one/bin", "two/bin"))
    assert done.returncode == 3
    assert b"pip install 'harbor==" in done.stderr
