"""The floor of the `operator` workload, with the least that decklog's design adds to it.

Every event goes through JetStream, and a Widget's is answered only when it comes back from there. Every write
waits until its body is stored, and its answer is stored afterwards. A second process copies each message into
one row of SQLite. Nothing is hashed or indexed for that, so this history could not be searched or replayed.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import msgspec
import uvloop
import zstandard

from bench.peers import floor_apps
from decklog.bus import Bus, NatsOptions, Stream
from decklog.kube.auth.credentials import Kubeconfig
from decklog.process.nats import NatsServer
from decklog.process.spare import Spare
from decklog.service.health import Health

HOME = Path(os.environ["DECKLOG_HOME"])
_LINGER_SECONDS = 0.04
_ROUND_SECONDS = 0.4


class Log:
    """A stream whose entries share messages. One that nothing waits for lingers, to travel with others."""

    def __init__(self, bus: Bus, name: str) -> None:
        self.stream = Stream[list[tuple[str, bytes]]](
            bus.connection, bus.health, name.upper(), name, list[tuple[str, bytes]], {}
        )
        self._unsent: list[tuple[str, bytes]] = []
        self._due, self._stored = asyncio.Event(), asyncio.Event()

    def add(self, path: str, body: bytes, *, at_once: bool) -> asyncio.Event:
        """Returns an event that is set once the entry is stored."""
        if at_once:
            self._due.set()
        elif not self._unsent:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._due.set)
        self._unsent.append((path, body))
        return self._stored

    async def run(self) -> None:
        while await self._due.wait():
            self._due.clear()
            entries, stored = self._unsent, self._stored
            self._unsent, self._stored = [], asyncio.Event()
            if entries:
                await self.stream.append("all", entries)
            stored.set()


class Recorded(floor_apps.Libcurl):
    def __init__(self, events: Log, history: Log, kubeconfig: Kubeconfig) -> None:
        super().__init__(kubeconfig)
        self._events, self._history = events, history

    async def write(self, method: str, path: str, body: bytes) -> bytes:
        await self._history.add(path, body, at_once=True).wait()
        self._history.add(path, answer := await super().write(method, path, body), at_once=False)
        return answer

    async def watch(self, path: str) -> AsyncIterator[bytes]:
        if path != floor_apps.WIDGETS:
            await self._forward(path)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._forward(path))
            async for delivery in self._events.stream.follow():
                for source, line in delivery.value or ():
                    if source == path:
                        yield line

    async def _forward(self, path: str) -> None:
        async for line in super().watch(path):
            self._events.add(path, line, at_once=path == floor_apps.WIDGETS)


def _logs(url: str) -> list[Log]:
    bus = Bus(NatsOptions(url), "floor", Health())
    return [Log(bus, "events"), Log(bus, "history")]


async def work(url: str) -> None:
    logs = _logs(url)
    for log in logs:
        await log.stream.state()
    await asyncio.gather(floor_apps.main(partial(Recorded, *logs)), *(log.run() for log in logs))


async def record(url: str) -> None:
    import sqlalchemy as sa  # Only this process is to pay for the import.

    table = sa.Table("messages", sa.MetaData(), sa.Column("body", sa.LargeBinary))
    engine, rows = sa.create_engine(f"sqlite:///{HOME / 'floor.db'}"), []
    table.create(engine)
    compress = zstandard.ZstdCompressor(level=1).compress

    async def store() -> None:
        if rows:
            with engine.begin() as connection:
                connection.execute(table.insert(), rows)
            rows.clear()
        await asyncio.sleep(_ROUND_SECONDS)

    async def follow(log: Log) -> None:
        async for delivery in log.stream.follow(pause=store):
            rows.append({"body": compress(msgspec.msgpack.encode(delivery.value))})

    await asyncio.gather(*map(follow, _logs(url)))


def _recorder() -> None:
    uvloop.run(record(sys.argv[1]))


if __name__ == "__main__":
    with (
        Spare(__spec__.name, _recorder) as spare,
        NatsServer(HOME / "nats", thrifty=True) as nats,
        spare.process([nats.url], os.environ),
    ):
        uvloop.run(work(nats.url))
