"""What a soak samples after each seed, and whether it stays flat."""

import time
from dataclasses import dataclass
from functools import partial

from decklog.testing import wait
from tests.chaos.edits import Editor

# What may come and go without being a trend: allocator arenas, a burst of edits, consumers that expire.
_NOISE = {"MB": 3.0, "files": 4, "consumers": 8}
_GROWTH = 1.05
_PRUNE_SECONDS = 1.1  # libcurl looks for closed connections when a request begins, at most once a second.
_PARCELS_FOR_ALL = 20  # Each worker is all but sure to get one of this many.


@dataclass(frozen=True)
class Trend:
    name: str
    unit: str
    peaks: list[float]

    @property
    def grows(self):
        """Whether the last third went beyond all that came before."""
        return self.peaks[2] > max(self.peaks[:2]) * _GROWTH + _NOISE[self.unit]

    def __str__(self):
        peaks = ", ".join(f"{round(peak, 1):g}" for peak in self.peaks)
        return f"{self.name}: {peaks} {self.unit}{' GROWS' if self.grows else ''}"


def empty_pools(site):
    """Have the members give back the connections that they keep for their next burst of requests.

    There are as many of those as the last burst was large, which would hide a slow leak or pass for one. A
    socket that was leaked stays open, and is counted.
    """
    site.cluster.call(site.api.close_idle_connections())
    time.sleep(_PRUNE_SECONDS)
    editor = Editor(site.cluster, "between-seeds")
    for _ in range(_PARCELS_FOR_ALL):
        wait(partial(editor.delivered, editor.create()))
    editor.clear()


def sample(site):
    empty_pools(site)
    found = {}
    for member in site.members:
        found[member.label, "MB"] = member.metric("process_resident_memory_bytes") / 2**20
        found[member.label, "files"] = member.metric("process_open_fds")
    for stream in ("EVENTS", "HISTORY", "LEASES"):
        state = site.jetstream("INFO", stream)["state"]
        found[stream, "MB"] = state["bytes"] / 2**20
        found[stream, "consumers"] = state["consumer_count"]
    return found


def trends(samples):
    thirds = [samples[len(samples) * n // 3 : len(samples) * (n + 1) // 3] or samples for n in range(3)]
    return [Trend(*key, [max(each.get(key, 0) for each in third) for third in thirds]) for key in samples[-1]]
