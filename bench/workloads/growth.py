"""What each part takes for 15,000 Widgets and their ConfigMaps, for a tenth of them, and for just two.

The watcher, a worker, the recorder and NATS run as processes of their own. They start among existing Widgets
and settle them. Then every feed is listed again, and a second worker takes the place of the first. CPU is
what a part has used by the end, and memory the most that one of its processes has had.

What a part takes for two Widgets hides how fast the rest grows, so the ratios are also printed without it.
Only NATS and the recorder write to disk.
"""

import asyncio
import contextlib
import json
from collections.abc import Sequence

from bench.harness.cluster import require
from bench.harness.comparison import Figures, Trial, Workload, console
from bench.harness.programs import BENCH, OUT, Program, cpu_seconds, decklog, disk_mb, peak_memory_mb
from bench.workloads import widgets
from decklog.bus import Bus, NatsOptions
from decklog.bus.membership import Membership
from decklog.data.streams.members import BeatContent
from decklog.sandbox import NatsServer

_WIDGETS = {"large": 15_000, "small": 1500, "empty": 0}
_LISTINGS = "decklog_listings_total"
_FEEDS = 2  # Widgets and ConfigMaps.


async def run(trial: Trial) -> Figures:
    cluster, count = trial.cluster, trial.size(_WIDGETS[trial.contender])
    view = await widgets.seed(cluster, count)
    with contextlib.ExitStack() as stack:
        nats = stack.enter_context(NatsServer(cluster.directory / "nats"))
        env = {"DECKLOG_NATS_URL": nats.url, "DECKLOG_DATABASE_URL": f"sqlite:///{cluster.home}/history.db"}

        def part(name: str, *arguments: str) -> Program:
            return Program(cluster, decklog(name, *arguments, **env), name=name)

        async def settle(worker: Program) -> tuple[float, float]:
            for program in (worker, recorder):
                await program.wait_quiet()
            require(await worker.metric("decklog_cached_objects") == 2 * count, "the worker lacks objects")
            return worker.cpu_seconds(), worker.peak_memory_mb()

        watcher, recorder = stack.enter_context(part("watcher")), stack.enter_context(part("recorder"))
        with part("worker", "--controller", str(BENCH / "widgets.py")) as worker:
            seconds = await view.wait_for(count, widgets.is_current) - worker.started
            await _list_again(nats.url, watcher)
            first = await settle(worker)
        with part("worker", "--controller", str(BENCH / "widgets.py")) as worker:
            second = await settle(worker)
        used = {
            "watcher": (watcher.cpu_seconds(), watcher.peak_memory_mb()),
            "worker": first,
            "second_worker": second,
            "recorder": (recorder.cpu_seconds(), recorder.peak_memory_mb()),
            "nats": (cpu_seconds(nats.pid), peak_memory_mb(nats.pid)),
        }
        listings = await watcher.metric(_LISTINGS)
    await widgets.check(cluster, count)
    return {
        "objects": 2 * count,
        "listings": listings,
        "seconds_until_settled": seconds,
        **{f"{name}_cpu_seconds": cpu for name, (cpu, _) in used.items()},
        **{f"{name}_peak_memory_mb": memory for name, (_, memory) in used.items()},
        "recorder_disk_mb": disk_mb(cluster.home),
        "nats_disk_mb": disk_mb(nats.store),
    }


async def _list_again(url: str, watcher: Program) -> None:
    """Ask for a listing of every feed, as a member does after a gap, and wait until they have begun."""
    before = await watcher.metric(_LISTINGS)
    async with Bus.open(NatsOptions(url), "default") as bus:
        tail = (await bus.events.state()).tail

        def describe() -> BeatContent:
            return BeatContent(relist=[(feed, tail) for beat in member.alive() for feed in beat.feeds])

        member = Membership(bus, "worker", describe)
        beating = asyncio.create_task(member.run())
        while await watcher.metric(_LISTINGS) < before + _FEEDS:
            await asyncio.sleep(0.2)
        beating.cancel()
        await member.leave()


def _print_net_growth(contenders: Sequence[str]) -> None:
    if set(contenders) == set(_WIDGETS):
        medians = json.loads((OUT / "growth.json").read_text())
        large, small, empty = (medians[name] for name in _WIDGETS)
        console.print("large / small, each less empty:")
        for name in large["runs"][0]:
            more = small[name] - empty[name]
            console.print(f"  {name} {f'{(large[name] - empty[name]) / more:.1f}' if more > 0 else '-'}")


WORKLOAD = Workload("growth", list(_WIDGETS), run, afterwards=_print_net_growth)
