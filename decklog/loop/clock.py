"""A clock that stands still while the event loop is held up, and timeouts that go by it.

After a reconciler has blocked the loop for five seconds, every ordinary timeout of two seconds fires, though
the answers that they guard are waiting in their sockets. A timeout on this clock counts only the time in
which the loop could have read its answer.

It must never time a lease, since other processes go on counting. Each thread has its own clock, which equals
`time.monotonic` until someone makes it tick.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from decklog.loop.chores import in_step

TICK_SECONDS = 0.25
LATE_SECONDS = 0.05
"""A tick that is later than this shows that the loop was held up."""


class LoopClock:
    """It learns of hold-ups from its own late ticks, and from `note_held_up`. Any thread may read it."""

    def __init__(self) -> None:
        self.due = math.inf
        """When the next tick should come, on the monotonic clock."""
        self.late_at = -math.inf
        """When the last late tick came."""
        self.patience_seconds = 0.0
        """A loop that has been held up for longer than this in one piece counts as stuck."""
        self.on_tick: list[Callable[[], None]] = []
        self._lost = 0.0  # The seconds for which the loop was held up, until the last tick.
        self._noted = 0.0  # And those that were reported since.
        self._users = 0
        self._timer: asyncio.TimerHandle | None = None

    def now(self) -> float:
        return min(time.monotonic() - self._noted, self.due + LATE_SECONDS) - self._lost

    def is_blocked(self) -> bool:
        """Whether the loop is held up at this instant, and does not count as stuck yet."""
        return LATE_SECONDS < time.monotonic() - self.due < self.patience_seconds

    def note_held_up(self, seconds: float) -> None:
        """Report a hold-up that has just ended. It may have been too short to make a tick late."""
        self._noted += seconds

    @contextmanager
    def ticking(self, *, patience_seconds: float) -> Iterator[None]:
        self.patience_seconds = max(patience_seconds, self.patience_seconds if self._users else 0)
        self._users += 1
        if self._timer is None:
            self._tick()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._timer is not None:
                self._timer.cancel()
                self._timer, self.due = None, math.inf

    def _tick(self) -> None:
        at = time.monotonic()
        if (late := at - self.due - LATE_SECONDS) > 0:
            self.late_at = at
        pause = in_step(TICK_SECONDS)
        self._lost, self._noted, self.due = self._lost + max(self._noted, late), 0.0, at + pause
        self._timer = asyncio.get_running_loop().call_later(pause, self._tick)
        for listener in self.on_tick:
            listener()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.clock = LoopClock()


_per_thread = _PerThread()


def loop_clock() -> LoopClock:
    """The clock of this thread's event loop."""
    return _per_thread.clock


class LoopTimeout:
    """Like `asyncio.timeout`, on the loop's clock or on another that is never faster than real time."""

    __slots__ = ("_end", "_inner", "_now", "_seconds", "_timer")

    def __init__(self, seconds: float | None, now: Callable[[], float] | None = None) -> None:
        self._seconds = seconds
        self._now = now or _per_thread.clock.now
        self._inner = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        if self._seconds is not None:
            self._end = self._now() + self._seconds
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._look)
        return self

    async def __aexit__(
        self, type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._timer is not None:
            self._timer.cancel()
        await self._inner.__aexit__(type, error, trace)

    def expired(self) -> bool:
        return self._inner.expired()

    def expire(self) -> None:
        """Cancel the block now."""
        if not self._inner.expired():
            self._inner.reschedule(0)

    def extend(self, seconds: float) -> None:
        self._end += seconds

    def _look(self) -> None:
        if (left := self._end - self._now()) > 0:
            # Event loops round to milliseconds, so a shorter wait would come back at once.
            self._timer = asyncio.get_running_loop().call_later(max(left, 0.001), self._look)
        else:
            self.expire()
