"""Compresses bodies that are stored at the same moment together, as one row of `packs`.

Objects of one kind, and records of one controller, are so alike that each takes a third to a half as much in
a pack as by itself. A body in a pack is a *member*, and has a name: content has its digest, and a record its
id. A body that is large, or that comes alone, gains nothing and is left to its own row.

A pack keeps its id for life. Retention writes it again without the members that nothing names any more.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from decklog.store.db.compression import compress, decompress
from decklog.store.db.database import Transaction
from decklog.store.db.schema import packs

Members = Mapping[bytes, bytes]

CONTENT_BYTES = 32 << 10
"""How much content fills a pack. Reading one member means decompressing all, which takes about 40 µs."""
RECORD_BYTES = 8 << 10
"""Likewise for records. It is less, since a query fetches the pack again for each row of `reconciles`."""
_RECENT = 32
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(dict[bytes, bytes]).decode


def divide(bodies: Members, pack_bytes: int) -> tuple[list[Members], Members]:
    """The packs to make of these bodies, in their order, and the bodies that stay alone."""
    groups = list(_groups(bodies, pack_bytes))
    alone = {name: body for group in groups if len(group) == 1 for name, body in group.items()}
    return [group for group in groups if len(group) > 1], alone


def _groups(bodies: Members, pack_bytes: int) -> Iterator[Members]:
    group, size = dict[bytes, bytes](), 0
    for name, body in bodies.items():
        if len(body) > pack_bytes // 2:
            yield {name: body}
            continue
        group[name] = body
        if (size := size + len(body)) >= pack_bytes:
            yield group
            group, size = {}, 0
    yield group


def add(tx: Transaction, groups: Sequence[Members], *, of_contents: bool) -> dict[bytes, int]:
    """Store each group as a pack. Returns the id of each member's pack."""
    rows = [(tx.cluster, len(group) if of_contents else 0, body_of(group)) for group in groups]
    ids = tx.append_numbered(packs, rows)
    return {name: id_ for id_, group in zip(ids, groups, strict=True) for name in group}


def body_of(group: Members) -> bytes:
    return compress(_encode(group), repetitive=True)


@functools.lru_cache(_RECENT)
def members(body: bytes) -> Members:
    """What a pack holds. Members that were stored together are mostly read together, hence the cache."""
    return _decode(decompress(body))
