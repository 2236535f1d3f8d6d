"""What one Tenant of 1,000 namespaces costs, next to one of 100: `python -m bench.capsule_scale`.

A running controller is given the namespaces all at once, and in another run one by one. Costs are
counted from the first namespace until the Tenant is Ready with all of them and the controller is quiet.
A cost that is linear shows a ratio of about 10.
"""

import asyncio
import sqlite3
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from bench.harness.cluster import send_all
from bench.harness.comparison import Figures, Trial, Workload, compare
from bench.harness.programs import OUT, Program, decklog
from bench.workloads import capsule

_SIZES = {"large": 1_000, "small": 100}


def _history_bytes(database: Path) -> int:
    with closing(sqlite3.connect(database)) as connection:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return connection.execute(query).fetchone()[0]


async def _run(trial: Trial, *, interval_seconds: float) -> Figures:
    cluster, size = trial.cluster, trial.size(_SIZES[trial.contender])
    await cluster.install(capsule.crds())
    tenant = await cluster.create(capsule.TENANTS, {**capsule.TENANT, "metadata": {"name": "t0"}})
    owner = {
        "apiVersion": tenant["apiVersion"],
        "kind": "Tenant",
        "name": "t0",
        "uid": tenant["metadata"]["uid"],
    }
    tenants = await cluster.view(capsule.TENANTS)
    database = cluster.directory / "history.db"
    command = decklog("run", "--controller", "capsule-tenant", DECKLOG_DATABASE_URL=f"sqlite:///{database}")

    async def arrive(number: int) -> None:
        await asyncio.sleep(began + number * interval_seconds - time.perf_counter())
        metadata = {"name": f"t0-{number}", "ownerReferences": [owner]}
        await cluster.create("/api/v1/namespaces", {"metadata": metadata})

    async def costs() -> Figures:
        await program.wait_quiet()
        requests = await cluster.requests()
        return {
            "api_requests": sum(requests),
            "api_writes": requests.writes,
            "cpu_seconds": program.cpu_seconds(),
            "history_mb": _history_bytes(database) / 1e6,
        }

    with Program(cluster, command) as program:
        await tenants.wait_for(1, lambda each: capsule.is_ready(each, 0))
        before = await costs()
        began = time.perf_counter()
        await send_all(arrive(number) for number in range(size))
        ended = await tenants.wait_for(1, lambda each: capsule.is_ready(each, size))
        after = await costs()
    await capsule.check(cluster, 1, size, rounds=0)
    return {"namespaces": size, "seconds": ended - began} | {
        name: after[name] - before[name] for name in after
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies both sizes.")
@click.option("--rate", default=10.0, type=click.FloatRange(0, min_open=True), help="Arrivals a second.")
@click.option("--repeats", default=1, type=click.IntRange(1), help="Runs for each size.")
def main(scale: float, rate: float, repeats: int) -> None:
    OUT.mkdir(exist_ok=True)
    for name, interval in (("capsule-at-once", 0.0), ("capsule-one-by-one", 1 / rate)):
        workload = Workload(name, list(_SIZES), partial(_run, interval_seconds=interval))
        compare(workload, workload.contenders, scale=scale, repeats=repeats, timeout_seconds=1800)


if __name__ == "__main__":
    main()
