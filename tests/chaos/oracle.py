"""Judges a run by the API server's audit log and final state, against what reached the database."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa

from decklog.bus.membership import LEASE_SECONDS
from decklog.data.streams.claims import LEASE
from decklog.data.streams.records import Outcome, TriggerType, Verb
from decklog.errors import ApiError
from decklog.kinds import ConfigMap
from decklog.store.db import schema
from decklog.store.db.compression import decompress
from decklog.store.db.errors import DatabaseUnavailable
from decklog.store.db.positions import StoredStream
from decklog.store.query import gaps, records
from decklog.store.query.history import HistoryFilter
from decklog.testing import wait
from tests.chaos import truth
from tests.chaos.meddling import ROVERS, UNREAD
from tests.chaos.parcels import TICKET, UNSTAMPED, Parcel, Role, contents
from tests.chaos.site import USER

_VERBS = {Verb.CREATE: "create", Verb.APPLY: "patch", Verb.PATCH: "patch", Verb.DELETE: "delete"}
# A gap is dated by the last message before it, which was itself some time on its way.
_GAP_SLACK_SECONDS = 6


@dataclass(frozen=True)
class Violation:
    rule: str
    detail: str


@dataclass(frozen=True)
class Received:
    """A write in the audit log."""

    id: str
    client: str
    verb: str
    name: str
    subresource: str
    at: float
    done: float
    code: int


def audited(plane, offset, *namespaces):
    """decklog's requests about these namespaces, from a place in the log on, except those that claim them."""
    with plane.audit_log.open("rb") as log:
        log.seek(offset)
        lines = [line for line in log if line.endswith(b"}\n") and USER.encode() in line]
    return [
        Received(
            entry["auditID"],
            entry["userAgent"],
            entry["verb"],
            entry["objectRef"].get("name", ""),
            entry["objectRef"].get("subresource", ""),
            datetime.fromisoformat(entry["requestReceivedTimestamp"]).timestamp(),
            datetime.fromisoformat(entry["stageTimestamp"]).timestamp(),
            entry.get("responseStatus", {}).get("code", 0),
        )
        for entry in map(msgspec.json.decode, lines)
        if entry.get("objectRef", {}).get("namespace") in namespaces and "dryRun=" not in entry["requestURI"]
        if entry["objectRef"].get("resource") != LEASE.plural
    ]


class Oracle:
    """Judges what happens in the editor's namespace from now on."""

    def __init__(self, site, editor, *, patience_seconds=60):
        self.loses_records = False
        """Storage was destroyed, so a write may lack a record where history marks a gap."""
        self.etcd_restored = False
        self.counts = Counter()
        self._site = site
        self._editor = editor
        self._patience = patience_seconds
        self._offset = site.plane.audit_log.stat().st_size
        self._began = time.time()

    def requests(self):
        return audited(self._site.plane, self._offset, self._editor.namespace)

    def writes(self):
        return sorted((r for r in self.requests() if r.verb in _VERBS.values()), key=lambda r: r.at)

    def records(self):
        wanted = HistoryFilter(since=self._began)
        stored = records.stream(self._site.database, wanted)
        return [record for record in stored if record.primary.namespace == self._editor.namespace]

    def gaps(self, stream):
        with self._site.database.read() as tx:
            return gaps.between(tx, self._began, stream=stream, limit=10_000)

    def judge(self):
        """Call it when the faults and the edits have ended."""
        found = self._eventually("not ready", lambda: self._site.heal(timeout_seconds=0))
        found += self._eventually("not converged", self._check_converged)
        if not found:
            found += self._eventually("unreplayable record", self._check_fresh_record)
        found += self._eventually("unrecorded write", self._check_recorded)
        found += self._eventually("lost event", self._check_events_kept)
        stored = {f"{r.id}-{w.sequence}": (r, w) for r in self.records() for w in r.writes}
        writes = [(received, *stored[received.id]) for received in self.writes() if received.id in stored]
        found += [*self._second_owners(writes), *self._second_tickets(writes), *self._repeated_events()]
        found += [Violation("crash", crash) for crash in self._site.crashes]
        self._site.crashes.clear()
        self.counts.update(writes=len(self.writes()), edits=len(self._editor.edits))
        self.counts["outcome unknown"] += sum(record.outcome is Outcome.UNKNOWN for _, record, _ in writes)
        return found

    def judge_kept(self):
        """Whether history has all that mattered, and nothing of strangers. Call it after `judge`."""
        found = self._eventually("lost event", self._check_children_kept)
        found += self._eventually("unreplayable record", self._check_records_whole)
        found += [Violation("taken for deleted", each) for each in self._rovers_taken_for_deleted()]
        with self._site.database.read() as tx:
            bodies = tx.connection.scalars(
                sa.select(schema.contents.c.body).union_all(sa.select(schema.packs.c.body))
            )
            if count := sum(UNREAD.encode() in decompress(body) for body in bodies):
                found.append(
                    Violation("stranger stored", f"{count} versions of strangers are in the database")
                )
        return found

    def judge_why(self, *, on_sqlite_too=False):
        """Call it after `judge`, which waits until history is whole."""
        site, namespace = self._site, self._editor.namespace
        answered = {f"{r.id}-{w.sequence}" for r in self.records() for w in r.writes if w.after}
        found = []

        def ask(database):
            stored = truth.stored_changes(database, namespace)
            requests = truth.requests_by_version(site.plane, self._offset, namespace)
            inquest = truth.Inquest(requests, answered, etcd_restored=self.etcd_restored)
            found.extend(Violation("false answer", each) for each in inquest.false_answers(database, stored))
            return inquest.counts

        self.counts.update(ask(site.database))
        if on_sqlite_too:
            with truth.as_sqlite(site.database, namespace, site.directory / "copy.db") as copy:
                ask(copy)
        return found

    def timeline(self):
        """All that the verdict rests on, in order of time."""
        moments = [(each.at, each) for each in (*self._editor.edits, *self.writes())]
        moments += [(row.at, f"Event{row}") for row in self.events(schema.events.c.at)]
        moments += [(gap.since or 0, gap) for gap in self.gaps(None)]
        for r in self.records():
            moments.append(
                (r.started, f"Reconcile({r.id} {r.controller} {r.primary.name} {r.worker} {r.outcome})")
            )
        moments.sort(key=lambda moment: moment[0])
        return "".join(f"{datetime.fromtimestamp(at, UTC):%T.%f} {what}\n" for at, what in moments)

    def _eventually(self, rule, check):
        def passes():
            self._site.supervise()
            try:
                check()
            except (ApiError, DatabaseUnavailable, OSError) as error:
                raise AssertionError(error) from None
            return True

        try:
            wait(passes, timeout_seconds=self._patience)
        except AssertionError as error:
            while error.__cause__ is not None:
                error = error.__cause__
            self._patience = 2
            return [Violation(rule, str(error)[:1000])]
        return []

    def _list(self, model):
        return {o["metadata"]["name"]: o for o in self._site.cluster.list(model, self._editor.namespace)}

    def _tickets(self, maps):
        tickets = defaultdict(list)
        for name, found in maps.items():
            if uid := found["metadata"].get("labels", {}).get(TICKET):
                tickets[uid].append(name)
        return tickets

    def _check_converged(self):
        parcels, maps, roles = map(self._list, (Parcel, ConfigMap, Role))
        tickets = self._tickets(maps)
        for name, parcel in parcels.items():
            spec = parcel["spec"]
            assert "deletionTimestamp" not in parcel["metadata"], f"{name} is stuck terminating"
            assert parcel.get("status", {}).get("value") == spec["value"], f"{name} has an old status"
            right = maps.get(name, {}).get("data") == contents(spec["value"], spec.get("padding", 0))
            assert right, f"{name} has a wrong ConfigMap"
            assert parcel["metadata"]["uid"] in tickets, f"{name} has no ticket"
            unstamped = UNSTAMPED in parcel["metadata"].get("labels", {})
            assert unstamped or f"stamp-{name}" in maps, f"{name} has no stamp"
            assert not spec.get("role") or spec["role"] in roles, f"{name} has no Role"

    def _check_fresh_record(self):
        """A reconcile made now has all that it read in the database, however old that is."""
        parcels = self._list(Parcel)
        plain = [name for name, parcel in parcels.items() if not parcel["spec"].get("padding")]
        began = time.time()
        names = set(plain[:8]) or {self._editor.create()}
        for name in names:
            self._editor.change(name)

        def fresh():
            done = [r for r in self.records() if r.started > began and r.outcome is Outcome.OK and r.writes]
            return names <= {record.primary.name for record in done} and done

        lacking = [record.id for record in wait(fresh, timeout_seconds=10) if records.missing(record)]
        assert not lacking, f"what {lacking} read is not stored"

    def _in_gap(self, marked, at):
        return any((gap.since or 0) - _GAP_SLACK_SECONDS <= at <= (gap.until or at) for gap in marked)

    def _check_recorded(self):
        received = self.writes()
        stored = {f"{r.id}-{w.sequence}": w for r in self.records() for w in r.writes}
        marked = self.gaps(StoredStream.HISTORY) if self.loses_records else []
        lost = [write for write in received if write.id not in stored]
        unmarked = [write for write in lost if not self._in_gap(marked, write.at)]
        assert not unmarked, f"{len(unmarked)} writes have no record, such as {unmarked[0]}"
        for write in received:
            if (known := stored.get(write.id)) is not None:
                verb = _VERBS[known.verb]
                # The name is in a creation's body, which the server does not read if it refuses the user.
                unread = write.verb == "create" and not write.name and write.code in (401, 403)
                same = verb == write.verb and (unread or known.ref.name in ("", write.name))
                assert same, f"{write} is recorded as {known.verb} {known.ref}"
        self.counts["writes in a marked gap"] = len(lost)

    def events(self, *more):
        events, objects = schema.events.c, schema.objects.c
        query = sa.select(
            objects.kind, objects.name, events.resource_version, events.type, events.listed, *more
        )
        query = query.join_from(schema.events, schema.objects, events.object == objects.id)
        with self._site.database.read() as tx:
            return tx.rows(query.where(objects.namespace == self._editor.namespace))

    def _check_events_kept(self):
        kept = {(row.name, row.resource_version) for row in self.events() if row.kind == "Parcel"}
        marked = [gap for gap in self.gaps(StoredStream.EVENTS) if gap.kind in ("", "Parcel")]
        lost = [edit for edit in self._editor.edits if (edit.name, edit.resource_version) not in kept]
        unmarked = [edit for edit in lost if not self._in_gap(marked, edit.at)]
        assert not unmarked, f"{len(unmarked)} edits are neither stored nor in a gap, such as {unmarked[0]}"
        self.counts["edits in a marked gap"] = len(lost)

    def _check_children_kept(self):
        """`judge_why` asks only about stored changes, so none of what a controller wrote may be left out."""
        site, namespace = self._site, self._editor.namespace
        stored = truth.stored_changes(site.database, namespace)
        kept = {(uid, None if event.type == "deleted" else event.resource_version) for event, uid in stored}
        requests = truth.requests_by_version(site.plane, self._offset, namespace)
        kinds = {
            uid: request.answer["kind"]
            for (uid, version), made in requests.items()
            for request in made
            if version and request.reconcile and request.verb == "create"
        }
        changes = {version: made[0] for version, made in requests.items() if version[0] in kinds}
        marked = self.gaps(StoredStream.EVENTS)
        unmarked = [
            (request, request.answer["metadata"].get("name"))
            for version, request in changes.items()
            if version not in kept
            if not self._in_gap([gap for gap in marked if gap.kind in ("", kinds[version[0]])], request.at)
        ]
        assert not unmarked, (
            f"{len(unmarked)} changes of children are neither stored nor in a gap: {unmarked[0]}"
        )
        self.counts["stored changes of children"] = len(kept & changes.keys())

    def _check_records_whole(self):
        """A reconcile that left only intents has no record to be whole. `_check_recorded` judges those."""
        made = (record for record in self.records() if record.outcome is not Outcome.UNKNOWN)
        lacking = [record for record in made if records.missing(record)]
        marked = self.gaps(None) if self.loses_records else []
        unmarked = [record.id for record in lacking if not self._in_gap(marked, record.started)]
        assert not unmarked, f"what {len(unmarked)} reconciles read is not stored, such as {unmarked[0]}"
        self.counts["records that lack content, in a marked gap"] = len(lacking)

    def _rovers_taken_for_deleted(self):
        """Only a fault deletes a rover: the loss of its CRD, or a restore of etcd."""
        rovers = set() if self.etcd_restored else self._list(Parcel).keys() & ROVERS
        names = rovers | {f"stamp-{name}" for name in rovers}
        for row in self.events():
            if row.name in names and row.type == "deleted":
                yield f"history has the event {row}"
        for record in self.records():
            if record.primary.name not in rovers:
                continue
            self.counts["reconciles of what had left a selector"] += record.outcome is Outcome.LEFT
            if record.outcome is Outcome.GONE:
                yield f"{record.id} says that {record.primary} is gone, after {record.triggers}"
            for trigger in record.triggers:
                if trigger.type is TriggerType.DELETED and trigger.ref.name in names:
                    yield f"{record.id} has the trigger {trigger}"

    def _repeated_events(self):
        # A restored etcd uses versions again, and a listing shows it going back to old ones.
        repeated = [row for row, count in Counter(self.events()).items() if count > 1]
        if repeated and not self.etcd_restored:
            yield Violation("event stored twice", f"{len(repeated)} events, such as {repeated[0]}")

    def _second_owners(self, writes):
        """Once another reconcile has written for a key, only a write that was under way may follow it."""
        by_key = defaultdict(list)
        for received, record, write in writes:
            by_key[record.controller, record.primary.name].append((received, record, write))
        for key, sent in by_key.items():
            first = {}
            for received, record, write in sent:
                began = first.setdefault(record.id, received)
                if rivals := [other for other in first.values() if other.at > began.at]:
                    if write.at > rivals[0].at:
                        yield Violation("two owners", f"{key}: {received} began after {rivals[0]}")
                    self.counts["late writes"] += 1

    def _second_tickets(self, writes):
        """A creation that took longer than a lease may have landed after the next owner looked."""
        slow = {
            uid
            for received, _, write in writes
            if write.verb is Verb.CREATE and received.done - write.at > LEASE_SECONDS
            if (uid := msgspec.json.decode(write.body)["metadata"].get("labels", {}).get(TICKET))
        }
        for uid, names in self._tickets(self._list(ConfigMap)).items():
            self.counts["tickets"] += 1
            if len(names) > 1 and uid in slow:
                self.counts["second tickets from a late write"] += 1
            elif len(names) > 1:
                yield Violation("second ticket", f"the parcel {uid} has {names}")
