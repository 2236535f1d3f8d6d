"""Judges what `why` says of every stored change by the API server's audit log.

The log has the answer to each write, so it shows which request made each version, and its `auditID` names the
reconcile that sent it. Nothing here uses history's own way of matching writes to events.
"""

import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import msgspec
import sqlalchemy as sa

from decklog.store.db import schema
from decklog.store.db.database import Database
from decklog.store.query import events, why
from decklog.store.query.events import EventFilter
from decklog.store.query.objects import ObjectFilter

AUDIT_RULES = [
    {
        "level": "RequestResponse",
        "verbs": ["create", "patch", "delete"],
        "resources": [
            {"group": "", "resources": ["configmaps", "secrets"]},
            {"group": "chaos.decklog.test"},
            {"group": "rbac.authorization.k8s.io", "resources": ["roles"]},
        ],
    }
]
_RECONCILE = re.compile(r"([0-9a-f]{20})-\d+")
_BOOKKEEPING = ("resourceVersion", "managedFields")
_NOT_KNOWN = (why.Origin.UNMATCHED, why.Origin.NOT_RECORDED, why.Origin.NO_REQUEST)


@dataclass(frozen=True)
class Request:
    """A write that the server carried out."""

    id: str
    verb: str
    manager: str
    at: float
    done: float
    answer: dict = field(repr=False)
    is_forced: bool = False
    """Whether it is a patch that names no version."""

    @property
    def reconcile(self):
        """None for anyone else's request."""
        return (found := _RECONCILE.fullmatch(self.id)) and found[1]

    @property
    def removed(self):
        meta = self.answer["metadata"]
        if self.verb == "delete" and "deletionTimestamp" not in meta:
            return True
        return "deletionTimestamp" in meta and not meta.get("finalizers")


def stored_changes(database, namespace):
    """Each event with its object's uid, oldest first."""
    stored = events.stream(database, EventFilter(object=ObjectFilter(namespace=namespace)))
    return [(event, change.item.uid) for event, change in stored]


def requests_by_version(plane, offset, namespace):
    """By uid and resourceVersion, which is None for the request that removed the object."""
    with plane.audit_log.open("rb") as log:
        log.seek(offset)
        lines = [line for line in log if line.endswith(b"}\n") and namespace.encode() in line]
    found = defaultdict(list)
    for entry in map(msgspec.json.decode, lines):
        query = parse_qs(urlsplit(entry["requestURI"]).query)
        succeeded = entry.get("responseStatus", {}).get("code", 0) in (200, 201, 202)
        if not (succeeded and "responseObject" in entry) or "dryRun" in query:
            continue
        answer, times = entry["responseObject"], (entry["requestReceivedTimestamp"], entry["stageTimestamp"])
        at, done = (datetime.fromisoformat(time).timestamp() for time in times)
        named = b"resourceVersion" in msgspec.json.encode(entry.get("requestObject"))
        manager, is_forced = query.get("fieldManager", [""])[0], entry["verb"] == "patch" and not named
        request = Request(entry["auditID"], entry["verb"], manager, at, done, answer, is_forced)
        uid = answer["metadata"].get("uid") or answer.get("details", {}).get("uid")
        found[uid, None if request.removed else answer["metadata"]["resourceVersion"]].append(request)
    return found


class Inquest:
    """`answered` has the audit ids of the writes whose answers are stored. Those must be named."""

    def __init__(self, requests, answered, *, etcd_restored=False):
        self.counts = Counter()
        self._requests = requests
        self._answered = answered
        self._etcd_restored = etcd_restored

    def false_answers(self, database, changes):
        """A sentence for each."""
        earlier = defaultdict(list)
        for event, uid in changes:
            if event.type == "left" and event.listed:  # It has the version from before the change.
                with database.read() as tx:
                    if (blamed := why.step_of(tx, event).reconcile) is not None:
                        yield f"{event.ref} is missing from a listing, which is put down to {blamed.id}"
                    elif (origin := why.explain_event(tx, event).origin) not in _NOT_KNOWN:
                        yield f"{event.ref} is missing from a listing, yet the answer is {origin}"
                earlier[uid].append((event, []))
                continue
            makers = self._makers(uid, None if event.type == "deleted" else event.resource_version)
            with database.read() as tx:
                faults = [*self._wrong_author(tx, event, makers, earlier[uid])]
                faults += self._wrong_cause(tx, event, makers, earlier[uid])
            earlier[uid].append((event, makers))
            for fault in faults:
                yield f"{event.ref} {event.type} at version {event.resource_version}: {fault}, by {makers}"

    def _makers(self, uid, version):
        """A write that changes nothing gets the same answer later. The log cannot order two that overlap."""
        found = self._requests.get((uid, version), [])
        first_done = min((request.done for request in found), default=0)
        return [request for request in found if self._etcd_restored or request.at <= first_done]

    def _wrong_author(self, tx, event, makers, earlier):
        if not makers:  # The server was killed before it logged the request, or a restore made the change.
            self.counts["changes not in the audit log"] += 1
            return
        step, reconciles = why.step_of(tx, event), {request.reconcile for request in makers}
        is_stored = len(makers) == 1 and makers[0].id in self._answered and not self._etcd_restored
        if step.reconcile is not None:
            right = step.reconcile.id in reconciles
            hedge = "" if step.certain else " as likely" if right else " as likely, wrongly"
            self.counts[f"changes put down to a reconcile{hedge}"] += 1
            # A guess at a write that got no answer is false too, if the true one's answer is stored.
            if not right and (step.certain or (step.doubt is why.Doubt.UNANSWERED and is_stored)):
                yield f"put down to reconcile {step.reconcile.id}"
            return
        chain = why.explain_event(tx, event)
        origin = chain.origin if len(chain.steps) == 1 else why.Origin.OUTSIDE
        if origin in (*_NOT_KNOWN, why.Origin.FIRST_SEEN):
            self.counts["changes whose author is not known"] += 1
            if is_stored and not (earlier and self.undid_unseen_edit(makers[0], event, earlier[-1][0])):
                yield f"its reconcile is stored, yet the answer is {origin}"
        elif None not in reconciles:
            yield "put down to someone outside"
        else:
            self.counts["changes put down to someone outside"] += 1
            named = set(step.managers)
            if not event.listed and not named <= {request.manager for request in makers}:
                yield f"put down to the field managers {named}"

    def undid_unseen_edit(self, request, event, previous):
        """Whether a forced patch only put fields back as they were in the last version that history has.

        If no watch saw what lay between, history cannot tell that from a patch that changed nothing.
        """
        if not (event.listed and request.is_forced):
            return False
        since, uid = int(previous.resource_version), request.answer["metadata"]["uid"]
        between = (self._requests.get((uid, str(n))) for n in range(since, int(event.resource_version)))
        versions = [each for each in between if each]
        stored = [each for each in versions if any(other.id in self._answered for other in each)]
        if not versions:
            return False
        known = _fields((stored[-1] if stored else versions[0])[0].answer)
        last, made = _fields(versions[-1][0].answer), _fields(request.answer)
        changed = [path for path in last.keys() | made.keys() if last.get(path) != made.get(path)]
        return all(known.get(path) == made.get(path) for path in changed)

    def _wrong_cause(self, tx, event, makers, earlier):
        """A write that gives a spoilt ConfigMap its last good value again has the spoiling as its cause."""
        if event.ref.kind != "ConfigMap" or len(makers) != 1 or makers[0].id not in self._answered:
            return
        seen = [(each, by[0]) for each, by in earlier if len(by) == 1 and not each.listed]
        if event.listed or self._etcd_restored or len(seen) != len(earlier) or len(seen) < 2:
            return
        values = [_value(request) for _, request in seen]
        good = [value for value in values if not value.startswith("spoilt")]
        if not (values[-1].startswith("spoilt") and good and good[-1] == _value(makers[0])):
            return
        spoiling = seen[values.index(values[-1])][0]
        cause = why.explain_event(tx, event).steps[1:2]
        self.counts["repairs"] += 1
        if [(step.link, step.event) for step in cause] != [(why.Link.UNDONE, spoiling)]:
            yield f"the repair of version {spoiling.resource_version} is put down to {cause}"


def _fields(value, path=()):
    """Each plain value by its path, without the server's bookkeeping."""
    if not isinstance(value, dict):
        return {path: value}
    inner = (_fields(entry, (*path, name)) for name, entry in value.items() if name not in _BOOKKEEPING)
    return {place: found for fields in inner for place, found in fields.items()}


def _value(request):
    return request.answer.get("data", {}).get("value", "")


@contextmanager
def as_sqlite(database, namespace, path):
    """A copy of one namespace's history, so that the same questions are put to the other engine."""
    ours = sa.select(schema.objects.c.id).filter_by(namespace=namespace)
    path.unlink(missing_ok=True)
    with Database.open(f"sqlite:///{path}") as copy:
        with database.read() as source, copy.write() as target:
            for table in schema.metadata.sorted_tables:
                query = (
                    table.select().where(table.c.object.in_(ours)) if "object" in table.c else table.select()
                )
                target.connection.execute(table.delete())
                if rows := [row._asdict() for row in source.rows(query)]:
                    target.connection.execute(table.insert(), rows)
        yield copy
