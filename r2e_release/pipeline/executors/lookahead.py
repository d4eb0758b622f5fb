"""The jobs of later stages that could run now, for workers that the current stage leaves idle.

It only fills the work folder. Each stage still decides, and finds those jobs finished or under way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from r2e_release.pipeline.work.work_folder import WorkFolder

if TYPE_CHECKING:
    from r2e_release.pipeline.executors.executor import Job

R = TypeVar("R")
#: One task's way through the stages. It yields each job that it must wait for.
Course = Generator["Job[Any]", None, R]


def awaited(job: Job[R], work: WorkFolder) -> Course[R | None]:
    """For `yield from`. None if the job has failed."""
    if (result := job.result(work)) is not None:
        return result
    yield job
    return job.result(work)


class Lookahead:
    def __init__(self, courses: Iterable[Course[object]] = ()) -> None:
        self._unstarted = iter(courses)
        self._woken: deque[Course[object]] = deque()
        self._waiting: dict[str, list[Course[object]]] = {}  # by the key of a job
        self._failed: set[str] = set()

    def take(self, busy: Container[str], is_enough: Callable[[], bool]) -> Job[Any] | None:
        """A job that is ready and not `busy`. The search can be long, so it ends when it `is_enough`."""
        while not is_enough():
            course = self._woken.popleft() if self._woken else next(self._unstarted, None)
            if course is None:
                break
            job = next(course, None)
            if job and job.key not in self._failed:
                self._waiting.setdefault(job.key, []).append(course)
                if job.key not in busy:
                    return job
        return None

    def ended(self, key: str, *, failed: bool) -> None:
        """To be told of every job."""
        self._failed.update([key] if failed else [])
        self._woken.extend(self._waiting.pop(key, ()))
