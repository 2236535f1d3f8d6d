"""The workers of one installation, by the names under which they hold Leases in the cluster.

A worker puts its name on the roll before it writes that name into a Lease. So a Lease is this
installation's when its holder is on the roll, also after that worker has crashed.

- After a wipe, running workers enrol under new names, and still know the old ones.
- A copy of the streams knows the workers from before the copy was made, but the original never knows
  the copy's. The two therefore cannot both take a Lease for their own.
"""

import re
import secrets
from pathlib import Path

from decklog.bus.connection import persist
from decklog.bus.streams import Bus
from decklog.data.streams.claims import Renewal

_ELECTION_SECONDS = 3  # The first worker creates the stream, which in a NATS cluster has no leader at first.
_HOLDER = re.compile(r"[-\w]{1,200}\.[0-9a-f]{8}", re.ASCII)


def member_of(holder: str) -> str:
    return holder.partition(".")[0]


async def disown_if_copied(bus: Bus, directory: Path) -> None:
    """Empty the roll of a NATS that was started on a copy of its directory, so that it displaces nobody."""
    place = f"{directory.stat().st_ino} {directory.resolve()}"
    state = await bus.claims.state()
    if (known := await bus.claims.last("place")) is None or known[1] != place:
        await bus.claims.trim(state.last)
        await bus.claims.append("place", place)


class Roll:
    """One worker's access to the roll. Every method raises BusError when NATS does not answer."""

    def __init__(self, bus: Bus, member: str) -> None:
        self._stream = bus.claims
        self._member = member
        self._holder = ""
        self._known: set[str] = set()

    async def enrol(self) -> str:
        """This worker's name as a holder, once that is certain to be on the roll."""
        if not (holder := self._holder) or await self._stream.last(f"holders.{holder}") is None:
            holder = f"{self._member}.{secrets.token_hex(4)}"
            await persist(self._stream.state, seconds=_ELECTION_SECONDS)
            await self._stream.append(f"holders.{holder}", "")
            self._known.add(holder)
            self._holder = holder
        return holder

    async def includes(self, holder: str) -> bool:
        unknown = holder not in self._known and _HOLDER.fullmatch(holder)
        if unknown and await self._stream.last(f"holders.{holder}") is not None:
            self._known.add(holder)
        return holder in self._known

    async def publish(self, controller: str, renewal: Renewal) -> None:
        await self._stream.append(f"renewals.{controller}", renewal)

    async def last_renewal(self, controller: str) -> Renewal | None:
        found = await self._stream.last(f"renewals.{controller}")
        return found[1] if found and isinstance(found[1], Renewal) else None
