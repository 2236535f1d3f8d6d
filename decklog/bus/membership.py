"""Leases on partitions, agreed through the one order of the LEASES stream.

Each member appends a beat that lists the partitions which it holds or bids for, and reads everyone's beats.
All members work out the same assignment from the same list of members, so there is no leader. The rules
below make sure that no two act on one partition even while their lists differ.

- A member wins a bid when it reads its own beat back, and no member that was alive when the beat was sent
  lists the partition. Of two rival bids, the later one in the stream always sees the earlier.
- A holder may act until LEASE_SECONDS after it *sent* its last acknowledged beat. Others count it dead
  EXPIRY_SECONDS after they *received* its last beat, which is always later. Each uses its own monotonic
  clock, so no two machines' clocks are compared.
- An acknowledgement that comes after the deadline revives nothing: the member drops all that it held.
- While the member's event loop is held up, `decklog.bus.stand_in` may repeat its last beat, which counts too.
- A stream that is new or has a gap may lack a holder's beats, so nobody bids until it covers EXPIRY_SECONDS.

`decklog.bus.pools` says who should hold what.
"""

import asyncio
import math
import re
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, MutableSequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from decklog.bus.connection import RETRY_SECONDS, BusError, persist
from decklog.bus.pools import Pool as Pool
from decklog.bus.stream import Delivery
from decklog.bus.streams import LEASE_LOG_SECONDS, Bus
from decklog.data.streams.members import Beat, BeatContent, Share
from decklog.loop.chores import in_step
from decklog.loop.clock import loop_clock

BEAT_SECONDS = 0.5
LEASE_SECONDS = 3.0
EXPIRY_SECONDS = 3.25
# A beat this much older than our own, by the server's clock, is not from a live member.
_STALE_SECONDS = 10.0
_BEATS_REMEMBERED = 1024


def member_name(role: str) -> str:
    """Unique to this run of this process, and safe in a subject."""
    host = re.sub(r"[^-\w]", "-", socket.gethostname(), flags=re.ASCII)[:63]
    return f"{role}-{host}-{secrets.token_hex(3)}"


@dataclass
class Peer:
    beat: Beat
    seen: float
    """When its beat was received, on our monotonic clock."""
    stored: float
    """When it was stored, on the server's clock."""
    dated: float
    """About when it was sent, on our monotonic clock. That is before `seen` if it had to wait for us."""

    def alive(self, at: float) -> bool:
        return not self.beat.left and at < self.seen + EXPIRY_SECONDS


class Membership:
    """One member. It calls `describe` for each beat.

    `exclusive` says that no other process uses this NATS, so there are no earlier holders to wait for.
    Nor can anyone take over then, so the lease does not run out while the event loop is held up.
    """

    def __init__(
        self,
        bus: Bus,
        role: str,
        describe: Callable[[], BeatContent] = BeatContent,
        *,
        exclusive: bool = False,
    ) -> None:
        self.name = member_name(role)
        self.pools: list[Pool] = []
        self.peers: dict[str, Peer] = {}
        """The latest beat of every other member in the log, dead ones included."""
        self.joined = asyncio.Event()
        """Set once `peers` has caught up."""
        self.on_peer: Callable[[], None] = lambda: None
        self.exclusive = exclusive
        self.valid_since = math.inf
        """From when the lease has held without a break, on the monotonic clock."""
        self.renewals: MutableSequence[float] | memoryview[float] = [0.0, 0.0]
        """When its own last acknowledged beat was sent, and its stand-in's. The stand-in shares these."""
        self._clock = loop_clock()
        self._clock_lag = 0.0  # How far that clock was behind the monotonic one when the lease was renewed.
        self._read_until = -math.inf  # We have read every beat that was stored before this moment.
        self._sent: deque[tuple[int, float]] = deque(maxlen=_BEATS_REMEMBERED)
        self._bus = bus
        self._role = role
        self._describe = describe
        self._due = asyncio.Event()
        self._number = 0
        self._deadline = 0.0
        self._open_bid: tuple[int, float] | None = None  # Its first beat's number, and when that was sent.
        self._log_began = float("inf")  # From when we know every beat.
        self._created = 0.0

    @property
    def valid(self) -> bool:
        """Whether the lease holds at this instant."""
        if (now := time.monotonic()) < self._deadline:
            return True
        if not self._deadline or now < self.renewals[1] + LEASE_SECONDS:
            return bool(self._deadline)
        alone = self.exclusive and all(peer.beat.role != self._role for peer in list(self.peers.values()))
        return alone and self._clock.now() + self._clock_lag < self._deadline

    @property
    def log_is_young(self) -> bool:
        """Whether LEASES is so new that earlier holders may be missing from `peers`."""
        return not self.exclusive and time.monotonic() < self._log_began + _STALE_SECONDS

    def alive(self) -> list[Beat]:
        at = self._listened_until()
        return [peer.beat for peer in self.peers.values() if peer.alive(at)]

    def sent_at(self, number: int) -> float | None:
        """When this member sent a recent beat, on the monotonic clock."""
        return next((at for sent, at in reversed(self._sent) if sent == number), None)

    async def is_last(self, pool: str) -> bool:
        """Whether all other members of a pool have left or died. Of two that `leave` together, one learns so.

        It asks the stream, so it works after `run` has ended, and raises BusError.
        """
        for name, peer in list(self.peers.items()):
            if pool in peer.beat.shares:
                found = await self._bus.leases.last(name)
                beat = found[1] if found else peer.beat
                if not beat.left and (beat.number != peer.beat.number or peer.alive(time.monotonic())):
                    return False
        return True

    def announce(self) -> None:
        """Beat now, because something that others act on has changed."""
        self._due.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._listen())
            group.create_task(self._beat_on())

    async def leave(self) -> None:
        """Give up everything, once `run` is cancelled and all work has ended."""
        self._deadline = self.renewals[0] = 0.0
        self._number += 1
        shares = {pool.name: Share() for pool in self.pools}
        beat = self._beat(shares, problems=[], left=True)
        with suppress(BusError):  # Then the lease runs out by itself.
            await self._bus.leases.append(self.name, beat)

    def _beat(self, shares: dict[str, Share], *, problems: list[str], left: bool = False) -> Beat:
        report = self._describe()
        return Beat(
            member=self.name,
            role=self._role,
            number=self._number,
            shares=shares,
            feeds=report.feeds,
            relist=report.relist,
            position=report.position,
            freshness=report.freshness,
            watermark=report.watermark,
            secret_annotations=report.secret_annotations,
            sparse=report.sparse,
            writers=report.writers,
            woken=report.woken,
            kept=report.kept,
            problems=problems,
            left=left,
        )

    async def _beat_on(self) -> None:
        while True:
            self._due.clear()
            self._check_lease()
            self._plan()
            sent = time.monotonic()
            self._number += 1
            self._sent.append((self._number, sent))
            if self._open_bid is None and any(pool.bid for pool in self.pools):
                self._open_bid = self._number, sent
            shares, lag = {pool.name: pool.share() for pool in self.pools}, sent - self._clock.now()
            beat = self._beat(shares, problems=self._bus.health.report())
            try:
                await self._bus.leases.append(self.name, beat)
            except BusError as error:
                self._bus.health.problem("lease", str(error))
                self._drop_bid()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._check_lease()
            self._deadline, self.valid_since = sent + LEASE_SECONDS, min(self.valid_since, sent)
            self.renewals[0], self._clock_lag = sent, lag
            self._bus.health.ok("lease")
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pause()):
                    await self._due.wait()

    def _pause(self) -> float:
        """Until the next beat, or sooner if a bid becomes possible."""
        now = time.monotonic()
        moments = [self._log_began, *(peer.seen for peer in self.peers.values())]
        waits = [moment + EXPIRY_SECONDS + 0.01 - now for moment in moments]
        return min([in_step(BEAT_SECONDS), *(wait for wait in waits if wait > 0)])

    def _check_lease(self) -> None:
        """Drop every partition if the lease has run out."""
        if self.valid or not self._deadline:
            return
        self._deadline, self.valid_since = 0.0, math.inf
        self._drop_bid()
        for pool in self.pools:
            if pool.held:
                self._bus.health.problem("lease", "it ran out: NATS was away, or this process was stalled")
            pool.expired()
            pool.release(pool.held)

    def _drop_bid(self) -> None:
        self._open_bid = None
        for pool in self.pools:
            pool.bid = 0

    def _plan(self) -> None:
        """Release what should move, and bid for what is free."""
        covered = time.monotonic() >= self._log_began + EXPIRY_SECONDS
        may_bid = self._open_bid is None and self.valid and covered
        for pool in self.pools:
            pool.plan(self.name, others := self._shares(pool, self._listened_until()))
            if may_bid:
                pool.bid = pool.assigned & ~pool.held & ~pool.taken(others.values())

    def _listened_until(self) -> float:
        """The moment at which to judge who is alive. After a hold-up, others' beats are yet to be read."""
        now = time.monotonic()
        return min(now, self._read_until + 2 * BEAT_SECONDS) if self.valid and self.joined.is_set() else now

    def _shares(self, pool: Pool, at: float) -> dict[str, Share]:
        """Those of the others that were alive at that moment."""
        alive = {name: peer.beat.shares for name, peer in self.peers.items() if peer.alive(at)}
        return {name: shares[pool.name] for name, shares in alive.items() if pool.name in shares}

    def _note_kept(self) -> None:
        """As with a bid, a member counts as dead only once we have read all that it can have sent."""
        complete = self._read_until >= self._log_began + EXPIRY_SECONDS
        for pool in self.pools:
            pool.withhold(self._shares(pool, self._read_until).values(), complete=complete)

    async def _listen(self) -> None:
        self._created = (await persist(self._bus.leases.state)).created
        async with aclosing(self._bus.leases.follow()) as deliveries:
            async for delivery in deliveries:
                if delivery.gap and self.joined.is_set():
                    self._log_began = time.monotonic()
                    self._drop_bid()
                if (beat := delivery.value) is None:
                    continue
                if beat.member == self.name:
                    self._hear_self(beat, delivery)
                else:
                    self._hear_peer(beat, delivery)

    def _hear_peer(self, beat: Beat, delivery: Delivery[Beat]) -> None:
        if self.exclusive and not self.joined.is_set():
            return  # From an earlier run. Parts of this process will beat again.
        known = self.peers.get(beat.member)
        now = time.monotonic()
        # It follows our last beat that has come back, and precedes our next, which was due one beat later.
        dated = min(now, self._read_until + BEAT_SECONDS)
        self.peers[beat.member] = Peer(beat, now, delivery.time, dated)
        if self.joined.is_set():
            self._note_kept()
            if known is None or beat.left or _holdings(known.beat) != _holdings(beat):
                self.announce()
            self.on_peer()

    def _hear_self(self, beat: Beat, delivery: Delivery[Beat]) -> None:
        now = time.monotonic()
        if not self.joined.is_set():
            # Our first beat is back, so we have read all before it. Those were received just now but may
            # be old, which the server's timestamps tell.
            self._log_began = now - (EXPIRY_SECONDS if self.exclusive else delivery.time - self._created)
            for peer in self.peers.values():
                peer.dated = now - (age := delivery.time - peer.stored)
                if age > _STALE_SECONDS:
                    peer.seen = now - age
            self.joined.set()
            self.announce()
            self.on_peer()
        for name in [name for name, peer in self.peers.items() if now > peer.seen + LEASE_LOG_SECONDS]:
            del self.peers[name]
        self._read_until = max(self._read_until, self.sent_at(beat.number) or -math.inf)
        self._note_kept()
        if self._open_bid is not None and beat.number >= self._open_bid[0]:
            self._settle_bid(self._open_bid[1])

    def _settle_bid(self, sent: float) -> None:
        self._check_lease()
        for pool in self.pools:
            won = pool.bid & ~pool.taken(self._shares(pool, sent).values())
            pool.held |= won
            if won != pool.bid:
                self.announce()
            if won & pool.assigned:
                pool.gained(won & pool.assigned)
        self._drop_bid()


def _holdings(beat: Beat) -> dict[str, tuple[object, ...]]:
    return {pool: (s.partitions, s.yielded, s.willing, s.shard) for pool, s in beat.shares.items()}
