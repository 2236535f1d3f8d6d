"""Reads managedFields: who set each part of an object, and how the server merges it."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

Fields = dict[str, Any]


class Owners(NamedTuple):
    """The managers' field sets at one place in an object."""

    ours: Fields | None
    """What our last apply set here; None if it set nothing."""
    theirs: list[Fields]
    """The same for each other write, our own patches among them."""

    @classmethod
    def of(cls, live: Fields, manager: str) -> "Owners":
        ours, theirs = None, []
        for entry in live["metadata"].get("managedFields") or ():
            fields = entry.get("fieldsV1") or {}
            if (entry.get("manager"), entry.get("operation"), entry.get("subresource")) == (
                manager,
                "Apply",
                None,
            ):
                ours = fields
            else:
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


@lru_cache(maxsize=4096)
def _identity(member: str) -> Any:
    return msgspec.json.decode(member[2:])
