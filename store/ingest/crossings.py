"""Decides what is stored when an object may have entered or left a feed's filter, such as a label selector.

Feeds of one kind share their objects' events, unless one has whole objects and the other only metadata. So
the stored objects with which a filtered listing is compared include some that were never this feed's, and an
object that enters a filter may be known already.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from decklog.data.filters import stranger_mark
from decklog.data.objects import Item, Key
from decklog.data.streams.events import ENDINGS, Batch, ChangeType, Feed
from decklog.store.db import contents
from decklog.store.db.database import Transaction
from decklog.store.db.schema import object_id
from decklog.store.ingest import listings
from decklog.store.query import versions


def entering(tx: Transaction, feed_id: int, feed: Feed, item: Item) -> tuple[ChangeType, bool]:
    """The type of event for a version that has entered the feed, and whether it may stand for several."""
    id_ = object_id(tx.cluster, feed.kind.ref(*item.key))
    last = listings.rows_of(tx, versions.latest_events(tx, feed_id), [id_]).get(id_)
    if last and last.type == ChangeType.LEFT and last.resource_version == item.resource_version:
        return ChangeType.MODIFIED, False  # The same edit has taken it out of another feed.
    return ChangeType.ADDED if last is None or last.type in ENDINGS else ChangeType.MODIFIED, True


def endings(
    tx: Transaction, feed_id: int, end: Batch, rows: Sequence[Any], strangers: Callable[[], set[bytes]]
) -> Iterator[tuple[Any, ChangeType]]:
    """Those of the view's rows that the feed had, with what it means that its listing lacks them.

    Under a selector, the object may have left or been deleted. It is stored as having left.
    """
    feed, selector = end.feed, end.feed.filter
    if not selector.is_partial:
        yield from ((row, ChangeType.DELETED) for row in rows)
        return
    bodies = contents.load(tx, [row.digest.hex() for row in rows])
    for row in rows:
        if row.feed == feed_id or feed.may_have(bodies[row.digest.hex()]):
            may_exist = selector.can_be_crossed or stranger_mark(Key(row.namespace, row.name)) in strangers()
            yield row, ChangeType.LEFT if may_exist else ChangeType.DELETED
