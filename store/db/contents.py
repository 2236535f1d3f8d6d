"""Stores and loads content: the JSON of object versions, of list results and of the API server's answers.

Each body is named by its hash, the *digest*, and is stored once per cluster. It is either compressed with
others in a pack, to which a row of `packed_contents` leads, or alone in a row of `contents`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from functools import partial

import sqlalchemy as sa

from decklog.store.db import packs, schema
from decklog.store.db.compression import compress, decompress
from decklog.store.db.database import Transaction
from decklog.store.db.schema import content_key, contents, packed_contents

_ALONE = sa.select(contents.c.digest).where(contents.c.cluster == sa.bindparam("cluster"))
_ALONE_WITH_BODY = _ALONE.add_columns(contents.c.body)
_PLACES = sa.select(packed_contents.c.pack).distinct()
_PACKS = sa.select(schema.packs.c.body).where(schema.packs.c.cluster == sa.bindparam("cluster"))


def store(tx: Transaction, bodies: Mapping[str, bytes]) -> None:
    """Bodies that are alike take least room if they come next to each other."""
    new = {bytes.fromhex(digest): body for digest, body in bodies.items()}
    for digest, _ in _packed(tx, set(new)):
        del new[digest]
    for (digest,) in tx.among(_ALONE, contents.c.digest, new):
        del new[digest]
    groups, alone = packs.divide(new, packs.CONTENT_BYTES)
    tx.append(contents, [(tx.cluster, digest, compress(body)) for digest, body in alone.items()])
    places = packs.add(tx, groups, of_contents=True)
    tx.append(packed_contents, sorted({(content_key(digest), pack) for digest, pack in places.items()}))


def _packed(tx: Transaction, digests: Set[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Those of the digests that are in a pack, each with its pack's body, one pack after another."""
    ids = {id_ for (id_,) in tx.among(_PLACES, packed_contents.c.key, set(map(content_key, digests)))}
    for (body,) in tx.among(_PACKS, schema.packs.c.id, ids):
        for digest in packs.members(body):
            if digest in digests:
                yield digest, body


def _member(body: bytes, digest: bytes) -> bytes:
    return packs.members(body)[digest]


def _readers(tx: Transaction, digests: Iterable[str]) -> Iterator[tuple[str, Callable[[], bytes]]]:
    wanted = {bytes.fromhex(digest) for digest in digests}
    alone = dict(tx.among(_ALONE_WITH_BODY, contents.c.digest, wanted))
    for digest, body in alone.items():
        yield digest.hex(), partial(decompress, body)
    for digest, body in _packed(tx, wanted - alone.keys()):
        yield digest.hex(), partial(_member, body, digest)


def load(tx: Transaction, digests: Collection[str]) -> dict[str, bytes]:
    """The content that is stored under these digests. What a gap swallowed is left out."""
    return {digest: read() for digest, read in _readers(tx, digests)}


def load_lazily(tx: Transaction, digests: Iterable[str]) -> dict[str, Callable[[], bytes]]:
    """As `load`, but each body stays compressed until it is called for. That needs no transaction."""
    return dict(_readers(tx, digests))
