"""Makes rows of `events` from the batches of the EVENTS stream.

Each change that the watcher saw becomes one row, which names the object's content by digest. The content
itself goes to `contents`.

A listing mostly repeats what is stored already. Its pages wait in `listing_pages` until its END. The listing
is then compared with the feed's *view*, which is the latest event of each of its objects, and only the
differences become rows. An object that the listing lacks gets a deletion, or under a filter what
`decklog.store.ingest.crossings` says.

Feeds that overlap share their objects' events; see `decklog.store.ingest.overlaps`. Of a sparse feed,
`EventWriter.write` keeps only the changes of objects that mattered; see `decklog.store.ingest.choosing`.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Item, Ref, version_number
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed
from decklog.data.streams.records import Record
from decklog.store.db import contents
from decklog.store.db.database import Transaction
from decklog.store.db.schema import events, feeds
from decklog.store.ingest import crossings, listings, quota_sync
from decklog.store.ingest.choosing import Chooser
from decklog.store.ingest.overlaps import Overlaps
from decklog.store.ingest.tracking import Tracking
from decklog.store.query import gaps, objects, spans, versions

_LOOK_AHEAD_BATCHES = 500  # One query for overlapping feeds serves this many.
_KIND_KEY = ("cluster", "api_group", "version", "kind", "plural")
_FIND_FEEDS = feeds.select().filter_by(**{name: sa.bindparam(name) for name in _KIND_KEY})
_UPDATE_FEED = feeds.update().where(feeds.c.id == sa.bindparam("feed"))


class EventWriter:
    """Writes batches within one transaction.

    `base` is added to a stream sequence to give the number that rows hold (see `decklog.store.db.positions`).
    """

    def __init__(self, tx: Transaction, base: int, chooser: Chooser) -> None:
        self._tx = tx
        self._base = base
        self._chooser = chooser
        self._tracking = Tracking(tx, chooser)
        self._overlaps = Overlaps(tx)
        self._feeds: dict[Feed, int] = {}
        self._in_gap = gaps.open_feeds(tx)
        """The feeds that have lost changes, and have not been listed since."""
        # Gathered from the batches so far, for `_flush` to write with one statement a table.
        self._items: list[Item] = []
        self._refs: dict[int, Ref] = {}
        self._rows: list[tuple[Any, ...]] = []
        self._seen: dict[int, tuple[int, float]] = {}

    def write(self, batches: Sequence[tuple[int, Batch]]) -> None:
        """Store batches, each with its stream sequence. Changes become rows in `_add` and `_flush`."""
        # Records that still wait in the inbox may have read objects of a sparse feed. Each is tracked from
        # the place in EVENTS at which its reconcile ran, so that its later changes here are kept.
        ahead = sorted(self._chooser.ahead, key=lambda record: -record.position.sequence)
        for number, (sequence, batch) in enumerate(batches):
            passed = []
            while ahead and ahead[-1].position.sequence < sequence:
                passed.append(ahead.pop())
            self.track(passed, sequence - 1)
            feed, position = self._feed_id(batch.feed), self._base + sequence
            if batch.writers is not None:  # The feed is sparse.
                if not self._tracking.knows(feed, batch):
                    self._flush()
                    self._tracking.look_up(feed, position, batch, self._ids_ahead(batches[number:]))
                elif feed in self._in_gap:  # Choosing then compares with stored content.
                    self._flush()
                batch = self._tracking.choose(feed, sequence, batch, in_gap=feed in self._in_gap)
            self._items += [change.item for change in batch.changes]
            if batch.type is BatchType.EVENTS:
                for id_, change in self._new_changes(feed, batch, batches, number):
                    type_, listed = change.type, self._tracking.comes_unannounced(feed, change)
                    if change.entered:
                        self._flush()
                        type_, listed = crossings.entering(self._tx, feed, batch.feed, change.item)
                    self._add(feed, position, batch, id_, type_, change.item, listed=listed)
                    self._overlaps.note(feed, id_, type_, change.item, listed=listed)
                if batch.missed_since is not None:
                    gaps.mark_delay(self._tx, feed, batch.missed_since, batch.time, position)
                self._seen[feed] = (position, batch.time)
                continue
            self._flush()  # A listing is compared with the stored events, so they must all be there.
            if batch.type is BatchType.BEGIN:
                self._begin(feed, position, batch)
            elif batch.type is BatchType.UNAVAILABLE:
                gaps.open_in_feed(self._tx, feed, batch.detail)
            elif self._tx.scalar(sa.select(feeds.c.listing).filter_by(id=feed)) == self._base + batch.listing:
                # Only the listing that is open counts. One that a gap has cut into was given up.
                items = [change.item for change in batch.changes]
                listings.add_page(self._tx, feed, position, items, batch.strangers)
                if batch.type is BatchType.END:
                    self._end(feed, position, batch)
            self._in_gap = gaps.open_feeds(self._tx)
            self._forget()
        self._flush()

    def track(self, records: Sequence[Record], sequence: int) -> None:
        """Begin to track the objects that these records carry. EVENTS is written up to this sequence."""
        for source, current in self._chooser.current_versions(records, sequence).items():
            self._flush()
            feed = self._feed_id(source)
            if feed in self._in_gap or (at := self._tracking.settled_at(feed)) is None:
                continue
            changed = self._tracking.begin(feed, source.kind.ref(), current)
            self._items += [item for item, _ in changed]
            self._reveal(feed, self._base + sequence, Batch(source, BatchType.END, at), changed)
            self._flush()
            self._forget()

    def _forget(self) -> None:
        """What was looked up for batches of events does not follow the other ways in which rows come."""
        self._tracking.forget()
        self._overlaps.forget()

    def _feed_id(self, feed: Feed) -> int:
        if (found := self._feeds.get(feed)) is None:
            kind = feed.kind
            values = (self._tx.cluster, kind.group, kind.version, kind.kind, kind.plural)
            key = dict(zip(_KIND_KEY, values, strict=True))
            rows = {versions.feed_of(row): row for row in self._tx.connection.execute(_FIND_FEEDS, key)}
            if (own := rows.pop(feed, None)) is None:
                filter_text = msgspec.json.encode(feed.filter).decode() if feed.filter else ""
                add = feeds.insert().values(
                    **key, namespace=feed.namespace, namespaced=kind.namespaced, names="", filter=filter_text
                )
                own = self._tx.first(add.returning(feeds))
            found = self._feeds[feed] = own.id
            self._overlaps.meet(own, rows.values())
        return found

    def _new_changes(
        self, feed: int, batch: Batch, batches: Sequence[tuple[int, Batch]], number: int
    ) -> list[tuple[int, Change]]:
        """The changes that no other feed has stored, with their objects' ids. This is batch `number`."""
        ids = self._ids(batch, [change.item for change in batch.changes])
        changes = list(zip(ids, batch.changes, strict=True))
        if feed not in self._overlaps.contested:
            return changes
        if not self._overlaps.knows(feed, ids):
            self._flush()
            ahead = self._ids_ahead(batches[number : number + _LOOK_AHEAD_BATCHES])
            self._overlaps.look_up(feed, ahead)
        return [(id_, change) for id_, change in changes if not self._overlaps.is_repeat(feed, id_, change)]

    def _ids_ahead(self, batches: Sequence[tuple[int, Batch]]) -> set[int]:
        """The objects of the first batch, and of its feed's next ones, so that one query serves them all.

        It looks no further than to a listing, after which all that was looked up is forgotten.
        """
        first = batches[0][1]
        run = list(takewhile(lambda each: each.type is BatchType.EVENTS, (each for _, each in batches)))
        items = [change.item for each in run or [first] if each.feed == first.feed for change in each.changes]
        return set(self._ids(first, items))

    def _ids(self, batch: Batch, items: Sequence[Item]) -> list[int]:
        return listings.ids_of(self._tx, batch.feed.kind.ref(), items)

    def _add(
        self,
        feed: int,
        position: int,
        batch: Batch,
        id_: int,
        type_: ChangeType,
        item: Item,
        *,
        listed: bool = True,
    ) -> None:
        """Gather the row of one event of the object with this id."""
        cluster = self._tx.cluster
        self._refs[id_] = batch.feed.kind.ref(item.namespace, item.name)
        # Like what a listing reveals, an edit in a gap may differ from the last event by several requests.
        listed |= type_ is ChangeType.MODIFIED and feed in self._in_gap
        digest = bytes.fromhex(item.digest)
        self._rows.append(
            (cluster, feed, id_, position, batch.time, str(type_), listed, item.resource_version, digest)
        )

    def _begin(self, feed: int, position: int, batch: Batch) -> None:
        """Open a listing in place of any unfinished one, and a gap if the watcher reports one."""
        listings.discard(self._tx, feed)
        self._update(feed, listing=position, names=" ".join(batch.names) or feeds.c.names)
        if batch.gap:
            gaps.open_in_feed(
                self._tx, feed, batch.detail or "the kind was not being watched", batch.missed_since
            )

    def _reveal(self, feed: int, position: int, batch: Batch, changed: list[tuple[Item, Any]]) -> int:
        """Add the events that lead from rows of the view, or from None, to these versions.

        Returns how many of them stand for changes. The others are of Secrets that are as they were, but of
        which the watcher now publishes more or less.
        """
        previous = contents.load(self._tx, [old.digest.hex() for _, old in changed if old])
        ids, count = self._ids(batch, [item for item, _ in changed]), 0
        stored = self._overlaps.stored_by_others(feed, ids)
        for (item, old), id_, other in zip(changed, ids, stored, strict=True):
            if other and other.covers(Change(ChangeType.MODIFIED, item)):
                continue
            if old is not None and Item.of(previous[old.digest.hex()]).uid != item.uid:
                self._add(feed, position, batch, id_, ChangeType.DELETED, _last_state(old))
                old = None
            type_ = ChangeType.ADDED if old is None else ChangeType.MODIFIED
            self._add(feed, position, batch, id_, type_, item)
            count += not (batch.feed.kind.is_secret and old and old.resource_version == item.resource_version)
        return count

    def _compare(self, feed: int, position: int, batch: Batch) -> set[str]:
        """Add an event for each difference between the listing and the view. Returns their namespaces."""
        tx, kind, changed_in = self._tx, batch.feed.kind.ref(batch.feed.namespace), set[str]()
        if batch.writers is None:
            # A filtered listing cannot tell whether what it lacks was deleted. One of all objects can.
            held = versions.view(tx, feed, kind, with_left=not batch.feed.filter.is_partial)
        else:
            held = self._tracking.view(feed, kind)
        unlisted = tx.scalar(sa.select(sa.func.count()).select_from(held.subquery()))
        for page in listings.pages(tx, feed):
            changed, known = self._tracking.compare(feed, kind, page, whole=batch.writers is None)
            unlisted -= known
            if self._reveal(feed, position, batch, changed):
                changed_in.update(ref.namespace for ref in self._refs.values())
            self._flush()
        strangers = cache(partial(listings.strangers, tx, feed))
        for rows in listings.missing(tx, feed, kind, held) if unlisted else ():
            ended = list(crossings.endings(tx, feed, batch, rows, strangers))
            missing = [_last_state(row) for row, _ in ended]
            stored = self._overlaps.stored_by_others(feed, ids := self._ids(batch, missing))
            for (_, type_), item, id_, other in zip(ended, missing, ids, stored, strict=True):
                if not (other and other.version > version_number(batch.resource_version)):
                    self._add(feed, position, batch, id_, type_, item)
                    changed_in.add(item.namespace)
            self._flush()
        return changed_in

    def _end(self, feed: int, position: int, batch: Batch) -> None:
        """Bring the view up to the listing, and close the feed's gap."""
        tx = self._tx
        if batch.gap:
            gaps.open_in_feed(tx, feed, "the API server was refusing the listing")
        # The watch missed whatever differs, and each difference may stand for several changes.
        if changed_in := self._compare(feed, position, batch):
            gaps.open_in_feed(tx, feed, "objects changed while the kind was being listed again")
            self._overlaps.note_overtaking(feed, changed_in, position, batch.time)
        if batch.writers is None:
            self._tracking.end_period(feed, position, batch.time)
        listings.discard(tx, feed)
        self._update(
            feed,
            listing=None,
            whole_listing=self._base + batch.listing,
            listed_position=sa.func.coalesce(feeds.c.listed_position, position),
            listed_at=sa.func.coalesce(feeds.c.listed_at, batch.time),
        )
        self._seen[feed] = (position, batch.time)
        gaps.close_in_feed(tx, feed, position, batch.time)

    def _update(self, feed: int, **values: object) -> None:
        self._tx.connection.execute(_UPDATE_FEED.values(values), {"feed": feed})

    def _flush(self) -> None:
        # An object's versions, and its children's, mostly share a name and much of their content.
        self._items.sort(key=attrgetter("namespace", "name"))
        contents.store(self._tx, {item.digest: item.body for item in self._items})
        objects.register(self._tx, self._refs)
        ids = self._tx.append_numbered(events, self._rows)
        spans.note(self._tx, self._spanned(ids))
        if deleted := {id_ for _, _, id_, _, _, type_, *_ in self._rows if type_ == ChangeType.DELETED}:
            quota_sync.end_deleted(self._tx, deleted)
        if seen := [{"feed": f, "seen_position": p, "seen_at": at} for f, (p, at) in self._seen.items()]:
            self._tx.connection.execute(_UPDATE_FEED, seen)
        self._items, self._refs, self._rows, self._seen = [], {}, [], {}

    def _spanned(self, ids: list[int]) -> Iterator[tuple[int, float, spans.Named]]:
        """The new rows, which got these ids, as `spans.note` takes them."""
        for id_, (_, _, object_, position, _, type_, *_) in zip(ids, self._rows, strict=True):
            ref = self._refs[object_]
            facets = (("event kind", ref.kind), ("event namespace", ref.namespace), ("event type", type_))
            yield id_, id_, facets
            yield id_, position, ((spans.POSITION, ""),)


def _last_state(row: Any) -> Item:
    """The item for a deletion that only a listing revealed: the last version that was seen."""
    return Item(row.namespace, row.name, "", row.resource_version, row.digest.hex(), b"")
