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
from operator import attrgetter
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Item, Ref, version_number
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed
from decklog.data.streams.records import Record
from decklog.store.db import contents
from decklog.store.db.database import Transaction
from decklog.store.db.schema import events, feeds, object_id
from decklog.store.ingest import crossings, listings, overlaps, quota_sync
from decklog.store.ingest.choosing import Chooser
from decklog.store.ingest.tracking import Tracking
from decklog.store.query import gaps, objects, spans, versions

_LOOK_AHEAD_BATCHES = 500  # One query for overlapping feeds serves this many. A listing starts it anew.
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
        self._feeds: dict[Feed, int] = {}
        self._overlapping: dict[int, dict[int, str]] = {}
        """For each feed, the others that have some of its objects, with their namespaces."""
        self._contested: set[int] = set()
        """The feeds that may bring what another has stored already."""
        self._by_others: dict[int, dict[int, overlaps.Stored | None]] = {}
        """For such a feed, what `overlaps.stored_by_others` would say of the objects that were looked up.

        `_note_latest` keeps it current, so that a batch of events needs neither a flush nor a query.
        """
        self._in_gap = gaps.open_feeds(tx)
        """The feeds that have lost changes, and have not been listed since."""
        # Gathered from the batches so far, for `_flush` to write with one statement a table.
        self._items: list[Item] = []
        self._refs: dict[int, Ref] = {}
        self._rows: list[tuple[Any, ...]] = []
        self._deleted: set[int] = set()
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
                    self._tracking.look_up(feed, position, batch, batches)
                elif feed in self._in_gap:  # Choosing then compares with stored content.
                    self._flush()
                batch = self._tracking.choose(feed, sequence, batch, in_gap=feed in self._in_gap)
            self._items += [change.item for change in batch.changes]
            if batch.type is BatchType.EVENTS:
                for change in self._new_changes(feed, batch, batches, number):
                    type_, listed = change.type, self._tracking.comes_unannounced(feed, change)
                    if self._deleted and self._is_just_deleted(batch, change.item):
                        self._flush()  # A deletion ends a quota only while it is its name's latest event.
                    if change.entered:
                        self._flush()
                        type_, listed = crossings.entering(self._tx, feed, batch.feed, change.item)
                    id_ = self._add(feed, position, batch, type_, change.item, listed=listed)
                    if self._by_others:
                        self._note_latest(feed, id_, overlaps.Stored.of(type_, change.item, listed=listed))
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

    def _is_just_deleted(self, batch: Batch, item: Item) -> bool:
        return object_id(self._tx.cluster, batch.feed.kind.ref(*item.key)) in self._deleted

    def _forget(self) -> None:
        """What was looked up for batches of events does not follow the other ways in which rows come."""
        self._tracking.forget()
        self._by_others.clear()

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
            self._note_overlaps(own, [row for other, row in rows.items() if overlaps.overlap(feed, other)])
        return found

    def _note_overlaps(self, own: Any, others: list[Any]) -> None:
        """Note the feeds that share objects with this one, and which of them must look for repeats.

        This one need not, if the others have been silent since it was listed. The rows do not show yet what
        those have brought in this transaction.
        """
        for other in others:
            self._overlapping.setdefault(own.id, {})[other.id] = other.namespace
            self._overlapping.setdefault(other.id, {})[own.id] = own.namespace
            self._contested.add(other.id)
            if (other.seen_position or 0) > (own.whole_listing or 0) or other.id in self._feeds.values():
                self._contested.add(own.id)

    def _new_changes(
        self, feed: int, batch: Batch, batches: Sequence[tuple[int, Batch]], number: int
    ) -> list[Change]:
        """The changes that no other feed has stored. The batch has this `number` among the `batches`."""
        if feed not in self._contested:
            return batch.changes
        known, ids = self._by_others.setdefault(feed, {}), self._ids(batch)
        if not all(id_ in known for id_ in ids):
            self._flush()
            following = (each for _, each in batches[number + 1 : number + _LOOK_AHEAD_BATCHES])
            alike = (each for each in following if each.type is batch.type and each.feed == batch.feed)
            wanted = set(ids).union(*map(self._ids, alike)) - known.keys()
            known |= dict.fromkeys(wanted) | overlaps.stored_by_others(self._tx, feed, wanted)
        pairs = zip(batch.changes, map(known.get, ids), strict=True)
        return [change for change, other in pairs if not (other and other.covers(change))]

    def _note_latest(self, feed: int, id_: int, latest: overlaps.Stored) -> None:
        """This feed has brought the object's latest event."""
        for each, known in self._by_others.items():
            if each == feed:
                known[id_] = None
            elif each in self._overlapping.get(feed, ()):
                known[id_] = latest

    def _ids(self, batch: Batch) -> list[int]:
        return listings.ids_of(self._tx, batch.feed.kind.ref(), [change.item for change in batch.changes])

    def _stored_by_others(self, feed: int, batch: Batch, items: list[Item]) -> list[overlaps.Stored | None]:
        """For each item, what an overlapping feed has lately stored of its object. Flush first."""
        if feed not in self._contested:
            return [None] * len(items)
        ids = listings.ids_of(self._tx, batch.feed.kind.ref(), items)
        return list(map(overlaps.stored_by_others(self._tx, feed, ids).get, ids))

    def _add(
        self, feed: int, position: int, batch: Batch, type_: ChangeType, item: Item, *, listed: bool = True
    ) -> int:
        """Gather the row of one event. Returns its object's id."""
        cluster = self._tx.cluster
        ref = batch.feed.kind.ref(item.namespace, item.name)
        self._refs[id_ := object_id(cluster, ref)] = ref
        if type_ is ChangeType.DELETED:
            self._deleted.add(id_)
        # Like what a listing reveals, an edit in a gap may differ from the last event by several requests.
        listed |= type_ is ChangeType.MODIFIED and feed in self._in_gap
        digest = bytes.fromhex(item.digest)
        self._rows.append(
            (cluster, feed, id_, position, batch.time, str(type_), listed, item.resource_version, digest)
        )
        return id_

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
        stored, count = self._stored_by_others(feed, batch, [item for item, _ in changed]), 0
        for (item, old), other in zip(changed, stored, strict=True):
            if other and other.covers(Change(ChangeType.MODIFIED, item)):
                continue
            if old is not None and Item.of(previous[old.digest.hex()]).uid != item.uid:
                self._add(feed, position, batch, ChangeType.DELETED, _last_state(old))
                old = None
            self._add(feed, position, batch, ChangeType.ADDED if old is None else ChangeType.MODIFIED, item)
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
            stored = self._stored_by_others(feed, batch, missing)
            for (_, type_), item, other in zip(ended, missing, stored, strict=True):
                if not (other and other.version > version_number(batch.resource_version)):
                    self._add(feed, position, batch, type_, item)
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
            for overtaken, namespace in self._overlapping.get(feed, {}).items():
                if not namespace or namespace in changed_in:
                    overlaps.note_overtaken(tx, overtaken, by=feed, position=position, at=batch.time)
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
        if self._deleted:
            quota_sync.end_deleted(self._tx, self._deleted)
            self._deleted = set()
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
