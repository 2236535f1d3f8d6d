"""Finds which content and which records a row still names, by mark and sweep, a chunk at a time.

So storing a row need not count references.
"""

import random
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import sqlalchemy as sa
import xxhash

from decklog.data.streams.lists import named_by
from decklog.store.db import contents, packs, schema
from decklog.store.db.database import Database, Transaction
from decklog.store.db.schema import content_key, events, feeds, packed_contents, reconciles
from decklog.store.ingest import listings
from decklog.store.query import records

CHUNK = 2000
_PACKS_AT_A_TIME = 100


def window(tx: Transaction, key: sa.Column[int], after: int, *columns: Any, size: int = 0) -> list[Any]:
    """The cluster's next rows by primary key."""
    query = sa.select(key, *columns).where(key > after, tx.owns(key.table))
    return list(tx.rows(query.order_by(key).limit(size or CHUNK)))


class _NamesInUse:
    """The digests that rows name and the ids of records, as one bit each in a table of fixed size.

    So memory stays flat. It can only err towards keeping: what is unused and shares a bit with something used
    stays for now, and the next sweep chooses the bits in another way.
    """

    _BITS = 28

    def __init__(self) -> None:
        self._bits = bytearray(1 << (self._BITS - 3))
        self._seed = random.getrandbits(64)
        self._last_event = self._last_serial = 0

    def _bit(self, name: bytes) -> tuple[int, int]:
        return divmod(xxhash.xxh3_64_intdigest(name, self._seed) >> (64 - self._BITS), 8)

    def __contains__(self, name: bytes) -> bool:
        byte, bit = self._bit(name)
        return bool(self._bits[byte] >> bit & 1)

    def _add(self, names: Iterable[bytes]) -> None:
        for byte, bit in map(self._bit, names):
            self._bits[byte] |= 1 << bit

    def add_next_rows(self, tx: Transaction) -> bool:
        """Add the digests that the next chunk of events and records names. False once there are no more."""
        if changes := window(tx, events.c.id, self._last_event, events.c.digest):
            self._add(digest for _, digest in changes)
            self._last_event = changes[-1].id
        return self.add_next_records(tx) or len(changes) == CHUNK

    def add_next_records(self, tx: Transaction) -> bool:
        if rows := window(tx, reconciles.c.serial, self._last_serial, *records.STORED):
            lists: set[str] = set()
            for _, *stored in rows:
                record = records.unpack(stored)
                self._add([record.id.encode(), *map(bytes.fromhex, records.references(record))])
                lists |= records.list_results(record)
            while some := [lists.pop() for _ in range(min(len(lists), 100))]:
                pieces, members = named_by(some, lambda digests: contents.load(tx, digests))
                self._add(map(bytes.fromhex, pieces | members))
            self._last_serial = rows[-1].serial
        return len(rows) == CHUNK

    def add_open_listings(self, tx: Transaction) -> None:
        for (feed,) in tx.rows(sa.select(feeds.c.id).filter_by(cluster=tx.cluster)):
            for page in listings.pages(tx, feed):
                self._add(bytes.fromhex(item.digest) for item in page)

    def unused(self, tx: Transaction, names: list[bytes]) -> set[bytes]:
        """Those of the names that nothing needs. The cluster's lock must be held."""
        if not (suspects := [name for name in names if name not in self]):
            return set()
        while self.add_next_rows(tx):  # What was stored meanwhile may name old content again.
            pass
        self.add_open_listings(tx)
        return {name for name in suspects if name not in self}


def sweep(database: Database) -> Iterator[None]:
    """Delete the content that no event, record or unfinished listing names, and the records of no row."""
    in_use, more = _NamesInUse(), True
    while more:
        with database.read() as tx:
            more = in_use.add_next_rows(tx)
        yield
    for sweep_after in (_sweep_contents, _sweep_packs):
        after: int | None = 0
        while after is not None:
            with database.write() as tx:
                after = sweep_after(tx, in_use, after)
            yield


def _sweep_contents(tx: Transaction, in_use: _NamesInUse, after: int) -> int | None:
    """Sweep the next rows. Returns the id to go on from, if there may be more."""
    key = schema.contents.c.id
    rows = window(tx, key, after, schema.contents.c.digest)
    unused = in_use.unused(tx, [row.digest for row in rows])
    tx.among(schema.contents.delete(), key, [row.id for row in rows if row.digest in unused])
    return rows[-1].id if len(rows) == CHUNK else None


def _sweep_packs(tx: Transaction, in_use: _NamesInUse, after: int) -> int | None:
    """Likewise. A pack that keeps some of its members is written again."""
    pack, place = schema.packs.c, packed_contents.c
    rows = window(tx, pack.id, after, pack.contents, pack.body, size=_PACKS_AT_A_TIME)
    held = {row.id: packs.members(row.body) for row in rows}
    unused = in_use.unused(tx, [name for members in held.values() for name in members])
    left = {
        id_: {name: body for name, body in each.items() if name not in unused} for id_, each in held.items()
    }
    tx.among(schema.packs.delete(), pack.id, [id_ for id_, members in left.items() if not members])
    rewritten = [
        {"pack": row.id, "contents": row.contents and len(members), "body": packs.body_of(members)}
        for row in rows
        if 0 < len(members := left[row.id]) < len(held[row.id])
    ]
    if rewritten:
        tx.connection.execute(schema.packs.update().where(pack.id == sa.bindparam("pack")), rewritten)
    keys = set(map(content_key, unused)) - {content_key(name) for each in left.values() for name in each}
    # The sum keeps SQLite from seeking each key with each pack.
    tx.among(packed_contents.delete().where((place.pack + 0).in_(held)), place.key, keys)
    return rows[-1].id if len(rows) == _PACKS_AT_A_TIME else None


def named_by_records(database: Database) -> Generator[None, None, tuple[Counter[sa.Table], int]]:
    """Measure the packed records and the content that records name, one step per iteration.

    Returns how many rows of each table they take, and the bytes of their bodies. Of a pack, they take the
    share that they have of its members' bytes.
    """
    in_use, more = _NamesInUse(), True
    while more:
        with database.read() as tx:
            more = in_use.add_next_records(tx)
        yield
    row, pack, counts, size = schema.contents.c, schema.packs.c, Counter[sa.Table](), 0
    for rows in _windows(database, CHUNK, row.id, row.digest, sa.func.length(row.body)):
        named = [length for _, digest, length in rows if digest in in_use]
        counts[schema.contents] += len(named)
        size += sum(named)
        yield
    for rows in _windows(database, _PACKS_AT_A_TIME, pack.id, pack.contents, pack.body):
        for _, of_contents, body in rows:
            members = packs.members(body)
            named = [len(name) + len(member) for name, member in members.items() if name in in_use]
            counts[schema.packs] += len(named) * 2 > len(members)
            counts[packed_contents] += len(named) if of_contents else 0
            size += len(body) * sum(named) // sum(len(name) + len(each) for name, each in members.items())
        yield
    return counts, size


def _windows(database: Database, size: int, key: sa.Column[int], *columns: Any) -> Iterator[list[Any]]:
    """All of the cluster's rows, each window read in a transaction of its own."""
    after = 0
    while True:
        with database.read() as tx:
            rows = window(tx, key, after, *columns, size=size)
        yield rows
        if len(rows) < size:
            return
        after = rows[-1][0]
