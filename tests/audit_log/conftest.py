import pytest

from tests.store.builders import Feeder


@pytest.fixture
def feed(database):
    return Feeder(database)
