import pytest

from tests.replay.stored import Recorder


@pytest.fixture
def recorder(database):
    return Recorder(database)
