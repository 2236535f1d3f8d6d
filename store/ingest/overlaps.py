"""Keeps a change from being stored twice when two feeds bring it.

A kind may be watched both cluster-wide and in single namespaces, or with several filters. A change may then
come from two watches, either of which may be ahead, and history keeps whichever comes first.

Versions are compared only with what the other feed has stored since this one's listing began. The listing is
newer than all before that, whatever the versions say, and they do go back when etcd is restored.
"""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from decklog.data.objects import Item, version_number
from decklog.data.streams.events import Change, ChangeType, Feed
from decklog.store.db import contents, schema
from decklog.store.db.database import Transaction
from decklog.store.db.schema import events, feeds, objects
from decklog.store.query import gaps
from decklog.store.query.versions import latest_event


class Stored(NamedTuple):
    """An object's latest event."""

    version: int
    digest: str
    deleted_uid: str
    """Empty unless it is a deletion."""
    left: bool = False
    """Whether the edit that made this version took the object out of a filter."""

    @classmethod
    def of(cls, type_: ChangeType, item: Item, *, listed: bool) -> "Stored":
        """A watched change that is about to be stored, as `stored_by_others` will find it."""
        deleted_uid = item.uid if type_ is ChangeType.DELETED else ""
        left = type_ is ChangeType.LEFT and not listed
        return cls(version_number(item.resource_version), item.digest, deleted_uid, left)

    def covers(self, change: Change) -> bool:
        """Whether it is this change, or a later one."""
        item, deleted = change.item, change.type is ChangeType.DELETED
        if self.deleted_uid and self.deleted_uid == item.uid:
            return True  # A deletion that a listing revealed has the version of an earlier change.
        if (version := version_number(item.resource_version)) and version < self.version:
            return True
        same = version == self.version if version else item.digest == self.digest
        stayed = self.left and change.type is not ChangeType.LEFT  # It has left the other feed only.
        return same and not (deleted or stayed)


def overlap(one: Feed, other: Feed) -> bool:
    """Whether two feeds may bring the same version of an object."""
    return one.form == other.form and (one.namespace in ("", other.namespace) or not other.namespace)


def stored_by_others(tx: Transaction, feed: int, ids: Iterable[int]) -> dict[int, Stored]:
    """Those of these objects whose latest event came from another feed, since this one's listing began."""
    row, listing = events.c, sa.func.coalesce(feeds.c.listing, feeds.c.whole_listing, 0)
    since = sa.select(listing).where(feeds.c.id == feed).scalar_subquery()
    query = sa.select(row.object, row.type, row.listed, row.resource_version, row.digest)
    query = (
        query.select_from(objects)
        .join(events, row.id == latest_event(tx, feed))
        .where(row.feed != feed, row.position > since)
    )
    found = tx.among(query, objects.c.id, list(ids))
    ended = contents.load(tx, [each.digest.hex() for each in found if each.type == ChangeType.DELETED])
    return {
        each.object: Stored(
            version_number(each.resource_version),
            each.digest.hex(),
            Item.of(ended[each.digest.hex()]).uid if each.type == ChangeType.DELETED else "",
            each.type == ChangeType.LEFT and not each.listed,
        )
        for each in found
    }


def note_overtaken(tx: Transaction, feed: int, *, by: int, position: int, at: float) -> None:
    """Another feed's listing has revealed changes first. What led up to them will not be stored any more."""
    if not tx.first(schema.gaps.select().filter_by(cluster=tx.cluster, feed=feed, until=None)):
        since = tx.scalar(sa.select(sa.func.max(feeds.c.seen_at)).where(feeds.c.id.in_([feed, by])))
        gaps.open_in_feed(
            tx, feed, "objects changed while the kind was listed with another filter or namespace", since
        )
        gaps.close_in_feed(tx, feed, position, at)
