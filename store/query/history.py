"""Lists reconciles, with one line of facts for each. `records` loads all that one read and wrote."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import sqlalchemy as sa

from decklog.data.answers import Metadata, metadata_of
from decklog.data.objects import Ref
from decklog.data.streams.records import Outcome, Verb, Write
from decklog.errors import DecklogError
from decklog.store.db import schema
from decklog.store.db.database import Database, Transaction, storable
from decklog.store.db.schema import reconciles, writes
from decklog.store.query import objects, spans
from decklog.store.query.objects import REF_COLUMNS, ObjectFilter

MAX_PAGE = 1000
FAILURES = (Outcome.ERROR, Outcome.TIMEOUT)
"""The outcomes that count as failures. A conflict or a hand-over is routine."""

_Row = TypeVar("_Row")


class Page(msgspec.Struct, Generic[_Row], frozen=True):
    items: list[_Row]
    next: str | None
    """The cursor for the following page; None on the last."""


class HistoryFilter(msgspec.Struct, frozen=True, kw_only=True):
    """A reconcile must meet every field that is set. `objects.parse` makes object filters from text."""

    controllers: tuple[str, ...] = ()
    primary: ObjectFilter = ObjectFilter()
    wrote: ObjectFilter = ObjectFilter()
    verbs: tuple[Verb, ...] = ()
    """One of its writes has one of these. With `wrote`, it is the same write."""
    outcomes: tuple[Outcome, ...] = ()
    worker: str | None = None
    error: str | None = None
    """Part of the error's text, in any case."""
    since: float | None = None
    until: float | None = None
    shadow: bool | None = None
    with_writes: bool = False
    throttled: bool = False
    reviews: bool | None = None
    """Only the reviews of webhooks, or none of them."""
    username: str | None = None
    as_of: int | None = None
    """Only what was stored when `last_serial` gave this."""

    def __post_init__(self) -> None:
        check_period(self.since, self.until)


def check_period(since: float | None, until: float | None) -> None:
    if since is not None and until is not None and since > until:
        raise DecklogError("the period ends before it starts; `since` takes the earlier time")


class Reconcile(msgspec.Struct, frozen=True):
    id: str
    controller: str
    worker: str
    started: float
    duration: float
    outcome: Outcome
    trigger: str
    """The type of the first trigger."""
    reads: int
    writes: int
    error: str
    throttled: str
    shadow: bool
    repeats: int
    """How many reconciles after this one read the same and did nothing, the last at `repeated_at`."""
    repeated_at: float | None
    serial: int
    """Rises in the order of storing."""
    version: str
    """The version of the controller that ran; empty when it was not recorded."""
    webhook: str
    """Empty unless this is a review. Its trigger is then the request's operation."""
    username: str
    patched: bool
    dry_run: bool
    primary: Ref


class WriteOutcome(enum.StrEnum):
    OK = "ok"
    UNCHANGED = "unchanged"
    FAILED = "failed"
    UNKNOWN = "unknown"
    SHADOW = "shadow"


def write_outcome(write: Write, answer: Metadata, *, shadow: bool) -> WriteOutcome:
    if shadow:
        return WriteOutcome.SHADOW
    if write.failure is not None:
        return WriteOutcome.UNKNOWN if write.failure.type == "Unreachable" else WriteOutcome.FAILED
    if not write.after:
        return WriteOutcome.UNKNOWN
    unchanged = write.after == write.before
    if write.ref.is_secret and answer.resource_version and not answer.is_finalized:
        # One version of a Secret has two digests: as the cache shows it, and with handles for its values.
        unchanged |= answer.resource_version == metadata_of(write.body).resource_version
    return WriteOutcome.UNCHANGED if unchanged and write.verb != "delete" else WriteOutcome.OK


_COLUMNS = [reconciles.c[field] for field in Reconcile.__struct_fields__[:-1]]
_LINES = sa.select(*_COLUMNS, *REF_COLUMNS).join(schema.objects, schema.objects.c.id == reconciles.c.object)


def lines(tx: Transaction, serials: Sequence[int]) -> list[Reconcile]:
    """The reconciles with these serials, in that order."""
    found = {}
    for row in tx.among(_LINES, reconciles.c.serial, serials):
        values: list[Any] = [*row[: len(_COLUMNS)], Ref(*row[len(_COLUMNS) :])]
        values[5] = Outcome(row.outcome)
        found[row.serial] = Reconcile(*values)
    return [found[serial] for serial in serials]


class Written(msgspec.Struct, frozen=True):
    """One write of a reconcile, without its content."""

    at: float
    verb: str
    subresource: str
    outcome: str
    ref: Ref


def written_by(tx: Transaction, serials: Sequence[int]) -> dict[int, list[Written]]:
    """The writes of the reconciles with these serials, in the order in which they were sent."""
    row = writes.c
    query = sa.select(row.reconcile, row.at, row.verb, row.subresource, row.outcome, *REF_COLUMNS)
    query = query.join(schema.objects, schema.objects.c.id == row.object).order_by(
        row.reconcile, row.sequence
    )
    found: dict[int, list[Written]] = {serial: [] for serial in serials}
    for serial, at, verb, subresource, outcome, *ref in tx.among(query, row.reconcile, serials):
        found[serial].append(Written(at, verb, subresource, outcome, Ref(*ref)))
    return found


def conditions(tx: Transaction, wanted: HistoryFilter) -> list[Any]:
    """The filter as conditions on `reconciles`."""
    return _conditions(tx, wanted, objects.few_ids)[0]


def plan(tx: Transaction, wanted: HistoryFilter) -> tuple[list[Any], spans.Facets | None]:
    """The conditions, and the facets by which to search. Those are None if an index leads to the rows."""
    where, indexed = _conditions(tx, wanted, objects.named_ids)
    return where, None if indexed else facets(wanted)


def facets(wanted: HistoryFilter) -> spans.Facets:
    """What every reconcile that meets the filter has."""
    valued = {
        "kind": wanted.primary.kind,
        "namespace": wanted.primary.namespace,
        "wrote kind": wanted.wrote.kind,
        "wrote namespace": wanted.wrote.namespace,
        "worker": wanted.worker,
        "username": wanted.username,
    }
    plain = {
        "shadow": wanted.shadow is True,
        "live": wanted.shadow is False,
        "review": wanted.reviews is True,
        "reconcile": wanted.reviews is False,
        "wrote": wanted.with_writes,
    }
    found = [[spans.facet(name, value)] for name, value in valued.items() if value is not None]
    found += [[spans.facet(name)] for name, is_wanted in plain.items() if is_wanted]
    several = {"controller": wanted.controllers, "verb": wanted.verbs}
    return found + [[spans.facet(name, each) for each in some] for name, some in several.items() if some]


def _conditions(
    tx: Transaction, wanted: HistoryFilter, ids_of: Callable[[Transaction, ObjectFilter], list[int] | None]
) -> tuple[list[Any], bool]:
    """The conditions, and whether an index leads to the rows that may meet them."""
    row = reconciles.c
    found: list[Any] = []
    # An object id implies the cluster. Naming the cluster too would let SQLite pick the wrong index.
    narrowed = False
    if wanted.primary:
        ids = ids_of(tx, wanted.primary)
        narrowed = ids is not None
        found.append(objects.matches(tx, wanted.primary, row.object) if ids is None else row.object.in_(ids))
    if wanted.wrote or wanted.verbs:
        written = sa.select(writes.c.reconcile)
        if wanted.verbs:
            written = written.where(writes.c.verb.in_([verb.value for verb in wanted.verbs]))
        if (ids := ids_of(tx, wanted.wrote) if wanted.wrote else None) is None:
            if wanted.wrote:
                written = written.where(objects.matches(tx, wanted.wrote, writes.c.object))
            found.append(
                written.where(writes.c.reconcile == row.serial).limit(1).scalar_subquery().is_not(None)
            )
        else:
            narrowed = True
            found.append(row.serial.in_(written.where(writes.c.object.in_(ids))))
    if not narrowed:
        found.append(row.cluster == tx.cluster)
    if wanted.controllers:
        found.append(row.controller.in_([storable(name) for name in wanted.controllers]))
    if wanted.outcomes:
        found.append(row.outcome.in_([outcome.value for outcome in wanted.outcomes]))
    if not_ok := wanted.error is not None or bool(wanted.outcomes and Outcome.OK not in wanted.outcomes):
        found.append(schema.NOT_OK)
    if wanted.error is not None:
        found += [row.error != "", row.error.icontains(storable(wanted.error), autoescape=True)]
    if wanted.worker is not None:
        found.append(row.worker == storable(wanted.worker))
    if wanted.since is not None:
        found.append(row.started >= wanted.since)
    if wanted.until is not None:
        found.append(row.started <= wanted.until)
    if wanted.shadow is not None:
        found.append(row.shadow == wanted.shadow)
    if wanted.with_writes:
        found.append(row.writes > 0)
    if wanted.reviews is not None:
        found.append(row.webhook != "" if wanted.reviews else row.webhook == "")
    if wanted.username is not None:
        found += [row.webhook != "", row.username == storable(wanted.username)]
    if wanted.throttled:
        found.append(schema.THROTTLED)
    if wanted.as_of is not None:
        found.append(row.serial + 0 <= wanted.as_of)
    return found, narrowed or not_ok or wanted.throttled


def starting_with(tx: Transaction, prefix: str, *, limit: int) -> list[Reconcile]:
    """The reconciles whose ids start so, as typed or else in lower case, by id."""
    row = reconciles.c
    query = sa.select(row.serial).where(tx.owns(reconciles)).order_by(row.id).limit(limit)
    for start in map(storable, (prefix, prefix.lower())):
        if found := tx.rows(query.where(row.id >= start, row.id < start + "\U0010ffff")):
            return lines(tx, [serial for (serial,) in found])
    return []


def bad_cursor() -> DecklogError:
    return DecklogError("the page cursor is malformed; start again from the first page")


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise DecklogError(f"a page holds 1 to {MAX_PAGE} rows; ask for a size in that range")


def cursor_at(started: float, serial: int) -> str:
    return f"{started!r}_{serial}"


def place_of(cursor: str) -> tuple[float, int]:
    try:
        started, serial = cursor.split("_")
        return float(started), int(serial) % 2**63
    except ValueError:
        raise bad_cursor() from None


def beyond(cursor: str | None, *, oldest_first: bool = False) -> list[Any]:
    """A page cursor as conditions."""
    if not cursor:
        return []
    row, (started, serial) = reconciles.c, place_of(cursor)
    if oldest_first:
        return [row.started >= started, (row.started > started) | (row.serial > serial)]
    return [row.started <= started, (row.started < started) | (row.serial < serial)]


def period(wanted: HistoryFilter, cursor: str | None, *, oldest_first: bool = False) -> tuple[float, float]:
    """The first and last start that a reconcile beyond the cursor can have."""
    low, high = wanted.since or 0.0, math.inf if wanted.until is None else wanted.until
    if not cursor:
        return low, high
    started, serial = place_of(cursor)
    if oldest_first:
        return max(low, started), high
    # A search that has run out of time goes on from serial 0, and must not look at that instant again.
    return low, min(high, started if serial else math.nextafter(started, -math.inf))


def page_serials(
    tx: Transaction, where: Sequence[Any], *, limit: int, cursor: str | None, oldest_first: bool
) -> Page[int]:
    check_limit(limit)
    order = (reconciles.c.started, reconciles.c.serial)
    query = sa.select(*order).where(*where).order_by(*(order if oldest_first else map(sa.desc, order)))
    query = query.where(*beyond(cursor, oldest_first=oldest_first))
    return _page_of(tx.rows(query.limit(limit + 1)), limit)


def page(
    tx: Transaction,
    wanted: HistoryFilter,
    *,
    limit: int = 50,
    cursor: str | None = None,
    oldest_first: bool = False,
) -> Page[Reconcile]:
    """Reconciles by start time, newest first."""
    found = search(tx, wanted, limit=limit, cursor=cursor, oldest_first=oldest_first)
    return Page(lines(tx, found.items), found.next)


def search(
    tx: Transaction, wanted: HistoryFilter, *also: Any, limit: int, cursor: str | None, oldest_first: bool
) -> Page[int]:
    """The serials of a page of the reconciles that meet the filter, and `also` some conditions."""
    check_limit(limit)
    # SQLite seeks by only one bound on each side, so the period and the cursor go into each stretch.
    where, looked_for = plan(tx, msgspec.structs.replace(wanted, since=None, until=None))
    row = reconciles.c
    order = (row.started, row.serial)
    query = sa.select(*order).where(
        *where, *also, row.started.between(sa.bindparam("low"), sa.bindparam("high"))
    )
    query = query.where(*beyond(cursor, oldest_first=oldest_first)[1:]).limit(limit + 1)
    query = query.order_by(*(order if oldest_first else map(sa.desc, order)))
    bounds = period(wanted, cursor, oldest_first=oldest_first)
    rows = spans.search(
        tx, query, spans.stretches(tx, looked_for or [], *bounds, rising=oldest_first), limit + 1
    )
    return _page_of(rows, limit)


def _page_of(rows: Sequence[Any], limit: int) -> Page[int]:
    following = cursor_at(*rows[limit - 1]) if len(rows) > limit else None
    return Page([serial for _, serial in rows[:limit]], following)


def stream(database: Database, wanted: HistoryFilter, *, oldest_first: bool = True) -> Iterator[Reconcile]:
    """Every matching reconcile, in flat memory."""
    cursor: str | None = ""
    while cursor is not None:
        with database.read() as tx:
            found = page(tx, wanted, limit=MAX_PAGE, cursor=cursor, oldest_first=oldest_first)
        yield from found.items
        cursor = found.next


def last_serial(tx: Transaction) -> int:
    """Where a live tail starts: no reconcile of this cluster will be stored at or below this serial."""
    query = sa.select(reconciles.c.serial).where(tx.owns(reconciles))
    return tx.scalar(query.order_by(reconciles.c.serial.desc()).limit(1)) or 0


def started_by(tx: Transaction, serial: int) -> float | None:
    """When the last reconcile that was stored up to a serial had started."""
    query = sa.select(reconciles.c.started).where(reconciles.c.serial <= serial, tx.owns(reconciles))
    started: float | None = tx.scalar(query.order_by(reconciles.c.serial.desc()).limit(1))
    return started


def tail(
    tx: Transaction, wanted: HistoryFilter, after: int, *, limit: int = MAX_PAGE
) -> tuple[list[Reconcile], int]:
    """What was stored after a serial, oldest first, and the serial to go on from.

    A reconcile that appears as `unknown` appears again when its record comes.
    """
    check_limit(limit)
    # The window comes first, so that a poll costs what was added and not what is stored.
    window = sa.select(reconciles.c.serial).where(reconciles.c.serial > after, tx.owns(reconciles))
    added = [serial for (serial,) in tx.rows(window.order_by(reconciles.c.serial).limit(limit))]
    if not added:
        return [], after
    # Inside CASE, the conditions tempt no planner to another index.
    matching = sa.case((sa.and_(*conditions(tx, wanted)), True), else_=False)
    found = tx.among(sa.select(reconciles.c.serial).where(matching), reconciles.c.serial, added)
    return lines(tx, sorted(serial for (serial,) in found)), added[-1]
