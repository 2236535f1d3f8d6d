"""Finds where in history the rows with some property lie, without an index entry for each row.

A *facet* is a property that many rows share, such as a namespace or a worker. The rows of `reconciles` and
of `events` are divided into blocks of 512 by their primary keys. A *span* is a row of the table `spans`. It
gives the first and the last *place* at which one facet occurs in one block. A place is what a search sorts
by: a reconcile's start time, or an event's id. So a search for one namespace reads only within its spans.

`note` adds spans in the transaction that stores the rows, and `stretches` reads them. A span covers other
rows too, and may outlast its own. So it only says where to look: the search still checks each row there.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from decklog.store.db.database import Transaction, storable
from decklog.store.db.schema import BLOCK, events, reconciles, spans
from decklog.store.db.transaction import owned

Named = tuple[tuple[str, str], ...]
"""The names and values of one row's facets."""
Facets = list[list[str]]
"""A row that is looked for has at least one facet of each list."""

_AT_A_TIME = 64
_OF_EVENTS = "event "
POSITION = "event position"
"""Every event has this facet, and for it an event's place is its position."""

_LAST_BLOCK = (
    sa.select(spans.c.block)
    .filter_by(cluster=sa.bindparam("cluster"), facet=f"{POSITION}=")
    .where(spans.c.low <= sa.bindparam("position", type_=sa.BigInteger))
    .order_by(spans.c.block.desc())
    .limit(1)
    .scalar_subquery()
)
_LAST_EVENT = (
    sa.select(events.c.id)
    .where(events.c.id < (_LAST_BLOCK + 1) * BLOCK, owned(events))
    .where(events.c.position <= sa.bindparam("position", type_=sa.BigInteger))
    .order_by(events.c.id.desc())
    .limit(1)
)


def facet(name: str, value: str = "") -> str:
    """The names of the facets of events begin with `event `."""
    return f"{name}={storable(value)}"


def note(tx: Transaction, rows: Iterable[tuple[int, float, Named]]) -> None:
    """Note new rows, each as its key, its place and its facets."""
    alike: dict[tuple[int, Named], list[float]] = {}
    for key, place, facets in rows:
        alike.setdefault((key // BLOCK, facets), []).append(place)
    places: dict[tuple[str, int], list[float]] = {}
    for (block, facets), found in alike.items():
        ends = (min(found), max(found))
        for name, value in facets:
            places.setdefault((facet(name, value), block), []).extend(ends)
    noted = [(tx.cluster, *key, float(min(found)), float(max(found))) for key, found in places.items()]
    tx.merge(spans, noted, on=("cluster", "facet", "block"), lowest=("low",), highest=("high",))


def stretches(
    tx: Transaction, facets: Facets, low: float, high: float, *, rising: bool = False
) -> Iterator[tuple[float, float]]:
    """The stretches of places between two in which rows with these facets may lie, the highest first.

    Each includes both of its ends, and no two overlap.
    """
    if not facets:
        yield low, high
        return
    shared = _shared(tx, facets, low, high)
    query = sa.select(shared.c.low, shared.c.high).limit(_AT_A_TIME)
    query = query.order_by(shared.c.low if rising else shared.c.high.desc())
    while low <= high:
        found = tx.rows(
            query.where(shared.c.low <= high, shared.c.high >= low, shared.c.low <= shared.c.high)
        )
        for first, last in found:
            first, last = max(first, low), min(last, high)
            if first <= last:
                yield first, last
                if rising:
                    low = math.nextafter(last, math.inf)
                else:
                    high = math.nextafter(first, -math.inf)
        if len(found) < _AT_A_TIME:
            return


def search(tx: Transaction, query: sa.Select[Any], ends: Iterable[tuple[Any, Any]], count: int) -> list[Any]:
    """The first rows that a query finds, with its parameters `low` and `high` set to each pair in turn."""
    found: list[Any] = []
    for low, high in ends:
        found += tx.connection.execute(query, {"low": low, "high": high}).all()
        if len(found) >= count:
            break
    return found[:count]


def _shared(tx: Transaction, facets: Facets, low: float, high: float) -> sa.Subquery:
    """For each block that has a facet of every list, the places that their spans have in common."""
    span = spans.c
    lows = [sa.func.min(sa.case((span.facet.in_(some), span.low))) for some in facets]
    highs = [sa.func.max(sa.case((span.facet.in_(some), span.high))) for some in facets]

    least, most = (sa.func.min, sa.func.max) if tx.is_sqlite else (sa.func.least, sa.func.greatest)
    # With only one argument, SQLite would take these for aggregates.
    query = sa.select(most(low, *lows).label("low"), least(high, *highs).label("high"))
    query = query.where(
        span.cluster == tx.cluster, span.facet.in_([each for some in facets for each in some])
    )
    query = query.where(span.low <= high, span.high >= low)
    return query.group_by(span.block).having(*(each.is_not(None) for each in lows)).subquery()


def last_event_at(tx: Transaction, position: int) -> int:
    """The id of the last event up to a position; 0 when there is none. Positions rise with the ids."""
    return tx.connection.scalar(_LAST_EVENT, {"cluster": tx.cluster, "position": position}) or 0


def forget_empty(tx: Transaction, last_event: int, started_by: float | None) -> None:
    """Remove the spans, from up to an event and up to a start, where retention has left no row."""
    span, of_events = spans.c, spans.c.facet.startswith(_OF_EVENTS)
    ours = spans.delete().where(span.cluster == tx.cluster)
    ends = (span.block * BLOCK, span.block * BLOCK + BLOCK - 1)
    event = sa.select(events.c.id).where(events.c.id.between(*ends), tx.owns(events))
    tx.connection.execute(ours.where(of_events, span.block <= last_event // BLOCK, _has_no(event)))
    if started_by is not None:
        row = reconciles.c
        reconcile = sa.select(row.started).where(
            row.cluster == tx.cluster, row.started.between(span.low, span.high)
        )
        tx.connection.execute(ours.where(~of_events, span.high <= started_by, _has_no(reconcile)))


def _has_no(query: sa.Select[Any]) -> Any:
    return query.correlate(spans).limit(1).scalar_subquery().is_(None)
