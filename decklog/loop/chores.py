"""Has chores that recur fall due at the same moments.

Waking a process costs far more CPU than a beat or a look at a child process does, since the processor's
caches are cold by then. So the pauses between chores end on a grid of the monotonic clock, which all
processes of a machine share. Each then wakes once for all its chores, and so does a nats-server beside them.
"""

import time

_GRID_SECONDS = 0.5
_EARLY_SHARE = 0.01  # Of the grid. Event loops round to milliseconds, so a timer may fire just before it.


def in_step(seconds: float) -> float:
    """How long to pause for a chore that is due every so many seconds.

    The pause is shortened, by up to half a second, so that it ends on the grid. A shorter period is its own
    grid, and shares the others' moments if it divides half a second.
    """
    grid = min(seconds, _GRID_SECONDS)
    early = grid * _EARLY_SHARE
    return seconds + early - (time.monotonic() + seconds + early) % grid
