"""Reconcilers that block, compute or hang: each is slow, and costs no other key anything but time."""

import asyncio
import ctypes
import threading
import time
from collections import Counter
from datetime import timedelta

import pytest

from decklog import EVERY, Controller, Metadata
from decklog.bus.membership import EXPIRY_SECONDS
from decklog.data.streams.records import Outcome, TriggerType
from decklog.kinds import ConfigMap, Secret
from decklog.loop.clock import LoopTimeout, loop_clock
from decklog.loop.turns import Turns, Usage
from tests.runtime.gadgets import Gadget, gadget


@pytest.fixture
def namespace(cluster, request):
    return cluster.namespace(f"blocking-{abs(hash(request.node.name)) % 10**8}")


@pytest.fixture
def run(open_rig, namespace):
    """`with run(reconciler) as rig`. The reconcilers keep notes, so their reconciles are not replayed."""

    def opened(reconciler, **options):
        controller = Controller("blockers", Gadget, owns=[ConfigMap], **options)
        controller.watches(Secret, EVERY)
        controller.reconciler(reconciler)
        return open_rig(controller, namespaces=[namespace], replayed=False)

    return opened


def hold_the_interpreter(seconds):
    """As a long regular expression or a large `json.loads` does, but without using the CPU."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def test_guarantee_1_call_that_blocks_for_longer_than_a_lease_runs_once(run, namespace, caplog):
    calls, waiting = Counter(), asyncio.Event()

    async def reconcile(gadget, ctx):
        calls[name := gadget.metadata.name] += 1
        if name == "bystander":
            await waiting.wait()
        else:
            time.sleep(EXPIRY_SECONDS) if name == "sleeps" else hold_the_interpreter(EXPIRY_SECONDS)
            waiting.set()
        await ctx.set_status(gadget, value="done")

    with run(reconcile, timeout=timedelta(seconds=60)) as rig:
        rig.apply(gadget(namespace, "bystander"))
        rig.wait(lambda: calls)
        for name in ("sleeps", "computes"):
            rig.apply(gadget(namespace, name))
        rig.settle()
    assert calls == {"bystander": 1, "sleeps": 1, "computes": 1}
    assert [record.outcome for record in rig.records()] == [Outcome.OK] * 3
    assert "it ran out" not in caplog.text and "did not answer" not in caplog.text


def test_many_short_blocks_each_run_once_and_are_named(run, namespace, caplog):
    calls, names = Counter(), [f"g{number}" for number in range(36)]
    everyone = asyncio.Barrier(len(names))

    async def reconcile(gadget, ctx):
        calls[gadget.metadata.name] += 1
        await everyone.wait()  # So that all are resumed at once, as after a burst of answers.
        time.sleep(0.12)
        await ctx.set_status(gadget, value="done")

    with run(reconcile) as rig:
        rig.apply(*(gadget(namespace, name) for name in names))
        rig.settle()
    assert calls == Counter(names)
    assert {record.outcome for record in rig.records()} == {Outcome.OK}
    assert f"{__file__}:{reconcile.__code__.co_firstlineno + 3} (in reconcile) blocks" in caplog.text


@pytest.mark.parametrize("way", ["effect", "to_thread"])
def test_guarantee_11_hung_thread_keeps_its_own_key_and_no_other(run, namespace, way):
    released, calls = threading.Event(), Counter()

    def call_out(name: str) -> None:
        calls[name] += 1
        if name == "hung":
            released.wait(60)

    async def reconcile(gadget, ctx):
        async with asyncio.timeout(0.05 if not released.is_set() and gadget.spec.value == "hurry" else None):
            await (ctx.effect if way == "effect" else asyncio.to_thread)(call_out, gadget.metadata.name)
        await ctx.set_status(gadget, value="done")

    with run(reconcile, concurrency=1) as rig:
        try:
            rig.apply(gadget(namespace, "hung", "hurry"))
            rig.wait(lambda: calls["hung"])
            rig.settle()  # Earlier attempts may have timed out before their threads began.
            assert (failures := len(rig.records("hung")))
            rig.advance(timedelta(hours=1))
            rig.apply(gadget(namespace, "other"), gadget(namespace, "hung", "edited"))
            rig.settle()
            assert rig.get(Gadget, "other", namespace)["status"] == {"value": "done"}
            assert (calls["hung"], len(rig.records("hung"))) == (1, failures)
        finally:
            released.set()
        rig.wait(lambda: rig.get(Gadget, "hung", namespace)["status"])


def test_edit_goes_ahead_of_a_fan_out_that_fills_every_place(run, namespace):
    started, gate, names = [], threading.Event(), [f"g{number}" for number in range(12)]

    async def reconcile(gadget, ctx):
        if ctx.list(Secret) and gadget.spec.value != "edited":
            started.append(gadget.metadata.name)
            while not gate.is_set():
                await asyncio.sleep(0.01)
        if gadget.spec.value == "edited":
            await ctx.set_status(gadget, value="edited")

    with run(reconcile, concurrency=4) as rig:
        rig.apply(*(gadget(namespace, name) for name in names))
        rig.settle()
        rig.apply(Secret(metadata=Metadata(namespace=namespace, name="for-all")))
        try:
            rig.wait(lambda: len(started) >= 3)
            last = next(name for name in reversed(names) if name not in started)
            rig.apply(gadget(namespace, last, "edited"))
            rig.wait(lambda: rig.get(Gadget, last, namespace)["status"])
            assert len(started) == 3
        finally:
            gate.set()
        rig.settle()
    assert sorted(started) == sorted(set(names) - {last})
    assert [each.type for each in rig.records(last)[-1].triggers] == [TriggerType.ADDED, TriggerType.MODIFIED]


@pytest.fixture
async def turns():
    (made := Turns()).install()
    with loop_clock().ticking(patience_seconds=60):
        yield made


async def test_loop_serves_its_connections_between_slow_steps(turns):
    order = []

    async def slow():
        time.sleep(0.02)
        order.append("step")
        asyncio.get_running_loop().call_soon(order.append, "loop")

    await asyncio.gather(*(asyncio.create_task(slow(), context=Usage(turns).context()) for _ in range(3)))
    assert order == ["step", "loop"] * 3


async def test_timeout_counts_a_reconciles_own_slow_steps_and_no_others(turns):
    done = asyncio.Event()

    async def step():
        time.sleep(0.8)

    async def reconcile(usage, work):
        async with LoopTimeout(1.5, usage.now):
            await work()

    async def blocks_in_its_tasks():
        try:
            for _ in range(3):
                await asyncio.create_task(step())
        finally:
            done.set()

    def start(work):
        return asyncio.create_task(reconcile(usage := Usage(turns), work), context=usage.context())

    outcomes = await asyncio.gather(start(done.wait), start(blocks_in_its_tasks), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), TimeoutError]


async def test_request_outlasts_a_hold_up_and_still_times_out(turns):
    loop, answered = asyncio.get_running_loop(), asyncio.Event()
    loop.call_soon(lambda: (time.sleep(1.5), loop.call_later(0.01, answered.set)))
    async with LoopTimeout(1):
        await answered.wait()
    with pytest.raises(TimeoutError):
        async with LoopTimeout(0.01):
            await asyncio.Event().wait()


async def test_reconcile_that_waits_for_its_turn_can_be_cancelled(turns):
    turns.pause_after(1)
    task = asyncio.create_task(asyncio.Event().wait(), context=Usage(turns).context())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
