import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from decklog import migrations
from decklog.errors import DecklogError
from decklog.sandbox import free_port
from decklog.store.db import schema
from decklog.store.db.database import Database
from decklog.store.db.errors import QueryTimeout

OPEN = """
import sys
from decklog.store.db.database import Database
print(flush=True)
sys.stdin.read()
Database.open(sys.argv[1]).close()
print("alembic" in sys.modules)
"""


def test_migrations_match_the_models(database):
    assert ScriptDirectory.from_config(migrations.configure()).get_current_head() == schema.REVISION
    options = {"version_table": schema.VERSION_TABLE, "compare_server_default": True}
    with database.read() as tx:
        assert (
            compare_metadata(MigrationContext.configure(tx.connection, opts=options), schema.metadata) == []
        )


def test_processes_that_start_together_set_the_database_up_once(database_url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", OPEN, database_url], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    imported_alembic = []
    for process in processes:
        with process:
            imported_alembic.append(process.stdout.read().strip())
    assert sorted(imported_alembic) == ["False", "False", str(not database_url.startswith("sqlite"))]


def test_new_sqlite_file_is_what_the_migrations_make(tmp_path):
    def made_by(set_up):
        path = tmp_path / set_up.__name__
        with Database(f"sqlite:///{path}") as database, database._begin(write=True) as connection:
            set_up(connection)
            order = connection.exec_driver_sql("SELECT name FROM sqlite_master WHERE type = 'index'").all()
            return order, list(connection.connection.driver_connection.iterdump())

    assert made_by(migrations.set_up_sqlite) == made_by(migrations.upgrade), "python -m decklog.migrations"


@pytest.mark.parametrize(("revision", "step"), [("0000", "db upgrade"), ("9999", "upgrade decklog")])
def test_schema_of_another_release_is_refused(database_url, database, revision, step):
    with database.write() as tx:
        tx.connection.execute(sa.text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '{revision}'"))
    with pytest.raises(DecklogError, match=step):
        Database.open(database_url)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql"])
def test_plain_postgres_urls_work(postgres, scheme):
    with Database.open(postgres.create_database().replace("postgresql+psycopg", scheme)) as database:
        assert not database.is_sqlite


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@127.0.0.1:{port}/db",
        "postgresql://user@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://user:at@hunter2@127.0.0.1:{port}/db",
        "postgresql://user:hunter2/db",
        "mysql://user:hunter2@127.0.0.1:{port}/db",
        "user:hunter2",
        "sqlite://",
    ],
)
def test_unusable_url_gets_one_line_without_the_password(url):
    with pytest.raises(DecklogError) as raised:
        Database.open(url.format(port=free_port()))
    assert "hunter2" not in str(raised.value)
    assert "\n" not in str(raised.value)


def test_sqlite_files_are_private(tmp_path):
    with Database.open(f"sqlite:///{tmp_path}/new/history.db"):
        assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0] * 4


def test_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes" * 100)
    with pytest.raises(DecklogError, match="not a database"):
        Database.open(f"sqlite:///{path}")
    assert path.read_text() == "my notes" * 100


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_time_limit_is_for_all_queries_together(database):
    with pytest.raises(QueryTimeout), database.read(timeout=0.3) as tx:
        list(map(tx.scalar, [sa.text("SELECT pg_sleep(0.05)")] * 7))
    with database.read(timeout=60) as tx:
        tx.scalar(sa.text("SELECT pg_sleep(0.2)"))
        assert (
            int(tx.scalar(sa.text("SELECT setting FROM pg_settings WHERE name = 'statement_timeout'")))
            <= 59_900
        )


def test_query_stops_at_its_time_limit(database):
    endless = sa.text("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n")
    with pytest.raises(QueryTimeout), database.read(timeout=0.05) as tx:
        tx.scalar(endless)
    with database.read() as tx:
        assert tx.scalar(sa.text("SELECT 1")) == 1


def test_rows_are_found_among_bytes_of_any_length(database):
    stored = [b"", b"a", b"\0b", b"\0" * 16, b"\xff" * 16]
    digest = schema.contents.c.digest
    with database.write() as tx:
        tx.append(
            schema.contents, [(tx.cluster, each, b"") for each in [*stored, b"ab", b"\0" * 15 + b"\xff"]]
        )
        assert sorted(each for (each,) in tx.among(sa.select(digest), digest, [*stored, b"b"])) == sorted(
            stored
        )
