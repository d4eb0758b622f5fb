import pytest

from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.materialize.smoke import choose_tasks
from r2e_release.runtime.model.route import Image, Route, TaskInfo
from r2e_release.runtime.model.samples import MOST_SAMPLES
from r2e_release.tasks.decision import Decision
from r2e_release.validation.pilot import run_pilot
from r2e_release.validation.validation import Validation


def group(repository, count, image="a.sif", base=""):
    images = {"environment": Image(image, "", "", "x86_64", base=base)}
    return [Route(TaskInfo(f"{repository}-{image}-{n}", "", repository), images) for n in range(count)]


def pilot(routes, cause_of):
    batches = []

    def validation(task):
        cause = cause_of(task)
        verdict = ("excluded", "oracle-failed", f"scored 0; {cause}") if cause else ("retained",)
        return Validation(Decision(task.task_id, task.repository, *verdict), "x86_64", cause=cause or "")

    def validate(chosen):
        batches.append([route.task for route in chosen])
        return [validation(route.task) for route in reversed(chosen)]

    return run_pilot(routes, validate), batches


def test_one_task_of_each_repository_and_image_runs():
    routes = group("a/a", 9) + group("a/a", 9, "b.sif") + group("b/b", 9)
    warnings, batches = pilot(routes, lambda task: None)
    assert warnings == []
    assert [[task.repository for task in batch] for batch in batches] == [["a/a", "a/a", "b/b"]]
    assert pilot(routes[::-1], lambda task: None)[1] == batches


def test_a_group_that_fails_in_one_way_gets_five_more_and_a_diagnosis():
    def cause_of(task):
        return "missing module six" if task.repository == "a/a" else None

    (warning,), (first, more) = pilot(group("a/a", 20) + group("b/b", 20), cause_of)
    assert [task.repository for task in more] == ["a/a"] * 5
    assert len({task.task_id for task in first + more}) == 7
    assert warning.startswith("all 6 sampled tasks of 20 with a/a on a.sif")
    assert "oracle-failed: missing module six" in warning


def test_unlike_failures_and_lone_tasks_give_no_warning():
    assert pilot(group("a/a", 20) + group("b/b", 1), lambda task: task.task_id)[0] == []


def test_a_fault_of_the_machine_stops_it():
    def fail(task):
        raise InfrastructureError("the disk is full")

    with pytest.raises(InfrastructureError):
        pilot(group("a/a", 2), fail)


def test_images_of_their_own_are_sampled_by_base():
    routes = [it for n in range(1000) for it in group("a/a", 1, f"{n}.sif", base="ab"[n % 2])]
    on_b = [route.task for route in routes if route.image.base == "b"]
    (warning,), batches = pilot(routes, lambda task: "no bash" if task in on_b else None)
    assert list(map(len, batches)) == [2, 5]
    assert warning.startswith("all 6 sampled tasks of 500 with a/a on the base b")
    assert len(choose_tasks(routes)) == 2


def test_samples_are_bounded_and_begin_with_the_largest_groups():
    routes = [it for n in range(300) for it in group(f"a/{n}", 1)] + group("z/z", 2)
    (first,), smoked = pilot(routes, lambda task: None)[1], choose_tasks(routes)
    assert len(first) == len(smoked) == MOST_SAMPLES
    assert first[0].repository == "z/z" and smoked[-1].startswith("z/z")
