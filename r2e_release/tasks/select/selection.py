"""Choose the buffer, run the static checks on it, and later draw the subsets from what was retained."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from r2e_release.runtime.base.errors import GateError, TaskError
from r2e_release.runtime.base.idlists import composed
from r2e_release.runtime.base.text import counted
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.tasks.decision import Decision
from r2e_release.tasks.formats.setup_commands import github_name
from r2e_release.tasks.formats.task_reader import read_repository, read_task
from r2e_release.tasks.patch import user_script
from r2e_release.tasks.select import strata
from r2e_release.tasks.source_options import SelectOptions, SourcePin
from r2e_release.tasks.sources.clashes import clash_warning
from r2e_release.tasks.sources.source import Source
from r2e_release.tasks.task import Change

#: Gets each task of the buffer once: its id, its files and what `patch.script` changed in them.
#: It raises `TaskError` to exclude the task.
Check = Callable[[str, TaskFiles, tuple[Change, ...]], object]
#: Gives a task's repository.
Stratum = Callable[[TaskFiles], str | None]


@dataclass(frozen=True)
class Selection:
    pin: SourcePin
    decisions: tuple[Decision, ...]  # one for every id, sorted
    warnings: tuple[str, ...] = ()


class _Filters:
    """The parts of `select` that rule a task out before the draw."""

    def __init__(self, options: SelectOptions) -> None:
        self._only = None if options.only is None else frozenset(map(composed, options.only))
        self._except = frozenset(map(composed, options.except_))
        self._excluded = {
            (github_name(name) or name).strip().rstrip("/").removesuffix(".git").lower(): name
            for name in options.exclude_repositories
        }

    def decide(self, task_id: str, repository: str | None) -> Decision:
        if self._excluded.keys() & _names(repository):
            return Decision(
                task_id, repository, "not-selected", "repository-excluded", "select.exclude_repositories"
            )
        if composed(task_id) in self._except:
            return Decision(task_id, repository, "not-selected", "outside-buffer", "listed in select.except")
        if self._only is not None and composed(task_id) not in self._only:
            return Decision(
                task_id, repository, "not-selected", "outside-buffer", "not listed in select.only"
            )
        return Decision(task_id, repository, "selected")

    def warnings(self, decisions: Collection[Decision]) -> Iterator[str]:
        """A name that matches nothing is probably mistyped."""
        names = set().union(*map(_names, {decision.repository for decision in decisions}))
        for key, name in self._excluded.items():
            if key not in names:
                yield f"select.exclude_repositories: no task is from {name}"
        ids = {composed(decision.task_id) for decision in decisions}
        for key, listed in (("only", self._only or frozenset()), ("except", self._except)):
            if unknown := sorted(listed - ids):
                examples = ", ".join(map(repr, unknown[:3]))
                yield f"select.{key}: the source lacks {len(unknown)} of {len(listed)} ids: {examples}"


def plan_selection(
    source: Source,
    options: SelectOptions,
    check: Check = lambda task_id, files, _: read_task(task_id, files),
    on_checks: Callable[[], object] = lambda: None,
    script: user_script.UserScript | None = None,
    stratum: Stratum = read_repository,
) -> Selection:
    """Decide every task as far as its files alone allow. `on_checks` is called before the first `check`.

    The buffer is drawn before the checks, so that mending one task never changes which others are in it.
    """
    filters = _Filters(options)

    def checked(decision: Decision, files: TaskFiles | TaskError) -> Decision:
        changes: tuple[Change, ...] = ()
        try:
            if isinstance(files, TaskError):
                raise files
            if script:  # it may name another repository, or mend the files that name one
                files, changes = script.apply(decision.task_id, files)
                decision = filters.decide(decision.task_id, stratum(files))
            if decision.decision == "selected":
                check(decision.task_id, files, changes)
        except TaskError as error:
            return _excluded(decision, error)
        return decision

    decisions: dict[str, Decision] = {}
    digests = []
    copies: Counter[str] = Counter()
    if options.buffer is None:
        on_checks()
    for task_id, files in source.read():
        digests.append(fingerprint(task_id, files))
        decision = _first_look(task_id, files, filters, stratum, may_be_mended=script is not None)
        if decision.decision == "selected" and options.buffer is None:
            decision = checked(decision, files)  # nothing will be drawn, so one pass is enough
        if task_id in decisions:
            copies[task_id] += 1
            decision = _duplicate(decisions[task_id], decision, copies[task_id] + 1)
        decisions[task_id] = decision
    if not decisions:
        raise source.empty()
    warnings = list(filters.warnings(decisions.values()))
    if copies:
        warnings.append(clash_warning(source, sorted(copies)))
    if options.buffer is not None:
        buffer = _draw_buffer(decisions, options, options.buffer)
        if len(buffer) < options.buffer:
            warnings.append(
                f"select.buffer is {options.buffer}, but only {counted(len(buffer), 'task')} can go in it"
            )
        on_checks()
        gone = dict.fromkeys(buffer, TaskError("invalid-task", "it left the source after it was selected"))
        for task_id, files in source.read(buffer):
            gone.pop(task_id, None)
            decisions[task_id] = checked(decisions[task_id], files)
        decisions |= {task_id: _excluded(decisions[task_id], error) for task_id, error in gone.items()}
    if failed := [item for item in decisions.values() if item.detail.startswith(user_script.NAME)]:
        warnings.append(f"{failed[0].task_id}: {failed[0].detail} (tasks that it failed on: {len(failed):,})")
    sha256 = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
    pin = replace(source.pin, sha256=sha256, patch_script=script.sha256 if script else None)
    return Selection(pin, tuple(decisions[task_id] for task_id in sorted(decisions)), tuple(warnings))


def draw_subsets(retained: Sequence[Decision], options: SelectOptions) -> dict[str, tuple[str, ...]]:
    """Disjoint, stratified subsets. Raises `GateError` if they need more tasks than there are."""
    total = sum(options.subsets.values())
    if total > len(retained):
        raise GateError(
            f"select.subsets need {total} tasks, but only {len(retained)} were retained",
            hint="Make the subsets smaller, or select.buffer larger.",
        )
    queues = strata.stratify(((item.task_id, item.repository) for item in retained), options.seed)
    # All are drawn at once and then dealt out, so that the first can't use up a small repository.
    left = strata.shares(
        {name: len(ids) for name, ids in queues.items()}, total, options.strategy, options.seed
    )
    subsets = {}
    for subset, size in sorted(options.subsets.items()):
        ids: list[str] = []
        for name, share in strata.shares(left, size, "proportional", options.seed).items():
            ids += queues[name][left[name] - share : left[name]]
            left[name] -= share
        subsets[subset] = tuple(sorted(ids))
    return {subset: subsets[subset] for subset in options.subsets}


def _names(repository: str | None) -> set[str]:
    return {repository.lower(), repository.lower().partition("/")[2]} if repository else set()


def fingerprint(task_id: str, files: TaskFiles | TaskError) -> bytes:
    digest = hashlib.sha256(f"{task_id}\0".encode())
    for path, file in () if isinstance(files, TaskError) else sorted(files.items()):
        digest.update(f"{path}\0{file.kind} {file.mode} {len(file.data)}\0".encode())
        digest.update(file.data)
    return digest.digest()


def _excluded(decision: Decision, error: TaskError) -> Decision:
    return replace(decision, decision="excluded", reason=error.reason, detail=error.detail)


def _first_look(
    task_id: str, files: TaskFiles | TaskError, filters: _Filters, stratum: Stratum, *, may_be_mended: bool
) -> Decision:
    """A task whose repository cannot be read is excluded before the draw, so it takes no buffer place."""
    try:
        if isinstance(files, TaskError):
            raise files
        return filters.decide(task_id, stratum(files))
    except TaskError as error:
        decision = filters.decide(task_id, None)
        if may_be_mended and error is not files:
            return decision
        return _excluded(decision, error) if decision.decision == "selected" else decision


def _duplicate(first: Decision, second: Decision, count: int) -> Decision:
    repository = first.repository if first.repository == second.repository else None
    detail = (
        f"{count} tasks have this id (duplicates): give each source or group a `prefix`, or keep only one"
    )
    return Decision(first.task_id, repository, "excluded", "invalid-task", detail)


def _draw_buffer(decisions: dict[str, Decision], options: SelectOptions, size: int) -> set[str]:
    """The buffer's ids. The decisions of the candidates that it leaves out are changed to say so."""
    candidates = (
        (item.task_id, item.repository) for item in decisions.values() if item.decision == "selected"
    )
    queues = strata.stratify(candidates, options.seed)
    shares = strata.shares(
        {name: len(ids) for name, ids in queues.items()}, size, options.strategy, options.seed
    )
    for name, ids in queues.items():
        detail = f"the buffer takes {shares[name]} of the {len(ids)} tasks in its stratum"
        for task_id in ids[shares[name] :]:
            decisions[task_id] = Decision(
                task_id, decisions[task_id].repository, "not-selected", "outside-buffer", detail
            )
    return {task_id for name, ids in queues.items() for task_id in ids[: shares[name]]}
