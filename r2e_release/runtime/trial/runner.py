"""Whole trials, in the order and by the rules of Harbor's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.grading.grade import Grade
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.results import Outcome, TrialResult
from r2e_release.runtime.model.route import Route, Stores
from r2e_release.runtime.model.sandbox_spec import Access, Order
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.layer_cache import Layer
from r2e_release.runtime.trial.rewards import combine, reaches
from r2e_release.runtime.trial.route_sandboxes import Containers, image_files
from r2e_release.runtime.trial.trial_session import Session

__all__ = ["Action", "Layer", "Runner", "Session"]

Action = Callable[[Session, Step], None]


class Runner:
    """Thread-safe. A fault of the machine raises `InfrastructureError` and is never a result."""

    def __init__(self, site: Site, stores: Stores, *, layer_limit: int | None = None) -> None:
        self.site = site
        self.stores = stores
        self._containers = Containers(site, stores, layer_limit, watch="ids")
        self.keep_layer = self._containers.keep_layer
        self.take_hook_seconds = self._containers.take_hook_seconds
        self.has_real_users = self._containers.has_real_users

    @contextlib.contextmanager
    def layer_of(self, route: Route, files: TaskFiles) -> Iterator[Path | None]:
        """The task's prepared layer, made now if it is missing. None for a task with no hook."""
        with self.prepared(route, files) as layer:
            yield layer.path if layer else None

    def prepared(
        self, route: Route, files: TaskFiles, *, access: Access | None = None
    ) -> contextlib.AbstractContextManager[Layer | None]:
        """The layer and its hook's log. One made with an `access` is not cached: pass it to `run`."""
        return self._containers.layer(route, files, access=access)

    @contextlib.contextmanager
    def stack_of(self, route: Route, files: TaskFiles) -> Iterator[Stack]:
        """The task's image with its prepared layer."""
        base, *layers = image_files(self.stores, route.image.pieces)
        with (
            self.layer_of(route, files) as layer,
            self.site.stack(base, [*layers, *filter(None, [layer])]) as stack,
        ):
            yield stack

    def open(self, route: Route, files: TaskFiles, *, access: Access | None = None) -> Session:
        """The sandbox as the agent first sees it. A hook or a healthcheck that fails raises `TaskError`."""
        session = Session(self._containers, route, files, access)
        try:
            session.start()
        except BaseException:
            session.close()
            raise
        return session

    def run(
        self,
        route: Route,
        files: TaskFiles,
        arm: str,
        attempt: int = 1,
        *,
        act: Action | None = None,
        after_act: Action | None = None,
        access: Access | None = None,
        layer: Layer | None = None,
        grades: list[Grade] | None = None,
        order: Order | None = None,
        online: Access | None = None,
    ) -> TrialResult:
        """One trial. `act` replaces the agent's turn, and `after_act` runs between it and the grading.

        `grades` gets those of the steps, where the route has a grading plan. Unlike `access`, `online` leaves
        the hook and the wheelhouse as they are offline.
        """
        if act is None and arm.endswith("oracle"):
            act = Session.solve
        outcome: Outcome = "graded"
        rewards, detail = None, ""
        with Session(self._containers, route, files, access, order, online) as session:
            try:
                session.start(layer)
                rewards = _run_steps(session, act, after_act)
            except TaskError as error:
                outcome, detail = cast(Outcome, error.reason), error.detail
                session.log("setup", error.log)
                session.log_notices()
        if grades is not None:
            grades += session.grades
        return TrialResult(
            task_id=route.task.task_id,
            architecture=route.image.architecture,
            arm=arm,
            attempt=attempt,
            outcome=outcome,
            rewards=rewards,
            detail=detail,
            phases=session.phases,
            logs=session.logs,
        )


def _run_steps(session: Session, act: Action | None, after_act: Action | None) -> dict[str, float]:
    """Harbor still grades an agent that ran out of time. So does this, but the trial stays a timeout."""
    settings = session.route.task.settings
    graded: list[dict[str, float]] = []
    late: TaskError | None = None
    try:
        for step in settings.steps:
            session.begin(step)
            with session.timing("agent"):
                try:
                    if act:
                        act(session, step)
                except TaskError as error:
                    if error.reason != "timeout":
                        raise
                    late = late or error
            if after_act:
                after_act(session, step)
            graded.append(session.verify(step))
            if not reaches(graded[-1], step.min_reward):
                break
    except TaskError as error:
        raise late or error from None
    rewards = combine(graded, settings.reward_strategy)
    if late:
        earned = ", ".join(f"{key} {value:g}" for key, value in rewards.items())
        raise TaskError("timeout", f"{late.detail}; its work until then earns {earned}")
    return rewards
