"""Connects to SQLite or PostgreSQL, checks the schema, and begins transactions."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import sqlalchemy as sa
import tenacity
from sqlalchemy import exc

from decklog import migrations
from decklog.errors import DecklogError
from decklog.store.db import schema
from decklog.store.db.errors import DatabaseUnavailable, QueryTimeout
from decklog.store.db.postgres import Postgres, parse_url
from decklog.store.db.time_limit import TOO_SLOW, time_limit
from decklog.store.db.transaction import Transaction as Transaction

_LOCK_WAIT_SECONDS = 30
_FIRST_REVISION = "0001"
_SCHEMA_LOCK = 0x6465636B6C6F67  # Any number that all processes agree on.
_LOCK_CLUSTER = sa.select(schema.clusters.c.name).filter_by(name=sa.bindparam("name")).with_for_update()
_ADD_CLUSTER = sa.text("INSERT INTO cluster_names (name) VALUES (:name) ON CONFLICT DO NOTHING")
_QUERY_CANCELED = "57014"
_EXAMPLES = "use sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"


def storable(text: str, limit: int = 512) -> str:
    """Text that both engines take in an indexed column: PostgreSQL refuses NUL and long keys."""
    return text[:limit].replace("\0", "\ufffd")


class Database:
    """One cluster's part of a database. `str()` gives its URL without any password."""

    def __init__(self, url: str, cluster: str = "default") -> None:
        """Check the URL without connecting. Most callers want `open`."""
        self.cluster = cluster
        self._url = _parse(url)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        try:
            self._postgres = None if self.is_sqlite else Postgres(self._url)
        except exc.ArgumentError:
            raise DecklogError(f"the database URL's hosts or ports are malformed; {_EXAMPLES}") from None
        self._engine = self._postgres.engine if self._postgres else _sqlite_engine(self._url)

    @classmethod
    def open(cls, url: str, cluster: str = "default") -> Self:
        """Connect, and set the database up if it is empty."""
        database = cls(url, cluster)
        try:
            database.prepare()
        except BaseException:
            database.close()
            raise
        return database

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __str__(self) -> str:
        return str(self._postgres or f"sqlite:///{self._url.database}")

    def close(self) -> None:
        self._engine.dispose()

    def prepare(self) -> None:
        """Set up an empty database, and migrate an SQLite file of an earlier release.

        Any other schema than this release's is refused. PostgreSQL may be shared with recorders that still
        run the earlier release, so its owner chooses when to migrate it.
        """
        with self.read() as tx:
            found = _revision(tx.connection)
        if found is None or (self.is_sqlite and _FIRST_REVISION <= found < schema.REVISION):
            self.upgrade()
        elif found != schema.REVISION:
            raise self._mismatch(found)

    def upgrade(self) -> str | None:
        """Migrate to this release's schema, all or nothing. Returns the revision that was there."""
        with self._begin(write=True) as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            found = _revision(connection)
            if found is not None and found > schema.REVISION:
                raise self._mismatch(found)
            if found is None and self.is_sqlite:
                migrations.set_up_sqlite(connection)
            if _revision(connection) != schema.REVISION:
                migrations.upgrade(connection)
            return found

    @contextlib.contextmanager
    def read(self, *, timeout: float | None = None) -> Iterator[Transaction]:
        """A snapshot that blocks no writer. After `timeout` seconds in all, a query raises QueryTimeout."""
        with self._begin(write=False) as connection, time_limit(connection, timeout):
            yield Transaction(connection, self.cluster)

    @contextlib.contextmanager
    def write(self) -> Iterator[Transaction]:
        """A transaction that excludes every other writer of this cluster."""
        with self._begin(write=True) as connection:
            cluster = {"name": self.cluster}
            if connection.scalar(_LOCK_CLUSTER, cluster) is None:
                connection.execute(_ADD_CLUSTER, cluster)
                connection.execute(_LOCK_CLUSTER, cluster)
            yield Transaction(connection, self.cluster)

    def leave_lost_server(self) -> None:
        """Call it from another thread while a statement takes long. It fails that, if it will never end.

        Raises DatabaseUnavailable if no server answers.
        """
        if self._postgres is not None:
            try:
                self._postgres.leave_lost_server()
            except self._engine.dialect.loaded_dbapi.Error as error:
                raise self._explain(error) from None

    def _mismatch(self, found: str) -> DecklogError:
        age, step = (
            ("older", "run `decklog db upgrade`") if found < schema.REVISION else ("newer", "upgrade decklog")
        )
        return DecklogError(
            f"the schema of {self} ({found}) is {age} than this release's ({schema.REVISION}); {step}"
        )

    @contextlib.contextmanager
    def _begin(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                if self._postgres is None:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                else:
                    self._postgres.begin(connection, write=write)
                yield connection
                connection.commit()
        except (exc.DataError, exc.IntegrityError):
            raise  # One row is at fault and not the database. `ingest.batches` leaves that row out.
        except (exc.DBAPIError, exc.TimeoutError) as error:
            failure = self._explain(getattr(error, "orig", error))
            if self._postgres is not None and isinstance(failure, DatabaseUnavailable):
                self._engine.dispose()  # The server may be a standby now. New connections seek the primary.
            raise failure from None

    def _explain(self, cause: BaseException) -> DecklogError:
        if (
            getattr(cause, "sqlstate", None) == _QUERY_CANCELED
            or getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT
        ):
            return QueryTimeout(TOO_SLOW)
        reason = str(cause).strip().partition("\n")[0]
        step = (
            "check the file and its disk" if self.is_sqlite else "check the server and DECKLOG_DATABASE_URL"
        )
        return DatabaseUnavailable(f"cannot use the database {self}: {reason}; {step}")


def _parse(text: str) -> sa.URL:
    # A URL that does not parse is never echoed: it may hold a password.
    try:
        url = parse_url(text.strip())
    except (exc.ArgumentError, ValueError):
        raise DecklogError(f"the database URL is malformed; {_EXAMPLES}") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url
    if url.get_backend_name() != "sqlite":
        raise DecklogError(f"{url.get_backend_name()} databases are not supported; {_EXAMPLES}")
    if url.host or url.database in (None, "", ":memory:"):
        raise DecklogError(
            "the SQLite URL names no file; use sqlite:///relative.db or sqlite:////absolute.db"
        )
    return sa.URL.create("sqlite", database=str(Path(str(url.database)).expanduser()))


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    path = Path(str(url.database))

    def connect() -> sqlite3.Connection:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its side files the same mode. An existing file is not opened here, since
            # closing it would drop the locks of this process's other connections.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise DatabaseUnavailable(
                f"cannot create {path}: {error.strerror}; choose another path"
            ) from None
        connection = sqlite3.connect(path, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            _configure_sqlite(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    return sa.create_engine(url, creator=connect, hide_parameters=True, pool_use_lifo=True)


# Switching to WAL does not wait for a lock, so processes that start together can collide.
@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda e: getattr(e, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY),
    wait=tenacity.wait_random(0.01, 0.1),
    stop=tenacity.stop_after_delay(_LOCK_WAIT_SECONDS),
    reraise=True,
)
def _configure_sqlite(connection: sqlite3.Connection) -> None:
    connection.executescript(
        """
        PRAGMA page_size = 8192;
        PRAGMA journal_mode = WAL;
        -- The streams are trimmed behind a commit, so it has to survive a power cut.
        PRAGMA synchronous = FULL;
        -- Reading a page again from the system's cache costs little, so a larger one would gain nothing.
        PRAGMA cache_size = -4000;
        PRAGMA wal_autocheckpoint = 4000;
        PRAGMA journal_size_limit = 67108864;
        """
    )


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(schema.VERSION_TABLE):
        return None
    found: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {schema.VERSION_TABLE}"))
    return found
