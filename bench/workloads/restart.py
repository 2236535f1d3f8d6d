"""A restart with nothing to do and 100,000 objects to cache: 50,000 Widgets and their ConfigMaps.

Each contender settles them itself, once. Every run starts a control plane from a copy of that state, and
starts the contender twice. The first start is left alone, and gives memory, writes and time (to half a
second). The second gets five edits a second for as long as the first was busy; those sent after its first
answer show how long a fresh change waits behind the resync.
"""

import atexit
import math
import shutil
import tempfile
from pathlib import Path

from bench.harness.cluster import fresh_cluster
from bench.harness.comparison import Figures, Trial, Workload
from bench.harness.programs import Command, Program
from bench.workloads import widgets

_EDITS_PER_SECOND = 5
_settled: dict[str, Path] = {}


async def run(trial: Trial) -> Figures:
    cluster, count = trial.cluster, trial.size(50_000, at_least=100)
    command = widgets.command(trial.contender)._replace(env={"BENCH_CACHE_CHILDREN": "1"})
    if trial.contender not in _settled:
        _settled[trial.contender] = await _settle(command, count)
    cluster.restore(_settled[trial.contender])
    view = await cluster.view(widgets.WIDGETS)

    before = await cluster.requests()
    with Program(cluster, command) as program:
        seconds = await program.wait_quiet() - program.started
        after = await cluster.requests()
        figures = {
            "objects": 2 * count,
            "seconds_until_quiet": seconds,
            "cpu_seconds": program.cpu_seconds(),
            "peak_memory_mb": program.peak_memory_mb(),
            "api_reads": after.reads - before.reads,
            "api_writes": after.writes - before.writes,
        }

    # Spread over the listing, so that no order of resync is favoured.
    numbers = range(0, count, math.ceil(count / ((seconds + 1) * _EDITS_PER_SECOND)))
    with Program(cluster, command) as program:
        edits = await widgets.edit_steadily(cluster, view, numbers, per_second=_EDITS_PER_SECOND)
    await widgets.check(cluster, count)
    first_answer = min(answered for _, answered in edits)
    # A contender that answered nothing while edits were being sent is judged on the last one.
    fresh = [(sent, answered) for sent, answered in edits if sent > first_answer] or edits[-1:]
    return figures | {
        "first_answer_seconds": first_answer - program.started,
        "longest_edit_wait_seconds": max(answered - sent for sent, answered in fresh),
    }


async def _settle(command: Command, count: int) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="decklog-bench-"))
    atexit.register(shutil.rmtree, directory)
    async with fresh_cluster(directory) as cluster:
        view = await widgets.seed(cluster, count)
        with Program(cluster, command) as program:
            await view.wait_for(count, widgets.is_current)
            await program.wait_quiet()
    cluster.save(directory / "copy")
    return directory / "copy"


WORKLOAD = Workload("restart", widgets.CONTENDERS, run, widgets.missing)
