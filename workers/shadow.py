"""Shadow mode: a pass reads the live cluster, and what it would change is only recorded.

Writes, to remote clusters too, and effects never reach the live back end. Not even a dry run is sent,
so a shadow worker needs no right to write. Observations do run.
"""

import time
from collections.abc import Collection

from decklog.api.backend import Target
from decklog.api.simulation import Simulation
from decklog.data.objects import Kind
from decklog.data.records import Record, Write
from decklog.workers.live import LiveBackend

RECHECK_SECONDS = 60.0


class ShadowBackend(Simulation):
    def __init__(self, live: LiveBackend) -> None:
        super().__init__(live, time.time() - live.elapsed())
        self._live = live

    async def refresh(self, kinds: Collection[Kind]) -> None:
        await self._live.refresh(kinds)

    async def write(self, write: Write, target: Target, body: bytes) -> bytes:
        if target.kind.is_secret:
            self._live.vault.unseal(body, target)  # From here on its values are masked, as in a live pass.
        return await super().write(write, target, body)


def requeue_seconds(record: Record) -> float | None:
    """When a pass's timer is due. After shadow writes, a prompt pass would only find the same work again."""
    if record.shadow and record.writes and record.requeue_after is not None:
        return max(record.requeue_after, RECHECK_SECONDS)
    return record.requeue_after
