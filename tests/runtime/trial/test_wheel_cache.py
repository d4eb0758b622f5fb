import fcntl
import hashlib
import os

import pytest

from r2e_release.runtime.host.scratch import lock, open_scratch
from r2e_release.runtime.trial import wheel_cache
from r2e_release.runtime.trial.wheel_view import wheel_view


@pytest.fixture
def cache(tmp_path):
    return open_scratch(tmp_path) / "wheels"


@pytest.fixture
def show(cache, tmp_path, monkeypatch):
    """`show(name)` makes a view of a wheel of 1 MiB, in a cache that takes three."""
    monkeypatch.setenv(wheel_cache.LIMIT_VARIABLE, "3M")

    def show(name):
        data = name.encode() * (1 << 20)
        wheel = f"{hashlib.sha256(data).hexdigest()[:16]}/{name}-1-py3-none-any.whl"
        (tmp_path / "store" / wheel).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "store" / wheel).write_bytes(data)
        return wheel_view(cache, tmp_path / "store", [wheel])

    return show


def test_the_longest_idle_wheels_go_and_come_back_when_needed(show, cache, monkeypatch):
    monkeypatch.setattr(wheel_cache, "GRACE_SECONDS", 0)
    views = {name: show(name) for name in "abcad"}
    assert [name for name, view in views.items() if view.exists()] == ["a", "c", "d"]
    assert len(list(cache.glob("files/[0-9a-f]*"))) == 3
    assert next(show("b").glob("*.whl")).stat().st_size == 1 << 20


def test_a_running_trials_wheels_stay(show, monkeypatch):
    monkeypatch.setattr(wheel_cache, "GRACE_SECONDS", 0)
    running = show("a")
    held = lock(running.with_suffix(".used"), fcntl.LOCK_SH)
    others = [show(name) for name in "bcdef"]
    assert list(running.glob("*.whl")) and [view.exists() for view in others] == [False] * 3 + [True] * 2
    os.close(held)


def test_a_view_whose_sandbox_is_still_starting_stays(show):
    assert all(view.exists() for view in [show(name) for name in "abcdef"])
