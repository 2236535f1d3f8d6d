"""Wording that the audit commands share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from decklog.cli import output as out
from decklog.data.records import Trigger

if TYPE_CHECKING:
    from decklog.store.database import Transaction
    from decklog.store.diff import FieldChange
    from decklog.store.gaps import Gap
    from decklog.store.positions import Stream

_GAPS_SHOWN = 5
_VALUE_CHARACTERS = 200


def _value(value: Any, start: int = 0) -> str:
    text = msgspec.json.encode(value).decode()
    return out.clip(f"...{text[start:]}" if start else text, _VALUE_CHARACTERS)


def _difference(before: Any, after: Any) -> str:
    """Long values are cut around the place where they first differ."""
    old, new = (msgspec.json.encode(side).decode() for side in (before, after))
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    start = same - 40 if same > _VALUE_CHARACTERS - 40 else 0
    return f"{_value(before, start)} -> {_value(after, start)}"


def print_changes(changes: Sequence[FieldChange], indent: str = "", limit: int | None = None) -> None:
    for change in changes[:limit]:
        if change.before is msgspec.UNSET:
            out.echo(f"{indent}+ {change.path}: {_value(change.after)}", colour="green")
        elif change.after is msgspec.UNSET:
            out.echo(f"{indent}- {change.path}: {_value(change.before)}", colour="red")
        else:
            out.echo(f"{indent}~ {change.path}: {_difference(change.before, change.after)}", colour="yellow")
    if limit is not None and len(changes) > limit:
        out.echo(f"{indent}  and {len(changes) - limit} more fields")


def describe_trigger(trigger: Trigger) -> str:
    return " ".join(map(str, filter(None, (trigger.type, trigger.ref, trigger.tag and f"({trigger.tag})"))))


def note_gap(gap: Gap) -> None:
    what = f"{gap.kind} events" if gap.kind else {"events": "events", "history": "reconciles"}[gap.stream]
    since = "" if gap.since is None else f" from {out.moment(gap.since)}"
    until = " on" if gap.until is None else f" until {out.moment(gap.until)}"
    out.note(f"Gap: {what} may be missing{since}{until}: {gap.reason}")


def note_gaps(
    tx: Transaction, since: float | None, until: float | None, stream: Stream, kind: str | None = None
) -> None:
    """Say where a time range is incomplete."""
    from decklog.store import gaps

    found = gaps.between(tx, since, until, stream=stream, kind=kind, limit=_GAPS_SHOWN + 1)
    for gap in found[-_GAPS_SHOWN:]:
        note_gap(gap)
    if len(found) > _GAPS_SHOWN:
        out.note("There are earlier gaps too; the view decklog_gaps lists them all.")
    if (pruned := gaps.pruned_until(tx)) and (since or 0) < pruned:
        out.note(f"Retention has removed history from before {out.moment(pruned)}.")
