"""Real servers for the tests. Each starts on first use; one that cannot start fails the test."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from decklog.sandbox import ControlPlane, NatsServer, PostgresServer


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    """The cluster that all tests share. A test that breaks its cluster starts its own."""
    with ControlPlane(tmp_path_factory.mktemp("cluster"), controller_manager=True, audit_log=True) as plane:
        yield plane


@pytest.fixture(scope="session")
def remote_control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    """A second cluster, with no controller manager, for controllers that span two."""
    with ControlPlane(tmp_path_factory.mktemp("remote-cluster"), audit_log=True) as plane:
        yield plane


@pytest.fixture(scope="session")
def postgres(tmp_path_factory: pytest.TempPathFactory) -> Iterator[PostgresServer]:
    with PostgresServer(tmp_path_factory.mktemp("postgres"), fsync=False) as server:
        yield server


@pytest.fixture
def nats_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[NatsServer]:
    """An empty broker for this test alone."""
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[str]:
    """An empty database. The test runs once for each engine."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'history.db'}"
        return
    server: PostgresServer = request.getfixturevalue("postgres")
    url = server.create_database()
    yield url
    server.drop_database(url)
