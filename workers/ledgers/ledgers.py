"""All the ledgers of one worker, and the reservations of each review."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Self

import msgspec

from decklog.api.webhooks.reserving import ReserveCall, Shortfall, as_text
from decklog.data.secret_annotations import Patterns
from decklog.data.streams import admissions
from decklog.data.streams.admissions import Reservation
from decklog.errors import ApiError, EffectError
from decklog.kube.client import KubeClient
from decklog.workers.ledgers.counting import Counter
from decklog.workers.ledgers.ledger import ROUND_SECONDS, Ask, Ledger
from decklog.workers.ledgers.sheet import Entry
from decklog.workers.ledgers.sightings import Sightings
from decklog.workers.ledgers.storing import Leases, Title

log = logging.getLogger("decklog.webhooks")

SWEEP_SECONDS = 10.0
IDLE_SECONDS = 2.0 * ROUND_SECONDS
"""A ledger with no entries is deleted after so long with no change, which no round can outlast."""

# Most reservations end within moments, and the object may be gone again. So a request that only they keep out
# is tried again after these pauses.
_PATIENCE_SECONDS = (0.15, 0.5)


class Ledgers:
    """`kube` reads the objects. `controllers` are the names of those that reserve."""

    def __init__(
        self,
        controllers: list[str],
        leases: Leases,
        kube: KubeClient,
        watched: Sequence[str],
        secret_annotations: Patterns,
    ) -> None:
        self._controllers = controllers
        self._leases = leases
        self._counter = Counter(kube, watched, secret_annotations)
        self._tasks = asyncio.TaskGroup()
        self._open: dict[Title, Ledger] = {}
        self.sightings = Sightings(kube, watched, self._tasks)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """What is still reserved at the end is left to the other workers, as after a crash."""

        async def run() -> None:
            async with self._tasks:
                await self._keep_sweeping()

        async with asyncio.TaskGroup() as group:
            task = group.create_task(run())
            try:
                yield self
            finally:
                task.cancel()

    def ledger(self, title: Title) -> Ledger:
        if title not in self._open:
            self._open[title] = Ledger(title, self._leases, self._counter)
            self._tasks.create_task(self._tend(title))
        return self._open[title]

    async def _tend(self, title: Title) -> None:
        await self._open[title].run()
        del self._open[title]

    async def _keep_sweeping(self) -> None:
        """Times the entries of every ledger, so that those of a dead worker expire too."""
        unchanged_since: dict[str, float] = {}
        while True:
            try:
                found, now = await self._leases.read_all(self._controllers), time.monotonic()
                unchanged_since = {each.version: unchanged_since.get(each.version, now) for each in found}
                for each in found:
                    if each.sheet.entries:
                        self.ledger(each.title).notice(each.sheet)
                    elif now - unchanged_since[each.version] > IDLE_SECONDS:
                        await self._leases.delete(each)
            except ApiError as error:
                log.warning("the ledgers of reservations cannot be read: %s", error)
            await asyncio.sleep(SWEEP_SECONDS)


class Reserver:
    """Makes one review's reservations. Unless they are `binding`, it only tells whether they would fit."""

    def __init__(self, ledgers: Ledgers, controller: str, review: str, *, binding: bool) -> None:
        self.made: dict[str, Reservation] = {}
        """By the name that the handler gave."""
        self._ledgers = ledgers
        self._controller = controller
        self._review = review
        self._binding = binding
        self._asked: set[Title] = set()

    async def reserve(self, call: ReserveCall) -> bytes:
        """The shortfalls, as JSON. Raises only ApiError and EffectError, which a record can hold."""
        new, title = call.new, Title.of(self._controller, call.population.kind, call.ledger)
        version = call.old.resource_version if call.old else ""
        entry = Entry(new.namespace, new.name, new.uid, as_text(call.growth), version)
        self._asked.add(title)
        for pause in (*_PATIENCE_SECONDS, None):
            ledger = self._ledgers.ledger(title)
            shortfalls = await _answered(ledger, Ask(self._review, call, entry, self._binding))
            if pause is None or not shortfalls or not all(each.is_only_reserved for each in shortfalls):
                break
            await asyncio.sleep(pause)
        if self._binding and not shortfalls:
            self.made[call.ledger] = Reservation(call.ledger, entry.amounts)
            self._await_object(call, entry, title, ledger.reach.version if ledger.reach else "")
        return msgspec.json.encode(shortfalls)

    @property
    def is_waiting(self) -> bool:
        """Whether it has made a reservation that has not ended."""
        return not all(each.ended for each in self.made.values())

    def cancel(self) -> None:
        """The review has refused the request after all."""
        self.made = {}
        for title in self._asked if self._binding else ():
            self._ledgers.ledger(title).end(self._review)

    def _await_object(self, call: ReserveCall, entry: Entry, title: Title, after: str) -> None:
        def seen() -> None:
            forget()
            expiry.cancel()
            self.made[call.ledger] = Reservation(call.ledger, entry.amounts, ended=True)
            self._ledgers.ledger(title).end(self._review)

        forget = self._ledgers.sightings.expect(call.population.kind, entry, after, seen)
        expiry = asyncio.get_running_loop().call_later(admissions.RESERVED_SECONDS, forget)


async def _answered(ledger: Ledger, ask: Ask) -> list[Shortfall]:
    try:
        return await ledger.ask(ask)
    except ApiError:
        raise
    except Exception as error:
        raise EffectError(f"nothing was reserved: {error}", type(error).__name__) from None
