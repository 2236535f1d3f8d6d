"""Works through the backlog: for each object in it, joins the stored requests to the stored events.

An object enters the backlog when a request for it is stored, and when an event of it is. Its authors are then
worked out afresh from all that is stored around that time, so the order of arrival does not matter. An object
leaves the backlog in the transaction that stores its authors, so any process may stop or take over.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Ref
from decklog.data.streams.events import ChangeType
from decklog.loop.chores import in_step
from decklog.store.audit import evidence, matching, storing
from decklog.store.audit.changes import Change, change_of, metadata_in
from decklog.store.audit.coverage import BETWEEN_BATCHES_SECONDS, Coverage
from decklog.store.audit.entries import Request
from decklog.store.audit.evidence import Evidence, Witness
from decklog.store.audit.matching import LAG_LIMIT_SECONDS, LAG_SECONDS, LONGEST_REQUEST_SECONDS, SKEW_SECONDS
from decklog.store.db import audit, contents, schema
from decklog.store.db.audit import Author
from decklog.store.db.database import Database, Transaction
from decklog.store.db.positions import StoredStream
from decklog.store.db.schema import events, object_id
from decklog.store.db.walking import along
from decklog.store.query import gaps, sparse
from decklog.store.query.versions import feed_of, last_event_by

IDLE_SECONDS = 1.0
_STEP_SECONDS = 0.25  # The recorder cannot store while a step holds the cluster's lock.
_PAGE = 1000
_OVERLAP = 50  # So many events at a page's edge only give context, and are judged on the neighbouring page.
_NEW_EVENTS = 5000
_REQUEST_LIMIT = 20_000  # With more than this near one page of events, no author is named.
_WITNESSED = 200  # How many of an object's other requests are weighed as evidence of their log's cluster.
# A new request can change what is known of the events from this long before it.
_REACH_SECONDS = LAG_SECONDS + SKEW_SECONDS

_request = audit.requests.c
_REQUESTS = (
    sa.select(_request.id, _request.log, _request.evidence, audit.logs.c.is_foreign)
    .add_columns(*(_request[name] for name in Request._fields))
    .join(audit.logs, audit.logs.c.id == _request.log)
    .where(_request.target == sa.bindparam("target"))
    .where(_request.completed.between(sa.bindparam("since"), sa.bindparam("done")))
    .where(_request.received <= sa.bindparam("until"))
    .limit(sa.bindparam("limit"))
)
_THAT_ROW = [column == sa.bindparam(f"its_{column.name}") for column in audit.backlog.primary_key]
_DONE = audit.backlog.delete().where(*_THAT_ROW)
_GO_ON = audit.backlog.update().where(*_THAT_ROW)


def catch_up(database: Database) -> Iterator[None]:
    """Join all that waits, one short transaction to an iteration. With no log, it only reads one row."""
    while True:
        with database.read() as tx:
            if (joined := _joined_until(tx)) is None or not (_new_events(tx, joined, 1) or _waiting(tx, 1)):
                return
        with database.write() as tx:
            _Step(tx).run()
        yield


async def keep_up(
    database: Database, sql: Callable[..., Awaitable[Any]], reached: Callable[[], None] = lambda: None
) -> None:
    """Catch up again and again, until cancelled or the database fails.

    `sql` runs a blocking call in a thread, and `reached` is called whenever the database has answered.
    """
    while True:
        steps, more = catch_up(database), True
        while more:
            more = await sql(next, steps, False) is not False
            reached()
            await asyncio.sleep(_STEP_SECONDS if more else in_step(IDLE_SECONDS))


def revisit_listings(database: Database, since: float, until: float) -> None:
    """Have the listed changes joined again whose gaps a log of this period reaches into.

    Their requests may be in another file, which did not cover the whole gap by itself.
    """
    row, end = events.c, until + BETWEEN_BATCHES_SECONDS
    with database.read() as tx:
        missed = gaps.between(tx, since, end, stream=StoredStream.EVENTS)
        last = last_event_by(tx, row.at, max([end, *(gap.until or end for gap in missed)]) + SKEW_SECONDS)
        after = last_event_by(tx, row.at, since - SKEW_SECONDS)
    listed = _named_events(row.listed, row.id <= last).order_by(row.id).limit(_NEW_EVENTS)
    while True:
        with database.read() as tx:
            if not (found := tx.rows(listed.where(tx.owns(events), row.id > after))):
                return
        with database.write() as tx:
            _Step(tx).enqueue_events(found)
        after = found[-1].id


def _joined_until(tx: Transaction) -> int | None:
    joined: int | None = tx.scalar(sa.select(audit.progress.c.event).filter_by(cluster=tx.cluster))
    return joined


def _named_events(*conditions: Any) -> sa.Select[Any]:
    names, feeds = schema.objects.c, schema.feeds.c
    query = sa.select(events.c.id, events.c.at, feeds.api_group, feeds.plural, names.namespace, names.name)
    query = query.join_from(events, schema.objects, names.id == events.c.object)
    return query.join(schema.feeds, feeds.id == events.c.feed).where(*conditions)


def _new_events(tx: Transaction, after: int, limit: int) -> Sequence[Any]:
    return tx.rows(_named_events(events.c.id > after, tx.owns(events)).order_by(events.c.id).limit(limit))


def _waiting(tx: Transaction, limit: int) -> Sequence[Any]:
    return tx.rows(audit.backlog.select().filter_by(cluster=tx.cluster).limit(limit))


class _Step:
    """One transaction's worth of joining."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._feeds = storing.feeds_by_resource(tx)
        self._coverage = Coverage(tx)
        self._pruned = gaps.pruned_until(tx) or 0
        self._whole: dict[int, list[tuple[float, float]]] = {}
        row, object_ = events.c, sa.bindparam("object", type_=sa.BigInteger)
        earlier = sa.select(row.id).where(row.at < sa.bindparam("before"))
        self._last_before = along(tx, earlier, row, object_).limit(1)
        following = sa.select(events).where(row.id >= sa.bindparam("start"))
        self._following = along(tx, following, row, object_, oldest_first=True).limit(_PAGE)

    def run(self) -> None:
        tx, deadline = self._tx, time.monotonic() + _STEP_SECONDS
        if new := _new_events(tx, _joined_until(tx) or 0, _NEW_EVENTS):
            self.enqueue_events(new)
            tx.connection.execute(
                audit.progress.update().filter_by(cluster=tx.cluster).values(event=new[-1].id)
            )
        weighed: dict[int, tuple[Any, Evidence]] = {}
        for waiting in _waiting(tx, _PAGE):
            key = {f"its_{column.name}": waiting._mapping[column] for column in audit.backlog.primary_key}
            feeds = self._feeds.get((waiting.api_group, waiting.resource), [])
            feeds = [feed for feed in feeds if feed.namespace in ("", waiting.namespace)]
            if feeds and waiting.name and (rest := self._join(waiting, feeds, weighed)):
                tx.connection.execute(_GO_ON, key | rest)
            else:
                tx.connection.execute(_DONE, key)
            if feeds and not waiting.name:
                self._enqueue_collection(waiting, feeds)
                break  # The rows at hand may be out of date now.
            if time.monotonic() > deadline:
                break
        evidence.note(tx, list(weighed.values()))

    def enqueue_events(self, rows: Sequence[Any]) -> None:
        """Only objects that some request may be for. Others come in with their first request."""
        tx = self._tx
        targets = {
            row: [
                storing.target_id(tx.cluster, row.api_group, row.namespace, name) for name in (row.name, "")
            ]
            for row in rows
        }
        asked = sa.select(_request.target).distinct()
        known = {
            id_ for (id_,) in tx.among(asked, _request.target, {t for both in targets.values() for t in both})
        }
        storing.enqueue(
            tx, ((tuple(row[2:]), row.at, row.at) for row in rows if not known.isdisjoint(targets[row]))
        )

    def _enqueue_collection(self, waiting: Any, feeds: list[Any]) -> None:
        """A request that names no object may have created, marked or deleted any of the namespace's."""
        tx, row = self._tx, events.c
        last = last_event_by(tx, row.at, waiting.until + LAG_LIMIT_SECONDS)
        near = row.at.between(waiting.since - SKEW_SECONDS, waiting.until + LAG_LIMIT_SECONDS)
        query = _named_events(row.feed.in_([feed.id for feed in feeds]), near)
        query = (
            query.where(schema.objects.c.namespace == waiting.namespace).order_by(row.id).limit(_NEW_EVENTS)
        )
        after = last_event_by(tx, row.at, waiting.since - SKEW_SECONDS)
        while found := tx.rows(query.where(row.id > after, row.id <= last)):
            storing.enqueue(tx, ((tuple(each[2:]), each.at, each.at) for each in found))
            after = found[-1].id

    def _join(
        self, waiting: Any, feeds: list[Any], weighed: dict[int, tuple[Any, Evidence]]
    ) -> dict[str, Any]:
        """Judge a page of one object's events. If more remain, returns where the backlog has to go on."""
        tx = self._tx
        ours = {
            "object": object_id(
                tx.cluster, Ref(waiting.api_group, feeds[0].kind, waiting.namespace, waiting.name)
            )
        }
        since, end = waiting.since - _REACH_SECONDS, waiting.until + LAG_LIMIT_SECONDS
        start = waiting.after_event or tx.connection.scalar(
            self._last_before, ours | {"before": since - _REACH_SECONDS}
        )
        page = tx.connection.execute(self._following, ours | {"start": start or 0}).all()
        # The first event after the period is judged too: a listing may reveal a change much later.
        last = next((index for index, row in enumerate(page) if row.at > end), len(page))
        is_cut = len(page) == _PAGE and last >= _PAGE - _OVERLAP
        first = _OVERLAP if waiting.after_event else 0
        judged = [row for row in page[first : _PAGE - _OVERLAP if is_cut else last + 1] if row.at >= since]
        page = page[: last + _OVERLAP]
        until = judged[-1].at if is_cut and judged else waiting.until
        in_feeds = _changes(tx, page, {feed.id: feed_of(feed).form for feed in feeds})
        # The first event is there only as the version before the second.
        chains = [[change for change in listed if change.id != start] for listed in in_feeds]
        resources = {name for feed in feeds for name in (feed.plural, *feed.names.split())}
        rows = [row for row in self._candidates(waiting, [*chain(*chains)]) if row.resource in resources]
        requests = [Request(*row[4:]) for row in rows if not row.is_foreign]
        self._store_authors(judged, self._authors(chains, feeds[0].kind, requests))

        rows += self._requests(waiting, waiting.name, [(since, until)], _WITNESSED)
        named = [(row, Request(*row[4:])) for row in rows if row.name and row.resource in resources]
        whole = [period for feed in feeds for period in self._whole_periods(feed)]
        witness = Witness([*chain(*in_feeds)], evidence.known_reconciles(tx, [r for _, r in named]), whole)
        for row, request in named:
            weight = witness.weigh(request)
            # Outside the period, the events at hand can confirm a request but not contradict it.
            if weight != row.evidence and (weight > 0 or since <= request.completed <= until):
                weighed[row.id] = row, weight
        if not is_cut:
            return {}
        return {"since": max(waiting.since, page[-_OVERLAP].at), "after_event": page[-2 * _OVERLAP].id}

    def _authors(self, chains: list[list[Change]], kind: str, requests: list[Request]) -> dict[int, Author]:
        found = {id_: author for each in chains for id_, author in matching.authors(each, requests).items()}
        # The version with which an object left a filter is not stored, so no request can be held against it.
        fitted = [each for each in chain(*chains) if each.id in found and each.type is not ChangeType.LEFT]
        times = sorted(request.completed for request in requests)
        return {each.id: found[each.id] for each in fitted if self._coverage.includes(each, kind, times)}

    def _store_authors(self, judged: list[Any], found: dict[int, Author]) -> None:
        kept = [row for row in judged if row.id in found and row.at > self._pruned]
        self._tx.among(audit.authors.delete(), audit.authors.c.event, [row.id for row in judged])
        rows = [(row.id, self._tx.cluster, row.at, *msgspec.structs.astuple(found[row.id])) for row in kept]
        self._tx.append(audit.authors, rows)

    def _requests(self, waiting: Any, name: str, periods: list[tuple[float, float]], limit: int) -> list[Any]:
        """Up to `limit` of the requests with this name that were under way in some of these periods."""
        target = storing.target_id(self._tx.cluster, waiting.api_group, waiting.namespace, name)
        found: dict[int, Any] = {}
        for start, end in _merged(periods):
            bounds = {"since": start, "until": end, "done": end + LONGEST_REQUEST_SECONDS}
            asked = bounds | {"target": target, "limit": limit - len(found)}
            found |= {row.id: row for row in self._tx.connection.execute(_REQUESTS, asked)}
        return list(found.values())

    def _candidates(self, waiting: Any, changes: list[Change]) -> list[Any]:
        """The requests that may fit the changes; none if there are too many to consider them all."""
        # Only a creation with a generated name, or a deletion, can be the work of a request without a name.
        nameless = [
            c
            for c in changes
            if (c.is_generated if c.type is ChangeType.ADDED else c.type is ChangeType.DELETED)
            or c.marked
            or c.was_terminating
        ]
        found = [
            row
            for name, some in ((waiting.name, changes), ("", nameless))
            for row in self._requests(waiting, name, [*map(matching.period, some)], _REQUEST_LIMIT)
        ]
        return found if len(found) < _REQUEST_LIMIT else []

    def _whole_periods(self, feed: Any) -> list[tuple[float, float]]:
        """The periods in which the feed has missed no change, as far as history is stored."""
        if feed.filter:
            return []
        if feed.id not in self._whole:
            gap = schema.gaps.c
            query = sa.select(gap.since, gap.until).filter_by(
                cluster=feed.cluster, stream=StoredStream.EVENTS.value
            )
            holes = self._tx.rows(query.where(gap.feed.is_(None) | (gap.feed == feed.id)))
            # A request for an object that history lacks says nothing against a log while the feed is sparse.
            in_part = sa.select(sparse.period.since, sparse.period.until).filter_by(feed=feed.id)
            holes = [*holes, *self._tx.rows(in_part)]
            end = max(feed.seen_at or 0, feed.watched_at or 0)
            start, periods = max(feed.listed_at or end, self._pruned), []
            for since, until in _merged(
                [((since or 0) - SKEW_SECONDS, until or end) for since, until in holes]
            ):
                periods.append((start, min(since, end)))
                start = max(start, until)
            self._whole[feed.id] = [*periods, (start, end)]
        return self._whole[feed.id]


def _changes(tx: Transaction, page: Sequence[Any], versions: dict[int, Hashable]) -> list[list[Change]]:
    """For each form in which the object is watched. `versions` has that of each feed."""
    latest: dict[Hashable, Any] = {}
    changes = defaultdict(list)
    stored = contents.load_lazily(tx, [row.digest.hex() for row in page])
    for row in page:
        read = stored.get(row.digest.hex())
        metadata, version = metadata_in(read() if read else None), versions.get(row.feed)
        changes[version].append(change_of(row, metadata, latest.get(version)))
        latest[version] = row, metadata
    return list(changes.values())


def _merged(periods: list[tuple[float, float]]) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
    for start, end in sorted(periods):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
