"""Two controllers whose reconciles take 50 ms, for measuring how workers scale."""

import asyncio
import os
import time

from decklog import Context, Controller, Model, Resource
from decklog.kinds import ConfigMap

_SECONDS = 0.05


class SignedStatus(Model):
    observed_generation: int = 0
    worker: int = 0


class Widget(Resource, api="bench.decklog.dev/v1"):
    status: SignedStatus = SignedStatus()


# Two at a time keeps eight workers below what the API server can take. Neither makes ConfigMaps:
# owning the kind gives every worker events to follow.
compute = Controller("compute", Widget, owns=[ConfigMap], concurrency=2)
wait = Controller("wait", Widget, owns=[ConfigMap], concurrency=2)


@compute.reconciler
async def reconcile_computing(widget: Widget, ctx: Context) -> None:
    # CPU time, so that sharing a core does not shrink the work.
    until = time.thread_time() + _SECONDS
    while time.thread_time() < until:
        pass
    await _sign(widget, ctx)


@wait.reconciler
async def reconcile_waiting(widget: Widget, ctx: Context) -> None:
    await asyncio.sleep(_SECONDS)
    await _sign(widget, ctx)


async def _sign(widget: Widget, ctx: Context) -> None:
    if widget.status.observed_generation != widget.metadata.generation:
        await ctx.set_status(widget, observed_generation=widget.metadata.generation, worker=os.getpid())
