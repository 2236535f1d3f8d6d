"""Finds the write that made a change, or finds that none did, or that history cannot tell.

The API server answers a write with the new version, so the best evidence is an answer that is the change's
version. That proves it for a creation, and for a write that named the version before. A forced write that
changes nothing is answered with someone else's version, so there managedFields must agree. A deletion has no
version of its own, and is matched by the object's uid. A write that got no answer can only be likely.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from decklog.apply.patches import is_within
from decklog.data.answers import metadata_of, type_of
from decklog.data.objects import digest
from decklog.data.streams.events import ChangeType
from decklog.data.streams.records import Verb
from decklog.store.db import schema
from decklog.store.db.database import Transaction
from decklog.store.db.schema import object_id, writes
from decklog.store.query.diff import ObjectDiff
from decklog.store.query.history import WriteOutcome
from decklog.store.query.why import sent
from decklog.store.query.why.asking import once
from decklog.store.query.why.chain import Doubt
from decklog.store.query.why.changes import Change, has_no_request
from decklog.store.query.why.sent import CLOCK_SKEW_SECONDS, SLACK_SECONDS, Sent
from decklog.store.query.writes import as_asked, is_forced

_CANDIDATES = 24
_MAY_HAVE_LANDED = writes.c.outcome.in_([WriteOutcome.UNKNOWN.value, WriteOutcome.FAILED.value])


class Author(NamedTuple):
    """With no `write`, no reconcile made the change, unless it is `unclear`."""

    write: Sent | None = None
    doubt: Doubt | None = None
    unclear: bool = False


@once
def author_of(tx: Transaction, change: Change) -> Author:
    if change.write is not None:
        if change.is_idle:  # The patch may have undone an edit that nobody saw.
            return Author(unclear=True)
        return _hedged(tx, change, _judge_answered(change, [change.write, *change.rivals]))
    if change.event is None or change.is_a_guess or has_no_request(change):
        return Author()
    targets = sent.namesakes(tx, change.ref)
    if change.type is not ChangeType.DELETED and not _begins_deletion(change):
        found = _hedged(tx, change, _judge_answered(change, _answered_with(tx, change, targets)))
        if found != Author():
            return found
        managers = change.difference().managers()
        if managers and not any(manager.startswith("decklog") for manager in managers):
            return found
        if prefix := change.type is ChangeType.ADDED and metadata_of(change.after).generate_name:
            nameless = object_id(tx.cluster, msgspec.structs.replace(change.ref, name=""))
            targets = [*targets, nameless] if change.ref.name.startswith(prefix[:58]) else targets
        near = _near(tx, change, targets, _MAY_HAVE_LANDED)
    else:
        uid = metadata_of(change.after).uid
        near = [each for each in _near(tx, change, targets) if each.asked.uid == uid]
        if (found := _judge_answered(change, near)) != Author():
            return found
    return _judge_unanswered(change, near)


def _hedged(tx: Transaction, change: Change, found: Author) -> Author:
    """An earlier attempt that got no answer may have left a forced patch nothing to do."""
    if found.write and is_forced(found.write.write) and not found.doubt:
        lost = _near(tx, change, sent.namesakes(tx, change.ref), _MAY_HAVE_LANDED)
        if _judge_unanswered(change, lost) != Author():
            return Author(found.write, Doubt.FORCED)
    return found


def may_hide_a_repair(tx: Transaction, change: Change, since: float) -> bool:
    """Whether a patch that got no answer may have made a listed version, by undoing an unseen edit."""
    if change.single or change.event is None or change.type is not ChangeType.MODIFIED:
        return False
    uid = metadata_of(change.after).uid
    return any(
        each.is_unanswered
        and is_forced(each.write)
        and each.asked.uid in ("", uid)
        and since - CLOCK_SKEW_SECONDS <= each.write.at <= change.at + CLOCK_SKEW_SECONDS
        and not each.surely_left_alone(change.after)
        for each in _near(tx, change, sent.namesakes(tx, change.ref), _MAY_HAVE_LANDED)
    )


def _begins_deletion(change: Change) -> bool:
    if change.type is not ChangeType.MODIFIED or change.before is None:
        return False
    return bool(metadata_of(change.after).deletion_timestamp) > bool(
        metadata_of(change.before).deletion_timestamp
    )


def _near(tx: Transaction, change: Change, targets: Sequence[int], *where: Any) -> list[Sent]:
    """The last writes before the change, however long before: a watch that resumes delivers it late.

    The first writes after it count too, since the two times come from different clocks.
    """
    where = (*where, writes.c.outcome != WriteOutcome.SHADOW.value)
    soon_after = (writes.c.at > change.at, writes.c.at <= change.at + SLACK_SECONDS)
    found: list[Any] = []
    for target in targets:
        # The limit comes before the other conditions, so that a long history is never read to its start.
        latest = sent.rows(tx, target, writes.c.at <= change.at, limit=_CANDIDATES)
        since = min(latest[-1].at, change.at - CLOCK_SKEW_SECONDS) if latest else change.at
        found += sent.rows(tx, target, writes.c.at.between(since, change.at), *where, limit=4 * _CANDIDATES)
        found += sent.rows(tx, target, *soon_after, *where, limit=_CANDIDATES // 4, oldest_first=True)
    return sent.load(tx, found)


def _answered_with(tx: Transaction, change: Change, targets: Sequence[int]) -> list[Sent]:
    """The successful writes whose answer is the change's version."""
    name, new = digest(change.after), metadata_of(change.after)
    fits = (writes.c.answer == schema.answer_key(name)) | (writes.c.resource_version == new.resource_version)
    where = (fits, writes.c.outcome == WriteOutcome.OK.value)
    usual = writes.c.at.between(change.at - SLACK_SECONDS, change.at + SLACK_SECONDS)
    rows = [row for target in targets for row in sent.rows(tx, target, usual, *where, limit=_CANDIDATES)]

    def is_that_version(each: Sent) -> bool:
        if each.write.after == name:
            return True
        answer = metadata_of(each.answer)
        if (answer.uid, answer.resource_version) != (new.uid, new.resource_version):
            return False
        # A restored etcd uses its numbers again, so the content must agree where it can be compared.
        comparable = type_of(each.answer) == type_of(change.after) and not change.ref.is_secret
        return not (comparable and ObjectDiff(each.answer, change.after).changes)

    return list(filter(is_that_version, sent.load(tx, rows) if rows else _near(tx, change, targets, *where)))


def _judge_answered(change: Change, found: Sequence[Sent]) -> Author:
    """Which of these writes, if any, made the change rather than only being shown it."""
    found = sorted(found, key=lambda each: each.write.at)
    if change.type is ChangeType.DELETED:
        return Author(next((each for each in found if each.removed_the_object), None))
    found = [each for each in found if each.outcome is WriteOutcome.OK]
    old = metadata_of(change.before).resource_version
    if _begins_deletion(change):
        deletions = [each for each in found if each.write.verb is Verb.DELETE]
        if proven := next((each for each in deletions if each.asked.resource_version == old), None):
            return Author(proven)
        return _likely(change, [each for each in deletions if not each.asked.resource_version], Doubt.FORCED)
    found = [each for each in found if each.write.verb is not Verb.DELETE and not each.removed_the_object]
    for each in found:
        created = change.type is ChangeType.ADDED and not each.write.before
        named = each.asked.resource_version
        if created or (named and (each.write.verb is Verb.PATCH or named == old)):
            return Author(each)
    if not found or (change.type is ChangeType.ADDED and change.single):
        return Author()
    found = [each for each in found if not change.is_comparable or _explains(change, each)]
    if not (managers := change.difference().managers()):
        return _likely(change, found, Doubt.FORCED)
    if not (ours := [each for each in found if any(map(each.is_by, managers))]):
        return Author()
    # All of a controller's keys share one manager, so two that force the same at once cannot be told apart.
    first, *later = ours
    answered_by = first.record.started + first.record.duration
    if change.write is None:  # Otherwise the change has the time at which its write was sent.
        answered_by = min(answered_by, change.at)
    overlap = any(each.serial != first.serial and each.write.at <= answered_by for each in later)
    return Author(first, Doubt.FORCED if overlap else None)


def _judge_unanswered(change: Change, found: Sequence[Sent]) -> Author:
    old, new = metadata_of(change.before), metadata_of(change.after)
    deleted = change.type is ChangeType.DELETED
    managers = [] if deleted else change.difference().managers()

    def fits(each: Sent) -> bool:
        asked, verb = each.asked, each.write.verb
        if not each.is_unanswered or asked.uid not in ("", new.uid):
            return False
        if managers and verb is not Verb.DELETE and not any(map(each.is_by, managers)):
            return False
        conditional = verb in (Verb.PATCH, Verb.DELETE) and asked.resource_version
        if change.single and conditional and asked.resource_version != old.resource_version:
            return False
        if deleted:
            held = bool(old.finalizers) and change.single
            return asked.finalizers == [] or (verb is Verb.DELETE and not held)
        if verb is Verb.DELETE or _begins_deletion(change):
            return verb is Verb.DELETE and _begins_deletion(change)
        return _explains(change, each)

    return _likely(change, list(filter(fits, found)), Doubt.UNANSWERED)


def _likely(change: Change, found: Sequence[Sent], doubt: Doubt) -> Author:
    """The one write that fits. With two, or one that seems to have come too late, history cannot tell."""
    found = [each for each in found if each.write.at <= change.at + CLOCK_SKEW_SECONDS]
    in_time = [each for each in found if each.write.at <= change.at]
    if len({each.serial for each in in_time}) == 1:
        return Author(in_time[0], doubt)
    return Author(unclear=bool(found))


def _explains(change: Change, each: Sent) -> bool:
    """Whether the request, carried out on the version before, would change one of the changed fields."""
    if change.ref.is_secret:
        if change.type is ChangeType.ADDED:
            return True
        return each.write.verb is not Verb.CREATE and bool(change.difference(by=each).changes)
    if change.type is ChangeType.ADDED:
        asked, made = (msgspec.json.decode(body)["metadata"] for body in (each.write.body, change.after))
        return not change.single or (not each.write.before and is_within(_names(asked), _names(made)))
    if each.write.verb is Verb.CREATE:
        return False
    expected = {
        found.path for found in ObjectDiff(change.before, as_asked(each.write, change.before)).changes
    }
    return any(found.path in expected for found in change.difference().changes)


def _names(metadata: dict[str, Any]) -> dict[str, Any]:
    """What tells apart the objects that different reconciles create under one `generateName`."""
    return {name: metadata.get(name) for name in ("generateName", "labels", "annotations", "ownerReferences")}
