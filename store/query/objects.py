"""The names of the objects that history mentions, and finding them as people type them."""

import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.objects import Ref
from decklog.errors import DecklogError
from decklog.store.db.database import Transaction, storable
from decklog.store.db.errors import Ambiguous, NotRecorded
from decklog.store.db.schema import RECENT_OBJECTS, feeds, objects
from decklog.store.query import sparse

REF_COLUMNS = (objects.c.api_group, objects.c.kind, objects.c.namespace, objects.c.name, objects.c.remote)
"""The arguments of `Ref`, in order."""

# Up to here, a filter goes through each object's own index entries rather than through time.
_FEW = 500


class ObjectFilter(msgspec.Struct, frozen=True, kw_only=True):
    """Objects by exact name. What is None matches anything."""

    group: str | None = None
    kind: str | None = None
    namespace: str | None = None
    name: str | None = None

    @classmethod
    def of(cls, ref: Ref) -> "ObjectFilter":
        return cls(group=ref.group, kind=ref.kind, namespace=ref.namespace, name=ref.name)

    def __bool__(self) -> bool:
        return any(value is not None for value in msgspec.structs.astuple(self))


_ANY = ObjectFilter()


def register(tx: Transaction, refs: Mapping[int, Ref]) -> None:
    """Store the names behind these object ids, where they are new."""
    tx.append_new(objects, {id_: _row(tx.cluster, id_, ref) for id_, ref in refs.items()})


@functools.lru_cache(RECENT_OBJECTS)
def _row(cluster: str, id_: int, ref: Ref) -> tuple[Any, ...]:
    return id_, cluster, *map(storable, msgspec.structs.astuple(ref))


def _condition(tx: Transaction, wanted: ObjectFilter) -> sa.ColumnElement[bool]:
    given = zip(REF_COLUMNS, msgspec.structs.astuple(wanted), strict=False)
    conditions = [column == storable(value) for column, value in given if value is not None]
    return sa.and_(objects.c.cluster == tx.cluster, *conditions)


def _matching(tx: Transaction, wanted: ObjectFilter) -> sa.Select[Any]:
    return sa.select(objects.c.id).where(_condition(tx, wanted))


def few_ids(tx: Transaction, wanted: ObjectFilter) -> list[int] | None:
    """The ids of the matching objects, or None when there are too many to list in a query."""
    found = [id_ for (id_,) in tx.rows(_matching(tx, wanted).limit(_FEW + 1))]
    return found if len(found) <= _FEW else None


def named_ids(tx: Transaction, wanted: ObjectFilter) -> list[int] | None:
    """As `few_ids`, but None for a filter without a name, whose objects no index leads to."""
    return None if wanted.name is None else few_ids(tx, wanted)


def matches(tx: Transaction, wanted: ObjectFilter, column: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
    """The condition that a column names a matching object, to be checked row by row."""
    # EXISTS would become a join, which PostgreSQL plans badly on tables that have just grown.
    verdict = sa.select(_condition(tx, wanted)).where(objects.c.id == column)
    return verdict.correlate_except(objects).scalar_subquery()


def parse(tx: Transaction, text: str | None, namespace: str | None = None) -> ObjectFilter:
    """Read `KIND`, `KIND/NAME` or `KIND/NAMESPACE/NAME`, as kubectl takes kinds. None is any kind.

    Space at the end is dropped, unless history has an object whose name ends so, as a ClusterRole's may.
    """
    if text is None:
        return ObjectFilter(namespace=namespace)
    if "/" in text and text != text.rstrip():
        verbatim = _parse(tx, text.lstrip(), namespace)
        if tx.first(_matching(tx, verbatim).limit(1)):
            return verbatim
    return _parse(tx, text.strip(), namespace)


def _parse(tx: Transaction, text: str, namespace: str | None) -> ObjectFilter:
    kind_text, *path = text.split("/")
    if len(path) > 2 or not all([kind_text, *path]):
        raise DecklogError(f"cannot read {text!r} as an object; write KIND/NAME or KIND/NAMESPACE/NAME")
    group, kind = resolve_kind(tx, kind_text)
    if len(path) == 2:
        if namespace not in (None, path[0]):
            raise DecklogError(f"{text} is not in the namespace {namespace}; leave one of the two out")
        namespace = path[0]
    elif (
        tx.scalar(sa.select(feeds.c.namespaced).filter_by(cluster=tx.cluster, api_group=group, kind=kind))
        is False
    ):
        namespace = None  # As kubectl does, ignore a namespace given for a cluster-scoped kind.
    return ObjectFilter(group=group, kind=kind, namespace=namespace, name=path[-1] if path else None)


def subjects(
    tx: Transaction, primary: str | None, wrote: str | None, namespace: str | None
) -> tuple[ObjectFilter, ObjectFilter]:
    """Filters for a reconcile's object and a written one. The namespace goes with the first one named."""
    if wrote and not primary:
        return ObjectFilter(), parse(tx, wrote, namespace)
    return parse(tx, primary, namespace), parse(tx, wrote)


def find(tx: Transaction, text: str, namespace: str | None = None) -> Ref:
    """The one object that the text names, deleted or not. A namespace is needed only to tell two apart."""
    wanted = parse(tx, text, namespace)
    if wanted.name is None:
        raise DecklogError(f"{text!r} names no object; write KIND/NAME")
    query = _matching(tx, wanted).with_only_columns(*REF_COLUMNS).order_by(objects.c.namespace).limit(6)
    found = [Ref(*row) for row in tx.rows(query.where(objects.c.remote == ""))]
    if not found:
        where = f" in namespace {wanted.namespace}" if wanted.namespace else ""
        step = "`decklog events` lists what it has"
        if sparse.kinds(tx, None, None, wanted.kind):
            step = "it is not recorded whether there is one: " + sparse.advice(
                Ref(wanted.group or "", wanted.kind or "")
            )
        raise NotRecorded(f"history has no {wanted.kind} {wanted.name}{where}; {step}")
    if len(found) > 1:
        namespaces = ", ".join(ref.namespace for ref in found[:5]) + (", ..." if found[5:] else "")
        raise Ambiguous(
            f"{wanted.kind} {wanted.name} is in several namespaces ({namespaces}); "
            f"say which, as in {spelled(found[0])}"
        )
    return found[0]


def only(tx: Transaction, wanted: ObjectFilter) -> Ref | None:
    """The object that a filter names, if history mentions exactly one that fits."""
    query = _matching(tx, wanted).with_only_columns(*REF_COLUMNS).limit(2)
    found = tx.rows(query) if wanted.name else []
    return Ref(*found[0]) if len(found) == 1 else None


def spelled(ref: Ref) -> str:
    """An object or a kind as `parse` reads it."""
    kind = f"{ref.kind}.{ref.group}" if ref.group else ref.kind
    return f"{kind}/{ref.key}" if ref.name else kind


class Match(enum.Enum):
    """How much of an object's name a text must be. Only PART has to read every name."""

    WHOLE = enum.auto()
    START = enum.auto()
    PART = enum.auto()


def named(tx: Transaction, text: str, match: Match, within: ObjectFilter = _ANY, *, limit: int) -> list[Ref]:
    """The objects of any kind whose names fit a text, deleted and remote ones too, by kind and name."""
    name, text = objects.c.name, storable(text)
    fits = {
        Match.WHOLE: name == text,
        Match.START: (name >= text) & (name < text + "\U0010ffff"),
        Match.PART: name.icontains(text, autoescape=True),
    }[match]
    found: list[Ref] = []
    # The index of names starts with the kind, so each kind takes a seek of its own.
    for kind in [within.kind] if within.kind else [kind for _, kind in _mentioned_kinds(tx)]:
        query = _matching(tx, msgspec.structs.replace(within, kind=kind)).with_only_columns(*REF_COLUMNS)
        query = query.where(fits).order_by(name, objects.c.namespace).limit(limit - len(found))
        found += [Ref(*row) for row in tx.rows(query)]
    return found


def are_more_than(tx: Transaction, count: int) -> bool:
    """Whether history mentions more objects than this."""
    return tx.first(_matching(tx, _ANY).with_only_columns(objects.c.kind).offset(count).limit(1)) is not None


def fitting_kinds(tx: Transaction, text: str) -> list[tuple[str, str]]:
    """Each group and kind that a kind, plural or short name may mean, in any case and with any `.group`."""
    name, _, qualifier = text.lower().partition(".")
    versions = {
        f"{row.version}.{row.api_group}" for row in tx.rows(feeds.select().filter_by(cluster=tx.cluster))
    }
    if qualifier in versions:
        qualifier = qualifier.partition(".")[2]
    fitting = [pair for pair, names in kinds(tx).items() if name in names]
    found = {
        (group, kind) for group, kind in fitting if not qualifier or f"{group}.".startswith(f"{qualifier}.")
    }
    if not found:
        # `kinds` has only one group for a kind that was written but never watched.
        others = (ObjectFilter(group=qualifier, kind=kind) for _, kind in fitting)
        found = {(qualifier, str(other.kind)) for other in others if tx.first(_matching(tx, other).limit(1))}
    return sorted(found)


def resolve_kind(tx: Transaction, text: str) -> tuple[str, str]:
    """The one group and kind that the text means."""
    if not (found := fitting_kinds(tx, text)):
        if namesakes := named(tx, text, Match.WHOLE, limit=5):
            step = "for an object of that name, write " + " or ".join(map(spelled, namesakes))
        elif known := kinds(tx):
            step = "it has " + ", ".join(sorted({kind for _, kind in known}))
        else:
            step = (
                f"it has nothing of the cluster {tx.cluster!r}, so check that name and DECKLOG_DATABASE_URL"
            )
        raise NotRecorded(f"history has no kind {text!r}; {step}")
    # The core group wins, as it does for kubectl.
    if len(found) > 1 and found[0][0] and not text.lower().endswith(f".{found[0][0]}"):
        raise Ambiguous(
            f"{text!r} fits several kinds; write one of " + ", ".join(f"{k}.{g}" for g, k in found)
        )
    return found[0]


def kinds(tx: Transaction) -> dict[tuple[str, str], set[str]]:
    """Each group and kind in history, with the lower-case names that it goes by."""
    known: dict[tuple[str, str], set[str]] = {}
    for feed in tx.rows(feeds.select().filter_by(cluster=tx.cluster)):
        names = known.setdefault((feed.api_group, feed.kind), set())
        names.update((feed.kind.lower(), feed.plural, *feed.names.split()))
    for group, kind in _mentioned_kinds(tx):
        # A kind that was written but never watched has no discovery data here.
        lower = kind.lower()
        known.setdefault((group, kind), {lower, f"{lower}s", f"{lower}es", f"{lower[:-1]}ies"})
    return known


def _mentioned_kinds(tx: Transaction) -> Iterator[tuple[str, str]]:
    # One index seek per kind, where DISTINCT would read every object.
    query = (
        sa.select(objects.c.api_group, objects.c.kind).filter_by(cluster=tx.cluster).order_by(objects.c.kind)
    )
    last = ""
    while row := tx.first(query.where(objects.c.kind > last).limit(1)):
        last = row.kind
        yield row.api_group, row.kind
