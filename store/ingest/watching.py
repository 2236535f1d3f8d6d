"""Notes in history which feeds are being watched, so that silence is never taken for an absence of changes.

A feed that nobody wants any more just stops, and EVENTS has no message for that. The active watcher's beats
list the feeds that it runs. A stored feed that they leave out gets a gap, and the others get the time until
which they are known to have been watched.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from decklog.data.streams.events import Feed, Position
from decklog.data.streams.members import Beat, Freshness
from decklog.loop.chores import in_step
from decklog.store.db import schema
from decklog.store.db.database import Database, Transaction
from decklog.store.db.schema import events, feeds
from decklog.store.query import gaps, spans
from decklog.store.query.versions import feed_of

CHECK_SECONDS = 1.0
"""The feeds must stay the same for this long to count, since a watcher starts them one after another."""
_NOTE_SECONDS = 10.0
_UNWATCHED = "the kind was no longer being watched"


async def keep_noting(
    database: Database,
    beats: Callable[[], Iterable[Beat]],
    stored: Callable[[], Position],
    sql: Callable[..., Awaitable[Any]],
) -> None:
    """Run until cancelled. `stored` tells how far EVENTS is stored, and `sql` runs a blocking call."""
    noted, noted_at = None, 0.0
    earlier: tuple[Beat, float] | None = None
    while True:
        await asyncio.sleep(in_step(CHECK_SECONDS))
        beat = next((each for each in beats() if each.freshness is not None and each.position), None)
        # A beat is acted on one check later, by when what the watcher had published is usually stored.
        if beat is not None and earlier is not None and _states(beat) == _states(earlier[0]):
            (said, at), position = earlier, stored()
            assert said.position is not None
            if position.epoch != said.position.epoch or position.sequence < said.position.sequence:
                earlier = earlier if beat.position and beat.position.epoch == said.position.epoch else None
                continue
            if _states(said) != noted or at > noted_at + _NOTE_SECONDS:
                await sql(note, database, said.freshness, at)
                noted, noted_at = _states(said), at
        earlier = None if beat is None else (beat, time.time())


def _states(beat: Beat) -> dict[Feed, bool]:
    return {each.feed: not each.stopped_seconds for each in beat.freshness or ()}


def note(database: Database, running: Sequence[Freshness], at: float) -> None:
    """Store that at this time the watcher ran these feeds, and that all it had published is stored."""
    sound = {each.feed for each in running if not each.stopped_seconds}
    covered = {(each.feed.kind.ref(), each.feed.namespace) for each in running}
    with database.write() as tx:
        rows = {row.id: feed_of(row) for row in tx.rows(feeds.select().filter_by(cluster=tx.cluster))}
        watched = [id_ for id_, feed in rows.items() if feed in sound]
        tx.among(feeds.update().values(watched_at=at), feeds.c.id, watched)
        for id_, feed in rows.items():
            if covered.isdisjoint({(feed.kind.ref(), ""), (feed.kind.ref(), feed.namespace)}):
                gaps.open_in_feed(tx, id_, _UNWATCHED)
        unwatched = schema.gaps.select().filter_by(cluster=tx.cluster, until=None, reason=_UNWATCHED)
        for gap in tx.rows(unwatched.where(schema.gaps.c.feed.in_(watched))):
            _end_without_listing(tx, gap, at)
        _end_replaced(tx, rows, watched, at)


def _end_replaced(tx: Transaction, rows: dict[int, Feed], watched: list[int], at: float) -> None:
    """A feed that has stopped is never listed again. Its gap ends once a whole feed has all its objects."""
    in_gap = gaps.open_feeds(tx)
    whole = {(rows[id_].kind, rows[id_].namespace): id_ for id_ in watched if id_ not in in_gap}
    for stopped in in_gap.intersection(rows).difference(watched):
        if wider := whole.get((rows[stopped].kind, "")):
            position = tx.scalar(sa.select(feeds.c.seen_position).filter_by(id=wider))
            gaps.close_in_feed(tx, stopped, position, at)


def _end_without_listing(tx: Transaction, gap: Any, at: float) -> None:
    """The watch has resumed where it was. No change is missing, but any that it brought has come late."""
    row, before = events.c, spans.last_event_at(tx, gap.since_position or 0)
    late = sa.select(row.position).where(row.id > before, row.feed + 0 == gap.feed)
    late = late.where(row.position > gap.since_position).order_by(row.id.desc()).limit(1)
    if (position := tx.scalar(late)) is None:
        tx.connection.execute(schema.gaps.delete().filter_by(id=gap.id))
    else:
        gaps.close_in_feed(tx, gap.feed, position, at)
