"""What the watcher publishes when nothing goes wrong."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry

from decklog import DecklogError, Metadata
from decklog.bus import BusError
from decklog.data.objects import Item
from decklog.data.streams.events import BatchType, ChangeType, Feed
from decklog.kinds import ConfigMap
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import KubeClient, path_of
from decklog.kube.discovery import discover, resolve
from decklog.models.resource import kind_of
from decklog.watcher import feed as feeds
from decklog.watcher import source
from decklog.watcher.feed import Timing
from decklog.watcher.watcher import Watcher


@pytest.fixture
async def kube(control_plane):
    async with KubeClient(Kubeconfig(str(control_plane.kubeconfig)).load) as client:
        yield client


@pytest.fixture
async def batches(bus):
    """`await batches(type)`: those published up to the next one of that type."""
    async with aclosing(bus.events.follow()) as deliveries:

        async def until(last):
            found = []
            while not found or found[-1].type is not last:
                found += filter(None, [(await anext(deliveries)).value])
            return found

        yield until


@asynccontextmanager
async def watching(bus, kube, namespace, **timing):
    wanted = [Feed(kind_of(ConfigMap), namespace)]
    watcher = Watcher(bus, kube, CollectorRegistry(), feeds=wanted, timing=Timing(**timing), exclusive=True)
    async with asyncio.TaskGroup() as group:
        task = group.create_task(watcher.run())
        yield
        task.cancel()


def put(cluster, namespace, name):
    cluster.apply(ConfigMap(metadata=Metadata(namespace=cluster.namespace(namespace), name=name)))


async def test_listing_comes_in_pages_with_the_digests_that_a_get_gives(
    cluster, kube, bus, batches, monkeypatch
):
    monkeypatch.setattr(source, "_PAGE_SIZE", 2)
    for name in "abcde":
        put(cluster, "paged", name)
    async with watching(bus, kube, "paged"):
        begin, *pages, end = await batches(BatchType.END)
    assert (begin.type, begin.names) == (BatchType.BEGIN, ("configmap", "cm"))
    assert [[change.item.name for change in page.changes] for page in pages] == [
        ["a", "b"],
        ["c", "d"],
        ["e"],
    ]
    assert end.resource_version
    assert pages[0].changes[0].item == Item.of(
        await kube.request("GET", path_of(kind_of(ConfigMap), "paged", "a"))
    )


async def test_restart_resumes_without_a_listing_and_misses_nothing(cluster, kube, bus, batches):
    put(cluster, "resumed", "before")
    async with watching(bus, kube, "resumed"):
        await batches(BatchType.END)
    cluster.delete(ConfigMap, "before", "resumed")
    async with watching(bus, kube, "resumed"):
        (batch,) = await batches(BatchType.EVENTS)
    assert [(change.type, change.item.name) for change in batch.changes] == [(ChangeType.DELETED, "before")]


async def test_watch_that_ends_on_time_is_renewed_without_a_listing(cluster, kube, bus, batches):
    put(cluster, "renewed", "before")
    answers = asyncio.Queue()
    async with watching(bus, kube, "renewed", watch_seconds=1):
        await batches(BatchType.END)
        kube.on_answer = lambda method, code: answers.put_nowait(code)
        assert [await answers.get(), await answers.get()] == [200, 200]
        put(cluster, "renewed", "after")
        while not (batch := (await batches(BatchType.EVENTS))[0]).changes:
            assert batch.type is BatchType.EVENTS
    assert batch.changes[0].item.name == "after"


async def test_feed_is_listed_again_from_time_to_time(cluster, kube, bus, batches):
    put(cluster, "relisted", "a")
    async with watching(bus, kube, "relisted", relist_seconds=0.2):
        await batches(BatchType.END)
        begin, page, _ = await batches(BatchType.END)
    assert (begin.detail, begin.gap, page.changes[0].item.name) == ("routine", False, "a")


async def test_kinds_are_named_as_kubectl_takes_them(kube):
    served = await discover(kube)
    for text in ("deploy", "Deployment", "deployments.apps", "DEPLOYMENTS.v1.apps", " deployment "):
        assert str(resolve(served, text)) == "deployments.apps"
    assert str(resolve(served, "events")) == "events"
    with pytest.raises(DecklogError, match="serves no kind 'deplyment'"):
        resolve(served, "deplyment")


async def test_stop_that_meets_a_failure_of_nats_still_stops(kube, bus, monkeypatch):
    started = asyncio.Event()

    async def fails_as_it_is_cancelled(self):
        if started.is_set():
            pytest.fail("the watcher carried on")
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise BusError("no answer")

    monkeypatch.setattr(feeds.FeedWatcher, "run", fails_as_it_is_cancelled)
    async with watching(bus, kube, "stopped"):
        await started.wait()
