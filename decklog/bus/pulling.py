"""Fetches the messages of one JetStream pull consumer, a bounded number at a time.

Nothing here checks that the messages are complete or in order. `decklog.bus.stream` does that.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from decklog.bus.connection import BusError, keeping_cancellation
from decklog.loop.chores import in_step
from decklog.loop.clock import LoopTimeout

Pause = Callable[[], Awaitable[None]]

NANOSECONDS = 10**9
PULL_SECONDS = 1.0
"""How long at most the server keeps a request for messages open, before it answers that it has no more."""

_GRACE_SECONDS = 1.5  # If that answer is this much overdue, the consumer or the connection is gone.
_AWAY_SECONDS = 0.1  # A reader that had no request open for this long may have been overtaken by a purge.
_CHECK_SECONDS = 10  # Otherwise, this is how often an idle reader of a single replica looks at the stream.
_BATCH = 32  # How many messages are asked for at a time, which bounds a reader's buffer.


class Pulled(msgspec.Struct, gc=False):
    """One message, with what the server says about it."""

    data: bytes
    sequence: int
    number: int
    """Its place among the messages that this consumer has delivered, from 1."""
    stored_nanoseconds: int
    pending: int
    """How many messages followed it in the stream when it was sent."""


class Idle(msgspec.Struct, gc=False):
    """A request has expired for lack of messages."""

    was_away: bool
    """Whether the reader may have had no request open for a while, since the last one that expired."""


async def pull(
    client: Client, stream: str, consumer: str, pause: Pause | None
) -> AsyncGenerator[Pulled | Idle, None]:
    """Yield the consumer's messages, and `Idle` each time that a request expires for lack of more.

    It ends when the server stays silent, and raises BusError when the server says that the consumer is gone.
    The consumer is deleted on the way out.

    With `pause`, it reads in rounds. A round asks for one message, which tells how many more the stream
    holds, and then for exactly those. No request is left open during the pause, so nothing arrives.
    """
    inbox = client.new_inbox()
    arrived: asyncio.Queue[Msg] = asyncio.Queue()
    with keeping_cancellation():
        subscription = await client.subscribe(inbox, cb=arrived.put)
    left_in_round, open_until, was_away = 0, -math.inf, False
    try:
        while True:
            batch = _BATCH if pause is None else min(left_in_round or 1, _BATCH)
            now, seconds = time.monotonic(), in_step(PULL_SECONDS)
            was_away |= now > open_until + _AWAY_SECONDS
            open_until = now + seconds
            ask = msgspec.json.encode({"batch": batch, "expires": int(seconds * NANOSECONDS)})
            with keeping_cancellation():
                await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", ask, reply=inbox)
            for _ in range(batch):
                if arrived.empty():
                    try:
                        async with LoopTimeout(PULL_SECONDS + _GRACE_SECONDS):
                            message = await arrived.get()
                    except TimeoutError:
                        return
                else:
                    await asyncio.sleep(0)  # A backlog must not starve lease renewals.
                    message = arrived.get_nowait()
                if message.reply:  # Only the stream's messages have a reply subject; statuses have none.
                    pulled = _parse(message)
                    if pause is not None:
                        left_in_round = left_in_round - 1 if left_in_round else pulled.pending
                    yield pulled
                elif (message.headers or {}).get("Status") == "408":  # The request has expired.
                    yield Idle(was_away)
                    left_in_round, was_away = 0, False
                    break
                else:
                    raise BusError(f"the consumer of {stream} was lost")
            else:
                was_away = True  # The request ended with its last message, and we cannot tell how long ago.
                if pause is not None and not left_in_round:
                    await pause()
    finally:
        with keeping_cancellation(), suppress(nats.errors.Error, OSError):
            await subscription.unsubscribe()
            await client.publish(f"$JS.API.CONSUMER.DELETE.{stream}.{consumer}")


def _parse(message: Msg) -> Pulled:
    # $JS.ACK.[domain.account.]stream.consumer.deliveries.sequence.number.time.pending[.token]
    tokens = message.reply.split(".")
    sequence, number, stored, pending = tokens[5:9] if len(tokens) == 9 else tokens[7:11]
    return Pulled(message.data, int(sequence), int(number), int(stored), int(pending))


class IdleChecks:
    """Decides when a reader that has nothing to read compares its position with the stream's state.

    Replicas can diverge in silence, so with several the reader looks every time that a request expires.
    With one, a wipe or a restart takes the consumer along, which the reader notices anyway. Only a purge of
    unread messages is silent, and that can happen only while the reader has no request open. So it looks
    when it has been away, and otherwise seldom.
    """

    def __init__(self, replicas: int) -> None:
        self._replicated = replicas > 1
        self._checked_at = -math.inf

    def is_due(self, idle: Idle) -> bool:
        now = time.monotonic()
        if due := self._replicated or idle.was_away or now - self._checked_at > _CHECK_SECONDS:
            self._checked_at = now
        return due
