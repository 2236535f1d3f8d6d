"""Waits until the cache of a feed is as new as the API server is now, without listing it again if it can.

A list request tells the server's version. But that counts the changes to all kinds, so a quiet feed never
reaches it, and something else has to show that the feed lacks nothing:

- A feed that fits in one page is compared with that page, which has only metadata. Changes that cancel
  out may still be on their way then, and the cache is told to pass them over.
- For a larger one, a short watch of our own replays what has happened since the cache's version. A later
  change or a bookmark shows that there is no more. Then the cache need only reach the last of those changes.
- A bookmark has the version of the server's watch cache, which keeps up with other kinds only from Kubernetes
  1.31 on, with an etcd of 3.4.31 or 3.5.13 or later. Without one, all pages are compared.

A watch that merely ends in silence proves nothing, because the server's watch cache can lag too.

The watcher is asked for a listing only if the feed's watch does not bring what the server has, if the server
contradicts the cache, as after a restore of etcd, or if it does not answer.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Sequence
from contextlib import aclosing, suppress

import msgspec

from decklog.data.filters import stranger_mark
from decklog.data.objects import Item, Key, Kind, Page, parse_event, parse_page, version_number
from decklog.data.streams.events import Feed
from decklog.data.table import BY_NAMESPACE, Selection
from decklog.errors import ApiError
from decklog.kube.client import METADATA, METADATA_LIST, KubeClient, path_of
from decklog.kube.served import served_kind
from decklog.loop.clock import loop_clock
from decklog.workers.cache.following import Follower
from decklog.workers.cache.view import Cache, Comparison

log = logging.getLogger("decklog.worker")

PAGE_SIZE = 2000
"""To compare so many objects takes a twentieth of the time that a bookmark takes to come."""
STALL_SECONDS = 2.0
"""A watch that brings nothing for this long, though the server has more, is taken to have stalled."""
_PAGE_BYTES = 32 * 2**20
_WATCH_SECONDS = 3  # The least that gets a bookmark, which is due two seconds before the end.
_NO_BOOKMARK_SECONDS = 600  # How long a feed's refreshes do not wait for one, after one has waited in vain.

_Difference = tuple[Key | bytes, int]
"""An object or a stranger's mark, and the version that the server has of it. That is 0 if it has none."""


class Refresher:
    def __init__(self, cache: Cache, follower: Follower, kube: KubeClient) -> None:
        self._cache = cache
        self._follower = follower
        self._feeds = {feed: _FeedRefresher(feed, cache, follower, kube) for feed in cache.feeds}

    async def wait_fresh(self, kinds: Collection[Kind], since: float) -> None:
        """Until the kinds are listed, and as new as the API server was at that `time.monotonic`.

        A feed has one refresh under way at a time. All who come meanwhile share that one or the next.
        """
        feeds = [feed for feed in self._feeds if feed.kind in kinds]
        await asyncio.gather(*(self._feeds[feed].wait_fresh(since) for feed in feeds))
        while not all(self._cache.feeds[feed].listed for feed in feeds):
            await self._follower.wait_moved()


class _FeedRefresher:
    def __init__(self, feed: Feed, cache: Cache, follower: Follower, kube: KubeClient) -> None:
        self._feed = feed
        self._state = cache.feeds[feed]
        self._table = cache.tables[feed.subset]
        self._follower = follower
        self._kube = kube
        self._path = ""
        self._refreshing = asyncio.Lock()
        self._fresh_at = -math.inf  # When the last refresh that has finished began.
        self._no_bookmark_until = -math.inf

    async def wait_fresh(self, since: float) -> None:
        if self._fresh_at > since:
            return
        async with self._refreshing:
            if self._fresh_at <= since:
                began = time.monotonic()
                try:
                    await self._catch_up()
                except (_NeedsListing, ApiError, msgspec.DecodeError) as error:
                    level = logging.INFO if self._state.listed and not self._state.absent else logging.DEBUG
                    log.log(level, "a refresh has %s listed again: %s", self._feed, error)
                    await self._follower.wait_relisted([self._feed])
                self._fresh_at = began

    async def _catch_up(self) -> None:
        if not self._state.listed or self._state.absent:
            raise _NeedsListing("it has no listing, or the kind was not served")
        self._path = path_of(await served_kind(self._kube, self._feed.kind), self._feed.namespace)
        # What was deleted just after the server answered is a difference too, but only once.
        if (differences := await self._look()) and differences & await self._look():
            raise _NeedsListing("the API server contradicts the cache")

    async def _look(self) -> set[_Difference]:
        """Wait until the cache is as new as the server is now. Returns how the two still differ."""
        state, known, listing = self._state, self._state.version, self._state.listed
        is_large = len(self._cached()) + len(state.strangers) > PAGE_SIZE
        page = await self._page("", 1 if is_large else PAGE_SIZE)
        if (version := version_number(page.metadata.resource_version)) < max(known, 1):
            raise _NeedsListing(f"the API server is at version {version}, and the cache at {known}")
        if page.metadata.token and (last := await self._last_change(version)) is not None:
            await self._reach(last)
            return set()
        versions, strangers = await self._read_on(page)
        while (differences := self._differences(version, versions, strangers)) and state.version < version:
            await self._reach(max(state.version + 1, *(listed for _, listed in differences)))
        if not differences and state.listed == listing:
            state.compared = Comparison(version, {key for key in versions if versions[key] > state.version})
        return differences

    async def _reach(self, version: int) -> None:
        """Wait until the stream has shown the feed up to this version."""
        state, now = self._state, loop_clock().now
        shown, shown_at = state.version, now()
        while state.listed and state.version < version:
            await self._follower.wait_moved(STALL_SECONDS / 2)
            if state.version == shown and now() >= shown_at + STALL_SECONDS:
                await self._follower.wait_caught_up()  # It may be we who are behind.
                if state.version == shown:
                    raise _NeedsListing("its watch has not brought a change that the API server has")
            if state.version != shown:
                shown, shown_at = state.version, now()
        if not state.listed:
            raise _NeedsListing("it has lost its listing")

    async def _last_change(self, version: int) -> int | None:
        """The version that the cache must reach to lack nothing up to this one. None if that is not known."""
        last = self._state.version
        if last >= version:
            return last
        hopeful = time.monotonic() > self._no_bookmark_until
        params = {
            "watch": "1",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS if hopeful else 1),
        }
        params |= {"resourceVersion": str(last), **dict(self._feed.filter.params)}
        watch = self._kube.lines(
            self._path, params.items(), accept=METADATA, silence_seconds=2 * _WATCH_SECONDS
        )
        ours: set[Key] = set()
        with suppress(ApiError):
            async with aclosing(watch) as chunks:
                async for lines in chunks:
                    for event in map(parse_event, lines):
                        if event.type == "ERROR":
                            return None
                        item = Item.of(bytes(event.object))
                        reached = version_number(item.resource_version)
                        if reached <= version and self._is_published(event.type, item, ours):
                            last = reached
                        if reached >= version:
                            return last
            if hopeful:
                self._no_bookmark_until = time.monotonic() + _NO_BOOKMARK_SECONDS
        return None

    def _is_published(self, event_type: str, item: Item, ours: set[Key]) -> bool:
        """A stranger's edit is not. `ours` gathers the objects that were none in their last events."""
        if event_type == "BOOKMARK":
            return False
        if not self._feed.filter.is_stranger(item.body):
            ours.add(item.key)
            return True
        was_ours = item.key in ours or item.key in self._table.items
        ours.discard(item.key)
        return event_type != "MODIFIED" or was_ours

    async def _page(self, token: str, size: int) -> Page:
        params = [("limit", str(size)), *self._feed.filter.params, *([("continue", token)] if token else [])]
        return parse_page(
            await self._kube.page(self._path, params, accept=METADATA_LIST, most_bytes=_PAGE_BYTES)
        )

    async def _read_on(self, page: Page) -> tuple[dict[Key, int], set[bytes]]:
        """From this page to the last: the version of each object, and apart from those, the strangers."""
        versions, strangers = {}, set()
        while True:
            for item in map(Item.of, map(bytes, page.items or ())):
                if self._feed.filter.is_stranger(item.body):
                    strangers.add(stranger_mark(item.key))
                else:
                    versions[item.key] = version_number(item.resource_version)
            if not page.metadata.token:
                return versions, strangers
            page = await self._page(page.metadata.token, PAGE_SIZE)

    def _differences(self, version: int, versions: dict[Key, int], strangers: set[bytes]) -> set[_Difference]:
        """Where the cache has neither what the server had at this version, nor something newer."""
        state = self._state
        cached = {item.key: version_number(item.resource_version) for item in self._cached()}
        found: set[_Difference] = {(mark, 0) for mark in state.strangers ^ strangers}
        for key in {key for key, _ in cached.items() ^ versions.items()}:
            listed = versions.get(key, 0)
            if cached.get(key, 0) <= version if state.has(key.namespace) else listed > state.version:
                found.add((key, listed))
        return found

    def _cached(self) -> Sequence[Item]:
        namespace = self._feed.namespace
        return self._table.select(Selection(((BY_NAMESPACE, namespace),) if namespace else ()))


class _NeedsListing(Exception):
    """Only a listing can refresh the feed. The text says why."""
