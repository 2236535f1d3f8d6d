"""One worker's part in its installation's claim on one controller: when to renew, and when to stop.

Any worker may renew. The one that did it last does so again a little before the others would, and
tells them through NATS, so the requests do not grow with the workers. Each also watches the Leases, and
stops at once when one is deleted or taken. Expiry stays safe without the watch.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from weakref import WeakValueDictionary

from decklog.bus import Bus, BusError
from decklog.bus.membership import Membership
from decklog.bus.roll import Roll
from decklog.data.streams.claims import Renewal, lease_name
from decklog.errors import ApiError, Conflict, DecklogError
from decklog.kube.client import KubeClient
from decklog.kube.leases import Lease, Leases
from decklog.workers.claims.holding import Holding, Taken
from decklog.workers.claims.rivals import signature
from decklog.workers.claims.stand_in import stand_in
from decklog.workers.claims.tenure import WHOLE, ClaimTiming, Tenure

_LOOK_SECONDS = 0.25
_PAUSE_SECONDS = 0.05  # Between two renewals, however often the Leases change.
_ATTEMPTS = 3


class Claim:
    """`scope` lists the namespaces whose Leases are needed, and is empty for all of them.

    `refresh` waits until the cache is newer than a moment. `changed` is called when reconciles may start.
    """

    def __init__(
        self,
        controller: str,
        scope: Sequence[str],
        bus: Bus,
        kube: KubeClient,
        membership: Membership,
        roll: Roll,
        timing: ClaimTiming,
        *,
        refresh: Callable[[float], Awaitable[None]],
        changed: Callable[[], None],
    ) -> None:
        self.controller = controller
        self.taken = asyncio.Event()
        """Set once the Leases have been written. Whatever is listed after that shows a predecessor's work."""
        self.confirmed = asyncio.Event()
        """Set once nobody has objected to that."""
        self._may_take = self._started = False
        self._scope = list(scope)
        self._health = bus.health
        self._subject = f"claim on {controller}"
        self._membership = membership
        self._roll = roll
        self._timing = timing
        self._refresh = refresh
        self._changed = changed
        self._leases = Leases(kube, lease_name(controller))
        self._holding = Holding(self._leases, roll, membership, scope, signature(bus.cluster), timing)
        self._tenure = Tenure(membership, timing.valid_seconds)
        self._stand_in = partial(stand_in, self._tenure, timing, bus, kube, self._prolong)
        self._alert = asyncio.Event()
        self._securing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._behind = asyncio.Event()  # Whether the cache may lack another installation's writes.
        self._behind_since = 0.0
        self._health.waiting(self._subject, "taking its Lease")

    @property
    def ready(self) -> bool:
        """Whether reconciles may start."""
        return self._started and self._tenure.holds(WHOLE) and not self._behind.is_set()

    def take(self) -> None:
        """Let `run` take the Leases. Until now it only looks, which lets a dead rival's run out."""
        self._may_take = True
        self._alert.set()

    def start(self) -> None:
        """Let reconciles run. From now on a rival makes this worker stand by, and no longer exit."""
        self._started = True
        self._changed()

    def permits(self, namespace: str, since: float) -> bool:
        """Whether a reconcile in this namespace, which began at that moment, may write now."""
        return self._tenure.holds(WHOLE, since=since) and self._tenure.holds(namespace, since=since)

    async def secure(self, namespace: str) -> None:
        """Try to get a namespace that is not held yet. Raises ApiError or BusError."""
        if self._tenure.holds(namespace):
            return
        async with self._securing.setdefault(namespace, asyncio.Lock()):
            for _ in range(_ATTEMPTS):
                if self._tenure.holds(namespace) or not self._tenure.holds(WHOLE):
                    return
                began = time.monotonic()
                with suppress(Conflict):  # Most likely with another worker of this installation.
                    if not await self._holding.secure(namespace):
                        return
                    self._confirm([namespace], began)

    async def run(self) -> None:
        """Raises DecklogError if, before `start`, a running rival has the claim or a right is missing."""
        async with asyncio.TaskGroup() as group:
            for namespace in self._scope or [""]:
                group.create_task(self._watch_on(namespace))
            group.create_task(self._catch_up_on())
            group.create_task(self._stand_in())
            await self._renew_on()

    async def release(self) -> None:
        """Call it once `run` is cancelled and every reconcile has ended. Raises ApiError or BusError."""
        while self._holding.has_written:  # The caller sets a deadline.
            # Two workers that stop together may both be freeing the Leases.
            with suppress(Conflict):
                return await self._holding.release(self.controller)

    async def _renew_on(self) -> None:
        await self._membership.joined.wait()
        pause = 0.0
        while True:
            await asyncio.sleep(pause)
            pause = _PAUSE_SECONDS
            if not self._membership.valid:  # Until its peers can see this worker, they may free the claim.
                continue
            self._alert.clear()
            try:
                if not self._may_take:
                    await self._holding.survey()
                    await self._wait_alerted(self._timing.renew_seconds)
                    continue
                if await self._renew():
                    pause = self._timing.settle_seconds
                    continue
            except Conflict:
                await asyncio.sleep(random.uniform(1, 4) * _PAUSE_SECONDS)
            except Taken as taken:
                self._stand_by(taken)
                await self._wait_alerted(min(self._timing.renew_seconds, self._until_expiry()))
            except (ApiError, BusError) as error:
                self._refuse_if_forbidden(error)
                self._holding.rivals.keep_only(())  # An outage has kept their holders from renewing too.
                await self._follow_renewal()
                if not self._tenure.holds(WHOLE):
                    self._health.problem(self._subject, str(error))
                await asyncio.sleep(self._timing.retry_seconds)
            else:
                await self._wait_due()

    async def _renew(self) -> bool:
        """Whether a Lease was newly taken. That counts only once a later renewal has met no objection."""
        beats = {
            beat.member: beat.number for beat in self._membership.alive() if self.controller in beat.shares
        }
        began, holding = time.monotonic(), self._holding
        in_use = self._tenure.places - {WHOLE}
        held, gained = await holding.renew(in_use)
        for namespace in in_use.difference(held):
            self._tenure.void(namespace)
        holding.foreign.update(gained)
        self._confirm(held, began)
        self.taken.set()
        if gained:
            self._tenure.void(WHOLE)
            return True
        self._confirm([WHOLE], began)
        self._tenure.prune()
        if beats:
            await self._roll.publish(self.controller, Renewal(self._scope, [*held, WHOLE], beats))
        return False

    async def _prolong(self, bus: Bus, kube: KubeClient) -> list[str]:
        """This runs in the stand-in's thread."""
        leases, roll = Leases(kube, self._leases.name), Roll(bus, self._membership.name)
        held = await self._holding.prolong(leases, roll, self._tenure.places)
        return [] if held is None else [*held, WHOLE]

    def _confirm(self, places: Iterable[str], at: float) -> None:
        for place in places:
            # After a long silence, a rival may have come and gone unseen.
            unseen = place == WHOLE and self._started and not self._tenure.is_safe(WHOLE)
            if not self._tenure.confirm(place, at) and self.taken.is_set():
                continue
            if (unseen or place in self._holding.foreign) and self.taken.is_set():
                self._behind_since = time.monotonic()
                self._behind.set()
            self._holding.foreign.discard(place)
        if self._tenure.holds(WHOLE):
            self._health.ok(self._subject)
            self.confirmed.set()
            self._changed()

    async def _wait_due(self) -> None:
        """Until this worker has to renew, because no other has."""
        period, expiry = self._timing.renew_seconds, time.monotonic() + self._until_expiry()
        while not self._alert.is_set() and time.monotonic() < expiry:
            if self._tenure.age() > period:
                await self._follow_renewal()
                if self._tenure.age() > period:
                    return
                period = self._timing.renew_seconds * random.uniform(1.2, 1.5)
            await self._wait_alerted(min(_LOOK_SECONDS, period - self._tenure.age()))

    async def _follow_renewal(self) -> None:
        try:
            renewal = await self._roll.last_renewal(self.controller)
        except BusError:
            return
        if renewal is not None and renewal.scope == self._scope and self._tenure.holds(WHOLE):
            number = renewal.beats.get(self._membership.name, 0)
            if (sent := self._membership.sent_at(number)) is not None:
                self._confirm(renewal.places, sent)

    def _until_expiry(self) -> float:
        return self._holding.rivals.next_expiry() - time.monotonic()

    async def _wait_alerted(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._alert.wait()

    def _stand_by(self, taken: Taken) -> None:
        self._tenure.void(WHOLE)
        held = f"another installation, run by {taken} (Lease {taken.lease.namespace}/{self._leases.name})"
        advice = "stop that one, or add --shadow to run beside it without writing"
        if taken.running and not self._started:
            raise DecklogError(f"the controller {self.controller} is held by {held}: {advice}") from None
        self._health.problem(
            self._subject, f"it is held by {held}, and is taken over if that one is gone: {advice}"
        )

    def _refuse_if_forbidden(self, error: DecklogError) -> None:
        if isinstance(error, ApiError) and error.code == 403 and not self._started:
            raise DecklogError(
                f"cannot use the Lease {self._leases.name}, which keeps other installations from running "
                f"{self.controller}: {error}"
            ) from None

    async def _watch_on(self, namespace: str) -> None:
        pause = self._timing.retry_seconds
        while True:
            try:
                async with aclosing(self._leases.watch(namespace)) as changes:
                    async for lease in changes:
                        await self._hear(lease)
                        pause = self._timing.retry_seconds
            except (ApiError, BusError) as error:
                self._refuse_if_forbidden(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._timing.renew_seconds)
            self._alert.set()  # The next watch does not show a Lease that was deleted meanwhile.

    async def _hear(self, lease: Lease) -> None:
        required = lease.namespace in self._holding.required
        rival = False
        if not await self._holding.is_ours(lease):
            rival = bool(lease.holder) and not lease.is_placeholder
            self._tenure.void(lease.namespace)
            if required:
                self._tenure.void(WHOLE)
            if rival and self._started:
                self._holding.foreign.add(lease.namespace)
        if rival or lease.asked_by or (required and not self._tenure.holds(WHOLE)):
            self._alert.set()

    async def _catch_up_on(self) -> None:
        while await self._behind.wait():
            await self._refresh(since := self._behind_since)
            if since == self._behind_since:
                self._behind.clear()
                self._changed()
