"""Makes rows of `reconciles` and `writes` from the intents and records of the HISTORY stream.

An intent arrives before its reconcile has ended, and the record may never come if the worker dies. So intents
make a provisional row with the outcome `unknown`, which the record replaces. A record that is stored already
is dropped.

Many reconciles find nothing to do. One that wrote nothing, and read exactly what the key's previous one read,
is a *repeat*: it gets no row of its own, and is counted on that one's row. A webhook's review also gets a row
in `reconciles`, but is never a repeat, and is in no total of reconciles.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import sqlalchemy as sa
import xxhash

from decklog.data.answers import answer_to, target_of
from decklog.data.streams.admissions import Role
from decklog.data.streams.records import ABSENT, HistoryEntry, Intent, Outcome, Record, as_made
from decklog.store.db import contents, packs, schema
from decklog.store.db.compression import compress
from decklog.store.db.database import Transaction, storable
from decklog.store.db.positions import StoredStream
from decklog.store.db.schema import object_id, reconciles, writes
from decklog.store.db.transaction import owned
from decklog.store.ingest import quota_sync
from decklog.store.ingest.tallies import Tallies
from decklog.store.query import gaps, objects, spans
from decklog.store.query.history import write_outcome
from decklog.store.query.records import STORED, encode, unpack

_ERROR_CHARACTERS = 2000  # The record keeps the whole text; the column is for lists and search.
_LAST_TIME = 253402300800  # The year 10000, which neither Python nor the views can show.
_storable_name = lru_cache(256)(storable)  # Row after row has the same controller, worker and user.
_KNOWN = sa.select(*STORED, *reconciles.c["serial", "outcome", "object", "writes", "webhook"]).where(
    owned(reconciles)
)
_SAME_KEY = reconciles.alias()  # Making one takes longer than most queries do.


@dataclass(slots=True)
class _Row:
    """A row of `reconciles`. One that is stored has a serial, and one that is to be stored has a record."""

    object: int
    fingerprint: int | None
    started: float
    record: Record | None = None
    serial: int | None = None
    repeats: int = 0
    repeated_at: float | None = None

    def covers(self, other: "_Row") -> bool:
        """Whether the other reconcile is this one or one of its repeats."""
        last = self.repeated_at or self.started
        return self.fingerprint == other.fingerprint and self.started <= other.started <= last


def write_history(tx: Transaction, entries: Sequence[HistoryEntry]) -> None:
    tallies = Tallies()
    records = _new_records(tx, entries, tallies)
    for record in records:
        if not (0 <= record.started < _LAST_TIME and math.isfinite(record.duration)):
            raise ValueError("impossible time")
    added, counted = _fold_repeats(tx, [record for record in records if record.admission is None], tallies)
    for record in records:
        if record.admission is not None:
            added.append(_Row(object_id(tx.cluster, record.primary), None, record.started, record))
            if loss := record.admission.lost_before:
                reason = f"a worker had no room for the records of {loss.count} reviews"
                gaps.mark(tx, StoredStream.HISTORY, loss.since, loss.until, reason)
    _insert(tx, added, tallies)
    tallies.write(tx)
    # Also that of a record which gets no row, since its worker will not send the same content again.
    carried = (entry.objects for entry in entries if isinstance(entry, Record))
    contents.store(tx, {name: body for each in carried for name, body in each.items()})
    _add_activity(tx, counted, {new.record.id for new in added if new.record})
    quota_sync.apply(tx, counted)


def last_reconcile_at(tx: Transaction) -> float | None:
    """When the latest stored reconcile started. For a repeat, only the minute is known."""
    started = tx.scalar(sa.select(sa.func.max(reconciles.c.started)).filter_by(cluster=tx.cluster))
    minute = tx.scalar(sa.select(sa.func.max(schema.activity.c.minute)).filter_by(cluster=tx.cluster))
    return None if started is None else float(max(started, (minute or 0) * 60))


def _new_records(tx: Transaction, entries: Sequence[HistoryEntry], tallies: Tallies) -> list[Record]:
    """The records that are not stored yet, with provisional ones for reconciles that have only intents."""
    records: dict[str, Record] = {}
    intents: dict[str, list[Intent]] = {}
    for entry in entries:
        if isinstance(entry, Intent):
            intents.setdefault(entry.reconcile, []).append(entry)
        elif not entry.supplement:
            records.setdefault(entry.id, as_made(entry))

    replaced, earlier = [], {}
    for row in tx.among(_KNOWN, reconciles.c.id, records.keys() | intents.keys()):
        if row.outcome == Outcome.UNKNOWN:
            replaced.append(row.serial)
            earlier[row.id] = row[: len(STORED)]
            if not row.webhook:
                tallies.remove(row.controller, row.object, row.outcome, row.writes, row.duration, 0)
        else:
            records.pop(row.id, None)
            intents.pop(row.id, None)
    tx.among(reconciles.delete(), reconciles.c.serial, replaced)
    tx.among(writes.delete(), writes.c.reconcile, replaced)

    for id_, announced in intents.items():
        if id_ not in records:
            known = unpack(earlier[id_]).writes if id_ in earlier else []
            by_sequence = {write.sequence: write for write in [*known, *(i.write for i in announced)]}
            sent, first = [by_sequence[number] for number in sorted(by_sequence)], announced[0]
            records[id_] = Record(
                id_,
                first.controller,
                first.primary,
                first.worker,
                sent[0].at,
                0.0,
                Outcome.UNKNOWN,
                writes=sent,
                version=first.version,
            )
    return list(records.values())


def _fingerprint(record: Record) -> int | None:
    """A hash that a reconcile shares with its repeats. None for one that wrote, failed or was slowed down."""
    if record.writes or record.throttled or record.outcome not in (Outcome.OK, *ABSENT):
        return None
    same = (record.outcome, record.reads, record.settings, record.source, record.requeue_after, record.quota)
    return (
        xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(same) + f"{record.version}{record.declared}".encode())
        >> 1
    )


def _fold_repeats(
    tx: Transaction, records: list[Record], tallies: Tallies
) -> tuple[list[_Row], list[Record]]:
    """Count each repeat on the row that it repeats.

    Returns the rows to add, and the records that are new to the database, repeats included.
    """
    arrived = [(r, _Row(object_id(tx.cluster, r.primary), _fingerprint(r), r.started, r)) for r in records]
    latest = _latest_rows(tx, [(record, new) for record, new in arrived if new.fingerprint is not None])
    added: list[_Row] = []
    counted: list[Record] = []
    recounted: dict[int, _Row] = {}
    for record, new in arrived:
        key = (record.controller, record.shadow, new.object)
        last = latest.get(key)
        if last is not None and new.fingerprint is not None:
            if new.started <= (last.repeated_at or last.started):
                # A repeat leaves no id behind, so only its time shows that it was delivered twice.
                if last.covers(new) or _was_counted(tx, record, new):
                    continue
            elif last.fingerprint == new.fingerprint:
                last.repeats += 1
                last.repeated_at = new.started
                if last.serial is not None:
                    recounted[last.serial] = last
                    tallies.repeat(storable(record.controller), new.object)
                counted.append(record)
                continue
        if last is None or new.started >= last.started:
            latest[key] = new
        added.append(new)
        counted.append(record)
    if recounted:
        update = reconciles.update().where(reconciles.c.serial == sa.bindparam("row"))
        counts = [
            {"row": s, "repeats": p.repeats, "repeated_at": p.repeated_at} for s, p in recounted.items()
        ]
        tx.connection.execute(update, counts)
    return added, counted


def _latest_rows(tx: Transaction, idle: list[tuple[Record, _Row]]) -> dict[tuple[str, bool, int], _Row]:
    """The newest stored row of each of these reconciles' keys, by controller, shadow mode and object."""
    wanted: dict[tuple[str, bool], set[int]] = {}
    for record, new in idle:
        wanted.setdefault((record.controller, record.shadow), set()).add(new.object)
    found = {}
    row, inner, names = reconciles.c, _SAME_KEY.c, schema.objects
    for (controller, shadow), ids in wanted.items():
        newest = (
            sa.select(inner.serial)
            .where(
                inner.object == names.c.id, inner.controller == storable(controller), inner.shadow == shadow
            )
            .where(inner.webhook == "")
            .order_by(inner.started.desc())
            .limit(1)
            .scalar_subquery()
        )
        query = sa.select(row.object, row.fingerprint, row.started, row.serial, row.repeats, row.repeated_at)
        query = query.select_from(names).join(reconciles, row.serial == newest)
        for id_, fingerprint, started, *rest in tx.among(query, names.c.id, ids):
            found[controller, shadow, id_] = _Row(id_, fingerprint, started, None, *rest)
    return found


def _was_counted(tx: Transaction, record: Record, new: _Row) -> bool:
    """Whether an older row's repeats include this reconcile."""
    query = sa.select(reconciles.c.serial).filter_by(
        object=new.object,
        controller=storable(record.controller),
        shadow=record.shadow,
        fingerprint=new.fingerprint,
    )
    during = (reconciles.c.started <= new.started, reconciles.c.repeated_at >= new.started)
    return tx.first(query.where(*during).limit(1)) is not None


def _insert(tx: Transaction, added: list[_Row], tallies: Tallies) -> None:
    records = [new.record for new in added if new.record]
    refs = {new.object: record.primary for new, record in zip(added, records, strict=True)}
    rows = []
    for new, record, stored in zip(added, records, _store_records(tx, records), strict=True):
        rows.append(_columns(tx.cluster, new, record, *stored))
        if not (record.admission and record.admission.webhook):
            counted = (record.outcome, len(record.writes), record.duration, new.repeats)
            tallies.add(storable(record.controller), new.object, *counted)

    write_rows, noted = [], []
    for serial, record in zip(tx.append_numbered(reconciles, rows), records, strict=True):
        review, primary = record.admission, record.primary
        user = review.user.name if review and review.webhook else None
        facets = _facets(
            record.controller, primary.kind, primary.namespace, record.worker, record.shadow, user
        )
        wrote = [("wrote", "")] if record.writes else []
        for write in record.writes:
            # In shadow mode the answer is simulated, so its name and version are not the server's.
            answer = answer_to(write, {} if record.shadow else record.objects)
            ref = target_of(write, answer)
            refs[target := object_id(tx.cluster, ref)] = ref
            how = (
                str(write.verb),
                storable(write.subresource),
                str(write_outcome(write, answer, shadow=record.shadow)),
            )
            answered = (schema.answer_key(write.after), storable(answer.resource_version) or None)
            write_rows.append((serial, write.sequence, target, write.at, *how, *answered))
            wrote += ("wrote kind", ref.kind), ("wrote namespace", ref.namespace), ("verb", how[0])
        noted.append((serial, record.started, (*facets, *wrote) if wrote else facets))
    tx.append(writes, write_rows)
    objects.register(tx, refs)
    spans.note(tx, noted)


def _store_records(tx: Transaction, records: list[Record]) -> list[tuple[bytes, int | None]]:
    """Put the records in packs. Returns the columns `record` and `pack` for each.

    A provisional one stays alone, since it will soon be replaced.
    """
    encoded = {record.id.encode(): encode(record) for record in records}
    lasting = (record.id.encode() for record in records if record.outcome is not Outcome.UNKNOWN)
    groups, _ = packs.divide({name: encoded[name] for name in lasting}, packs.RECORD_BYTES)
    places = packs.add(tx, groups, of_contents=False)
    return [
        (b"", places[name]) if name in places else (compress(body), None) for name, body in encoded.items()
    ]


@lru_cache(256)
def _facets(
    controller: str, kind: str, namespace: str, worker: str, shadow: bool, reviewed_user: str | None
) -> spans.Named:
    """A reconcile's facets (see `spans`), as `history.facets` asks for them. Its writes add more."""
    found = [("controller", controller), ("kind", kind), ("namespace", namespace), ("worker", worker)]
    found.append(("shadow" if shadow else "live", ""))
    found += [("reconcile", "")] if reviewed_user is None else [("review", ""), ("username", reviewed_user)]
    return tuple(found)


def _columns(cluster: str, new: _Row, record: Record, alone: bytes, pack: int | None) -> tuple[Any, ...]:
    error, review = record.error, record.admission
    trigger = str(record.triggers[0].type) if record.triggers else ""
    if review is not None:
        trigger = "convert" if review.role is Role.CONVERT else _storable_name(review.operation.lower())
    return (
        cluster,
        record.id,
        _storable_name(record.controller),
        new.object,
        _storable_name(record.worker),
        record.started,
        record.duration,
        str(record.outcome),
        trigger,
        len(record.reads),
        len(record.writes),
        storable(f"{error.type}: {error.message}", _ERROR_CHARACTERS) if error else "",
        record.throttled and storable(record.throttled, _ERROR_CHARACTERS),
        record.shadow,
        new.fingerprint,
        new.repeats,
        new.repeated_at,
        alone,
        _storable_name(record.version),
        _storable_name(review.webhook) if review else "",
        _storable_name(review.user.name) if review else "",
        bool(review and review.patch),
        bool(review and review.dry_run),
        pack,
    )


def _add_activity(tx: Transaction, records: Iterable[Record], listed: set[str]) -> None:
    """Add the live, finished reconciles to the totals for each minute. Those not `listed` are repeats."""
    groups: dict[tuple[int, str, str, str], list[Record]] = {}
    for record in records:
        if record.outcome is not Outcome.UNKNOWN and not record.shadow:
            names = (storable(record.controller), storable(record.worker), str(record.outcome))
            groups.setdefault((int(record.started // 60), *names), []).append(record)
    totals = [
        (
            tx.cluster,
            *key,
            len(group),
            sum(len(record.writes) for record in group),
            float(sum(record.duration for record in group)),
            float(max(record.duration for record in group)),
            float(sum(max(0.0, r.started - r.triggers[0].at) for r in group if r.triggers)),
            sum(record.id not in listed for record in group),
        )
        for key, group in groups.items()
    ]
    on = [column.name for column in schema.activity.primary_key]
    sums = ("passes", "writes", "duration", "waited", "repeats")
    tx.merge(schema.activity, totals, on=on, sums=sums, highest=("longest",))
