"""Lists the changes that the watcher saw, in the order in which it saw them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Ref
from decklog.data.streams.events import ENDINGS, Change, ChangeType, Feed
from decklog.store.db import contents, schema
from decklog.store.db.audit import Author, authors_of
from decklog.store.db.database import Database, Transaction
from decklog.store.db.schema import events, feeds
from decklog.store.db.walking import along
from decklog.store.query import objects, spans
from decklog.store.query.history import MAX_PAGE, Page, bad_cursor, check_limit, check_period
from decklog.store.query.objects import REF_COLUMNS, ObjectFilter
from decklog.store.query.versions import feeds_by_id, item_of, last_event_by, same_version

IN_STRETCH = events.c.id.between(sa.bindparam("low"), sa.bindparam("high"))


class EventFilter(msgspec.Struct, frozen=True, kw_only=True):
    """An event must meet every field that is set.

    `since` is exclusive, so the events since a time follow on from `versions.objects_at` that time.
    """

    object: ObjectFilter = ObjectFilter()
    kinds: tuple[tuple[str, str], ...] = ()
    """Pairs of group and kind."""
    types: tuple[ChangeType, ...] = ()
    since: float | None = None
    until: float | None = None

    def __post_init__(self) -> None:
        check_period(self.since, self.until)


class Event(msgspec.Struct, frozen=True):
    id: int
    at: float
    type: ChangeType
    ref: Ref
    resource_version: str
    digest: str
    listed: bool
    """A listing revealed it, so it happened at some time up to `at`, perhaps in several steps."""
    feed: Feed
    previous: str
    """The digest of the version before; empty when none is stored."""
    author: Author | None = None
    """None unless a request in the audit log fits the change."""


def select(
    tx: Transaction, of: Sequence[int] | None, *where: Any, limit: int, oldest_first: bool = False
) -> list[Event]:
    """The events that meet the conditions. `of` has the ids of the objects wanted, or is None for all."""
    return with_ids(tx, [id_ for (id_,) in tx.rows(ids_query(tx, of, where, limit, oldest_first))])


def ids_query(
    tx: Transaction, of: Sequence[int] | None, where: Sequence[Any], limit: int, oldest_first: bool = False
) -> sa.Select[Any]:
    """Selects the ids of the events that `select` would give."""
    row = events.c
    wanted = sa.select(row.id).where(*where).limit(limit)
    if of is not None and len(of) == 1:
        return along(tx, wanted, row, of[0], oldest_first=oldest_first)
    wanted = wanted.where(tx.owns(events) if of is None else row.object.in_(of))
    return wanted.order_by(row.id if oldest_first else row.id.desc())


def with_ids(tx: Transaction, ids: list[int]) -> list[Event]:
    """The ids either rise or fall, and the events come in the same order."""
    if not ids:
        return []
    row, earlier = events.c, events.alias().c
    # An edit that takes an object out of one feed may also be stored from another, which still has it.
    same_edit = (earlier.type == ChangeType.LEFT.value) & (earlier.resource_version == row.resource_version)
    holds = earlier.type.not_in([each.value for each in ENDINGS]) | same_edit
    before = sa.select(sa.case((holds, earlier.digest)))
    known = feeds_by_id(tx)
    before = before.where(same_version(known, earlier.feed, row.feed), earlier.id < row.id)
    previous = along(tx, before, earlier, row.object).limit(1).scalar_subquery()
    query = sa.select(
        row.id, row.at, row.type, row.resource_version, row.digest, row.listed, row.feed, previous
    )
    query = query.add_columns(*REF_COLUMNS).join(schema.objects, schema.objects.c.id == row.object)
    authors = authors_of(tx, ids)
    found = [
        Event(
            id_,
            at,
            ChangeType(type_),
            Ref(*ref),
            version,
            digest.hex(),
            listed,
            known[feed],
            (old or b"").hex(),
            authors.get(id_),
        )
        for id_, at, type_, version, digest, listed, feed, old, *ref in tx.among(query, row.id, ids)
    ]
    return sorted(found, key=lambda event: event.id, reverse=ids[0] > ids[-1])


def plan(tx: Transaction, wanted: EventFilter) -> tuple[list[int] | None, list[Any]]:
    """The filter without its period, as `select` takes it: any named objects' ids, and conditions."""
    row = events.c
    ids = objects.named_ids(tx, wanted.object)
    found: list[Any] = []
    if wanted.object and ids is None:
        found.append(objects.matches(tx, wanted.object, row.object))
    if wanted.kinds:
        known = tx.rows(feeds.select().filter_by(cluster=tx.cluster))
        found.append(
            (row.feed + 0).in_([feed.id for feed in known if (feed.api_group, feed.kind) in wanted.kinds])
        )
    if wanted.types:
        found.append(row.type.in_([type_.value for type_ in wanted.types]))
    return ids, found


def stretches(
    tx: Transaction,
    wanted: EventFilter,
    of: list[int] | None,
    cursor: str | None,
    *,
    oldest_first: bool = False,
) -> Iterator[tuple[int, int]]:
    """The stretches of ids, in the filter's period and beyond the cursor, where matching events may lie."""
    first, last = id_range(tx, wanted)
    if cursor and oldest_first:
        first = max(first, cursor_id(cursor) + 1)
    elif cursor:
        last = min(last, cursor_id(cursor) - 1)
    values = [
        ("event kind", [] if wanted.object.kind is None else [wanted.object.kind]),
        ("event namespace", [] if wanted.object.namespace is None else [wanted.object.namespace]),
        ("event kind", [kind for _, kind in wanted.kinds]),
        ("event type", [type_.value for type_ in wanted.types]),
    ]
    facets = [[spans.facet(name, each) for each in some] for name, some in values if some and of is None]
    for low, high in spans.stretches(tx, facets, first, last, rising=oldest_first):
        if math.ceil(low) <= high:
            yield math.ceil(low), math.floor(high)


def id_range(tx: Transaction, wanted: EventFilter) -> tuple[int, int]:
    """The first and last id that an event in the filter's period can have."""
    at = events.c.at
    first = 0 if wanted.since is None else last_event_by(tx, at, wanted.since) + 1
    return first, last_id(tx) if wanted.until is None else last_event_by(tx, at, wanted.until)


def cursor_id(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise bad_cursor()
    return int(cursor)


def beyond(cursor: str | None, *, oldest_first: bool = False) -> list[Any]:
    """A page cursor as conditions."""
    if not cursor:
        return []
    return [events.c.id > cursor_id(cursor) if oldest_first else events.c.id < cursor_id(cursor)]


def page(
    tx: Transaction,
    wanted: EventFilter,
    *,
    limit: int = 50,
    cursor: str | None = None,
    oldest_first: bool = False,
) -> Page[Event]:
    """Events, newest first."""
    check_limit(limit)
    of, where = plan(tx, wanted)
    where.append(IN_STRETCH)
    ends = stretches(tx, wanted, of, cursor, oldest_first=oldest_first)
    rows = spans.search(tx, ids_query(tx, of, where, limit + 1, oldest_first), ends, limit + 1)
    found = with_ids(tx, [id_ for (id_,) in rows])
    return Page(found[:limit], str(found[limit - 1].id) if len(found) > limit else None)


def last_id(tx: Transaction) -> int:
    """Where a live tail starts: no event of this cluster will be stored at or below this id."""
    return spans.last_event_at(tx, 2**62)


def tail(
    tx: Transaction, wanted: EventFilter, after: int, *, limit: int = MAX_PAGE
) -> tuple[list[Event], int]:
    """What was stored after an id, oldest first, and the id to go on from."""
    found = page(tx, wanted, limit=limit, cursor=str(after), oldest_first=True)
    return found.items, int(found.next) if found.next else max(after, last_id(tx))


def stream(database: Database, wanted: EventFilter) -> Iterator[tuple[Event, Change]]:
    """Every matching event with its object, oldest first, in flat memory."""
    cursor: str | None = ""
    while cursor is not None:
        with database.read() as tx:
            found = page(tx, wanted, limit=500, cursor=cursor, oldest_first=True)
            stored = contents.load_lazily(tx, [event.digest for event in found.items])
        for event in found.items:
            yield event, Change(event.type, item_of(event.digest, stored[event.digest]()))
        cursor = found.next
