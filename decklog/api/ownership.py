"""Reads managedFields: who set each part of an object, and how the server merges it."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

Fields = dict[str, Any]

_CONTAINERS: Fields = {
    "f:metadata": {"f:labels": {}, "f:annotations": {}, "f:finalizers": {}, "f:ownerReferences": {}},
    "f:data": {},
    "f:binaryData": {},
    "f:spec": {"f:hard": {}},
}
"""In the kinds that get a plain create: the maps and lists whose entries are owned one by one."""


def creator(manager: str) -> str:
    """The field manager of a plain create that stands for `manager`'s first apply."""
    return f"{manager}/create"


def was_created_by(live: Fields, manager: str) -> bool:
    entries = live["metadata"].get("managedFields") or ()
    return any(entry.get("manager") == creator(manager) for entry in entries)


class Owners(NamedTuple):
    """The managers' field sets at one place in an object."""

    ours: Fields | None
    """What our last apply set here, or the create that stood for one; None if they set nothing."""
    theirs: list[Fields]
    """The same for each write that an apply cannot undo: our own patches and that create among them."""

    @classmethod
    def of(cls, live: Fields, manager: str) -> "Owners":
        ours, theirs = None, []
        for entry in live["metadata"].get("managedFields") or ():
            fields = entry.get("fieldsV1") or {}
            name = None if entry.get("subresource") else entry.get("manager")
            applied = name == manager and entry.get("operation") == "Apply"
            if name == creator(manager):
                fields = _in_parts(fields, _CONTAINERS)
            if applied or name == creator(manager):
                ours = fields if ours is None else _union(ours, fields)
            if not applied:
                theirs.append(fields)
        return cls(ours, theirs)

    def below(self, member: str) -> "Owners":
        """`member` is `f:NAME` for a field, and `k:JSON` or `v:JSON` for a list entry."""
        ours = self.ours.get(member) if self.ours else None
        return Owners(ours, [fields[member] for fields in self.theirs if member in fields])

    @property
    def anyone(self) -> bool:
        return self.ours is not None or bool(self.theirs)

    @property
    def in_parts(self) -> bool:
        """Whether what is inside this place is owned piece by piece."""
        return bool(self.ours) or any(self.theirs)

    def entries(self) -> list[tuple[str, Any]]:
        """Of a list that the server merges: each owned entry's member name, and its key fields or value."""
        members = dict.fromkeys(member for fields in (self.ours or {}, *self.theirs) for member in fields)
        return [(member, _identity(member)) for member in members if member.startswith(("k:", "v:"))]


NOBODY = Owners(None, [])


def _in_parts(fields: Fields, containers: Fields) -> Fields:
    """A creator still owns a container once its entries are gone, which would look like owning all in it."""
    return fields | {
        member: _in_parts(fields[member], below) or {".": {}}
        for member, below in containers.items()
        if member in fields
    }


def _union(one: Fields, other: Fields) -> Fields:
    return one | {member: _union(one.get(member, {}), fields) for member, fields in other.items()}


@lru_cache(maxsize=4096)
def _identity(member: str) -> Any:
    return msgspec.json.decode(member[2:])
