"""Measures how long each page of `decklog console` takes to answer, over HTTP.

    python -m bench.console --reconciles 1000000 [--database FILE]

History is that of bench/store.py. A second controller adds 2% of failures on 200 keys, some of them hot
loops, and 200 tenants whose quotas keep changing. A database file gets only what it lacks.
Exits 1 if the median of a page is over 300 ms.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from bench.store import START, WIDGET, fill, stored
from decklog.cli.console import TOKEN_VARIABLE, new_token
from decklog.data.events import Position
from decklog.data.quota import QuotaShare, QuotaSync, QuotaUsage
from decklog.data.records import Failure, Outcome, Record, Trigger, TriggerType
from decklog.sandbox import Process, free_port
from decklog.store import ingest, positions
from decklog.store.database import Database

TARGET_MS = 300
KEYS = 200
REPEATS = 5


def troubles(count: int) -> Iterator[Record]:
    for number in range(count // 50):
        key, at = number % KEYS, START + number / 2
        error = Failure("ValueError", f"attempt {number} failed")
        yield Record(
            *(f"f{number:019x}", "troubled", WIDGET.ref("troubled", f"key-{key}"), "worker-2", at, 0.01),
            outcome=Outcome.ERROR,
            triggers=[Trigger(TriggerType.RETRY, at)],
            error=error,
            throttled="" if key % 10 else "data.value was rewritten",
        )
        shares = tuple(QuotaShare(f"space-{n}", str(number // KEYS % 5), "50") for n in range(10))
        usage = QuotaUsage(0, "pods", "50", str(number // KEYS % 5 * 10), shares)
        yield Record(
            *(f"e{number:019x}", "troubled", WIDGET.ref("troubled", f"tenant-{key}"), "worker-2", at, 0.01),
            outcome=Outcome.OK,
            quota=QuotaSync(f"tenant-{key}", f"uid-{key}", 1, (usage,)),
        )


def generate(url: str, count: int) -> None:
    with Database.open(url) as database:
        if not stored(database):
            fill(database, count)
        records = troubles(0 if stored(database, "troubled") else stored(database))
        while some := list(itertools.islice(records, 1000)):
            with database.read() as tx:
                before = positions.stored(tx, positions.Stream.HISTORY)
            ingest.store_history(database, before, Position(before.epoch, before.sequence + 1), some)


def page_times(base: str, token: str) -> dict[str, dict[str, float]]:
    def get(address: str) -> bytes:
        request = urllib.request.Request(base + address, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request) as response:
            return bytes(response.read())

    def timed(address: str) -> float:
        start = time.perf_counter()
        get(address)
        return round((time.perf_counter() - start) * 1000, 1)

    def cpu_ms() -> float:
        found = re.search(rb"^process_cpu_seconds_total (.*)", get("/metrics"), re.MULTILINE)
        return float(found[1]) * 1000 if found else math.nan

    def measured(address: str) -> dict[str, float]:
        before = cpu_ms()
        times = [timed(address) for _ in range(REPEATS)]
        cpu = round((cpu_ms() - before) / REPEATS, 1)
        return {"first_ms": times[0], "median_ms": statistics.median(times), "cpu_ms": cpu}

    latest = json.loads(get("/api/v1/history?object=widget/busy"))
    id_, last = latest["items"][0]["id"], latest["after"]
    addresses = [
        *("/", "/?since=14d", "/history", f"/history?cursor={latest['next']}", f"/tail?after={last - 100}"),
        *("/history?outcome=error,timeout", "/history?hot_loops=true", "/history?controller=troubled"),
        *("/history?object=widgets", "/history?object=widget/busy", "/history?wrote=configmap/busy"),
        *("/history?namespace=bench", "/history?namespace=troubled", "/history?worker=worker-2"),
        *("/history?error=no-such-text", "/events", "/events?object=configmaps"),
        *("/object?object=widget/widget-1", "/object?object=widget/busy", "/object?object=configmap/busy"),
        *("/diff?object=configmap/busy", f"/reconcile?id={id_}", f"/read?id={id_}&number=0"),
        *(f"/export?id={id_}", "/quotas", "/tenant?tenant=tenant-7&since=14d"),
        # Filters that no index serves and nothing meets: each page is one step of a longer search.
        *("/history?worker=nobody", "/history?shadow=true", "/history?object=configmaps"),
        "/events?type=deleted",
    ]
    return {address: measured(address) for address in addresses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reconciles", type=int, default=1_000_000)
    parser.add_argument("--database", type=Path, help="An SQLite file to keep.")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = arguments.database or directory / "history.db"
        generate(f"sqlite:///{path}", arguments.reconciles)
        token, port = new_token(), str(free_port())
        base = f"http://127.0.0.1:{port}"

        def ready() -> bool:
            with urllib.request.urlopen(f"{base}/readyz"):
                return True

        env = os.environ | {TOKEN_VARIABLE: token, "DECKLOG_DATABASE_URL": f"sqlite:///{path}"}
        command = [sys.executable, "-m", "decklog", "console", "--port", port]
        stack.enter_context(Process(command, directory / "console.log", env=env, ready=ready))
        figures = page_times(base, token)
    print(json.dumps(figures, indent=2))
    sys.exit(any(each["median_ms"] > TARGET_MS for each in figures.values()))


if __name__ == "__main__":
    main()
