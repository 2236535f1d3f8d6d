"""An append-only JetStream stream of typed values.

A reader sees every value in order, or is told that there is a gap. That takes checks of our own, because
JetStream skips ahead in silence after a purge or a wipe, and a replica in a NATS cluster can fall behind
without saying so.

A value that is too large for one message is sent in parts, followed by a head that names the parts'
sequences. The value is delivered at the head, so a reader that starts between the parts still gets it whole.
"""

import asyncio
import base64
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec
import nats.errors
import zstandard

from decklog.bus.connection import (
    RETRY_SECONDS,
    BusError,
    Connection,
    Full,
    NoResponder,
    Rejected,
)
from decklog.bus.pulling import NANOSECONDS, Idle, IdleChecks, Pause, pull
from decklog.bus.state import StreamState as StreamState
from decklog.data.streams.events import Position
from decklog.service.health import Health

T = TypeVar("T")

_PLAIN, _COMPRESSED, _PART, _HEAD = b"0", b"1", b"2", b"3"  # The first byte of each message.
_COMPRESS_FROM = 4096
_HEADER_ROOM = 1024  # Headers count towards max_payload, and going over it closes the connection.
_OVERHEAD = 256  # At most this is stored with a message: its subject, headers and checksum.
_USABLE = 15 / 16  # The share of a stream's size limit that is used. `_reserve` says why it is not all.

STREAM_NOT_FOUND, MESSAGE_NOT_FOUND, NAME_IN_USE, WRONG_LAST_SEQUENCE = 10059, 10037, 10058, 10071
STORE_FAILED = 10077


@dataclass(slots=True)
class Delivery(Generic[T]):
    """One step along a stream. Without a value, it only moves the position or reports a gap."""

    position: Position
    value: T | None = None
    gap: str = ""
    """Why messages before this position were skipped, if any were."""
    pending: int = 0
    """How many messages followed this one when it was sent."""
    time: float = 0.0
    """When the server stored it."""


class _Ack(msgspec.Struct):
    seq: int


class _StoredMessage(msgspec.Struct):
    seq: int
    data: str = ""


class _MessageAnswer(msgspec.Struct):
    message: _StoredMessage


_ack = msgspec.json.Decoder(_Ack).decode
_encode = msgspec.msgpack.Encoder().encode


class Stream(Generic[T]):
    """Every method but `follow` raises BusError when NATS does not answer."""

    def __init__(
        self,
        connection: Connection,
        health: Health,
        name: str,
        prefix: str,
        type: Any,
        config: dict[str, Any],
    ) -> None:
        self.name = name
        self._connection = connection
        self._health = health
        self._prefix = prefix
        self._decode = msgspec.msgpack.Decoder(type).decode
        self._config = config
        self.free_storage: Callable[[], Awaitable[bool]] | None = None
        """Called when the server has no storage left to create the stream. It says whether it freed any."""
        self._allowance = 0  # Bytes to append before looking at the stream's size again.
        self._stored_on: object = None  # The client through which the stream was seen to have a message.
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._decompressor = zstandard.ZstdDecompressor()

    async def state(self) -> StreamState:
        """Creates the stream if it is missing."""
        info = await self._info() or self._from_leader(await self._create())
        state, config = info["state"], info["config"]
        if config["max_bytes"] > 0:  # The limit may have been lowered, or others may have filled it.
            self._allowance = min(self._allowance, int(config["max_bytes"] * _USABLE) - state["bytes"])
        return StreamState(
            epoch=config.get("description") or info["created"],
            created=datetime.fromisoformat(info["created"]).timestamp(),
            first=max(state["first_seq"], 1),
            last=state["last_seq"],
            bytes=state["bytes"],
            max_bytes=config["max_bytes"],
            consumers=state["consumer_count"],
            replicas=config["num_replicas"],
        )

    async def append(
        self, subject: str, value: Any, *, after: int | None = None, id: str = "", follows: int | None = None
    ) -> int:
        """Store a value and return its sequence.

        It is refused unless the stream ends at `after`, and the subject at `follows` (0 if it is empty).
        A value sent again under the same `id` is stored once.
        """
        try:
            await self._prepare()
            sequence = await self._append(subject, value, after, id, follows)
        except BusError as error:
            if not isinstance(error, Full) and getattr(error, "code", 0) != WRONG_LAST_SEQUENCE:
                self._connection.failures.note(self.name)
            raise
        self._connection.failures.end(self.name)
        return sequence

    async def append_all(self, values: Sequence[tuple[str, Any]]) -> None:
        """Store values in order, each on its subject. It costs less than `append`, and may lose some.

        Only the last is confirmed, which shows that the server has had the rest, unless the connection broke
        or the stream was made in between. So it is for a stream whose values can be worked out again.
        """
        *others, last = values
        await self._prepare()
        for subject, value in others:
            if len(data := _encode(value)) < _COMPRESS_FROM:
                await self._connection.publish(f"{self._prefix}.{subject}", _PLAIN + data)
            else:
                await self.append(subject, value)
        await self.append(*last)

    async def _prepare(self) -> None:
        """What a subclass must do before each append."""

    async def _append(self, subject: str, value: Any, after: int | None, id: str, follows: int | None) -> int:
        data = _encode(value)
        message = (
            _PLAIN + data if len(data) < _COMPRESS_FROM else _COMPRESSED + self._compressor.compress(data)
        )
        await self._reserve(len(message))
        limit = (await self._connection.client()).max_payload - _HEADER_ROOM
        if len(message) > limit:
            parts: list[int] = []
            for start in range(0, len(message), limit):
                part = _PART + message[start : start + limit]
                parts.append(await self._publish("parts", part, after, id and f"{id}.{start}"))
                after = None if after is None else parts[-1]
            message = _HEAD + _encode(parts)
        return await self._publish(subject, message, after, id, follows)

    async def last(self, subject: str) -> tuple[int, T] | None:
        """The newest value on a subject, and its sequence; None if there is none that can be read."""
        if not await self._has_stored_anything():
            return None
        with suppress(_Unreadable):
            sequence, message = await self._message({"last_by_subj": f"{self._prefix}.{subject}"})
            return sequence, await self._open(message)
        return None

    async def subjects(self) -> list[str]:
        """Those that have a message."""
        info = await self._api(f"STREAM.INFO.{self.name}", {"subjects_filter": f"{self._prefix}.>"})
        return [subject.removeprefix(f"{self._prefix}.") for subject in info["state"].get("subjects", ())]

    async def trim(self, through: int) -> None:
        """Delete the messages up to this sequence."""
        if through > 0:
            await self._api(f"STREAM.PURGE.{self.name}", {"seq": through + 1})

    async def resize(self, max_bytes: int, *, may_grow: bool) -> None:
        """Give the stream another size limit, now and after a wipe. It stays above what the stream holds."""
        self._config = self._config | {"max_bytes": max_bytes}
        if (info := await self._info()) is not None:
            limit, was = max(max_bytes, info["state"]["bytes"] * 5 // 4), info["config"]["max_bytes"]
            if limit < was or (may_grow and limit > was):
                await self._api(f"STREAM.UPDATE.{self.name}", info["config"] | {"max_bytes": limit})

    async def follow(
        self, after: Position | None = None, *, pause: Pause | None = None
    ) -> AsyncGenerator[Delivery[T], None]:
        """Everything after a position (or from the oldest message), then whatever arrives.

        It outlasts outages, and never ends. Close it with `contextlib.aclosing`.

        With `pause`, it reads in rounds: all that the stream holds, then nothing until `pause()` returns,
        which should be within a few seconds. The server sends nothing meanwhile, so the process can sleep.
        """
        subject = f"stream {self.name}"
        while True:
            try:
                async with aclosing(self._consume(after, pause)) as deliveries:
                    async for delivery in deliveries:
                        self._health.ok(subject)
                        if delivery is not None:
                            after = delivery.position
                            yield delivery
            except (BusError, nats.errors.Error, OSError) as error:
                self._health.problem(subject, str(error))
                await asyncio.sleep(RETRY_SECONDS)

    async def _consume(
        self, after: Position | None, pause: Pause | None
    ) -> AsyncGenerator[Delivery[T] | None, None]:
        """Follow the stream through one consumer, and yield None as a sign of life while there is nothing
        new.

        It returns as soon as the consumer cannot be trusted. `follow` then calls it again, and the new call
        compares the reader's position with the stream's state, which is where most gaps are found.
        """
        state = await self.state()
        start = Position(state.epoch, state.first - 1)
        if after is None:
            after = start
        elif gap := state.gap_after(after):
            yield Delivery(after := start, gap=gap, pending=state.last - start.sequence)
        config = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after.sequence + 1,
            "ack_policy": "none",
            "inactive_threshold": 10 * NANOSECONDS,
            "mem_storage": True,
            "num_replicas": 1,
        }
        created = await self._api(
            f"CONSUMER.CREATE.{self.name}", {"stream_name": self.name, "config": config}
        )
        if (await self.state()).epoch != state.epoch:
            return  # The stream was wiped meanwhile, so the consumer may belong to the new one.
        expected, delivered, last = after.sequence + 1, 0, state.last
        checks = IdleChecks(state.replicas)
        client = await self._connection.client()
        async with aclosing(pull(client, self.name, created["name"], pause)) as messages:
            async for message in messages:
                if isinstance(message, Idle):
                    if last >= expected:
                        # The stream had more than the consumer has brought. Either those messages were
                        # purged, or the consumer's replica has stopped storing and says nothing about it.
                        return
                    yield None
                    if checks.is_due(message) and (last := (await self.state()).last) < expected - 1:
                        return  # The consumer's replica holds what the leader has lost, and stores no more.
                    continue
                if message.number != (delivered := delivered + 1):
                    return  # A message was lost on the way, not from the stream. A new consumer brings it.
                if (sequence := message.sequence) < expected:
                    continue  # A replica that is behind starts a consumer at its own end.
                gap = "" if sequence == expected else "messages were removed before they were read"
                delivery: Delivery[T] = Delivery(
                    Position(state.epoch, sequence),
                    None,
                    gap,
                    message.pending,
                    message.stored_nanoseconds / NANOSECONDS,
                )
                expected = sequence + 1
                if not message.data.startswith(_PART):
                    try:
                        delivery.value = await self._open(message.data)
                    except _Unreadable as error:
                        delivery.gap = f"message {sequence} cannot be read: {error}"
                yield delivery

    async def _info(self) -> dict[str, Any] | None:
        """The server's description of the stream; None if it does not exist."""
        try:
            return self._from_leader(await self._api(f"STREAM.INFO.{self.name}"))
        except Rejected as refusal:
            if refusal.code != STREAM_NOT_FOUND:
                raise
            return None

    def _from_leader(self, info: dict[str, Any]) -> dict[str, Any]:
        if info["config"]["num_replicas"] > 1 and not info.get("cluster", {}).get("leader"):
            # Any replica answers then, and one that is behind would look like a stream that lost messages.
            raise NoResponder(f"{self.name} has no leader: check the NATS servers")
        return info

    async def _has_stored_anything(self) -> bool:
        """nats-server 2.9 crashes when it is asked for a message of a stream that it is still creating.

        A stream that has stored a message is past that, until a wipe, which also ends the connection.
        """
        client = await self._connection.client()
        if client is not self._stored_on and (info := await self._info()) and info["state"]["last_seq"]:
            self._stored_on = client
        return client is self._stored_on

    async def _open(self, message: bytes) -> T:
        """Decode a message. For a head, that means fetching its parts first."""
        try:
            if message.startswith(_HEAD):
                parts = msgspec.msgpack.decode(message[1:], type=list[int])
                message = b"".join([(await self._message({"seq": part}))[1][1:] for part in parts])
            data = memoryview(message)[1:]
            value: T = self._decode(
                self._decompressor.decompress(data) if message[:1] == _COMPRESSED else data
            )
        except (msgspec.DecodeError, zstandard.ZstdError) as error:
            raise _Unreadable(error) from None
        return value

    async def _message(self, query: dict[str, Any]) -> tuple[int, bytes]:
        try:
            answer = await self._connection.request(
                f"$JS.API.STREAM.MSG.GET.{self.name}", msgspec.json.encode(query)
            )
        except Rejected as refusal:
            if refusal.code in (MESSAGE_NOT_FOUND, STREAM_NOT_FOUND):
                raise _Unreadable("it is no longer in the stream") from None
            raise
        stored = msgspec.json.decode(answer, type=_MessageAnswer).message
        return stored.seq, base64.b64decode(stored.data)

    async def _reserve(self, size: int) -> None:
        """Raise Full if a message of this size would bring the stream close to its size limit.

        The server's own check is not safe. nats-server 2.9 leaves a message's overhead out of it, and makes
        room for one that just does not fit by dropping the oldest, whatever `discard` says. Replicas that
        meet the limit may also disagree on which messages to refuse. To spare most appends a request, a
        writer looks at the stream's size only each time that it has used up a small allowance.
        """
        self._allowance -= size + _OVERHEAD
        if self._allowance < 0 and self._config.get("discard") == "new":
            state = await self.state()
            if 0 < (usable := state.max_bytes * _USABLE) < state.bytes + size + _OVERHEAD:
                advice = "check that a recorder is storing it"
                raise Full(f"{self.name} is full: {advice}", STORE_FAILED, (size + _OVERHEAD) / usable)
            self._allowance = state.max_bytes // 1024  # The unused share has room for 64 writers to do this.

    async def _publish(
        self, subject: str, message: bytes, after: int | None, id: str, follows: int | None = None
    ) -> int:
        headers = {"Nats-Msg-Id": id} if id else {}
        if after is not None:
            headers["Nats-Expected-Last-Sequence"] = str(after)
        if follows is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(follows)
        try:
            return _ack(
                await self._connection.request(f"{self._prefix}.{subject}", message, headers or None)
            ).seq
        except NoResponder:
            await self.state()  # If it was wiped, the next attempt finds it again.
            raise

    async def _create(self) -> dict[str, Any]:
        in_nats_cluster = "cluster" in (await self._connection.client())._server_info
        config = self._config | {
            "name": self.name,
            "subjects": [f"{self._prefix}.>"],
            "num_replicas": self._connection.options.replicas or (3 if in_nats_cluster else 1),
            # The epoch is our own, so that it cannot differ between replicas or after a restore.
            "description": f"decklog-{secrets.token_hex(6)}",
        }
        try:
            return await self._api(f"STREAM.CREATE.{self.name}", config)
        except Rejected as refusal:
            if refusal.code == NAME_IN_USE:
                return await self._api(f"STREAM.INFO.{self.name}")
            if "insufficient storage" not in str(refusal):  # Its code differs in a NATS cluster.
                raise
            if self.free_storage is None or not await self.free_storage():
                advice = (
                    "give JetStream more with max_file_store or a larger disk, or lower --stream-megabytes"
                )
                raise Rejected(f"{refusal} for {self.name}: {advice}", refusal.code) from None
        return await self._create()

    async def _api(self, operation: str, request: dict[str, Any] | None = None) -> dict[str, Any]:
        payload = msgspec.json.encode(request) if request else b""
        answer: dict[str, Any] = msgspec.json.decode(
            await self._connection.request(f"$JS.API.{operation}", payload)
        )
        return answer


class _Unreadable(Exception):
    """A message is gone or cannot be decoded. Readers are told of it as a gap."""
