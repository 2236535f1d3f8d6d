"""Chooses, among the changes of a sparse feed, those of the objects that mattered.

A feed is one list-and-watch. Of a *sparse* one, history keeps only the objects that a controller read, wrote
or was woken by, and those are then *tracked*. Other changes are dropped before anything is written.

An object is chosen if it is tracked already, if one of the controllers is among its field managers, or if a
worker has named it: in a beat, as having woken a key, or in an intent or a record that is about to be stored.

A reconcile may read an object long after its last change was dropped. The version in its record then becomes
the object's first event, provided that no later change was dropped. To know that, the recorder remembers the
names and digests of the latest dropped changes. Where its memory does not reach, the object stays unrecorded
until its next change or listing. So losing this memory leaves history with less, but never with a falsehood.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from decklog.bus import Delivery
from decklog.data.answers import metadata_of
from decklog.data.filters import is_written_by
from decklog.data.objects import Item, Key, version_number
from decklog.data.streams.events import ENDINGS, Batch, BatchType, Change, ChangeType, Feed, Position
from decklog.data.streams.members import Beat
from decklog.data.streams.records import HistoryEntry, Intent, Record, Verb

PATIENCE_SECONDS = 2.0
"""How long a change waits for every worker to have seen it, before it is taken to have woken nobody."""
_REMEMBERED = 20_000


class _Dropped(NamedTuple):
    sequence: int
    digest: str
    """Empty if the change took the object away."""


class Chooser:
    """It is right for one unbroken stretch of EVENTS, which begins after `start`."""

    def __init__(self, start: Position) -> None:
        self.position = start
        """How far EVENTS is stored. The recorder moves it."""
        self.ahead: list[Record] = []
        """The records that carry versions and are about to be stored."""
        self._named: OrderedDict[str, None] = OrderedDict()  # Uids and digests.
        self._dropped: OrderedDict[tuple[Feed, Key], _Dropped] = OrderedDict()
        self._remembers_from = start.sequence
        self._listed: dict[Feed, int] = {}
        self._versions: dict[Feed, int] = {}
        self._waiting: dict[Position, float] = {}

    def hear(self, beats: Sequence[Beat], entries: Iterable[HistoryEntry]) -> None:
        """Take in what the workers have named. `entries` are those that wait to be stored."""
        self._name(uid for beat in beats for uid in beat.woken)
        self.ahead = []
        for entry in entries:
            if isinstance(entry, Intent):
                if entry.write.verb is Verb.DELETE:  # A deletion leaves no field manager.
                    self._name([metadata_of(entry.write.body).uid])
                continue
            if entry.triggers and entry.objects:
                self._name(trigger.digest for trigger in entry.triggers if trigger.digest in entry.objects)
            if entry.versions:
                self.ahead.append(entry)
                self._name(item.uid for _, item in _versions_in(entry))

    def ready(self, deliveries: Iterable[Delivery[Batch]], beats: Sequence[Beat]) -> int:
        """Count the deliveries at the front that need not wait for a worker to say whom they woke."""
        now, since, self._waiting = time.monotonic(), self._waiting, {}
        ready = count = 0
        for count, delivery in enumerate(deliveries, 1):
            if _may_yet_wake(delivery, beats):
                began = self._waiting[delivery.position] = since.get(delivery.position, now)
                if now < began + PATIENCE_SECONDS:
                    continue
            ready += ready == count - 1
        return ready

    def choose(self, sequence: int, batch: Batch, tracked: Collection[Key]) -> list[Change]:
        """The changes to store. `tracked` has the keys of the objects that were tracked before it."""
        feed, chosen, alive = batch.feed, [], dict[Key, bool]()
        for change in batch.changes:
            item, ends = change.item, change.type in ENDINGS
            # A creation under the name of a tracked object makes another object.
            begins = change.type is ChangeType.ADDED and batch.type is BatchType.EVENTS
            if (alive.get(item.key, item.key in tracked) and not begins) or self._matters(batch, item):
                chosen.append(change)
                alive[item.key] = not ends
                self._dropped.pop((feed, item.key), None)
            elif batch.type is BatchType.EVENTS:
                self._drop(feed, item.key, _Dropped(sequence, "" if ends else item.digest))
        if batch.type is not BatchType.EVENTS:
            self._listed[feed] = sequence
        if batch.resource_version:
            self._versions[feed] = version_number(batch.resource_version)
        return chosen

    def current_versions(self, records: Iterable[Record], sequence: int) -> dict[Feed, list[Item]]:
        """The versions in these records that no dropped change has replaced, up to this sequence."""
        found: dict[Feed, dict[Key, Item]] = {}
        for record in records:
            if record.position.epoch == self.position.epoch and record.position.sequence <= sequence:
                for feed, item in _versions_in(record):
                    if self._is_current(feed, item, record):
                        found.setdefault(feed, {})[item.key] = item
        return {feed: list(items.values()) for feed, items in found.items()}

    def _is_current(self, feed: Feed, item: Item, record: Record) -> bool:
        if version_number(item.resource_version) > (self._versions.get(feed) or math.inf):
            return False  # It is the answer to a write, whose event is still to come.
        listed = self._listed.get(feed, 0)
        if (dropped := self._dropped.get((feed, item.key))) and dropped.sequence > listed:
            return dropped.digest == item.digest
        return record.began >= max(listed, self._remembers_from)

    def _matters(self, batch: Batch, item: Item) -> bool:
        named = item.uid in self._named or item.digest in self._named
        return named or is_written_by(batch.writers or (), item.body)

    def _name(self, names: Iterable[str]) -> None:
        for name in filter(None, names):
            self._named[name] = None
            self._named.move_to_end(name)
            if len(self._named) > _REMEMBERED:
                self._named.popitem(last=False)

    def _drop(self, feed: Feed, key: Key, dropped: _Dropped) -> None:
        self._dropped[feed, key] = dropped
        self._dropped.move_to_end((feed, key))
        if len(self._dropped) > _REMEMBERED:
            self._remembers_from = self._dropped.popitem(last=False)[1].sequence


def _versions_in(record: Record) -> Iterator[tuple[Feed, Item]]:
    """The objects of sparse feeds that a record carries as its worker's cache had them."""
    for feed, digests in record.versions:
        for name in digests:
            with suppress(KeyError, msgspec.DecodeError):  # One bad record must not stop the recorder.
                yield feed, Item.of(record.objects[name])


def _may_yet_wake(delivery: Delivery[Batch], beats: Sequence[Beat]) -> bool:
    batch, place = delivery.value, delivery.position
    if batch is None or batch.writers is None or batch.type is not BatchType.EVENTS:
        return False
    behind = any(
        beat.position.epoch == place.epoch and beat.position.sequence < place.sequence
        for beat in beats
        if beat.position and batch.feed in beat.sparse
    )
    return behind and not all(is_written_by(batch.writers, change.item.body) for change in batch.changes)
