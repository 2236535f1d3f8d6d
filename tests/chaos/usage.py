"""What a soak samples after each seed, and whether it stays flat."""

from dataclasses import dataclass

# What may come and go without being a trend: allocator arenas, a burst of edits, consumers that expire.
_NOISE = {"MB": 3.0, "files": 4, "consumers": 8}
_GROWTH = 1.05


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


def sample(site):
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
