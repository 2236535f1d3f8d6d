"""The words in which the commands and the console tell of admission reviews."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from decklog.admission.recorded import describe_request
from decklog.data.streams.admissions import Role
from decklog.data.streams.records import Outcome, Record

if TYPE_CHECKING:
    from decklog.store.query.history import Reconcile
    from decklog.store.query.why.chain import Mutation

_PATHS_SHOWN = 5


def describe_line(line: Reconcile) -> str:
    """What a list says of a review, beside its outcome. Empty for a reconcile."""
    if not line.webhook:
        return ""
    did = "changed" if line.patched else "reviewed"
    request = f" for {line.username}" if line.username else ""
    return f"{did} by {line.webhook}{request}{' (dry run)' if line.dry_run else ''}"


def review_facts(record: Record) -> dict[str, str]:
    """What heads the details of a review. Empty for a reconcile."""
    if (admission := record.admission) is None:
        return {}
    if admission.role is Role.CONVERT:
        return {
            "Request": describe_request(record),
            "Verdict": "it failed, and so did the request that needed it",
        }
    return {
        "Webhook": f"{admission.webhook}, which {admission.role}s",
        "Request": describe_request(record) + (", sent by this controller" if admission.own else ""),
        "Groups": ", ".join(admission.user.groups),
        "Caller": admission.caller,
        "Verdict": _verdict(record),
        "Warnings": "; ".join(admission.warnings),
        "Reserved": "; ".join(
            f"{name}={amount} in {each.ledger}"
            for each in admission.reservations
            for name, amount in each.amounts.items()
        ),
        "Events": "; ".join(f"{event.reason}: {event.message}" for event in admission.events),
    }


def describe_mutation(mutation: Mutation) -> str:
    paths = [change.path for change in mutation.changes]
    named = ", ".join(paths[:_PATHS_SHOWN]) + (
        f" and {len(paths) - _PATHS_SHOWN} more" if paths[_PATHS_SHOWN:] else ""
    )
    did = "defaulted" if all(change.before is msgspec.UNSET for change in mutation.changes) else "changed"
    verb = f"{'was' if len(paths) == 1 else 'were'} {'' if mutation.certain else 'probably '}{did}"
    return (
        f"{named} {verb} by webhook {mutation.webhook} of {mutation.controller}, in review {mutation.review}"
    )


def _verdict(record: Record) -> str:
    assert record.admission is not None
    if record.outcome is Outcome.OK:
        verdict = "allowed, with changes" if record.admission.patch else "allowed"
    elif record.outcome is Outcome.DENIED:
        verdict = f"denied: {record.error.message if record.error else ''}"
    else:
        did = "allowed" if record.admission.allowed else "refused"
        verdict = f"it failed, so its failure policy {did} the request"
    return verdict + (" (shadow: the request went on as it was)" if record.shadow else "")
