"""The steps by which a worker takes, renews and frees one controller's Leases.

Every write names the version that was read, so of two installations that race, one gets a Conflict.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from decklog.bus.membership import Membership
from decklog.bus.roll import Roll, member_of
from decklog.data.streams.claims import COMMON_NAMESPACE
from decklog.errors import ApiError, Conflict, DecklogError, NotFound
from decklog.kube.leases import Lease, Leases
from decklog.workers.claims.rivals import Rivals, holder_of
from decklog.workers.claims.tenure import ClaimTiming

log = logging.getLogger("decklog.worker")

T = TypeVar("T")


class Taken(DecklogError):
    """Another installation has this Lease. `running` says whether its holder has been seen at work."""

    def __init__(self, lease: Lease, *, running: bool) -> None:
        super().__init__(holder_of(lease))
        self.lease = lease
        self.running = running


class Holding:
    """`scope` lists the namespaces whose Leases are needed. It is empty for a cluster-wide installation."""

    def __init__(
        self,
        leases: Leases,
        roll: Roll,
        membership: Membership,
        scope: Sequence[str],
        run_by: str,
        timing: ClaimTiming,
    ) -> None:
        self.required = list(scope) or [COMMON_NAMESPACE]
        self.rivals = Rivals(timing.expiry_seconds)
        self.foreign: set[str] = set()
        """The namespaces in which another installation may have written. The caller takes them out."""
        self.has_written = False
        self._leases = leases
        self._roll = roll
        self._membership = membership
        self._scope = scope
        self._run_by = run_by
        self._timing = timing
        self._asked_at = -math.inf
        self._since = ""

    async def is_ours(self, lease: Lease, roll: Roll | None = None) -> bool:
        return not lease.overruled_by and await (roll or self._roll).includes(lease.holder)

    async def survey(self) -> tuple[dict[str, Lease], set[str]]:
        """The Lease of each namespace, and the namespaces where it is ours. Raises Taken as `renew` does."""
        found = await self._read_all()
        ours = {namespace for namespace, lease in found.items() if await self._judge(lease)}
        self.rivals.keep_only(namespace for namespace in found.keys() - ours if found[namespace].holder)
        await self._give_way(found, ours)
        return found, ours

    async def renew(self, in_use: set[str]) -> tuple[list[str], list[str]]:
        """Returns the namespaces that are held, and the required ones among them that were not before.

        Raises Taken, Conflict after a race, and any other ApiError or BusError.
        """
        holder = await self._roll.enrol()
        found, ours = await self.survey()
        required = [found.get(namespace, Lease(namespace)) for namespace in self.required]
        if ours.issuperset(self.required):
            written = await _all(self._take(lease, holder, ours=True) for lease in required)
        else:  # In order, so that two installations that start together do not get a part each.
            written = [await self._take(lease, holder, ours=lease.namespace in ours) for lease in required]
        held = [lease.namespace for lease in written if lease is not None]
        gained = [
            lease.namespace for lease in written if lease and lease.holder and lease.namespace not in ours
        ]
        if not self._scope:
            # What a predecessor left behind is taken over when a reconcile needs it, or a rival asks.
            alerts = {
                name
                for name, lease in found.items()
                if lease.asked_by or (lease.holder and not lease.is_placeholder)
            }
            others = [found.get(name, Lease(name)) for name in (in_use | ours | alerts) - {COMMON_NAMESPACE}]
            held += filter(
                None, await _all(self._keep(lease, holder, lease.namespace in ours) for lease in others)
            )
        return held, gained

    async def secure(self, namespace: str) -> bool:
        """Whether one namespace is held, after an attempt to take it."""
        holder = await self._roll.enrol()
        lease = next(iter(await self._leases.read(namespace)), Lease(namespace))
        return await self._secure(lease, holder, await self._judge(lease))

    async def prolong(self, leases: Leases, roll: Roll, in_use: set[str]) -> list[str] | None:
        """Renew the Leases that are ours, through these connections, and change nothing else.

        Returns their namespaces, or None if a required one among those `in_use` is not ours.
        """
        found = (await self._read_all(leases)).values()
        ours = {each.namespace: each for each in found if await self.is_ours(each, roll)}
        if in_use.intersection(self.required) - ours.keys():
            return None
        due = [lease for lease in ours.values() if lease.namespace in self.required or lease.asked_by]
        await _all(leases.write(replace(lease, renewed=_now(), asked_by="")) for lease in due)
        return list(ours)

    async def release(self, pool: str) -> None:
        """Free the Leases, unless another worker of this installation goes on with them."""
        found = [
            lease for lease in (await self._read_all()).values() if await self._roll.includes(lease.holder)
        ]
        required = [lease for lease in found if lease.namespace in self.required]
        known = {self._membership.name, *self._membership.peers}
        # An unknown holder has only just started. If one starts after this check, the writes conflict.
        if all(member_of(lease.holder) in known for lease in required) and await self._membership.is_last(
            pool
        ):
            for leases in ([lease for lease in found if lease.namespace not in self.required], required):
                await _all(
                    self._leases.write(Lease(each.namespace, metadata=each.metadata)) for each in leases
                )

    async def _read_all(self, leases: Leases | None = None) -> dict[str, Lease]:
        pages = await _all((leases or self._leases).read(namespace) for namespace in self._scope or [""])
        return {lease.namespace: lease for page in pages for lease in page}

    async def _judge(self, lease: Lease) -> bool:
        """Whether the Lease is ours. If it is a rival's, it is noted."""
        if await self.is_ours(lease):
            return True
        if lease.holder:
            # The installation that overruled ours waits for the same Lease, and must get it first.
            self.rivals.see(lease, periods=2 if await self._roll.includes(lease.holder) else 1)
            if self._scope or not lease.is_placeholder:
                self.foreign.add(lease.namespace)
        return False

    async def _give_way(self, found: dict[str, Lease], ours: set[str]) -> None:
        """Raises Taken if a rival comes first.

        A cluster-wide installation that still has its own Lease, be it after a crash or a pause, comes before
        a rival that has meanwhile taken a namespace.
        """
        established = ours.issuperset(self.required)
        blocking = [
            lease
            for namespace, lease in found.items()
            if lease.holder and namespace not in ours and not self.rivals.has_expired(lease)
            if namespace in self.required or not (established or lease.is_placeholder or lease.overruled_by)
        ]
        for lease in blocking:
            told_to_stop = lease.overruled_by and member_of(lease.holder) == self._membership.name
            if told_to_stop or self.rivals.was_renewed(lease):
                await self._ask(blocking)
                raise Taken(lease, running=True)
        if blocking:
            await self._ask(blocking)
            raise Taken(blocking[0], running=False)

    async def _ask(self, leases: Sequence[Lease]) -> None:
        """Each answer makes this worker look again, so it asks only once in a renewal period."""
        silent = [lease for lease in leases if lease.is_placeholder and not lease.asked_by]
        if silent and time.monotonic() > self._asked_at + self._timing.renew_seconds:
            for lease in silent:
                self.rivals.see(await self._leases.write(replace(lease, asked_by=self._run_by)))
            self._asked_at = time.monotonic()

    async def _keep(self, lease: Lease, holder: str, ours: bool) -> str | None:
        """The namespace, if it is held. One whose quota or policy refuses a Lease must not stop the rest."""
        try:
            return lease.namespace if await self._secure(lease, holder, ours) else None
        except Conflict:
            raise
        except ApiError as error:
            log.warning("cannot keep the namespace %s: %s", lease.namespace, error)
            return None

    async def _secure(self, lease: Lease, holder: str, ours: bool) -> bool:
        as_placeholder = lease.namespace not in self.required
        if as_placeholder and ours and lease.is_placeholder and not lease.asked_by:
            return True
        # A placeholder counts for whichever installation holds the controller cluster-wide.
        if (
            ours
            or not lease.holder
            or (as_placeholder and lease.is_placeholder)
            or self.rivals.has_expired(lease)
        ):
            return await self._take(lease, holder, ours=ours) is not None
        if as_placeholder and not lease.overruled_by:
            us = holder_of(Lease("", run_by=self._run_by, acquired=self._since))
            self.rivals.see(await self._leases.write(replace(lease, overruled_by=us)))
        return False

    async def _take(self, lease: Lease, holder: str, *, ours: bool) -> Lease | None:
        """The Lease as written. None means that its namespace does not exist."""
        now = _now()
        as_placeholder = lease.namespace not in self.required
        if not as_placeholder:
            self._since = lease.acquired if ours else now
        seconds = self._timing.expiry_seconds
        wanted = Lease(lease.namespace, holder, self._run_by, self._since, now, seconds, as_placeholder)
        self.has_written = True
        try:
            with suppress(NotFound):
                return await self._leases.write(replace(wanted, metadata=lease.metadata))
        except ApiError as error:
            # Where nobody can create a Lease, objects must still be reconciled and finalized. A rival
            # that does get one there is overruled, as in any namespace that has no placeholder.
            refused = as_placeholder and not lease.metadata and error.code in (400, 403, 422)
            if not (refused or (error.code == 403 and "is being terminated" in str(error))):
                raise
            return Lease(lease.namespace)
        return None


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Their results, or the first error. Either way, none is still running."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
