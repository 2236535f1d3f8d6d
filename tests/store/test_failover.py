"""The recorder finds the server that takes writes, whichever that is, directly and behind PgBouncer."""

import asyncio
import socket
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from yarl import URL

from decklog.errors import DecklogError
from decklog.sandbox import PostgresServer, free_port
from decklog.store import recorder
from decklog.store.db import postgres as postgres_module
from decklog.store.db.database import Database
from decklog.store.db.errors import DatabaseUnavailable
from tests.store.recording import reconcile, recording, stored, until
from tests.store.servers import Standby, pgbouncer, with_hosts

pytestmark = pytest.mark.usefixtures("brisk")


def has_stored(url, *names):
    try:
        return stored(url) == (list(names), list(names), [])
    except DatabaseUnavailable:  # A standby that has yet to replay the schema.
        return False


@pytest.mark.parametrize(
    ("hosts", "shown"),
    [
        ("a:5432,b:5433", "a:5432,b:5433"),
        ("a,b:5433", "a:5432,b:5433"),
        ("[::1]:5432,[fd00::2],c", "[::1]:5432,[fd00::2]:5432,c:5432"),
        ("a", "a"),
    ],
)
def test_urls_with_several_hosts_are_read_as_libpq_reads_them(hosts, shown):
    with Database(f"postgres://me:p,w%40:d@{hosts}/history?sslmode=require") as database:
        assert str(database) == f"postgresql://me:***@{shown}/history"
        options = database._postgres._options
    assert (options["password"], options["sslmode"]) == ("p,w@:d", "require")


@pytest.mark.parametrize("rest", ["a:x,b/db", "a,,b/db", "/db?host=a,b&port=1,2,3"])
def test_malformed_hosts_are_refused_without_the_password(rest):
    with pytest.raises(DecklogError, match="malformed") as refusal:
        Database(f"postgresql://me:hunter2@{rest}")
    assert "hunter2" not in str(refusal.value)


def test_host_that_is_down_is_skipped_and_a_refusal_is_reported_before_it(postgres):
    url = with_hosts(postgres.create_database(), free_port(), postgres.port)
    Database.open(url).close()
    with pytest.raises(DatabaseUnavailable, match="password authentication failed"):
        Database.open(url.replace(postgres._password, "wrong"))


@pytest.mark.parametrize(
    ("pooled", "fate"),
    [
        (True, "demoted"),
        (False, "frozen"),
        pytest.param(False, "demoted", marks=pytest.mark.long),
        pytest.param(True, "frozen", marks=pytest.mark.long),
        pytest.param(True, "killed", marks=pytest.mark.long),
    ],
)
@pytest.mark.usefixtures("postgres")  # It starts servers of its own, and so is no quick test.
async def test_recorder_follows_a_failover(bus, tmp_path, monkeypatch, pooled, fate):
    monkeypatch.setattr(recorder, "SLOW_CALL_SECONDS", 0.3)
    with ExitStack() as servers:
        old = servers.enter_context(PostgresServer(tmp_path / "old", fsync=False))
        direct = old.create_database()
        Database.open(direct).close()
        new = servers.enter_context(Standby(tmp_path / "new", old))
        ports = [servers.enter_context(pgbouncer(each)) if pooled else each.port for each in (new, old)]
        url, on_new = with_hosts(direct, *ports) + "?connect_timeout=2", with_hosts(direct, new.port)
        async with recording(bus, url) as health:
            await reconcile(bus, "a")
            await until(lambda: has_stored(on_new, "a"))
            if fate == "demoted":
                (old.process._options["cwd"] / "data/standby.signal").touch()
                await asyncio.to_thread(old.process.restart)
            else:
                old.process.pause() if fate == "frozen" else old.process.kill()
            await reconcile(bus, "b")
            await until(lambda: health.problems)
            assert fate == "frozen" or has_stored(url, "a"), "a standby still serves readers"
            await asyncio.to_thread(new.promote)
            await until(lambda: has_stored(on_new, "a", "b") and not health.problems)
        old.process.kill()


def test_name_with_several_addresses_leads_to_the_one_that_answers(postgres, monkeypatch):
    resolve = socket.getaddrinfo

    def two_addresses(host, *arguments, **options):
        names = ["127.0.0.2", "127.0.0.1"] if host == "database.test" else [host]
        return [found for name in names for found in resolve(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", two_addresses)
    with Database.open(str(URL(postgres.create_database()).with_host("database.test"))) as database:
        assert database._postgres._primary["hostaddr"] == "127.0.0.1"


def test_slow_statement_on_a_sound_server_is_left_to_finish(postgres):
    with Database.open(postgres.create_database()) as database, database.write() as tx:
        database.leave_lost_server()
        assert tx.scalar(sa.select(1)) == 1


def test_frozen_recorder_loses_its_lock_behind_pgbouncer(postgres, monkeypatch):
    with pgbouncer(postgres) as port:
        url = with_hosts(postgres.create_database(), port)
        with Database.open(url) as frozen, Database.open(url) as other, monkeypatch.context() as patched:
            patched.setattr(postgres_module, "FROZEN_SECONDS", 0.3)
            with pytest.raises(DatabaseUnavailable), frozen.write():
                patched.undo()
                with other.write() as tx:
                    assert tx.scalar(sa.text("SHOW idle_in_transaction_session_timeout")) == "2min"
                    assert tx.scalar(sa.text("SHOW jit")) == "off"
