import pytest

from decklog.store import recorder
from tests.store.builders import Feeder


@pytest.fixture
def feed(database):
    return Feeder(database)


@pytest.fixture
def brisk(monkeypatch):
    for name in ("ROUND_SECONDS", "RETRY_SECONDS", "TRIM_SECONDS", "STANDBY_SECONDS", "PRUNE_SECONDS"):
        monkeypatch.setattr(recorder, name, 0.05)
    monkeypatch.setattr(recorder, "DRAIN_SECONDS", 30)
