"""Slows down a key that is in a hot loop, or that keeps costing its worker the lease.

Two writers that undo or answer each other's work would otherwise load the API server as fast as it can
answer. A loop shows in equal writes in a row, which are counted here, or in what `feedback` finds. The key is
only made to rest between reconciles, never stopped, and its record says why.
"""

import random
import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import msgspec
from cachetools import TTLCache

from decklog.data.builtin import BOOKKEEPING_FIELDS
from decklog.data.managed_fields import Owners, ensuring_manager
from decklog.data.objects import Key, Ref
from decklog.data.paths import format_path
from decklog.data.streams.records import Record, Verb, Write
from decklog.workers.diagnostics.feedback import LONGEST_REST_SECONDS, Feedback, last_writers
from decklog.workers.diagnostics.recent import Recent

REPEATS = 10
"""So many equal writes in a row, each within CALM_SECONDS of the last, are a hot loop."""
CALM_SECONDS = 5.0

_TRACKED_LIMIT = 10_000
_PRECONDITION = re.compile(rb'"(?:resourceVersion|uid)":"[^"]*"')


@dataclass(slots=True)
class _Streak:
    body: int
    """The hash of the write's body, without its preconditions, which differ each time."""
    count: int


class HotLoops:
    def __init__(self, manager: str) -> None:
        self._manager = manager
        self._ours = {manager, ensuring_manager(manager)}
        self._streaks = Recent[tuple[Ref, str], _Streak]()
        self._feedback = Feedback()

    def judge(self, record: Record, contents: Mapping[str, bytes]) -> tuple[float, str]:
        """How long the key must rest after this reconcile, and why. A short rest may have no reason yet."""
        changes = [write for write in record.writes if _is_change(write)]
        rest, rounds = self._feedback.judge(record, changes, contents)
        report = self._describe_feedback(record, changes, rounds, contents) if rounds else ""
        for write in changes:
            count, seconds = self._count_equal(write)
            if seconds and (seconds > rest or not report):
                rest, report = max(seconds, rest), self._describe(write, count, contents)
        return rest, report

    def _count_equal(self, write: Write) -> tuple[int, float]:
        """How often in a row this write was sent, and the rest that this calls for."""
        body, target = hash(_PRECONDITION.sub(b"", write.body)), (write.ref, write.subresource)
        last = self._streaks.get(target, write.at)
        count, seconds = last.count + 1 if last and last.body == body else 1, 0.0
        if count >= REPEATS and write.ref.name:
            seconds = min(0.5 * 2 ** min(count - REPEATS, 16), LONGEST_REST_SECONDS)
        self._streaks.put(target, _Streak(body, count), write.at, CALM_SECONDS + seconds)
        return count, seconds

    def _describe_feedback(
        self, record: Record, changes: list[Write], rounds: int, contents: Mapping[str, bytes]
    ) -> str:
        woken = {trigger.ref: trigger.digest for trigger in record.triggers}
        write = next((write for write in changes if write.ref in woken), changes[0])
        versions = [contents[name] for name in woken.values() if name in contents]
        rivals = {name for body in versions for name in last_writers(body, without=self._ours)}
        return self._describe(write, rounds, contents, rivals)

    def _describe(
        self, write: Write, count: int, contents: Mapping[str, bytes], rivals: Collection[str] = ()
    ) -> str:
        if write.verb is Verb.DELETE or not write.before:
            action = "deleted" if write.verb is Verb.DELETE else "created"
            return f"{write.ref} was {action} {count} times in a row by {self._manager}"
        before, after = (msgspec.json.decode(contents[name]) for name in (write.before, write.after))
        paths = list(_changed(before, after, ()))
        others = ", ".join(sorted({*rivals, *_managers_of(before, paths)} - self._ours)) or "another writer"
        fields = ", ".join(map(format_path, paths[:5]))
        return (
            f"{fields} of {write.ref} was rewritten {count} times in a row: {self._manager} against {others}"
        )


def _is_change(write: Write) -> bool:
    return (
        write.after not in ("", write.before) and write.verb is not Verb.EFFECT and write.ref.kind != "Event"
    )


class Stalls:
    """A reconciler that blocks the loop for longer than any timeout costs the lease, again at each retry."""

    def __init__(self) -> None:
        self._counts: MutableMapping[Key, int] = TTLCache(_TRACKED_LIMIT, ttl=20 * LONGEST_REST_SECONDS)

    def judge(self, key: Key, *, outlived_lease: bool) -> tuple[float, str]:
        """How long the key must rest after this reconcile, and why."""
        count = self._counts.pop(key, 0) + 1
        if not outlived_lease:
            return 0.0, ""
        self._counts[key] = count
        if count == 1:  # As after any outage.
            return 0.0, ""
        # Reconciles that only ran beside it are counted too, and the jitter sets them apart.
        seconds = min(CALM_SECONDS * (count - 1), LONGEST_REST_SECONDS) * random.uniform(1, 2)
        return seconds, f"the lease ran out during {count} reconciles in a row: does the reconciler block?"


def _changed(before: Any, after: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if path != ("metadata",) or key not in BOOKKEEPING_FIELDS:
                yield from _changed(before.get(key), after.get(key), (*path, key))
    elif before != after:
        yield path


def _managers_of(live: dict[str, Any], paths: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """The managers that own one of these fields, a part of one, or an atomic value around one."""
    everyone = Owners.of_all(live)
    for path in paths:
        yield from reduce(Owners.at_or_above, path, everyone).others
