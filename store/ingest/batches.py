"""Stores consecutive messages in one transaction: `store_events` for EVENTS, `store_history` for HISTORY.

The database notes how far it has each stream, and the same transaction moves that position from the argument
`expected` to `to`. If the position is not `expected`, another recorder was first, so the call raises
PositionMoved and stores nothing. That is why a message is stored exactly once, however many recorders run and
wherever one crashes.

An entry that the database cannot take must not block the stream for ever. It is left out and noted as a gap,
and the other entries are stored.
"""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy import exc

from decklog.data.streams.events import Batch, Position
from decklog.data.streams.records import HistoryEntry, Record
from decklog.store.db import positions
from decklog.store.db.database import Database, Transaction
from decklog.store.db.positions import StoredStream
from decklog.store.db.schema import feeds
from decklog.store.ingest.choosing import Chooser
from decklog.store.ingest.events import EventWriter
from decklog.store.ingest.history import last_reconcile_at, write_history
from decklog.store.query import gaps

_Entry = TypeVar("_Entry")
# The errors that an entry's own content can cause. Trying the same entry again would not help.
_BAD_ENTRY = (exc.StatementError, ValueError, OverflowError, TypeError)


def store_events(
    database: Database,
    expected: Position,
    to: Position,
    batches: Sequence[tuple[int, Batch]],
    history_is_behind: bool = False,
    chooser: Chooser | None = None,
) -> int:
    """Store batches, each with its stream sequence. Returns how many had to be set aside."""

    def write(tx: Transaction, base: int, some: Sequence[tuple[int, Batch]]) -> None:
        EventWriter(tx, base, chooser or Chooser(expected)).write(some)
        if history_is_behind:
            positions.begin_backlog(tx)

    return _store(database, StoredStream.EVENTS, expected, to, batches, write)


def store_history(
    database: Database,
    expected: Position,
    to: Position,
    entries: Sequence[HistoryEntry],
    pending: int = 0,
    chooser: Chooser | None = None,
) -> int:
    """Store intents and records, which `pending` messages follow. Returns how many had to be set aside."""

    def write(tx: Transaction, _: int, some: Sequence[HistoryEntry]) -> None:
        write_history(tx, some)
        if chooser is not None:
            _track(tx, [entry for entry in some if isinstance(entry, Record) and entry.versions], chooser)
        if not pending:
            positions.end_backlog(tx)

    return _store(database, StoredStream.HISTORY, expected, to, entries, write)


def _track(tx: Transaction, records: Sequence[Record], chooser: Chooser) -> None:
    """Begin to track the objects of sparse feeds that these records have read.

    That is skipped if another recorder has stored events meanwhile, since `chooser` does not know which
    changes that one dropped.
    """
    if records and (stored := positions.stored(tx, StoredStream.EVENTS)) == chooser.position:
        writer = EventWriter(tx, (positions.locate(tx, stored) or 0) - stored.sequence, chooser)
        writer.track(records, stored.sequence)


def skip(database: Database, stream: StoredStream, expected: Position, to: Position, reason: str) -> None:
    """Move on past messages that are lost, and mark the gap."""
    with database.write() as tx:
        since = positions.stored_at(tx, stream)
        if stream is StoredStream.EVENTS and since is not None:
            # If the recorder was behind, the lost events came long before the time at which it last stored.
            last_seen = tx.scalar(sa.select(sa.func.max(feeds.c.seen_at)).filter_by(cluster=tx.cluster))
            since = min(since, last_seen or since)
        positions.advance(tx, stream, expected, to)
        _mark_loss(tx, stream, since, reason)


def _mark_loss(tx: Transaction, stream: StoredStream, since: float | None, reason: str) -> None:
    if stream is StoredStream.HISTORY and since is not None:
        # If the recorder was behind, the lost reconciles ran long before the time at which it last stored.
        since = min(since, last_reconcile_at(tx) or since)
    gaps.mark(tx, stream, since, time.time(), reason)
    if stream is StoredStream.EVENTS:
        # Listings under way are given up: the objects of a lost page would look as if they were deleted.
        tx.connection.execute(feeds.update().filter_by(cluster=tx.cluster).values(listing=None))
        for (feed,) in tx.rows(sa.select(feeds.c.id).filter_by(cluster=tx.cluster)):
            gaps.open_in_feed(tx, feed, reason)


def _store(
    database: Database,
    stream: StoredStream,
    expected: Position,
    to: Position,
    entries: Sequence[_Entry],
    write: Callable[[Transaction, int, Sequence[_Entry]], None],
) -> int:
    """Try all the entries at once. If one is refused, start again and find it by halving."""

    def isolate(tx: Transaction, base: int, some: Sequence[_Entry]) -> int:
        try:
            with tx.connection.begin_nested():
                write(tx, base, some)
        except (exc.OperationalError, exc.InterfaceError):
            raise
        except _BAD_ENTRY as error:
            if half := len(some) // 2:
                return isolate(tx, base, some[:half]) + isolate(tx, base, some[half:])
            cause = type(getattr(error, "orig", error)).__name__
            _mark_loss(tx, stream, time.time(), f"an entry could not be stored ({cause})")
            return 1
        return 0

    try:
        with database.write() as tx:
            write(tx, positions.advance(tx, stream, expected, to), entries)
    except _BAD_ENTRY:
        with database.write() as tx:
            return isolate(tx, positions.advance(tx, stream, expected, to), entries)
    return 0
