"""What each write of a record changed."""

from typing import Any

import msgspec
from msgspec import UNSET

from decklog.apply.patches import patched
from decklog.data.answers import answer_to, metadata_of, target_of
from decklog.data.managed_fields import base_manager
from decklog.data.objects import Ref
from decklog.data.redaction import public_secret
from decklog.data.streams.records import Failure, Record, Verb, Write
from decklog.store.query.diff import FieldChange, ObjectDiff, written_values
from decklog.store.query.history import WriteOutcome, write_outcome


class WriteReport(msgspec.Struct, frozen=True):
    sequence: int
    verb: Verb
    ref: Ref
    subresource: str
    at: float
    outcome: WriteOutcome
    failure: Failure | None
    request: msgspec.Raw
    changes: list[FieldChange]
    """From the version that was read to the server's answer. Without an answer, what was asked for."""
    forced: bool = False
    """It named no version. `changes` has only the fields that it sent, and their values as they were read."""


def reports(record: Record) -> list[WriteReport]:
    return [_report(record, write) for write in record.writes]


def is_forced(write: Write) -> bool:
    """Whether it is a patch that names no version, so that its answer may hold others' edits as well."""
    return write.verb is Verb.PATCH and not metadata_of(write.body).resource_version


def is_manager_of(record: Record, manager: str) -> bool:
    """Whether the record's controller writes under this field manager."""
    return base_manager(manager) == f"decklog-{record.controller}"


def as_watched(ref: Ref, body: bytes | None) -> bytes | None:
    """What a reconcile read or was answered with, in the form in which events have it."""
    if body is None or not ref.is_secret:
        return body
    sealed = msgspec.json.decode(body)
    public = public_secret(sealed)
    if declared := sealed.get("metadata", {}).get("annotations"):  # The others are sealed in another field.
        public["metadata"]["annotations"] = declared
    return msgspec.json.encode(public)


def without_patch(write: Write, answer: bytes, earlier: bytes | None) -> bytes:
    """A forced patch's answer, with the fields that the patch names as they were in an earlier version."""
    decode = msgspec.json.decode
    return msgspec.json.encode(_undone(decode(answer), decode(earlier or b"{}"), decode(write.body)))


def _undone(after: dict[str, Any], before: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    result = dict(after)
    for key, value in patch.items():
        old, new = before.get(key, UNSET), after.get(key, UNSET)
        if all(isinstance(side, dict) or side is UNSET for side in (value, old, new)):
            inner = _undone(new or {}, old or {}, value)
            old = inner if inner or old == {} else UNSET
        if old is UNSET:
            result.pop(key, None)
        else:
            result[key] = old
    return result


def _report(record: Record, write: Write) -> WriteReport:
    answer = answer_to(write, record.objects)
    outcome = write_outcome(write, answer, shadow=record.shadow)
    return WriteReport(
        write.sequence,
        write.verb,
        write.ref if record.shadow else target_of(write, answer),
        write.subresource,
        write.at,
        outcome,
        write.failure,
        msgspec.Raw(write.body or b"null"),
        [] if outcome is WriteOutcome.UNCHANGED else _changes(record, write),
        is_forced(write),
    )


def _changes(record: Record, write: Write) -> list[FieldChange]:
    before, after = record.objects.get(write.before), record.objects.get(write.after)
    if write.verb is Verb.DELETE:
        return []
    if write.verb is Verb.EFFECT:
        changes = [FieldChange("arguments", after=msgspec.json.decode(write.body))]
        return changes + ([FieldChange("result", after=msgspec.json.decode(after))] if after else [])
    before = as_watched(write.ref, before)
    if after is None or (record.shadow and write.ref.is_secret):
        return ObjectDiff(before, as_asked(write, before)).changes
    after = as_watched(write.ref, after) or after
    if not is_forced(write):
        return ObjectDiff(before, after, through=(), request=write.body).changes
    difference = ObjectDiff(without_patch(write, after, before), after)
    owners = [] if record.shadow else difference.managers()
    if owners and not any(is_manager_of(record, manager) for manager in owners):
        return []  # Someone else had made the same change already.
    return difference.changes + (written_values(write.body) if write.ref.is_secret else [])


def as_asked(write: Write, before: bytes | None) -> bytes:
    """The object as the request would leave it. A request leaves out the fields that it does not touch."""
    if before is None:
        return write.body
    return msgspec.json.encode(patched(msgspec.json.decode(before), msgspec.json.decode(write.body)))
