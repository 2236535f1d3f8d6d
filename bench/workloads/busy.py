"""500 Widgets, with and without 20,000 other people's ConfigMaps of 4 kB, of which 100 change each second.

`decklog` is the README's controller. `selector` and `controller-runtime` label their ConfigMaps and cache
only those. A contender whose name ends in `-alone` has the cluster to itself. For one that ends in
`-control`, the strangers are Secrets, which it does not watch: what it loses then is only the share of the
machine that the churn takes.

In `busy`, each runs for a minute after the last status is seen. `busy-start` leaves that minute out, so that
the rate, which varies most, is cheap to repeat. CPU and memory are those of all a contender's processes, and
disk is what it leaves behind.
"""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from bench.harness.cluster import Cluster, Object, send_all
from bench.harness.comparison import Figures, Trial, Workload, console
from bench.harness.programs import BENCH, OUT, Command, Program, decklog, disk_mb
from bench.workloads import widgets

_ALONE, _CONTROL = "-alone", "-control"
_PROGRAMS = ("decklog", "selector", "controller-runtime")
_NAMESPACE = "strangers"
_EDITS_PER_SECOND = 100
_COMPARED = ("objects_per_second", "cpu_seconds", "peak_memory_mb", "disk_mb")


class _Strangers(NamedTuple):
    plural: str
    field: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{_NAMESPACE}/{self.plural}"

    def content(self) -> Object:
        """Random, so that no contender gains by compressing it more than real data would allow."""
        return {self.field: {"text": random.randbytes(2048).hex()}}


_WATCHED, _UNWATCHED = _Strangers("configmaps", "data"), _Strangers("secrets", "stringData")


async def run(rest_seconds: int, trial: Trial) -> Figures:
    cluster, count = trial.cluster, trial.size(500)
    strangers = 0 if trial.contender.endswith(_ALONE) else trial.size(20_000)
    kind = _UNWATCHED if trial.contender.endswith(_CONTROL) else _WATCHED
    command = _command(_program(trial.contender))
    view = await widgets.seed(cluster, count)
    await cluster.create("/api/v1/namespaces", {"metadata": {"name": _NAMESPACE}})
    await send_all(
        cluster.create(kind.path, {"metadata": {"name": f"s{number}"}} | kind.content())
        for number in range(strangers)
    )
    edited: list[int] = []
    churn = cluster.supervise(_churn(cluster, kind, strangers, edited))
    with Program(cluster, command) as program:
        seconds = await view.wait_for(count, widgets.is_current) - program.started
        await asyncio.sleep(trial.size(rest_seconds, at_least=0))
        churn.cancel()
        await program.wait_quiet()
        figures = {
            "strangers": strangers,
            "edits_of_strangers": len(edited),
            "objects_per_second": count / seconds,
            "cpu_seconds": program.cpu_seconds(),
            "control_plane_cpu_seconds": program.control_plane_cpu_seconds(),
            "peak_memory_mb": program.peak_memory_mb(),
        }
    await widgets.check(cluster, count)
    return figures | {"disk_mb": disk_mb(cluster.home)}


def _program(contender: str) -> str:
    return contender.removesuffix(_ALONE).removesuffix(_CONTROL)


def _command(program: str) -> Command:
    if program == "selector":
        return decklog("run", "--controller", f"{BENCH / 'selecting.py'}:selecting")
    command = widgets.command(program)
    return command if program == "decklog" else Command([*command.arguments, "--selector"])


async def _churn(cluster: Cluster, kind: _Strangers, strangers: int, edited: list[int]) -> None:
    began = time.perf_counter()

    async def edit(turn: int) -> None:
        await asyncio.sleep(began + turn / _EDITS_PER_SECOND - time.perf_counter())
        await cluster.patch(f"{kind.path}/s{turn % strangers}", kind.content())
        edited.append(turn)

    if strangers:
        await send_all(map(edit, itertools.count()))


def _print_cost_of_strangers(workload: str, contenders: Sequence[str]) -> None:
    medians = json.loads((OUT / f"{workload}.json").read_text())
    for program, company in itertools.product(_PROGRAMS, (_ALONE, _CONTROL)):
        if {program, program + company} <= set(contenders):
            busy, other = medians[program], medians[program + company]
            ratios = (f"{name} {busy[name] / other[name]:.2f}" for name in _COMPARED if other[name])
            console.print(f"{program} / {program}{company}: {', '.join(ratios)}")


WORKLOADS = [
    Workload(
        name,
        [program + company for program in _PROGRAMS for company in ("", _ALONE, _CONTROL)],
        partial(run, rest_seconds),
        lambda contender: widgets.missing(_program(contender)),
        partial(_print_cost_of_strangers, name),
    )
    for name, rest_seconds in (("busy", 60), ("busy-start", 0))
]
