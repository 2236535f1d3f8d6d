"""Turns what the API server sends for a feed into what is published, as the feed's filter says.

The server reports an object that leaves a selector as deleted, and one that enters it as added. So it is
asked what it held at that version, and the change is published as what it was.

In a feed that filters by owner, a stranger's creation and deletion are published as a mark, and its edits
not at all. To notice that an object becomes a stranger, the sieve keeps the keys of those that are none.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from decklog.data.filters import stranger_mark
from decklog.data.managed_fields import ManagerEntry
from decklog.data.objects import Item, Key, version_number
from decklog.data.streams.events import Change, ChangeType, Feed
from decklog.watcher.source import Source

_QUESTIONS_AT_ONCE = 16


class _Life(msgspec.Struct, rename="camel", gc=False):
    creation_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    generation: int = 1
    finalizers: list[str] | None = None
    managed_fields: list[ManagerEntry] | None = None

    @property
    def has_just_begun(self) -> bool:
        """Whether only an `ensure` has written the object, as it created it. That saves most questions."""
        entries = self.managed_fields or ()
        if self.generation != 1 or len(entries) != 1 or entries[0].time != self.creation_timestamp:
            return False
        return entries[0].manager.startswith("decklog-") and entries[0].manager.endswith("/create")

    @property
    def has_ended(self) -> bool:
        return self.deletion_grace_period_seconds == 0 and not self.finalizers


class _Living(msgspec.Struct, gc=False):
    metadata: _Life


_living = msgspec.json.Decoder(_Living).decode


@dataclass
class Sifted:
    """What is to be published. It is false if that is nothing."""

    changes: list[Change] = field(default_factory=list)
    strangers: dict[bytes, bool] = field(default_factory=dict)
    """By their marks, whether they now exist."""

    def __bool__(self) -> bool:
        return bool(self.changes or self.strangers)

    def batch_fields(self) -> dict[str, Any]:
        return {
            "changes": self.changes,
            "strangers": b"".join(mark for mark, exists in self.strangers.items() if exists),
            "strangers_gone": b"".join(mark for mark, exists in self.strangers.items() if not exists),
        }


class Sieve:
    """The items that it is given have had Secret values taken out."""

    def __init__(self, feed: Feed, source: Source) -> None:
        self._kind, self._filter = feed.kind, feed.filter
        self._source = source
        self._published: set[Key] = set()
        self._asking = asyncio.Semaphore(_QUESTIONS_AT_ONCE)

    def begin_listing(self) -> None:
        self._published.clear()

    def page(self, items: Iterable[Item]) -> Sifted:
        return self._sift(Change(ChangeType.ADDED, item) for item in items)

    async def events(self, changes: Sequence[Change]) -> Sifted:
        """Raises ApiError if the server cannot be asked."""
        if self._filter.can_be_crossed:
            changes = await asyncio.gather(*map(self._as_it_was, changes))
        return self._sift(changes)

    async def resume(self, version: str) -> None:
        """Learn what an earlier watcher had published up to this version. Raises ApiError."""
        if self._filter.owner:
            async for item in self._source.metadata_at(version):
                if not self._filter.is_stranger(item.body):
                    self._published.add(item.key)

    def _sift(self, changes: Iterable[Change]) -> Sifted:
        if not self._filter:
            return Sifted(list(changes))
        sifted = Sifted()
        for change in changes:
            for each in self._by_owner(change, sifted) if self._filter.owner else (change,):
                sifted.changes.append(
                    Change(each.type, self._filter.trim(self._kind, each.item), each.entered)
                )
        return sifted

    def _by_owner(self, change: Change, sifted: Sifted) -> tuple[Change, ...]:
        """As what the change is published. If a stranger comes or goes, that is noted in `sifted`."""
        key, deleted = change.item.key, change.type is ChangeType.DELETED
        was_ours = key in self._published
        is_ours = not deleted and not self._filter.is_stranger(change.item.body)
        (self._published.add if is_ours else self._published.discard)(key)
        was_stranger = not was_ours and change.type is not ChangeType.ADDED
        if (is_stranger := not (is_ours or deleted)) != was_stranger:
            sifted.strangers[stranger_mark(key)] = is_stranger
        if was_ours and is_stranger:
            return change, Change(ChangeType.LEFT, change.item)  # Its former owner must hear of the edit.
        return (Change(change.type, change.item, entered=was_stranger),) if was_ours or is_ours else ()

    async def _as_it_was(self, change: Change) -> Change:
        if change.type is ChangeType.MODIFIED:
            return change
        item, added = change.item, change.type is ChangeType.ADDED
        life, version = _living(item.body).metadata, version_number(item.resource_version)
        if life.has_just_begun if added else life.has_ended:
            return change
        async with self._asking:
            existed = await self._source.had(item, version - 1 if added else version)
        return Change(ChangeType.MODIFIED if added else ChangeType.LEFT, item, added) if existed else change
