"""Decides when the watcher lets events gather, so that each message of EVENTS carries more of them.

Every worker receives every message, and that costs it far more than passing over another worker's event does.
A feed pauses only after a message, so a change to a quiet kind is never held back.
"""

from collections.abc import Sequence

from decklog.data.streams.members import Beat

# With this many keys queued, events would wait anyway, and fewer messages leave more time to reconcile.
_BUSY_BACKLOG = 10
_BACKLOG_PAUSE_SECONDS = 0.05
_SHARDED_WORKERS = 3  # Of fewer, each needs every event.
_BUSY_EVENTS_PER_SECOND = 200  # Below this, messages take only a few percent of a worker's core.
_SHARDED_PAUSE_SECONDS = 0.1  # Half of it leaves each of eight workers a third or more of one's work.
_SPAN_SECONDS = 0.5


class Gathering:
    def __init__(self) -> None:
        self._counted = 0.0, 0
        self._rate = 0.0

    def pause_seconds(self, beats: Sequence[Beat], events: int, now: float) -> float:
        """`events` counts those that have been published. `now` is on the monotonic clock."""
        at, before = self._counted
        if now >= at + _SPAN_SECONDS:
            self._counted, self._rate = (now, events), (events - before) / (now - at)
        backlog = sum(share.backlog for beat in beats for share in beat.shares.values())
        sharded = sum(any(share.shard for share in beat.shares.values()) for beat in beats)
        if self._rate < _BUSY_EVENTS_PER_SECOND:
            return 0  # One controller's queue is then no reason to delay the events of another.
        if sharded >= _SHARDED_WORKERS:
            return _SHARDED_PAUSE_SECONDS
        return _BACKLOG_PAUSE_SECONDS if backlog >= _BUSY_BACKLOG else 0
