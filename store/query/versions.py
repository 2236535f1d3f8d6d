"""Shows objects as they were, at a time or at a position of the EVENTS stream.

No snapshots are stored. An object's state at a moment is its last event up to then, and it did not exist if
that is a deletion. An answer comes with the gaps that the moment falls in, since it may then be wrong.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.filters import EVERYTHING, Filter
from decklog.data.objects import Item, Kind, Ref
from decklog.data.streams.events import ENDINGS, ChangeType, Feed, Position
from decklog.store.db import contents, positions, schema
from decklog.store.db.database import Transaction
from decklog.store.db.errors import NotRecorded
from decklog.store.db.schema import clusters, events, feeds, object_id, objects
from decklog.store.db.walking import along
from decklog.store.query import gaps, spans, sparse
from decklog.store.query.gaps import Gap

Moment = Position | float | None
"""A position of the EVENTS stream, a time, or None for the latest that is stored."""

# While all is well, a recorder notes that a feed is watched at least this often.
_NOTED_WITHIN_SECONDS = 30
# An earlier release noted nothing, but its watcher listed every feed about once an hour.
_LISTED_WITHIN_SECONDS = 4200
_SAME_OBJECT = events.alias()  # Making one takes longer than most queries do.


class Snapshot(msgspec.Struct, frozen=True):
    items: list[Item]
    """Sorted by namespace and name."""
    gaps: list[Gap]
    """Gaps that the moment falls in. With any, the cluster may have held something else."""
    seen_at: float
    """When the watcher last reported on the kind. Nothing is known of later changes."""
    filter: Filter = EVERYTHING
    """What was being recorded of the kind."""


def recorded_feeds(tx: Transaction) -> list[Feed]:
    """The feeds that have been listed in full at least once."""
    query = feeds.select().filter_by(cluster=tx.cluster).where(feeds.c.listed_at.is_not(None))
    return [feed_of(row) for row in tx.rows(query.order_by(feeds.c.id))]


def feed_of(row: Any) -> Feed:
    kind = Kind(row.api_group, row.version, row.kind, row.plural, row.namespaced)
    return Feed(
        kind, row.namespace, msgspec.json.decode(row.filter, type=Filter) if row.filter else EVERYTHING
    )


def feeds_by_id(tx: Transaction) -> dict[int, Feed]:
    return {row.id: feed_of(row) for row in tx.rows(feeds.select().filter_by(cluster=tx.cluster))}


def same_version(known: dict[int, Feed], feed: Any, other: Any) -> Any:
    """The condition that two feeds of one object show it in one form, and so share its events.

    The ids are spelled out. A subquery would seem so costly to PostgreSQL that it read every event instead.
    """
    first = {(each.form, each.namespace): id_ for id_, each in reversed(known.items())}
    leaders = {id_: first.get((f.form, "")) or first[f.form, f.namespace] for id_, f in known.items()}
    within = {id_: leader for id_, leader in leaders.items() if leader != id_}
    if not within:
        return feed + 0 == other  # The sum, here and elsewhere, keeps both engines on the object's index.
    return sa.case(within, value=feed, else_=feed) == sa.case(within, value=other, else_=other)


def latest_event(tx: Transaction, feed: int, last_event: int | None = None) -> sa.ScalarSelect[int]:
    """For a query on `objects`: the id of each one's latest event at this feed's API version."""
    earlier = _SAME_OBJECT.c
    latest = sa.select(earlier.id).where(same_version(feeds_by_id(tx), earlier.feed, sa.literal(feed)))
    if last_event is not None:
        latest = latest.where(earlier.id <= last_event)
    # A scalar subquery makes both engines seek once per object instead of reading every event.
    return along(tx, latest, earlier, objects.c.id).limit(1).scalar_subquery()


def latest_events(tx: Transaction, feed: int, last_event: int | None = None) -> sa.Select[Any]:
    """Selects the name of each object, and the type and version of its latest event."""
    columns = (objects.c.namespace, objects.c.name, events.c.type, events.c.resource_version, events.c.digest)
    latest = events.c.id == latest_event(tx, feed, last_event)
    return sa.select(*columns, events.c.feed).select_from(objects).join(events, latest)


def view(
    tx: Transaction, feed: int, covered: Ref | None, last_event: int | None = None, *, with_left: bool = False
) -> sa.Select[Any]:
    """Selects the name and version of each object that a feed held after an event.

    `with_left` adds those whose latest event says that they left some feed's filter.

    `covered` names the kind, and a namespace unless the feed has them all and all are wanted. It is None for
    a caller that narrows the query to ids, so that no planner reads the whole kind to find them.
    """
    where = []
    if covered is not None:
        where += [objects.c.cluster == tx.cluster, objects.c.kind == covered.kind]
        where += [objects.c.api_group == covered.group]
        where += [objects.c.namespace == covered.namespace] if covered.namespace else []
    endings = [each.value for each in ((ChangeType.DELETED,) if with_left else ENDINGS)]
    return latest_events(tx, feed, last_event).where(*where, events.c.type.not_in(endings))


def last_event_by(tx: Transaction, column: sa.Column[Any], value: float) -> int:
    """The id of the last event up to a time; 0 when there is none."""
    in_feed = sa.select(events.c.id).where(events.c.feed == feeds.c.id, column <= value)
    last = in_feed.order_by(column.desc(), events.c.id.desc()).limit(1).scalar_subquery()
    found = tx.rows(sa.select(last).select_from(feeds).where(feeds.c.cluster == tx.cluster))
    return max((id_ or 0 for (id_,) in found), default=0)


class _Instant:
    """A moment as the last event up to it, and as conditions on feeds and gaps. Raises NotRecorded."""

    def __init__(self, tx: Transaction, moment: Moment) -> None:
        gap, period = schema.gaps.c, sparse.period
        self._moment = moment
        self._number: int | None = None
        self.last_event: int | None = None
        self.listed: Any = feeds.c.listed_at.is_not(None)
        self.in_gap: Any = gap.until.is_(None)
        self.sparse: Any = period.until.is_(None)
        if moment is None:
            return
        pruned = tx.first(clusters.select().filter_by(name=tx.cluster))
        if isinstance(moment, Position):
            if (number := positions.locate(tx, moment)) is None:
                raise NotRecorded(
                    "the events up to that position are not stored; check that a recorder is running"
                )
            self._number = number
            self.last_event = spans.last_event_at(tx, number)
            self.listed = feeds.c.listed_position <= number
            self.in_gap = (gap.since_position < number) & (
                gap.until.is_(None) | (gap.until_position > number)
            )
            self.sparse = (period.since_position <= number) & (self.sparse | (period.until_position > number))
            too_old = number < (pruned.pruned_position or 0)
        else:
            self.last_event = last_event_by(tx, events.c.at, moment)
            self.listed = feeds.c.listed_at <= moment
            self.in_gap = (gap.since < moment) & (gap.until.is_(None) | (gap.until > moment))
            self.sparse = (period.since <= moment) & (self.sparse | (period.until > moment))
            too_old = pruned is not None and moment < (pruned.pruned_until or 0)
        if too_old:
            raise NotRecorded("retention has removed the events of that time; ask for a later one")

    def running(self, rows: Sequence[Any]) -> list[Any]:
        """These rows of `feeds`, without any that had stopped by then while another went on.

        Such a feed has no gap, since its kind is still watched. But the other may keep fewer objects.
        """
        noted = max((row.watched_at or 0 for row in rows), default=0)
        return [row for row in rows if _last_word(row) >= noted or self._is_reached_by(row)]

    def _is_reached_by(self, feed: Any) -> bool:
        if isinstance(self._moment, Position):
            return bool(self._number <= feed.seen_position)
        return self._moment is not None and self._moment <= _last_word(feed)


def objects_at(
    tx: Transaction,
    kind: Kind,
    moment: Moment,
    *,
    namespace: str = "",
    name: str = "",
    through: Filter = EVERYTHING,
) -> Snapshot:
    """The objects of a kind, in one namespace or all, or only the named one, as a filter shows them.

    Raises NotRecorded unless they had been listed in full by then, at that API version, and were being kept.
    """
    covering = (feeds.c.version == kind.version, feeds.c.namespace.in_(["", namespace]))
    snapshot = _snapshot(tx, kind.ref(namespace, name), moment, covering, through)
    if snapshot.filter == through:
        return snapshot
    shown = (through.shown(kind, item) for item in snapshot.items)
    return msgspec.structs.replace(snapshot, items=list(filter(None, shown)))


def object_at(tx: Transaction, ref: Ref, moment: Moment) -> Snapshot:
    """One object, at whichever API version was watched. `items` is empty when it did not exist.

    With no name it is all that were recorded, which the snapshot's `filter` may limit.
    """
    return _snapshot(tx, ref, moment, (feeds.c.namespace.in_(["", ref.namespace]),))


def _snapshot(
    tx: Transaction, ref: Ref, moment: Moment, covering: tuple[Any, ...], through: Filter | None = None
) -> Snapshot:
    """The first answer that a feed can give. With `through`, only from one with that filter or with none."""
    if ref.cluster:
        raise NotRecorded(
            f"{ref} is in a remote cluster, which is not watched; history has only writes to it"
        )
    instant = _Instant(tx, moment)
    query = feeds.select().filter_by(cluster=tx.cluster, api_group=ref.group, kind=ref.kind)
    candidates = [
        (gaps.select(tx, schema.gaps.c.feed == feed.id, instant.in_gap) or _silence(feed, moment), feed)
        for feed in instant.running(tx.rows(query.where(*covering, instant.listed)))
    ]
    if not candidates:
        raise NotRecorded(f"{ref.kind} was not being recorded then; `decklog events` shows since when it is")
    periods = schema.sparse_periods.select().filter_by(cluster=tx.cluster).where(instant.sparse)
    sparse_in = {row.feed: row for row in tx.rows(periods)}

    def rank(found_gaps: list[Gap], row: Any) -> tuple[Any, ...]:
        """Best is one without a gap, then one that is kept whole, and then the one heard from last."""
        kept = feed_of(row).filter
        other_filter = kept != through if through is not None else kept.metadata_only
        return bool(found_gaps), row.id in sparse_in, other_filter, kept.is_partial, -row.seen_position

    refusals: list[NotRecorded] = []
    for found_gaps, row in sorted(candidates, key=lambda pair: rank(*pair)):
        feed = feed_of(row)
        try:
            if through is not None and feed.filter not in (EVERYTHING, through):
                raise _filtered(feed, f"not every {ref.kind} was recorded then")
            if row.id in sparse_in:
                shared = same_version(feeds_by_id(tx), events.c.feed, sa.literal(row.id))
                sparse.require_tracked(tx, sparse_in[row.id], ref, instant.last_event, shared)
            items = _held(tx, row.id, feed, ref, instant.last_event)
            if ref.name and not items and feed.filter != through:
                _require_absent(tx, row.id, feed, ref, instant.last_event)
            return Snapshot(items, found_gaps, row.seen_at, feed.filter)
        except NotRecorded as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _held(tx: Transaction, feed_id: int, feed: Feed, ref: Ref, last_event: int | None) -> list[Item]:
    """Without the objects that only other feeds of its form had."""
    held = view(tx, feed_id, ref, last_event)
    if ref.name:
        held = held.where(objects.c.id == object_id(tx.cluster, ref))
    digests = [row.digest.hex() for row in sorted(tx.rows(held), key=lambda row: (row.namespace, row.name))]
    bodies = contents.load(tx, digests)
    return [item_of(name, bodies[name]) for name in digests if not feed.filter or feed.may_have(bodies[name])]


def _require_absent(tx: Transaction, feed_id: int, feed: Feed, ref: Ref, last_event: int | None) -> None:
    """Raise NotRecorded unless it follows from the feed's lacking the object that there was none."""
    own = objects.c.id == object_id(tx.cluster, ref)
    last = tx.first(latest_events(tx, feed_id, last_event).where(own))
    if last and last.type == ChangeType.LEFT:
        raise _filtered(feed, f"{ref} had left the filter, and what became of it is not recorded")
    if not feed.filter.is_partial:
        return
    later = sa.select(events.c.type, events.c.listed).where(events.c.id > (last_event or 0))
    first = None if last else tx.first(along(tx, later, events.c, own.right, oldest_first=True).limit(1))
    if (last and last.type == ChangeType.DELETED) or (first and tuple(first) == (ChangeType.ADDED, False)):
        state = "had been deleted" if last else "had not been created"
        raise sparse.NotAround(f"{ref} {state}, and it is not recorded whether another object had its name")
    raise _filtered(feed, f"{ref} was not recorded then")


def _filtered(feed: Feed, problem: str) -> NotRecorded:
    recorded = f": history has only {feed}" if feed.filter else ""
    return NotRecorded(f"{problem}{recorded}; `--kind {feed.kind}` keeps them all")


def _last_word(feed: Any) -> float:
    """The time until which the feed is known to have been watched."""
    return float(max(feed.seen_at, feed.watched_at or 0))


def _silence(feed: Any, moment: Moment) -> list[Gap]:
    """A gap if the moment lies after the last word of the feed, and the next word is overdue."""
    last = _last_word(feed)
    if isinstance(moment, Position) or (moment is not None and moment <= last):
        return []
    if feed.watched_at is not None:
        overdue = time.time() > last + _NOTED_WITHIN_SECONDS
    else:
        overdue = moment is not None and moment > last + _LISTED_WITHIN_SECONDS
    reason = "nothing has been recorded of the kind since"
    return [Gap(positions.StoredStream.EVENTS, feed.kind, last, None, reason)] if overdue else []


def item_of(digest: str, body: bytes) -> Item:
    return msgspec.structs.replace(Item.of(body), digest=digest)
