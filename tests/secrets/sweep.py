"""Decodes what decklog stores, and searches it for marked Secret values."""

import base64
import sqlite3
from contextlib import aclosing, closing

from decklog.bus import Bus, NatsOptions
from decklog.store.db.compression import decompress

_COMPRESSED = {"contents.body", "reconciles.record", "packs.body"}
_PLAIN = {"contents.digest", "events.digest", "listing_pages.entries"}


def leaks(text, *markers):
    """The surroundings of each marker that the text holds, plain or in base64."""
    data = text.encode()
    places = [data.find(spelling) for marker in markers for spelling in _spellings(marker)]
    return [data[max(place - 300, 0) : place + 100] for place in places if place >= 0]


def _spellings(marker):
    """Plain, and as it looks at each offset inside base64."""
    plain = marker.encode()
    encoded = [base64.b64encode(bytes(offset) + plain) for offset in range(3)]
    return [
        plain,
        *(
            text[start : (offset + len(plain)) * 4 // 3]
            for offset, (text, start) in enumerate(zip(encoded, (0, 2, 3), strict=True))
        ),
    ]


async def decoded_streams(url):
    values = {}
    async with Bus.open(NatsOptions(url), "default") as bus:
        for stream in (bus.events, bus.history, bus.leases, bus.wakes, bus.settled, bus.claims):
            state = await stream.state()
            if state.first > state.last or not state.last:
                continue
            async with aclosing(stream.follow()) as deliveries:
                async for delivery in deliveries:
                    # The last two keep only the newest message on each subject.
                    replaced = stream in (bus.settled, bus.claims) and delivery.value is not None
                    assert replaced or not delivery.gap
                    values.setdefault(stream.name, []).append(delivery.value)
                    if delivery.position.sequence >= state.last:
                        break
    return repr(values)


def decoded_tables(path):
    cells = []
    with closing(sqlite3.connect(path)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            rows = database.execute(f'SELECT * FROM "{table}"')
            columns = [f"{table}.{column[0]}" for column in rows.description]
            for row in rows:
                cells += [_decoded(column, cell) for column, cell in zip(columns, row, strict=True)]
    return repr(cells)


def _decoded(column, cell):
    """A digest can begin as compressed content does, so only the column tells them apart."""
    if column in _COMPRESSED:
        return cell and decompress(cell)
    assert column in _PLAIN or not isinstance(cell, bytes), f"say whether {column} is compressed"
    return cell
