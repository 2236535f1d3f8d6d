"""Reads EVENTS into the cache, and asks the watcher for listings.

Each batch goes to `Cache.apply`, in the order of the stream.

A worker never lists a kind itself. To ask for a listing, it names the feed in its beats, with a position of
EVENTS, until a listing begins after that position. It asks at its start if the stream has no usable listing,
after a gap, and when a takeover or `ctx.refresh` has no other way to a recent view.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing

from decklog.bus import Bus, StreamState
from decklog.bus.connection import persist
from decklog.bus.membership import Membership
from decklog.bus.streams import feed_subject
from decklog.data.streams.events import Batch, BatchType, Feed, Position
from decklog.workers.cache.view import Cache
from decklog.workers.hooks import Hooks

log = logging.getLogger("decklog.worker")


class Follower:
    """`listed` is called whenever a feed gains or loses its listing."""

    def __init__(
        self, bus: Bus, cache: Cache, membership: Membership, listed: Callable[[], None], hooks: Hooks
    ) -> None:
        self.position: Position | None = None
        self.wanted: list[Feed] = []
        """The feeds that our beats ask the watcher to publish."""
        self.relist: dict[Feed, Position] = {}
        """The feeds for which our beats ask for a listing that begins after this position."""
        self.delay = 0.0
        """Seconds from the watcher to this worker, for the last batch."""
        self.pending = 0
        """How many messages EVENTS had beyond the last one that was read."""
        self.listed_after: dict[Feed, float] = {}
        """For the feeds that had no listing at the start: any that they get is newer than this moment."""
        self.on_batch: Callable[[Batch | None, int], None] | None = None
        """Hears each batch that the cache has had, with its sequence, and None after a gap."""
        self._bus = bus
        self._cache = cache
        self._membership = membership
        self._listed = listed
        self._hooks = hooks
        self._moved: list[asyncio.Future[None]] = []
        self._gaps = 0

    async def run(self) -> None:
        """Read EVENTS until cancelled, and give each batch to the cache."""
        await self._membership.joined.wait()
        self.position = await persist(self._start)
        async with aclosing(self._bus.events.follow(self.position)) as deliveries:
            async for delivery in deliveries:
                self.position, self.pending = delivery.position, delivery.pending
                if delivery.gap:
                    log.warning("EVENTS has a gap (%s): waiting for new listings", delivery.gap)
                    self._gaps += 1
                    self._ask(self._cache.feeds, delivery.position, delivery.pending)
                    self.invalidate()
                    if self.on_batch is not None:
                        self.on_batch(None, 0)
                if (batch := delivery.value) is not None and not self._superseded(batch.feed, batch.type):
                    self.delay = time.time() - batch.time
                    sequence, withhold = delivery.position.sequence, self._hooks.withhold
                    if withhold is None or not withhold(batch, sequence):
                        self._cache.apply(batch, sequence)
                        if self.on_batch is not None:
                            self.on_batch(batch, sequence)
                    if batch.type in (BatchType.END, BatchType.UNAVAILABLE):
                        self._listed()
                for waiter in self._moved:
                    if not waiter.done():
                        waiter.set_result(None)
                self._moved.clear()

    def invalidate(self) -> None:
        """Stop trusting the cache: events are ignored, and no key runs, until each feed is listed again."""
        self._cache.invalidate()
        self._listed()

    async def wait_caught_up(self) -> None:
        """Until the cache shows all that EVENTS holds now."""
        tail = (await persist(self._bus.events.state)).tail
        while (at := self.position) is None or at.epoch != tail.epoch or at.sequence < tail.sequence:
            if not await self.wait_moved():  # The tail never comes if the stream was wiped meanwhile.
                current = (await persist(self._bus.events.state)).tail
                tail = current if current.epoch != tail.epoch or current.sequence < tail.sequence else tail

    async def wait_relisted(self, feeds: Iterable[Feed]) -> None:
        """Until each feed has been listed again, from now on."""
        await self.wait_caught_up()
        assert self.position is not None
        self._ask(feeds := list(feeds), self.position)
        states = [self._cache.feeds[feed] for feed in feeds]
        gaps, asked = self._gaps, self.position.sequence
        # A gap voids every view, and sequences may start again after it.
        while any(state.listed <= (asked if gaps == self._gaps else 0) for state in states):
            await self.wait_moved()

    async def wait_moved(self, seconds: float = 1) -> bool:
        """Wait up to so long for the next delivery. Returns whether one came."""
        self._moved.append(waiter := asyncio.get_running_loop().create_future())
        done, _ = await asyncio.wait([waiter], timeout=seconds)
        if not done:
            self._moved.remove(waiter)
        return bool(done)

    def _ask(self, feeds: Iterable[Feed], position: Position, further: int = 0) -> None:
        self.relist.update(dict.fromkeys(feeds, Position(position.epoch, position.sequence + further)))
        self._membership.announce()

    def _superseded(self, feed: Feed, type: BatchType) -> bool:
        """Whether the batch starts a listing that is older than the one asked for, and is to be skipped.

        That is only while the feed has no listing at all. If the batch starts the one that was asked for, the
        request is dropped from our beats.
        """
        if type not in (BatchType.BEGIN, BatchType.UNAVAILABLE) or (asked := self.relist.get(feed)) is None:
            return False
        assert self.position is not None
        if self.position.sequence > asked.sequence:
            del self.relist[feed]
        return feed in self.relist and not self._cache.feeds[feed].listed

    async def _start(self) -> Position:
        """Where to read from: just before the earliest listing that can be used."""
        began, state = time.monotonic(), await self._bus.events.state()
        listings = {feed: await self._usable_listing(feed, state) for feed in self._cache.feeds}
        self.wanted = list(listings)
        self.listed_after = {feed: began for feed, begin in listings.items() if not begin}
        self._ask(self.listed_after, state.tail)
        return Position(state.epoch, min([state.last, *(begin - 1 for begin in listings.values() if begin)]))

    async def _usable_listing(self, feed: Feed, state: StreamState) -> int:
        """The sequence at which the feed's latest listing begins, or 0 if a new one is needed.

        A listing can be used only if the watcher has published every change since. That is so when a watcher
        is running and another worker is working from the same feed.
        """
        beats = self._membership.alive()
        watched = any(beat.role == "watcher" for beat in beats)
        trusted = any(feed in beat.feeds and any(s.willing for s in beat.shares.values()) for beat in beats)
        if not (watched and trusted and (last := await self._bus.events.last(feed_subject(feed)))):
            return 0
        sequence, batch = last
        begin = sequence if batch.type in (BatchType.BEGIN, BatchType.UNAVAILABLE) else batch.listing
        return begin if begin >= state.first else 0
