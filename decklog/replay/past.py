"""Reconstructs, from recorded events, cached reads that the original reconcile did not make.

Changed code may read an object that the record says nothing about. The record does say how far the worker's
cache had followed EVENTS, so the stored events tell what the cache held. Where they cannot, as in a gap,
LookupError says why.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from decklog.data.filters import EVERYTHING, Filter, stranger_error
from decklog.data.objects import Item, Key, Kind
from decklog.data.streams.events import ENDINGS, Feed
from decklog.data.streams.records import Record
from decklog.data.table import BY_NAMESPACE, Selection, Table
from decklog.engine.simulation import overlaid
from decklog.replay.recorded import MayBeStranger
from decklog.store.db import contents, positions
from decklog.store.db.database import Database, Transaction
from decklog.store.db.errors import NotRecorded
from decklog.store.query import events, spans, sparse, versions
from decklog.store.query.history import MAX_PAGE

SILENCE_SECONDS = 2 * 3600
"""The watcher lists each kind about hourly, so one that has been silent for this long is not watched."""


@dataclass
class _TableAt:
    table: Table
    last_event: int


class StoredEvents:
    """Keeps one table for each kind that is listed, and moves it from one record's position to the next."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._views: dict[Kind, _TableAt] = {}

    def during(self, record: Record, filters: Mapping[Kind, Filter] | None = None) -> "_During":
        """`filters` are those of the controller that reads."""
        return _During(self, record, filters or {})

    def get(self, kind: Kind, key: Key, record: Record, through: Filter = EVERYTHING) -> Item | None:
        with self._database.read() as tx:
            return next(iter(_objects(tx, kind, record, key.namespace, key.name, through)), None)

    def list(
        self, kind: Kind, selection: Selection, record: Record, through: Filter = EVERYTHING
    ) -> Sequence[Item]:
        with self._database.read() as tx:
            in_part = through or sparse.kinds(tx, record.started, record.started, kind.kind)
            if in_part or Feed(kind) not in versions.recorded_feeds(tx):
                namespace = dict(selection.terms).get(BY_NAMESPACE, "")
                return Table(_objects(tx, kind, record, namespace, through=through)).select(selection)
            _objects(tx, kind, record, name="-")  # No such object: this checks that the kind is known then.
            target = spans.last_event_at(tx, positions.locate(tx, record.position) or 0)
            view = self._views.get(kind)
            if view is None or not _move(tx, kind, view, target):
                view = self._views[kind] = _TableAt(Table(_objects(tx, kind, record)), target)
            return view.table.select(selection)


def _objects(
    tx: Transaction,
    kind: Kind,
    record: Record,
    namespace: str = "",
    name: str = "",
    through: Filter = EVERYTHING,
) -> list[Item]:
    try:
        snapshot = versions.objects_at(
            tx, kind, record.position, namespace=namespace, name=name, through=through
        )
    except NotRecorded as error:
        raise LookupError(str(error)) from None
    if snapshot.gaps:
        raise LookupError(f"its events have a gap then ({snapshot.gaps[0].reason})")
    if snapshot.seen_at < record.started - SILENCE_SECONDS:
        raise LookupError(f"{kind.kind} was no longer being recorded then")
    return snapshot.items


def _move(tx: Transaction, kind: Kind, view: _TableAt, target: int) -> bool:
    """Apply or undo the events between the view and the target. False if there are too many."""
    if target == view.last_event:
        return True
    first, last = sorted((view.last_event, target))
    wanted = events.EventFilter(kinds=((kind.group, kind.kind),))
    page = events.page(tx, wanted, limit=min(last - first, MAX_PAGE), cursor=str(first), oldest_first=True)
    if page.next and int(page.next) < last:
        return False
    between = [event for event in page.items if event.id <= last and event.feed.form == (kind, False)]
    if target == last:
        held = {e.ref.key: "" if e.type in ENDINGS else e.digest for e in between}
    else:
        held = {event.ref.key: event.previous for event in reversed(between)}
    bodies = contents.load(tx, [name for name in held.values() if name])
    for key, name in held.items():
        view.table.put(key, Item.of(bodies[name]) if name else None)
    view.last_event = target
    return True


class _During:
    """The cache as one reconcile would have seen it.

    The recorded position is from the reconcile's end, when the cache may have shown its own writes. Those are
    undone here.
    """

    def __init__(self, stored: StoredEvents, record: Record, filters: Mapping[Kind, Filter]) -> None:
        self._filters = filters
        self._stored = stored
        self._record = record

    def get(self, kind: Kind, key: Key) -> Item | None:
        undone, through = self._undone(kind), self._filters.get(kind, EVERYTHING)
        if key in undone:
            return undone[key]
        if (item := self._stored.get(kind, key, self._record, through)) is None and through.owner:
            self._require_no_stranger(kind, key, through)
        return item

    def _require_no_stranger(self, kind: Kind, key: Key, through: Filter) -> None:
        """Raise as the cache would have. History knows strangers only where it keeps the whole kind."""
        try:
            whole = self._stored.get(kind, key, self._record)
        except LookupError as error:
            raise MayBeStranger(str(error)) from None
        if whole and through.selects(kind, whole.body):
            raise stranger_error(kind, key, through)

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        items = self._stored.list(kind, selection, self._record, self._filters.get(kind, EVERYTHING))
        return overlaid(items, self._undone(kind), selection)

    def _undone(self, kind: Kind) -> dict[Key, Item | None]:
        objects = self._record.objects
        undone: dict[Key, Item | None] = {}
        for write in reversed(self._record.writes):
            if write.after and write.ref == kind.ref(*write.ref.key):
                key = write.ref.key if write.ref.name else Item.of(objects[write.after]).key
                undone[key] = Item.of(objects[write.before]) if write.before else None
        return undone
