"""Appends to EVENTS so that two watchers that overlap can never interleave."""

import asyncio
import math
import time
from collections.abc import Callable

import msgspec

from decklog.bus import Bus, BusError, Full
from decklog.bus.streams import feed_subject
from decklog.data.streams.events import Batch, BatchType, Position
from decklog.errors import ApiError
from decklog.kube.client import TOO_LARGE
from decklog.watcher.room import Room
from decklog.watcher.timing import Timing

_FULL_PAUSE_SECONDS = 0.1
_CAUGHT_UP_SECONDS = 1.0
_LARGEST_SHARE = 1 / 4  # Of a full stream. A larger batch is split, so that readers and the watcher overlap.


class Publisher:
    """Appends the batches of all the watcher's feeds, one message at a time.

    Each message names the sequence that it must follow, so NATS refuses it if another watcher has appended
    meanwhile. Only one message is in flight, because with several a refused one could be followed by an
    accepted one, which would leave a hole. After any failure the stream's end is unknown, so the publisher
    refuses all further batches, and the watcher starts over from what the stream holds.
    """

    def __init__(
        self, bus: Bus, tail: Position, leased: Callable[[], bool], room: Room | None = None
    ) -> None:
        self.tail = tail
        self.pause_seconds = 0.0
        """How long a feed lets events gather after each message."""
        self.events = 0
        """How many changes it has published, apart from listings."""
        self._first_wait = self._last_wait = -math.inf  # The ends of the latest run of waits for room.
        self._bus = bus
        self._leased = leased
        self._room = room or Room(bus, Timing.reader_seconds)
        self._sending = asyncio.Lock()
        self._failed = False

    @property
    def full_since(self) -> float | None:
        """Since when, on the monotonic clock, batches have had to wait for room with no break."""
        return self._first_wait if time.monotonic() < self._last_wait + _CAUGHT_UP_SECONDS else None

    async def publish(self, batch: Batch) -> int:
        """Returns the batch's sequence. A feed that is cancelled meanwhile does not cut the message off.

        Raises ApiError for an object that even an empty stream has no room for.
        """
        task = asyncio.ensure_future(self._publish(batch))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    def close(self) -> None:
        """Refuse all further batches, and end any wait for room."""
        self._failed = True

    async def _publish(self, batch: Batch) -> int:
        async with self._sending:
            try:
                return await self._append(batch)
            except BusError:
                self._failed = True
                raise

    async def _append(self, batch: Batch) -> int:
        while True:
            if self._failed or not self._leased():
                raise BusError("the watcher's lease ran out, or its last message was not confirmed")
            after = self.tail.sequence
            try:
                sequence = await self._bus.events.append(feed_subject(batch.feed), batch, after=after)
            except Full as full:  # Nothing was sent.
                if full.share > _LARGEST_SHARE and len(batch.changes) > 1:
                    return [await self._append(half) for half in _halves(batch)][-1]
                if full.share > 1:
                    raise ApiError(
                        f"an object of {batch.feed} is larger than {self._bus.events.name} can hold: "
                        "raise the stream's limit, which --stream-megabytes set",
                        TOO_LARGE,
                    ) from None
                if not await self._room.make():
                    self._first_wait, self._last_wait = self.full_since or time.monotonic(), time.monotonic()
                    await asyncio.sleep(_FULL_PAUSE_SECONDS)
            else:
                self._room.note_published(after, sequence)
                self.tail = Position(self.tail.epoch, sequence)
                self.events += len(batch.changes) if batch.type is BatchType.EVENTS else 0
                return sequence


def _halves(batch: Batch) -> tuple[Batch, Batch]:
    middle = len(batch.changes) // 2
    first, second = batch.changes[:middle], batch.changes[middle:]
    version = first[-1].item.resource_version if batch.type is BatchType.EVENTS else ""
    replace = msgspec.structs.replace
    return replace(batch, changes=first, resource_version=version), replace(batch, changes=second)
