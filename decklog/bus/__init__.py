"""The one adapter for NATS JetStream: a cluster's streams, and who holds which lease.

Start with `streams`, which names the streams. Each is a `stream`, on a `connection`.

`membership` exchanges the beats, and `pools` and `shards` say who should hold which partitions. `stand_in`
keeps a lease while the event loop is held up, and `roll` has the names under which the workers hold claims.
`survey` reads the beats for `decklog status`.
"""

from decklog.bus import _nats as _nats
from decklog.bus.connection import BusError, Full, NatsOptions, Rejected
from decklog.bus.stream import Delivery, Stream, StreamState
from decklog.bus.streams import Bus

__all__ = ["Bus", "BusError", "Delivery", "Full", "NatsOptions", "Rejected", "Stream", "StreamState"]
