"""Puts the chain together, from the change that was asked about back to an origin."""

from collections.abc import Iterator

import msgspec
import sqlalchemy as sa

from decklog.data.answers import metadata_of
from decklog.data.objects import Ref
from decklog.data.streams.events import ChangeType
from decklog.store.db import positions, schema
from decklog.store.db.database import Transaction, storable
from decklog.store.db.errors import Ambiguous, NotRecorded
from decklog.store.db.positions import StoredStream
from decklog.store.query import gaps, history, objects, records
from decklog.store.query.diff import Sameness
from decklog.store.query.events import Event
from decklog.store.query.history import Reconcile
from decklog.store.query.versions import last_event_by
from decklog.store.query.why import changes
from decklog.store.query.why.asking import walk_indexes
from decklog.store.query.why.authors import Author, author_of, may_hide_a_repair
from decklog.store.query.why.causes import Inquiry, deletion_request
from decklog.store.query.why.chain import Chain, Link, Origin, Step
from decklog.store.query.why.changes import Change
from decklog.store.query.why.mutations import mutations_in
from decklog.store.query.why.sent import CLOCK_SKEW_SECONDS, SLACK_SECONDS

MAX_STEPS = 20
MAX_VERSIONS = 10_000
"""How far back the last change of a field is looked for."""


def owns(owner: Ref, body: bytes) -> bool:
    """Whether an object names this owner."""
    references = metadata_of(body).owner_references or ()
    return any((each.kind, each.name) == (owner.kind, owner.name) for each in references)


def find(tx: Transaction, text: str, namespace: str | None = None, remote: str | None = None) -> Ref:
    """As `objects.find`, and also in remote clusters: the named one, or any if no local object fits."""
    try:
        if remote is None:
            return objects.find(tx, text, namespace)
        absent = NotRecorded(f"no reconcile wrote to {text} in a remote cluster called {remote!r}")
    except NotRecorded as error:
        absent = error
    wanted, row = objects.parse(tx, text, namespace), schema.objects.c
    where = row.remote != "" if remote is None else row.remote == storable(remote)
    query = sa.select(*objects.REF_COLUMNS).where(row.id.in_(objects.few_ids(tx, wanted) or ()), where)
    found = [Ref(*each) for each in tx.rows(query.order_by(row.remote, row.namespace).limit(4))]
    if not (found and wanted.name):
        raise absent
    if len(found) > 1:
        raise Ambiguous(
            f"{text} fits {', '.join(map(str, found[:3]))}; name its remote cluster and its namespace"
        )
    return found[0]


def explain(tx: Transaction, ref: Ref, *, field: str | None = None, until: float | None = None) -> Chain:
    """Why an object, or one field of it, last changed up to a time."""
    walk_indexes(tx)
    found = changes.up_to(tx, ref, until)
    if (change := next(found, None) if field is None else _last_change(tx, ref, found, field)) is None:
        raise NotRecorded(f"history has no such change of {ref}; `decklog events` lists what it has")
    return _follow(tx, Link.ASKED, change, field)


def explain_event(tx: Transaction, event: Event) -> Chain:
    walk_indexes(tx)
    return _follow(tx, Link.ASKED, changes.of_event(tx, event))


def step_of(tx: Transaction, event: Event) -> Step:
    """What an event changed and who made it, without the causes."""
    walk_indexes(tx)
    change = changes.of_event(tx, event)
    return _step(tx, Link.ASKED, change, author_of(tx, change), None)


def explain_reconcile(tx: Transaction, reconcile: Reconcile) -> Chain:
    """The changes that led to a reconcile."""
    walk_indexes(tx)
    cause = Inquiry(tx, records.outline(tx, reconcile.serial)).cause().found
    return Chain([], cause) if isinstance(cause, Origin) else _follow(tx, *cause)


def _last_change(tx: Transaction, ref: Ref, found: Iterator[Change], field: str) -> Change | None:
    """The latest of the changes that concerns the field. A deletion changes every field there was."""
    looked, ever_there = 0, False
    for looked, change in enumerate(found, 1):
        difference = change.difference(field)
        if change.type is ChangeType.MODIFIED and change.before is None and not change.single:
            # History of the object begins here, and nothing tells which fields this edit touched.
            ever_there |= bool(difference.changes)
            break
        if difference.changes and ref.is_secret:  # A reconcile's request tells which values it left alone.
            difference = change.difference(field, author_of(tx, change).write)
        if difference.changes:
            return change
        ever_there |= difference.sameness is Sameness.SAME_FIELD
        if looked == MAX_VERSIONS:
            raise NotRecorded(
                f"{field} is the same in the last {looked} versions of {ref}; ask about an earlier time"
            )
    if not looked:
        return None
    if ever_there:
        raise NotRecorded(f"history does not reach back to when {field} of {ref} was set")
    raise NotRecorded(f"no stored version of {ref} has {field}; check the path with `decklog get`")


def _follow(tx: Transaction, link: Link, change: Change, field: str | None = None) -> Chain:
    """Add causes until one is an origin, or the chain goes round or gets too long."""
    steps: list[Step] = []
    visited = {change}
    while True:
        author = author_of(tx, change)
        step = _step(tx, link, change, author, field)
        cause: tuple[Link, Change] | Origin
        if (write := author.write) is None:
            cause = _without_reconcile(tx, change, author, step)
        elif step.cluster:
            cause = Origin.ELSEWHERE
        else:
            cause, previous_version = Inquiry(tx, write.record, change, write, field).cause()
            step = msgspec.structs.replace(step, previous_version=previous_version)
        steps.append(step)
        if isinstance(cause, Origin):
            return Chain(steps, cause)
        (link, change), field = cause, None
        if len(steps) == MAX_STEPS or change in visited:
            return Chain(steps, Origin.LOOP)
        visited.add(change)


def _step(tx: Transaction, link: Link, change: Change, author: Author, field: str | None) -> Step:
    """Describe a change: what it changed, who changed it, and the reconcile behind it if there is one."""
    difference, write = change.difference(field, author.write), author.write
    found, managers = (difference.changes, difference.managers()) if change.is_comparable else ([], [])
    step = Step(
        link,
        change.ref,
        change.at,
        change.event,
        found,
        managers,
        type=change.type,
        mutations=mutations_in(tx, change, found, field),
    )
    if write is None:
        return step
    return msgspec.structs.replace(
        step,
        reconcile=history.lines(tx, [write.serial])[0],
        triggers=write.record.triggers,
        certain=author.doubt is None,
        doubt=author.doubt,
        cluster="" if write.cluster == tx.cluster else write.cluster,
    )


def _without_reconcile(
    tx: Transaction, change: Change, author: Author, step: Step
) -> tuple[Link, Change] | Origin:
    """What lies behind a change that no recorded write is known to have made.

    It is put down to someone outside only if history is whole at that time, since the write's record could
    otherwise be lost, and only if no field manager of decklog's had a part in it.
    """
    if changes.has_no_request(change):
        return Origin.NO_REQUEST
    if change.is_a_guess:
        return Origin.NOT_RECORDED
    first_seen = change.type is ChangeType.ADDED and not change.single
    since = change.at
    if not (change.single or first_seen) and (earlier := next(changes.before(tx, change), None)):
        since = earlier.at
    if since < (gaps.pruned_until(tx) or 0) or gaps.between(
        tx, since - CLOCK_SKEW_SECONDS, change.at, stream=StoredStream.HISTORY, limit=1
    ):
        return Origin.NOT_RECORDED
    if first_seen:
        return Origin.FIRST_SEEN
    is_ours = any(manager.startswith("decklog-") for manager in step.managers)
    if author.unclear or is_ours or may_hide_a_repair(tx, change, since):
        return Origin.UNMATCHED
    if not step.managers and _may_await_its_intent(tx, change):
        return Origin.NOT_RECORDED
    if change.type is not ChangeType.DELETED:
        return Origin.OUTSIDE
    if request := deletion_request(tx, change):
        return Link.DELETION_REQUESTED, request
    return (Link.OWNER_DELETED, gone) if (gone := _deleted_owner(tx, change)) else Origin.OUTSIDE


def _may_await_its_intent(tx: Transaction, change: Change) -> bool:
    """An intent is in HISTORY before its write is sent, and so before any reconcile that started later."""
    if not positions.has_backlog(tx):
        return False
    row = schema.reconciles.c
    later = sa.select(row.serial).where(
        row.cluster == tx.cluster, row.started > change.at + CLOCK_SKEW_SECONDS
    )
    return tx.first(later.order_by(row.started).limit(1)) is None


def _deleted_owner(tx: Transaction, change: Change) -> Change | None:
    stored = schema.events.c
    owners = metadata_of(change.after).owner_references or ()
    since = last_event_by(tx, stored.at, change.at - SLACK_SECONDS) if owners else 0
    deleted = stored.type == ChangeType.DELETED.value
    just_before = (deleted, stored.id > since, stored.at <= change.at + CLOCK_SKEW_SECONDS)
    for owner in owners:
        for namespace in {change.ref.namespace, ""}:
            ref = Ref(owner.api_version.rpartition("/")[0], owner.kind, namespace, owner.name)
            for event in changes.events_of(tx, ref, *just_before, limit=4):
                gone = changes.of_event(tx, event)
                # A deletion that a listing revealed has no version of its own to compare.
                first = not (change.single and gone.single) or changes.is_older(gone.after, change.after)
                if first and metadata_of(gone.after).uid == owner.uid:
                    return gone
    return None
