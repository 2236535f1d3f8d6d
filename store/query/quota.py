"""Tenants' shared quotas, now and in the past."""

import itertools
import time
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Ref
from decklog.data.streams.admissions import RESERVED_SECONDS
from decklog.data.streams.records import Outcome
from decklog.store.db.database import Transaction, storable
from decklog.store.db.errors import NotRecorded
from decklog.store.db.positions import StoredStream
from decklog.store.db.schema import quota_tenants, quota_usage, reconciles
from decklog.store.query import gaps, records
from decklog.store.query.history import Page, check_limit

_row = quota_usage.c


class Share(msgspec.Struct, frozen=True):
    """What one namespace uses and may use, and the sync that last changed either."""

    namespace: str
    used: str
    hard: str
    synced_at: float
    reconcile: str


class Quota(msgspec.Struct, frozen=True):
    """One resource of one quota item, and the last sync that changed any part of it."""

    tenant: str
    item: int
    resource: str
    limit: str
    total: str
    synced_at: float
    reconcile: str
    shares: list[Share]


class Sample(msgspec.Struct, frozen=True):
    """A value, from `since` to `until`, which is None while it holds."""

    item: int
    resource: str
    used: str
    hard: str
    since: float
    until: float | None
    reconcile: str


class Reserved(msgspec.Struct, frozen=True):
    """What a request took of a ledger's limits. It held that until its object was stored, or it expired."""

    ledger: str
    object: Ref
    user: str
    amounts: dict[str, str]
    since: float
    expires: float
    review: str


def _held(tx: Transaction, at: float | None, *tenant_is: Any) -> sa.Select[Any]:
    """Selects the values that held at a time, or hold now, of the tenants that meet the conditions."""
    # Naming the tenants lets the index skip the values of each that had ended by then.
    tenants = sa.select(quota_tenants.c.tenant).filter_by(cluster=tx.cluster).where(*tenant_is)
    theirs = quota_usage.select().where(_row.cluster == tx.cluster, _row.tenant.in_(tenants))
    if at is None:
        return theirs.where(_row.until.is_(None))
    if at < (gaps.pruned_until(tx, StoredStream.HISTORY) or 0):
        raise NotRecorded("retention has removed the quota history of that time; ask for a later one")
    # Each half is found in the index alone, which the two together would not be.
    began = theirs.with_only_columns(_row.id).where(_row.since <= at).correlate(None)
    ids = sa.union_all(began.where(_row.until.is_(None)), began.where(_row.until > at))
    return quota_usage.select().where(_row.id.in_(ids))


def state(tx: Transaction, tenant: str | None = None, *, at: float | None = None) -> list[Quota]:
    """The quotas of one tenant or of all, sorted."""
    query = _held(tx, at) if tenant is None else _held(tx, at, quota_tenants.c.tenant == storable(tenant))
    rows = tx.rows(query.order_by(_row.tenant, _row.item, _row.resource, _row.namespace))
    found = []
    for key, group in itertools.groupby(rows, lambda row: (row.tenant, row.item, row.resource)):
        total, *parts = group
        last = max([total, *parts], key=lambda row: row.id)
        shares = [Share(row.namespace, row.used, row.hard, row.since, row.reconcile) for row in parts]
        found.append(Quota(*key, total.hard, total.used, last.since, last.reconcile, shares))
    return found


def totals(tx: Transaction, *, at: float | None = None, after: str = "", limit: int = 50) -> Page[Quota]:
    """The quotas of the first `limit` tenants after a name, now or at a time, without their shares."""
    check_limit(limit)
    current = _held(tx, at, quota_tenants.c.tenant > storable(after)).where(_row.namespace == "")
    names = current.with_only_columns(_row.tenant).distinct()
    tenants = [name for (name,) in tx.rows(names.order_by(_row.tenant).limit(limit + 1))]
    query = current.where(_row.tenant.in_(tenants[:limit])).order_by(_row.tenant, _row.item, _row.resource)
    found = [
        Quota(r.tenant, r.item, r.resource, r.hard, r.used, r.since, r.reconcile, []) for r in tx.rows(query)
    ]
    return Page(found, tenants[limit - 1] if tenants[limit:] else None)


def samples(
    tx: Transaction,
    tenant: str,
    *,
    namespace: str = "",
    since: float | None = None,
    until: float | None = None,
    limit: int = 1000,
) -> list[Sample]:
    """The latest values of a namespace, or without one the tenant's totals and limits, oldest first."""
    check_limit(limit)
    where: list[Any] = [
        _row.cluster == tx.cluster,
        _row.tenant == storable(tenant),
        _row.namespace == storable(namespace),
    ]
    if since is not None:
        where.append(_row.until.is_(None) | (_row.until > since))
    if until is not None:
        where.append(_row.since <= until)
    query = sa.select(*(_row[field] for field in Sample.__struct_fields__)).where(*where)
    return [Sample(*row) for row in reversed(tx.rows(query.order_by(_row.id.desc()).limit(limit)))]


def reservations(tx: Transaction, ledger: str | None = None, *, at: float | None = None) -> list[Reserved]:
    """Those that had not expired, and whose request was not seen to end within moments. Oldest first."""
    until, review = time.time() if at is None else at, reconciles.c
    recent = review.started > until - RESERVED_SECONDS, sa.true() if at is None else review.started <= at
    query = sa.select(*records.STORED).where(
        review.cluster == tx.cluster, *recent, review.webhook != "", review.outcome != str(Outcome.DENIED)
    )
    return [
        Reserved(
            each.ledger,
            record.primary,
            record.admission.user.name,
            each.amounts,
            record.started,
            record.started + RESERVED_SECONDS,
            record.id,
        )
        for record in map(records.unpack, tx.rows(query.order_by(review.started)))
        if record.admission
        for each in record.admission.reservations
        if not each.ended and ledger in (None, each.ledger)
    ]
