"""The same work on 1, 2, 5 and 8 workers, with watcher, recorder and NATS in processes of their own.

`scaling-cpu` has 600 reconciles that each compute for 50 ms. `scaling-wait` has 2,000 that each wait
for 50 ms, two at a time on each worker. The clock starts once every worker has a share of the keys,
and covers creating the Widgets, which is quicker than reconciling them.

`following` creates 5,000 ConfigMaps that every worker caches and none acts on. What that costs one
worker does not fall as workers are added, so it sets the event rate at which more of them stop helping.
"""

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import AsyncIterator

from bench.harness.cluster import View, require, send_all
from bench.harness.comparison import Figures, Trial, Workload
from bench.harness.programs import BENCH, Program, decklog
from bench.workloads import widgets
from decklog.sandbox import NatsServer

_WORKERS = {"1-worker": 1, "2-workers": 2, "5-workers": 5, "8-workers": 8}
_PROBES_PER_WORKER = 8


async def _reconcile(work: str, full_size: int, trial: Trial) -> Figures:
    cluster, count = trial.cluster, trial.size(full_size)
    async with _deployment(trial, work) as (view, workers):
        probes = len(view.objects)
        cpu_before = sum(worker.cpu_seconds() for worker in workers)
        began = time.perf_counter()
        await widgets.create(cluster, range(probes, probes + count))
        seconds = await view.wait_for(probes + count, widgets.is_current) - began
        cpu_seconds = sum(worker.cpu_seconds() for worker in workers) - cpu_before
        memory = statistics.mean(worker.peak_memory_mb() for worker in workers)
    require(all(map(widgets.is_current, await cluster.items(widgets.WIDGETS))), "a Widget has an old status")
    return {
        "objects": count,
        "objects_per_second": count / seconds,
        "busiest_worker_share": max(_shares(view, probes).values()) / count,
        "worker_cpu_ms_per_object": cpu_seconds * 1000 / count,
        "peak_memory_mb_per_worker": memory,
    }


async def _follow(trial: Trial) -> Figures:
    cluster, count = trial.cluster, trial.size(5000, at_least=500)
    async with _deployment(trial, "wait") as (_, workers):
        cpu_before, before = sum(worker.cpu_seconds() for worker in workers), await cluster.object_writes()
        await send_all(
            cluster.create(widgets.CONFIG_MAPS, {"metadata": {"name": f"c{n}"}, "data": {"value": f"v{n}"}})
            for n in range(count)
        )
        await workers[0].wait_quiet()
        cpu_seconds = (sum(worker.cpu_seconds() for worker in workers) - cpu_before) / len(workers)
        require(await cluster.object_writes() == before, "a worker acted on a stranger's ConfigMap")
    return {
        "events": count,
        "cpu_us_per_event_per_worker": cpu_seconds * 1e6 / count,
        "events_per_second_that_fill_a_core": count / cpu_seconds,
    }


@contextlib.asynccontextmanager
async def _deployment(trial: Trial, work: str) -> AsyncIterator[tuple[View, list[Program]]]:
    cluster = trial.cluster
    view = await widgets.seed(cluster, 0)
    with contextlib.ExitStack() as stack:
        env = {
            "DECKLOG_NATS_URL": stack.enter_context(NatsServer(cluster.directory / "nats")).url,
            "DECKLOG_DATABASE_URL": f"sqlite:///{cluster.directory / 'history.db'}",
        }

        def start(name: str, *arguments: str) -> Program:
            return stack.enter_context(Program(cluster, decklog(*arguments, **env), name=name))

        others = [start(part, part) for part in ("watcher", "recorder")]
        workers = [
            start(f"worker-{number}", "worker", "--controller", f"{BENCH / 'slow.py'}:{work}")
            for number in range(_WORKERS[trial.contender])
        ]
        for program in (*others, *workers):
            await program.wait_ready()
        await _wait_shared(trial, view, len(workers))
        await workers[0].wait_quiet()
        yield view, workers


async def _wait_shared(trial: Trial, view: View, workers: int) -> None:
    """Create batches of Widgets until every worker has reconciled part of one."""
    while True:
        batch = range(len(view.objects), len(view.objects) + _PROBES_PER_WORKER * workers)
        await widgets.create(trial.cluster, batch)
        await view.wait_for(batch.stop, widgets.is_current)
        if len(_shares(view, batch.start)) == workers:
            return


def _shares(view: View, first: int) -> collections.Counter[int]:
    """Count by worker the Widgets numbered `first` and up."""
    numbers = range(first, len(view.objects))
    return collections.Counter(view.objects[f"default/w{number}"]["status"]["worker"] for number in numbers)


WORKLOADS = [
    Workload("scaling-cpu", list(_WORKERS), functools.partial(_reconcile, "compute", 600)),
    Workload("scaling-wait", list(_WORKERS), functools.partial(_reconcile, "wait", 2000)),
    Workload("following", ["1-worker", "8-workers"], _follow),
]
