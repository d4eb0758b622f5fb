"""Flat folders of `<task>_<sample>.json` and `<task>_<sample>_rewards.json`."""

from __future__ import annotations

import hashlib
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

from r2e_release.rollouts.conversations import holds_conversation
from r2e_release.rollouts.documents import dig, first_text, moment, objects, parse, printable
from r2e_release.rollouts.model import UNKNOWN, Damage, Rollout, Score, Scoring
from r2e_release.rollouts.policy import DAMAGED, NO_SUCH_KEY, score_flat, score_rewards
from r2e_release.rollouts.trees import File, Listing, Tree, Unreadable

# The sample is the last number, so a task id may hold underscores and end in digits.
_NAME = re.compile(r"(?P<task>[^.].*)_(?P<sample>[0-9]+)(?P<rewards>_rewards)?\.json", re.DOTALL)
_PATCH_KEYS = ("submission", "model_patch", "patch")
#: What tells a trajectory that holds no conversation.
_TRAJECTORY_KEYS = (*_PATCH_KEYS, "exit_status", "trajectory_format", "rollout_details", "response_length")


@dataclass(frozen=True, slots=True)
class _Part:
    """One of a rollout's two files."""

    file: File
    digest: bytes
    fault: str | None
    model: str | None = None
    time: float | None = None
    score: Score | None = None
    # a trajectory
    is_foreign: bool = False  # whole JSON with no sign of a rollout
    harness: str | None = None
    harness_version: str | None = None
    exit_status: str | None = None
    has_patch: bool | None = None


_Pair = tuple[_Part | None, _Part | None]


class FlatRollouts:
    """Collects the files, and hands back each rollout once."""

    def __init__(self, scoring: Scoring, zone: tzinfo | None) -> None:
        self.seen = 0
        self.other_keys: set[str] = set()
        self._scoring = scoring
        self._zone = zone
        #: By task, sample and checkpoint: what each folder holds under that name.
        self._copies: defaultdict[tuple[str, int, str | None], list[_Pair]] = defaultdict(list)
        self._places: dict[tuple[Tree, str], int] = {}

    def add(self, tree: Tree, folder: str, listing: Listing, model: str | None) -> Iterator[None]:
        """Take the folder's rollouts, with a pause after each."""
        names: defaultdict[tuple[str, str], dict[bool, File]] = defaultdict(dict)
        for match in filter(None, map(_NAME.fullmatch, listing.files)):
            file = File(tree, posixpath.join(folder, match[0]))
            names[match["task"], match["sample"]][bool(match["rewards"])] = file
        self._places[tree, folder] = len(self._places)
        for (task, sample), files in names.items():
            trajectory = self._trajectory(files[False]) if False in files else None
            rewards = self._rewards(files[True]) if True in files else None
            self._copies[sys.intern(printable(task)), int(sample), model].append((trajectory, rewards))
            self.seen += 1
            yield

    def _trajectory(self, file: File) -> _Part:
        digest, document, fault = _load(file)
        is_foreign = fault is None and not holds_conversation(document)
        if fault is None and not isinstance(document, dict | list):
            fault = "unexpected content: neither an object nor a list of messages"
        if not isinstance(document, dict):
            return _Part(file, digest, fault, is_foreign=is_foreign)
        info = document["info"] if isinstance(document.get("info"), dict) else document
        patches = [info[key] for key in _PATCH_KEYS if key in info]
        last = (objects(document.get("messages")) or objects(document.get("steps")) or [{}])[-1]
        times = (*map(document.get, ("finished_at", "timestamp")), dig(last, "extra", "timestamp"))
        recorded = (moment(time, self._zone) for time in (*times, last.get("timestamp")))
        is_mini = "mini_version" in info or "mini-swe-agent" in str(document.get("trajectory_format"))
        return _Part(
            file,
            digest,
            fault,
            model=_shared(
                *map(document.get, ("model", "model_name", "model_name_or_path")),
                dig(document, "agent", "model_name"),
                dig(info, "config", "model", "model_name"),
            ),
            time=next(filter(None, recorded), None),
            score=self._inline_score(document),
            is_foreign=is_foreign and not any(key in info or key in document for key in _TRAJECTORY_KEYS),
            harness=_shared(
                document.get("harness"), dig(document, "agent", "name"), is_mini and "mini-swe-agent"
            ),
            harness_version=_shared(
                document.get("harness_version"), dig(document, "agent", "version"), info.get("mini_version")
            ),
            exit_status=_shared(info.get("exit_status"), info.get("status")),
            has_patch=any(isinstance(patch, str) and patch.strip() for patch in patches) if patches else None,
        )

    def _rewards(self, file: File) -> _Part:
        digest, document, fault = _load(file)
        return _Part(file, digest, fault, score=self._score(document))

    def _score(self, rewards: Any) -> Score | None:
        score = score_rewards(rewards, self._scoring)
        if score and score.cause == NO_SUCH_KEY:
            self.other_keys.update(rewards)
        return score

    def _inline_score(self, trajectory: dict[str, Any]) -> Score | None:
        """A slime sample holds its own `reward`: a number, or an object like a rewards file."""
        score = score_rewards(trajectory, self._scoring)
        if (score is None or score.reward is None) and isinstance(trajectory.get("reward"), dict):
            return self._score(trajectory["reward"])
        return None if score and score.cause == NO_SUCH_KEY else score

    def drop_strays(self) -> list[File]:
        """Forget and return the files that only have a rollout's name, such as trainer_state_100.json.

        A trajectory of an unknown form stays if anything else shows that its task is one.
        """
        tasks = {
            task_id
            for (task_id, _, _), copies in self._copies.items()
            if any(rewards or (trajectory and not trajectory.is_foreign) for trajectory, rewards in copies)
        }
        keys = [key for key in self._copies if key[0] not in tasks]
        strays = [part.file for key in keys for part, _ in self._copies.pop(key) if part]
        self.seen -= len(strays)
        return strays

    def distinct(self) -> Iterator[tuple[Rollout, tuple[Damage, ...]]]:
        """In order of attempt: by folder as the inputs were named, then by sample.

        A restarted run uses sample numbers again, so a name alone does not make two rollouts one.
        """
        found = []
        for (task_id, sample, model), copies in self._copies.items():
            for pair in _distinct(copies):
                rollout, damage = _rollout(task_id, sample, model, pair)
                place = self._places[rollout.files[0].tree, rollout.files[0].folder]
                found.append((place, task_id, sample, rollout, damage))
        found.sort(key=lambda row: row[:3])
        return ((rollout, damage) for *_, rollout, damage in found)


def _shared(*values: Any) -> str | None:
    text = first_text(*values)
    return text and sys.intern(text)


def _load(file: File) -> tuple[bytes, Any, str | None]:
    data = b""
    try:
        data = file.read()
        document, fault = parse(data, object), None
    except Unreadable as error:
        document, fault = None, str(error)
    return hashlib.sha256(data).digest(), document, fault


def _distinct(copies: list[_Pair]) -> list[_Pair]:
    """Drop each copy that another holds all of, then join a lone trajectory to a lone rewards file."""
    if len(copies) == 1:
        return copies
    kept: list[_Pair] = []
    for copy in sorted(copies, key=lambda pair: sum(2 if not part else bool(part.fault) for part in pair)):
        if not any(_repeats(other, copy) for other in kept):
            kept.append(copy)
    ungraded = [pair for pair in kept if pair[1] is None]
    orphans = [pair for pair in kept if pair[0] is None]
    if len(ungraded) == len(orphans) == 1:
        return [*(pair for pair in kept if all(pair)), (ungraded[0][0], orphans[0][1])]
    return kept


def _repeats(whole: _Pair, copy: _Pair) -> bool:
    same = bool(whole[0] and copy[0] and not copy[0].fault and whole[0].digest == copy[0].digest)
    return _holds(whole[0], copy[0], same) and _holds(whole[1], copy[1], same)


def _holds(whole: _Part | None, part: _Part | None, same_trajectory: bool) -> bool:
    """Whether `part` is `whole`, or a copy of it that was cut short.

    All attempts at a task begin alike, so a short beginning alone does not show a copy.
    """
    if part is None or whole is None:
        return part is None
    if part.digest == whole.digest:
        return True
    if not part.fault:
        return False
    try:
        data, beginning = whole.file.read(), part.file.read()
    except Unreadable:
        return False
    return data.startswith(beginning) and (same_trajectory or len(beginning) >= max(1, len(data) // 2))


def _rollout(task_id: str, sample: int, model: str | None, pair: _Pair) -> tuple[Rollout, tuple[Damage, ...]]:
    parts = [part for part in pair if part]
    first = parts[0]
    damage = tuple(Damage.of(part.file, part.fault) for part in parts if part.fault)
    digest = hashlib.sha256(b"".join(part.digest for part in parts) + (model or "").encode()).hexdigest()
    rollout = Rollout(
        rollout_id=f"{task_id}_{sample}-{digest[:12]}",
        task_id=task_id,
        score=DAMAGED if damage else score_flat(parts[-1].score, first.exit_status, first.has_patch),
        layout="flat",
        files=tuple(part.file for part in parts),
        harness=first.harness or UNKNOWN,
        harness_version=first.harness_version,
        model=model or first.model,
        finished=first.time or first.file.modified(),
        finished_by_file=first.time is None,
    )
    return rollout, damage
