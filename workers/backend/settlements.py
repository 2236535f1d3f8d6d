"""Keeps each ensured object's settlement in memory, and in NATS for whoever holds its key next.

A settlement is what `ensure` has learnt about an object: which differences from the desired object are the
server's own doing. Nothing waits for NATS to store one, and one that NATS does not take is dropped:
`ensure` then asks the API server with a dry run.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import lru_cache, partial

from cachetools import LRUCache
from msgspec.structs import replace

from decklog.bus import Bus, BusError
from decklog.bus.connection import persist
from decklog.data.objects import Key
from decklog.data.streams.settlements import Settlement

log = logging.getLogger("decklog.worker")

_LIMIT = 500_000
_PUBLISH_SECONDS = 3.0
_AT_ONCE = 64


@lru_cache(maxsize=1024)
def _shared(names: frozenset[str]) -> frozenset[str]:
    return frozenset(map(sys.intern, names))  # Sets that differ still have most of their names in common.


def _compact(settlement: Settlement) -> Settlement:
    """Most objects of one kind have the same differences, and can share one set of them in memory."""
    return replace(settlement, accepted=_shared(settlement.accepted), agreed=_shared(settlement.agreed))


class Settlements:
    """With `publishing` off, as in shadow mode, it reads the live workers' settlements and changes none."""

    def __init__(self, bus: Bus, *, publishing: bool) -> None:
        self._stream = bus.settled
        self._publishing = publishing
        self._known: MutableMapping[tuple[str, str], tuple[Key, Settlement]] = LRUCache(_LIMIT)
        """By controller and uid, with the key whose reconcile last used it."""
        self._unsent: dict[tuple[str, str], Settlement] = {}
        self._due = asyncio.Event()
        self._sending = asyncio.Lock()

    async def recall(self, controller: str, key: Key, uid: str) -> Settlement | None:
        if (known := self._known.get((controller, uid))) is not None:
            return known[1]
        with suppress(BusError):
            if (stored := await self._stream.last(_subject(controller, uid))) is not None:
                return self._known.setdefault((controller, uid), (key, _compact(stored[1])))[1]
        return None

    def remember(self, controller: str, key: Key, uid: str, settlement: Settlement) -> None:
        known = self._known.get((controller, uid))
        if known is not None and known[1] == settlement:
            return
        self._known[controller, uid] = key, _compact(settlement)
        if self._publishing and not (settlement.is_empty and (known is None or known[1].is_empty)):
            self._unsent[controller, uid] = settlement
            self._due.set()

    def forget(self, controller: str, moved: Callable[[Key], bool]) -> None:
        """These keys have gone to another worker, whose settlements will be newer than ours."""
        for name in [name for name, (key, _) in self._known.items() if name[0] == controller and moved(key)]:
            del self._known[name]

    def drop(self, controller: str, uid: str) -> None:
        """The object is gone, and its uid will not come back."""
        self._known.pop((controller, uid), None)

    async def run(self) -> None:
        while await self._due.wait():
            self._due.clear()
            await self.flush()

    async def flush(self) -> None:
        async with self._sending:
            entries = [(_subject(*name), settlement) for name, settlement in self._unsent.items()]
            self._unsent = {}
            try:
                for start in range(0, len(entries), _AT_ONCE):
                    some = entries[start : start + _AT_ONCE]
                    await persist(partial(self._stream.append_all, some), seconds=_PUBLISH_SECONDS)
            except BusError as error:
                log.warning("a restart will cost dry runs, since NATS took no settlements: %s", error)


def _subject(controller: str, uid: str) -> str:
    """A uid is a UUID, unless an aggregated API server has its own idea."""
    return f"{controller}.{uid if uid.replace('-', '').isalnum() else uid.encode().hex() or '-'}"
