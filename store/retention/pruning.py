"""Removes a cluster's oldest history from the database, by age and by size.

Either limit gives a time, the *cut*, and what happened before it is deleted. Two things stay: the version
that each object had at the cut, and all content that a remaining row names.

Reconciles, with all that they read and wrote, have a share of the size limit to themselves. While they are
within it, a cut by size takes only events and audited requests, so no churn can evict a reconcile.

The work comes in short transactions, between which the recorder goes on storing. Stopping after any of them
leaves history whole.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from decklog.data.streams.events import ENDINGS
from decklog.store.audit import forgetting
from decklog.store.db import audit, schema
from decklog.store.db.database import Database, Transaction
from decklog.store.db.positions import StoredStream
from decklog.store.db.schema import clusters, events, feeds, objects, reconciles, writes
from decklog.store.ingest.tallies import Tallies
from decklog.store.query import gaps, spans, sparse
from decklog.store.query.versions import feeds_by_id, last_event_by, same_version
from decklog.store.retention import marking

DEFAULT_AGE = timedelta(days=14)
YOUNGEST = timedelta(minutes=10)
"""Nothing younger is removed: a reconcile that is still running may have read it."""
RECONCILES_SHARE = 0.7
"""Of the size limit."""

_NO_KEY = 2**63 - 1
# A cut reads all that is kept, so it should be rare and remove enough to last a while. History may pass its
# age, and reconciles their share, by this much first. Events are cut to this share of the room that is left.
_SLACK = 0.05
_SIZE_TARGET = 0.8
_SIZE_ROUNDS = 3
# Bytes per row beside its blob, indexes included, as (SQLite, PostgreSQL).
_ROW_BYTES = {
    reconciles: (245, 400),
    events: (112, 215),
    writes: (80, 190),
    schema.contents: (65, 160),
    schema.packs: (300, 250),
    schema.packed_contents: (17, 85),
    schema.key_totals: (75, 190),
    schema.spans: (60, 190),
    objects: (115, 220),
    schema.quota_usage: (130, 220),
    audit.requests: (380, 560),
    audit.authors: (150, 220),
}


@dataclass(frozen=True, kw_only=True)
class Retention:
    """None means no limit."""

    age: timedelta | None = DEFAULT_AGE
    size_bytes: int | None = 5_000_000_000

    def __str__(self) -> str:
        age = "with no age limit" if self.age is None else f"for {self.age}".removesuffix(", 0:00:00")
        size = "with no size limit" if self.size_bytes is None else f"up to {self.size_bytes / 1e9:g} GB"
        return f"history is kept {age}, {size}"


def size_on_disk(tx: Transaction) -> int:
    """The bytes of the whole database, other clusters and free space included."""
    pages = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return int(tx.scalar(sa.text(pages if tx.is_sqlite else "SELECT pg_database_size(current_database())")))


class Meter:
    """Estimates how many bytes the cluster's rows take.

    The size of the database cannot tell, because its files do not shrink and other clusters may share them.
    Each reading only adds the rows that are new since the last one, so it is too high after rows were
    deleted, until `reset`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._bytes = Counter[sa.Table]()
        self._last_keys: dict[sa.Table, int] = {}

    @property
    def has_read(self) -> bool:
        return bool(self._last_keys)

    def size(self, tx: Transaction) -> int:
        each = {table: overheads[0 if tx.is_sqlite else 1] for table, overheads in _ROW_BYTES.items()}
        pack, totals = schema.packs.c, schema.controller_totals
        beside = {
            reconciles: sa.func.length(reconciles.c.record) + reconciles.c.writes * each[writes],
            schema.contents: sa.func.length(schema.contents.c.body),
            schema.packs: sa.func.length(pack.body) + pack.contents * each[schema.packed_contents],
        }
        for table in (*beside, events, schema.quota_usage, audit.requests, audit.authors):
            (key,) = table.primary_key
            query = sa.select(sa.func.count(), sa.func.sum(beside.get(table, 0)), sa.func.max(key))
            count, more, last = tx.first(query.where(key > self._last_keys.get(table, 0), tx.owns(table)))
            if count:
                self._bytes[table] += count * each[table] + int(more)
                self._last_keys[table] = last
        # The ids of `objects` are hashes, so new rows cannot be told from old ones, and all are counted.
        names: int = tx.scalar(sa.select(sa.func.count()).where(objects.c.cluster == tx.cluster))
        keys = sa.select(sa.func.count()).join_from(
            totals, schema.key_totals, totals.c.id == schema.key_totals.c.controller
        )
        self._bytes[schema.key_totals] = (
            tx.scalar(keys.where(totals.c.cluster == tx.cluster)) * each[schema.key_totals]
        )
        spanned: int = tx.scalar(sa.select(sa.func.count()).where(schema.spans.c.cluster == tx.cluster))
        return self._bytes.total() + names * each[objects] + spanned * each[schema.spans]

    def of_reconciles(self, tx: Transaction, rows: Counter[sa.Table], body_bytes: int) -> int:
        """The part of the last reading that reconciles take, given what `marking.named_by_records` found."""
        named = sum(count * _ROW_BYTES[table][0 if tx.is_sqlite else 1] for table, count in rows.items())
        own = sum(self._bytes[table] for table in (reconciles, schema.key_totals, schema.quota_usage))
        return own + named + body_bytes


def prune(
    database: Database,
    retention: Retention,
    now: float,
    meter: Meter | None = None,
    *,
    trusted: float = math.inf,
) -> Iterator[None]:
    """Apply the limits, one step per iteration. Call it only while HISTORY is stored up to `now`.

    With the meter of an earlier call, finding that history is within its size takes only the new rows.
    Ages are counted from `trusted` if that is earlier than `now`: `retention.clock` says why it can be.
    """
    meter = meter or Meter()
    latest = now - YOUNGEST.total_seconds()
    yield from forgetting.forget_unrecorded(database)
    if retention.age is not None:
        age, aged_to = retention.age.total_seconds(), min(now, trusted)
        with database.read() as tx:
            oldest = _oldest(tx, [_reconcile_times(tx), *_change_times(tx)])
        if oldest is not None and oldest < aged_to - age * (1 + _SLACK):
            meter.reset()
            yield from _cut(database, min(aged_to - age, latest), young_until=now)
    for _ in range(_SIZE_ROUNDS if retention.size_bytes is not None else 0):
        limit = retention.size_bytes or 0
        with database.read() as tx:
            if (used := _size_if_over(tx, limit, meter)) is None:
                return
        named = yield from marking.named_by_records(database)
        with database.read() as tx:
            reconciled, budget = meter.of_reconciles(tx, *named), RECONCILES_SHARE * limit
            if over_budget := reconciled > budget * (1 + _SLACK):
                cutoff = _cutoff(tx, [_reconcile_times(tx)], budget / reconciled)
            else:
                cutoff = _cutoff(
                    tx, _change_times(tx), _SIZE_TARGET * (limit - reconciled) / (used - reconciled)
                )
        if cutoff is None:
            return
        meter.reset()
        yield from _cut(database, min(cutoff, latest), reconciles_too=over_budget)
        if cutoff >= latest:
            return


def _reconcile_times(tx: Transaction) -> sa.Select[Any]:
    """A query for the times of the reconciles since their last cut."""
    started, since = reconciles.c.started, gaps.pruned_until(tx, StoredStream.HISTORY) or 0
    return sa.select(started.label("at")).where(reconciles.c.cluster == tx.cluster, started > since)


def _change_times(tx: Transaction) -> list[sa.Select[Any]]:
    """Likewise for events, and for audited requests."""
    since = gaps.pruned_until(tx) or 0
    ours = [feed for (feed,) in tx.rows(sa.select(feeds.c.id).filter_by(cluster=tx.cluster))]
    completed = audit.requests.c.completed
    requests = sa.select(completed.label("at")).where(
        audit.requests.c.cluster == tx.cluster, completed > since
    )
    return [sa.select(events.c.at).where(events.c.feed.in_(ours), events.c.at > since), requests]


def _oldest(tx: Transaction, times: list[sa.Select[Any]]) -> float | None:
    firsts = (tx.scalar(query.order_by("at").limit(1)) for query in times)
    return min((at for at in firsts if at is not None), default=None)


def _size_if_over(tx: Transaction, limit: int, meter: Meter) -> int | None:
    # Measuring the whole database is free, and it usually settles the matter.
    free = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    if size_on_disk(tx) - (tx.scalar(sa.text(free)) if tx.is_sqlite else 0) <= limit:
        return None
    if meter.has_read and meter.size(tx) <= limit:
        return None
    meter.reset()  # Nothing is removed on a reading that may be too high.
    return used if (used := meter.size(tx)) > limit else None


def _cutoff(tx: Transaction, times: list[sa.Select[Any]], staying: float) -> float | None:
    """The time at which to cut these rows so that this share of them stays. None if there are none."""
    rows = sum(tx.scalar(query.with_only_columns(sa.func.count())) for query in times)
    excess = int(rows * (1 - staying))
    cutoff: float | None = tx.scalar(sa.union_all(*times).order_by("at").offset(excess).limit(1))
    return cutoff


def _first_young(
    tx: Transaction, key: sa.Column[int], at: sa.Column[float], after: float, until: float
) -> int:
    """The key of the first row stored whose time lies in this range, or one above all keys."""
    if until <= after:
        return _NO_KEY
    query = sa.select(key).where(tx.owns(key.table), at > after, at <= until).order_by(key).limit(1)
    return int(tx.scalar(query) or _NO_KEY)


def _cut(
    database: Database, cutoff: float, young_until: float = 0, *, reconciles_too: bool = True
) -> Iterator[None]:
    """Delete what came before this time. The cut is noted first, so that queries know what is missing.

    With `young_until`, whatever was stored after a row from between the two times stays. If it looks older,
    then the watcher or worker that dated it had a clock that was behind.
    """
    with database.write() as tx:
        times = _change_times(tx) + ([_reconcile_times(tx)] if reconciles_too else [])
        if (oldest := _oldest(tx, times)) is None or oldest > cutoff:
            return
        young_reconcile = _first_young(tx, reconciles.c.serial, reconciles.c.started, cutoff, young_until)
        young_event = _first_young(tx, events.c.id, events.c.at, cutoff, young_until)
        if (last_event := last_event_by(tx, events.c.at, cutoff)) > young_event:
            earlier = sa.select(events.c.id).where(tx.owns(events), events.c.id < young_event)
            last_event = (
                tx.scalar(earlier.where(events.c.at <= cutoff).order_by(events.c.id.desc()).limit(1)) or 0
            )
        position = (
            tx.scalar(sa.select(events.c.position).filter_by(id=last_event)) or clusters.c.pruned_position
        )
        horizon = clusters.update().filter_by(name=tx.cluster)
        if cutoff > (gaps.pruned_until(tx) or 0):
            tx.connection.execute(horizon.values(pruned_until=cutoff, pruned_position=position))
        ended = [
            (
                schema.gaps,
                (schema.gaps.c.until < cutoff) & (schema.gaps.c.stream == StoredStream.EVENTS.value),
            ),
            (schema.sparse_periods, schema.sparse_periods.c.until < cutoff),
        ]
        if reconciles_too:
            if cutoff > (gaps.pruned_until(tx, StoredStream.HISTORY) or 0):
                tx.connection.execute(horizon.values(reconciles_pruned_until=cutoff))
            ended += [
                (schema.activity, schema.activity.c.minute < cutoff // 60),
                (schema.gaps, schema.gaps.c.until < cutoff),
                (schema.quota_tenants, schema.quota_tenants.c.gone & (schema.quota_tenants.c.at < cutoff)),
            ]
        for table, old in ended:
            tx.connection.execute(table.delete().where(table.c.cluster == tx.cluster, old))
        carried = schema.carried_over
        tx.connection.execute(carried.delete().where(carried.c.period.not_in(sa.select(sparse.period.id))))
        known_feeds = feeds_by_id(tx)

    yield from forgetting.forget_before(database, cutoff)
    if reconciles_too:
        is_old = sa.func.coalesce(reconciles.c.repeated_at, reconciles.c.started) <= cutoff
        yield from _delete(database, reconciles.c.serial, is_old & (reconciles.c.serial < young_reconcile))
        yield from _delete(database, schema.quota_usage.c.id, schema.quota_usage.c.until < cutoff)
    # An old event goes if it is a deletion, or if a later one before the cut replaced it. They go oldest
    # first, so that stopping midway never removes a deletion and leaves the version that it ended.
    later = events.alias().c
    replaced = sa.exists().where(
        later.object == events.c.object,
        same_version(known_feeds, later.feed, events.c.feed),
        later.id > events.c.id,
        later.id <= last_event,
    )
    obsolete = (events.c.id <= last_event) & (events.c.type.in_([each.value for each in ENDINGS]) | replaced)
    yield from _delete(database, events.c.id, obsolete)
    mentions = (sa.exists().where(table.c.object == objects.c.id) for table in (events, reconciles, writes))
    yield from _delete(database, objects.c.id, ~sa.or_(*mentions))
    with database.write() as tx:
        spans.forget_empty(tx, last_event, cutoff if reconciles_too else None)
    yield from marking.sweep(database)


def _delete(database: Database, key: sa.Column[int], condition: Any) -> Iterator[None]:
    """Delete the rows that meet a condition, in the order of their keys and a chunk to a transaction."""
    after = -(2**63)
    while True:
        with database.write() as tx:
            rows = marking.window(tx, key, after, sa.case((condition, 1), else_=0))
            doomed = [id_ for id_, matches in rows if matches]
            if key.table is reconciles:
                _delete_reconciles(tx, doomed)
            else:
                tx.among(key.table.delete(), key, doomed)
        yield
        if len(rows) < marking.CHUNK:
            return
        after = rows[-1][0]


def _delete_reconciles(tx: Transaction, serials: list[int]) -> None:
    row, tallies = reconciles.c, Tallies()
    counted = sa.select(row.controller, row.object, row.outcome, row.writes, row.duration, row.repeats)
    for each in tx.among(counted.where(row.webhook == ""), row.serial, serials):
        tallies.remove(*each)
    tx.among(reconciles.delete(), row.serial, serials)
    tx.among(writes.delete(), writes.c.reconcile, serials)
    tallies.write(tx)
