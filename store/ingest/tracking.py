"""Knows, within one transaction, which objects of the sparse feeds are tracked.

Of a *sparse* feed, history keeps only the objects that mattered to a controller. Such an object is *tracked*:
all its changes are stored. `decklog.store.ingest.choosing` says when that begins.

Each batch of EVENTS says whether its feed is sparse. This module notes in `sparse_periods` when a feed starts
and stops being so, which `decklog.store.query.sparse` reads.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Item, Key, Ref, version_number
from decklog.data.streams.events import ENDINGS, Batch, BatchType, Change, ChangeType
from decklog.store.db import contents
from decklog.store.db.database import Transaction
from decklog.store.db.schema import carried_over, feeds, sparse_periods
from decklog.store.ingest import listings
from decklog.store.ingest.choosing import Chooser
from decklog.store.query import sparse, versions


class Tracking:
    """Events must be flushed before any call that reads the view."""

    def __init__(self, tx: Transaction, chooser: Chooser) -> None:
        self._tx = tx
        self._chooser = chooser
        self._periods = sparse.open_periods(tx)
        self._tracked: dict[int, dict[Key, str]] = {}
        """For each feed that was looked up, the digests of the tracked objects among the changed ones."""

    def view(self, feed: int, covered: Ref | None, *, whole: bool = False) -> sa.Select[Any]:
        """As `versions.view`, but in a sparse period only of the tracked objects, unless `whole`."""
        held = versions.view(self._tx, feed, covered)
        return held if whole else held.where(sparse.is_tracked(self._periods[feed]))

    def knows(self, feed: int, batch: Batch) -> bool:
        """Whether the batch's objects have been looked up."""
        return feed in self._tracked and batch.type is BatchType.EVENTS

    def forget(self) -> None:
        self._tracked.clear()

    def look_up(self, feed: int, position: int, batch: Batch, ids: Collection[int]) -> None:
        """Open the feed's period if need be. `ids` are all the objects that may change before `forget`."""
        tx = self._tx
        if feed not in self._periods:
            row = {"cluster": tx.cluster, "feed": feed, "since": batch.time, "since_position": position}
            self._periods[feed] = tx.first(sparse_periods.insert().values(row).returning(sparse_periods))
        rows = listings.rows_of(tx, self.view(feed, None), ids).values()
        self._tracked[feed] = {Key(row.namespace, row.name): row.digest.hex() for row in rows}

    def choose(self, feed: int, sequence: int, batch: Batch, *, in_gap: bool) -> Batch:
        """The batch with only the changes that are to be stored."""
        tracked = set(self._tracked[feed].keys() & {change.item.key for change in batch.changes})
        if in_gap or batch.type is not BatchType.EVENTS:
            tracked -= self._replaced(feed, [change.item for change in batch.changes])
        return msgspec.structs.replace(batch, changes=self._chooser.choose(sequence, batch, tracked))

    def _replaced(self, feed: int, items: Sequence[Item]) -> set[Key]:
        """The tracked objects whose names other objects have taken while no event could tell."""
        known = self._tracked[feed]
        changed = [item for item in items if known.get(item.key, item.digest) != item.digest]
        bodies = contents.load(self._tx, [known[item.key] for item in changed])
        earlier = ((item, bodies.get(known[item.key])) for item in changed)
        return {item.key for item, body in earlier if body and Item.of(body).uid != item.uid}

    def comes_unannounced(self, feed: int, change: Change) -> bool:
        """Note a change that is being stored. True if earlier changes of its object may have been dropped."""
        if (tracked := self._tracked.get(feed)) is None:
            return False
        was_tracked = tracked.pop(change.item.key, None) is not None
        if change.type not in ENDINGS:
            tracked[change.item.key] = change.item.digest
        return not was_tracked and change.type is not ChangeType.ADDED

    def compare(
        self, feed: int, kind: Ref, items: Sequence[Item], *, whole: bool
    ) -> tuple[list[tuple[Item, Any]], int]:
        """The items that differ from their last events, each with that event's row of the view or None.

        Also returns how many of the items `view` had. From now on, it has the unchanged ones too.
        """
        tx, ids = self._tx, listings.ids_of(self._tx, kind, items)
        rows = listings.rows_of(tx, self.view(feed, None, whole=True), ids)
        known = rows if whole else listings.rows_of(tx, self.view(feed, None), rows)
        pairs = {id_: (item, rows.get(id_)) for id_, item in zip(ids, items, strict=True)}
        same = {id_ for id_, (item, old) in pairs.items() if old and old.digest.hex() == item.digest}
        tx.append(carried_over, [(self._periods[feed].id, id_) for id_ in same - known.keys()])
        return [pair for id_, pair in pairs.items() if id_ not in same], len(known)

    def begin(self, feed: int, kind: Ref, items: Sequence[Item]) -> list[tuple[Item, Any]]:
        """As `compare`, for those of these current versions whose objects have no event in this period."""
        tx, ids = self._tx, listings.ids_of(self._tx, kind, items)
        query = versions.latest_events(tx, feed).where(sparse.is_tracked(self._periods[feed]))
        known = listings.rows_of(tx, query, ids)
        # After a deletion, only a later object of that name can be the current one.
        new = [
            item
            for id_, item in zip(ids, items, strict=True)
            if (row := known.get(id_)) is None or (row.type in ENDINGS and _is_later(item, row))
        ]
        return self.compare(feed, kind, new, whole=False)[0]

    def settled_at(self, feed: int) -> float | None:
        """The time of the latest stored batch, if the feed is sparse and no listing of it is under way."""
        rows = {row.id: row for row in self._tx.rows(feeds.select().filter_by(cluster=self._tx.cluster))}
        if feed not in self._periods or rows[feed].listed_at is None or rows[feed].listing is not None:
            return None
        return float(max(row.seen_at or 0 for row in rows.values()))

    def end_period(self, feed: int, position: int, at: float) -> None:
        """A listing has been stored whole."""
        if (ended := self._periods.pop(feed, None)) is not None:
            update = sparse_periods.update().filter_by(id=ended.id)
            self._tx.connection.execute(update.values(until=at, until_position=position))


def _is_later(item: Item, row: Any) -> bool:
    return version_number(item.resource_version) > version_number(row.resource_version)
