"""A verifier's run under a route's grading plan, in validation and under Harbor alike."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.grading.grade import Grade, Refusal
from r2e_release.runtime.grading.guards import Guards, has_test_name
from r2e_release.runtime.grading.live_folders import live_folders
from r2e_release.runtime.grading.proof import possible_reports, read_proof, shortfall
from r2e_release.runtime.grading.screen import Screened, screen
from r2e_release.runtime.grading.witness import Testimony, Witness
from r2e_release.runtime.layers.changes import Change
from r2e_release.runtime.model.grading_plan import Expectation
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.sandbox_spec import ExecResult
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.sandbox import Sandbox
from r2e_release.runtime.trial.rewards import REWARD_FILES, REWARD_LIMIT, parse_rewards
from r2e_release.runtime.trial.route_sandboxes import Containers, Started
from r2e_release.runtime.trial.trial_files import VERIFIER_LOGS
from r2e_release.runtime.trial.variables import quick_pip

#: Runs the verifier's script with further variables and a time limit.
Script = Callable[[Mapping[str, str], float], ExecResult]
_NOT_RUN = ExecResult(0, b"", b"")


@dataclasses.dataclass(frozen=True)
class Examination:
    """`sandbox` is the verifier's. Put the tests there, then call `run`."""

    route: Route
    sandbox: Sandbox
    screened: Screened = dataclasses.field(default_factory=lambda: Screened(Change({})))
    guards: Guards | None = None  # None under plain grading
    witness: Witness | None = None  # its files are in the sandbox
    neighbour: Sandbox | None = None  # the agent's, where they share folders

    def run(
        self, step: str | None, script: Script, env: Mapping[str, str], seconds: float
    ) -> tuple[ExecResult, Grade]:
        """`env` are the verifier's own variables, and `seconds` its own limit."""
        plan, sandbox, witness = self.route.grading, self.sandbox, self.witness
        assert plan
        known = plan.expected.get(step or "")  # None while validation learns it
        expected = known or Expectation()
        if self.screened.wreck:
            return _NOT_RUN, _refused(Grade(self.screened), expected, "wrecked", self.screened.wreck)
        for watched in () if known else filter(None, (sandbox, self.neighbour)):
            watched.mark()
        limit = min(seconds, expected.timeout_sec or seconds)
        own = {**sandbox.spec.variables, **env}
        more = quick_pip(self.route, own) if plan.sealed else {}
        result = script(more | (witness.variables(own) if witness else {}), limit)
        if result.timed_out and (plan.sealed or limit < seconds):
            why = f"the verifier did not finish in {limit:.0f} s"
            return result, _refused(Grade(self.screened), expected, "timeout", why)
        reports = expected.reports if known else possible_reports(sandbox.changes())
        proof = read_proof(sandbox, reports, witness.testimony(sandbox) if witness else Testimony())
        shared = self.neighbour.changes().added if self.neighbour and not known else ()
        grade = Grade(self.screened, proof=proof, exposed=any(map(_is_verifiers, shared)))
        if not plan.sealed:
            return result, grade
        try:
            name, claimed = _read_rewards(sandbox, expected.reward_file if known else REWARD_FILES[0])
        except TaskError as error:
            return result, _refused(grade, expected, "no-reward", error.detail)
        grade = dataclasses.replace(grade, rewards=claimed, claimed=claimed, reward_file=name)
        if proof.testimony.forgery:
            return result, _refused(grade, expected, "forged", proof.testimony.forgery)
        # A reward for part of the work is the task's own judgement of tests that fail.
        if plan.rule.passes(claimed) and (missing := shortfall(proof, expected)):
            return result, _refused(grade, expected, "missing-tests", missing)
        return result, grade


@contextlib.contextmanager
def examine(containers: Containers, route: Route, started: Started) -> Iterator[Examination]:
    """For a route with a plan. `started` is the agent's sandbox, which goes on running."""
    plan, agent = route.grading, started.sandbox
    assert plan
    if not plan.sealed:
        yield Examination(route, agent)
        return
    with contextlib.ExitStack() as held:
        guards = held.enter_context(_guards(containers, route, started))
        change = agent.changes(whole=True)
        screened = screen(agent, change, guards)
        layer = held.enter_context(containers.site.temporary()) / "change"
        agent.lend_change(Change({}) if screened.wreck else screened.kept, layer)
        private = [*plan.hidden, *(mount.target for mount in agent.spec.mounts)]
        private += () if plan.shares_workdir else (agent.spec.workdir, "/tmp")
        in_memory = (it.target for it in agent.spec.fittings.tmpfs)
        folders = live_folders(change, guards, private, in_memory) if plan.level == "shared" else []
        beside = agent if plan.level in ("connected", "shared") else None
        witness = Witness() if plan.witness else None

        def start(layers: tuple[Path, ...], files: Mapping[str, TaskFile]) -> Sandbox:
            files = {**files, **_files_of(witness, guards)}
            return containers.start_verifier(started, layers, files, beside, folders if layers else ())

        try:
            sandbox = start((layer,), {**screened.mended, **_own_hosts(route, agent, screened)})
        except (InfrastructureError, OSError):
            # The change is to blame only if a start works without it, and then fails with it once more.
            sandbox = held.enter_context(start((), {}))
            try:
                sandbox = start((layer,), screened.mended)
            except (InfrastructureError, OSError) as error:
                screened = dataclasses.replace(screened, wreck=f"no sandbox starts with its change: {error}")
        held.enter_context(sandbox)
        yield Examination(route, sandbox, screened, guards, witness, agent if folders else None)


@contextlib.contextmanager
def examine_separate(containers: Containers, route: Route, started: Started) -> Iterator[Examination]:
    """`started` is the task's own container for its verifier, with the agent's artifacts in place."""
    sandbox = started.sandbox
    if not (route.grading and route.grading.sealed):
        yield Examination(route, sandbox)
        return
    with _guards(containers, route, started) as guards:
        screened = screen(sandbox, sandbox.changes(whole=True), guards)
        # The artifacts under /logs are what such a verifier is meant to read.
        foreign = tuple(it for it in screened.left_out if it.guard.kind not in ("logs", "reward", "cache"))
        paths = [it.path for it in foreign]
        if paths:
            names = b"".join(f"/{path}\0".encode(errors="surrogateescape") for path in paths)
            sandbox.exec(["xargs", "-0", "rm", "-rf", "--"], cwd="/", user="root", stdin=names, timeout=300)
        given = {path: file for path in paths if (file := guards.clean.file(path))}
        witness = Witness() if route.grading.witness else None
        if files := {**given, **screened.mended, **_files_of(witness, guards)}:
            sandbox.put(files, "/")
        yield Examination(route, sandbox, dataclasses.replace(screened, left_out=foreign), guards, witness)


@contextlib.contextmanager
def _guards(containers: Containers, route: Route, started: Started) -> Iterator[Guards]:
    assert route.grading
    spec = started.clean
    with containers.site.stack(spec.image, spec.layers) as clean:
        yield Guards(route.grading, clean, spec.variables, spec.workdir, route.task.checkout)


def _files_of(witness: Witness | None, guards: Guards) -> dict[str, TaskFile]:
    return witness.files(guards.clean, guards.programs) if witness else {}


def _own_hosts(route: Route, agent: Sandbox, screened: Screened) -> dict[str, TaskFile]:
    """/etc/hosts is a mount, so no change holds it. Terminal tasks edit it, and relays are named in it."""
    if screened.wreck or (route.task.checkout and not any(it.is_named for it in agent.spec.access.relays)):
        return {}
    hosts = agent.read_file("/etc/hosts", 1 << 20)
    return {"etc/hosts": TaskFile(hosts)} if hosts else {}


def _read_rewards(sandbox: Sandbox, first: str) -> tuple[str, dict[str, float]]:
    """The file that the verifier wrote for the oracle wins, since code under test could plant the other."""
    for name in sorted(REWARD_FILES, key=lambda name: name != first):
        data = sandbox.read_file(f"{VERIFIER_LOGS}/{name}", REWARD_LIMIT + 1)
        if data is not None:
            return name, parse_rewards(name, data)
    raise TaskError("no-reward", "the verifier wrote no reward")


def _refused(grade: Grade, expected: Expectation, refusal: Refusal, why: str) -> Grade:
    claimed = grade.claimed or dict.fromkeys(expected.reward_keys, 0.0)
    rewards = {key: min(value, 0.0) for key, value in claimed.items()}
    return dataclasses.replace(grade, rewards=rewards, refusal=refusal, why=why)


def _is_verifiers(path: str) -> bool:
    return has_test_name(path) or bool(re.search(r"-packages/|node_modules/", path))
