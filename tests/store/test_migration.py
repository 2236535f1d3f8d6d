"""A database of release 0.1 is migrated, and its old rows then get the true answers.

`format-1/secrets.sql` is what that release's `decklog run` stored. Its controller made a Secret and a
ConfigMap with a generated name, and rotated the Secret. Someone else then edited the Secret.
"""

import contextlib
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from click.testing import CliRunner

from decklog import migrations
from decklog.cli.main import decklog
from decklog.data.objects import Item, Kind
from decklog.errors import DecklogError
from decklog.store.db.database import Database
from decklog.store.query import events, gaps
from decklog.store.query.events import EventFilter
from tests.store.builders import Feeder

DUMP = Path(__file__).with_name("format-1") / "secrets.sql"
MADE, ROTATED = "05d1300290e6d909f443", "25efff1b8dd36f2e9b4e"
SECRET = Kind("", "v1", "Secret", "secrets")


@pytest.fixture
def old_url(database_url, tmp_path):
    """The dump, in either engine, with a view of a user's own on top of ours."""
    sqlite = database_url.startswith("sqlite")
    path = tmp_path / ("history.db" if sqlite else "dump.db")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(DUMP.read_text())
    with Database(database_url) as database, database._begin(write=True) as target:
        if not sqlite:
            command.upgrade(migrations.configure(target), "0001")
            _copy_rows(path, target)
        target.exec_driver_sql(
            "CREATE VIEW written AS SELECT reconcile, verb, kind, name FROM decklog_writes"
        )
    return database_url


def _copy_rows(path, target):
    engine, tables = sa.create_engine(f"sqlite:///{path}"), sa.MetaData()
    with engine.connect() as source:
        tables.reflect(target, only=lambda name, _: name != "schema_version")
        for table in tables.sorted_tables:
            if rows := [row._asdict() for row in source.execute(table.select())]:
                target.execute(table.insert(), rows)
    engine.dispose()


def run(url, *arguments):
    return CliRunner().invoke(decklog, arguments, env={"DECKLOG_DATABASE_URL": url}, catch_exceptions=False)


def test_old_writes_to_secrets_and_generated_names_get_their_reconciles(old_url):
    if not old_url.startswith("sqlite"):  # Other recorders may share it, so its owner says when.
        with pytest.raises(DecklogError, match="db upgrade"):
            run(old_url, "history")
        assert "upgraded from 0001" in run(old_url, "db", "upgrade").stdout

    def authors(target):
        times = [event["at"] for event in json.loads(run(old_url, "events", target, "-o", "json").stdout)]
        chains = [json.loads(run(old_url, "why", target, "--at", at, "-o", "json").stdout) for at in times]
        return [(chain["steps"][0]["reconcile"] or {}).get("id", chain["origin"]) for chain in chains]

    assert authors("secret/a") == [MADE, ROTATED, "outside"]
    assert authors("cm/ticket-fcqh6") == [MADE]
    assert "values are not recorded" in run(old_url, "why", "secret/a", "data.token").stdout
    with Database.open(old_url) as database, database.read() as tx:
        assert sorted(tx.rows(sa.text("SELECT * FROM written"))) == [
            (MADE, "apply", "Secret", "a"),
            (MADE, "create", "ConfigMap", "ticket-fcqh6"),
            (ROTATED, "apply", "Secret", "a"),
        ]
        assert tx.rows(sa.text("SELECT controller_version FROM decklog_reconciles")) == [(None,)] * 3


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_migration_waits_for_the_write_of_a_recorder_that_still_runs(old_url):
    waiting = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'clusters'::regclass")
    with Database(old_url) as recorder, Database(old_url) as migrator, ThreadPoolExecutor() as pool:
        with recorder._begin(write=True) as writing:
            writing.exec_driver_sql("SELECT name FROM clusters FOR UPDATE")
            upgrade = pool.submit(migrator.upgrade)
            while not (upgrade.done() or writing.scalar(waiting)):
                time.sleep(0.05)
            writing.exec_driver_sql("UPDATE feeds SET seen_at = seen_at")
        assert upgrade.result() == "0001"


def test_storing_more_of_an_unchanged_secret_is_neither_a_change_nor_a_gap(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.executescript(DUMP.read_text())
    with Database.open(url := f"sqlite:///{tmp_path / 'history.db'}") as database:
        before = run(url, "why", "secret/a").output
        last, change = list(events.stream(database, EventFilter(kinds=(("", "Secret"),))))[-1]
        secret = json.loads(change.item.body)
        secret["metadata"]["managedFields"] = [{"manager": "dana", "fieldsV1": {"f:data": {"f:token": {}}}}]
        feed = Feeder(database, namespace="shop")
        feed.listing(Item.of(json.dumps(secret).encode()), kind=SECRET, at=last.at + 5)
        with database.read() as tx:
            assert events.last_id(tx) > last.id
            assert not gaps.between(tx)
        assert run(url, "why", "secret/a").output == before


def test_changes_that_two_feeds_brought_are_kept_once(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.executescript(DUMP.read_text())
        originals = [id_ for (id_,) in connection.execute("SELECT id FROM events ORDER BY id")]
        connection.executescript(
            """
            INSERT INTO feeds (id, cluster, api_group, version, kind, plural, namespaced, namespace, names)
            VALUES (9, 'default', '', 'v1', 'Secret', 'secrets', 1, '', '');
            INSERT INTO events (cluster, feed, object, position, at, type, listed, resource_version, digest)
            SELECT cluster, 9, object, position, at, type, listed, resource_version, digest
            FROM events WHERE feed = 2;
            """
        )
    with Database.open(f"sqlite:///{tmp_path / 'history.db'}") as database:
        assert [event.id for event, _ in events.stream(database, EventFilter())] == originals
