"""A watcher and a worker inside the test process, on a real API server and a NATS of their own."""

import asyncio
import secrets
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from decklog.admission.configurations import Address
from decklog.api.controller import Controller
from decklog.api.declaring.watches import EVERY, Every
from decklog.bus import Bus, NatsOptions
from decklog.data.filters import stranger_mark
from decklog.data.objects import Item, Key, parse_page
from decklog.data.streams.events import Feed
from decklog.data.streams.records import Outcome, Record, Write
from decklog.data.streams.wakes import Wake
from decklog.engine.journal import Journal
from decklog.errors import ApiError, DecklogError, NotFound, OutOfScope
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import KubeClient, path_of
from decklog.kube.served import served_kind
from decklog.manifests import crd, is_custom, rbac
from decklog.manifests.webhooks import Serving, versioned_crds
from decklog.sandbox import ControlPlane, NatsServer
from decklog.service.health import Health
from decklog.testing.cluster import WAIT_SECONDS, AnyKind, Cluster, Data, Manifests, T, wait
from decklog.testing.rights import for_new_crds
from decklog.watcher.feed import Timing
from decklog.watcher.watcher import Watcher
from decklog.workers.access import check_access
from decklog.workers.hooks import Hooks
from decklog.workers.loading import host
from decklog.workers.sources.running import HEALTH_PREFIX
from decklog.workers.webhooks.local import Local
from decklog.workers.webhooks.serving import Webhooks
from decklog.workers.worker import Worker

_ACCOUNT_NAMESPACE = "kube-system"


class Rig(Cluster):
    """Runs controllers under a ServiceAccount that has only the rights they declare.

    `crds` are installed first. Any other custom kind that a controller caches gets a CRD from its model,
    unless it exists or is optional: a strict one for the primary kind, and for the rest one that keeps
    unknown fields. `env` holds the DECKLOG_<CONTROLLER>_<SETTING> variables. With `start=False`, call
    `start` once the objects that the controller should find are in place. With `sources=False`, the
    controllers' sources do not run, and `wake` can stand in for them.

    A rig does not claim its controllers, so that any number of rigs can share a cluster. While it runs,
    their webhooks are registered, for `namespaces` or else for all.
    """

    def __init__(
        self,
        plane: ControlPlane,
        *controllers: Controller[Any, Any],
        crds: Sequence[Manifests] = (),
        env: Mapping[str, str] | None = None,
        namespaces: Sequence[str] = (),
        shadow: bool = False,
        sources: bool = True,
        start: bool = True,
    ) -> None:
        super().__init__(plane.kubeconfig)
        self.plane = plane
        self.controllers = controllers
        self.env = dict(env or {})
        self.account = f"rig-{secrets.token_hex(4)}"
        self.user = f"system:serviceaccount:{_ACCOUNT_NAMESPACE}:{self.account}"
        """The controllers' name in the API server's audit log."""
        self.recorded: list[Record] = []
        """Every reconcile so far, each with all the content that it refers to."""
        self.requests: list[tuple[str, int]] = []
        """The method and status of each request that the worker has sent."""
        self.health = Health()
        self._crds = crds
        self._namespaces = namespaces
        self._shadow = shadow
        self._autostart = start
        self._offset = 0.0
        self._refusals: list[OutOfScope] = []
        self._hooks = Hooks(recorded=self._keep, refused=self._refusals.append, run_sources=sources)
        self._written: dict[Feed, int] = {}  # The newest version that the test has given each feed.
        self._written_kinds: set[tuple[str, str]] = set()  # By kind and group.
        self._reviews: list[Record] = []
        self._webhooks: Webhooks | None = None
        self._running: asyncio.Task[None] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            super().__enter__()
            stack.callback(super().__exit__)
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="decklog-")))
            self.nats = stack.enter_context(NatsServer(self.directory / "nats"))
            self.install(*self._crds)
            self.install(*self._generated_crds())
            stack.callback(self.stop)
            if self._autostart:
                self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def start(self, *, wait_ready: bool = True) -> None:
        """Start with an empty cache, and wait until every kind is listed and every partition held."""
        self._grant_rights()
        self.call(self._launch())
        if wait_ready:
            self._wait_until("start", self._is_ready, WAIT_SECONDS)

    def stop(self) -> None:
        if self._running is not None:
            self.call(self._halt())

    def restart(self, env: Mapping[str, str] | None = None) -> None:
        """Stop, change these settings, and start again."""
        self.stop()
        self.env.update(env or {})
        self.start()

    def settle(self, *, timeout_seconds: float = WAIT_SECONDS) -> None:
        """Wait until the worker has seen every change so far and has nothing left to run.

        A key that fails gets its first few, prompt retries. Not waited for: later retries, timers that
        are not due, and what Kubernetes' own controllers have yet to do, such as collecting garbage.

        It raises the error of a mapping function that has left its controller's scope.
        """
        self._wait_until("settle", lambda: self.call(self._is_settled()), timeout_seconds)

    def advance(self, delta: timedelta) -> None:
        """Move `ctx.now` forward, and fire the timers and retries that fall due."""
        self._offset += delta.total_seconds()
        if self._running is not None:
            self.call(self._clock_moved())

    def wake(self, source: str, key: Key | Every = EVERY) -> None:
        """Do what the source of that name does when it yields this."""
        owners = [one.name for one in self.controllers if any(each.name == source for each in one.sources)]
        if not owners:
            raise DecklogError(f"no controller of this rig has a source {source}: give its function's name")
        for owner in owners:
            self.call(self.worker.sources.wakes.send(Wake(owner, source, None if key is EVERY else key)))

    def mark(self) -> int:
        """The present moment, for the `since` of `records` and `writes`."""
        return len(self.recorded)

    def records(self, name: str | None = None, *, since: int = 0) -> list[Record]:
        """The finished reconciles, or those for the primary objects of one name."""
        return [record for record in self.recorded[since:] if name in (None, record.primary.name)]

    def reviews(self, name: str | None = None) -> list[Record]:
        """The webhooks' verdicts so far, or those on the objects of one name. See `Record.admission`."""
        if self._webhooks is not None and self._running is not None:
            self.call(self._webhooks.flush())
        return [record for record in self._reviews if name in (None, record.primary.name)]

    def writes(self, name: str | None = None, *, since: int = 0, kind: AnyKind | None = None) -> list[Write]:
        """What those reconciles wrote, refused writes included; with `kind`, only to objects of that kind."""
        wanted = None if kind is None else self.kind(kind).ref()
        writes = [write for record in self.records(name, since=since) for write in record.writes]
        return [
            w for w in writes if wanted is None or (w.ref.group, w.ref.kind) == (wanted.group, wanted.kind)
        ]

    def metric(self, name: str, /, **labels: str) -> float | None:
        """The value of one series; None if there is none."""
        return self.call(self._on_loop(lambda: self._registry.get_sample_value(name, labels)))

    def metrics(self) -> str:
        """What /metrics would serve."""
        return self.call(self._on_loop(lambda: generate_latest(self._registry).decode()))

    def _is_ready(self) -> bool:
        """A source that keeps failing is no reason not to begin a test."""
        return all(subject.startswith(HEALTH_PREFIX) for subject in list(self.health.problems))

    def _grant_rights(self) -> None:
        self._hosted = host(self.controllers, self.env)
        settings = [(for_new_crds(each.controller), each.settings) for each in self._hosted]
        rights = rbac(
            settings, name=self.account, namespace=_ACCOUNT_NAMESPACE, watch_namespaces=self._namespaces
        )
        for place in {manifest["metadata"].get("namespace") for manifest in rights} - {None}:
            self.namespace(place)
        self.apply(*rights)
        token = self.token(self.account, _ACCOUNT_NAMESPACE)
        self.plane.write_kubeconfig(self.directory / "kubeconfig", token=token)

    def _answered(self, answer: Data) -> None:
        meta = answer.get("metadata", {})
        if version := meta.get("resourceVersion"):
            self._written_kinds.add((answer["kind"], answer["apiVersion"].rpartition("/")[0]))
            for feed in (feed for each in self.controllers for feed in each.feeds(self._namespaces)):
                if (
                    (answer["apiVersion"], answer["kind"]) == (feed.kind.api_version, feed.kind.kind)
                    and feed.namespace in ("", meta.get("namespace", ""))
                    and feed.filter.admits(feed.kind, msgspec.json.encode(answer))
                ):
                    self._written[feed] = max(int(version), self._written.get(feed, 0))

    def _generated_crds(self) -> Sequence[Manifests]:
        """None for a kind that is served under another plural, whose CRD would clash with a second one."""
        served = {(found.kind.group, found.kind.kind) for found in self._discover()}
        versioned = versioned_crds(self.controllers, Serving(Address.of_installation("decklog", "decklog")))
        reviewed = [
            webhook.model for controller in self.controllers for webhook in controller.webhooks.values()
        ]
        return [*versioned.values(), *(crd(model) for model in reviewed if model.__crd__)] + [
            crd(controller.models[kind], strict=kind == controller.kind and not self._crds)
            for controller in self.controllers
            for kind, optional in controller.cached.items()
            if is_custom(kind) and not optional and (kind.group, kind.kind) not in served
        ]

    def _wait_until(self, what: str, condition: Callable[[], bool], timeout_seconds: float) -> None:
        assert self._running is not None, "the rig is not running: call start()"
        running = self._running
        try:
            wait(lambda: running.done() or condition(), timeout_seconds=timeout_seconds)
        except AssertionError:
            recent = [f"{r.primary}: {r.error.message if r.error else r.outcome}" for r in self.recorded[-3:]]
            raise AssertionError(
                f"the rig did not {what}: {self.health.report()}, last reconciles: {recent}"
            ) from None
        if running.done():
            self.stop()  # Raises what ended it.
        if self._refusals:
            first = self._refusals[0]
            self._refusals.clear()
            raise first

    async def _launch(self) -> None:
        self._registry, self._stopping, self.health = CollectorRegistry(), asyncio.Event(), Health()
        self.health.waiting("rig", "starting")
        self._running = asyncio.create_task(self._run(self.directory / "kubeconfig"))

    async def _halt(self) -> None:
        running, self._running = self._running, None
        assert running is not None
        self._stopping.set()
        await running

    async def _run(self, kubeconfig: Path) -> None:
        async with (
            await self._connect(kubeconfig) as kube,
            await self._connect(kubeconfig) as watching,
            Bus.open(NatsOptions(self.nats.url), "default", self.health) as bus,
            AsyncExitStack() as stack,
            asyncio.TaskGroup() as group,
        ):
            if any(controller.has_webhooks for controller in self.controllers):
                self._webhooks = await stack.enter_async_context(self._new_webhooks(kubeconfig))
            await self._wait_authorized(kube)
            self.worker = Worker(
                bus,
                kube,
                self._registry,
                self._hosted,
                namespaces=self._namespaces,
                shadow=self._shadow,
                exclusive=True,
                claiming=None,
                now=lambda: time.time() + self._offset,
                hooks=self._hooks,
                webhooks=self._webhooks,
            )
            kube.on_answer = lambda method, code: self.requests.append((method, code))
            watcher = Watcher(
                bus,
                watching,
                self._registry,
                namespaces=self._namespaces,
                timing=Timing(retry_seconds=0.5),
                exclusive=True,
            )
            task = group.create_task(watcher.run())
            self.health.ok("rig")
            await self.worker.run(self._stopping)
            task.cancel()

    def _new_webhooks(self, kubeconfig: Path) -> Webhooks:
        """The administrator registers them, and they read with the controllers' rights."""
        webhooks = Webhooks(
            self._hosted,
            Local(credentials=Kubeconfig(str(self.kubeconfig)).load, patience_seconds=WAIT_SECONDS),
            Kubeconfig(str(kubeconfig)).load,
            self._registry,
            self.health,
            namespaces=self._namespaces,
            shadow=self._shadow,
            now=lambda: time.time() + self._offset,
        )
        webhooks.on_record = self._reviews.append
        return webhooks

    async def _wait_authorized(self, kube: KubeClient) -> None:
        """New RBAC takes a moment to reach the authorizer."""
        for _ in range(200):
            try:
                return await check_access(kube, self._hosted, self._namespaces)
            except ApiError:
                await asyncio.sleep(0.05)
        await check_access(kube, self._hosted, self._namespaces)

    def _keep(self, record: Record, journal: Journal) -> None:
        self.recorded.append(msgspec.structs.replace(record, objects=journal.cached | record.objects))

    async def _clock_moved(self) -> None:
        for runner in self.worker.runners:
            runner.queue.clock_moved()
        await asyncio.sleep(0.01)

    @staticmethod
    async def _on_loop(function: Callable[[], T]) -> T:
        return function()

    async def _is_settled(self) -> bool:
        count = len(self.recorded)
        queues = [runner.queue for runner in self.worker.runners]
        if not (self._is_idle() or any(queue.debouncing for queue in queues)):
            return False
        feeds = self._awaited_feeds()
        if not all(map(self._shows_known_writes, feeds)):
            return False  # This needs no request, whereas the next check lists every feed.
        if not all(await asyncio.gather(*map(self._is_current, feeds))):
            return False
        for runner in self.worker.runners:
            await runner.leavers.check()
        for queue in queues:  # The changes have paused, and a test need not wait to be sure.
            queue.end_debounces()
        return count == len(self.recorded) and self._is_idle()

    def _awaited_feeds(self) -> list[Feed]:
        """The feeds that must be current before the rig counts as settled."""
        return list(self.worker.cache.feeds)

    async def _is_current(self, feed: Feed) -> bool:
        """Whether the worker has had the event of every change to this feed so far."""
        try:
            path = path_of(await served_kind(self._admin, feed.kind), feed.namespace)
            page = parse_page(await self._admin.request("GET", path, feed.filter.params))
            listed = list(map(Item.of, page.bodies(feed.kind)))
        except NotFound:
            listed = []
        strangers = {item.key for item in listed if feed.filter.is_stranger(item.body)}
        if set(map(stranger_mark, strangers)) != self.worker.cache.feeds[feed].strangers:
            return False
        live = {item.key: item.resource_version for item in listed if item.key not in strangers}
        items = self.worker.cache.tables[feed.subset].items
        cached = {
            key: item.resource_version for key, item in items.items() if feed.namespace in ("", key.namespace)
        }
        return cached == live and self._shows_known_writes(feed)

    def _shows_known_writes(self, feed: Feed) -> bool:
        """Whether the feed has brought the events of all that the worker and the test have written.

        Comparing with a list is not enough: an object that came and went is in neither.
        """
        state = self.worker.cache.feeds[feed]
        behind = not state.absent and self._written.get(feed, 0) > state.version
        overlaid = self.worker.own_writes.has_overlay(feed)
        return bool(state.listed) and not (overlaid or behind)

    def _is_idle(self) -> bool:
        if not self.worker.sources.wakes.delivered:
            return False
        outcomes: dict[tuple[str, Key], Outcome] = {}
        if any(runner.queue.failures for runner in self.worker.runners):
            outcomes = {(record.controller, record.primary.key): record.outcome for record in self.recorded}
        for runner in self.worker.runners:
            last = {outcomes.get((runner.controller.name, key)) for key in runner.queue.failures}
            if not (runner.idle and runner.serving) or runner.queue.imminent:
                return False
            # A conflict or an interruption goes away with a retry, so that retry is waited for.
            if last - {Outcome.ERROR, Outcome.TIMEOUT}:
                return False
        return True
