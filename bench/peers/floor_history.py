"""The floor of the `operator` workload, with the least that decklog's design adds to it.

Every event goes through JetStream, and a Widget's is answered only when it comes back from there. Every write
waits until its body is stored. A second process stores each message as one row of SQLite, through SQLAlchemy.
No answer is kept, and nothing is hashed or indexed, so this history could not be searched or replayed.
"""

import asyncio
import gc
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
from decklog.process.child import Process
from decklog.process.nats import NatsServer
from decklog.process.spare import Spare
from decklog.service.health import Health

HOME = Path(os.environ["DECKLOG_HOME"])
_LINGER_SECONDS = 0.04
_ROUND_SECONDS = 2
_BUSY_WRITES = 32  # With so many under way, another would only queue in the API server.


class Log:
    """A stream whose entries share messages. Each lingers to travel with others, unless it is hurried."""

    def __init__(self, bus: Bus, name: str) -> None:
        self.stream = Stream[list[tuple[str, bytes]]](
            bus.connection, bus.health, name.upper(), name, list[tuple[str, bytes]], {}
        )
        self._unsent: list[tuple[str, bytes]] = []
        self._due, self._stored = asyncio.Event(), asyncio.Event()

    def add(self, path: str, body: bytes) -> asyncio.Event:
        """Returns an event that is set once the entry is stored."""
        if not self._unsent:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.hurry)
        self._unsent.append((path, body))
        return self._stored

    def hurry(self) -> None:
        if self._unsent:
            self._linger.cancel()
            self._due.set()

    async def run(self) -> None:
        while await self._due.wait():
            self._due.clear()
            entries, stored = self._unsent, self._stored
            self._unsent, self._stored = [], asyncio.Event()
            await self.stream.append("all", entries)
            stored.set()


class Recorded(floor_apps.Libcurl):
    def __init__(self, events: Log, history: Log, kubeconfig: Kubeconfig) -> None:
        super().__init__(kubeconfig)
        self._events, self._history = events, history
        self._writes = 0

    async def write(self, method: str, path: str, body: bytes) -> bytes:
        stored = self._history.add(path, body)
        self._hurry(self._history)
        await stored.wait()
        self._writes += 1
        answer = await super().write(method, path, body)
        self._writes -= 1
        self._hurry(self._history)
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
            self._events.add(path, line)
            if path == floor_apps.WIDGETS:
                self._hurry(self._events)

    def _hurry(self, log: Log) -> None:
        if self._writes < _BUSY_WRITES:
            log.hurry()


def _logs(url: str) -> list[Log]:
    bus = Bus(NatsOptions(url), "floor", Health())
    return [Log(bus, "events"), Log(bus, "history")]


async def work(url: str, recorder: Process) -> None:
    async def require_recorder() -> None:
        await asyncio.to_thread(recorder.wait_exited, timeout_seconds=86400)
        sys.exit("the recorder has ended")

    logs = _logs(url)
    for log in logs:
        await log.stream.state()
    reconciling = floor_apps.main(partial(Recorded, *logs))
    await asyncio.gather(reconciling, require_recorder(), *(log.run() for log in logs))


async def record(url: str) -> None:
    import sqlalchemy as sa  # Only this process is to pay for the import.

    table = sa.Table("messages", sa.MetaData(), sa.Column("body", sa.LargeBinary))
    connection, rows = sa.create_engine(f"sqlite:///{HOME / 'floor.db'}").connect(), []
    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    table.create(connection)
    compress = zstandard.ZstdCompressor(level=1).compress

    async def store() -> None:
        if rows:
            connection.execute(table.insert(), rows)
            connection.commit()
            rows.clear()
        await asyncio.sleep(_ROUND_SECONDS)

    async def follow(log: Log) -> None:
        async for delivery in log.stream.follow(pause=store):
            rows.append({"body": compress(msgspec.msgpack.encode(delivery.value))})

    await asyncio.gather(*map(follow, _logs(url)))


def _recorder() -> None:
    uvloop.run(record(sys.argv[1]))


if __name__ == "__main__":
    gc.set_threshold(50_000)
    with (
        Spare(__spec__.name, _recorder) as spare,
        NatsServer(HOME / "nats", thrifty=True) as nats,
        spare.process([nats.url], os.environ) as recording,
    ):
        uvloop.run(work(nats.url, recording))
