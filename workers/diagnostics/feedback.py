"""Finds a key that is kept busy by the answers to its own writes, whatever values they hold.

Rate alone does not show that, because a key is just as busy when its inputs keep changing for reasons of
their own. The cause tells the two apart, in three ways:

- A new spec from a person or a script is new work, and ends the suspicion.
- A change to an object that the key has just written counts for more than a change to any other.
- A suspect key is made to pause, twice. Changes that have a cause of their own go on meanwhile. Answers come
  at once, and then stop until the key writes again.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from decklog.data.managed_fields import entries_of
from decklog.data.objects import Key, Ref
from decklog.data.streams.records import Op, Record, TriggerType, Write
from decklog.workers.diagnostics.recent import Recent

SUSPECT_SCORE = 200
SAME_OBJECT_SCORE = 10
"""What a round adds to the score when an object that the key wrote has woken it. Any other round adds 1."""
LONGEST_REST_SECONDS = 30.0

_ROUND_SECONDS = 1.0  # Slower rounds are no load worth slowing down.
_SHORTEST_PAUSE_SECONDS = 0.5
_ROUNDS_IN_A_PAUSE = 4
_TRIALS = 2
_HIGHEST_BAR = (
    64 * SUSPECT_SCORE
)  # Each acquittal raises the bar, so that a busy key seldom pays for a trial.
_CHANGES = (TriggerType.ADDED, TriggerType.MODIFIED, TriggerType.DELETED, TriggerType.LEFT)
_GENERATION = re.compile(rb'"generation":(\d+)')


class Rest(NamedTuple):
    rest_seconds: float = 0
    rounds: int = 0
    """How many rounds the loop has gone. It is 0 unless there is one: a trial's pause accuses nobody."""


@dataclass(slots=True)
class _Streak:
    """One key's rounds. A round is a reconcile that changed something, soon after the last one that did."""

    began: float
    wrote_at: float
    written: set[Ref]
    rounds: int = 0
    score: int = 0
    bar: int = SUSPECT_SCORE
    cause: int = 0
    """The score of the next round, from what has woken the key since it wrote."""
    generation: bytes = b""
    first_pause: float = 0
    rest_seconds: float = 0
    silences: int = 0
    """The pauses in a row in which nothing came but prompt answers."""

    def start_again(self) -> None:
        self.rounds = self.score = self.cause = self.silences = 0
        self.began, self.rest_seconds = self.wrote_at, 0


class Feedback:
    """Give it each record of one controller that has writes, failed ones included."""

    def __init__(self) -> None:
        self._streaks = Recent[Key, _Streak]()

    def judge(self, record: Record, changes: list[Write], contents: Mapping[str, bytes]) -> Rest:
        """`changes` are the record's writes that changed an object."""
        key, ended = record.primary.key, record.started + record.duration
        if (streak := self._streaks.get(key, record.started)) is not None:
            self._weigh(streak, record, changes, contents)
        if not changes:
            return Rest()
        streak = streak or _Streak(ended, ended, set())
        streak.wrote_at, streak.written = ended, {write.ref for write in changes}
        verdict = self._count_round(streak)
        # The other side of a loop may be resting too, and so answer late.
        self._streaks.put(key, streak, ended, _ROUND_SECONDS + 2 * verdict.rest_seconds)
        return verdict

    def _weigh(
        self, streak: _Streak, record: Record, changes: list[Write], contents: Mapping[str, bytes]
    ) -> None:
        """Note what woke the key."""
        woken = [trigger for trigger in record.triggers if trigger.type in _CHANGES]
        if _has_new_spec(streak, record, changes, contents):
            return streak.start_again()
        if streak.rest_seconds and woken:
            if woken[-1].at > streak.wrote_at + streak.rest_seconds / 2:
                if streak.silences < _TRIALS:
                    streak.bar = min(4 * streak.bar, _HIGHEST_BAR)
                return streak.start_again()
            streak.silences, streak.rest_seconds = streak.silences + 1, 0
        for trigger in woken:
            streak.cause = max(streak.cause, SAME_OBJECT_SCORE if trigger.ref in streak.written else 1)

    def _count_round(self, streak: _Streak) -> Rest:
        if not streak.cause:  # A timer or a retry, which have a pace of their own.
            return Rest()
        streak.rounds, streak.score, streak.cause = streak.rounds + 1, streak.score + streak.cause, 0
        if streak.score < streak.bar:
            return Rest()
        if not streak.silences:
            usual = (streak.wrote_at - streak.began) / streak.rounds
            streak.first_pause = max(_ROUNDS_IN_A_PAUSE * usual, _SHORTEST_PAUSE_SECONDS)
        streak.rest_seconds = min(streak.first_pause * 2 ** min(streak.silences, 16), LONGEST_REST_SECONDS)
        return Rest(streak.rest_seconds, streak.rounds if streak.silences >= _TRIALS else 0)


def _has_new_spec(
    streak: _Streak, record: Record, changes: list[Write], contents: Mapping[str, bytes]
) -> bool:
    """Whether a person or a script has changed the primary object's spec since the key's last write.

    A spec can also be passed back and forth: by two controllers, or when the key answers with a spec of its
    own. That is unusual, so such a round only counts for less.
    """
    read = contents.get(next((read.result for read in record.reads if read.op is Op.GET), ""), b"")
    written = [write.after for write in changes if write.ref == record.primary]
    known, found = streak.generation, _generation(read)
    streak.generation = _generation(contents.get(written[-1], b"")) if written else found
    if not known or known == found:
        return False
    answered = streak.generation != found
    by_controllers = all(name.startswith("decklog-") for name in last_writers(read, status=False))
    if not (answered and by_controllers):
        streak.written.clear()
    return not (answered or by_controllers)


def last_writers(body: bytes, *, status: bool = True, without: Collection[str] = ()) -> set[str]:
    """The field managers that wrote to an object last. The server notes their times to the second."""
    times = [
        (entry.get("time", ""), entry.get("manager", ""))
        for entry in entries_of(msgspec.json.decode(body))
        if (status or entry.get("subresource") != "status") and entry.get("manager") not in without
    ]
    latest = max(times, default=("", ""))[0]
    return {manager for time, manager in times if time == latest}


def _generation(body: bytes) -> bytes:
    return found[1] if (found := _GENERATION.search(body)) else b""
