"""Read a failed trial's logs for its cause: the failing test, the missing package, the host that it tried."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from r2e_release.runtime.base.text import decode, some
from r2e_release.runtime.model.route import HOOK
from r2e_release.runtime.model.sightings import without_sightings
from r2e_release.runtime.model.taskfiles import TaskFiles
from r2e_release.tasks.foresight import reads_ages
from r2e_release.tasks.formats import read_facts

_LINE_LIMIT = 200
_NAMES_SHOWN = 3
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
_HOST = r"([A-Za-z0-9][A-Za-z0-9.-]{0,252})"


def _patterns(*sources: str) -> tuple[re.Pattern[str], ...]:
    return tuple(re.compile(source, re.MULTILINE) for source in sources)


_HOSTS = _patterns(
    rf"Could not resolve host(?:name|:) {_HOST}",  # curl, git, ssh
    rf"(?:Temporary failure resolving|Could not resolve|Failed to resolve) '{_HOST}'",  # apt, urllib3
    rf"(?:unable to resolve host address|bad address) \W{_HOST}",  # wget
    rf"unable to look up {_HOST}",  # git://
    rf"getaddrinfo (?:ENOTFOUND|EAI_AGAIN) {_HOST}",  # node
    rf"dial tcp: lookup {_HOST}",  # go
    rf"(?:ConnectionPool\(host='|Failed to connect to |Cannot connect to host ){_HOST}",
    rf"error sending request for url \(https?://{_HOST}",  # uv, cargo
)
_OFFLINE = re.compile(r"failure in name resolution|Name or service not known|Network is unreachable")
_URL_HOST = re.compile(rf"https?://(?:[^\s/@]{{1,200}}@)?{_HOST}")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0")
_MODULES = _patterns(r"(?:ModuleNotFoundError|ImportError|python[\d.]*): No module named '?([\w.]+)")
_PROGRAMS = _patterns(r": ([\w./+-]{1,100}): (?:command )?not found$")
_PACKAGES = _patterns(
    r"No matching distribution found for (\S+)",
    r"Because ([\w.-]+) was not found in the",
    r"Unable to locate package (\S+)",
)
_FAILED_TESTS = _patterns(
    r"^(?:FAILED|ERROR) (\S+\.py(?:::\S.*?)?)(?: - .*)?$",
    r"^(\S+\.py::\S.*?) (?:FAILED|ERROR)\b",
    r"^(?:FAIL|ERROR): (\w+) \([\w.]+\)",  # unittest
    r"^\s*--- FAIL: (\S+)",  # go
    r"^test (\S+) \.\.\. FAILED",  # cargo
)
_PASSED_TESTS = _patterns(r"^PASSED (\S+\.py::\S.*)$", r"^(\S+\.py::\S.*?) PASSED\b")
_EXCEPTION = re.compile(r"^(?:E +)?((?:\w+\.)*\w*(?:Error|Exception))\b(?::.*)?$", re.MULTILINE)
_NOTHING_RAN = re.compile(r"\bno tests ran\b|\bcollected 0 items$|^Ran 0 tests\b", re.MULTILINE)
_SOLUTION_STATUS = re.compile(r"\[solve\.sh exited with status (\d+)\]$", re.MULTILINE)
_COMPLAINT = re.compile(
    r"^(?:E: |(?i:fatal|error)[: ]|npm (?:ERR!|error) |[\w.]+(?:Error|Exception): |\S+: (?i:error|fatal)\b).*"
    r"|^.*(?:: (?:command )?not found$|No such file or directory|Permission denied|Operation not permitted"
    r"|Invalid argument|syntax error|Hunk #\d+ FAILED|Segmentation fault).*",
    re.MULTILINE,
)
_READS_TAGS = re.compile(rb"\bgit\W{1,6}(?:describe|tag\W+(?:l|list|sort)\b)")
_ERREXIT = re.compile(r"^\s*set\s+(?:-\w*e|.*-o\s+errexit)|\A#!\S+\s+-\w*e", re.MULTILINE)


@dataclass(frozen=True)
class Clue:
    """`kind` is equal for tasks that fail in the same way; `text` is about this task."""

    kind: str
    text: str


@dataclass(frozen=True)
class Hints:
    """What a diagnosis needs from the task's files. The journal keeps it, so no later reader needs them."""

    expected_failures: tuple[str, ...] = ()  # R2E-Gym expects some tests to fail after the fix too
    stops_on_error: bool = False  # test.sh has `set -e`
    lacks_history: bool = False  # its checkout has only the base commit
    reads_tags: bool = False
    reads_ages: bool = False


@dataclass(frozen=True)
class Logs:
    """The output of one trial's phases, to be searched in the order given."""

    texts: Sequence[str]
    hints: Hints = field(default_factory=Hints)

    @classmethod
    def of(cls, logs: Mapping[str, str], phases: Sequence[str], hints: Hints) -> Logs:
        return cls([without_sightings(_ESCAPES.sub("", logs.get(phase, ""))) for phase in phases], hints)

    def find(self, patterns: Sequence[re.Pattern[str]]) -> list[str]:
        found = (name for text in self.texts for pattern in patterns for name in pattern.findall(text))
        return list(dict.fromkeys(found))


def read_hints(files: TaskFiles) -> Hints:
    scripts = (decode(file.data) for path, file in files.items() if path.endswith("tests/test.sh"))
    return Hints(
        read_facts(files).expected_failures,
        stops_on_error=any(_ERREXIT.search(script) for script in scripts),
        lacks_history=HOOK in files and b"\nhistory=commit\n" in files[HOOK].data,
        reads_tags=any(
            _READS_TAGS.search(file.data) for path, file in files.items() if path.endswith((".sh", ".py"))
        ),
        reads_ages=reads_ages(files),
    )


def solution_fault(log: str) -> Clue | None:
    """The first thing that went wrong in solve.sh, which may well go on after it and end with status 0."""
    log = without_sightings(_ESCAPES.sub("", log))
    status = _SOLUTION_STATUS.search(log)
    said = "\n".join(line[:1000] for line in log[: status.start() if status else None].strip().splitlines())
    complaint = _COMPLAINT.search(said)
    if not (status or complaint):
        return None
    words = one_line(complaint[0] if complaint else said.rpartition("\n")[2])
    text = f"solve.sh exited with status {status[1]}" if status else "solve.sh printed an error"
    kind = re.sub(r"^/solution/solve\.sh: (?:line )?\d+: ", "", words)
    return Clue(f"solve.sh: {_generic(kind)}", f"{text}: {words}") if words else Clue(text, text)


def find_clues(logs: Logs) -> list[Clue]:
    """The most telling first. Where there is none of a known kind, the last words."""
    clues = [*_missing(logs, _MODULES, "module"), *_failing_tests(logs), *_hosts(logs)]
    if not clues:  # scripts often try these and go on, so they explain only what nothing else does
        clues += _missing(logs, _PACKAGES, "package")
    clues += _missing(logs, _PROGRAMS, "program")
    if nothing_ran(logs):
        clues.append(Clue("no tests ran", "no tests ran"))
    return clues or list(_last_words(logs))


def nothing_ran(logs: Logs) -> bool:
    return any(_NOTHING_RAN.search(text) for text in logs.texts)


def installed_copy(log: str, repository: str) -> str | None:
    """Where a traceback passes through an installed package that has the repository's name."""
    package = re.escape(repository.rpartition("/")[2].replace("-", "_"))
    match = re.search(
        rf"\b(?:site|dist)-packages/(?:[^/\s]+\.egg/)?{package}(?=/|\.py\b)", log, re.IGNORECASE
    )
    return match[0] if match else None


def listed(names: Sequence[str]) -> str:
    return some([one_line(name) for name in names], _NAMES_SHOWN)


def one_line(text: str) -> str:
    text = " ".join(_ESCAPES.sub("", text).split())
    return text if len(text) <= _LINE_LIMIT else text[: _LINE_LIMIT - 3] + "..."


def _missing(logs: Logs, patterns: Sequence[re.Pattern[str]], what: str) -> Iterator[Clue]:
    if names := logs.find(patterns):
        yield Clue(f"missing {what} {one_line(names[0])}", f"missing {what} {listed(names)}")


def _hosts(logs: Logs) -> Iterator[Clue]:
    hosts = logs.find(_HOSTS)
    offline = [(text, found[0]) for text in logs.texts if (found := _OFFLINE.search(text))]
    if offline and not hosts:  # Python's own errors name no host, but the traceback of a download may
        text, words = offline[0]
        hosts = _URL_HOST.findall(text)[:1] if "urlopen" in text else []
        if not hosts:
            yield Clue(words, f"a lookup or a connection failed: {words}")
    if hosts := [host for host in hosts if not _LOOPBACK.fullmatch(host)]:
        yield Clue(f"tried to reach {hosts[0]}", f"tried to reach {listed(hosts)}, and trials are offline")


def _failing_tests(logs: Logs) -> Iterator[Clue]:
    def expected_to_fail(test: str) -> bool:
        return bool({test, ".".join(test.split("::")[1:])} & expected)

    expected = set(logs.hints.expected_failures)
    failed = [test for test in logs.find(_FAILED_TESTS) if not expected_to_fail(test)]
    error = _exception(logs)
    if failed and error and not expected:  # else the error may be one of those that are expected
        whose = "one of their errors is " if failed[1:] else ""
        yield Clue(f"tests fail with {error.kind}", f"failing: {listed(failed)} ({whose}{error.text})")
    elif failed:
        yield Clue("tests fail", f"failing: {listed(failed)}")
    elif passed := [test for test in logs.find(_PASSED_TESTS) if expected_to_fail(test)]:
        yield Clue("tests pass that are expected to fail", f"expected to fail, but passing: {listed(passed)}")


def _exception(logs: Logs) -> Clue | None:
    """The first that pytest reports, since later ones are often the grader's own; else the last raised."""
    for text in logs.texts:
        if errors := list(_EXCEPTION.finditer(text)):
            error = next((match for match in errors if match[0].startswith("E ")), errors[-1])
            return Clue(error[1], one_line(error[0].removeprefix("E ")))
    return None


def _last_words(logs: Logs) -> Iterator[Clue]:
    if error := _exception(logs):
        yield error
        return
    for text in logs.texts:
        if text.strip():
            words = one_line(text.strip().splitlines()[-1])
            yield Clue(_generic(words), f"last output: {words}")
            return


def _generic(words: str) -> str:
    return re.sub(r"\b(?:[0-9a-f]{7,}\b|\d+)", "N", words)
