"""Compares what a reconcile read with what its key's previous reconcile did.

A resync or a timer names no change. But a reconcile is a function of its code, its settings and what it read,
so whichever of those differs from the last time is why it acted differently.
"""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

import sqlalchemy as sa

from decklog.data.answers import metadata_of
from decklog.data.objects import Item, Ref, digest
from decklog.data.streams.events import ENDINGS, ChangeType
from decklog.data.streams.lists import named_by
from decklog.data.streams.records import ABSENT, Op, Outcome, Read, Record, TriggerType
from decklog.store.db import contents, schema
from decklog.store.db.database import Transaction, storable
from decklog.store.db.schema import object_id, reconciles
from decklog.store.query import events, records
from decklog.store.query.versions import last_event_by
from decklog.store.query.why import changes
from decklog.store.query.why.changes import Change
from decklog.store.query.why.sent import CLOCK_SKEW_SECONDS

_OBJECTS = 8
_CHANGES_OF_EACH = 8


def earlier_reconciles(tx: Transaction, record: Record, *where: Any, limit: int) -> list[Record]:
    """The key's latest reconciles before this one that meet the conditions, newest first."""
    query = sa.select(*records.STORED).where(
        reconciles.c.object == object_id(tx.cluster, record.primary),
        # Inside CASE, the controller tempts no planner away from the index by object.
        sa.case((reconciles.c.controller == storable(record.controller), True), else_=False),
        reconciles.c.shadow == record.shadow,
        reconciles.c.webhook == "",
        reconciles.c.started < record.started,
        *where,
    )
    return [records.unpack(row) for row in tx.rows(query.order_by(reconciles.c.started.desc()).limit(limit))]


def last_success(tx: Transaction, record: Record) -> Record | None:
    """The key's last reconcile that ran to its end, unless the object has been gone since."""
    ended = reconciles.c.outcome.in_([each.value for each in (Outcome.OK, *ABSENT)])
    found = earlier_reconciles(tx, record, ended, limit=1)
    return found[0] if found and found[0].outcome is Outcome.OK else None


def event_change(
    tx: Transaction, record: Record, ref: Ref, version: str, *, trigger: TriggerType | None = None
) -> Change | None:
    """The change that gave an object the version with this digest, or that a trigger says ended it."""
    stored = schema.events.c
    deleted = trigger is TriggerType.DELETED
    is_ending = stored.type.in_([each.value for each in ENDINGS])
    is_deletion = stored.type == ChangeType.DELETED.value
    # A deletion that a listing revealed has the digest of the version before it.
    exact = (
        stored.digest == bytes.fromhex(version),
        is_ending if deleted or trigger is TriggerType.LEFT else ~is_ending,
    )
    # Starting from the reconcile's time spares reading all that has happened to the object since.
    by_then = stored.id <= last_event_by(tx, stored.at, record.started + record.duration + CLOCK_SKEW_SECONDS)
    fallbacks = [(is_deletion, by_then)] if deleted else []
    if trigger is TriggerType.LEFT:  # A watch may be narrower than its feed, which then stored an edit.
        fallbacks = [(exact[0], by_then)]
    for conditions in [(*exact, by_then), exact, *fallbacks]:
        if found := changes.events_of(tx, ref, *conditions, limit=1):
            return changes.of_event(tx, found[0])
    return None


def changed_since(tx: Transaction, record: Record, previous: Record) -> Iterator[Change | None]:
    """The changes of the cached objects that both reconciles read. None stands for one that is not stored."""
    earlier = {(read.op, read.ref, read.query): read.result for read in previous.reads if not read.failure}
    seen = {read.result for read in previous.reads} | {write.after for write in previous.writes}
    seen |= {write.after for write in record.writes}
    for ref, old, new in islice(_differing(tx, record, earlier, seen), _OBJECTS):
        if not new:
            gone = schema.events.c.type.in_([each.value for each in ENDINGS])
            found = changes.events_of(tx, ref, gone, schema.events.c.at <= record.started, limit=1)
            yield changes.of_event(tx, found[0]) if found else None
        elif new == old or (last := event_change(tx, record, ref, new)) is None:
            yield None
        elif not _is_same_version(tx, old, last):
            yield last
            if last.type is not ChangeType.ADDED:
                yield from islice(_back_to(tx, last, seen | {old}), _CHANGES_OF_EACH)


def _back_to(tx: Transaction, change: Change, seen: set[str]) -> Iterator[Change]:
    """The changes before this one, as far back as a version that the key has seen."""
    return takewhile(lambda each: digest(each.after) not in seen, changes.before(tx, change))


def _is_same_version(tx: Transaction, old: str, change: Change) -> bool:
    """A release that stores more of a Secret gives the same version a new digest."""
    if not (change.ref.is_secret and old):
        return False
    before = metadata_of(contents.load(tx, [old]).get(old))
    return before.resource_version == metadata_of(change.after).resource_version


def _differing(
    tx: Transaction, record: Record, earlier: dict[tuple[Op, Ref, str], str], seen: set[str]
) -> Iterator[tuple[Ref, str, str]]:
    """Each object with its digest then and now, where an empty one means that it was absent.

    The two are equal if it is known only that the object is no longer as it was.
    """
    compared = set()
    for read in record.reads:
        asked = (read.op, read.ref, read.query)
        # A later answer to the same question shows the reconcile's own writes.
        if read.op not in (Op.GET, Op.LIST) or read.failure or asked in compared or asked not in earlier:
            continue
        compared.add(asked)
        if read.result == earlier[asked]:
            continue
        if read.op is Op.LIST:
            yield from _differing_members(tx, read, earlier[asked], seen)
        elif not read.result or read.result not in seen:
            yield read.ref, earlier[asked], read.result


def _members(tx: Transaction, result: str) -> set[str] | None:
    """The digests of a list's members. None if one of its pieces is not stored."""
    stored: dict[str, bytes] = {}

    def load(digests: set[str]) -> dict[str, bytes]:
        stored.update(contents.load(tx, digests))
        return stored

    pieces, members = named_by([result], load)
    return members if pieces <= stored.keys() else None


def _differing_members(
    tx: Transaction, read: Read, earlier: str, seen: set[str]
) -> Iterator[tuple[Ref, str, str]]:
    then, now = _members(tx, earlier), _members(tx, read.result)
    if then is None or now is None:  # A member that one of them seems to lack may be in the lost piece.
        yield read.ref, earlier, earlier
        return
    bodies = contents.load(tx, sorted(now - then - seen)[:_OBJECTS] + sorted(then - now)[:_OBJECTS])
    keys = {name: Item.of(body).key for name, body in bodies.items()}
    old = {key: name for name, key in keys.items() if name in then}
    for name, key in keys.items():
        if name in now:
            yield Ref(read.ref.group, read.ref.kind, *key), old.pop(key, ""), name
    # The rest have left the list, or have a version that a reconcile of this key wrote.
    for key, name in old.items():
        ref = Ref(read.ref.group, read.ref.kind, *key)
        stored = schema.events.c
        ids = [e.id for e in changes.events_of(tx, ref, stored.digest == bytes.fromhex(name), limit=1)]
        target = [object_id(tx.cluster, ref)]
        later = events.select(tx, target, stored.id > max(ids, default=0), limit=1, oldest_first=True)
        if not later:  # It has changed or gone, in a way that is not recorded.
            yield ref, name, name
        for following in later:
            if following.digest not in seen:
                yield ref, name, "" if following.type is ChangeType.DELETED else following.digest
