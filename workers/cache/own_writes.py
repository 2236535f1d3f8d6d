"""Makes a key read its own writes, although the cache follows a stream that is behind the API server.

Without this, a reconciler that has just created an object could miss it in the cache and create a second.

- Overlay: the answer to a write shows in the cache at once, until the stream catches up with it.
- Unconfirmed writes: a write that got no answer may have landed. Its target is read from the API server,
  and put in the overlay, before its key runs again.
- Echoes: the event of a key's own write does not wake that key, or each write would cost a second reconcile.
- Watermarks: all of this is lost in a crash, and stays behind when a key moves. So each beat says up to which
  position of HISTORY the worker's writes show in EVENTS. Whoever takes a key over treats the intents after
  that position as unconfirmed writes.

All of that state is here. The rest of the worker reports what happens, and asks.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from decklog.bus import Bus
from decklog.bus.membership import Membership
from decklog.bus.pools import Pool
from decklog.data.answers import metadata_of
from decklog.data.filters import EVERYTHING, Filter
from decklog.data.objects import Item, Key, Kind, Ref
from decklog.data.partitions import ALL, namespace_bit
from decklog.data.streams.events import Feed, Position
from decklog.data.streams.records import Verb
from decklog.engine.backend import Target
from decklog.errors import ApiError
from decklog.kube.client import KubeClient
from decklog.loop.chores import in_step
from decklog.workers.cache._overlay import Overlay
from decklog.workers.cache._unconfirmed import Unconfirmed, fetch
from decklog.workers.cache._watermarks import earliest, recent_intents
from decklog.workers.cache.following import Follower
from decklog.workers.cache.view import Cache

_ECHO_LIMIT = 50_000  # For each controller. An echo that is forgotten only costs a reconcile.
_UPKEEP_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class Author:
    """Stands for one reconcile in calls to `OwnWrites`, which alone looks inside."""

    controller: str
    key: Key
    watermark: Position
    """All of the reconcile's intents are stored after this position."""
    retract: Callable[[Key, str], None]


class OwnWrites:
    """`tail` returns a position of HISTORY after which every future intent of this worker will be stored."""

    def __init__(
        self,
        cache: Cache,
        *,
        kube: KubeClient,
        bus: Bus,
        membership: Membership,
        follower: Follower,
        tail: Callable[[], Position],
    ) -> None:
        self._cache = cache
        self._kube = kube
        self._bus = bus
        self._membership = membership
        self._follower = follower
        self._tail = tail
        self._overlays = {
            feed: Overlay(state, cache.tables[feed.subset], partial=feed.filter.is_partial)
            for feed, state in cache.feeds.items()
        }
        for feed, overlay in self._overlays.items():
            cache.set_cover(feed, overlay)
        self._unconfirmed = Unconfirmed(cache, kube, self.show)
        self._echoes: defaultdict[str, OrderedDict[str, Key]] = defaultdict(OrderedDict)
        """For each controller, the digests whose events are awaited, and the keys that wrote them."""
        self._authors: set[Author] = set()
        self._inherited: list[Position] = []
        """For each takeover that has yet to read the intents, the earliest watermark of the others."""

    def begin(self, controller: str, key: Key, retract: Callable[[Key, str], None]) -> Author:
        """Note that a reconcile starts. Until `end`, the watermark stays before anything that it writes.

        An echo can arrive before the answer that shows it to be one, and has then woken the key already.
        `retract` is called with the key and the echo's digest to take that back.
        """
        self._authors.add(author := Author(controller, key, self._tail(), retract))
        return author

    def end(self, author: Author) -> None:
        self._authors.discard(author)

    async def confirm(self, author: Author) -> None:
        """Bring the cache up to date with the key's unconfirmed writes. On ApiError the key must not run."""
        await self._unconfirmed.confirm(author.controller, author.key)

    def note_unconfirmed(self, author: Author, target: Ref) -> None:
        """Have the target read from the API server before the key runs again."""
        self._unconfirmed.add(author.controller, author.key, target, author.watermark)

    def note_answer(
        self,
        author: Author,
        verb: Verb,
        target: Target,
        body: bytes,
        answer: bytes,
        filter: Filter = EVERYTHING,
    ) -> None:
        """Show the outcome of a successful write in the cache, and keep its echo from waking the key.

        `filter` is the writing controller's, for this kind. The echo is the version that passes it.
        """
        if target.remote is not None or not self._cache.feeds_in(kind := target.kind, target.namespace):
            return
        asked, meta = metadata_of(body), metadata_of(answer)
        # The answer to a deletion may be a Status, and to the last finalizer's removal, the old version.
        if meta.is_finalized or (verb is Verb.DELETE and meta.deletion_timestamp is None):
            known = meta if meta.uid else asked
            gone = Item(target.namespace, target.name, known.uid, known.resource_version, "", b"")
            self.show(kind, gone, author.watermark, deleted=True)
            return
        item = self._cache.item_of(kind, answer)
        behind = self.show(kind, item, author.watermark)
        if verb is Verb.DELETE:
            return  # The event that shows the object terminating wakes the key, like anyone else's.
        # Without a precondition, a patch that changes nothing returns someone else's version, whose event
        # must still wake the key.
        if verb is not Verb.CREATE and asked.resource_version in ("", item.resource_version):
            return
        if (echo := behind[filter] if filter in behind else filter.shown(kind, item)) is None:
            return
        if filter in behind:
            echoes = self._echoes[author.controller]
            echoes[echo.digest] = author.key
            if len(echoes) > _ECHO_LIMIT:
                echoes.popitem(last=False)
        else:  # The event came before the answer, and may have queued the key already.
            author.retract(author.key, echo.digest)

    def take_echo(self, controller: str, item: Item) -> Key | None:
        """The key whose own write this version is, and which it therefore must not wake. Answers once."""
        return self._echoes[controller].pop(item.digest, None)

    def show(
        self, kind: Kind, item: Item, watermark: Position, *, deleted: bool = False
    ) -> dict[Filter, Item | None]:
        """Put a whole version, or its deletion, in the overlay of each of the kind's feeds.

        Returns the filter of each feed whose stream has yet to bring it, with the version as that feed shows
        it: None if the filter leaves the object out.
        """
        behind = {}
        for feed in self._cache.feeds_in(kind, item.namespace):
            shown = item if deleted or not feed.filter else feed.filter.shown(kind, item)
            if self._overlays[feed].show(shown or item, watermark, deleted=deleted, left=shown is None):
                behind[feed.filter] = shown
        return behind

    async def fetch(self, kind: Kind, key: Key) -> Item | None:
        """What the API server has, as an unfiltered feed would show it. Raises ApiError."""
        return await fetch(self._kube, self._cache, kind, key)

    def has_overlay(self, feed: Feed) -> bool:
        """Whether the cache shows something of this feed that the stream does not."""
        return bool(self._overlays[feed].covered())

    def watermark(self) -> Position:
        """The position of HISTORY up to which every write that we made or inherited shows in EVENTS."""
        held = {author.watermark for author in self._authors}
        held.update(self._inherited, self._unconfirmed.watermarks())
        for overlay in self._overlays.values():
            held.update(overlay.watermarks())
        return earliest(held, self._tail())

    def partitions_in_use(self) -> int:
        """The partitions of namespaces that must stay in the cache, for a reconcile or for the watermark."""
        if self._inherited:
            return ALL
        namespaces = {author.key.namespace for author in self._authors}
        namespaces.update(target.namespace for target in self._unconfirmed.targets())
        for overlay in self._overlays.values():
            namespaces.update(key.namespace for key in overlay.covered())
        return sum(set(map(namespace_bit, namespaces)))

    def inherit(
        self, controller: str, *, pool: Pool, partitions: int, feeds: Sequence[Feed]
    ) -> Callable[[], Awaitable[None]]:
        """Take on the writes that other workers made for these partitions, in two steps.

        This call moves our watermark back to theirs. That must happen before our next beat: if we crashed
        after a beat with a later watermark, the next worker would take their writes to be in EVENTS.

        The returned function reads their intents. Await it before the partitions' keys run.
        """
        beats = [peer.beat for peer in self._membership.peers.values() if pool.name in peer.beat.shares]
        watermarks = {beat.member: beat.watermark for beat in beats if beat.watermark}
        self._inherited.append(start := earliest(watermarks.values(), self._tail()))
        # A sharded worker's watermark leaves out its writes to other namespaces, which only we can read.
        unsharding = pool.share().shard is None and any(beat.shares[pool.name].shard for beat in beats)
        known = None if self._membership.log_is_young or unsharding else watermarks
        return partial(
            self._inherit, controller, lambda key: bool(pool.bit(key) & partitions), feeds, known, start
        )

    async def run(self) -> None:
        """Make the reads that no reconcile is waiting for. One that fails is tried again."""
        while True:
            await asyncio.sleep(in_step(_UPKEEP_SECONDS))
            with suppress(ApiError):
                await self.check_disputed()
                await self._unconfirmed.confirm_overdue()

    async def check_disputed(self) -> None:
        """Ask the API server about each answer that a later listing lacks: a restore may have undone it."""
        for feed, overlay in self._overlays.items():
            for key in list(overlay.disputed):
                shown = self._cache.get(feed.subset, key)
                live = feed.filter.shown(feed.kind, await fetch(self._kube, self._cache, feed.kind, key))
                self._cache.report(feed, overlay.decide(key, shown, live))

    async def _inherit(
        self,
        controller: str,
        is_taken: Callable[[Key], bool],
        feeds: Sequence[Feed],
        watermarks: Mapping[str, Position] | None,
        start: Position,
    ) -> None:
        intents = None if watermarks is None else await recent_intents(self._bus, watermarks)
        if intents is None:  # We cannot tell what was written, but a new listing shows it all.
            await self._follower.wait_relisted(feeds)
        else:
            await self._follower.wait_caught_up()
            for intent in intents:
                if intent.controller == controller and is_taken(intent.primary.key):
                    self._unconfirmed.add(controller, intent.primary.key, intent.write.ref, start)
        self._inherited.remove(start)
