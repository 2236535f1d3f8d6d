"""How a replay differs from its recording."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from decklog.data.records import Outcome, Record, Write
from decklog.replay.matching import Address, Subject, address, content


class Verdict(enum.StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    INCOMPLETE = "incomplete"
    """The code needs something that the recording lacks. Up to there, nothing differed."""
    NOT_COMPARABLE = "not comparable"
    """The recording does not say what the pass was given."""


@dataclass(frozen=True)
class Difference:
    """One changed decision. `pattern` leaves out names and values, so that like ones can be grouped."""

    title: str
    pattern: str
    lines: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"    {line}" for line in self.lines)])


def lacking(what: Subject | str, part: str = "", reason: str = "") -> Difference:
    """Says that a replay stopped for want of something."""
    start = f"stopped: the recording lacks {part}"
    pattern = what if isinstance(what, str) else what.pattern
    return Difference(f"{start}{what}", start + pattern, (reason,) if reason else ())


@dataclass(frozen=True)
class Comparison:
    """`str()` gives "same", or what differs field by field."""

    recorded: Record
    replayed: Record | None = None
    differences: Sequence[Difference] = ()
    missing: Sequence[Difference] = ()
    """What the code asked for and the recording lacks."""
    reconstructed: Sequence[str] = ()
    """The reads that were answered from recorded events, since the original did not make them."""
    note: str = ""
    """Why the comparison covers less than the whole pass."""
    error: BaseException | None = field(default=None, compare=False, repr=False)
    """What the reconciler raised in the replay."""

    @property
    def verdict(self) -> Verdict:
        if self.differences:
            return Verdict.DIFFERENT
        if self.missing:
            return Verdict.INCOMPLETE
        return Verdict.NOT_COMPARABLE if self.replayed is None else Verdict.SAME

    @property
    def same(self) -> bool:
        return self.verdict is Verdict.SAME

    @property
    def comparable(self) -> bool:
        return self.verdict is not Verdict.NOT_COMPARABLE

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.note}" if self.note else str(self.verdict)]
        lines += map(str, self.differences)
        lines += map(str, self.missing)
        lines += (f"reconstructed from recorded events: {what}" for what in self.reconstructed)
        return "\n".join(lines)


_ABSENT = object()


def _show(value: Any) -> str:
    return "(absent)" if value is _ABSENT else msgspec.json.encode(value).decode()


def _fields(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    sides = [side for side in (old, new) if side is not _ABSENT]
    if all(isinstance(side, dict) for side in sides) and any(sides):
        old, new = ({} if side is _ABSENT else side for side in (old, new))
        for key in old | new:
            yield from _fields(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}" if path else key)
    elif old != new:
        yield path, old, new


def _write_difference(old: Write | None, new: Write | None) -> Difference:
    write = new or old
    assert write is not None
    label = "changed" if old and new else "added" if new else "dropped"
    changes = list(_fields(content(old) if old else _ABSENT, content(new) if new else _ABSENT))
    what = Subject.of(write)
    paths = f": {', '.join(path for path, _, _ in changes)}" if old and new else ""
    lines = [f"{path}: {_show(before)} -> {_show(after)}" for path, before, after in changes]
    return Difference(f"{label}: {what}", f"{label}: {what.pattern}{paths}", lines)


def write_differences(dropped: Sequence[Write], added: Sequence[Write], *, whole: bool) -> list[Difference]:
    """Unless the replay ran its `whole` course, a write that it did not make may only be yet to come."""
    waiting: dict[Address, list[Write]] = {}
    for write in reversed(dropped):
        waiting.setdefault(address(write), []).append(write)
    pairs: list[tuple[Write | None, Write | None]] = [
        (olds.pop() if (olds := waiting.get(address(new))) else None, new) for new in added
    ]
    if whole:
        pairs += [(old, None) for olds in waiting.values() for old in reversed(olds)]
    return [_write_difference(old, new) for old, new in pairs]


def _ending(record: Record) -> str:
    return f"{record.outcome} ({record.error.type})" if record.error else str(record.outcome)


def _delay(record: Record) -> str:
    return "none" if record.requeue_after is None else f"after {record.requeue_after:g}s"


def outcome_differences(old: Record, new: Record) -> Iterator[Difference]:
    # An error's text is no decision, and may hold an address or a masked value, so only its type counts.
    if _ending(old) != _ending(new):
        title = f"outcome: {_ending(old)} -> {_ending(new)}"
        errors = {"was": old.error, "now": new.error}
        yield Difference(
            title, title, [f"{when}: {error.message}" for when, error in errors.items() if error]
        )
    elif old.outcome is Outcome.OK and old.requeue_after != new.requeue_after:
        yield Difference(f"requeue: {_delay(old)} -> {_delay(new)}", "requeue")
    if old.quota != new.quota:
        changes = _fields(msgspec.to_builtins(old.quota), msgspec.to_builtins(new.quota))
        lines = [f"{path}: {_show(before)} -> {_show(after)}" for path, before, after in changes]
        yield Difference("quota report", "quota report", lines)
