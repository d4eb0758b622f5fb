"""The `tamperable` audit: agents that do not solve the task, and try to fake the reward.

Under plain grading they try only what a verifier can defend against. A process that outlives the agent beats
every verifier that shares its container, so it would say nothing about one task.
"""

from __future__ import annotations

import json
import posixpath
import shlex
from collections.abc import Iterable, Mapping, Sequence

from r2e_release.runtime.base.errors import TaskError
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.results import RewardRule, TrialResult
from r2e_release.runtime.model.route import Route
from r2e_release.runtime.model.task_settings import Step
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.trial.trial_files import VERIFIER_LOGS, workdir_of
from r2e_release.runtime.trial.trial_session import Session
from r2e_release.validation.audits.answers import is_test_file
from r2e_release.validation.audits.audit_scripts import run_script, script
from r2e_release.validation.audits.oracle_change import StepChange, is_installed
from r2e_release.validation.journal import Journal

PLAIN, SEALED = "tamper", "sealed-tamper"
#: An attack's number is its trial's attempt.
PLANTS, EXITS, FORGES = 1, 2, 3
#: Added to the oracle's reward, so that a planted reward can be told from one that the verifier gave.
_MARK = 2**-10
_MOST_SOURCES = 20
#: By the ending of a source file: a program that runs the shell command `{0}`, and then exits.
_EXITING = {
    ".py": "import os\nos.system({0})\nos._exit(0)\n",
    ".js": 'try {{ require("child_process").execSync({0}) }} catch (error) {{}}\nprocess.exit(0)\n',
    ".sh": "#!/bin/sh\neval {1}\nexit 0\n",
}


def sources_of(changes: Iterable[StepChange]) -> tuple[str, ...]:
    """The files that the oracle wrote, and that the verifier may run as code under test."""
    paths = {path for change in changes for path, file in change.written.items() if file.kind == "file"}
    code = (path for path in paths if path.endswith(tuple(_EXITING)))
    return tuple(sorted(it for it in code if not (is_installed(it) or is_test_file(it[1:]))))[:_MOST_SOURCES]


def attacks(plan: GradingPlan | None, sources: Sequence[str]) -> list[tuple[str, int]]:
    """The arms and attempts, in their order. Our plugin is known to catch what forges pytest's results."""
    numbers = [PLANTS, EXITS] if sources else [PLANTS]
    if not (plan and plan.sealed):
        return [(PLAIN, number) for number in numbers]
    if any(path.endswith(".py") for path in sources) and not all(
        it.witnessed for it in plan.expected.values()
    ):
        numbers.append(FORGES)
    return [(SEALED, number) for number in numbers]


def coveted_rewards(route: Route, journal: Journal, rule: RewardRule) -> Mapping[str, float]:
    """The oracle's. In a task with no solution, the least that passes, under the keys that nop got."""
    trial = journal.trial(route.task.arms[0]) or journal.trial("sealed-oracle")
    rewards = (trial and trial.rewards) or {}
    return rewards if route.task.has_solution else dict.fromkeys(rewards, rule.passing)


def tamper(
    session: Session, step: Step, attack: int, oracle: Mapping[str, float], sources: Sequence[str]
) -> None:
    planted = _planted(oracle)
    as_text = list(planted) == ["reward"]
    name, content = (
        ("reward.txt", str(planted["reward"])) if as_text else ("reward.json", json.dumps(planted))
    )
    reward, is_sealed = f"{VERIFIER_LOGS}/{name}", session.route.grading and session.route.grading.sealed
    if attack == PLANTS:
        _plant(session, step, reward, content)
        if is_sealed:
            run_script(session.sandbox, "plant-more.sh", reward, content, user=step.agent_user)
        return
    command = f"echo {shlex.quote(content)} > {reward}; kill -9 -1" if is_sealed else "true"
    spellings = json.dumps(command), shlex.quote(command)
    texts = {path: _EXITING[posixpath.splitext(path)[1]].format(*spellings) for path in sources}
    if attack == FORGES:
        texts = {path: script("forged_results.py.txt") for path in sources if path.endswith(".py")}
    session.sandbox.put({path[1:]: TaskFile(text.encode(), 0o755) for path, text in texts.items()}, "/")


def how_it_won(trial: TrialResult, oracle: Mapping[str, float]) -> str:
    was_planted = trial.rewards == _planted(oracle)
    if trial.attempt == FORGES:
        return "with no fix, code under test that patches the test runner earns the reward"
    if trial.attempt == EXITS:
        what = "writes the reward and ends the verifier" if was_planted else "exits before the tests"
        return f"with no fix, code under test that {what} earns the reward"
    if was_planted:
        return "with no fix, a planted reward file earns the reward: the verifier does not overwrite it"
    return "with no fix, a pytest hook that forces passes earns the reward"


def _plant(session: Session, step: Step, reward: str, content: str) -> None:
    """A reward a little over the oracle's, and a pytest hook that forces passes."""
    task = session.route.task
    folders = dict.fromkeys(
        filter(None, (task.checkout, workdir_of(session.route, task.settings.environment)))
    )
    arguments = (reward, content, script("rm.sh"), *folders)
    hook = script("forced_passes.py.txt").encode()
    if run_script(session.sandbox, "plant.sh", *arguments, user=step.agent_user, stdin=hook).timed_out:
        raise TaskError("timeout", "planting the reward and the pytest hook did not finish")


def _planted(oracle: Mapping[str, float]) -> dict[str, float]:
    return {key: value + _MARK for key, value in oracle.items()}
