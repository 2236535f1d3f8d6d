"""An operator whose Widgets each have a ConfigMap, a ServiceAccount, a Role, a Service and a Deployment.

1,500 existing Widgets get their children, start-up included. Then all are edited at once, twice, then a third
of them at 50 a second, and then a hundred one after another. Every edit changes all five children. The first
is timed apart, since decklog rehearses the first change of a child that has defaults. The floor sends only
the writes, and `floor-history` also stores what it sees and sends. The variants:

- `operator-far` has the API server 10 ms away, there and back.
- `operator-large` has 150 Widgets with 100 kB that each copies into its ConfigMap.
- `operator-deletion` gives each Widget a finalizer, and ends by deleting all of them.
- `start-up` has one Widget.
"""

import sys
import time
from contextlib import AsyncExitStack
from functools import partial
from random import Random

from bench.harness.cluster import Cluster, View, key, require, send_all
from bench.harness.comparison import Figures, Trial, Workload
from bench.harness.distance import far_away
from bench.harness.programs import BENCH, Command, Program, decklog
from bench.workloads import widgets
from bench.workloads.latency import percentiles

_BOUNDED = (*widgets.CONTENDERS, "floor-history")
_EDITS_PER_SECOND = 50
_SINGLE_EDITS = 100
_CHILDREN = (
    "/api/v1/namespaces/default/configmaps",
    "/api/v1/namespaces/default/serviceaccounts",
    "/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles",
    "/api/v1/namespaces/default/services",
    "/apis/apps/v1/namespaces/default/deployments",
)


async def run(
    trial: Trial, *, full: int = 1500, payload_bytes: int = 0, away_seconds: float = 0, deleting: bool = False
) -> Figures:
    cluster, count = trial.cluster, trial.size(full)
    payload = {"payload": Random(0).randbytes(payload_bytes // 2).hex()} if payload_bytes else {}
    view = await widgets.seed(cluster, count, **payload)
    command = _command(trial.contender)._replace(env={"BENCH_FINALIZER": "yes"} if deleting else {})
    async with AsyncExitStack() as stack:
        if away_seconds:
            await stack.enter_async_context(far_away(cluster, away_seconds))
        program = stack.enter_context(Program(cluster, command))
        seconds = await view.wait_for(count, widgets.is_current) - program.started
        await program.wait_quiet()
        spent = program.cpu_seconds()
        figures = {"created_per_second": count / seconds, "cpu_ms_per_creation": spent * 1000 / count}
        figures["of_that_in_child_processes"] = program.children_cpu_seconds() * 1000 / count
        for which in ("first", "second"):
            figures[f"{which}_updates_per_second"] = count / await _update_all(cluster, view, count, which)
            await program.wait_quiet()
            spent, before = program.cpu_seconds(), spent
            figures[f"cpu_ms_per_{which}_update"] = (spent - before) * 1000 / count
        figures["control_plane_cpu_ms_for_all_three"] = program.control_plane_cpu_seconds() * 1000 / count
        edited = range(max(2, count // 3))
        figures |= percentiles(
            "edit", await widgets.edit_steadily(cluster, view, edited, per_second=_EDITS_PER_SECOND)
        )
        single = [await widgets.edit(cluster, view, number) for number in edited[:_SINGLE_EDITS]]
        figures["single_edit_p50_ms"] = percentiles("single", single)["single_p50_ms"]
        await _check(cluster, count)
        if deleting:
            figures["deleted_per_second"] = count / await _delete_all(cluster, view, count)
        return figures | _memory(program)


async def start_up(trial: Trial) -> Figures:
    view = await widgets.seed(trial.cluster, 1)
    with Program(trial.cluster, _command(trial.contender)) as program:
        seconds = await view.wait_for(1, widgets.is_current) - program.started
        await program.wait_quiet()
        await _check(trial.cluster, 1)
        return {"seconds": seconds, "cpu_seconds": program.cpu_seconds()} | _memory(program)


def _memory(program: Program) -> Figures:
    return {"peak_memory_mb": program.peak_memory_mb(), "first_process_mb": program.first_process_memory_mb()}


def _command(contender: str) -> Command:
    if contender.startswith("decklog"):
        return decklog(
            "run", "--controller", f"{BENCH / 'apps.py'}:{'apps' if contender == 'decklog' else 'plain'}"
        )
    if contender == "kopf":
        return widgets.kopf("kopf_apps.py")
    if contender == "floor-history":
        return Command([sys.executable, "-m", "bench.peers.floor_history"])
    if contender.startswith("floor"):
        return Command([sys.executable, "-m", "bench.peers.floor_apps", contender])
    return Command([*widgets.command(contender).arguments, "-apps"])


async def _update_all(cluster: Cluster, view: View, count: int, value: str) -> float:
    began, edit = time.perf_counter(), {"spec": {"value": value}}
    await send_all(cluster.patch(f"{widgets.WIDGETS}/w{number}", edit) for number in range(count))
    done = await view.wait_for(
        count, lambda each: each["spec"]["value"] == value and widgets.is_current(each)
    )
    return done - began


async def _delete_all(cluster: Cluster, view: View, count: int) -> float:
    require(
        all(each["metadata"].get("finalizers") for each in view.objects.values()), "a finalizer is missing"
    )
    began = time.perf_counter()
    await send_all(cluster.delete(f"{widgets.WIDGETS}/w{number}") for number in range(count))
    return (
        await view.wait_change(lambda _: not view.objects) if view.objects else time.perf_counter()
    ) - began


async def _check(cluster: Cluster, count: int) -> None:
    """Require that each Widget has a current status and controls five children with its value."""
    found = await cluster.items(widgets.WIDGETS)
    require(len(found) == count and all(map(widgets.is_current, found)), "a Widget has an old status")
    for path in _CHILDREN:
        children = {key(child): child for child in await cluster.items(path)}
        for widget in found:
            child, spec = children.get(key(widget), {"metadata": {}}), widget["spec"]
            owners = [
                (each["uid"], each["controller"]) for each in child["metadata"].get("ownerReferences", [])
            ]
            right = owners == [(widget["metadata"]["uid"], True)]
            right &= child["metadata"].get("labels") == {"version": spec["value"]}
            if right and path.endswith("configmaps"):
                right = child["data"] == {"payload": ""} | spec
            if right and path.endswith("deployments"):
                right = child["spec"]["template"]["spec"]["containers"][0]["image"] == f"shop:{spec['value']}"
            require(right, f"{path}/{widget['metadata']['name']} is missing or wrong")


WORKLOADS = [
    Workload("operator", (*_BOUNDED, "decklog-def", "floor", "floor-aiohttp"), run, widgets.missing),
    Workload("operator-far", _BOUNDED, partial(run, away_seconds=0.01), widgets.missing),
    Workload(
        "operator-large", widgets.CONTENDERS, partial(run, full=150, payload_bytes=100_000), widgets.missing
    ),
    Workload("operator-deletion", widgets.CONTENDERS, partial(run, deleting=True), widgets.missing),
    Workload("start-up", (*_BOUNDED, "floor"), start_up, widgets.missing),
]
