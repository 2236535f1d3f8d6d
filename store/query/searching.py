"""Makes a page of results come back in time, whatever its filter.

A filter that no index serves has to be checked row by row, in the stretches that `spans` leaves. That is done
newest first, a window of rows at a time. When the time is up, the page is returned short or even empty, with
a cursor that goes on from there.
"""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import msgspec
import sqlalchemy as sa

from decklog.store.db import schema
from decklog.store.db.database import Transaction
from decklog.store.query import events, history, spans
from decklog.store.query.events import Event, EventFilter
from decklog.store.query.history import HistoryFilter, Reconcile

WINDOW = 10_000
_Row = TypeVar("_Row")


class Found(msgspec.Struct, Generic[_Row], frozen=True):
    items: list[_Row]
    next: str | None
    stopped_at: float | None = None
    """Set when time ran out: nothing earlier has been searched."""


def reconciles(
    tx: Transaction, wanted: HistoryFilter, *, limit: int, cursor: str | None, seconds: float
) -> Found[Reconcile]:
    deadline, row = time.monotonic() + seconds, schema.reconciles.c
    where, facets = history.plan(tx, msgspec.structs.replace(wanted, since=None, until=None))
    if facets is None:
        page = history.page(tx, wanted, limit=limit, cursor=cursor)
        return Found(page.items, page.next)
    # SQLite seeks by only one bound on each side, so the period and the cursor are folded into the windows.
    where += history.beyond(cursor)[1:]
    serials: list[int] = []
    searched_to = None
    for low, high in _windows(tx, spans.stretches(tx, facets, *history.period(wanted, cursor))):
        if searched_to is not None and (len(serials) == limit or time.monotonic() > deadline):
            stopped_at = searched_to if len(serials) < limit else None
            return Found(history.lines(tx, serials), history.cursor_at(searched_to, 0), stopped_at)
        window = [*where, row.started.between(low, high)]
        found = history.page_serials(tx, window, limit=limit - len(serials), cursor=None, oldest_first=False)
        serials += found.items
        if found.next:
            return Found(history.lines(tx, serials), found.next)
        searched_to = low
    return Found(history.lines(tx, serials), None)


def _windows(tx: Transaction, stretches: Iterable[tuple[float, float]]) -> Iterator[tuple[float, float]]:
    """Cut stretches of time so that each part has about WINDOW reconciles at most."""
    row = schema.reconciles.c
    times = sa.select(row.started).where(row.cluster == tx.cluster)
    times = times.where(row.started.between(sa.bindparam("low"), sa.bindparam("high")))
    times = times.order_by(row.started.desc()).offset(WINDOW).limit(1)
    for low, high in stretches:
        while (edge := tx.connection.scalar(times, {"low": low, "high": high})) is not None and edge > low:
            yield edge, high
            high = math.nextafter(edge, -math.inf)
        yield low, high


def changes(
    tx: Transaction, wanted: EventFilter, *, limit: int, cursor: str | None, seconds: float
) -> Found[Event]:
    deadline, row = time.monotonic() + seconds, schema.events.c
    of, where = events.plan(tx, wanted)
    # Pruning leaves no ids at the low end, which need no windows.
    lowest = tx.scalar(sa.select(sa.func.min(row.id))) or 0
    query = events.ids_query(tx, of, [*where, events.IN_STRETCH], limit + 1)
    ids: list[int] = []
    searched_to = None
    for first, last in events.stretches(tx, wanted, of, cursor):
        for high in range(last, max(first, lowest) - 1, -(WINDOW if of is None else last + 1)):
            if searched_to is not None and time.monotonic() > deadline:
                at = tx.scalar(sa.select(row.at).where(row.id >= searched_to).order_by(row.id).limit(1))
                return Found(events.with_ids(tx, ids), str(searched_to), at)
            searched_to = max(first, high - WINDOW + 1) if of is None else first
            ids += tx.connection.scalars(query, {"low": searched_to, "high": high})
            if len(ids) > limit:
                return Found(events.with_ids(tx, ids[:limit]), str(ids[limit - 1]))
    return Found(events.with_ids(tx, ids), None)
