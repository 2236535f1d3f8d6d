"""Keeps a change from being stored twice when two feeds bring it.

A kind may be watched both cluster-wide and in single namespaces, or with several filters. A change may then
come from two watches, either of which may be ahead, and history keeps whichever comes first.

Versions are compared only with what the other feed has stored since this one's listing began. The listing is
newer than all before that, whatever the versions say, and they do go back when etcd is restored.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from decklog.data.objects import Item, version_number
from decklog.data.streams.events import Change, ChangeType, Feed
from decklog.store.db import contents, schema
from decklog.store.db.database import Transaction
from decklog.store.db.schema import events, feeds, objects
from decklog.store.query import gaps
from decklog.store.query.versions import feed_of, latest_event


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


class Overlaps:
    """Knows, within one transaction, which feeds overlap, and what each has stored of the others' objects.

    Feeds and objects are named by their ids. Events must be flushed before `look_up` and `stored_by_others`.
    """

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._met: set[int] = set()
        """The feeds that have brought a batch."""
        self._overlapping: dict[int, dict[int, str]] = {}
        """For each feed, the others that have some of its objects, with their namespaces."""
        self.contested: set[int] = set()
        """The feeds that may bring what another has stored already."""
        self._by_others: dict[int, dict[int, Stored | None]] = {}
        """For such a feed, what `stored_by_others` would say of the objects that were looked up.

        `note` keeps it current, so that a batch of events needs neither a flush nor a query.
        """

    def meet(self, own: Any, of_the_kind: Iterable[Any]) -> None:
        """A feed brings its first batch. These are its row of `feeds`, and those of its kind's other feeds.

        It need not look for repeats, if the others have been silent since it was listed. The rows do not show
        yet what those have brought in this transaction.
        """
        self._met.add(own.id)
        for other in (row for row in of_the_kind if _overlap(feed_of(own), feed_of(row))):
            self._overlapping.setdefault(own.id, {})[other.id] = other.namespace
            self._overlapping.setdefault(other.id, {})[own.id] = own.namespace
            self.contested.add(other.id)
            if (other.seen_position or 0) > (own.whole_listing or 0) or other.id in self._met:
                self.contested.add(own.id)

    def knows(self, feed: int, ids: Iterable[int]) -> bool:
        """Whether these objects have been looked up."""
        known = self._by_others.setdefault(feed, {})
        return all(id_ in known for id_ in ids)

    def look_up(self, feed: int, ids: Iterable[int]) -> None:
        known = self._by_others.setdefault(feed, {})
        wanted = list(set(ids) - known.keys())
        known.update(zip(wanted, self.stored_by_others(feed, wanted), strict=True))

    def is_repeat(self, feed: int, id_: int, change: Change) -> bool:
        """Whether another feed has stored this change of an object that was looked up, or a later one."""
        other = self._by_others[feed][id_]
        return other is not None and other.covers(change)

    def note(self, feed: int, id_: int, type_: ChangeType, item: Item, *, listed: bool) -> None:
        """This feed has brought the object's latest event."""
        for each, known in self._by_others.items():
            if each == feed:
                known[id_] = None
            elif each in self._overlapping.get(feed, ()):
                known[id_] = Stored.of(type_, item, listed=listed)

    def forget(self) -> None:
        self._by_others.clear()

    def stored_by_others(self, feed: int, ids: Sequence[int]) -> list[Stored | None]:
        """Each object's latest event, if it came from another feed since this one's listing began."""
        if feed not in self.contested:
            return [None] * len(ids)
        tx, row, listing = self._tx, events.c, sa.func.coalesce(feeds.c.listing, feeds.c.whole_listing, 0)
        since = sa.select(listing).where(feeds.c.id == feed).scalar_subquery()
        query = (
            sa.select(row.object, row.type, row.listed, row.resource_version, row.digest)
            .select_from(objects)
            .join(events, row.id == latest_event(tx, feed))
            .where(row.feed != feed, row.position > since)
        )
        found = tx.among(query, objects.c.id, ids)
        ended = contents.load(tx, [each.digest.hex() for each in found if each.type == ChangeType.DELETED])
        stored = {}
        for id_, type_, listed, version, digest in found:
            uid = Item.of(ended[digest.hex()]).uid if type_ == ChangeType.DELETED else ""
            item = Item("", "", uid, version, digest.hex(), b"")
            stored[id_] = Stored.of(ChangeType(type_), item, listed=listed)
        return list(map(stored.get, ids))

    def note_overtaking(self, feed: int, namespaces: set[str], position: int, at: float) -> None:
        """A listing has revealed changes in these namespaces before the feeds that overlap it brought them.

        What led up to the changes will not be stored any more, so each of those feeds gets a gap.
        """
        tx, cause = self._tx, "objects changed while the kind was listed with another filter or namespace"
        for other, namespace in self._overlapping.get(feed, {}).items():
            open_gap = schema.gaps.select().filter_by(cluster=tx.cluster, feed=other, until=None)
            if (not namespace or namespace in namespaces) and not tx.first(open_gap):
                last_seen = sa.select(sa.func.max(feeds.c.seen_at)).where(feeds.c.id.in_([feed, other]))
                gaps.open_in_feed(tx, other, cause, tx.scalar(last_seen))
                gaps.close_in_feed(tx, other, position, at)


def _overlap(one: Feed, other: Feed) -> bool:
    """Whether two feeds may bring the same version of an object."""
    return one.form == other.form and (one.namespace in ("", other.namespace) or not other.namespace)
