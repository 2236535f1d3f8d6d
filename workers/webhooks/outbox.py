"""Holds the records of reviews on their way from the webhooks' thread to the worker's history writer.

A review never waits for NATS. So while NATS is away, records gather here, up to a limit. Beyond it they are
counted, and the next record that is sent says how many were lost and when, which history shows as a gap.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from decklog.data.streams.admissions import Loss
from decklog.data.streams.records import Record
from decklog.engine.journal import Input
from decklog.workers.backend.history import BUFFER_BYTES, HistoryWriter

OUTBOX_BYTES = 32 * 2**20
_RECORD_BYTES = 1500  # About how much memory a record takes beside its content.
_GATHER_SECONDS = 0.25
# Reconciles stop when the history writer is full, and a flood of reviews must not cause that.
_WRITER_BYTES = BUFFER_BYTES // 4


class Outbox:
    """Make it on the worker's event loop. Any thread may call `put`."""

    def __init__(self, limit_bytes: int = OUTBOX_BYTES) -> None:
        self.lost = 0
        self._limit = limit_bytes
        self._records: deque[tuple[Record, Sequence[Input], int]] = deque()
        self._bytes = 0
        self._loss: Loss | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._filled = asyncio.Event()

    def put(self, record: Record, inputs: Sequence[Input] = ()) -> None:
        """`inputs` are what the review read from the cache."""
        assert record.admission is not None
        size = _RECORD_BYTES + sum(map(len, record.objects.values()))
        with self._lock:
            if self._records and self._bytes + size > self._limit:
                earlier = self._loss or Loss(0, record.started, record.started)
                self._loss = Loss(earlier.count + 1, earlier.since, record.started)
                self.lost += 1
                return
            if not self._records:
                with suppress(RuntimeError):  # The worker's loop has closed.
                    self._loop.call_soon_threadsafe(self._filled.set)
            self._records.append((record, inputs, size))
            self._bytes += size

    async def keep_sending(self, history: HistoryWriter, worker: str) -> None:
        while True:
            await self._filled.wait()
            self._filled.clear()
            await asyncio.sleep(_GATHER_SECONDS)
            await self.send(history, worker)

    async def send(self, history: HistoryWriter, worker: str) -> None:
        """Hand over all that is here. A record may be older than the `worker` whose name it then gets."""
        while self._records:
            await history.wait_below(_WRITER_BYTES)
            if (taken := self._take()) is not None:
                record, inputs = taken
                history.record(record if record.worker else replace(record, worker=worker), inputs)

    def _take(self) -> tuple[Record, Sequence[Input]] | None:
        with self._lock:
            if not self._records:
                return None
            record, inputs, size = self._records.popleft()
            self._bytes -= size
            loss, self._loss = self._loss, None
        assert record.admission is not None
        if loss:
            record = replace(record, admission=replace(record.admission, lost_before=loss))
        return record, inputs
