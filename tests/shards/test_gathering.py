import pytest

from decklog.data.streams.members import Beat, Shard, Share
from decklog.watcher.gathering import Gathering

SHARDED = Share(shard=Shard(b"", b"", True))


@pytest.mark.parametrize(
    ("shares", "per_second", "pauses"),
    [
        ([SHARDED] * 3, 1000, True),
        ([SHARDED] * 8, 50, False),
        ([SHARDED] * 2 + [Share()] * 6, 1000, False),
        ([Share(backlog=5)] * 2, 1000, True),
        ([Share(backlog=500)] * 2, 50, False),
    ],
)
def test_events_gather_only_for_busy_workers_or_many_that_pass_most_over(shares, per_second, pauses):
    beats = [Beat(f"worker-{n}", "worker", 1, {"widgets": share}) for n, share in enumerate(shares)]
    gathering = Gathering()
    gathering.pause_seconds(beats, 70_000, now=100)
    assert bool(gathering.pause_seconds(beats, 70_000 + per_second, now=101)) is pauses
