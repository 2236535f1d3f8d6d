"""Holds the pages of a listing until its end, so that they can be compared with what is stored.

A listing is all of a feed's objects at one moment. `decklog.store.ingest.events` compares it with the feed's
*view*, which is the latest stored event of each object. Only one page, or as many objects of the view, is in
memory at a time.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.filters import split_marks
from decklog.data.objects import Item, Ref
from decklog.store.db.database import Transaction
from decklog.store.db.schema import listed_objects, listing_pages, object_id, objects

_MISSING_AT_A_TIME = 500
_decode = msgspec.msgpack.Decoder(list[Item]).decode


def add_page(
    tx: Transaction, feed: int, position: int, items: Sequence[Item], strangers: bytes = b""
) -> None:
    """Keep a page's names and digests. Its content goes to `contents` like any other."""
    entries = [msgspec.structs.replace(item, body=b"") for item in items]
    if strangers:  # Their marks go in an entry with no name.
        entries.append(Item("", "", "", "", "", strangers))
    if entries:
        tx.append(listing_pages, [(feed, position, msgspec.msgpack.encode(entries))])


def pages(tx: Transaction, feed: int) -> Iterator[list[Item]]:
    """The items of the feed's unfinished listing, without their bodies."""
    return ([entry for entry in entries if entry.name] for entries in _entries(tx, feed))


def strangers(tx: Transaction, feed: int) -> set[bytes]:
    """The marks of the strangers in that listing."""
    return {mark for entries in _entries(tx, feed) for mark in split_marks(entries[-1].body)}


def _entries(tx: Transaction, feed: int) -> Iterator[list[Item]]:
    row, after = listing_pages.c, -1
    query = sa.select(row.position, row.entries).filter_by(feed=feed).order_by(row.position).limit(1)
    while page := tx.first(query.where(row.position > after)):
        after = page.position
        yield _decode(page.entries)


def discard(tx: Transaction, feed: int) -> None:
    tx.connection.execute(listing_pages.delete().filter_by(feed=feed))


def rows_of(tx: Transaction, held: sa.Select[Any], ids: Collection[int]) -> dict[int, Any]:
    """The rows of a view for these objects, by id."""
    return {row.id: row for row in tx.among(held.add_columns(objects.c.id), objects.c.id, ids)}


def ids_of(tx: Transaction, kind: Ref, items: Sequence[Item]) -> list[int]:
    return [object_id(tx.cluster, Ref(kind.group, kind.kind, item.namespace, item.name)) for item in items]


def missing(tx: Transaction, feed: int, kind: Ref, held: sa.Select[Any]) -> Iterator[Sequence[Any]]:
    """The rows of the view `held` whose objects the listing lacks, some at a time."""
    for page in pages(tx, feed):
        tx.append(listed_objects, [(feed, id_) for id_ in set(ids_of(tx, kind, page))])
    if not tx.is_sqlite:  # The table was empty a moment ago, so PostgreSQL would read all of it for each row.
        tx.connection.execute(sa.select(sa.func.set_config("enable_seqscan", "off", True)))
    listed = sa.select(listed_objects.c.feed).filter_by(feed=feed, object=objects.c.id).scalar_subquery()
    order = (objects.c.name, objects.c.namespace)
    first = held.where(listed.is_(None)).order_by(*order).limit(_MISSING_AT_A_TIME)
    rows = tx.rows(first)
    while rows:
        yield rows
        rows = tx.rows(first.where(sa.tuple_(*order) > (rows[-1].name, rows[-1].namespace)))
    tx.connection.execute(listed_objects.delete().filter_by(feed=feed))
