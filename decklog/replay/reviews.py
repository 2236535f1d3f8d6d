"""Puts a recorded request to today's webhooks, and compares the verdicts.

The webhook that answered it then is run again. So is each validating webhook that has been added since, which
is how a new policy is tried on past requests.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from decklog.admission.converting import recorded_conversion
from decklog.admission.recorded import describe_request, mutation_of, reviewed
from decklog.admission.reviewing import ReviewRun, namespaces_mark
from decklog.api.controller import Controller
from decklog.api.webhooks.context import Request
from decklog.api.webhooks.declaring import Webhook
from decklog.data.redaction import MASK
from decklog.data.streams.admissions import Admission, Role
from decklog.data.streams.records import Outcome, Record
from decklog.data.table import labels_of
from decklog.replay.comparison import (
    Comparison,
    Divergence,
    Unseen,
    field_changes,
    lacking,
    outcome_differences,
    show,
)
from decklog.replay.recorded import Past, Recorded, Replayed
from decklog.replay.unseen import unseen_in

NOW_DENIED = "would now be denied"


class _Rerun(NamedTuple):
    run: ReviewRun
    record: Record
    reads: Recorded


async def replay_review(
    controller: Controller[Any, Any], record: Record, settings: Any, *, past: Past | None, timed: bool
) -> Comparison:
    admission = record.admission
    assert admission is not None
    if (given := reviewed(record)) is None:
        return Comparison(record, missing=[lacking("the object under review")])
    new, old = given
    about = admission.subresource, admission.dry_run, admission.own, admission.own_user, admission.kind
    request = Request(record.primary.key, admission.operation, admission.user, new, old, *about)
    reruns: list[_Rerun] = []
    missing: list[Divergence] = []

    async def rerun(webhook: Webhook, request: Request) -> _Rerun | None:
        """None if the webhook would not be called, or if that cannot be told."""
        if webhook.is_for_every_kind != (request.kind is not None):
            return None  # One sort is given whole objects, and the other only their metadata.
        kind = request.kind or webhook.kind
        if kind.ref(*request.key) != record.primary or not _selects(webhook, request):
            return None
        if kind.api_version != msgspec.json.decode(request.subject).get("apiVersion"):
            missing.append(lacking(f"the object in version {webhook.kind.version}, for {webhook.name}"))
            return None
        if webhook.name == admission.webhook and namespaces_mark(webhook) != admission.namespaces:
            missing.append(lacking(f"the namespace's labels, by which {webhook.name} selects anew"))
        reads = Recorded(record, past, lambda reason: run.interrupt(reason))
        backend = Replayed(reads, record.started)
        run = ReviewRun(controller, webhook, settings, backend, request, id=record.id, started=record.started)
        run.journal.secret_annotations = reads.annotation_access(controller.secret_annotations.declared)
        try:
            await run.run(webhook.timeout_seconds if timed else None)
        finally:
            reads.call_order.close()
        missing.extend(reads.missing)
        reruns.append(_Rerun(run, run.record(worker="replay"), reads))
        return None if reads.missing else reruns[-1]

    known = controller.webhooks.get(admission.webhook)
    same = await rerun(known, request) if known and known.role is admission.role else None
    differences: list[Divergence] = []
    if same is not None:
        if record.outcome is Outcome.TIMEOUT and same.run.outcome is not Outcome.TIMEOUT:
            return Comparison(record, note="its webhook ran out of time")
        differences += _differences(record, same.record)
    elif not missing:
        differences.append(_no_longer_called(record))
    if admission.allowed and _stands_for_its_request(controller, admission, request):
        if same is not None and same.run.changed is not None:
            request = msgspec.structs.replace(request, object=msgspec.json.encode(same.run.changed))
        for webhook in controller.webhooks.values():
            is_new = webhook.role is Role.VALIDATE and webhook.name not in admission.validators
            if is_new and (added := await rerun(webhook, request)) and not added.run.allowed:
                differences.append(_now_denied(added.record, admission))
    return _comparison(record, reruns, differences, missing)


def _stands_for_its_request(controller: Controller[Any, Any], admission: Admission, request: Request) -> bool:
    """Each webhook has a record of the same request. It is that of the first validation surely called."""
    for name in admission.validators:
        if name == admission.webhook:
            break
        other = controller.webhooks.get(name)
        if other and _selects(other, request) and namespaces_mark(other) == admission.namespaces:
            return False
    return True


def _selects(webhook: Webhook, request: Request) -> bool:
    """As the API server decides it, by the labels of either object."""
    objects = (request.item(body) for body in (request.object, request.old) if body)
    selected = any(webhook.objects.matches(labels_of(item)) for item in objects)
    return selected and webhook.is_for(request.operation, request.subresource)


def _comparison(
    record: Record, reruns: list[_Rerun], differences: list[Divergence], missing: list[Divergence]
) -> Comparison:
    replayed = reruns[0].record if reruns else record
    unseen = unseen_in(record, replayed)
    if reruns and (masks := reruns[0].run.patch.count(MASK.encode())):
        unseen[Unseen.SECRET_VALUE] += masks
    reconstructed = [*dict.fromkeys(what for each in reruns for what in each.reads.reconstructed)]
    error = next((each.run.error for each in reruns if each.run.error), None)
    lacked = list({each.title: each for each in missing}.values())
    return Comparison(record, replayed, differences, lacked, reconstructed, "", error, unseen)


def _differences(old: Record, new: Record) -> Iterator[Divergence]:
    before, after = old.admission, new.admission
    assert before is not None and after is not None
    if before.allowed and not after.allowed:
        yield _now_denied(new, before)
    elif after.allowed and not before.allowed:
        yield _now_allowed(old)
    elif old.outcome is new.outcome is Outcome.DENIED:
        if old.error and new.error and old.error.message != new.error.message:
            title = f"denied by {before.webhook} for another reason"
            yield Divergence(title, title, [f"was: {old.error.message}", f"now: {new.error.message}"])
    else:
        yield from outcome_differences(old, new)
    if before.allowed and after.allowed and before.patch != after.patch:
        was, now = (msgspec.json.decode(mutation_of(each)[1]) for each in (old, new))
        if changes := field_changes(was, now):
            lines = [f"{change.path}: {show(change.before)} -> {show(change.after)}" for change in changes]
            title, paths = f"changed: what {before.webhook} makes of", ", ".join(c.path for c in changes)
            yield Divergence(f"{title} {old.primary}", f"{title} a {old.primary.kind}: {paths}", lines)
    if before.warnings != after.warnings:
        title = f"changed: the warnings of {before.webhook}"
        lines = [f"was: {text}" for text in before.warnings] + [f"now: {text}" for text in after.warnings]
        yield Divergence(title, title, lines)


def _now_denied(new: Record, recorded: Admission) -> Divergence:
    assert new.admission is not None and new.error is not None
    pattern = f"{NOW_DENIED} by {new.admission.webhook}"
    if new.admission.namespaces != recorded.namespaces:
        pattern += ", if it selects the namespace"
    reason = new.error.message if new.outcome is Outcome.DENIED else f"{new.error.type}: {new.error.message}"
    return Divergence(f"{pattern}: {describe_request(new)}", pattern, [reason])


def _now_allowed(old: Record) -> Divergence:
    assert old.admission is not None and old.error is not None
    pattern = f"would no longer be denied by {old.admission.webhook}"
    return Divergence(f"{pattern}: {describe_request(old)}", pattern, [f"was: {old.error.message}"])


def _no_longer_called(record: Record) -> Divergence:
    assert record.admission is not None
    if not record.admission.allowed:
        return _now_allowed(record)
    pattern = f"would no longer be reviewed by {record.admission.webhook}"
    return Divergence(f"{pattern}: {describe_request(record)}", pattern)


def replay_conversion(controller: Controller[Any, Any], record: Record) -> Comparison:
    admission, (body, _) = record.admission, mutation_of(record)
    assert admission is not None
    if not body:
        return Comparison(record, missing=[lacking("the object that was to be converted")])
    if (versions := controller.crds.get(admission.webhook)) is None:
        title = f"dropped: the conversions of {admission.webhook}"
        return Comparison(record, record, [Divergence(title, title)])
    names = {"id": record.id, "controller": controller.name, "worker": "replay", "started": record.started}
    replayed = recorded_conversion(versions, body, admission.operation, **names)
    return Comparison(record, replayed, list(outcome_differences(record, replayed)))
