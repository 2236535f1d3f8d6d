"""Measures the store: ingestion, size, bulk reading, `why` and the check of the size limit.

    python -m bench.store --reconciles 1000000 [--database FILE_OR_URL | --postgres]

Each reconcile is small: a new custom object, one ConfigMap apply and one status patch, with their
intents and three events. One in a hundred is of the same busy object. The bodies have the shape that
kube-apiserver 1.34 gives them, and the requests are those of bench/widgets.py. CPU is this process's, so
it leaves out the PostgreSQL server.

bench.commands, bench.replay and bench.console take the same database. One that has history is used as it is,
and then ingestion and size are not measured.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.bus import Bus, NatsOptions
from decklog.data.objects import Item, Kind
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed, Position
from decklog.data.streams.quota import QuotaShare, QuotaSync, QuotaUsage
from decklog.data.streams.records import (
    Failure,
    HistoryEntry,
    Intent,
    Op,
    Outcome,
    Read,
    Record,
    Trigger,
    TriggerType,
    Verb,
    Write,
)
from decklog.sandbox import NatsServer, PostgresServer
from decklog.service.health import Health
from decklog.store.db import positions, schema
from decklog.store.db.database import Database
from decklog.store.ingest import batches
from decklog.store.query import records, why
from decklog.store.query.history import HistoryFilter
from decklog.store.recorder import run_recorder
from decklog.store.retention import pruning

WIDGET = Kind("bench.decklog.dev", "v1", "Widget", "widgets")
CONFIG_MAP = Kind("", "v1", "ConfigMap", "configmaps")
PER_TRANSACTION = 1000
PER_SECOND = 100
TROUBLED_KEYS = 200
START = time.time() - 86400
PARTS_ON_POSTGRES = sa.text(
    """
    SELECT CASE WHEN relkind = 'r' THEN 'rows' WHEN indisunique THEN 'keys'
        WHEN relname LIKE '%by_object' THEN 'indexes_by_object' ELSE 'other_indexes' END,
        sum(pg_table_size(oid))
    FROM pg_class LEFT JOIN pg_index ON indexrelid = oid
    WHERE relnamespace = to_regnamespace(current_schema()) AND relkind IN ('r', 'i') GROUP BY 1
    """
)

encode = msgspec.json.encode
generator = random.Random(0)


def managed(manager: str, version: str, stamp: str, fields: Any, **more: str) -> dict[str, Any]:
    entry = {"manager": manager, "operation": "Update", "apiVersion": version, "time": stamp}
    return entry | more | {"fieldsType": "FieldsV1", "fieldsV1": fields}


def reconcile(number: int, at: float) -> tuple[list[Item], list[HistoryEntry]]:
    """The three versions that one reconcile involves, and what its worker publishes."""
    name = "busy" if number % 100 == 0 else f"widget-{number}"
    uid, child_uid = (str(uuid.UUID(int=generator.getrandbits(128), version=4)) for _ in range(2))
    stamp, value = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)), f"value-{number}"
    version = 1000 + 3 * number

    def widget(version: int, *more: Any, **status: Any) -> Item:
        owners = [
            managed("kubectl-create", WIDGET.api_version, stamp, {"f:spec": {".": {}, "f:value": {}}}),
            *more,
        ]
        metadata = {"creationTimestamp": stamp, "generation": 1, "managedFields": owners, "name": name}
        metadata |= {"namespace": "bench", "resourceVersion": str(version), "uid": uid}
        body = {
            "apiVersion": WIDGET.api_version,
            "kind": "Widget",
            "metadata": metadata,
            "spec": {"value": value},
        }
        return Item.of(encode(body | status, order="sorted"))

    owned = {"f:status": {".": {}, "f:observedGeneration": {}}}
    status = {"status": {"observedGeneration": 1}}
    before = widget(version)
    after = widget(
        version + 2,
        managed("decklog-widgets", WIDGET.api_version, stamp, owned, subresource="status"),
        **status,
    )
    owner = {"apiVersion": WIDGET.api_version, "kind": "Widget", "name": name, "uid": uid}
    links = {"ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}]}
    references = {".": {}, f'k:{{"uid":"{uid}"}}': {}}
    created = {"f:data": {".": {}, "f:value": {}}, "f:metadata": {"f:ownerReferences": references}}
    identity = {"name": name, "namespace": "bench"}
    served = (
        identity | {"uid": child_uid, "resourceVersion": str(version + 1), "creationTimestamp": stamp} | links
    )
    served["managedFields"] = [managed("decklog-widgets/create", "v1", stamp, created)]
    asked, data = identity | links | {"resourceVersion": "1"}, {"value": value}
    desired = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": asked, "data": data}
    child = Item.of(encode({"kind": "ConfigMap", "apiVersion": "v1", "metadata": served, "data": data}))

    primary, target = WIDGET.ref("bench", name), CONFIG_MAP.ref("bench", name)
    patch = encode(status | {"metadata": {"uid": uid, "resourceVersion": str(version)}})
    writes = [
        Write(0, Verb.APPLY, target, "", encode(desired), at + 0.001, "", child.digest, order=1),
        Write(1, Verb.PATCH, primary, "status", patch, at + 0.007, before.digest, after.digest, order=2),
    ]
    id_, worker = f"{generator.getrandbits(80):020x}", "worker-7d9f8b6c5-x2x9k"
    record = Record(
        *(id_, "widgets", primary, worker, at, generator.random() / 50, Outcome.OK),
        triggers=[Trigger(TriggerType.ADDED, at - 0.001, primary, before.digest)],
        reads=[Read(Op.GET, primary, "", before.digest), Read(Op.GET, target)],
        writes=writes,
        source="widgets.py:widgets",
        position=Position("decklog-0123456789ab", number),
        objects={child.digest: child.body, after.digest: after.body},
    )
    intents = [Intent(id_, "widgets", primary, worker, msgspec.structs.replace(w, after="")) for w in writes]
    return [before, child, after], [*intents, record]


def event_batches(versions: list[list[Item]], at: float) -> list[Batch]:
    kinds = [(WIDGET, ChangeType.ADDED), (CONFIG_MAP, ChangeType.ADDED), (WIDGET, ChangeType.MODIFIED)]
    return [
        Batch(Feed(kind), BatchType.EVENTS, at, [Change(type_, three[index]) for three in versions])
        for index, (kind, type_) in enumerate(kinds)
    ]


def work(count: int) -> Iterator[tuple[list[Batch], list[HistoryEntry]]]:
    """Groups of fifty reconciles."""
    for first in range(0, count, 50):
        made = [
            reconcile(number, START + number / PER_SECOND) for number in range(first, min(first + 50, count))
        ]
        yield (
            event_batches([three for three, _ in made], START + (first + 50) / PER_SECOND),
            [e for _, some in made for e in some],
        )


def fill(database: Database, count: int) -> dict[str, float]:
    spent = dict.fromkeys(("events_cpu", "events_wall", "records_cpu", "records_wall"), 1e-9)  # Never 0.

    @contextlib.contextmanager
    def timed(what: str) -> Iterator[None]:
        cpu, wall = time.process_time(), time.perf_counter()
        yield
        spent[f"{what}_cpu"] += time.process_time() - cpu
        spent[f"{what}_wall"] += time.perf_counter() - wall

    # Both kinds are listed, and found empty, before anything happens.
    marks = [(1, WIDGET, BatchType.BEGIN, 0), (2, WIDGET, BatchType.END, 1)]
    marks += [(3, CONFIG_MAP, BatchType.BEGIN, 0), (4, CONFIG_MAP, BatchType.END, 3)]
    listings = [(n, Batch(Feed(kind), type_, START, listing=begin)) for n, kind, type_, begin in marks]
    groups, position = work(count), Position("bench", len(listings))
    batches.store_events(database, Position(), position, listings)
    batches.store_history(database, Position(), position, [])
    while some := [group for _, group in zip(range(PER_TRANSACTION // 50), groups, strict=False)]:
        numbered = list(enumerate((batch for three, _ in some for batch in three), position.sequence + 1))
        entries, to = [entry for _, group in some for entry in group], Position("bench", numbered[-1][0])
        with timed("events"):
            batches.store_events(database, position, to, numbered)
        with timed("records"):
            batches.store_history(database, position, to, entries)
        position = to
    return {
        "events_per_second": 3 * count / spent["events_wall"],
        "events_per_cpu_second": 3 * count / spent["events_cpu"],
        "records_per_second": count / spent["records_wall"],
        "cpu_us_per_record": spent["records_cpu"] / max(count, 1) * 1e6,
    }


def stored(database: Database, controller: str = "widgets") -> int:
    count = sa.select(sa.func.count()).select_from(schema.reconciles)
    with database.read() as tx:
        return int(tx.scalar(count.filter_by(cluster=tx.cluster, controller=controller)))


def troubles(count: int) -> Iterator[Record]:
    """A second controller: 2% of failures, some of them hot loops, and tenants whose quotas keep changing."""
    for number in range(count // 50):
        key, at = number % TROUBLED_KEYS, START + number / 2
        error = Failure("ValueError", f"attempt {number} failed")
        yield Record(
            *(f"f{number:019x}", "troubled", WIDGET.ref("troubled", f"key-{key}"), "worker-2", at, 0.01),
            outcome=Outcome.ERROR,
            triggers=[Trigger(TriggerType.RETRY, at)],
            error=error,
            throttled="" if key % 10 else "data.value was rewritten",
        )
        shares = tuple(QuotaShare(f"space-{n}", str(number // TROUBLED_KEYS % 5), "50") for n in range(10))
        usage = QuotaUsage(0, "pods", "50", str(number // TROUBLED_KEYS % 5 * 10), shares)
        yield Record(
            *(f"e{number:019x}", "troubled", WIDGET.ref("troubled", f"tenant-{key}"), "worker-2", at, 0.01),
            outcome=Outcome.OK,
            quota=QuotaSync(f"tenant-{key}", f"uid-{key}", 1, (usage,)),
        )


def generate(url: str, count: int) -> None:
    """Add what the database lacks of `fill` and `troubles`."""
    with Database.open(url) as database:
        if not stored(database):
            fill(database, count)
        records = troubles(0 if stored(database, "troubled") else stored(database))
        while some := list(itertools.islice(records, 1000)):
            with database.read() as tx:
                before = positions.stored(tx, positions.StoredStream.HISTORY)
            batches.store_history(database, before, Position(before.epoch, before.sequence + 1), some)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reconciles", type=int, default=100_000, help="For a new database.")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--database", help="An SQLite file, or the URL of a database, to fill and keep.")
    where.add_argument("--postgres", action="store_true", help="Use a temporary PostgreSQL server.")
    return parser.parse_args()


@contextlib.contextmanager
def workspace(arguments: argparse.Namespace) -> Iterator[tuple[Path, str]]:
    """A temporary folder, and the URL of the chosen database."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.postgres:
            with PostgresServer(folder / "postgres") as server:
                yield folder, server.create_database()
        else:
            chosen = arguments.database or str(folder / "history.db")
            yield folder, chosen if "://" in chosen else f"sqlite:///{Path(chosen).absolute()}"


def milliseconds(call: Callable[[], object]) -> float:
    took = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        took.append(time.perf_counter() - start)
    return statistics.median(took) * 1000


def sizes(database: Database, count: int) -> dict[str, float]:
    with database.read() as tx:
        parts = {} if tx.is_sqlite else dict(tx.rows(PARTS_ON_POSTGRES))
        return {
            "bytes_per_reconcile": pruning.size_on_disk(tx) / count,
            "estimated_bytes_per_reconcile": pruning.Meter().size(tx) / count,
            **{f"of_that_in_{part}": float(size) / count for part, size in parts.items()},
        }


def size_check(database: Database) -> dict[str, float]:
    """What retention does every ten minutes once the database's files have reached the size limit."""

    def check(meter: pruning.Meter) -> None:
        with database.read() as tx:
            meter.size(tx)

    kept = pruning.Meter()
    return {
        "first_size_check_ms": milliseconds(lambda: check(pruning.Meter())),
        "later_size_check_ms": milliseconds(lambda: check(kept)),
    }


def asking_why(database: Database, count: int) -> dict[str, float]:
    """The time of the queries and of their evaluation, without the start of the command."""
    middle = count // 200 * 100
    with database.read() as tx:
        then = tx.scalar(sa.select(sa.func.min(schema.reconciles.c.started))) + middle / PER_SECOND
    questions: dict[str, tuple[str, dict[str, Any]]] = {
        "child": (f"configmap/widget-{middle + 1}", {}),
        "field": (f"widget/widget-{middle + 1}", {"field": "spec.value"}),
        "busy_child": ("configmap/busy", {"field": "data.value"}),
        "busy_status": ("widget/busy", {"field": "status"}),
        "busy_then": ("configmap/busy", {"until": then}),
    }

    def ask(target: str, options: dict[str, Any]) -> None:
        with database.read() as tx:
            assert why.explain(tx, why.find(tx, target), **options).origin is why.Origin.OUTSIDE

    return {f"why_{name}_ms": milliseconds(partial(ask, *asked)) for name, asked in questions.items()}


def bulk_reading(database: Database) -> dict[str, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    count = sum(1 for _ in records.stream(database, HistoryFilter(controllers=("widgets",))))
    return {
        "loaded_per_second": count / (time.perf_counter() - wall),
        "loaded_per_cpu_second": count / (time.process_time() - cpu),
    }


async def recorder_alone(url: str, nats_url: str, count: int) -> dict[str, float]:
    """The whole recorder, on a backlog of events in NATS."""
    async with Bus.open(NatsOptions(nats_url), "recorder") as bus:
        for three, _ in work(count):
            for batch in three:
                await bus.events.append("bench", batch)
        end = (await bus.events.state()).tail
        cpu, wall = time.process_time(), time.perf_counter()
        task = asyncio.create_task(run_recorder(bus, url, pruning.Retention(), Health()))
        with Database.open(url, "recorder") as database:
            reached = None
            while reached != end and not task.done():
                await asyncio.sleep(0.05)
                with database.read() as tx:
                    reached = positions.stored(tx, positions.StoredStream.EVENTS)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return {"recorder_events_per_second": 3 * count / wall, "recorder_events_per_cpu_second": 3 * count / cpu}


def main() -> None:
    arguments = parse_arguments(__doc__)
    with workspace(arguments) as (_, url), Database.open(url) as database:
        figures: dict[str, float] = {}
        if not stored(database):
            figures |= fill(database, arguments.reconciles) | sizes(database, arguments.reconciles)
        count = figures["reconciles"] = stored(database)
        figures |= bulk_reading(database) | size_check(database) | asking_why(database, count)
    empty = argparse.Namespace(database=None, postgres=not database.is_sqlite)
    with workspace(empty) as (folder, url), NatsServer(folder / "nats") as nats:
        figures |= asyncio.run(recorder_alone(url, nats.url, min(count, 20_000)))
    print(json.dumps({name: round(figure, 1) for name, figure in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
