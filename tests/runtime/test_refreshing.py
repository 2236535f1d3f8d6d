"""A refresh keeps its promise without a listing, unless the watch has stalled or the server has gone back."""

import asyncio
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from decklog import Controller, Key, Metadata
from decklog.data.filters import EVERYTHING, Filter
from decklog.data.objects import Item
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed
from decklog.kinds import ConfigMap, Secret, ServiceAccount
from decklog.sandbox import ControlPlane
from decklog.watcher.sieve import Sieve
from decklog.workers.cache import refreshing
from decklog.workers.cache.view import Cache
from tests.lag import lagging, listings

NAMESPACE = "refreshing"
KIND = ConfigMap.__kind__


def declared():
    controller = Controller("refreshing", ServiceAccount, owns=[Secret])
    controller.reads(ConfigMap, labels="seen")

    @controller.reconciler
    async def reconcile(account, ctx):
        await ctx.ensure(Secret(metadata=Metadata(name=account.metadata.name)))

    return controller


def config_map(name, labels=("seen",)):
    return ConfigMap(metadata=Metadata(namespace=NAMESPACE, name=name, labels=dict.fromkeys(labels, "yes")))


def refreshed(rig, model=ConfigMap):
    """The names in the cache at the moment when a refresh ends."""

    async def refresh():
        await rig.worker.world.refresher.wait_fresh({model.__kind__}, time.monotonic())
        (feed,) = (feed for feed in rig.worker.cache.feeds if feed.kind == model.__kind__)
        return {key.name for key in rig.worker.cache.tables[feed.subset].items}

    return rig.call(refresh())


@pytest.fixture(scope="module")
def rig(open_rig):
    with open_rig(declared(), namespaces=[NAMESPACE], replayed=False) as opened:
        opened.apply(*map(config_map, "abc"), config_map("unselected", labels=()))
        opened.apply(*(Secret(metadata=Metadata(namespace=NAMESPACE, name=name)) for name in "xyz"))
        opened.apply(ServiceAccount(metadata=Metadata(namespace=NAMESPACE, name="owner")))
        opened.settle()
        yield opened


@pytest.fixture(params=["one page", "many pages"])
def size(request, monkeypatch):
    if request.param == "many pages":
        monkeypatch.setattr(refreshing, "PAGE_SIZE", 2)
        monkeypatch.setattr(refreshing, "_WATCH_SECONDS", 1)
    return request.param.replace(" ", "-")


def test_a_quiet_kind_is_not_listed(rig, size):
    before = listings(rig, ConfigMap), listings(rig, Secret)
    rig.namespace(f"elsewhere-{size}")  # The server's version is now one that these feeds never reach.
    assert refreshed(rig) >= set("abc")
    assert "owner" in refreshed(rig, Secret)
    assert (listings(rig, ConfigMap), listings(rig, Secret)) == before


def test_a_watch_that_lags_is_waited_for(rig, size):
    rig.apply(config_map("doomed"))
    rig.settle()
    before, requests = listings(rig, ConfigMap), len(rig.requests)
    with ThreadPoolExecutor() as threads:
        with lagging(rig, ConfigMap, stall_seconds=60):
            rig.delete(ConfigMap, "doomed", NAMESPACE)
            names = threads.submit(refreshed, rig)
            rig.wait(lambda: rig.requests[requests:])
        assert "doomed" not in names.result()
    assert listings(rig, ConfigMap) == before


def test_a_watch_that_has_stalled_is_passed_by_a_listing(rig, size):
    before = listings(rig, ConfigMap)
    with lagging(rig, ConfigMap):
        rig.apply(config_map(size))
        assert size in refreshed(rig)
    assert listings(rig, ConfigMap) == before + 1


@pytest.mark.long
def test_after_a_restore_of_etcd_a_refresh_shows_what_the_server_has(open_rig, tmp_path):
    """The API server runs on, so its watches stay open and say nothing."""

    def copy(plane, source, target):
        plane.etcd.stop()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        plane.etcd.start()

    with (
        ControlPlane(tmp_path / "plane") as plane,
        open_rig(declared(), plane=plane, namespaces=[NAMESPACE], replayed=False) as rig,
    ):
        rig.apply(config_map("kept"))
        copy(plane, plane.directory / "etcd", tmp_path / "backup")
        rig.apply(*(config_map(f"undone-{number}") for number in range(20)))
        assert len(refreshed(rig)) == 21
        copy(plane, tmp_path / "backup", plane.directory / "etcd")
        # With a newer etcd, the API server itself lists from a watch cache that knows nothing of the restore.
        assert refreshed(rig) == {each["metadata"]["name"] for each in rig.list(ConfigMap, NAMESPACE)}


class Simulated:
    """One feed's API server and stream, which change and lag at random, in place of client and follower."""

    def __init__(self, seed, monkeypatch):
        self.chance = chance = random.Random(seed)
        self.feed = Feed(KIND, "", chance.choice([EVERYTHING, Filter(owner="/Owner", manager="ours")]))
        self.busy, self.bookmarks = chance.random() < 0.5, chance.random() < 0.5
        self.cache, self.sieve = Cache([self.feed], lambda *_: None), Sieve(self.feed, None)
        self.version, self.objects, self.log, self.streamed, self.listings = 1, {}, [], 0, 0
        self.pages = []
        self.refresher = refreshing.Refresher(self.cache, self, self)
        self.cache.apply(Batch(self.feed, BatchType.BEGIN, 0), 1)
        self.cache.apply(Batch(self.feed, BatchType.END, 0, resource_version="1"), 2)
        monkeypatch.setattr(refreshing, "PAGE_SIZE", chance.choice([2, 100]))
        monkeypatch.setattr(refreshing, "served_kind", lambda _, kind: asyncio.sleep(0, kind))

    def change(self):
        self.version += 1
        if (name := self.chance.choice("abcdef-")) == "-":
            return  # Another kind has changed.
        old = self.objects.pop(name, None)
        deleted = old and self.chance.random() < 0.3
        owners = [{"apiVersion": "v1", "kind": "Owner"}] if self.chance.random() < 0.6 else []
        metadata = msgspec.json.decode(old.body)["metadata"] if deleted else {"ownerReferences": owners}
        metadata |= {"name": name, "resourceVersion": str(self.version)}
        item = Item.of(msgspec.json.encode({"metadata": metadata}))
        if not deleted:
            self.objects[name] = item
        self.log.append(Change(ChangeType("deleted" if deleted else "modified" if old else "added"), item))

    async def stream(self):
        for change in self.log[self.streamed : self.streamed + 1]:
            self.streamed += 1
            if sifted := await self.sieve.events([change]):
                fields = sifted.batch_fields() | {"resource_version": change.item.resource_version}
                self.cache.apply(Batch(self.feed, BatchType.EVENTS, 0, **fields), 3)

    async def meanwhile(self):
        for _ in range(self.chance.randrange(3) if self.busy else 0):
            self.change()
        for _ in range(self.chance.randrange(3)):
            await self.stream()

    async def page(self, path, params, **_):
        params = dict(params)
        if "continue" not in params:
            self.pages, self.listed_at = list(self.objects.values()), self.version
        items, self.pages = self.pages[: int(params["limit"])], self.pages[int(params["limit"]) :]
        await self.meanwhile()
        metadata = {"resourceVersion": str(self.listed_at), "continue": "more" if self.pages else ""}
        return msgspec.json.encode({"metadata": metadata, "items": [msgspec.Raw(i.body) for i in items]})

    async def lines(self, path, params, **_):
        await self.meanwhile()
        # The server's watch cache may lag, and its bookmark then says so.
        cached = self.version if self.bookmarks else self.listed_at - self.chance.randint(1, 3)
        for change in list(self.log):
            if int(dict(params)["resourceVersion"]) < int(change.item.resource_version) <= cached:
                yield [b'{"type":"%b","object":%b}' % (change.type.name.encode(), change.item.body)]
        yield [b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"%d"}}}' % cached]

    async def wait_moved(self, seconds=1):
        assert self.streamed < len(self.log), "it waits for a change that will never be published"
        await self.stream()

    async def wait_relisted(self, feeds):
        self.listings += 1

    def shown(self, name):
        """The cached version of an object, "stranger", or None."""
        try:
            item = self.cache.reader({KIND: self.feed.filter}).get(KIND, Key("", name))
        except refreshing.ApiError:
            return "stranger"
        return item and item.resource_version

    def expected(self, item):
        return item and ("stranger" if self.feed.filter.is_stranger(item.body) else item.resource_version)


async def test_each_object_is_as_it_was_at_the_call_or_later(monkeypatch):
    listed = 0
    for seed in range(600):
        world = Simulated(seed, monkeypatch)
        for _ in range(world.chance.randrange(25)):
            world.change()
        for _ in range(world.chance.randrange(25)):
            await world.stream()
        allowed, called = (
            {name: {world.expected(world.objects.get(name))} for name in "abcdef"},
            len(world.log),
        )
        await world.refresher.wait_fresh({KIND}, time.monotonic())
        for change in world.log[called:]:
            allowed[change.item.name].add(None if change.type == "deleted" else world.expected(change.item))
        for _ in range(0 if world.listings else len(world.log) - world.streamed + 1):
            assert all(world.shown(name) in allowed[name] for name in allowed), seed
            await world.stream()  # What the stream still has must not take an object back in time.
        for name in "" if world.listings else allowed:
            assert world.shown(name) == world.expected(world.objects.get(name)), seed
        assert world.busy or not world.listings, seed
        listed += world.listings
    assert listed < 6  # One stranger can come or go twice, just after each of two answers.


@pytest.mark.parametrize("since_restore", [0, 30])
async def test_a_server_that_contradicts_the_cache_has_the_feed_listed(monkeypatch, since_restore):
    world = Simulated(0, monkeypatch)
    monkeypatch.setattr(refreshing, "PAGE_SIZE", 100)
    world.busy = False
    for _ in range(20):
        world.change()
        await world.stream()
    lost = Item.of(b'{"metadata":{"name":"lost","resourceVersion":"21"}}')
    world.cache.tables[world.feed.subset].put(lost.key, lost)
    world.version -= 0 if since_restore else 10
    for _ in range(since_restore):  # The watch goes on, and takes the cache past the server's version.
        world.change()
        await world.stream()
    world.cache.feeds[world.feed].version = max(world.version, 21)
    await world.refresher.wait_fresh({KIND}, time.monotonic())
    assert world.listings == 1
