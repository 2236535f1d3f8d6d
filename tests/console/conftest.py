import pytest

from tests.console.histories import fill
from tests.console.serving import serving


@pytest.fixture
def feeder(database):
    return fill(database)


@pytest.fixture
async def client(database, feeder):
    async with serving(database) as opened:
        yield opened
