"""A worker: one cache, one lease and one history writer, shared by the controllers that it hosts.

This module connects those parts, starts and stops them, and reports whether the worker is ready. An event
goes from the `Follower` into the `Cache`, and from there to each controller's `Runner`, which queues and
runs the keys that it wakes. When any part fails, the others stop and the error is raised.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry

from decklog.bus import Bus
from decklog.bus.membership import Membership
from decklog.bus.shards import ShardedPool
from decklog.bus.stand_in import StandIn
from decklog.data.objects import Item, Kind
from decklog.data.streams.events import Feed
from decklog.data.streams.members import BeatContent
from decklog.kube.client import KubeClient
from decklog.kube.identity import probe
from decklog.loop.chores import in_step
from decklog.loop.threads import CountingExecutor
from decklog.loop.turns import Turns
from decklog.service.probing import keep_probing
from decklog.workers.backend.contents import Contents
from decklog.workers.backend.history import HistoryWriter
from decklog.workers.backend.live import World
from decklog.workers.backend.settlements import Settlements
from decklog.workers.cache.following import Follower
from decklog.workers.cache.own_writes import OwnWrites
from decklog.workers.cache.refreshing import Refresher
from decklog.workers.cache.shard import Shard
from decklog.workers.cache.staleness import STALE_SECONDS, Staleness
from decklog.workers.cache.view import Cache
from decklog.workers.claims import Claims, ClaimTiming
from decklog.workers.diagnostics.metrics import WorkerMetrics
from decklog.workers.diagnostics.mistakes import watchdog
from decklog.workers.hooks import Hooks
from decklog.workers.loading import Hosted
from decklog.workers.scheduling.runner import Runner
from decklog.workers.sources import Sources
from decklog.workers.webhooks.reads import WorkerView

if TYPE_CHECKING:
    from decklog.workers.webhooks.serving import Webhooks

log = logging.getLogger("decklog.worker")

DRAIN_SECONDS = 10.0
"""How long a stopping worker lets reconciles finish. Idle partitions are handed over at once."""
_SETTLEMENTS_SECONDS = 0.5
_FLUSH_SECONDS = 5.0
_PROBE_SECONDS = 10.0
_REVIEW_SECONDS = 0.25
_REPORT_SECONDS = 1.5  # The watcher's beats come three times as often.
_CLAIMING = ClaimTiming()
_NO_ACCESS = (0, 401)  # No answer at all, and refused credentials.
_PATIENCE_SECONDS = 10.0  # A start takes a lease period when the streams are new.


class Worker:
    """`now` is the clock of reconciles and timers.

    Unless it is a `shadow`, it keeps other installations from running its controllers, at the pace of
    `claiming`. With None, it neither keeps them out nor gives way to them.

    While a reconciler holds up the event loop, a stand-in keeps its lease, and those of the members `beside`
    it on that loop. With `apart`, the stand-in is a process, which not even the interpreter lock can stop.

    `webhooks` run already. It lends them its cache, sends their records, and closes them when it stops.
    """

    def __init__(
        self,
        bus: Bus,
        kube: KubeClient,
        registry: CollectorRegistry,
        hosted: Sequence[Hosted],
        *,
        namespaces: Sequence[str] = (),
        shadow: bool = False,
        exclusive: bool = False,
        claiming: ClaimTiming | None = _CLAIMING,
        now: Callable[[], float] = time.time,
        hooks: Hooks | None = None,
        beside: Sequence[Membership] = (),
        apart: bool = False,
        webhooks: "Webhooks | None" = None,
    ) -> None:
        self._webhooks = webhooks
        self._bus = bus
        self._namespaces = namespaces
        self._stopping = False
        self._cut_off = asyncio.Event()
        self._began = self._listed_at = time.monotonic()
        self._turns = Turns()
        self.hooks = hooks or Hooks()
        self.membership = Membership(bus, "worker", self._describe, exclusive=exclusive)
        self.cache = Cache(
            [feed for each in hosted for feed in each.controller.feeds(namespaces)], self._changed
        )
        self._feeds_of: dict[Kind, list[Feed]] = {}
        for feed in self.cache.feeds:
            self._feeds_of.setdefault(feed.kind, []).append(feed)
        reading_secrets = [
            each.controller for each in hosted if any(k.is_secret for k in each.controller.cached)
        ]
        self.cache.secret_annotations = tuple(
            {pattern for each in reading_secrets for pattern in each.secret_annotations.declared}
        )
        self.cache.on_left, self.cache.on_loss = self._left, self._lost_objects
        self.follower = Follower(bus, self.cache, self.membership, self._review, self.hooks)
        self._staleness = Staleness(self.cache.feeds, self.membership, self.follower)
        self.membership.on_peer = self._heard_peer
        self._stand_in = StandIn(bus, [self.membership, *beside], apart=apart)
        history = HistoryWriter(bus, self._contents(hosted))
        self._writers = tuple(each.controller.field_manager for each in hosted)
        self.own_writes = OwnWrites(
            self.cache,
            kube=kube,
            bus=bus,
            membership=self.membership,
            follower=self.follower,
            tail=lambda: history.tail,
        )
        refresher = Refresher(self.cache, self.follower, kube)
        self.world = World(
            worker=self.membership.name,
            shadow=shadow,
            now=now,
            hooks=self.hooks,
            kube=kube,
            cache=self.cache,
            follower=self.follower,
            refresher=refresher,
            own_writes=self.own_writes,
            history=history,
            settlements=Settlements(bus, publishing=not shadow),
        )
        reconciling = [each for each in hosted if not each.controller.has_only_webhooks]
        claimed = [each.controller for each in reconciling if claiming and not shadow]
        self.claims = Claims(
            claimed, namespaces, bus, kube, self.membership, refresher, claiming or _CLAIMING, self._wake
        )
        metrics = WorkerMetrics(registry)
        self.runners = [
            Runner(
                each,
                self.world,
                feeds=each.controller.feeds(namespaces),
                membership=self.membership,
                claim=self.claims.by_controller.get(each.controller.name),
                metrics=metrics,
                staleness=self._staleness,
                turns=self._turns,
            )
            for each in reconciling
        ]
        # A controller with only webhooks has no partitions by which to choose namespaces.
        whole = [each.controller for each in hosted if not (each.controller.scoped and each in reconciling)]
        needed_whole = {feed for controller in whole for feed in controller.feeds(namespaces)}
        self.shard = Shard(
            self.cache,
            [feed for feed in self.cache.feeds if feed.kind.namespaced and feed not in needed_whole],
            [pool for pool in self.membership.pools if isinstance(pool, ShardedPool)],
            bus=bus,
            follower=self.follower,
            in_use=self.own_writes.partitions_in_use,
            announce=self.membership.announce,
        )
        self.sources = Sources(
            list(zip(reconciling, self.runners, strict=True)),
            bus=bus,
            membership=self.membership,
            cache=self.cache,
            registry=registry,
            now=now,
            running=self.hooks.run_sources and not shadow,
        )
        self._report_to(metrics)
        self._review()

    def _contents(self, hosted: Sequence[Hosted]) -> Contents:
        """History keeps every primary object, and all of a feed that has only the controller's children."""
        primary = {
            feed
            for each in hosted
            for feed in each.controller.feeds(self._namespaces)
            if feed.kind == each.controller.kind and not each.controller.has_only_webhooks
        }
        sparse = [feed for feed in self.cache.feeds if not (feed in primary or feed.filter.owner)]
        feeds, tables = self.cache.feeds, self.cache.tables.values()
        return Contents(
            feeds, sparse, lambda: sum(len(table.items) for table in tables), lambda feed: feeds[feed].version
        )

    async def run(self, stopping: asyncio.Event) -> None:
        """Work until `stopping` is set, then hand everything over."""
        world = self.world
        parts: list[Any] = [self.membership, self.claims, world.history, self.own_writes, world.settlements]
        tasks: list[asyncio.Task[None]] = []
        controllers = [runner.controller for runner in self.runners]
        patience = max((controller.timeout.total_seconds() for controller in controllers), default=0)
        self._turns.install()
        asyncio.get_running_loop().set_default_executor(CountingExecutor())

        async def start() -> None:
            await self.world.history.open()
            await self.sources.open()
            tasks.append(group.create_task(self._stand_in.run()))
            tasks.extend(
                group.create_task(part.run()) for part in (*self.runners, *parts, self.sources, self.shard)
            )
            tasks.extend(
                map(group.create_task, (self._follow(), self._keep_reviewing(), self._keep_probing()))
            )
            if self._webhooks is not None:
                view = WorkerView(world.worker, self.cache, self._is_current, lambda: self.follower.position)
                tasks.append(group.create_task(self._webhooks.work_with(view, world.history)))

        try:
            with self._turns.clock.ticking(patience_seconds=patience), watchdog(controllers, self._turns):
                async with asyncio.TaskGroup() as group:
                    starting = group.create_task(start())
                    try:
                        await stopping.wait()
                    finally:
                        # After a failure too the process must exit in time, and this starts its deadline.
                        stopping.set()
                    starting.cancel()
                    await self._drain()
                    for task in tasks:
                        task.cancel()
            if tasks:
                await self.membership.leave()
        finally:
            await self.claims.release()
            await self.world.remotes.close()

    async def _follow(self) -> None:
        """Wait for the claim first: an earlier listing could lack the last writes of its previous holder."""
        await self.claims.taken.wait()
        await self.follower.run()

    def _is_current(self, kind: Kind) -> bool:
        oldest = time.monotonic() - STALE_SECONDS
        for feed in self._feeds_of.get(kind, ()):
            if not (self.cache.feeds[feed].listed and self._staleness.current_at(feed) > oldest):
                return False
        return True

    def _heard_peer(self) -> None:
        self._staleness.update()
        if any(runner.listed and runner.stale for runner in self.runners):
            self._review()

    def _wake(self) -> None:
        for runner in self.runners:
            runner.wake()

    async def _drain(self) -> None:
        """Give up the partitions, let the reconciles under way end, and send their records."""
        with suppress(TimeoutError):  # The next worker looks for settlements as soon as it has the keys.
            async with asyncio.timeout(_SETTLEMENTS_SECONDS):
                await self.world.settlements.flush()
        self._stopping = True
        self._review()
        if self._webhooks is not None:
            self._webhooks.drain()
        deadline = time.monotonic() + DRAIN_SECONDS
        while any(runner.running for runner in self.runners):
            if time.monotonic() > deadline + _FLUSH_SECONDS:
                break
            if time.monotonic() > deadline:
                for runner in self.runners:
                    runner.interrupt("the worker is stopping")
            await asyncio.sleep(0.01)
        for runner in self.runners:
            for key in runner.running:
                self._bus.health.problem(
                    f"the reconcile of {runner.controller.name} for {key}",
                    "it goes on though it was cancelled: let asyncio.CancelledError through",
                )
        if self._webhooks is not None:  # Only now, since the last writes of reconciles may have needed them.
            await self._webhooks.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                if self._webhooks is not None:
                    await self._webhooks.outbox.send(self.world.history, self.world.worker)
                await self.world.history.finish()
                await self.world.settlements.flush()
        if self.world.history.unsent_bytes:
            log.error("NATS did not accept the last records; their writes show as outcome unknown")

    def _changed(self, feed: Feed, old: Item | None, new: Item | None) -> None:
        for runner in self.runners:
            runner.changed(feed, old, new)
        if old is not None and new is None:
            self.world.settled_secrets.pop(old.uid, None)
            for runner in self.runners:
                self.world.settlements.drop(runner.controller.name, old.uid)

    def _left(self, feed: Feed, item: Item) -> None:
        for runner in self.runners:
            runner.changed(feed, item, None, left=True)

    def _lost_objects(self, feed: Feed) -> None:
        """Resync, since a restore may have undone writes that no watch reacts to, such as a status."""
        for runner in self.runners:
            if runner.follows(feed):
                runner.resync()

    def _describe(self) -> BeatContent:
        return BeatContent(
            feeds=self.follower.wanted,
            relist=list(self.follower.relist.items()),
            position=self.follower.position,
            watermark=self.own_writes.watermark(),
            secret_annotations=self.cache.secret_annotations,
            sparse=self.world.history.contents.sparse,
            writers=self._writers,
            woken=self.world.history.contents.woken(),
        )

    async def _keep_probing(self) -> None:
        """After a request gets nowhere, report the API server until it answers again."""

        async def ask() -> None:
            self._cut_off.clear()
            await probe(self.world.kube, self._namespaces, seconds=_PROBE_SECONDS)

        await keep_probing(
            self._bus.health, "API server", probe=ask, wait_due=self._cut_off.wait, pause_seconds=1
        )

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(in_step(_REVIEW_SECONDS))
            if (position := self.world.follower.position) is not None:
                self.world.history.contents.note_followed(position)
            self.world.history.review(self.membership.alive())
            self._review()

    def _review(self) -> None:
        """Let each controller run if its kinds are listed, and report what keeps the worker from working."""
        health, now = self._bus.health, time.monotonic()
        # What is normal just after the start is logged as a problem only when it lasts.
        overdue = now > self._began + _PATIENCE_SECONDS
        if any(beat.role == "watcher" for beat in self.membership.alive()):
            health.ok("watcher")
        else:
            report = health.problem if overdue else health.waiting
            report("watcher", "none is running, so changes go unseen: start `decklog watcher`")
        self._staleness.update()
        self.shard.review()
        for runner in self.runners:
            subject = f"controller {runner.controller.name}"
            if (
                obstacle := runner.review(wanting_keys=self._stand_in.started and not self._stopping)
            ) is None:
                health.ok(subject)
            elif obstacle.lasting or (obstacle.listing and overdue):
                health.problem(subject, obstacle.reason)
            else:
                health.waiting(subject, obstacle.reason)
        self.sources.review(stopping=self._stopping)
        if all(runner.listed for runner in self.runners):
            self._listed_at = now

    def _stale_seconds(self) -> float:
        """The age of the oldest part of the view, unless that is no more than the time between reports."""
        current_at = min([self._listed_at, *map(self._staleness.current_at, self.cache.feeds)])
        age = time.monotonic() - max(current_at, self._began)
        return age if age > _REPORT_SECONDS else 0

    def _report_to(self, metrics: WorkerMetrics) -> None:
        def answered(method: str, code: int) -> None:
            metrics.count_request(method, code)
            if code in _NO_ACCESS:
                self._cut_off.set()

        self.world.kube.on_answer = answered
        metrics.delay.set_function(lambda: self.follower.delay)
        metrics.stale.set_function(self._stale_seconds)
        metrics.unsent.set_function(lambda: self.world.history.unsent_bytes)
        for kind in {feed.kind for feed in self.cache.feeds}:
            metrics.cached.labels(str(kind)).set_function(partial(self.cache.count, kind))
