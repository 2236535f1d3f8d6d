"""Several workers' ledgers, with every read, list, write and request put off by a seeded number of steps."""

import asyncio
import itertools
import json
import random

import pytest

from decklog import Conflict, Quantity
from decklog.api.webhooks.reserving import Population, ReserveCall
from decklog.data.objects import Key, Kind
from decklog.workers.ledgers import ledger as rounds
from decklog.workers.ledgers.counting import Reach
from decklog.workers.ledgers.ledger import Ask, Ledger
from decklog.workers.ledgers.sheet import Count, Entry, Listed
from decklog.workers.ledgers.storing import Leases, Stored, Title

LIMIT = 8
NAMESPACES = "ab"
POPULATION = Population(Kind("", "v1", "Thing", "things"), ("size",), "", "", "", "", False)
TITLE = Title.of("test", POPULATION.kind, "things")
CALL = ReserveCall(len, (), b"", "things", POPULATION, {"size": Quantity.parse(LIMIT)}, {}, None, None)


class World:
    """The objects and the Lease. It is the `Leases` and the `Counter` of each worker."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count(1)
        self.objects, self.lease = {}, Stored(TITLE)
        self.most = self.undercounts = self.writes = 0

    @property
    def used(self):
        return sum(int(float(each.amounts["size"])) for each in self.objects.values())

    def note(self):
        """The ledger must never say that there is more room than there is."""
        everything = Entry("", "", "", {"size": "100"})
        (said,) = self.lease.sheet.shortfalls(everything, CALL.limits)
        self.undercounts += int(said.used) + int(said.reserved) < self.used
        self.most = max(self.most, self.used)

    async def delay(self):
        for _ in range(self.random.choice((0, 0, 1, 1, 2, 2, 5, 20, 150))):
            await asyncio.sleep(0)

    async def read(self, title):
        await self.delay()
        found = self.lease
        await self.delay()
        return found

    async def write(self, read, sheet):
        await self.delay()
        if read.version != self.lease.version:
            raise Conflict("changed", 409)
        self.writes += 1
        written = self.lease = read._replace(uid="lease", version=str(next(self.numbers)), sheet=sheet)
        self.note()
        await self.delay()
        return written

    async def count(self, call):
        found = {}
        for namespace in NAMESPACES:
            await self.delay()
            found |= {key: each for key, each in self.objects.items() if key.namespace == namespace}
        await self.delay()
        return Count(str(next(self.numbers)), "all", found), Reach(
            POPULATION, "all", frozenset(NAMESPACES), ""
        )

    async def request(self, worker, key, size, *, fails=False):
        """Create the object or change its size, as the API server does. Returns whether it was stored."""
        review, old = str(next(self.numbers)), self.objects.get(key) if self.random.random() < 0.7 else None
        uid, growth = (old.uid, size - int(float(old.amounts["size"]))) if old else (review, size)
        entry = Entry(*key, uid, {"size": str(growth)}, old.version if old else "")
        if growth > 0 and await worker.ask(Ask(review, CALL, entry, binding=True)):
            return False
        await self.delay()
        if stored := self.objects.get(key) == old and not fails:
            self.objects[key] = Listed(uid, str(next(self.numbers)), {"size": Quantity.parse(size)})
            self.note()
        await self.delay()
        worker.end(review)
        return stored


@pytest.fixture
async def open_workers(monkeypatch):
    for pause in ("_GATHER_SECONDS", "_BACKOFF_SECONDS", "_LONGEST_REST_SECONDS"):
        monkeypatch.setattr(rounds, pause, 0)
    tasks = []

    def start(world, count):
        workers = [Ledger(TITLE, world, world) for _ in range(count)]
        tasks.extend(asyncio.create_task(worker.run()) for worker in workers)
        return workers

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.parametrize("seed", range(16))
async def test_no_order_of_steps_passes_the_limit_or_loses_room(open_workers, seed):
    world = World(seed)
    workers, choose = open_workers(world, 3), world.random.choice

    async def client():
        for _ in range(30):
            key = Key(choose(NAMESPACES), choose("wxyz"))
            await world.request(choose(workers), key, choose((1, 1, 2, 3)), fails=world.random.random() < 0.1)
            world.objects.pop(Key(choose(NAMESPACES), choose("wxyz")), None)

    await asyncio.gather(*(client() for _ in range(6)))
    assert world.most <= LIMIT and not world.undercounts
    while world.lease.sheet.entries:
        await asyncio.sleep(0)
    while await world.request(choose(workers), Key("a", str(next(world.numbers))), 1):
        pass
    assert world.used == LIMIT


@pytest.mark.parametrize("amount", ["many", "-1"])
@pytest.mark.parametrize("field", ["amounts", "covered"])
async def test_a_ledger_that_somebody_has_spoilt_is_counted_anew(field, amount):
    entry = {"namespace": "a", "name": "x", "uid": "1", "amounts": {}} | {field: {"size": amount}}
    notes = {"decklog/sheet": json.dumps({"entries": {"review": entry}})}

    class Server:
        async def request(self, *_):
            return json.dumps({"metadata": {"name": TITLE.lease, "annotations": notes}}).encode()

    assert await Leases(Server(), "default").read(TITLE) == Stored(TITLE)


async def test_requests_that_come_together_share_one_write(open_workers):
    world = World(0)
    (worker,) = open_workers(world, 1)
    asks = [
        Ask(name, CALL, Entry("a", name, name, {"size": "1"}), binding=True) for name in map(str, range(20))
    ]
    answers = await asyncio.gather(*map(worker.ask, asks))
    assert (answers.count([]), world.writes) == (LIMIT, 1)
