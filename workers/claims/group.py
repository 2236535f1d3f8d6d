"""The claims on all of a worker's controllers. None of them writes until the worker has got every one."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from decklog.api.controller import Controller
from decklog.bus import Bus
from decklog.bus.membership import Membership
from decklog.bus.roll import Roll
from decklog.data.streams.claims import lease_namespaces
from decklog.errors import DecklogError
from decklog.kube.client import KubeClient
from decklog.workers.cache.refreshing import Refresher
from decklog.workers.claims.claim import Claim
from decklog.workers.claims.tenure import ClaimTiming

log = logging.getLogger("decklog.worker")

_RELEASE_SECONDS = 4


class Claims:
    """`changed` is called when reconciles may start that could not before."""

    def __init__(
        self,
        controllers: Sequence[Controller[Any, Any]],
        namespaces: Sequence[str],
        bus: Bus,
        kube: KubeClient,
        membership: Membership,
        refresher: Refresher,
        timing: ClaimTiming,
        changed: Callable[[], None],
    ) -> None:
        roll = Roll(bus, membership.name)
        self.by_controller = {
            controller.name: Claim(
                controller.name,
                lease_namespaces(controller.kind, namespaces),
                bus,
                kube,
                membership,
                roll,
                timing,
                refresh=partial(refresher.wait_fresh, controller.cached),
                changed=changed,
            )
            for controller in controllers
        }
        self.taken = asyncio.Event()
        """Set once every Lease has been written."""

    async def run(self) -> None:
        """Raises DecklogError if a running installation has one of the controllers."""
        # In order, so that two installations that start together do not get a controller each.
        claims = [claim for _, claim in sorted(self.by_controller.items())]
        async with asyncio.TaskGroup() as group:
            for claim in claims:
                group.create_task(claim.run())
            for claim in claims:
                claim.take()
                await claim.taken.wait()
            self.taken.set()
            for claim in claims:
                await claim.confirmed.wait()
            for claim in claims:
                claim.start()

    async def release(self) -> None:
        """Free what no other worker of this installation goes on with, once every reconcile has ended."""
        await asyncio.gather(*map(_release, self.by_controller.values()))


async def _release(claim: Claim) -> None:
    try:
        async with asyncio.timeout(_RELEASE_SECONDS):
            await claim.release()
    except (DecklogError, TimeoutError) as error:
        log.warning("the claim on %s is left to run out: %s", claim.controller, str(error) or "timed out")
