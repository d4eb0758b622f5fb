"""Runs of the wheel search that serve as trials, and those that must not."""

import pytest

from devkit.tasks import plain_task
from r2e_release.runtime.trial import route_sandboxes, trial_session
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


@pytest.fixture
def build(bench, index, tmp_path, monkeypatch):
    """Searches and then validates, as a build does. Gives the verdict, the wheels and what ran where."""
    index.add_wheel("spare", "1.0")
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


def test_a_hook_that_fetches_runs_again_offline(build):
    ran = ["hook online", "hook offline", "verifier online", "verifier online"]
    assert build("pip install spare") == (None, ["spare"], ran)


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
