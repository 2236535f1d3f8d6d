"""Totals over history. They include the repeats, which are only counted on an earlier reconcile's row.

Those of all history, for any controllers, are kept up to date in tables of their own. For any other filter,
the matching reconciles are read.
"""

import enum
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from decklog.data.objects import Ref
from decklog.data.streams.records import Outcome
from decklog.store.db.database import Transaction, storable
from decklog.store.db.schema import HAS_FAILED, RAN_AGAIN, controller_totals, key_totals, objects, reconciles
from decklog.store.query import history
from decklog.store.query.history import FAILURES, HistoryFilter, check_limit
from decklog.store.query.objects import REF_COLUMNS

_row = reconciles.c


class Totals(msgspec.Struct, frozen=True):
    """Of one controller, or of one of its keys. Durations are in seconds."""

    controller: str
    primary: Ref | None
    passes: int
    failures: int
    conflicts: int
    writes: int
    mean: float
    longest: float

    @property
    def failure_rate(self) -> float:
        return self.failures / self.passes


class Ranking(enum.StrEnum):
    BUSIEST = "passes"
    SLOWEST = "longest"
    MOST_FAILURES = "failures"


def is_failure(column: Any) -> Any:
    return column.in_([outcome.value for outcome in FAILURES])


def total(column: Any, where: Any = None) -> Any:
    summed = sa.func.sum(column if where is None else sa.case((where, column), else_=0))
    return sa.cast(summed, sa.BigInteger)


def _totals(tx: Transaction, wanted: HistoryFilter, *keys: Any) -> sa.Select[Any]:
    return (
        sa.select(
            *keys,
            total(_row.repeats + 1).label("passes"),
            total(1, is_failure(_row.outcome)).label("failures"),
            total(1, _row.outcome == Outcome.CONFLICT.value).label("conflicts"),
            total(_row.writes).label("writes"),
            sa.func.avg(_row.duration).label("mean"),
            sa.func.max(_row.duration).label("longest"),
        )
        .where(*history.conditions(tx, wanted), _row.webhook == "")
        .group_by(*keys)
    )


def controllers(tx: Transaction, wanted: HistoryFilter) -> list[Totals]:
    """Totals per controller."""
    if _takes_all(tx, wanted):
        kept = controller_totals.c
        longest = sa.select(sa.func.max(key_totals.c.longest)).where(key_totals.c.controller == kept.id)
        query = _of_controllers(tx, wanted, kept.controller, *_figures(kept), longest.scalar_subquery())
    else:
        query = _totals(tx, wanted, _row.controller).order_by(_row.controller)
    return [Totals(controller, None, *figures) for controller, *figures in tx.rows(query)]


def keys(tx: Transaction, wanted: HistoryFilter, *, limit: int = 10) -> dict[Ranking, list[Totals]]:
    """The keys that rank highest in each way. Among equals, the ids of their objects decide."""
    check_limit(limit)
    rows = list((_kept_leaders if _takes_all(tx, wanted) else _counted_leaders)(tx, wanted, limit))
    named = tx.among(sa.select(objects.c.id, *REF_COLUMNS), objects.c.id, {row.object for row in rows})
    refs = {id_: Ref(*ref) for id_, *ref in named}
    found = {}
    for ranking in Ranking:
        ranked = [row for row in rows if row.ranking == ranking]
        ranked.sort(key=attrgetter(ranking, "object", "controller"), reverse=True)
        top = [(-getattr(row, ranking), refs[row.object], row) for row in ranked[:limit]]
        top.sort(key=lambda each: (each[0], each[1].namespace, each[1].name))
        found[ranking] = [Totals(row.controller, ref, *row[2:-1]) for _, ref, row in top]
    return found


def _takes_all(tx: Transaction, wanted: HistoryFilter) -> bool:
    """Whether the filter leaves out none of its controllers' reconciles."""
    if (
        wanted.reviews
        or replace(wanted, controllers=(), since=None, until=None, reviews=None) != HistoryFilter()
    ):
        return False
    any_row = sa.select(_row.started).filter_by(cluster=tx.cluster).order_by(_row.started).limit(1)
    return not (
        (wanted.since is not None and tx.first(any_row.where(_row.started < wanted.since)))
        or (wanted.until is not None and tx.first(any_row.where(_row.started > wanted.until)))
    )


def _figures(kept: Any) -> list[Any]:
    return [kept.passes, kept.failures, kept.conflicts, kept.writes, kept.duration / kept.listed]


def _of_controllers(tx: Transaction, wanted: HistoryFilter, *columns: Any) -> sa.Select[Any]:
    name = controller_totals.c.controller
    query = sa.select(*columns).where(controller_totals.c.cluster == tx.cluster).order_by(name)
    return (
        query.where(name.in_([storable(each) for each in wanted.controllers]))
        if wanted.controllers
        else query
    )


def _kept_leaders(tx: Transaction, wanted: HistoryFilter, limit: int) -> Iterator[Any]:
    """Each controller's highest keys in each ranking, as `_counted_leaders` gives them."""
    key = key_totals.c
    figures = sa.select(
        sa.bindparam("name", type_=sa.Text).label("controller"), key.object, *_figures(key), key.longest
    )
    figures = figures.where(key.controller == sa.bindparam("id")).limit(limit)

    def highest(ranking: Ranking, condition: Any, *order: Any) -> sa.Select[Any]:
        query = figures.add_columns(sa.literal(ranking.value).label("ranking")).where(condition)
        return query.order_by(*(column.desc() for column in (*order, key.object)))

    busiest = highest(Ranking.BUSIEST, RAN_AGAIN, key.passes)
    ran_once = highest(Ranking.BUSIEST, key.passes == 1)  # These are in no index.
    others = (
        highest(Ranking.SLOWEST, key.longest > 0, key.longest),
        highest(Ranking.MOST_FAILURES, HAS_FAILED, key.failures),
    )
    for id_, name in tx.rows(
        _of_controllers(tx, wanted, controller_totals.c.id, controller_totals.c.controller)
    ):
        ours = {"id": id_, "name": name}
        yield from (busy := tx.connection.execute(busiest, ours).all())
        for query in others if len(busy) == limit else (*others, ran_once):
            yield from tx.connection.execute(query, ours).all()


def _counted_leaders(tx: Transaction, wanted: HistoryFilter, limit: int) -> Iterator[Any]:
    """The controller, object, figures and ranking of the highest keys. This reads each matching row once."""
    totals = _totals(tx, wanted, _row.controller, _row.object).cte()
    ranked = (
        sa.select(totals, sa.literal(ranking.value).label("ranking"))
        .where(totals.c[ranking] > 0)
        .order_by(totals.c[ranking].desc(), totals.c.object.desc(), totals.c.controller.desc())
        .limit(limit)
        .subquery()
        .select()
        for ranking in Ranking
    )
    yield from tx.rows(sa.union_all(*ranked))
