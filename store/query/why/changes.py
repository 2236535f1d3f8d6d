"""Lists the changes of one object, from its events and from what reconciles saw of it.

Usually one event is one change, made by one request. But an event that a listing revealed can stand for many,
and an object that is not watched has no events at all. There, the versions that reconciles read and were
answered with fill in. They part each reconcile's own change from what others did in between.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, dropwhile, islice, pairwise, takewhile
from typing import Any

from decklog.data.answers import metadata_of, type_of
from decklog.data.filters import is_metadata_only
from decklog.data.objects import Ref, digest
from decklog.data.streams.events import ChangeType
from decklog.store.db import contents, schema
from decklog.store.db.database import Transaction
from decklog.store.db.errors import NotRecorded
from decklog.store.db.schema import object_id
from decklog.store.db.walking import along
from decklog.store.query import events
from decklog.store.query.diff import ObjectDiff
from decklog.store.query.events import Event
from decklog.store.query.versions import last_event_by
from decklog.store.query.why import sent
from decklog.store.query.why.sent import CLOCK_SKEW_SECONDS, Sent
from decklog.store.query.writes import as_watched, is_forced, without_patch

_LARGEST_PAGE = 128
_CHANGES_IN_ONE_EVENT = 1000  # How far a change is looked for among those that one listing revealed.
_SECRET_VERSIONS = 1000


@dataclass(frozen=True)
class Change:
    ref: Ref
    type: ChangeType
    at: float
    after: bytes
    """For a deletion, the object's last state."""
    before: bytes | None = field(compare=False)
    """None when the object did not exist, or that version is not stored."""
    single: bool = False
    """Whether one request made it. Otherwise it was only noticed at `at`, and may have taken several."""
    event: Event | None = field(compare=False, default=None)
    """The event that has the resulting version."""
    revealed_by: Event | None = field(compare=False, default=None)
    """The event that this change is a part of."""
    write: Sent | None = field(compare=False, default=None)
    """The write whose answer is the resulting version, if that is how the change is known."""
    rivals: tuple[Sent, ...] = field(compare=False, default=())
    """Other writes that got the same answer."""

    @property
    def is_idle(self) -> bool:
        """Whether it is a forced patch that shows no effect. A Secret's versions cannot show that."""
        forced = self.write is not None and self.type is ChangeType.MODIFIED and is_forced(self.write.write)
        return forced and not self.ref.is_secret and not self.difference().changes

    @property
    def is_a_guess(self) -> bool:
        """A listing lacked the object, and nothing tells whether it left the feed's filter or was deleted."""
        return self.type is ChangeType.LEFT and not self.single

    @property
    def is_comparable(self) -> bool:
        return self.type is ChangeType.ADDED or (self.type is ChangeType.MODIFIED and self.before is not None)

    def difference(self, field: str | None = None, by: Sent | None = None) -> ObjectDiff:
        """`by` is the write that made it, which tells more of a Secret than its versions do."""
        if self.type is ChangeType.DELETED:
            return ObjectDiff(self.after, None, field=field)
        through, request = () if self.single else None, by.write.body if by and self.single else None
        return ObjectDiff(self.before, self.after, field=field, through=through, request=request)


def events_of(tx: Transaction, ref: Ref, *conditions: Any, limit: int) -> list[Event]:
    return events.select(tx, [object_id(tx.cluster, ref)], *conditions, limit=limit)


def bodies_of(tx: Transaction, found: list[Event]) -> dict[str, bytes]:
    return contents.load(tx, [name for event in found for name in (event.digest, event.previous) if name])


def difference_of(event: Event, bodies: dict[str, bytes], field: str | None) -> ObjectDiff:
    return _whole(event, bodies).difference(field)


def difference_between(
    tx: Transaction, ref: Ref, older: bytes | None, newer: bytes | None, field: str | None
) -> ObjectDiff:
    """Compare two stored versions. What is known of a Secret's values comes from the versions between."""
    through: list[bytes | None] | None = None
    if ref.is_secret and older and newer:
        stored = schema.events.c
        for last in events_of(tx, ref, stored.digest == bytes.fromhex(digest(newer)), limit=1):
            found = events_of(tx, ref, stored.id <= last.id, limit=_SECRET_VERSIONS)
            first = next((n for n, event in enumerate(found) if event.previous == digest(older)), None)
            if first is not None and all(_is_plain_edit(event, last) for event in found[: first + 1]):
                between = found[1 : first + 1]
                bodies = bodies_of(tx, between)
                through = [bodies[event.digest] for event in reversed(between)]
    return ObjectDiff(older, newer, field=field, through=through)


def _is_plain_edit(event: Event, like: Event) -> bool:
    return event.type is ChangeType.MODIFIED and not event.listed and event.feed.form == like.feed.form


def up_to(tx: Transaction, ref: Ref, until: float | None) -> Iterator[Change]:
    """The object's changes up to a time, newest first."""
    stored = schema.events.c
    last_id = None if until is None else last_event_by(tx, stored.at, until)
    found = events_of(tx, ref, *([] if last_id is None else [stored.id <= last_id]), limit=1)
    if last_id is None or not events_of(tx, ref, stored.id > last_id, limit=1):
        yield from _after_the_last_event(tx, ref, found[0] if found else None, until)
    if found:
        yield from from_event(tx, found[0])


def from_event(tx: Transaction, start: Event) -> Iterator[Change]:
    """The changes that an event stands for and all before them, newest first."""
    yield from _in_events(tx, [start])
    yield from _before_event(tx, start)


def _before_event(tx: Transaction, start: Event) -> Iterator[Change]:
    below, size = start.id, 2
    while page := events_of(tx, start.ref, schema.events.c.id < below, limit=size):
        # A feed of another form, such as another API version, has the same changes again.
        yield from _in_events(tx, [event for event in page if event.feed.form == start.feed.form])
        if len(page) < size:
            return
        below, size = page[-1].id, min(size * 4, _LARGEST_PAGE)


def _in_events(tx: Transaction, found: list[Event]) -> Iterator[Change]:
    bodies = bodies_of(tx, found)
    for event in found:
        whole = _whole(event, bodies)
        yield from (
            _parts(tx, whole, event) if event.listed and event.type is not ChangeType.LEFT else (whole,)
        )


def of_event(tx: Transaction, event: Event) -> Change:
    """The change that gave an event its version."""
    return next(_in_events(tx, [event]), None) or _whole(event, bodies_of(tx, [event]))


def before(tx: Transaction, change: Change) -> Iterator[Change]:
    """The object's earlier changes, newest first."""
    if (event := change.revealed_by) and not event.listed:
        return _before_event(tx, event)
    found = from_event(tx, event) if event else up_to(tx, change.ref, change.at)
    next(dropwhile(lambda other: other != change, islice(found, _CHANGES_IN_ONE_EVENT)), None)
    return found


def _whole(event: Event, bodies: dict[str, bytes]) -> Change:
    if event.digest not in bodies:
        raise NotRecorded(f"a version of {event.ref} is not stored; retention may be removing it just now")
    old = None if event.type is ChangeType.ADDED else bodies.get(event.previous)
    return Change(event.ref, event.type, event.at, bodies[event.digest], old, not event.listed, event, event)


def _number(body: bytes | None) -> int:
    """A version's place in the order of its object's versions; 0 if it has none."""
    version = metadata_of(body).resource_version
    return int(version) if version.isascii() and version.isdigit() else 0


def is_older(one: bytes, other: bytes) -> bool:
    """Whether one version was stored before the other. All kinds that share an etcd share its numbers."""
    return _number(one) < _number(other)


def has_no_request(change: Change) -> bool:
    """Whether the version did not move on, as after a restore of etcd or when a CRD gains a default."""
    old, new = metadata_of(change.before), metadata_of(change.after)
    noticed = change.type is ChangeType.MODIFIED and not change.single and change.event is not None
    return noticed and old.uid == new.uid and 0 < _number(change.after) <= _number(change.before)


def _parts(tx: Transaction, whole: Change, event: Event) -> Iterator[Change]:
    """Split what a listing revealed at the writes that were sent while the watch was away."""
    if has_no_request(whole):
        # How much is stored of a Secret depends on the release, and on the annotations that are declared.
        if not (whole.ref.is_secret and _number(whole.after) == _number(whole.before)):
            yield whole
        return
    stored, target = schema.events.c, object_id(tx.cluster, event.ref)
    earlier = along(tx, schema.events.select().with_only_columns(stored.at), stored, target)
    last_seen = tx.scalar(earlier.where(stored.id < event.id, stored.at < event.at).limit(1))
    uid, oldest, newest = metadata_of(whole.after).uid, _number(whole.before), _number(whole.after)
    deleted = event.type is ChangeType.DELETED

    def is_a_part(each: Sent) -> bool:
        if each.removed_the_object:
            return deleted and each.asked.uid == uid
        if metadata_of(each.answer).uid != uid or not _same_form(each.answer, whole.after):
            return False
        return oldest < _number(each.answer) and (deleted or _number(each.answer) <= newest)

    def may_lead_to_one(each: Sent) -> bool:
        return is_a_part(each) or each.write.at > (last_seen or 0) - CLOCK_SKEW_SECONDS

    sent_before = sent.accepted(tx, event.ref, None, event.at + CLOCK_SKEW_SECONDS)
    groups = sent.as_applied(filter(is_a_part, takewhile(may_lead_to_one, sent_before)))
    if (group := next(groups, None)) is None:
        yield whole
        return
    latest, parts = group[0], _from_writes(tx, event.ref, chain([group], groups), whole.before, event)
    if latest.removed_the_object or (not deleted and _number(latest.answer) == newest):
        yield replace(next(parts), event=event)
    else:
        known = as_watched(event.ref, latest.answer)
        yield replace(whole, before=known, type=event.type if deleted else ChangeType.MODIFIED)
    yield from parts


def _after_the_last_event(
    tx: Transaction, ref: Ref, last: Event | None, until: float | None
) -> Iterator[Change]:
    """What only writes show: the kind is not watched, or is no longer, or the watch is behind."""
    if last is None:
        usable = filter(_is_usable, sent.accepted(tx, ref, None, until))
        return _from_writes(tx, ref, sent.as_applied(usable), None, None)
    body, gone = _whole(last, bodies_of(tx, [last])).after, last.type is ChangeType.DELETED
    uid = metadata_of(body).uid

    def is_later(each: Sent) -> bool:
        same_object = uid in (each.asked.uid, metadata_of(each.answer).uid)
        if not _is_usable(each) or (gone and same_object):
            return False
        if each.removed_the_object:
            return same_object or each.write.at > last.at
        return _number(each.answer) > _number(body) and (same_object or each.write.at > last.at)

    writes = filter(is_later, sent.accepted(tx, ref, last.at - CLOCK_SKEW_SECONDS, until))
    return _from_writes(tx, ref, sent.as_applied(writes), None if gone else body, None)


def _is_usable(each: Sent) -> bool:
    return each.removed_the_object or bool(metadata_of(each.answer).uid)


def _same_form(one: bytes | None, other: bytes | None) -> bool:
    """Two API versions of an object differ everywhere, and so does its metadata alone from the whole."""
    return type_of(one) == type_of(other) and is_metadata_only(one or b"") == is_metadata_only(other or b"")


def _from_writes(
    tx: Transaction, ref: Ref, groups: Iterator[list[Sent]], base: bytes | None, event: Event | None
) -> Iterator[Change]:
    """Each version's own change, and what others did between two versions. `base` is the one before all.

    A group has the writes that were answered with one version, as `sent.as_applied` gives them.
    """
    for group, older in pairwise(chain(groups, [None])):
        assert group is not None
        known = base
        if older is not None:
            known = None if older[0].removed_the_object else as_watched(ref, older[0].answer)
        tried = (_own_change(tx, ref, each, known, event) for each in group)
        first = next(tried)
        made = next((each for each in chain([first], tried) if not each.is_idle), first)
        before_it = list(_by_others(ref, known, made.before, made.at, event))
        made = replace(made, rivals=tuple(each for each in group if each is not made.write))
        # After an idle patch, the version is the work of those others, unless it may have undone their edit.
        if not (made.is_idle and before_it and all(each.surely_left_alone(made.after) for each in group)):
            yield made
        yield from before_it


def _own_change(tx: Transaction, ref: Ref, each: Sent, known: bytes | None, event: Event | None) -> Change:
    """What a write changed, given the latest version that is known to have come before its answer."""
    write, answer = each.write, as_watched(ref, each.answer)
    start = as_watched(ref, contents.load(tx, [write.before]).get(write.before)) if write.before else None
    uid = each.asked.uid or metadata_of(answer).uid
    if metadata_of(known).uid == uid and _number(known) > _number(start):
        start = known
    if each.removed_the_object:
        type_, after = ChangeType.DELETED, start or write.body
    else:
        assert answer is not None
        type_, after = ChangeType.MODIFIED if write.before or start else ChangeType.ADDED, answer
        if is_forced(write):
            start = without_patch(write, answer, start)
    return Change(ref, type_, write.at, after, start, True, None, event, each)


def _by_others(
    ref: Ref, old: bytes | None, new: bytes | None, at: float, event: Event | None
) -> Iterator[Change]:
    """What must have happened between two versions that reconciles saw, newest first."""
    if old and new and metadata_of(old).uid == metadata_of(new).uid:
        change = Change(ref, ChangeType.MODIFIED, at, new, old, revealed_by=event)
        if _same_form(old, new) and change.difference().changes:
            yield change
        return
    if new:
        yield Change(ref, ChangeType.ADDED, at, new, None, revealed_by=event)
    if old:
        yield Change(ref, ChangeType.DELETED, at, old, old, revealed_by=event)
