"""Runs of the wheel search that serve as trials, and those that must not."""

import dataclasses

import pytest

from devkit.tasks import plain_task
from r2e_release.runtime.model.task_trees import read_tree
from r2e_release.runtime.trial import route_sandboxes, trial_session
from r2e_release.runtime.trial.runner import Runner
from r2e_release.validation.grading_options import PLAIN, GradingOptions
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validator import validate_task
from r2e_release.wheelhouse.discovery import find_wheels
from r2e_release.wheelhouse.search_runs import Sequel
from r2e_release.wheelhouse.wheel_set import with_wheels

pytestmark = pytest.mark.system

GREETED = "grep -qx hello /tmp/greeting"
HAS_PIP = f"pip install pip && {GREETED}"
READS_A_PAGE = (
    'python3 -c "import os, urllib.request as web; '
    "web.urlopen(os.environ['PIP_INDEX_URL'].rstrip('/') + '/spare/')\""
)
TAKES_A_FILE = READS_A_PAGE.replace("/spare/", "/spare/spare-1.0-py3-none-any.whl")

AS_AN_OLDER_PYTHON = (
    "python3 -c 'import os, urllib.request as web; "
    'page = os.environ["PIP_INDEX_URL"].rstrip("/") + "/spare/"; '
    """web.urlopen(web.Request(page, headers={"User-Agent": "pip/9 {\\"python\\":\\"3.6.1\\"}"}))'"""
)
VENDORED = (
    "mkdir -p /tmp/vendor /tmp/old/spare-0.5.dist-info && cd /tmp/old/spare-0.5.dist-info && touch RECORD && "
    r"printf 'Metadata-Version: 2.1\nName: spare\nVersion: 0.5\n' > METADATA && "
    r"printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > WHEEL && "
    "python3 -m zipfile -c /tmp/vendor/spare-0.5-py3-none-any.whl $PWD"
)


@pytest.fixture
def build(bench, index, tmp_path, monkeypatch):
    """Searches and then validates, as a build does. Gives the verdict, the wheels and what ran where."""
    index.add_wheel("spare", "1.0")
    index.add_wheel("double", "1.0")
    index.add_wheel("double", "2.0")
    index.add_sdist("source", "1.0")
    ran = []

    def note(what, sandbox):
        ran.append(f"{what} {'online' if sandbox.spec.access.relays else 'offline'}")

    hook, grade = route_sandboxes.run_hook, trial_session.Session._grade
    monkeypatch.setattr(
        route_sandboxes, "run_hook", lambda it, *a, **k: note("hook", it) or hook(it, *a, **k)
    )
    monkeypatch.setattr(
        trial_session.Session, "_grade", lambda it, *a: note("verifier", it.sandbox) or grade(it, *a)
    )

    def build(hook="true", grading=PLAIN, **options):
        files = plain_task(hook=f"# {tmp_path}\n{hook}", **{"check": HAS_PIP, **options})

        def validate(route, runner):
            return validate_task(route, files, ValidateOptions(audits=False), runner, tmp_path, None, grading)

        found = find_wheels(bench.route(files), files, bench.runner, sequel=Sequel((), validate))
        done = validate(with_wheels(bench.route(files), found, ()), bench.runner)
        return done.decision.reason, [pin.name for pin in found.pins], ran

    return build


@pytest.mark.parametrize("grading", [PLAIN, GradingOptions("sealed")], ids=["plain", "sealed"])
def test_a_task_that_fetches_nothing_runs_one_hook_and_two_verifiers(build, grading):
    ran = ["hook online", "verifier online", "verifier online"]
    assert build("pip install absent==1 || true", grading) == (None, [], ran)


def test_a_hook_whose_pip_takes_only_wheels_runs_once(build):
    ran = ["hook online", "verifier online", "verifier online"]
    assert build("pip install spare double") == (None, ["double", "spare"], ran)


@pytest.mark.parametrize(
    "hook",
    [
        "pip install source",
        "pip install double==1.0 && pip install --upgrade double",
        "pip install --no-index spare; pip install spare",
        f"{TAKES_A_FILE} || true",
        "pip download -d /tmp spare",
        f"pip install spare && {VENDORED} && pip install --no-index -f /tmp/vendor --target /opt/own spare",
        f"pip install spare; {AS_AN_OLDER_PYTHON} || true",
    ],
    ids=[
        "an sdist",
        "two versions",
        "a failure first",
        "another client",
        "not installed",
        "vendored",
        "two Pythons",
    ],
)
def test_a_hook_that_could_go_otherwise_offline_runs_again(build, hook):
    reason, _, ran = build(hook)
    assert (reason, ran) == (None, ["hook online", "hook offline", "verifier online", "verifier online"])


def test_a_hook_runs_again_once_a_verifier_adds_a_version_of_its_wheel(build):
    reason, _, ran = build("pip install double", check=f"pip install double==1.0 && {GREETED}")
    assert (reason, ran[-3:]) == (None, ["hook offline", "verifier offline", "verifier offline"])


def test_a_verifier_that_takes_the_hooks_wheel_again_is_tried_offline(build):
    reason, _, ran = build("pip install spare", check=f"pip install --force-reinstall spare && {GREETED}")
    assert (reason, ran[-2:]) == (None, ["verifier offline"] * 2)


def test_the_layer_that_is_kept_has_the_files_that_the_hook_leaves_offline(bench, index, tmp_path):
    index.add_wheel("spare", "1.0", ["needed<2"])
    for version in ("0.9", "1.0", "2.0"):
        index.add_wheel("needed", version)
    files = plain_task(hook=f"# {tmp_path}\npip install --no-compile spare")
    found = find_wheels(bench.route(files), files, bench.runner, sequel=Sequel(()))
    route, site = with_wheels(bench.route(files), found, ()), bench.runner.site
    elsewhere = Runner(site, dataclasses.replace(bench.runner.stores, layers=tmp_path / "layers"))

    def layer_of(runner):
        with runner.prepared(route, files) as layer, site.read_only_root(layer.path) as root:
            tree = read_tree(root)
        return "http://" in layer.log, {path: it for path, it in tree.items() if not path.endswith(".pyc")}

    (was_online, kept), (is_online, fresh) = layer_of(bench.runner), layer_of(elsewhere)
    assert (was_online, is_online) == (True, False)
    assert kept == fresh
    assert any("needed-1.0.dist-info" in path for path in kept)


def test_what_only_nop_fetches_is_found_and_both_arms_then_run_offline(build):
    ran = ["hook online", *["verifier online"] * 2, *["verifier offline"] * 2]
    assert build(check=f"{GREETED} || {{ pip install spare; false; }}") == (None, ["spare"], ran)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"hook": READS_A_PAGE}, "setup-failed"), ({"check": f"{READS_A_PAGE} && {HAS_PIP}"}, "oracle-failed")],
)
def test_a_task_that_needs_the_index_and_takes_no_file_is_not_retained(build, options, reason):
    assert build(**options)[:2] == (reason, [])


def test_no_exclusion_rests_on_a_run_of_the_search(build):
    reason, _, ran = build(check=f'[ -z "$PIP_LOG" ] && {HAS_PIP}')
    assert (reason, ran[-2:]) == (None, ["verifier offline"] * 2)


def test_an_image_with_a_proxy_is_searched_and_tried_apart(build, bench):
    bench.set_image_env(http_proxy="http://127.0.0.1:9")
    reason, wheels, _ = build(check=f"pip install spare || true; {GREETED}")
    assert (reason, wheels) == (None, ["spare"])
