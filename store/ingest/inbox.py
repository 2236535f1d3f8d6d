"""Holds what the recorder has read from a stream until it is stored, and says when to read and store.

Reading and storing happen in rounds, because one transaction for many messages costs far less than one for
each. An inbox is bounded: when it is full, reading waits and storing starts at once. Nothing is lost with
an inbox, since the stream keeps every message until it is stored.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any

from decklog.bus import Delivery, Stream
from decklog.data.streams.events import Batch, Position
from decklog.data.streams.records import Record
from decklog.store.db.positions import StoredStream

_READING_SHARE = 0.1  # The part of a round that is left for reading both streams, before storing starts.
# Each round writes the same index pages again, and stores a provisional row for every reconcile that is under
# way. Above this rate that cost matters, so rounds become this many times longer.
_BUSY_RECONCILES_PER_SECOND = 200
_BUSY_STRETCH = 5
_BACKLOG_SECONDS = 3  # A stream lags if its messages are this much older than the other's: over a round.
_BUFFER_BYTES = 4 << 20  # The size of a full inbox.
_ENTRY_BYTES = 500  # About how much memory an entry takes beside its content.


class Rounds:
    """One clock for reading both streams and storing them, so that the process wakes once for all three."""

    def __init__(self, seconds: float) -> None:
        self._usual = self._seconds = seconds
        self.arrived = asyncio.Event()
        self.filled = asyncio.Event()

    async def wait_to_read(self) -> None:
        await asyncio.sleep(self._until(0))

    async def wait_to_store(self) -> None:
        """Wait until something has arrived and this round's reading is over, or until an inbox is full."""
        await self.arrived.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._until(_READING_SHARE)):
                await self.filled.wait()
        self.arrived.clear()
        self.filled.clear()

    def adapt(self, history: Iterable[Delivery[Any]]) -> None:
        """Make the rounds longer while they bring many reconciles."""
        reconciles = sum(isinstance(entry, Record) for delivery in history for entry in delivery.value or ())
        busy = reconciles > _BUSY_RECONCILES_PER_SECOND * self._seconds
        self._seconds = self._usual * (_BUSY_STRETCH if busy else 1)

    def _until(self, share: float) -> float:
        """The seconds until the clock is next this share of the way through a round."""
        return (share * self._seconds - time.monotonic()) % self._seconds


class Inbox:
    """What has been read from one stream and is not stored yet."""

    def __init__(self, name: StoredStream, stream: Stream[Any], stored: Position, rounds: Rounds) -> None:
        self.name = name
        self.stream = stream
        self.stored = stored
        """How far the database has this stream. The recorder moves it."""
        self.stored_time: float | None = None
        """When NATS received the last value that was stored from this inbox, by NATS's clock."""
        self.unread = 0
        """How many messages the stream was last known to have beyond those that were read."""
        self.deliveries: deque[Delivery[Any]] = deque()
        self._weights: deque[int] = deque()
        self._weight = 0
        self._rounds = rounds
        self._room = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._weight >= _BUFFER_BYTES

    def lags(self, other: "Inbox") -> bool:
        """Whether its stream has a backlog of messages from before those that wait in the other inbox."""
        if not (self.deliveries and other.deliveries):
            return self.unread > 0
        return self.deliveries[0].time < other.deliveries[-1].time - _BACKLOG_SECONDS

    async def fill(self) -> None:
        """Read the stream from the stored position for ever, and wait whenever the inbox is full."""
        after = self.stored if self.stored.epoch else Position((await self.stream.state()).epoch, 0)
        async with aclosing(self.stream.follow(after, pause=self._rounds.wait_to_read)) as deliveries:
            async for delivery in deliveries:
                weight = _ENTRY_BYTES + (0 if delivery.value is None else _weight(delivery.value))
                self.deliveries.append(delivery)
                self.unread = delivery.pending
                self._weights.append(weight)
                self._weight += weight
                self._rounds.arrived.set()
                if self.is_full:
                    self._rounds.filled.set()
                while self.is_full:
                    self._room.clear()
                    await self._room.wait()

    def take(self, count: int) -> list[Delivery[Any]]:
        """Remove up to `count` deliveries. It stops before a gap, so that only the first can follow one."""
        taken: list[Delivery[Any]] = []
        while len(taken) < count and not (taken and self.deliveries[0].gap):
            taken.append(self.deliveries.popleft())
            self._weight -= self._weights.popleft()
        self._room.set()
        return taken


def _weight(value: Any) -> int:
    """About how many bytes of memory a value of either stream takes."""
    if isinstance(value, Batch):
        return sum(_ENTRY_BYTES + len(change.item.body) for change in value.changes)
    bodies: list[bytes] = []
    for entry in value:
        bodies += entry.objects.values() if isinstance(entry, Record) else (entry.write.body,)
    return _ENTRY_BYTES * len(value) + sum(map(len, bodies))
