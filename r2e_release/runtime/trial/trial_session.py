"""The agent's sandbox of one trial, and what Harbor does in it for each step."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.grading.grade import Grade
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.sandbox_spec import Access, ExecResult, Order
from r2e_release.runtime.model.task_settings import Environment, Step
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.trial import artifacts, trial_files, variables
from r2e_release.runtime.trial.examination import Examination, examine, examine_separate
from r2e_release.runtime.trial.healthcheck import wait_until_healthy
from r2e_release.runtime.trial.layer_cache import Layer
from r2e_release.runtime.trial.logs import LOG_LIMIT, bounded, last_line, notice_lines
from r2e_release.runtime.trial.rewards import REWARD_FILES, REWARD_LIMIT, parse_rewards
from r2e_release.runtime.trial.route_sandboxes import Containers, Started
from r2e_release.runtime.trial.trial_files import AGENT_LOGS, SOLUTION, TESTS, VERIFIER_LOGS


class Session:
    """A started trial. For each step call `begin`, then `solve` or act on `sandbox`, then `verify`.

    What is the task's fault raises `TaskError`, whose reason is the trial's outcome.
    """

    sandbox: Sandbox

    def __init__(
        self,
        containers: Containers,
        route: Route,
        files: TaskFiles,
        access: Access | None,
        order: Order | None = None,
        online: Access | None = None,
    ) -> None:
        self.route = route
        self.files = files
        self.phases: dict[str, float] = {}
        self.logs: dict[str, str] = {}
        self.grades: list[Grade] = []  # of the steps so far, where the route has a grading plan
        self._containers = containers
        self._access = access
        self._order = order
        self._online = online
        self._held = contextlib.ExitStack()
        self._graded_here = False

    @property
    def setup_log(self) -> str:
        return self.logs.get("setup", "")

    def start(self, layer: Layer | None = None) -> None:
        """Start the agent's sandbox on `layer`, or on the task's own, which is prepared if missing."""
        route, files, containers = self.route, self.files, self._containers
        environment = route.task.settings.environment
        with self.timing("setup"):
            layer = layer or self._held.enter_context(containers.layer(route, files, access=self._access))
            self._layer = layer
            self.log("setup", layer.log if layer else "")
        with self.timing("start"):
            self._started = self._held.enter_context(self._start(environment, for_agent=True))
            self.sandbox = self._started.sandbox
            wait_until_healthy(self.sandbox, environment.healthcheck)

    def begin(self, step: Step) -> None:
        """Clear what the last step left, and set up a named step."""
        if step.name is None:
            return
        with self.timing("setup"):
            graded, self._graded_here = self._graded_here, False
            artifacts.empty_folders(self.sandbox, AGENT_LOGS, *((VERIFIER_LOGS, TESTS) if graded else ()))
            files = trial_files.step_workdir_of(self.files, step)
            workdir = trial_files.workdir_of(self.route, self.route.task.settings.environment)
            if files:
                self.sandbox.put(files, workdir)
            if "setup.sh" in files:
                self._set_up(step, f"{workdir.rstrip('/')}/setup.sh")
            wait_until_healthy(self.sandbox, step.healthcheck, step.agent_user)

    def solve(self, step: Step) -> None:
        """Run the reference solution. Its exit status does not matter; its timeout raises."""
        env = {
            "DEBIAN_FRONTEND": "noninteractive",
            **variables.resolve(self.route.task.settings.solution_env),
        }
        self.sandbox.put(trial_files.solution_of(self.files, step), SOLUTION)
        script = _Script(f"{SOLUTION}/solve.sh", f"{AGENT_LOGS}/oracle.txt", env, step.agent_user)
        result = script.run(self.sandbox, step.agent_timeout_sec)
        self.log("agent", _heading(step) + bounded(result.stdout))
        if result.timed_out:
            raise TaskError("timeout", f"solve.sh{_of(step)} did not finish in {step.agent_timeout_sec:g} s")
        if result.status != 0:
            self.log("agent", f"[solve.sh exited with status {result.status}]\n")

    def verify(self, step: Step) -> dict[str, float]:
        """Grade the sandbox as it stands, and return the step's rewards."""
        with self.timing("verify"):
            for hook in step.verifier.collect:
                self.sandbox.exec(hook.command, user=hook.user, timeout=int(hook.timeout_sec) or None)
            if step.name is not None and not step.verifier.environment:
                artifacts.empty_folders(self.sandbox, VERIFIER_LOGS, TESTS)
                self._graded_here = True
            with self._examination(step) as examination, examination.sandbox.fetching_for("verifier"):
                return self._grade(examination, step)

    def log(self, name: str, text: str) -> None:
        """Add to one of the trial's logs: setup, agent or verifier."""
        if text:
            self.logs[name] = bounded((self.logs.get(name, "") + text).encode(errors="replace"))

    def log_notices(self) -> None:
        """For a trial that ends before its verifier's log can tell them."""
        if "verifier" not in self.logs and hasattr(self, "sandbox"):
            self.log("setup", notice_lines(self.sandbox))

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.phases[phase] = round(self.phases.get(phase, 0.0) + time.perf_counter() - began, 4)

    def close(self) -> None:
        with self.timing("stop"):
            self._held.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, environment: Environment, *, for_agent: bool) -> AbstractContextManager[Started]:
        spec = self._containers.spec(self.route, environment, self._access)
        spec = replace(spec, order=self._order, access=self._online or spec.access)
        return self._containers.start(
            self.route, self.files, environment, spec, self._layer, for_agent=for_agent
        )

    def _set_up(self, step: Step, script: str) -> None:
        # Harbor would wait for ever, which a build must not.
        seconds = self.route.task.settings.environment.build_timeout_sec
        command = f"bash {shlex.quote(script)}"
        result = self.sandbox.exec(command, user=step.agent_user, timeout=seconds, merge_output=True)
        output = bounded(result.stdout)
        self.log("setup", _heading(step) + output)
        if result.timed_out:
            raise TaskError("timeout", f"setup.sh{_of(step)} did not finish in {seconds:g} s")
        if result.status != 0:
            detail = f"setup.sh{_of(step)} exited with status {result.status}: {last_line(output)}"
            raise TaskError("setup-failed", detail)

    @contextlib.contextmanager
    def _examination(self, step: Step) -> Iterator[Examination]:
        """A separate verifier gets the agent's artifacts. One of the same image starts on its layer."""
        route, containers, environment = self.route, self._containers, step.verifier.environment
        if not (environment or (route.grading and route.grading.sealed)):
            yield Examination(route, self.sandbox)
            return
        self.log("agent", notice_lines(self.sandbox))
        with contextlib.ExitStack() as held:
            if not environment:
                yield held.enter_context(examine(containers, route, self._started))
                return
            found = artifacts.collect(
                self.sandbox, step.artifacts, held.enter_context(containers.site.temporary())
            )
            started = held.enter_context(self._start(environment, for_agent=False))
            artifacts.empty_folders(started.sandbox, VERIFIER_LOGS)
            artifacts.deliver(started.sandbox, found)
            yield held.enter_context(examine_separate(containers, route, started))

    def _grade(self, examination: Examination, step: Step) -> dict[str, float]:
        sandbox, verifier = examination.sandbox, step.verifier
        env = variables.resolve(verifier.env)
        if not examination.guards:  # a sealed verifier's folder is new
            # Harbor uses the task's own `rm`. A safer removal would hide from the audit a cheat that works.
            stale = [f"{VERIFIER_LOGS}/{name}" for name in REWARD_FILES]
            removal = sandbox.exec(
                ["rm", "-f", "--", *stale], cwd="/", user="root", timeout=verifier.timeout_sec
            )
            if removal.status != 0:
                raise TaskError(
                    "no-reward", f"cannot remove stale rewards: {last_line(bounded(removal.stderr))}"
                )
        if verifier.bundled_tests:
            sandbox.exec(["chmod", "+x", f"{TESTS}/test.sh"], cwd="/", user="root")
        else:
            sandbox.put(trial_files.tests_of(self.files, step), TESTS)

        def test(more: Mapping[str, str], seconds: float) -> ExecResult:
            script = _Script(
                f"{TESTS}/test.sh", f"{VERIFIER_LOGS}/test-stdout.txt", {**env, **more}, verifier.user
            )
            return script.run(sandbox, seconds)

        if self.route.grading:
            result, grade = examination.run(step.name, test, env, verifier.timeout_sec)
            self.grades.append(grade)
        else:
            result, grade = test({}, verifier.timeout_sec), None
        log = bounded(result.stdout)
        refusal = f"\n[the reward is 0: {grade.why}]\n" if grade and grade.refusal else ""
        self.log("verifier", _heading(step) + log + notice_lines(sandbox) + refusal)
        if grade and grade.rewards is not None:
            return dict(grade.rewards)
        if result.timed_out:
            raise TaskError("timeout", f"test.sh{_of(step)} did not finish in {verifier.timeout_sec:g} s")
        for name in REWARD_FILES:
            data = sandbox.read_file(f"{VERIFIER_LOGS}/{name}", REWARD_LIMIT + 1)
            if data is not None:
                return parse_rewards(name, data)
        ending = f"exited with status {result.status} and wrote no reward: {last_line(log)}"
        raise TaskError("no-reward", f"test.sh{_of(step)} {ending}")


@dataclass(frozen=True)
class _Script:
    """As in Harbor, its output goes to a file, which a process left in the background may keep open."""

    path: str
    log: str
    env: Mapping[str, str]
    user: str | None

    def run(self, sandbox: Sandbox, timeout: float | None) -> ExecResult:
        """The result's `stdout` is the log."""
        command, most = f"({self.path}) > {self.log} 2>&1", 2 * LOG_LIMIT
        result = sandbox.exec(command, env=self.env, user=self.user, timeout=timeout, merge_output=True)
        log = sandbox.read_file(self.log, most) or b""
        if len(log) == most:  # its end matters too
            log = sandbox.exec(
                ["cat", self.log], cwd="/", user=self.user, timeout=60, output_limit=most
            ).stdout
        return replace(result, stdout=result.stdout + log)


def _of(step: Step) -> str:
    return f" of step {step.name}" if step.name else ""


def _heading(step: Step) -> str:
    return f"[step {step.name}]\n" if step.name else ""
