"""Installations on the test's event loop, whose claims last a few seconds, behind a proxy to the cluster."""

import asyncio
import shutil
from contextlib import AsyncExitStack, suppress

from prometheus_client import CollectorRegistry

from decklog import DecklogError
from decklog.bus import Bus, NatsOptions
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import KubeClient
from decklog.testing import wait
from decklog.watcher.feed import Timing
from decklog.watcher.watcher import Watcher
from decklog.workers.claims import ClaimTiming
from decklog.workers.loading import host
from decklog.workers.worker import Worker
from tests.claims.tickets import tickets
from tests.faults.waiting import until

BRIEF = ClaimTiming(
    renew_seconds=0.3, valid_seconds=1.7, expiry_seconds=2, settle_seconds=0.2, retry_seconds=0.1
)
# A test that passes at this pace has not waited for anything to run out.
ENDLESS = ClaimTiming(
    renew_seconds=0.3, valid_seconds=250, expiry_seconds=300, settle_seconds=0.2, retry_seconds=0.1
)


class Running:
    """A worker, with the error that ended it."""

    def __init__(self, worker, health):
        self.worker, self.health, self.error = worker, health, None
        self._stopping = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def _run(self):
        try:
            await self.worker.run(self._stopping)
        except* DecklogError as errors:
            self.error = errors
            while isinstance(self.error, ExceptionGroup):
                self.error = self.error.exceptions[0]

    @property
    def holds(self):
        return not self.task.done() and all(
            claim.ready for claim in self.worker.claims.by_controller.values()
        )

    def says(self, words):
        return words in " ".join(self.health.report())

    async def holding(self):
        await until(lambda: self.holds or self.task.done())
        assert self.holds, self.error
        return self

    async def refusal(self):
        await until(lambda: self.holds or self.task.done())
        assert self.error
        return str(self.error)

    async def stop(self):
        self._stopping.set()
        await self.task


class Sites(AsyncExitStack):
    """A site is a set of streams. Its name is also its client's at the proxy, and its tickets' author."""

    def __init__(self, name, nats, api, directory):
        super().__init__()
        self._name, self._nats, self._api, self._directory = name, nats, api, directory
        self._watched = set()

    async def start(self, site, *namespaces, timing=ENDLESS, client="", controllers=(), nats=None, **options):
        """Start a worker, and with the first one a watcher."""
        nats = nats or self._nats
        first = (site, nats) not in self._watched
        self._watched.add((site, nats))
        if first:
            bus, kube = await self._connect(nats, site, f"{site}-watcher")
            watcher = Watcher(
                bus, kube, CollectorRegistry(), timing=Timing(retry_seconds=0.2), exclusive=True
            )
            self.push_async_callback(_cancel, asyncio.create_task(watcher.run()))
        bus, kube = await self._connect(nats, site, client or site)
        hosted = host(controllers or [tickets(self._name, site)], {})
        options |= {"namespaces": namespaces, "claiming": timing, "exclusive": first}
        running = Running(Worker(bus, kube, CollectorRegistry(), hosted, **options), bus.health)
        self.push_async_callback(running.stop)
        return running

    async def _connect(self, nats, site, client):
        path = self._api.kubeconfig(self._directory / client, {"token": client})
        bus = await self.enter_async_context(Bus.open(NatsOptions(nats.url, stream_bytes=2**24), site))
        return bus, await self.enter_async_context(KubeClient(Kubeconfig(str(path)).load))


def copy_store(source, target):
    """Copy the directory of a running NATS server, in which files come and go."""

    def copied():
        shutil.rmtree(target, ignore_errors=True)
        with suppress(shutil.Error):
            return shutil.copytree(source, target)

    wait(copied)


async def _cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
