"""Measures `decklog replay --all` as a whole command: python -m bench.replay

Each stored reconcile is a different version of a Widget, and creates a ConfigMap and patches a status.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import click
import msgspec

from bench.widgets import widgets
from decklog.api.backend import Target
from decklog.api.passes import Pass
from decklog.api.simulation import Simulation, Source
from decklog.data.events import Position
from decklog.data.objects import Item, Key, Kind
from decklog.data.records import Record, Write
from decklog.store.database import Database
from decklog.store.ingest import store_history

_BATCH = 1000


def _managed(manager: str, section: str, field: str) -> dict[str, Any]:
    entry = {"manager": manager, "operation": "Update", "apiVersion": "v1", "time": "2027-01-01T00:00:00Z"}
    return entry | {"fieldsType": "FieldsV1", "fieldsV1": {f"f:{section}": {".": {}, f"f:{field}": {}}}}


class _OneWidget:
    def __init__(self, number: int) -> None:
        self.key = Key("bench", f"widget-{number % 3000}")
        metadata = self.key._asdict() | {"uid": f"{number % 3000:036}", "resourceVersion": str(number)}
        managed = {"generation": number + 1, "managedFields": [_managed("kubectl", "spec", "value")]}
        widget = {"apiVersion": widgets.kind.api_version, "kind": "Widget", "metadata": metadata | managed}
        self.item = Item.of(msgspec.json.encode(widget | {"spec": {"value": f"value-{number}"}}))

    def get(self, kind: Kind, key: Key) -> Item | None:
        return self.item if kind == widgets.kind else None


class _Server(Simulation):
    """Adds managedFields, so that answers are as large as a real server's."""

    async def write(self, write: Write, target: Target, body: bytes) -> bytes:
        answer = msgspec.json.decode(await super().write(write, target, body))
        answer["metadata"].setdefault("managedFields", []).append(_managed("decklog", "data", "value"))
        return msgspec.json.encode(answer)


async def _record(number: int) -> Record:
    source, started = _OneWidget(number), 1.8e9 + number / 100
    server = _Server(cast(Source, source), started)
    settings = widgets.load_settings({})
    run = Pass(widgets, settings, server, id=f"{number:016x}", key=source.key, triggers=[], started=started)
    record = await run.run(worker="bench")
    assert len(record.writes) == 2, record.error
    return msgspec.structs.replace(record, objects=record.objects | run.journal.cached)


async def _fill(url: str, start: int, stop: int) -> None:
    with Database.open(url) as database:
        for first in range(start, stop, _BATCH):
            last = min(first + _BATCH, stop)
            records = [await _record(number) for number in range(first, last)]
            store_history(
                database, Position("b", first) if first else Position(), Position("b", last), records
            )


def _measure(url: str, size: int) -> str:
    command = [str(Path(sys.executable).with_name("decklog")), "replay", "--all", "-o", "json"]
    command += ["--controller", "bench.widgets:widgets", "--database-url", url]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        verdicts = json.load(process.stdout)["verdicts"]
        usage = os.wait4(process.pid, 0)[2]
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    if verdicts["same"] != size:
        raise click.ClickException(f"expected {size} replays to be the same, but got {verdicts}")
    return (
        f"{size:>9,} reconciles  {seconds:6.1f} s  {size / seconds:6,.0f}/s  "
        f"{cpu / size * 1e6:4.0f} µs of CPU each  peak {usage.ru_maxrss / 1024:.0f} MB"
    )


@click.command(context_settings={"show_default": True})
@click.option("--reconciles", default=100_000, type=click.IntRange(10), help="Also measured at a tenth.")
@click.option("--database-url", help="An empty database. Default: a temporary SQLite file.")
def main(reconciles: int, database_url: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        url = database_url or f"sqlite:///{folder}/history.db"
        for start, stop in ((0, reconciles // 10), (reconciles // 10, reconciles)):
            asyncio.run(_fill(url, start, stop))
            click.echo(_measure(url, stop))


if __name__ == "__main__":
    main()
