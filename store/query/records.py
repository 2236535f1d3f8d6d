"""Loads whole records, as `decklog show` and replay need them.

A loaded record's `objects` holds all the content that it names, the members of its lists included.
Content that a gap swallowed is absent, and `missing` says which.
"""

import operator
import re
from binascii import hexlify, unhexlify
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import sqlalchemy as sa

from decklog.data.streams.lists import named_by
from decklog.data.streams.records import Op, Record
from decklog.errors import DecklogError
from decklog.store.db import contents, packs, schema
from decklog.store.db.compression import decompress
from decklog.store.db.database import Database, Transaction, storable
from decklog.store.db.errors import Ambiguous, NotRecorded
from decklog.store.db.schema import reconciles
from decklog.store.query import history
from decklog.store.query.history import HistoryFilter, Reconcile

_CHUNK = 250
_MEMBER_CACHE_BYTES = 64 << 20

_IN_COLUMNS = ("id", "controller", "worker", "started", "duration")
_PACK = sa.select(schema.packs.c.body).where(schema.packs.c.id == reconciles.c.pack).correlate(reconciles)
STORED = (*(reconciles.c[name] for name in _IN_COLUMNS), reconciles.c.record, _PACK.scalar_subquery())
"""The columns that `unpack` needs."""

# The other fields of a Record, stored by position.
_FIELDS = [field for field in msgspec.structs.fields(Record) if field.name not in _IN_COLUMNS]
_Packed = msgspec.defstruct(
    "_Packed",
    [(f.name, f.type, msgspec.field(default=f.default, default_factory=f.default_factory)) for f in _FIELDS],  # type: ignore[call-overload]
    array_like=True,
)
_packed_fields = operator.attrgetter(*_Packed.__struct_fields__)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Packed).decode

# A record is largely digests, each 32 hexadecimal digits, and zstd does not compress so little hexadecimal
# text well. So each is stored as its 16 bytes. MessagePack opens a string of 32 with the two bytes below.
# They are followed by 1 and the 16 bytes for a digest, and by 0 wherever else they happen to occur.
_OPENING = b"\xd9\x20"
_SPELLED = re.compile(_OPENING + rb"([0-9a-f]{32})?")
_HALVED = re.compile(_OPENING + rb"(?:\x00|\x01(.{16}))", re.DOTALL)


def _halve(found: re.Match[bytes]) -> bytes:
    return _OPENING + (b"\x01" + unhexlify(found[1]) if found[1] else b"\x00")


def _spell(found: re.Match[bytes]) -> bytes:
    return _OPENING + hexlify(found[1] or b"")


def encode(record: Record) -> bytes:
    """The record as it is stored, before it is compressed by itself or in a pack.

    Its content is stored apart, in `contents`. Of `objects`, only the digests that no other field names are
    kept, so that their content is loaded with the record and is not pruned.
    """
    named = references(record, carried=False)
    bytes.fromhex("".join(named))  # Refuse now what could not be loaded later.
    if record.objects or record.timings or record.began:
        named.update(name for _, digests in record.versions for name in digests)  # Its lists name these.
        carried = {name: b"" for name in record.objects if name not in named}
        record = msgspec.structs.replace(record, objects=carried, timings=[], began=0, versions=[])
    return _SPELLED.sub(_halve, _encode(_packed_fields(record)))


def unpack(stored: Sequence[Any]) -> Record:
    """A stored record, without its content. One that is in no pack needs no last column."""
    id_, controller, worker, started, duration, alone, *pack = stored
    encoded = decompress(alone) if alone else packs.members(*pack)[id_.encode()]
    primary, *rest = msgspec.structs.astuple(_decode(_HALVED.sub(_spell, encoded)))
    return Record(id_, controller, primary, worker, started, duration, *rest)


def references(record: Record, *, carried: bool = True) -> set[str]:
    """The digests that a record names itself, which leaves out the members of its lists."""
    named = {record.settings, record.declared, *(record.objects if carried else ())}
    for trigger in record.triggers:
        named.add(trigger.digest)
    for read in record.reads:
        named.add(read.result)
    for write in record.writes:
        named.add(write.before)
        named.add(write.after)
    named.discard("")
    return named


def list_results(record: Record) -> set[str]:
    """The digests of the top pieces of its lists."""
    return {read.result for read in record.reads if read.op is Op.LIST and read.result}


def _add_lists(
    record: Record, content: dict[str, bytes], load: Callable[[set[str]], Mapping[str, bytes]]
) -> None:
    """Add the pieces and members of the record's lists to its content."""

    def added(digests: set[str]) -> dict[str, bytes]:
        content.update(load(digests - content.keys()))
        return content

    _, members = named_by(list_results(record), added)
    added(members)


def missing(record: Record) -> set[str]:
    """The digests that a loaded record names and lacks."""
    pieces, members = named_by(list_results(record), lambda _: record.objects)
    return (references(record) | pieces | members) - record.objects.keys()


def find(tx: Transaction, prefix: str) -> Reconcile:
    """The one reconcile whose id starts so."""
    prefix = storable(prefix.strip())
    if not prefix:
        raise DecklogError("the reconcile id is empty; `decklog history` lists ids")
    if not (found := history.starting_with(tx, prefix, limit=3)):
        raise NotRecorded(f"no reconcile's id starts with {prefix!r}; `decklog history` lists ids")
    if len(found) > 1 and len(found[0].id) > len(prefix):
        examples = ", ".join(line.id for line in found)
        raise Ambiguous(f"several ids start with {prefix!r} ({examples}); type more of the id")
    return found[0]


def outline(tx: Transaction, serial: int) -> Record:
    """A record without its content."""
    return unpack(tx.first(sa.select(*STORED).filter_by(serial=serial)))


def load(tx: Transaction, prefix: str) -> Record:
    """The record whose id starts so, with its content."""
    record = outline(tx, find(tx, prefix).serial)
    content = contents.load(tx, references(record))
    _add_lists(record, content, partial(contents.load, tx))
    return msgspec.structs.replace(record, objects=content)


def stream(database: Database, wanted: HistoryFilter) -> Iterator[Record]:
    """Every matching record with its content, oldest first. Memory does not grow with their number.

    `since` also takes an earlier record whose repeats fall in the period. Those are the objects that had
    converged, which changed code must leave alone. No transaction stays open while the caller works.
    """
    members = _MemberCache(database)
    with database.read() as tx:
        where = [reconciles.c.serial + 0 <= history.last_serial(tx)]
    if wanted.since is not None:
        where.append(sa.func.coalesce(reconciles.c.repeated_at, reconciles.c.started) >= wanted.since)
    ever = msgspec.structs.replace(wanted, since=None)
    cursor: str | None = ""
    while cursor is not None:
        with database.read() as tx:
            page = history.search(tx, ever, *where, limit=_CHUNK, cursor=cursor, oldest_first=True)
            rows = tx.among(sa.select(reconciles.c.serial, *STORED), reconciles.c.serial, page.items)
            packed = {row[0]: row[1:] for row in rows}
            chunk = [(record := unpack(packed[serial]), references(record)) for serial in page.items]
            stored = contents.load_lazily(tx, (digest for _, named in chunk for digest in named))
        for record, named in chunk:
            content = {digest: stored[digest]() for digest in named if digest in stored}
            _add_lists(record, content, members.load)
            members.make_room(keeping=content)
            yield msgspec.structs.replace(record, objects=content)
        cursor = page.next


class _MemberCache:
    """Keeps the content of lists' members, since reconciles in a row mostly list the same versions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._bodies: dict[str, bytes] = {}
        self._size = 0

    def load(self, digests: set[str]) -> dict[str, bytes]:
        if absent := [digest for digest in digests if digest not in self._bodies]:
            with self._database.read() as tx:
                loaded = contents.load(tx, absent)
            self._bodies |= loaded
            self._size += sum(map(len, loaded.values()))
        return {digest: self._bodies[digest] for digest in digests if digest in self._bodies}

    def make_room(self, keeping: Mapping[str, bytes]) -> None:
        """If it has grown too much, forget all but one record's content."""
        if self._size > _MEMBER_CACHE_BYTES:
            self._bodies, self._size = dict(keeping), 0
