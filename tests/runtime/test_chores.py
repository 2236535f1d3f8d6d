import random

import pytest

from decklog.loop import chores
from decklog.loop.chores import in_step


@pytest.fixture
def pause_at(monkeypatch):
    def pause(now, seconds):
        with monkeypatch.context() as patch:
            patch.setattr(chores.time, "monotonic", lambda: now)
            return in_step(seconds)

    return pause


@pytest.mark.parametrize("seconds", [0.25, 0.5, 1, 2])
def test_chores_of_any_period_end_on_shared_moments_and_are_never_late(pause_at, seconds):
    chance = random.Random(0)
    for now in (chance.uniform(0, 10**7) for _ in range(500)):
        pause = pause_at(now, seconds)
        assert max(seconds - 0.5, 0) < pause <= seconds + 0.005
        quarters = (now + pause) * 4
        assert quarters == pytest.approx(round(quarters), abs=1e-6)


@pytest.mark.parametrize("off_by", [-0.001, 0, 0.02])
def test_a_chore_that_wakes_a_little_early_or_late_keeps_its_period(pause_at, off_by):
    assert pause_at(1000 + off_by, 0.5) == pytest.approx(0.5 - off_by)
