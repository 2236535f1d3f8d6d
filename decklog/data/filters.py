"""Which objects of a kind a feed has, and how much of each.

Selectors and `metadata_only` are applied by the API server. It cannot select by owner, so the watcher does
that. Of each object that it holds back, a *stranger*, it publishes only a mark that says that it exists.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from decklog.data.managed_fields import ManagerEntry, base_manager
from decklog.data.objects import Item, Key, Kind
from decklog.data.selectors import field_terms, field_value, label_terms
from decklog.errors import ApiError

STRANGER = "Stranger"
"""The reason of a `stranger_error`."""
_MARK_BYTES = 8
_IDENTITY = ("metadata.name", "metadata.namespace")
_METADATA_ONLY = b'{"metadataOnly":true,'


class _Owner(msgspec.Struct, rename="camel", gc=False):
    api_version: str = ""
    kind: str = ""


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    labels: dict[str, str] | None = None
    owner_references: list[_Owner] | None = None
    managed_fields: list[ManagerEntry] | None = None


class _Selectable(msgspec.Struct, gc=False):
    metadata: _Metadata


class _AllMetadata(msgspec.Struct, gc=False):
    metadata: dict[str, Any]


_selectable = msgspec.json.Decoder(_Selectable).decode
_all_metadata = msgspec.json.Decoder(_AllMetadata).decode


class Filter(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """It is false if it lets all of every object through."""

    labels: str = ""
    fields: str = ""
    """Both selectors are as `decklog.data.selectors.spell` gives them."""
    metadata_only: bool = False
    owner: str = ""
    """`GROUP/Kind`. If set, an object is a stranger unless it has such an owner or `manager` wrote to it."""
    manager: str = ""

    def __bool__(self) -> bool:
        return self.is_partial or self.metadata_only

    def __str__(self) -> str:
        parts = [
            self.labels and f"labels {self.labels}",
            self.fields and f"fields {self.fields}",
            self.owner and f"those of {self.manager} or of a {self.owner.rpartition('/')[2]}",
            "metadata only" if self.metadata_only else "",
        ]
        return "; ".join(filter(None, parts))

    @property
    def has_selector(self) -> bool:
        return bool(self.labels or self.fields)

    @property
    def can_be_crossed(self) -> bool:
        """Whether an edit can take an object into or out of the selectors. None changes its name."""
        return bool(self.labels) or any(term.key not in _IDENTITY for term in field_terms(self.fields))

    @property
    def is_partial(self) -> bool:
        """Whether an object that it leaves out may exist all the same."""
        return bool(self.labels or self.fields or self.owner)

    @property
    def params(self) -> list[tuple[str, str]]:
        """The selectors, for a list or a watch."""
        return [each for each in (("labelSelector", self.labels), ("fieldSelector", self.fields)) if each[1]]

    def admits(self, kind: Kind, body: bytes) -> bool:
        return (not self.has_selector or self.selects(kind, body)) and not self.is_stranger(body)

    def selects(self, kind: Kind, body: bytes) -> bool:
        """Whether the object meets the selectors."""
        labels = (self.labels and _selectable(body).metadata.labels) or {}
        if not all(term.accepts(labels.get(term.key)) for term in label_terms(self.labels)):
            return False
        obj = msgspec.json.decode(body) if self.fields else {}
        return all(term.accepts(field_value(kind, term.key, obj)) for term in field_terms(self.fields))

    def is_stranger(self, body: bytes) -> bool:
        if not self.owner:
            return False
        metadata = _selectable(body).metadata
        owners = (f"{o.api_version.rpartition('/')[0]}/{o.kind}" for o in metadata.owner_references or ())
        managers = (base_manager(entry.manager) for entry in metadata.managed_fields or ())
        return self.owner not in owners and self.manager not in managers

    def shown(self, kind: Kind, item: Item | None) -> Item | None:
        """What the feed has of an object, given all of it."""
        return self.trim(kind, item) if item and self.admits(kind, item.body) else None

    def trim(self, kind: Kind, item: Item) -> Item:
        """As much of a version as the feed has. That is the same whether the server sent all or metadata."""
        if not self.metadata_only:
            return item
        kept = {
            "kind": kind.kind,
            "apiVersion": kind.api_version,
            "metadata": _all_metadata(item.body).metadata,
        }
        return Item.of(_METADATA_ONLY + msgspec.json.encode(kept, order="sorted")[1:])


EVERYTHING = Filter()

Subset = Kind | tuple[Kind, Filter]
"""Names what one table holds: all of a kind, or what a filter leaves of it."""


def subset_of(kind: Kind, filter: Filter) -> Subset:
    return (kind, filter) if filter else kind


def stranger_error(kind: Kind, key: Key, filter: Filter) -> ApiError:
    """For a cached read of an object that the filter leaves out. An ApiError is recorded, and so replayed."""
    selected = Filter(filter.labels, filter.fields)
    held = f"with {selected}" if selected else "that are the controller's own"
    return ApiError(
        f"{kind.ref(*key)} exists, but the cache has only the {kind} {held}: "
        f"declare .reads({kind.kind}) with no selector, or use `await ctx.fetch(...)`",
        400,
        STRANGER,
    )


def is_metadata_only(body: bytes) -> bool:
    """Whether this is what `Filter.trim` has left of an object."""
    return body.startswith(_METADATA_ONLY)


def is_written_by(managers: Collection[str], body: bytes) -> bool:
    """Whether one of these controllers' field managers is among the object's."""
    if not any(manager.encode() in body for manager in managers):
        return False
    try:
        entries = _selectable(body).metadata.managed_fields or ()
    except msgspec.DecodeError:
        return False
    return any(base_manager(entry.manager) in managers for entry in entries)


def stranger_mark(key: Key) -> bytes:
    """Stands for a stranger's namespace and name. Two keys share one only by a chance of 1 in 2**64."""
    return hashlib.blake2b(str(key).encode(errors="replace"), digest_size=_MARK_BYTES).digest()


def split_marks(joined: bytes) -> Iterator[bytes]:
    return (joined[at : at + _MARK_BYTES] for at in range(0, len(joined), _MARK_BYTES))
