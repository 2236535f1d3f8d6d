"""Measures what a reconcile costs that lists a whole kind, and one that refreshes it.

    python -m bench.reads [OBJECTS ...]

A watcher, a worker and a recorder run against a real control plane, with ConfigMaps of 4 kB. Each figure is
for one reconcile, as the mean of several. Bytes in NATS are counted before compression.
"""

import asyncio
import json
import os
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path
from typing import Any

import msgspec
import psutil

from decklog import Context, Controller
from decklog.bus import Bus, NatsOptions, Stream
from decklog.data.streams.records import Record
from decklog.kinds import ConfigMap, ServiceAccount
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import KubeClient
from decklog.sandbox import ControlPlane, NatsServer, Process

ROUNDS = 5
MERGE = "application/merge-patch+json"
STORED = """
    SELECT (SELECT coalesce(sum(length(body) + 16), 0) FROM contents)
         + (SELECT coalesce(sum(length(body)), 0) FROM packs)
         + (SELECT coalesce(sum(length(record)), 0) FROM reconciles),
           (SELECT count(*) FROM reconciles WHERE id = ?)
"""

reader = Controller("reader", ServiceAccount)
reader.reads(ConfigMap)


@reader.reconciler
async def reconcile(account: ServiceAccount, ctx: Context) -> None:
    if "list" in (step := account.metadata.annotations.get("step", "")):
        ctx.list(ConfigMap)
    elif "refresh" in step:
        await ctx.refresh(ConfigMap)


class Run:
    def __init__(self, kube: KubeClient, namespace: str, folder: Path, processes: dict[str, int]) -> None:
        self.kube, self.path, self.database = kube, f"/api/v1/namespaces/{namespace}", folder / "history.db"
        self.processes = {name: psutil.Process(pid) for name, pid in processes.items()}
        self.nats_bytes = 0
        self.records: asyncio.Queue[Record] = asyncio.Queue()

    async def count(self, stream: Stream[Any]) -> None:
        async with aclosing(stream.follow((await stream.state()).tail)) as deliveries:
            async for delivery in deliveries:
                self.nats_bytes += len(msgspec.msgpack.encode(delivery.value))
                for entry in delivery.value if isinstance(delivery.value, list) else ():
                    if isinstance(entry, Record) and entry.reads:
                        self.records.put_nowait(entry)

    async def annotate(self, path: str, step: str) -> None:
        body = json.dumps({"metadata": {"annotations": {"step": f"{step} {time.time()}"}}}).encode()
        await self.kube.request("PATCH", f"{self.path}/{path}", body=body, content_type=MERGE)

    def stored(self, id: str = "") -> tuple[int, int]:
        with closing(sqlite3.connect(self.database)) as connection:
            size, found = connection.execute(STORED, [id]).fetchone()
        return size, found

    def totals(self) -> Counter[str]:
        used = {f"{name}_ms": 1000 * sum(each.cpu_times()[:2]) for name, each in self.processes.items()}
        return Counter(used | {"nats_bytes": self.nats_bytes, "sql_bytes": self.stored()[0]})

    async def step(self, step: str, *, changed: int = 0, rounds: int = ROUNDS) -> dict[str, int]:
        before, seconds = self.totals(), 0.0
        for turn in range(rounds):
            for number in range(changed):
                await self.annotate(f"configmaps/c{number * 97 + turn}", "edit")
            await self.annotate("serviceaccounts/reader", step)
            seconds += (record := await self.records.get()).duration
        earlier = None  # The content of a first list arrives after its record.
        while (stored := self.stored(record.id)) != earlier or not stored[1]:
            earlier = stored
            await asyncio.sleep(1)
        (used := self.totals()).subtract(before)
        return {name: round(value / rounds) for name, value in [*used.items(), ("wall_ms", 1000 * seconds)]}


async def fill(kube: KubeClient, namespace: str, count: int) -> None:
    async def create(path: str, name: str, **fields: Any) -> None:
        body = json.dumps({"metadata": {"name": name}, **fields}).encode()
        await kube.request("POST", f"/api/v1/{path}", body=body, content_type="application/json")

    await create("namespaces", namespace)
    await create(f"namespaces/{namespace}/serviceaccounts", "reader")
    path = f"namespaces/{namespace}/configmaps"
    for start in range(0, count, 50):
        numbers = range(start, min(start + 50, count))
        await asyncio.gather(*(create(path, f"c{n}", data={"text": f"{n:8}" * 460}) for n in numbers))


async def measure(plane: ControlPlane, namespace: str, folder: Path) -> dict[str, dict[str, int]]:
    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(KubeClient(Kubeconfig(str(plane.kubeconfig), None).load))
        nats = stack.enter_context(NatsServer(folder / "nats"))
        env = os.environ | {
            "KUBECONFIG": str(plane.kubeconfig),
            "DECKLOG_NATS_URL": nats.url,
            "DECKLOG_DATABASE_URL": f"sqlite:///{folder}/history.db",
            "DECKLOG_WATCH_NAMESPACE": namespace,
        }
        bus = await stack.enter_async_context(Bus.open(NatsOptions(nats.url), "default"))
        run = Run(kube, namespace, folder, {"api_server": plane.apiserver.pid})
        for stream in bus.events, bus.history:
            stack.callback(asyncio.create_task(run.count(stream)).cancel)
        for part, *options in ["recorder"], ["watcher"], ["worker", "--controller", __file__]:
            command = [sys.executable, "-m", "decklog", part, *options]
            process = stack.enter_context(Process(command, folder / f"{part}.log", env=env))
            run.processes[part] = psutil.Process(process.pid)
        await run.records.get()
        await asyncio.sleep(3)  # For the recorder to store the listing.
        return {
            "nothing": await run.step("nothing"),
            "first list": await run.step("list", rounds=1),
            "list again": await run.step("list"),
            "list after 3 edits": await run.step("list", changed=3),
            "3 edits alone": await run.step("nothing", changed=3),
            "refresh": await run.step("refresh"),
        }


async def main(plane: ControlPlane, folder: Path, sizes: list[int]) -> None:
    for size in sizes:
        async with KubeClient(Kubeconfig(str(plane.kubeconfig), None).load) as kube:
            await fill(kube, namespace := f"reads-{size}", size)
        for step, figures in (await measure(plane, namespace, folder / namespace)).items():
            print(size, step, json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, ControlPlane(Path(name) / "plane") as control_plane:
        asyncio.run(main(control_plane, Path(name), [*map(int, sys.argv[1:])] or [1000, 10_000]))
