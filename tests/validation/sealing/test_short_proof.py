"""Which trials a sealed task takes."""

import pytest

from devkit.tasks import plain_task
from r2e_release.runtime.grading.passed_tests import name_digests
from r2e_release.validation.grading_options import GradingOptions

pytestmark = pytest.mark.system

SEALED = GradingOptions("sealed")
ARMS = ["sealed-oracle 1", "sealed-nop 1"]


@pytest.fixture
def validate(bench, tmp_path, request):
    calc, toml = bench.calculator(tmp_path)

    def validate(solve="", check=f"grep -q 'left + right' /testbed/{calc.module}", before="", **options):
        fix = f"sed -i 's/left - right/left + right/' /testbed/{calc.module}"
        task = {"solve": f"{fix}\n{solve}", "check": f"{before}\n{check}", "toml": toml}
        done = bench.validate(plain_task(instruction=request.node.name, **task), grading=SEALED, **options)
        return done, [trial for trial in bench.runner.started if "tamper" not in trial]

    return validate


def test_a_usual_task_takes_two_runs_and_the_oracle_is_its_replay(validate):
    done, trials = validate()
    assert (done.decision.decision, done.audited, done.grading.level) == ("retained", True, "isolated")
    assert trials == ARMS
    assert validate()[1] == []


def test_more_attempts_add_the_plain_arms(validate):
    validate(audits=False)
    done, trials = validate(audits=False, attempts=2)
    assert (done.decision.decision, trials[:4]) == ("retained", ["oracle 1", "oracle 2", "nop 1", "nop 2"])


def test_a_change_outside_the_checkout_is_replayed_without_it(validate):
    done, trials = validate("touch /opt/flag", before="[ -e /opt/flag ] || exit")
    assert (trials, "replay-failed" in done.decision.findings) == ([*ARMS, "replay 1"], True)


def test_a_verifier_that_needs_the_solutions_folder_fails_its_replay(validate):
    assert "replay-failed" in validate(before="[ -e /solution ] || exit")[0].decision.findings


@pytest.mark.parametrize(("check", "reason"), [("true", "nop-passed"), ("false", "oracle-failed")])
def test_the_plain_arms_give_the_reason_for_an_exclusion(validate, check, reason):
    done, _ = validate(check=check)
    assert (done.decision.reason, [trial.arm for trial in done.trials]) == (reason, ["oracle", "nop"])


def test_a_test_whose_name_changes_from_run_to_run_is_not_asked_for(validate):
    report = 'echo "PASSED a.py::test_$RANDOM$RANDOM"; echo PASSED a.py::test_steady'
    done, trials = validate(before=report, audits=False)
    assert trials == [*ARMS, "sealed-oracle 2"]
    assert done.grading.expected[""].reported == name_digests(["a.py::test_steady"])
