"""What is running on a bus right now, and what is wrong with it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from functools import reduce
from operator import or_

import msgspec

from decklog.bus.membership import BEAT_SECONDS
from decklog.bus.stream import StreamState
from decklog.bus.streams import Bus
from decklog.data.partitions import PARTITIONS, unpack
from decklog.data.streams.members import EVERYWHERE, WATCHER_POOL, Beat, Share, Terms
from decklog.data.streams.wakes import SOURCE_POOL_PREFIX

_LISTEN_SECONDS = 2.5 * BEAT_SECONDS
_FULL = 0.8


class Member(msgspec.Struct):
    name: str
    role: str
    partitions: dict[str, int]
    backlog: int
    lag: int | None
    """Messages of EVENTS that it has yet to read."""
    problems: list[str]


class ControllerState(msgspec.Struct):
    name: str
    workers: int
    partitions: int
    backlog: int
    versions: dict[str, int] = {}
    """How many workers run each version of its code."""


class Survey(msgspec.Struct):
    members: list[Member]
    controllers: list[ControllerState]
    streams: dict[str, StreamState]
    problems: list[str]


async def survey(bus: Bus) -> Survey:
    """Takes a little over two beats, or only one if by then nobody is missing and nothing is unstored."""
    streams = {"events": await bus.events.state(), "history": await bus.history.state()}
    beats = await _listen(bus, streams["events"], streams["history"])
    alive = [beat for _, beat in sorted(beats.items()) if not beat.left]
    members = [_member(beat, streams["events"]) for beat in alive]
    shared = {pool for beat in alive for pool in beat.shares} - {WATCHER_POOL}
    pools = sorted(pool for pool in shared if not pool.startswith(SOURCE_POOL_PREFIX))
    controllers = [_controller(pool, alive) for pool in pools]
    problems = [f"{member.name}: {problem}" for member in members for problem in member.problems]
    if not any(member.partitions.get(WATCHER_POOL) for member in members):
        problems.append("no watcher is active, so changes go unseen: start `decklog watcher`")
    if not controllers:
        problems.append("no worker is running: start `decklog worker`")
    for controller in controllers:
        if unowned := PARTITIONS - controller.partitions:
            problems.append(f"{controller.name}: {unowned} of {PARTITIONS} partitions have no worker")
        problems += _disagreements(controller.name, alive)
        problems += _mixed_scopes(controller.name, alive)
        if len(controller.versions) > 1:
            who = "; ".join(
                f"{beat.member}: {_version(share)}"
                for beat in alive
                if (share := beat.shares.get(controller.name))
            )
            problems.append(
                f"{controller.name}: its workers run different versions ({who}), so an object can change "
                "whenever its key moves: unless an upgrade is under way, start them alike"
            )
    for name, stream in streams.items():
        if stream.bytes > _FULL * stream.max_bytes > 0:
            then = "history loses its oldest changes" if name == "events" else "writes wait"
            problems.append(f"{name.upper()} is nearly full, and {then} when it is: check the recorder")
    return Survey(members, controllers, streams, problems)


async def _listen(bus: Bus, events: StreamState, history: StreamState) -> dict[str, Beat]:
    """The latest beat of each member that beats from now on."""

    def has_stored_all(beat: Beat) -> bool:
        if beat.kept is None or beat.position is None:
            return False
        return not (events.behind(beat.position) or history.behind(beat.kept.history))

    start = (await bus.leases.state()).tail
    earlier = [await bus.leases.last(subject) for subject in await bus.leases.subjects()]
    expected = {beat.member for _, beat in filter(None, earlier) if not beat.left}
    beats: dict[str, Beat] = {}
    # After a wipe, it takes one beat for every member to be in the stream again.
    soonest = asyncio.get_running_loop().time() + BEAT_SECONDS
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(_LISTEN_SECONDS) as timeout,
            aclosing(bus.leases.follow(start)) as deliveries,
        ):
            async for delivery in deliveries:
                if delivery.value is not None:
                    beats[delivery.value.member] = delivery.value
                if expected <= beats.keys() and any(map(has_stored_all, beats.values())):
                    if timeout.expired():
                        break
                    timeout.reschedule(soonest)
    return beats


def _member(beat: Beat, events: StreamState) -> Member:
    partitions = {pool: _held(share).bit_count() for pool, share in beat.shares.items()}
    lag = None if beat.position is None else events.behind(beat.position)
    backlog = sum(share.backlog for share in beat.shares.values())
    return Member(beat.member, beat.role, partitions, backlog, lag, beat.problems)


def _controller(pool: str, beats: list[Beat]) -> ControllerState:
    shares = [beat.shares[pool] for beat in beats if pool in beat.shares]
    # Workers that serve different keys each have all the partitions. The worst served keys count.
    held: dict[object, int] = {}
    for share in shares:
        if share.serving:
            keys = share.terms and share.terms.kind, share.serving
            held[keys] = held.get(keys, 0) | _held(share)
    if all(share.terms for share in shares):
        count = min((partitions.bit_count() for partitions in held.values()), default=0)
    else:  # A worker of release 0.1 shares the partitions with all others.
        count = reduce(or_, held.values(), 0).bit_count()
    versions = dict(sorted(Counter(map(_version, shares)).items()))
    return ControllerState(pool, len(shares), count, sum(share.backlog for share in shares), versions)


def _version(share: Share) -> str:
    """A worker of release 0.1 names none."""
    return (share.terms and share.terms.version) or "not known"


def _held(share: Share) -> int:
    if share.shard is not None:
        return unpack(share.shard.partitions)
    return unpack(share.partitions) & ~unpack(share.yielded)


def _mixed_scopes(pool: str, beats: list[Beat]) -> Iterator[str]:
    scoped = {beat.member: share.shard is not None for beat in beats if (share := beat.shares.get(pool))}
    if len(set(scoped.values())) > 1:
        idle = ", ".join(member for member in scoped if scoped[member])
        yield (
            f'{pool}: only some of its workers have scope="namespace" ({idle}), so those stand idle: '
            "unless an upgrade is under way, start them alike"
        )


def _disagreements(pool: str, beats: list[Beat]) -> Iterator[str]:
    """They are normal during an upgrade, so they keep no worker from being ready."""
    terms = {beat.member: share.terms for beat in beats if (share := beat.shares.get(pool)) and share.terms}
    aspects: list[tuple[str, Callable[[Terms], str], str]] = [
        ("reconcile different kinds", lambda each: each.kind, "each kind is reconciled by its own workers"),
        (
            "watch different namespaces",
            lambda each: "all" if each.namespaces == EVERYWHERE else ", ".join(each.namespaces),
            "each namespace is served by those that watch the most, and the others may stand idle",
        ),
        (
            "declare different kinds or watches",
            lambda each: each.declarations,
            "what wakes a key depends on which worker holds it",
        ),
    ]
    for difference, describe, consequence in aspects:
        sides: dict[str, list[str]] = {}
        for member, each in terms.items():
            sides.setdefault(describe(each), []).append(member)
        if len(sides) > 1:
            who = "; ".join(f"{', '.join(members)}: {side}" for side, members in sides.items())
            advice = "unless an upgrade is under way, start them alike"
            yield f"{pool}: its workers {difference} ({who}), so {consequence}: {advice}"
