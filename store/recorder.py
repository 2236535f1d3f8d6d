"""The recorder: it copies EVENTS and HISTORY into SQL, then trims the streams and applies retention.

It works in rounds. Each stream is read into an inbox (`ingest.inbox`). Once a round, the waiting events are
stored in one transaction, and then the waiting intents and records in another (`ingest.batches`). A record
names the objects that it read by digest, so it stays in its inbox until the events that carry them are
stored.

The recorder's only lasting state is each stream's position, which moves in the same transaction as the rows.
After any failure it starts again from there, so nothing is stored twice, and an outage of the database loses
nothing until the streams fill. Several recorders may run. One that finds the position moved by another stands
by until the position stops moving.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client import Counter, Gauge

from decklog.bus import Bus, BusError, Delivery
from decklog.bus.membership import Membership
from decklog.bus.witnesses import witnesses
from decklog.data.streams.events import Position
from decklog.data.streams.members import BeatContent, Kept
from decklog.data.streams.records import Record
from decklog.errors import DecklogError
from decklog.service.health import Health
from decklog.service.racing import until_one_ends
from decklog.store.audit import joining
from decklog.store.db import positions
from decklog.store.db.database import Database
from decklog.store.db.errors import DatabaseUnavailable, PositionMoved, QueryTimeout
from decklog.store.db.identity import Unrecognised, tie
from decklog.store.db.positions import StoredStream
from decklog.store.ingest import batches, kept, watching
from decklog.store.ingest.choosing import Chooser
from decklog.store.ingest.inbox import Inbox, Rounds
from decklog.store.retention import trimming
from decklog.store.retention.clock import AgeClock
from decklog.store.retention.pruning import DEFAULT_AGE, Meter, Retention, prune
from decklog.store.traces import start_exporting

if TYPE_CHECKING:
    from decklog.store.traces.exporting import Exporter

log = logging.getLogger("decklog.recorder")

ROUND_SECONDS = 0.4
"""How often the streams are read and stored. In between, the recorder leaves the CPU to the workers."""
RETRY_SECONDS = 1.0
STANDBY_SECONDS = 2.0
TRIM_SECONDS = 5.0
PRUNE_SECONDS = 600.0
DRAIN_SECONDS = 3.0
SLOW_CALL_SECONDS = 15.0
"""While a database call takes longer, this is how often the recorder asks whether its server was replaced."""
RECOGNISE_ATTEMPTS = 5

_STORED = Counter("decklog_recorder_messages", "Stream messages stored", ["stream"])
_GAPS = Counter("decklog_recorder_gaps", "Times that messages were lost or could not be stored", ["stream"])
_BEHIND = Gauge("decklog_recorder_backlog_messages", "Stream messages not stored yet", ["stream"])

_T = TypeVar("_T")


async def run_recorder(bus: Bus, database_url: str, retention: Retention, health: Health) -> None:
    """Record until cancelled, then store what the streams still hold, for up to DRAIN_SECONDS.

    Raises DecklogError when the database cannot be used at the start, or belongs to another cluster.
    """
    health.waiting("recorder", "opening the database")
    recorder = _Recorder(bus, Database(database_url, bus.cluster), retention, health)
    try:
        await recorder.sql(recorder.database.prepare)
        recorder.traces = start_exporting(recorder.database)
        log.info("recording to %s; %s", recorder.database, retention)
        await until_one_ends(recorder.run(), recorder.membership.run())
    except asyncio.CancelledError:
        with suppress(DecklogError):
            await until_one_ends(recorder.follow(drain=True), asyncio.sleep(DRAIN_SECONDS))
        raise
    finally:
        await recorder.close()


class _Recorder:
    def __init__(self, bus: Bus, database: Database, retention: Retention, health: Health) -> None:
        self.database = database
        self.traces: Exporter | None = None
        self._bus = bus
        self._retention = retention
        self._health = health
        # With a single thread, SQL calls run in order even when the task that made one was cancelled.
        self._thread = ThreadPoolExecutor(1, "decklog-recorder")
        self._checkpoints = {stream: trimming.Checkpoints() for stream in StoredStream}
        self._trimmable = dict.fromkeys(StoredStream, Position())  # How far each is stored and old enough.
        self.membership = Membership(bus, "recorder", self._describe)
        self._events: Inbox | None = None  # Its position is in our beats, unless we stand by.
        self._kept: Kept | None = None  # What the database has, which our beats tell the workers.
        self._chooser = Chooser(Position())
        self._lost_before: Position | None = None  # Where the latest gap in EVENTS ends.
        self._tied = False  # Whether the database is known to hold the history of the streams' cluster.
        self._repeated_until = 0.0  # Messages of EVENTS up to this time are stored already.
        self._clock = AgeClock(database, retention.age or DEFAULT_AGE)
        self._next_prune = time.monotonic() + min(PRUNE_SECONDS, 10)

    def _describe(self) -> BeatContent:
        """Tell the watcher how far EVENTS is stored, and after a gap ask it to list every feed again.

        Workers still cache the versions that the gap swallowed, and only a new listing makes events of them.
        """
        position = self._events.stored if self._events else None
        relist = []
        if self._lost_before is not None:
            feeds = {feed for beat in self.membership.alive() for feed in beat.feeds}
            relist = [(feed, self._lost_before) for feed in feeds]
        return BeatContent(position=position, relist=relist, kept=self._kept)

    async def sql(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Run a blocking database call in the recorder's thread."""
        result = asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)
        try:
            while not (await asyncio.wait([result], timeout=SLOW_CALL_SECONDS))[0]:
                await self._check_server()
            self._health.ok("database", recovered=False)
            return result.result()
        finally:
            if not result.cancel():
                result.exception()  # Or asyncio would log that nobody has looked at it.

    async def _check_server(self) -> None:
        try:
            await asyncio.to_thread(self.database.leave_lost_server)
        except DecklogError as error:
            self._health.problem("database", str(error))

    async def _query(self, call: Callable[..., _T], *arguments: Any) -> _T:
        def read() -> _T:
            with self.database.read() as tx:
                return call(tx, *arguments)

        return await self.sql(read)

    async def close(self) -> None:
        if self.traces is not None:
            await asyncio.to_thread(self.traces.close)
        closed = asyncio.wrap_future(self._thread.submit(self.database.close))
        self._thread.shutdown(wait=False)
        await asyncio.wait([closed], timeout=DRAIN_SECONDS)

    async def run(self) -> None:
        """Record until cancelled. After a failure that may mend, start again from the stored positions."""
        while True:
            try:
                try:
                    await self.follow()
                except PositionMoved:
                    await self._stand_by()
            except (DatabaseUnavailable, QueryTimeout, BusError) as error:
                self._health.problem("recorder", str(error))
                await asyncio.sleep(RETRY_SECONDS)

    async def _positions(self) -> list[Position]:
        return await self._query(lambda tx: [positions.stored(tx, stream) for stream in StoredStream])

    async def _stand_by(self) -> None:
        """Wait until the other recorder has stored nothing for a while."""
        log.debug("another recorder is at work; standing by")
        self._health.ok("recorder")
        self._events = self._kept = None
        while True:
            before = await self._positions()
            await asyncio.sleep(STANDBY_SECONDS)
            if await self._positions() == before:
                return

    async def follow(self, *, drain: bool = False) -> None:
        """Store from the database's position until something fails, or with `drain` until caught up."""
        await self.sql(self.database.prepare)  # It may have been replaced while it was away.
        if not (drain or self._clock.has_been_read):
            await self.sql(self._clock.read)
        self._tied = False
        rounds = Rounds(ROUND_SECONDS / 10 if drain else ROUND_SECONDS)
        events_at, history_at = await self._positions()
        self._events = events = Inbox(StoredStream.EVENTS, self._bus.events, events_at, rounds)
        history = Inbox(StoredStream.HISTORY, self._bus.history, history_at, rounds)
        self._chooser = Chooser(events_at)
        await self._find_repeats(events)
        ends = []  # The streams that hold something to store, each with where it ends now.
        for inbox in (events, history):
            self._checkpoints[inbox.name].note(inbox.stored)
            state = await inbox.stream.state()
            inbox.unread = state.behind(inbox.stored)
            if state.last and state.tail != inbox.stored:
                ends.append((inbox, state.tail))
        if not ends:  # With something to store, only a successful write shows that all is well.
            self._health.ok("recorder")

        async def store() -> None:
            while not drain or not all(_reached(inbox.stored, end) for inbox, end in ends):
                await rounds.wait_to_store()
                rounds.adapt(history.deliveries)
                beats = self.membership.alive()
                self._chooser.hear(beats, (e for each in history.deliveries for e in each.value or ()))
                ready = self._chooser.ready(events.deliveries, () if drain or events.is_full else beats)
                await self._store(events, ready, history_is_behind=history.lags(events))
                await self._store(history, await self._storable(history, events))
                self._kept = await self._query(kept.read)
                if events.deliveries or history.deliveries:
                    rounds.arrived.set()

        chores = (
            [] if drain else [self._trim(events, history), self._prune(history), self._note_feeds(events)]
        )
        if not drain:
            chores.append(joining.keep_up(self.database, self.sql))
        await until_one_ends(store(), events.fill(), history.fill(), *chores)

    async def _note_feeds(self, events: Inbox) -> None:
        await watching.keep_noting(self.database, self.membership.alive, lambda: events.stored, self.sql)

    @staticmethod
    def _ready(history: Inbox, stored: Position, tail: Position | None = None) -> int:
        """Count the deliveries at the front of the HISTORY inbox that wait for no event.

        EVENTS is stored up to `stored`. With `tail`, the stream's present end, a record does not wait for a
        position that the stream no longer has.
        """
        for count, delivery in enumerate(history.deliveries):
            for entry in delivery.value or ():
                if not isinstance(entry, Record) or not entry.position.sequence:
                    continue
                if not _reached(stored, entry.position) and (tail is None or _reached(tail, entry.position)):
                    return count
        return len(history.deliveries)

    async def _storable(self, history: Inbox, events: Inbox) -> int:
        """How many of the waiting HISTORY deliveries may be stored now."""
        waiting = len(history.deliveries)
        if (ready := self._ready(history, events.stored)) or not waiting:
            return ready
        # The first record waits for events that a wipe may have taken for good, and the stream's end tells
        # whether it has. Records that arrive while we ask may need events beyond that end, so they wait.
        tail = (await events.stream.state()).tail
        return min(waiting, self._ready(history, events.stored, tail))

    async def _store(self, inbox: Inbox, count: int, *, history_is_behind: bool = False) -> None:
        """Store up to `count` of an inbox's deliveries in one transaction, and any gap before them."""
        if not (deliveries := inbox.take(count)):
            return
        first, last = deliveries[0], deliveries[-1]
        if first.gap or not self._tied:  # After a wipe, the streams may follow another cluster.
            uid = await self._bus.cluster_uid()
            if uid is not None:
                await self._tie(uid)
            self._tied = uid is not None
        if first.gap:
            await self._skip(inbox, first)
        carrying = [delivery for delivery in deliveries if delivery.value is not None]
        stretch = (self.database, inbox.stored, last.position)
        if inbox.name is StoredStream.EVENTS:
            self._chooser.position = Position(last.position.epoch, inbox.stored.sequence)
            new: Any = [(d.position.sequence, d.value) for d in carrying if d.time > self._repeated_until]
            rejected = await self.sql(batches.store_events, *stretch, new, history_is_behind, self._chooser)
            self._chooser.position = last.position
        else:
            entries = [entry for delivery in carrying for entry in delivery.value or ()]
            rejected = await self.sql(batches.store_history, *stretch, entries, last.pending, self._chooser)
            if self.traces is not None:
                self.traces.submit([e for e in entries if not (isinstance(e, Record) and e.supplement)])
        if rejected:
            log.warning(
                "%d entries of %s could not be stored; history shows a gap", rejected, inbox.name.name
            )
        inbox.stored = last.position
        if carrying:  # Trimming stops only at a value, so that one sent in parts never loses its first parts.
            inbox.stored_time = carrying[-1].time
            self._checkpoints[inbox.name].note(carrying[-1].position, inbox.stored_time)
        self._health.ok("recorder")
        _GAPS.labels(inbox.name).inc(rejected)
        _STORED.labels(inbox.name).inc(len(deliveries))
        _BEHIND.labels(inbox.name).set(last.pending)

    async def _tie(self, identity: str) -> None:
        """Check that the database holds the history of the cluster with this identity, or raise.

        When the two identities share no mark, an object that both the streams and the database know decides.
        The listing that has such an object may still be on its way, so this tries a few times.
        """
        known = None
        for _ in range(RECOGNISE_ATTEMPTS):
            with suppress(Unrecognised):
                return await self.sql(tie, self.database, identity, known)
            await asyncio.sleep(RETRY_SECONDS)
            known = await witnesses(self._bus, recorded=True) or await witnesses(self._bus)
        await self.sql(tie, self.database, identity, known)

    async def _skip(self, inbox: Inbox, delivery: Delivery[Any]) -> None:
        """Move the stored position past the gap that comes before a delivery, and note the gap in history."""
        # A delivery's own value is still to be stored, so the position moves to just before it.
        to = Position(delivery.position.epoch, delivery.position.sequence - (delivery.value is not None))
        fell_back = to.epoch == inbox.stored.epoch and to.sequence < inbox.stored.sequence
        if fell_back:  # Its sequences will be used again, for messages that are not stored yet.
            self._checkpoints[inbox.name], self._trimmable[inbox.name] = trimming.Checkpoints(), Position()
        await self.sql(batches.skip, self.database, inbox.name, inbox.stored, to, delivery.gap)
        if fell_back and inbox.name is StoredStream.EVENTS:
            await self._find_repeats(inbox)
        log.warning("history has a gap in %s: %s", inbox.name.name, delivery.gap)
        _GAPS.labels(inbox.name).inc()
        if inbox.name is StoredStream.EVENTS:
            self._lost_before, self._chooser = to, Chooser(to)
            self.membership.announce()
        inbox.stored = to

    async def _find_repeats(self, events: Inbox) -> None:
        """Work out up to which time the messages of EVENTS are repeats of what is stored already.

        A stream that has lost its newest messages is read again from its start. Records are recognised by
        their ids, but events have only their time. The time at which NATS stored our last event is exact. A
        recorder that has stored none yet has to go by when the database's position last moved.
        """
        self._repeated_until = events.stored_time or await self._query(positions.fell_back_at, events.name)

    async def _trim(self, *inboxes: Inbox) -> None:
        """Keep deleting from the streams what is stored and old enough, as `retention.trimming` decides."""
        while True:
            await asyncio.sleep(TRIM_SECONDS)
            for inbox in inboxes:
                # Read afresh, since the database may have been restored to an earlier state.
                stored = await self._query(positions.stored, inbox.name)
                starts = (
                    await self._query(positions.listing_starts) if inbox.name is StoredStream.EVENTS else None
                )
                state = await inbox.stream.state()
                if stored.epoch != state.epoch:
                    continue
                _BEHIND.labels(inbox.name).set(max(0, state.last - stored.sequence))
                crowded = starts is not None and state.bytes > state.max_bytes // 2
                keep = trimming.CROWDED_KEEP_SECONDS if crowded else trimming.KEEP_SECONDS
                if aged := self._checkpoints[inbox.name].older_than(keep, stored):
                    self._trimmable[inbox.name] = Position(stored.epoch, aged)
                old = self._trimmable[inbox.name]
                through = min(old.sequence, stored.sequence) if old.epoch == stored.epoch else 0
                if starts is not None:
                    through = min(through, trimming.events_limit(state, starts))
                if state.first <= through and stored.sequence <= state.last:
                    await inbox.stream.trim(through)

    async def _prune(self, history: Inbox) -> None:
        """Keep applying retention to the database, in short steps between which storing goes on."""
        meter = Meter()
        while True:
            await asyncio.sleep(self._next_prune - time.monotonic())
            # Records that are still in the stream may name old versions. So while the recorder is behind,
            # ages are counted from the last record that it has stored, and not from now.
            caught_up = (state := await history.stream.state()).tail == history.stored or not state.last
            now = time.time() if caught_up else history.stored_time
            self._next_prune = time.monotonic() + (PRUNE_SECONDS if now else RETRY_SECONDS)
            if now is not None:
                trusted = await self.sql(self._clock.read)
                steps = prune(self.database, self._retention, min(now, time.time()), meter, trusted=trusted)
                while await self.sql(next, steps, False) is not False:
                    self._kept = await self._query(kept.read)


def _reached(position: Position, target: Position) -> bool:
    return position.epoch == target.epoch and position.sequence >= target.sequence
