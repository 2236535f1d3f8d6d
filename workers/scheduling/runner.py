"""Decides which of one controller's keys run in this worker, and when.

A change in the cache becomes triggers, the triggers put keys in the queue, and `run` takes keys out and
gives each to the executor. A key starts only while all of these hold:

- The worker's `holdings` include it.
- Every kind that the controller reads is listed, and is still being followed.
- The installation has its claim on the controller.
- Fewer reconciles are under way than the controller's concurrency, and NATS keeps up with the records.

A reconcile may end, as at its timeout, while a thread of its own goes on. Its key then lingers: it stays
taken until the thread ends, and another key may run in its place.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from decklog.api.declaring.scope import keys_in
from decklog.api.declaring.watches import EVERY, Every
from decklog.bus.membership import Membership
from decklog.data.objects import Item, Key, Kind
from decklog.data.partitions import namespace_bit
from decklog.data.streams.events import Feed
from decklog.data.streams.records import ABSENT, Outcome, Trigger, TriggerType
from decklog.loop.turns import Turns, Usage
from decklog.workers.backend.history import BUFFER_BYTES
from decklog.workers.backend.live import World
from decklog.workers.backend.shadow import requeue_seconds
from decklog.workers.cache.staleness import STALE_SECONDS, Staleness
from decklog.workers.claims import Claim
from decklog.workers.diagnostics.metrics import ReconcileMetrics, WorkerMetrics
from decklog.workers.loading import Hosted
from decklog.workers.scheduling.executor import Executor, Result
from decklog.workers.scheduling.holdings import Holdings, Keys
from decklog.workers.scheduling.leavers import Leavers
from decklog.workers.scheduling.reconcile import RunningReconcile
from decklog.workers.scheduling.timed_queue import TimedQueue
from decklog.workers.scheduling.triggers import reach_of, triggers_for

log = logging.getLogger("decklog.worker")

_AWAY_LIMIT = 512  # Keys that may wait on remote clusters or linger, beyond the controller's concurrency.
_FAN_OUT = 16  # A change that wakes more keys than this is not urgent for any of them.
_PLACES_TO_A_SPARE = 16  # Of every 16 reconciles that may run at a time, one is kept for an urgent key.
_CATCH_UP_SECONDS = 0.5  # After a hold-up, the view is stale until the loop has read what came meanwhile.
_LINGERS = (
    "the reconcile has ended, but a thread of its own goes on, and the key waits for it: "
    "give each blocking call a timeout"
)
_SUCCEEDED = (Outcome.OK, *ABSENT)


class Obstacle(NamedTuple):
    """Why a controller is not ready."""

    reason: str
    lasting: bool = False
    """It will not go away by waiting."""
    listing: bool = False
    """A listing or news of a feed is awaited, which is normal only for a short time after the start."""


class Runner:
    """Changes come in at `changed`, and keys leave the queue in `run`.

    `feeds` are those of the kinds that the controller reads.
    """

    def __init__(
        self,
        hosted: Hosted,
        world: World,
        *,
        feeds: Sequence[Feed],
        membership: Membership,
        claim: Claim | None,
        metrics: WorkerMetrics,
        staleness: Staleness,
        turns: Turns,
    ) -> None:
        self.controller = controller = hosted.controller
        self._settings = hosted.settings
        self._concurrency = controller.concurrency(hosted.settings)
        self._world = world
        self._feeds = feeds
        self._membership = membership
        self._claim = claim
        self._staleness = staleness
        self._turns = turns
        self._view = world.cache.reader(controller.filters)
        self.leavers = Leavers(
            controller,
            world,
            self._view,
            namespaces=[feed.namespace for feed in feeds if feed.kind == controller.kind],
            holds=lambda key: self._holdings.has(key),
            wake=lambda key, trigger: self.wake_key(key, trigger, 0),
        )
        self._executor = Executor(
            hosted, world, self._view, self.leavers, ReconcileMetrics(metrics, controller), claim
        )
        self._tasks = asyncio.TaskGroup()

        self._due = asyncio.Event()
        self.queue = TimedQueue(self._due.set, world.now, controller.max_backoff.total_seconds())
        self._for_every: dict[tuple[str, str, float], Trigger] = {}
        """Triggers that wake all keys, by namespace, tag and debounce. A burst of them is fanned out once."""
        self._running: dict[Key, RunningReconcile] = {}
        self._away: set[Key] = set()
        """The running keys that are waiting on a remote cluster."""
        self._lingering: set[Key] = set()
        """The keys in `_running` whose reconciles have ended, while their threads have not."""
        self._departed: set[Key] = set()
        """Keys that ended after they had moved. They are forgotten together, since that takes a search."""

        self._listed = False
        self._current_until = -math.inf  # When the view turns stale, unless there is news.
        self._current_seen = -math.inf  # When the view was last found current, on the loop's clock.
        self._holdings = Holdings(
            controller, feeds, world, self._tasks, opened=self._opened, closed=self._closed
        )
        pool = self._holdings.pool
        pool.backlog, pool.running = lambda: len(self.queue.waiting), self._running.keys
        pool.expired = lambda: self.interrupt("the key's lease ran out")
        membership.pools.append(pool)
        self._report_to(metrics)

    @property
    def listed(self) -> bool:
        """Whether every kind that the controller reads was listed at the last `review`."""
        return self._listed

    @property
    def serving(self) -> bool:
        """Whether it has its listings and some open partitions."""
        return self._listed and bool(self._holdings.open)

    @property
    def at_work(self) -> bool:
        """Whether it wants keys, and the installation has its claim."""
        return self._holdings.pool.willing and (self._claim is None or self._claim.ready)

    @property
    def idle(self) -> bool:
        busy = self.running or self._holdings.taking_over or self._for_every
        return not busy and self.queue.waiting.keys() <= self._lingering

    @property
    def running(self) -> Collection[Key]:
        """The keys whose reconciles are under way."""
        return self._running.keys() - self._lingering

    @property
    def stale(self) -> bool:
        return time.monotonic() > self._current_until

    def follows(self, feed: Feed) -> bool:
        return self.controller.filters.get(feed.kind) == feed.filter

    def changed(self, feed: Feed, old: Item | None, new: Item | None, *, left: bool = False) -> None:
        """Queue the keys that a change in the cache wakes. With `left`, `old` has left the feed's filter."""
        if not self.follows(feed):
            return
        world, controller, kind = self._world, self.controller, feed.kind
        # If this change is the echo of a key's own write, that key does not wake.
        author = world.own_writes.take_echo(controller.name, new) if new else None
        if not self._holdings.open or kind not in controller.rules:
            return
        namespace = item.namespace if controller.scoped and (item := new or old) else ""
        if namespace and not namespace_bit(namespace) & self._holdings.open:
            return  # It can wake only keys that are not ours.
        if kind == controller.kind and (new or left):
            self.leavers.note_change(old, new)
        now, refused = world.now(), world.hooks.refused
        found = list(
            triggers_for(controller, self._settings, self._view, kind, old, new, now, refused, left=left)
        )
        for key, trigger, debounce in found:
            if key is EVERY:
                self.wake_key(EVERY, trigger, debounce)
            elif key != author and self._holdings.has(key):
                fan_out = len(found) > _FAN_OUT and trigger.ref != controller.kind.ref(*key)
                self.queue.add(key, trigger, debounce, fan_out=fan_out)
            else:
                continue
            if version := new or old:  # History keeps what has woken a key, even of a sparse feed.
                world.history.contents.woke(kind, version)

    def wake_key(self, key: Key | Every, trigger: Trigger, debounce_seconds: float) -> None:
        """Queue a key, if this worker holds it."""
        if key is EVERY:
            self._for_every[reach_of(self.controller, trigger), trigger.tag, debounce_seconds] = trigger
            self._due.set()
        elif self._holdings.has(key):
            self.queue.add(key, trigger, debounce_seconds)

    def resync(self) -> None:
        self.wake_key(EVERY, Trigger(TriggerType.RESYNC, self._world.now()), 0)

    def wake(self) -> None:
        """Look again whether a key can start."""
        self._due.set()

    def review(self, *, wanting_keys: bool) -> Obstacle | None:
        """Start or stop taking keys, as the listings allow. Returns why the controller is not ready."""
        missing, stale, pool = self._missing_listing(), self._stale_feed(), self._holdings.pool
        self._listed = missing is None
        if self._departed:
            self._executor.forget(lambda key: key in self._departed and not self._holdings.has(key))
            self._departed.clear()
        # A worker that loses its listings keeps its partitions, or each outage would move them around.
        willing = wanting_keys and (self._listed or pool.willing)
        if willing != pool.willing:
            pool.willing = willing
            self._membership.announce()
        self._due.set()
        if missing is not None and missing.lasting:
            return missing
        if self._claim is not None and not self._claim.ready:
            return Obstacle("waiting for its claim")
        if missing or stale:
            return missing or stale
        if not (self._holdings.complete and self._membership.valid):
            return Obstacle("taking over partitions")
        return None

    def interrupt(self, reason: str) -> None:
        """Cancel the reconciles that are under way."""
        for reconcile in self._running.values():
            reconcile.revoke(reason)

    def set_away(self, key: Key, away: bool) -> None:
        """While a key waits on a remote cluster, another may run in its place."""
        if away:
            self._away.add(key)
            self._due.set()
        else:
            self._away.discard(key)

    async def wait_fresh(self, key: Key, kinds: Collection[Kind]) -> None:
        """Until the cache of these kinds is newer than the key's newest trigger."""
        now = time.monotonic()
        # A trigger that is yet to be fanned out is not in the queue, but the key may have read its change.
        since = now if self._for_every else self.queue.woken.get(key, now)
        await self._world.refresher.wait_fresh(kinds, since)

    async def run(self) -> None:
        """Take keys from the queue until cancelled. `_start` gives each to the executor, in a new task."""
        async with self._tasks:
            self._tasks.create_task(self.leavers.run())
            while True:
                await self._due.wait()
                self._due.clear()
                while self._for_every:
                    (_, _, debounce), trigger = self._for_every.popitem()
                    self._add_all(self._holdings.has, trigger, debounce)
                await self._world.history.wait_below(BUFFER_BYTES)
                await self._turns.wait()
                if self._may_start() and (popped := self.queue.pop()):
                    self._start(*popped)
                    self._due.set()
                    # Its first step may be slow, and then the next key waits its turn.
                    await asyncio.sleep(0)

    def _missing_listing(self) -> Obstacle | None:
        awaited = None
        for feed in self._feeds:
            state, kind = self._world.cache.feeds[feed], feed.kind
            if state.problem:
                return Obstacle(f"cannot list {feed}: {state.problem}", lasting=True)
            optional = self.controller.cached[kind]
            if state.absent and not optional:
                reason = f"the cluster does not serve {kind} {kind.version}: install its CRD"
                return Obstacle(reason, lasting=True)
            if awaited is None and not state.listed:
                awaited = Obstacle(f"waiting for the listing of {feed}", listing=True)
        return awaited

    def _stale_feed(self) -> Obstacle | None:
        feed, now = min(self._feeds, key=self._staleness.current_at), self._turns.clock.now()
        self._current_until = self._staleness.current_at(feed) + STALE_SECONDS
        if not self.stale:
            self._current_seen = now
        elif now > self._current_seen + _CATCH_UP_SECONDS:
            reason = f"its view of {feed} has stopped, so no reconcile starts: {self._staleness.cause(feed)}"
            return Obstacle(reason, listing=True)
        return None

    def _may_start(self) -> bool:
        free = (
            self._concurrency - len(self._running) + min(len(self._away) + len(self._lingering), _AWAY_LIMIT)
        )
        # While more routine work waits than fits anyway, a few places are left for the next edit.
        spare = max(self._concurrency // _PLACES_TO_A_SPARE, 1) if self._concurrency > 2 else 0
        if free <= 0 or (free <= spare and not self.queue.urgent and self.queue.unhurried > free):
            return False
        return self._listed and not self.stale and (self._claim is None or self._claim.ready)

    def _start(self, key: Key, triggers: list[Trigger]) -> None:
        if not self._holdings.has(key):  # It is resynced when it comes back.
            self.queue.finish(key, failed=False, again_seconds=None, partial=False)
            return
        reconcile = self._running[key] = RunningReconcile(
            key,
            self._world.own_writes.begin(self.controller.name, key, self.queue.retract),
            retried=key in self.queue.failures,
            scheduler=self,
            membership=self._membership,
            claim=self._claim,
        )
        usage = Usage(self._turns)
        self._tasks.create_task(self._reconcile(reconcile, triggers, usage), context=usage.context())

    async def _reconcile(self, reconcile: RunningReconcile, triggers: list[Trigger], usage: Usage) -> None:
        result = Result()
        try:
            result = await self._executor.execute(reconcile, triggers)
        finally:  # Also when a reconciler has cancelled its own task.
            self._world.own_writes.end(reconcile.author)
            reconcile.run = None  # They refer to each other, and would wait for the garbage collector.
            if usage.threads:
                self._lingering.add(reconcile.key)
                self._due.set()
                about = {"controller": self.controller.name, "key": str(reconcile.key), "id": reconcile.id}
                log.warning(_LINGERS, extra=about)
            usage.end(lambda: self._finish(reconcile.key, triggers, result))

    def _finish(self, key: Key, triggers: list[Trigger], result: Result) -> None:
        record = result.record
        del self._running[key]
        self._lingering.discard(key)
        self.queue.finish(
            key,
            failed=record is None or record.outcome not in _SUCCEEDED,
            again_seconds=requeue_seconds(record) if record else None,
            partial=all(trigger.tag for trigger in triggers),
            rest_seconds=result.rest_seconds,
        )
        if not self._holdings.has(key):
            self._membership.announce()  # The key's next holder is waiting for this.
            self.queue.drop(key)
            self._departed.add(key)
        self._due.set()

    def _add_all(self, wanted: Keys, trigger: Trigger, debounce_seconds: float = 0) -> None:
        cache, subset = self._world.cache, self._view.subsets[self.controller.kind]
        items, is_primary = cache.tables[subset].items, self.controller.is_primary
        namespace = reach_of(self.controller, trigger)
        reached = keys_in(self._view, self.controller.kind, namespace) if namespace else items
        keys: Sequence[Key] = [key for key in filter(wanted, reached) if is_primary(items[key])]
        if trigger.type is TriggerType.RESYNC:
            # If a change was missed, it is most likely to an object that changed lately.
            keys = cache.newest_first(subset, keys)
        for key in keys:
            self.queue.add(key, trigger, debounce_seconds, fan_out=True)

    def _opened(self, keys: Keys) -> None:
        self.leavers.note_takeover()
        resync = Trigger(TriggerType.RESYNC, self._world.now())
        self._add_all(lambda key: keys(key) and self._holdings.has(key), resync)

    def _closed(self, keys: Keys) -> None:
        self.queue.forget(keys)
        self._executor.forget(keys)

    def _report_to(self, metrics: WorkerMetrics) -> None:
        def ages() -> list[float]:
            return [time.monotonic() - reconcile.began for reconcile in self._running.values()]

        for gauge, value in (
            (metrics.backlog, self._holdings.pool.backlog),
            (metrics.running, lambda: len(self._running)),
            (metrics.concurrency, lambda: self._concurrency),
            (metrics.longest, lambda: max(ages(), default=0)),
            (metrics.unfinished, lambda: sum(ages())),
            (metrics.failing, lambda: len(self.queue.failures)),
            (metrics.partitions, lambda: self._holdings.pool.held.bit_count()),
        ):
            gauge.labels(self.controller.name).set_function(value)
        metrics.adds.readers[self.controller.name] = lambda: self.queue.adds
        metrics.retries.readers[self.controller.name] = lambda: self.queue.retries
