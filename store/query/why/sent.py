"""Finds the writes that were sent to an object, each with the record of its reconcile."""

from collections.abc import Iterable, Iterator, Sequence
from time import gmtime, strftime
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from decklog.data.answers import Metadata, metadata_of
from decklog.data.managed_fields import entries_of
from decklog.data.objects import Ref, version_number
from decklog.data.streams.records import Record, Verb, Write
from decklog.store.db import contents
from decklog.store.db.database import Transaction, storable
from decklog.store.db.schema import clusters, object_id, objects, reconciles, writes
from decklog.store.query import records
from decklog.store.query.history import WriteOutcome
from decklog.store.query.why.asking import once
from decklog.store.query.writes import is_manager_of

SLACK_SECONDS = 300
"""How far apart the times of a write and its event may usually be. A write gets its time before it waits for
its intent to be stored, and from another machine's clock than the event does."""
CLOCK_SKEW_SECONDS = 2

_LARGEST_PAGE = 128
_OVERTAKEN = 64  # How many later versions may have been made while one write was under way.


class Sent(NamedTuple):
    """A write, and the reconcile that sent it."""

    cluster: str
    serial: int
    record: Record
    write: Write
    outcome: WriteOutcome
    answer: bytes | None
    """None when there was none, or it is not stored."""

    @property
    def asked(self) -> Metadata:
        """What the request said of the object: above all, which uid and version it had to have."""
        return metadata_of(self.write.body)

    @property
    def version(self) -> int:
        """That of the answer; 0 if there is none."""
        return version_number(metadata_of(self.answer).resource_version)

    @property
    def is_unanswered(self) -> bool:
        """Whether it may have landed, though no answer said so. A server error can follow a stored write."""
        failure = self.write.failure
        return self.outcome is WriteOutcome.UNKNOWN or (failure is not None and failure.code >= 500)

    @property
    def removed_the_object(self) -> bool:
        """Whether the answer shows that the object was gone once the request was carried out."""
        if self.outcome not in (WriteOutcome.OK, WriteOutcome.UNCHANGED):
            return False
        answer = metadata_of(self.answer)
        if self.write.verb is Verb.DELETE:
            return answer.deletion_timestamp is None or answer.is_finalized
        # The removal of the last finalizer is answered without a new version, since none is stored.
        same_version = answer.resource_version == self.asked.resource_version
        last_finalizer = self.asked.finalizers == [] and answer.deletion_timestamp is not None
        return answer.is_finalized or (last_finalizer and same_version and self.outcome is WriteOutcome.OK)

    def surely_left_alone(self, version: bytes) -> bool:
        """Whether a later version rules out that this patch put back what an unseen edit had altered.

        A patch that changes a value moves its field manager's time on. One that only removes leaves no trace.
        """
        entries = entries_of(msgspec.json.decode(version))
        if not entries or _removes(msgspec.json.decode(self.write.body)):
            return False
        times = [entry.get("time") for entry in entries if self.is_by(entry.get("manager", ""))]
        # The server notes whole seconds, in UTC, so the texts sort as the times do.
        sent = strftime("%Y-%m-%dT%H:%M:%S", gmtime(self.write.at - CLOCK_SKEW_SECONDS))
        return all(time and time < sent for time in times)

    def is_by(self, manager: str) -> bool:
        """Whether the write went out under this field manager."""
        return is_manager_of(self.record, manager)


def _removes(patch: object) -> bool:
    """Whether a merge patch can remove something: with a null, or with a list that lacks it."""
    return any(map(_removes, patch.values())) if isinstance(patch, dict) else isinstance(patch, list | None)


@once
def namesakes(tx: Transaction, ref: Ref) -> list[int]:
    """The ids under which writes to this object may be stored.

    A reconcile can reach a watched cluster as a remote one, also from under another cluster name in the same
    database. So a write under one of these ids counts only if it names the object's uid.
    """
    names = [name for (name,) in tx.rows(sa.select(clusters.c.name))]
    query = sa.select(objects.c.id).where(objects.c.cluster.in_(names))
    query = query.filter_by(
        kind=storable(ref.kind),
        name=storable(ref.name),
        namespace=storable(ref.namespace),
        api_group=storable(ref.group),
    )
    return [id_ for (id_,) in tx.rows(query)]


def rows(tx: Transaction, target: int, *where: Any, limit: int, oldest_first: bool = False) -> Sequence[Any]:
    """The rows of `writes` to one object that meet the conditions, newest first."""
    query = writes.select().where(writes.c.object == target, *where).limit(limit)
    return tx.rows(query.order_by(writes.c.at if oldest_first else writes.c.at.desc()))


def load(tx: Transaction, found: Sequence[Any]) -> list[Sent]:
    """The whole writes for rows of `writes`, in the same order."""
    query = sa.select(reconciles.c.serial, reconciles.c.cluster, *records.STORED)
    stored = tx.among(query, reconciles.c.serial, {row.reconcile for row in found})
    known = {serial: (cluster, records.unpack(rest)) for serial, cluster, *rest in stored}
    loaded = []
    for row in found:
        cluster, record = known[row.reconcile]
        write = next(write for write in record.writes if write.sequence == row.sequence)
        loaded.append(Sent(cluster, row.reconcile, record, write, WriteOutcome(row.outcome), None))
    answers: dict[str, bytes] = {}
    for cluster in {each.cluster for each in loaded}:
        digests = [each.write.after for each in loaded if each.cluster == cluster and each.write.after]
        answers |= contents.load(Transaction(tx.connection, cluster), digests)
    return [each._replace(answer=answers.get(each.write.after)) for each in loaded]


def as_applied(found: Iterable[Sent]) -> Iterator[list[Sent]]:
    """Writes that come newest first, grouped by the version that answered them, and in the versions' order.

    Writes that were under way together may have been carried out in any order. In a group, which has the
    earliest first, all but one found nothing to do.
    """
    waiting: list[list[Sent]] = []
    for each in found:
        while waiting and (len(waiting) > _OVERTAKEN or _is_complete(waiting, each)):
            yield waiting.pop(0)
        if group := next((group for group in waiting if group[0].version == each.version), None):
            group.insert(0, each)
        else:
            waiting.append([each])
            waiting.sort(key=lambda group: -group[0].version)
    yield from waiting


def _is_complete(groups: list[list[Sent]], earlier: Sent) -> bool:
    """Whether the first of the groups gets no more writes, now that those have come down to `earlier`.

    The write that made a version may have been sent long before the idle ones of its group, but it was still
    under way when the version below was made.
    """
    newest = groups[0][0]
    if _may_be_swapped(earlier, newest):
        return False
    if not (_are_ordered(earlier, newest) and earlier.version < newest.version):
        return True
    return len(groups) > 1 and not _may_be_swapped(earlier, groups[1][0])


def _are_ordered(earlier: Sent, later: Sent) -> bool:
    """Whether the two were answered with versions of one object."""
    if earlier.removed_the_object or later.removed_the_object or not earlier.version:
        return False
    return metadata_of(earlier.answer).uid == metadata_of(later.answer).uid


def _may_be_swapped(earlier: Sent, later: Sent) -> bool:
    overlap = later.write.at < earlier.record.started + earlier.record.duration + CLOCK_SKEW_SECONDS
    return _are_ordered(earlier, later) and (overlap or earlier.version == later.version)


def accepted(tx: Transaction, ref: Ref, since: float | None, until: float | None) -> Iterator[Sent]:
    """This cluster name's successful writes to an object in a period, newest first."""
    where = [writes.c.outcome == WriteOutcome.OK.value, writes.c.verb != Verb.EFFECT.value]
    where += [] if since is None else [writes.c.at > since]
    bound, size = [] if until is None else [writes.c.at <= until], 4
    while found := rows(tx, object_id(tx.cluster, ref), *where, *bound, limit=size):
        yield from load(tx, found)
        if len(found) < size:
            return
        bound, size = [writes.c.at < found[-1].at], min(size * 4, _LARGEST_PAGE)
