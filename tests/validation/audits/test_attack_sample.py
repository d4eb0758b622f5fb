import dataclasses

import pytest

from devkit.tasks import plain_task
from r2e_release.runtime.model.route import TaskInfo
from r2e_release.tasks.decision import Decision
from r2e_release.validation.audits import attack_sample
from r2e_release.validation.validate_options import ValidateOptions
from r2e_release.validation.validation import Defence, Validation


def settle(count, gives_way, *, first=(), bases=1, audited=True):
    """As the validate stage does. Gives who was attacked, who is tamperable, and the number of rounds."""

    def validation(number, attacked):
        findings = ("tamperable",) * (attacked and gives_way(number))
        decision = Decision(str(number), "acme/calc", "retained", findings=findings)
        defence = Defence("one", str(min(number, bases - 1)))
        return Validation(decision, "x86_64", audited=audited, attacked=attacked, defence=defence)

    found, rounds = [validation(number, number in first) for number in range(count)], 0
    while places := list(attack_sample.still_to_attack(found)):
        rounds += 1
        for at in places:
            found[at] = validation(at, True)
    found = attack_sample.with_presumptions(found)
    attacked = {at for at, it in enumerate(found) if it.attacked}
    return attacked, {at for at, it in enumerate(found) if it.decision.findings}, rounds


@pytest.mark.parametrize("gives_way", [False, True])
def test_three_that_agree_stand_for_all(gives_way):
    attacked, tamperable, _ = settle(50, lambda _: gives_way)
    assert (len(attacked), len(tamperable)) == (3, 50 * gives_way)


def test_a_sample_that_disagrees_stands_for_nobody():
    assert settle(50, lambda number: number % 7 == 0, first=(0, 1, 2))[:2] == (
        set(range(50)),
        set(range(0, 50, 7)),
    )


def test_audits_that_are_cut_short_do_not_take_a_round_for_each_few_tasks():
    assert settle(50, lambda _: False, audited=False)[::2] == (set(range(50)), 2)


def test_each_base_is_in_the_sample():
    assert settle(50, lambda _: False, first=(10, 11, 12), bases=3)[0] == {0, 1, 10, 11, 12}


def test_the_first_sample_grows_with_the_pool_unless_all_are_wanted():
    verifiers = {**{f"task-{number}": "common" for number in range(3200)}, "odd": "own"}
    spared = attack_sample.spared_at_first(verifiers, {}, ValidateOptions())
    assert "odd" not in spared
    assert 70 < len(verifiers) - len(spared) < 140
    for options in (ValidateOptions(attacks="all"), ValidateOptions(exclude_findings=("tamperable",))):
        assert not attack_sample.spared_at_first(verifiers, {}, options)


def test_the_first_sample_has_a_rare_base_in_place_of_a_third_task_of_the_usual_one():
    verifiers = dict.fromkeys("abcdefghi", "common")
    for rare in verifiers:
        spared = attack_sample.spared_at_first(verifiers, {rare: "old"}, ValidateOptions())
        assert rare not in spared
        assert len(spared) == 6


def test_a_verifier_is_its_scripts_and_graders_and_not_its_tests():
    task = TaskInfo("task", "0" * 64, checkout="/testbed")

    def digest(task=task, **contents):
        extra = {f"tests/{name}.py": contents.get(name, "") for name in ("grade", "test_calc")}
        files = plain_task(check="pytest /tests/test_calc.py; python /tests/grade.py", extra=extra)
        return attack_sample.verifier_digest(task, files)

    assert digest() == digest(test_calc="other") != digest(grade="other")
    assert digest(dataclasses.replace(task, checkout=None)) == ""
