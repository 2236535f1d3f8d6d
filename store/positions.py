"""How far each stream is stored.

Inside the store a place in a stream is one number, which keeps rising when the stream is wiped.
"""

import enum
import time
from typing import Any

import sqlalchemy as sa

from decklog.data.events import Position
from decklog.store.database import Transaction
from decklog.store.errors import PositionMoved
from decklog.store.schema import feeds, positions


class Stream(enum.StrEnum):
    EVENTS = "events"
    HISTORY = "history"


def _latest(tx: Transaction, stream: Stream, *conditions: sa.ColumnElement[bool]) -> Any:
    query = positions.select().filter_by(cluster=tx.cluster, stream=stream.value).where(*conditions)
    return tx.first(query.order_by(positions.c.base.desc()).limit(1))


def stored(tx: Transaction, stream: Stream) -> Position:
    row = _latest(tx, stream)
    return Position(row.epoch, row.sequence) if row else Position()


def stored_at(tx: Transaction, stream: Stream) -> float | None:
    """When the position last moved."""
    row = _latest(tx, stream)
    return row.stored_at if row else None


def advance(tx: Transaction, stream: Stream, expected: Position, to: Position) -> int:
    """Compare and set. Returns the number to add to the sequences of the new position's epoch."""
    row = _latest(tx, stream)
    if (Position(row.epoch, row.sequence) if row else Position()) != expected:
        raise PositionMoved(f"the stored position of {stream.name} has moved; read it again")
    key = {"cluster": tx.cluster, "stream": stream.value}
    values = {"epoch": to.epoch, "sequence": to.sequence, "stored_at": time.time()}
    if row and row.epoch == to.epoch and row.sequence <= to.sequence:
        base: int = row.base
        tx.connection.execute(positions.update().filter_by(**key, base=base).values(values))
    else:
        base = row.base + row.sequence + 1 if row else 0
        tx.connection.execute(positions.insert().values(**key, base=base, **values))
    return base


def locate(tx: Transaction, position: Position) -> int | None:
    """The number of an EVENTS position, or None when the store has not been there."""
    row = _latest(
        tx, Stream.EVENTS, positions.c.epoch == position.epoch, positions.c.sequence >= position.sequence
    )
    return row.base + position.sequence if row else None


def listing_starts(tx: Transaction) -> list[int]:
    """Where in EVENTS each feed's latest whole listing, and any under way, begin."""
    if (row := _latest(tx, Stream.EVENTS)) is None:
        return []
    starts = tx.rows(sa.select(feeds.c.listing, feeds.c.whole_listing).filter_by(cluster=tx.cluster))
    return [start - row.base for pair in starts for start in pair if start and start > row.base]
