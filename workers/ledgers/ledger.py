"""One worker's dealings with one ledger.

It works in rounds: read the sheet, count the objects if that is needed, and write. One round answers all the
requests that were waiting, so those in one worker never compete. Between workers, the write's precondition
decides.

No two machines' clocks are compared. An entry expires when this worker has known of it for longer than the
API server lets a request take, by its own monotonic clock.
"""

import asyncio
import itertools
import logging
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from decklog.api.webhooks.reserving import ReserveCall, Shortfall
from decklog.data.streams import admissions
from decklog.errors import Conflict, DecklogError
from decklog.workers.ledgers.counting import Counter, Reach
from decklog.workers.ledgers.sheet import Count, Entry, Sheet
from decklog.workers.ledgers.storing import Leases, Stored, Title

log = logging.getLogger("decklog.webhooks")

TRUST_SECONDS = 30
"""For how long a count serves. The next finds what has come with no review, as in a new namespace."""
ROUND_SECONDS = 60

_GATHER_SECONDS = 0.05  # Ended entries wait this long for a write that they can share.
_RETRY_SECONDS = 1
_LONGEST_REST_SECONDS = 1
_BACKOFF_SECONDS = 0.02


@dataclass
class Ask:
    """One request that waits for an answer. Unless it is `binding`, nothing is reserved."""

    review: str
    call: ReserveCall
    entry: Entry
    binding: bool
    answer: asyncio.Future[list[Shortfall]] = field(default_factory=asyncio.Future)

    def tell(self, result: list[Shortfall] | BaseException) -> None:
        if self.answer.done():  # Its review may have run out of time.
            return
        if isinstance(result, BaseException):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)


@dataclass(frozen=True)
class _Recount:
    count: Count
    reach: Reach
    began: float
    ended: set[str]
    """The reviews whose requests had ended by then."""


class Ledger:
    def __init__(self, title: Title, leases: Leases, counter: Counter) -> None:
        self.reach: Reach | None = None
        """That of this worker's last count which the ledger has taken in."""
        self._leases = leases
        self._counter = counter
        self._last = Stored(title)
        self._asks: list[Ask] = []
        self._ended: set[str] = set()
        self._expiry: dict[str, float] = {}
        """By review, for the entries that were last seen."""
        self._lost: dict[str, Entry] = {}
        """The entries of a Lease that somebody has deleted, until they are in the new one."""
        self._counted_at = self._rested_at = -math.inf
        self._woken = asyncio.Event()
        self._random = random.Random()

    async def ask(self, ask: Ask) -> list[Shortfall]:
        self._asks.append(ask)
        self._woken.set()
        return await ask.answer

    def end(self, review: str) -> None:
        """The review's request can store nothing more."""
        self._ended.add(review)
        asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._woken.set)

    def notice(self, sheet: Sheet) -> None:
        """Start the clock of each entry that is new to this worker."""
        expiry = time.monotonic() + admissions.RESERVED_SECONDS
        if sheet.entries and not self._expiry:
            self._woken.set()  # It may be waiting for longer than these last.
        self._expiry |= {review: expiry for review in sheet.entries if review not in self._expiry}

    async def run(self) -> None:
        """Returns when there are no entries, and nothing has been asked for as long as a count serves."""
        while True:
            if not self._asks:
                due = min(self._expiry.values(), default=time.monotonic() + TRUST_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(due - time.monotonic()):
                        await self._woken.wait()
                if not (self._asks or self._expiry or self._woken.is_set()):
                    return
            self._woken.clear()
            self._ended |= {review for review, expiry in self._expiry.items() if expiry <= time.monotonic()}
            if self._asks or self._ended:
                await self._serve(
                    [ask for ask in self._asks if ask.call.population == self._asks[0].call.population]
                )

    async def _serve(self, asks: Sequence[Ask]) -> None:
        """Those that get no answer stay in line for the next round."""
        try:
            async with asyncio.timeout(ROUND_SECONDS):
                await self._round([ask for ask in asks if not ask.answer.done()])
        except Exception as error:
            for ask in asks:
                ask.tell(error)
            self._ended &= self._expiry.keys()  # An entry that was written unawares will expire.
            if self._ended and not asks:
                log.warning("the ledger %s cannot be brought up to date: %s", self._last.title.lease, error)
                await asyncio.sleep(_RETRY_SECONDS)
                self._woken.set()
        self._asks = [ask for ask in self._asks if not ask.answer.done()]

    async def _round(self, asks: Sequence[Ask]) -> None:
        latest = before = await self._read()
        sheet, granted = self._grant(before.without(self._ended), asks, None)
        recount = await self._recount(asks[0].call) if len(granted) < len(asks) else None
        may_write = not asks or bool(self._ended) or any(ask.binding for ask in asks)
        for attempt in itertools.count(1):
            if recount is not None:
                sheet = latest.counted(recount.count, before, recount.ended).without(self._ended)
                sheet, granted = self._grant(sheet, asks, recount, is_exact=attempt == 1)
            elif attempt > 1:
                sheet, granted = self._grant(latest.without(self._ended), asks, None)
            try:
                if may_write and replace(sheet, count="") != replace(self._last.sheet, count=""):
                    self._keep(await self._leases.write(self._last, sheet))
                break
            except Conflict:
                await asyncio.sleep(self._random.uniform(0, _BACKOFF_SECONDS * min(attempt, 10)))
                latest = await self._read()
        if may_write:
            self._lost = {}
            self._ended &= sheet.entries.keys()
            self._expiry = {review: at for review, at in self._expiry.items() if review in sheet.entries}
            if recount is not None and sheet.basis == recount.reach.basis:
                self.reach, self._counted_at = recount.reach, recount.began
        for ask in granted:
            ask.tell([])

    def _grant(
        self, sheet: Sheet, asks: Sequence[Ask], recount: _Recount | None, *, is_exact: bool = False
    ) -> tuple[Sheet, list[Ask]]:
        """The sheet with the entries that fit, and whose they are. Only an exact sheet refuses any."""
        reach, counted_at = (recount.reach, recount.began) if recount else (self.reach, self._counted_at)
        is_recent = recount is not None or time.monotonic() - counted_at < TRUST_SECONDS
        if reach is None or sheet.basis != reach.basis or not is_recent:
            return sheet, []
        granted = []
        for ask in asks:
            if ask.answer.done() or ask.call.population != reach.population:
                continue
            if not reach.includes(ask.entry.namespace):
                if is_exact:
                    ask.tell(DecklogError(f"the reservation does not select namespace {ask.entry.namespace}"))
                continue
            is_our_count = recount is not None and sheet.count == recount.count.id
            entry = ask.entry.after(recount.count) if recount and is_our_count else ask.entry
            # In shadow mode, the request has not waited for its review.
            judged = sheet if entry else sheet.before(ask.entry)
            if not (shortfalls := judged.shortfalls(entry or ask.entry, ask.call.limits)):
                granted.append(ask)
                sheet = sheet.with_entry(ask.review, entry) if entry and ask.binding else sheet
            elif is_exact:
                ask.tell(shortfalls)
        return sheet, granted

    async def _recount(self, call: ReserveCall) -> _Recount:
        """It rests for as long as the last count took, so that refusals cannot flood the API server."""
        await asyncio.sleep(max(self._rested_at - time.monotonic(), 0))
        began, ended = time.monotonic(), set(self._ended)
        try:
            return _Recount(*await self._counter.count(call), began, ended)
        finally:
            self._rested_at = time.monotonic() + min(time.monotonic() - began, _LONGEST_REST_SECONDS)

    async def _read(self) -> Sheet:
        stored = await self._leases.read(self._last.title)
        if stored.uid != self._last.uid:
            self._lost |= {key: replace(entry, covered={}) for key, entry in self._last.sheet.entries.items()}
        self._keep(stored)
        return replace(stored.sheet, entries=self._lost | stored.sheet.entries)

    def _keep(self, stored: Stored) -> None:
        self._last = stored
        self.notice(stored.sheet)
