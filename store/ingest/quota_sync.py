"""Keeps the tenants' quotas, from the reports that records carry.

Each report, called a sync, is the whole quota state of one tenant. A value has one row of `quota_usage` for
as long as it holds, so a sync ends and adds rows only for what it changed. Records of different workers can
arrive out of order, and a sync that is older than the stored one is ignored.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from decklog.data.objects import Item
from decklog.data.streams.events import ChangeType
from decklog.data.streams.quota import QuotaSync
from decklog.data.streams.records import Outcome, Record
from decklog.store.db import contents
from decklog.store.db.database import Transaction, storable
from decklog.store.db.schema import events, object_id, quota_tenants, quota_usage
from decklog.store.db.walking import along

_NAMESAKES = 100  # How many of a name's latest deletions are searched for a tenant's own.


def apply(tx: Transaction, records: Sequence[Record]) -> None:
    """Take in the records' syncs, and end the quotas of the tenants that they found to be gone."""
    live = [record for record in records if not record.shadow]
    gone = {object_id(tx.cluster, record.primary) for record in live if record.outcome is Outcome.GONE}
    owners = {id_ for (id_,) in tx.among(sa.select(quota_tenants.c.object), quota_tenants.c.object, gone)}
    begun: set[int] = set()
    for record in live:
        if record.quota is not None:
            owners.add(object_id(tx.cluster, record.primary))
            _take_sync(tx, record, record.quota, begun)
        elif record.outcome is Outcome.GONE and object_id(tx.cluster, record.primary) in owners:
            _end_gone(tx, record)
    # The streams are read separately, so a tenant's deletion may have been stored before its syncs.
    end_deleted(tx, begun)


def _take_sync(tx: Transaction, record: Record, sync: QuotaSync, begun: set[int]) -> None:
    """`begun` has the objects whose quota began in this transaction, and gains this one if its quota does."""
    stored = quota_tenants.select().filter_by(**_key(tx, sync.tenant))
    if (known := tx.first(stored)) and known.uid != sync.uid and known.object in begun:
        end_deleted(tx, [known.object])  # Its row is about to be its namesake's.
        known = tx.first(stored)
    if known is None or known.gone or known.uid != sync.uid:
        begun.add(object_id(tx.cluster, record.primary))
    if known is None or not _is_outdated(record, sync, known):
        _replace(tx, record, sync, known)


def _end_gone(tx: Transaction, record: Record) -> None:
    """End the quotas that a controller has reported for an object which it has now found to be gone."""
    query = quota_tenants.select().filter_by(
        object=object_id(tx.cluster, record.primary), controller=storable(record.controller), gone=False
    )
    for known in tx.rows(query):
        if not _is_late(record, known):
            _replace(tx, record, QuotaSync(known.tenant, known.uid, known.generation), known)


def end_deleted(tx: Transaction, objects: Collection[int]) -> None:
    """End the quotas of those of these objects whose deletion is stored.

    No reconcile says GONE for an object that was deleted while no worker held its key, or whose name was
    used again at once.
    """
    for known in tx.among(quota_tenants.select().filter_by(gone=False), quota_tenants.c.object, objects):
        if (deleted := _deleted_at(tx, known.object, known.uid)) is not None:
            key, at = _key(tx, known.tenant), max(known.at, deleted)
            tx.connection.execute(quota_tenants.update().filter_by(**key).values(gone=True, at=at))
            tx.connection.execute(quota_usage.update().filter_by(**key, until=None).values(until=at))


def _deleted_at(tx: Transaction, object_: int, uid: str) -> float | None:
    """When the object of this name and uid was deleted, unless a restore of etcd has brought it back."""
    newest_first = along(tx, sa.select(*events.c["type", "at", "digest", "feed"]), events.c, object_)

    def has_uid(row: Any) -> bool:
        return any(Item.of(body).uid == uid for body in contents.load(tx, [row.digest.hex()]).values())

    deletions = tx.rows(newest_first.filter_by(type=str(ChangeType.DELETED)).limit(_NAMESAKES))
    if (deletion := next(filter(has_uid, deletions), None)) is None:
        return None
    # Only the same feed can tell, since another may bring earlier versions later.
    latest = tx.first(newest_first.filter_by(feed=deletion.feed).limit(1))
    return None if latest.type != ChangeType.DELETED and has_uid(latest) else deletion.at


def _key(tx: Transaction, tenant: str) -> dict[str, str]:
    return {"cluster": tx.cluster, "tenant": storable(tenant)}


def _is_late(record: Record, known: Any) -> bool:
    """Whether a later reconcile has reported already.

    Workers' clocks differ, so a record whose cache had followed EVENTS further is never late.
    """
    saw_more = record.position.epoch == known.epoch and record.position.sequence > known.sequence
    return record.started < known.at and not saw_more


def _is_outdated(record: Record, sync: QuotaSync, known: Any) -> bool:
    """Whether the stored state is newer. A later generation of a living tenant wins over any clock."""
    newer = sync.generation - known.generation if sync.uid == known.uid else 0
    return newer < 0 or ((newer == 0 or known.gone) and _is_late(record, known))


def _replace(tx: Transaction, record: Record, sync: QuotaSync, known: Any) -> None:
    """Make this sync the tenant's state. `known` is its row of `quota_tenants`, if it has one."""
    key = _key(tx, sync.tenant)
    at = max(record.started, known.at) if known else record.started
    state = {
        "uid": sync.uid,
        "generation": sync.generation,
        "controller": storable(record.controller),
        "object": object_id(tx.cluster, record.primary),
        "gone": record.quota is None,
        "at": at,
        "epoch": record.position.epoch,
        "sequence": record.position.sequence,
    }
    change = quota_tenants.update().filter_by(**key) if known else quota_tenants.insert().values(key)
    tx.connection.execute(change.values(state))

    wanted = {
        (usage.item, storable(usage.resource), *values)
        for usage in sync.usage
        for values in [("", usage.total, usage.limit), *((s.namespace, s.used, s.hard) for s in usage.shares)]
    }
    row = quota_usage.c
    query = sa.select(row.id, row.item, row.resource, row.namespace, row.used, row.hard).filter_by(
        **key, until=None
    )
    current = {tuple(values): id_ for id_, *values in tx.rows(query)}
    ended = [id_ for values, id_ in current.items() if values not in wanted]
    tx.among(quota_usage.update().values(until=at), row.id, ended)
    tx.append(
        quota_usage,
        [(*key.values(), *values, at, None, record.id) for values in sorted(wanted - current.keys())],
    )
