"""How far the database has each of the NATS streams EVENTS and HISTORY.

A position in NATS is an epoch and a sequence, and sequences start again when a stream is wiped. Rows need a
number that only rises, so they hold the sequence plus a *base*. Each time that a stream is wiped or loses its
newest messages, `positions` gets a new row, whose base lies above every number used so far.

The table also has a row named `backlog` while the recorder is further behind in HISTORY than in EVENTS. It
tells `why` that the write which caused a stored event may not be stored yet.
"""

import enum
import time
from typing import Any

import sqlalchemy as sa

from decklog.data.streams.events import Position
from decklog.store.db.database import Transaction
from decklog.store.db.errors import PositionMoved
from decklog.store.db.schema import feeds, positions


class StoredStream(enum.StrEnum):
    EVENTS = "events"
    HISTORY = "history"


# Built once: every transaction of the recorder runs them, and building costs more than running.
_OURS = (positions.c.cluster == sa.bindparam("of_cluster"), positions.c.stream == sa.bindparam("of_stream"))
_LATEST = positions.select().where(*_OURS).order_by(positions.c.base.desc()).limit(1)
_MOVE = positions.update().where(*_OURS, positions.c.base == sa.bindparam("of_base"))
_BACKLOG = "backlog"
_FORGET = positions.delete().where(*_OURS)
_ADD_BACKLOG = sa.text(
    f"INSERT INTO positions VALUES (:of_cluster, '{_BACKLOG}', 0, '', 0, 0) ON CONFLICT DO NOTHING"
)


def _latest(tx: Transaction, stream: StoredStream, *conditions: sa.ColumnElement[bool]) -> Any:
    query = _LATEST.where(*conditions) if conditions else _LATEST
    return tx.connection.execute(query, {"of_cluster": tx.cluster, "of_stream": stream.value}).first()


def stored(tx: Transaction, stream: StoredStream) -> Position:
    row = _latest(tx, stream)
    return Position(row.epoch, row.sequence) if row else Position()


def stored_at(tx: Transaction, stream: StoredStream) -> float | None:
    """When the position last moved."""
    row = _latest(tx, stream)
    return row.stored_at if row else None


def fell_back_at(tx: Transaction, stream: StoredStream) -> float:
    """When the position last moved before the stream lost its newest messages; 0 if it has lost none."""
    if (row := _latest(tx, stream)) is None:
        return 0
    before = _latest(tx, stream, positions.c.epoch == row.epoch, positions.c.base < row.base)
    return before.stored_at if before else 0


def advance(tx: Transaction, stream: StoredStream, expected: Position, to: Position) -> int:
    """Move the position to `to`, or raise PositionMoved if it is not `expected`.

    Returns the base to add to the sequences of the new position's epoch.
    """
    row = _latest(tx, stream)
    if (Position(row.epoch, row.sequence) if row else Position()) != expected:
        raise PositionMoved(f"the stored position of {stream.name} has moved; read it again")
    values = {"epoch": to.epoch, "sequence": to.sequence, "stored_at": time.time()}
    if row and row.epoch == to.epoch and row.sequence <= to.sequence:
        base: int = row.base
        tx.connection.execute(
            _MOVE, values | {"of_cluster": tx.cluster, "of_stream": stream.value, "of_base": base}
        )
    else:
        base = row.base + row.sequence + 1 if row else 0
        tx.connection.execute(
            positions.insert().values(cluster=tx.cluster, stream=stream.value, base=base, **values)
        )
    return base


def begin_backlog(tx: Transaction) -> None:
    """Note that HISTORY has messages that are not stored yet."""
    tx.connection.execute(_ADD_BACKLOG, {"of_cluster": tx.cluster})


def end_backlog(tx: Transaction) -> None:
    tx.connection.execute(_FORGET, {"of_cluster": tx.cluster, "of_stream": _BACKLOG})


def has_backlog(tx: Transaction) -> bool:
    return tx.first(positions.select().filter_by(cluster=tx.cluster, stream=_BACKLOG)) is not None


def locate(tx: Transaction, position: Position) -> int | None:
    """The number that rows hold for a position of EVENTS, or None if the stream is not stored that far."""
    row = _latest(
        tx,
        StoredStream.EVENTS,
        positions.c.epoch == position.epoch,
        positions.c.sequence >= position.sequence,
    )
    return row.base + position.sequence if row else None


def listing_starts(tx: Transaction) -> list[int]:
    """Where in EVENTS each feed's latest whole listing, and any under way, begin."""
    if (row := _latest(tx, StoredStream.EVENTS)) is None:
        return []
    starts = tx.rows(sa.select(feeds.c.listing, feeds.c.whole_listing).filter_by(cluster=tx.cluster))
    return [start - row.base for pair in starts for start in pair if start and start > row.base]
