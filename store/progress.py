"""Whether what the streams hold is reaching the database. `decklog status` and the console both ask."""

import time
from collections.abc import Mapping

import msgspec

from decklog.bus.stream import StreamState
from decklog.errors import DecklogError
from decklog.store.db import positions
from decklog.store.db.database import Database

# A survey takes longer, unless it hears that all is stored. The recorder stores several times a second.
_STALLED_SECONDS = 1.0
_QUERY_SECONDS = 5.0


class Recording(msgspec.Struct, frozen=True):
    unrecorded: dict[str, int]
    """For each stream, the messages that are not in SQL yet."""
    problems: list[str]


def check_recording(database: Database, streams: Mapping[str, StreamState]) -> Recording:
    """`streams` are from a survey that has just ended."""
    behind, moved = {}, 0.0
    try:
        database.prepare()
        with database.read(timeout=_QUERY_SECONDS) as tx:
            for stream in positions.StoredStream:
                behind[stream.value] = streams[stream.value].behind(positions.stored(tx, stream))
                moved = max(moved, positions.stored_at(tx, stream) or 0)
    except DecklogError as error:
        return Recording({}, [str(error)])
    if any(behind.values()) and time.time() > moved + _STALLED_SECONDS:
        return Recording(behind, ["history is not reaching this database: check `decklog recorder`"])
    return Recording(behind, [])
