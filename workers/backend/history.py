"""Publishes intents and records to HISTORY, many to a message, and retries until NATS has them.

Entries are stored in the order in which they were submitted. A write waits for its intent, so intents are
sent promptly. Nothing waits for a record, so it may linger for a moment to share a message; a crash then
loses it, and history shows its writes as "outcome unknown". A message that is sent again carries the same
id, by which NATS drops the duplicate.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from decklog.bus import Bus, BusError
from decklog.bus.connection import RETRY_SECONDS, persist
from decklog.data.streams.events import Position
from decklog.data.streams.members import Beat
from decklog.data.streams.records import HistoryEntry, Intent, Record, as_sent
from decklog.engine.journal import Input
from decklog.loop.chores import in_step
from decklog.workers.backend.contents import Contents

log = logging.getLogger("decklog.worker")

_encode = msgspec.msgpack.Encoder().encode

BUFFER_BYTES = 16 * 2**20
"""With this much unsent, no new reconcile starts."""

_MESSAGE_BYTES = 2**20
_CONTENT_BYTES = 256 * 2**20
_DELAY_SECONDS = 0.04  # The longest that an entry waits for others to travel with.
_FEW_WRITES = 4  # With no more than these under way, the API server is not busy, and no intent waits.
_TAIL_SECONDS = 2.0


class HistoryWriter:
    def __init__(self, bus: Bus, contents: Contents | None = None) -> None:
        self.contents = contents or Contents()
        self.tail = Position()
        """Whatever is submitted from now on will be stored after this position."""
        self.unsent_bytes = 0
        self._bus = bus
        self._unsent: list[tuple[msgspec.Raw, asyncio.Future[None] | None]] = []
        self._due = asyncio.Event()
        self._delay: asyncio.TimerHandle | None = None
        self._room = asyncio.Event()
        self._submitted = self._sent = 0
        self._intents = 0
        self._writes = 0
        self._content_limit = _CONTENT_BYTES

    async def open(self) -> None:
        state = await persist(self._bus.history.state)
        self.tail = state.tail
        if state.max_bytes > 0:
            self._content_limit = min(_CONTENT_BYTES, state.max_bytes // 2)

    async def intend(self, intent: Intent) -> None:
        """Store the intent of a write in HISTORY. Returns once JetStream has acknowledged it."""
        self._submit(intent, stored := asyncio.get_running_loop().create_future())
        self._intents += 1
        self._release_intents()
        await stored

    def record(self, record: Record, inputs: Sequence[Input] = ()) -> None:
        """Queue a record, which `run` then sends.

        `inputs` are what the reconcile read from the cache. Those that history may lack travel with it.
        """
        if sum(map(len, record.objects.values())) > self._content_limit:
            # It would never fit, and would hold up every write behind it. Replay reports what is missing.
            log.warning("reconcile %s read too much to keep: it is recorded without its content", record.id)
            record = msgspec.structs.replace(record, objects={})
        for each in self.contents.fill(as_sent(record), inputs, self._submitted):
            self._submit(each, None)

    def review(self, beats: Sequence[Beat]) -> None:
        """Send what records have left out, if these beats show that the database may lack it."""
        for each in self.contents.review(beats, self.tail, self._sent, self._submitted):
            self._submit(each, None)

    async def finish(self) -> None:
        """Wait until HISTORY has every record, and all that the recorder has not confirmed having."""
        for each in self.contents.supplements(self._submitted):
            self._submit(each, None)
        await self.wait_below(0)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Surrounds each write to the cluster's API server."""
        self._writes += 1
        try:
            yield
        finally:
            self._writes -= 1
            self._release_intents()

    async def wait_below(self, unsent_bytes: int) -> None:
        while self.unsent_bytes > unsent_bytes:
            self._due.set()
            self._room.clear()
            await self._room.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._track_tail())
            while True:
                await self._due.wait()
                self._due.clear()
                if self._delay is not None:
                    self._delay.cancel()
                    self._delay = None
                if self._unsent:
                    await self._send()

    def _release_intents(self) -> None:
        """Send the waiting intents, unless the API server is busy with more writes than are waiting.

        While it is, these writes would only queue there, so gathering more into one message costs no time.
        """
        if self._intents and (self._writes <= _FEW_WRITES or self._intents >= self._writes):
            self._due.set()

    def _submit(self, entry: HistoryEntry, stored: asyncio.Future[None] | None) -> None:
        self._unsent.append((encoded := msgspec.Raw(_encode(entry)), stored))
        self.unsent_bytes += len(encoded)
        self._submitted += 1
        if self._delay is None:
            self._delay = asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._due.set)

    async def _send(self) -> None:
        count = size = 0
        while count < len(self._unsent) and size < _MESSAGE_BYTES:
            size += len(self._unsent[count][0])
            count += 1
        entries, self._unsent = self._unsent[:count], self._unsent[count:]
        self._intents = 0
        if self._unsent:
            self._due.set()
        once = secrets.token_hex(8)
        while True:
            try:
                sequence = await self._bus.history.append("entries", [entry for entry, _ in entries], id=once)
                break
            except BusError as error:
                self._bus.health.problem("history", f"writes wait until it is stored: {error}")
                await asyncio.sleep(RETRY_SECONDS)
        self._bus.health.ok("history")
        self.tail = Position(self.tail.epoch, sequence)
        self.unsent_bytes -= size
        self._sent += count
        self._room.set()
        for _, stored in entries:
            if stored is not None and not stored.done():
                stored.set_result(None)

    async def _track_tail(self) -> None:
        """Keeps an idle worker's watermark recent, so that its successor has little to read."""
        while True:
            await asyncio.sleep(in_step(_TAIL_SECONDS))
            await self.open()
