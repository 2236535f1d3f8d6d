"""Real servers for the tests. Each starts on first use; one that cannot start fails the test.

`control_plane`, which all tests share, is the plugin's. A test that breaks its cluster starts its own.
"""

import gc
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from decklog.bus import Bus, NatsOptions
from decklog.sandbox import ControlPlane, NatsServer, PostgresServer
from decklog.store.db.database import Database
from decklog.testing import Cluster, Rig
from tests import compiled_sql, scheduling
from tests.replaying import Replays

_replays = Replays()


def pytest_configure():
    # Memory is spent to save the CPU that collecting garbage takes, here and in the servers written in Go.
    gc.set_threshold(50_000)
    os.environ.setdefault("GOGC", "400")
    os.environ.setdefault("GOMAXPROCS", "1")  # The cores are full, and idle Go threads would spin on them.
    compiled_sql.share()


def pytest_collection_finish():
    gc.freeze()  # The modules and the tests stay to the end, so no collection needs to walk them.


def pytest_xdist_auto_num_workers(config):
    return scheduling.process_count(config)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(scheduling.batch_of(item)[1]))
        if scheduling.is_quick(item):
            item.add_marker(pytest.mark.quick)
    yield
    if hasattr(config, "workerinput"):
        items.sort(key=scheduling.batch_of)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Replay what a test reconciled once its fixtures have ended, so that it cannot see the replay."""
    try:
        return (yield)
    finally:
        _replays.check_new()


@pytest.fixture(scope="session", autouse=True)
def replay_needs_no_server():
    """This fixture is the first to start, so it ends after every server has stopped."""
    yield
    _replays.check_new()
    _replays.check_samples()


@pytest.fixture(autouse=True)
def usual_log_levels():
    """A command that an earlier test ran in this process, such as `replay`, may have silenced a logger."""
    for name in ("decklog", "decklog.controller"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def open_rig(control_plane):
    """`with open_rig(controller, crds=..., env=...) as rig`: a Rig on the shared cluster, or on `plane`.

    Its reconciles are replayed after each test, unless `replayed` is false.
    """

    @contextmanager
    def opened(*controllers, plane=control_plane, replayed=True, **options):
        rig = Rig(plane, *controllers, **options)
        if replayed:
            _replays.follow(rig)
        try:
            with rig:
                yield rig
        finally:
            _replays.finish(rig)

    return opened


@pytest.fixture(scope="session")
def cluster(control_plane):
    """The administrator's access to the shared cluster."""
    with Cluster(control_plane.kubeconfig) as opened:
        yield opened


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


@pytest.fixture
async def bus(nats_server):
    async with Bus.open(NatsOptions(nats_server.url), "default") as opened:
        yield opened


@pytest.fixture(scope="session")
def copy_of_migrated(postgres):
    """Makes a PostgreSQL database that is set up already, which takes a quarter of the time of migrating."""
    Database.open(migrated := postgres.create_database()).close()
    server, _, template = migrated.rpartition("/")

    def copy():
        name = f"decklog_{secrets.token_hex(6)}"
        postgres._execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return f"{server}/{name}"

    return copy


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[str]:
    """A database with no history, and with no tables unless the test also has `database`.

    The test runs once for each engine.
    """
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'history.db'}"
        return
    server: PostgresServer = request.getfixturevalue("postgres")
    wants_tables = "database" in request.fixturenames
    url = request.getfixturevalue("copy_of_migrated")() if wants_tables else server.create_database()
    yield url
    server.drop_database(url)


@pytest.fixture
def database(database_url):
    with Database.open(database_url) as opened:
        yield opened
