"""Reads managedFields: who set each part of an object, and how the server tells list entries apart.

The server credits a create or a patch with the fields that it changed, and with the defaults that it filled
in for them. What admission or an allocator adds afterwards belongs to nobody, and so do the defaults of a
server-side apply.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec

Fields = dict[str, Any]
Place = Sequence[str | Fields]
"""The way to a part of an object. Each step is a field's name, or the whole entry for a step into a list."""

_FIELD_SET = itemgetter(1)
_MUTATING = "webhook:"


class ManagerEntry(msgspec.Struct, frozen=True, gc=False):
    """An entry without its fields, for code that must not decode whole objects."""

    manager: str = ""
    operation: str = ""
    subresource: str = ""
    time: str | None = None
    """As text, since a client can put a time there that Python cannot hold, such as one in the year 0."""


def base_manager(manager: str) -> str:
    """The controller's field manager, given that or the one of its `ensure`."""
    return manager.partition("/")[0]


def ensuring_manager(manager: str) -> str:
    """The field manager of a controller's `ensure`, which sets its fields apart from those of `ctx.patch`."""
    return f"{manager}/create"


def mutating_manager(manager: str) -> str:
    """The field manager of the finalizers that a controller's mutations add. It sends no request itself."""
    return _MUTATING + manager


def entries_of(live: Fields) -> list[Fields]:
    return live["metadata"].get("managedFields") or []


def fields_of(entry: Fields) -> Fields:
    return entry.get("fieldsV1") or {}


def owned_in_metadata(entries: Iterable[Fields], section: str) -> set[str]:
    """What these entries own of a map or list in the metadata, as `f:KEY` or `v:JSON`."""
    owned = (fields_of(entry).get("f:metadata", {}).get(f"f:{section}", ()) for entry in entries)
    return {member for members in owned for member in members}


def is_from_ensure(entry: Fields, manager: str) -> bool:
    """Objects in clusters can also hold what `ensure` set with a server-side apply."""
    name = None if entry.get("subresource") else entry.get("manager")
    return name == ensuring_manager(manager) or (name == manager and entry.get("operation") == "Apply")


class Owners(msgspec.Struct, frozen=True, gc=False):
    """The managers' field sets at one place in an object."""

    ours: tuple[tuple[str, Fields], ...] = ()
    """What `ensure` set here, by operation: Update or Apply."""
    theirs: tuple[tuple[str, Fields], ...] = ()
    """What anything else set here, by manager. That includes the controller's own `ctx.patch`."""

    @classmethod
    def of(cls, live: Fields, manager: str) -> "Owners":
        ours, theirs = [], []
        for entry in entries_of(live):
            fields = fields_of(entry)
            if is_from_ensure(entry, manager):
                ours.append((entry.get("operation", ""), fields))
            elif entry.get("subresource") != "status":
                theirs.append((entry.get("manager", ""), fields))
        return cls(tuple(ours), tuple(theirs))

    @classmethod
    def of_all(cls, *versions: Fields) -> "Owners":
        """Every manager of these versions of an object, as `theirs`."""
        entries = (entry for version in versions for entry in entries_of(version))
        return cls(theirs=tuple((entry.get("manager", ""), fields_of(entry)) for entry in entries))

    def at_or_above(self, step: str | Fields) -> "Owners":
        """Those of `theirs` that own a field or a list entry here, or the whole value that it is in."""
        if isinstance(step, str):
            member = f"f:{step}"
        else:
            keyed = self.entries().items()
            member = next(
                (m for m, key in keyed if isinstance(key, dict) and key.items() <= step.items()), ""
            )
        return Owners(
            theirs=tuple((name, f.get(member, {})) for name, f in self.theirs if member in f or not f)
        )

    def below(self, member: str) -> "Owners":
        """`member` is `f:NAME` for a field, and `k:JSON` or `v:JSON` for a list entry."""
        return Owners(self.ours and _below(self.ours, member), self.theirs and _below(self.theirs, member))

    @property
    def anyone(self) -> bool:
        return bool(self.ours or self.theirs)

    @property
    def whole(self) -> bool:
        """Whether this place is owned and nothing inside it is, as with an atomic list or map."""
        sets = self.ours + self.theirs
        return bool(sets) and not any(map(_FIELD_SET, sets))

    @property
    def applied(self) -> bool:
        """Whether a server-side apply of ours named this place, so that it is no default."""
        return any(operation == "Apply" for operation, _ in self.ours)

    @property
    def joined(self) -> bool:
        """Whether someone has applied the very value that we had set here, and so wants it too."""
        return bool(self.ours and self.theirs) and self.whole and not self.applied

    @property
    def others(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.theirs)

    def entries(self) -> dict[str, Any]:
        """Of a list that the server merges: each owned entry's member name, and its key fields or value."""
        return {
            member: _identity(member)
            for _, fields in self.ours + self.theirs
            for member in fields
            if member.startswith(("k:", "v:"))
        }


def _below(sets: tuple[tuple[str, Fields], ...], member: str) -> tuple[tuple[str, Fields], ...]:
    if len(sets) == 1:  # The usual case, for every field of every object that is compared.
        name, fields = sets[0]
        return ((name, fields[member]),) if member in fields else ()
    return tuple([(name, fields[member]) for name, fields in sets if member in fields])


def authors(before: Any, after: Any, changed: Iterable[Place], *, one_request: bool = False) -> list[str]:
    """The managers that changed these places between two versions of an object, as far as can be told.

    A change makes its author the owner of the place, and renews its entry. Others can own parts of a changed
    list without having touched it. A removal leaves no trace of its author, unless the same request also set
    something. A version that is no object has no managers.
    """
    entries, touched = _entries_if_any(after), touched_entries(before, after)
    found = [entry for place in changed for entry in _closest_owners(entries, place)]
    if one_request and touched:
        found = touched
    elif touched or entries != _entries_if_any(before):
        # A second write within a second moves no time, so the latest of the earlier managers counts too.
        recent = [] if one_request else [entry for entry in latest_entries(before) if entry in entries]
        found = [entry for entry in found if entry in touched or entry in recent]
    return sorted({entry["manager"] for entry in found if entry.get("manager")})


def touched_entries(before: Any, after: Any) -> list[Fields]:
    """The entries of managers that have set something since the earlier version."""

    def identity(entry: Fields) -> tuple[Any, ...]:
        return tuple(entry.get(name) for name in ("manager", "operation", "subresource", "time"))

    earlier = {identity(entry): fields_of(entry) for entry in _entries_if_any(before)}
    return [
        entry
        for entry in _entries_if_any(after)
        if identity(entry) not in earlier or not _includes(earlier[identity(entry)], fields_of(entry))
    ]


def latest_entries(version: Any) -> list[Fields]:
    """The entries with the latest time, which has whole seconds."""
    entries = _entries_if_any(version)
    latest = max((entry.get("time", "") for entry in entries), default="")
    return [entry for entry in entries if entry.get("time", "") == latest]


def _includes(whole: Fields, part: Fields) -> bool:
    """The member `.` stands for a map itself, and comes and goes with the map's other members."""
    return all(name == "." or (name in whole and _includes(whole[name], part[name])) for name in part)


def _entries_if_any(body: Any) -> list[Fields]:
    """Those of the senders of requests."""
    entries = entries_of(body) if isinstance(body, dict) and isinstance(body.get("metadata"), dict) else []
    return [entry for entry in entries if not entry.get("manager", "").startswith(_MUTATING)]


def _closest_owners(entries: list[Fields], place: Place) -> list[Fields]:
    """The entries whose field sets reach deepest towards a place.

    A manager that has lost all of a map's fields to others keeps an empty set for the map, which looks like
    owning the whole map. It must not be named beside the manager that owns the field itself.
    """
    depths = [_owned_depth(fields_of(entry), place) for entry in entries]
    return [entry for entry, depth in zip(entries, depths, strict=True) if depth and depth == max(depths)]


def _owned_depth(fields: Fields, place: Place) -> int:
    """How many steps towards the place lead to what the field set owns; 0 if it owns none of it."""
    node: Any = fields
    for depth, step in enumerate(place, 1):
        if isinstance(step, str):
            node = node.get(f"f:{step}")
        else:
            keyed = ((_identity(member), inner) for member, inner in node.items() if member.startswith("k:"))
            node = next((inner for key, inner in keyed if key.items() <= step.items()), None)
        if not node:
            return 0 if node is None else depth  # An empty set owns the whole value.
    return len(place)


@lru_cache(maxsize=4096)
def _identity(member: str) -> Any:
    return msgspec.json.decode(member[2:])
