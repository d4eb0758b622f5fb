import pytest

from devkit.tasks import plain_task, r2e_task
from r2e_release.validation.diagnosis import Hints, Logs, find_clues, installed_copy, read_hints


def said(log, hints=Hints()):  # noqa: B008
    return "; ".join(clue.text for clue in find_clues(Logs.of({"verifier": log}, ["verifier"], hints)))


@pytest.mark.parametrize(
    "log",
    [
        "curl: (6) Could not resolve host: data.example.org",
        "fatal: unable to access '...': Could not resolve host: data.example.org",
        "W: Failed to fetch InRelease  Temporary failure resolving 'data.example.org'",
        "wget: unable to resolve host address \u2018data.example.org\u2019",
        "fatal: unable to look up data.example.org (port 9418)",
        "HTTPSConnectionPool(host='data.example.org', port=443): Max retries exceeded",
        "npm ERR! request failed, reason: getaddrinfo EAI_AGAIN data.example.org",
        'urlopen("https://me:secret@data.example.org/x")\ngaierror: Temporary failure in name resolution',
    ],
)
def test_the_host_that_was_tried(log):
    assert said(log) == "tried to reach data.example.org, and trials are offline"


@pytest.mark.parametrize(
    ("log", "clue"),
    [
        ("E   ModuleNotFoundError: No module named 'yaml'", "missing module yaml"),
        ("/usr/bin/python3: No module named pytest", "missing module pytest"),
        ("ERROR: No matching distribution found for nose==9", "missing package nose==9"),
        ("/tests/test.sh: line 4: uvx: command not found", "missing program uvx"),
        ("\x1b[31mFAILED\x1b[0m t.py::T::test_a[x y] - assert 1 == 2", "failing: t.py::T::test_a[x y]"),
        ("FAIL: test_a (t.T)\nAssertionError: 1 != 2", "failing: test_a (AssertionError: 1 != 2)"),
        (
            "E   KeyError: 1\nFAILED t.py::a\nFAILED t.py::b",
            "failing: t.py::a, t.py::b (one of their errors is KeyError: 1)",
        ),
        ("".join(f"FAILED t.py::{n}\n" for n in "abcde"), "failing: t.py::a, t.py::b, t.py::c and 2 more"),
        ("===== no tests ran in 0.01s =====", "no tests ran"),
        ("Traceback\n  x\nKeyError: 'a'\nbye", "KeyError: 'a'"),
        ("one\ntwo\n\n", "last output: two"),
        (
            "curl: (7) Failed to connect to localhost port 80",
            "last output: curl: (7) Failed to connect to localhost port 80",
        ),
        ("", ""),
    ],
)
def test_the_cause(log, clue):
    assert said(log) == clue


def test_a_tolerated_install_does_not_hide_the_failing_test():
    log = "ERROR: No matching distribution found for pytest==8.4.1\nFAILED t.py::test_a"
    assert said(log) == "failing: t.py::test_a"


def test_the_tests_error_is_named_rather_than_the_graders():
    log = "E   KeyError: 'tests'\nERROR t.py - KeyError\nTraceback\nAssertionError: statuses differ"
    assert said(log) == "failing: t.py (KeyError: 'tests')"


def test_a_test_that_is_expected_to_fail_is_not_blamed():
    expected = {"T.test_old": "FAILED", "test_new": "PASSED"}
    hints = read_hints(r2e_task("a/b", "0" * 40, patched={}, tests={}, expected=expected))
    assert said("FAILED t.py::T::test_old\nFAILED t.py::test_new", hints) == "failing: t.py::test_new"
    assert said("PASSED t.py::T::test_old", hints) == "expected to fail, but passing: t.py::T::test_old"


@pytest.mark.parametrize(
    ("script", "stops"),
    [
        ("set -euo pipefail", True),
        ("set -o errexit", True),
        ("#!/bin/sh -e", True),
        ("set -uo pipefail", False),
    ],
)
def test_set_e_is_noticed(script, stops):
    assert read_hints(plain_task(extra={"tests/test.sh": script})).stops_on_error is stops


def test_an_installed_copy_is_one_with_the_repositorys_name():
    log = "/usr/lib/python3/dist-packages/calc_tools/a.py:1\n/opt/lib/site-packages/calc/b.py:2: in add"
    assert installed_copy(log, "acme/Calc") == "site-packages/calc"
    assert installed_copy(log, "acme/other") is None


def test_a_detail_stays_short():
    assert len(said("ValueError: " + "x" * 60_000)) <= 200
