"""The versions of objects that one reconcile has read, and what its own writes made of them.

A write may change an object only if nobody else has since the reconcile read it. The reconcile's own writes
do not count, so the version that a write expects follows them. A forced write names no version, and its
answer may hold someone else's edit as well. The expected version stops before such an answer.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from decklog.data.builtin import BOOKKEEPING_FIELDS
from decklog.data.filters import is_metadata_only
from decklog.data.managed_fields import Fields, Owners, entries_of
from decklog.data.objects import Item
from decklog.errors import DecklogError
from decklog.models.resource import Resource

DELETION: Fields = {"metadata": {"deletionTimestamp": True, "deletionGracePeriodSeconds": True}}
"""The fields that a deletion sets, shaped as a merge patch."""
_BOOKKEEPING = dict.fromkeys(BOOKKEEPING_FIELDS)


class _Successor(NamedTuple):
    item: Item
    forced: Fields | None
    """The merge patch that led to it, if that named no version."""


class Versions:
    def __init__(self) -> None:
        # Both by uid and resourceVersion.
        self._read: dict[tuple[str, str], Item] = {}
        self._successors: dict[tuple[str, str], _Successor] = {}

    def note_read(self, item: Item) -> None:
        version = item.uid, item.resource_version
        if not (version in self._read and is_metadata_only(item.body)):  # The whole object serves for both.
            self._read[version] = item

    def note_listed(self, items: Iterable[Item]) -> None:
        """As `note_read` for each. What was read before stays, since it may be more than the metadata."""
        for item in items:
            self._read.setdefault((item.uid, item.resource_version), item)

    def note_write(self, before: Item, after: Item, forced: Fields | None = None) -> None:
        if after.resource_version == before.resource_version:
            self.note_read(after)  # Nothing changed, or the write was simulated.
        else:
            self._successors[before.uid, before.resource_version] = _Successor(after, forced)

    def latest(self, obj: Resource) -> Item:
        """The object after all of the reconcile's writes to it."""
        item = self._as_read(obj)
        while successor := self._successors.get((item.uid, item.resource_version)):
            item = successor.item
        return item

    def preconditions(self, obj: Resource, *, force: bool) -> dict[str, str]:
        """What a write that rests on this object must find on the server."""
        item = self._as_read(obj)
        if force:
            return {"uid": item.uid}
        while successor := self._successors.get((item.uid, item.resource_version)):
            if successor.forced is not None and _others_may_have_written(
                item, successor.item, successor.forced
            ):
                break
            item = successor.item
        return {"uid": item.uid, "resourceVersion": item.resource_version}

    def _as_read(self, obj: Resource) -> Item:
        if (item := self._read.get((obj.metadata.uid, obj.metadata.resource_version))) is None:
            raise DecklogError(
                f"this reconcile has not read {type(obj).__name__} {obj.key} from that cluster: "
                "use an object that the context returned"
            )
        return item


def _others_may_have_written(before: Item, after: Item, patch: Fields) -> bool:
    """Whether the two versions differ by more than the patch and what the server surely added.

    A field manager does not tell who wrote, since all of a controller's keys share one. So a default that
    the patch brought about outside itself counts as an edit too, which costs one retry.
    """
    old, new = msgspec.json.decode(before.body), msgspec.json.decode(after.body)
    if (old.get("apiVersion"), old.get("kind")) == ("v1", "Secret"):
        return True  # Its values cannot be compared.
    if is_metadata_only(before.body):
        return True
    if patch is not DELETION and _is_terminating(old) != _is_terminating(new):
        return True
    # Without managedFields, every change may be someone else's: an empty set owns all that is below it.
    owners = Owners.of_all(old, new) if entries_of(new) else Owners(theirs=(("", {}),))
    return _differs(*_comparable(old, new), patch, owners)


def _is_terminating(obj: Fields) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def _comparable(old: Fields, new: Fields) -> tuple[Fields, Fields]:
    """The parts of two versions that both show."""

    def shown(obj: Fields) -> Fields:
        parts: Fields = obj | {"kind": None, "apiVersion": None, "metadata": obj["metadata"] | _BOOKKEEPING}
        if old.get("kind") == "PartialObjectMetadata":
            return {"metadata": parts["metadata"]}
        return parts

    return shown(old), shown(new)


def _differs(old: Any, new: Any, patch: Any, owners: Owners) -> bool:
    """Whether someone may have made a change outside the patch. `owners` are the field sets at this place.

    What a webhook or an allocator adds is credited to nobody, and is part of the reconcile's own write. A
    removal is credited to nobody either, and is taken for an edit.
    """
    if old == new or not isinstance(patch, dict):
        return False
    if isinstance(old or new, dict) and all(isinstance(side or {}, dict) for side in (old, new)):
        old, new = old or {}, new or {}
        return any(
            _differs(old.get(key), new.get(key), patch.get(key, {}), owners.at_or_above(key))
            for key in old.keys() | new.keys()
        )
    if isinstance(old, list) and isinstance(new, list):
        if len(old) == len(new) and all(isinstance(entry, dict) for entry in old + new):
            pairs = zip(old, new, strict=True)
            return any(_differs(was, now, {}, owners.at_or_above(now)) for was, now in pairs)
        if any(entry not in new for entry in old):
            return True
    return new is None or owners.anyone
