"""The keys that are waiting to run, for one controller. This layer has no clock; `timed_queue` adds time.

- A key never runs twice at once. Triggers that arrive while it runs make it run again afterwards.
- Triggers for a waiting key merge, so the queue holds at most one entry for each key.
- Urgent keys go first, so work on many keys at once does not delay the answer to an edit. The other lanes
  still get every fourth place, in turn, so a stream of edits cannot starve them.
- The keys of one lane run in the order in which they became ready.
"""

import enum
from collections import OrderedDict
from collections.abc import Callable

from decklog.data.objects import Key
from decklog.data.streams.records import TRIGGER_LIMIT, Trigger, TriggerType

_URGENT_IN_A_ROW = 3


class Lane(enum.IntEnum):
    """A key with several triggers waits in the first of their lanes."""

    URGENT = 0
    """A change that wakes few keys, or one of the first retries."""
    TIMED = 1
    """A timer. Those of many keys can fall due together."""
    ROUTINE = 2
    """A resync, a change that wakes many keys, or a later retry."""


class Queue:
    """`ready` is called whenever `pop` has gained a key to return."""

    def __init__(self, ready: Callable[[], None]) -> None:
        self.waiting: dict[Key, list[Trigger]] = {}
        """Every key that has to run, or to run again, with the reasons."""
        self.adds = 0
        """How often a key began to wait. Triggers that merge do not count."""
        self._running: set[Key] = set()
        self._lane_of: dict[Key, Lane] = {}  # A key that is running or held joins its lane only afterwards.
        self._lanes = [OrderedDict[Key, None]() for _ in Lane]
        self._urgent_in_a_row = 0
        self._last_other = Lane.ROUTINE
        self._ready = ready

    @property
    def urgent(self) -> int:
        """How many urgent keys are ready."""
        return len(self._lanes[Lane.URGENT])

    @property
    def unhurried(self) -> int:
        """How many other keys are ready."""
        return len(self._lanes[Lane.TIMED]) + len(self._lanes[Lane.ROUTINE])

    def put(self, key: Key, trigger: Trigger, *, fan_out: bool = False) -> None:
        """Make the key wait. With `fan_out`, the same trigger is for many keys."""
        self.adds += key not in self.waiting
        triggers = self.waiting.setdefault(key, [])
        if len(triggers) < TRIGGER_LIMIT:
            if not triggers or triggers[-1] != trigger:
                triggers.append(trigger)
        else:
            # Beyond the limit, one trigger for each tag stands for all further ones. It has the time of the
            # latest, by which the search for hot loops tells whether the key is still being woken.
            extras = {extra.tag: extra for extra in triggers[TRIGGER_LIMIT:]}
            type_ = extras.pop(trigger.tag, trigger).type
            triggers[TRIGGER_LIMIT:] = *extras.values(), Trigger(type_, trigger.at, tag=trigger.tag)
        lane = Lane.ROUTINE if fan_out else self._lane_for(key, trigger)
        if lane < (before := self._lane_of.setdefault(key, lane)):
            self._lanes[before].pop(key, None)
            self._lane_of[key] = lane
        self._offer(key)

    def retract(self, key: Key, digest: str) -> None:
        """Take back the triggers that one version of an object has given to a running key."""
        if triggers := self.waiting.get(key):
            triggers[:] = [trigger for trigger in triggers if trigger.digest != digest]
            if not triggers:
                del self.waiting[key], self._lane_of[key]

    def pop(self) -> tuple[Key, list[Trigger]] | None:
        """The next key, which counts as running until `done`."""
        urgent, timed, routine = self._lanes
        if urgent and (self._urgent_in_a_row < _URGENT_IN_A_ROW or not (timed or routine)):
            lane = Lane.URGENT
            # Only the places that were taken while other urgent keys waited count against them.
            self._urgent_in_a_row = self._urgent_in_a_row + 1 if len(urgent) > 1 else 0
        elif timed or routine:
            timers_turn = timed and (not routine or self._last_other is Lane.ROUTINE)
            lane = self._last_other = Lane.TIMED if timers_turn else Lane.ROUTINE
            self._urgent_in_a_row = 0
        else:
            return None
        key, _ = self._lanes[lane].popitem(last=False)
        self._running.add(key)
        del self._lane_of[key]
        return key, self.waiting.pop(key)

    def done(self, key: Key) -> None:
        self._running.discard(key)
        self._offer(key)

    def drop(self, key: Key) -> None:
        """Remove the key's triggers."""
        if self.waiting.pop(key, None) is not None:
            self._lanes[self._lane_of.pop(key)].pop(key, None)

    def _lane_for(self, key: Key, trigger: Trigger) -> Lane:
        if trigger.type is TriggerType.RESYNC:
            return Lane.ROUTINE
        return Lane.TIMED if trigger.type is TriggerType.TIMER else Lane.URGENT

    def _is_held(self, key: Key) -> bool:
        """A layer above may keep a waiting key from running. It calls `_offer` when it lets go."""
        return False

    def _offer(self, key: Key) -> None:
        if key in self.waiting and key not in self._running and not self._is_held(key):
            self._lanes[self._lane_of[key]][key] = None
            self._ready()
