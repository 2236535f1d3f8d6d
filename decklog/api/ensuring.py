"""Decides what `ensure` has to send, from the desired object, the live one and its managedFields.

Server-side apply does nearly all of it. It cannot remove what another manager also owns, so in that case
a merge patch makes the whole change in one step, and an apply follows only to claim the values it set.
An object that began with a plain create needs no such apply, since its creator's fields count as ours.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from decklog.api.ownership import NOBODY, Fields, Owners, was_created_by
from decklog.api.paths import Paths, parse_paths
from decklog.api.quantity import Quantity
from decklog.api.server_defaults import (
    MEANINGFUL_WHEN_EMPTY,
    QUANTITY_MAPS,
    STRING_MAPS,
    defaults,
    is_built_in,
)
from decklog.api.status import merge_patch

_ABSENT: Any = object()
_SCALARS = (str, int, bool)
_METADATA_LISTS = {"ownerReferences": ("uid",), "finalizers": ()}


@dataclass(frozen=True)
class Plan:
    """What to send, in this order, each on top of the last one's version. Neither: the object is right."""

    patch: Fields | None = None
    """A JSON merge patch, for what server-side apply cannot remove."""
    apply: Fields | None = None
    """A forced server-side apply."""
    as_creator: bool = False
    """Whether the patch goes out under the manager that created the object, whose fields count as ours."""


def plan(desired: Fields, live: Fields, manager: str, **options: Sequence[str]) -> Plan:
    """The writes that bring `live` to `desired`. The options are the paths of `Context.ensure`."""
    owners, paths = Owners.of(live, manager), parse_paths(**options)
    walk = _Walk(live["kind"], is_built_in(live["apiVersion"]), owners)
    result, applied = walk.fields(desired, live, _Place("", "", owners, paths))
    if walk.must_patch and was_created_by(live, manager):
        return Plan(merge_patch(live, result), as_creator=True)
    if walk.must_patch:
        return Plan(merge_patch(live, result), applied if walk.sets else None)
    return Plan(apply=applied) if walk.sets or walk.removes else Plan()


def creation(desired: Fields, **options: Sequence[str]) -> Fields:
    """What to apply when the object does not exist."""
    created: Fields = _sent(desired, parse_paths(**options), initial=True)
    return created


def _sent(value: Any, paths: Paths, *, initial: bool = False) -> Any:
    """A desired value without the keys that None marks as absent, and unless asked for, the initial ones."""
    if paths.verbatim or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_sent(entry, paths.entry(entry), initial=True) for entry in value]
    return {
        key: _sent(entry, below, initial=initial)
        for key, entry in value.items()
        if entry is not None and (not (below := paths.below(key)).initial or initial)
    }


class _Place(NamedTuple):
    """Where the walk is. A list and its entries have the same name."""

    name: str
    parent: str
    owners: Owners
    paths: Paths
    exact: bool = False
    atomic: bool = False
    """Inside a value that an apply replaces whole."""
    default: Any = None

    def opened(self) -> "_Place":
        """The place of a map that is not empty. If it is owned but nothing in it is, it is atomic."""
        whole = not self.atomic and self.owners.anyone and not self.owners.in_parts
        return self._replace(atomic=True) if whole else self

    def field(self, key: str, default: Any) -> "_Place":
        paths = self.paths.below(key)
        owners = self.owners if self.atomic else self.owners.below("f:" + key)
        return _Place(
            key, self.name, owners, paths, self.exact or paths.exact or paths.verbatim, self.atomic, default
        )

    def entry(self, value: Any, owners: Owners, atomic: bool) -> "_Place":
        paths = self.paths.entry(value)
        return _Place(self.name, self.parent, owners, paths, self.exact or paths.exact, atomic)


class _Walk:
    """Each step returns what the live value must become, and what an apply has to say about it."""

    def __init__(self, kind: str, built_in: bool, owners: Owners) -> None:
        self.sets = False
        self.removes = False
        self.must_patch = False
        self._kind = kind
        self._built_in = built_in
        self._tracked = owners.anyone
        # The server stores a custom resource's empty values. In one that we have never applied, they
        # only show which language its author wrote in.
        self._literal = not built_in and owners.ours is not None

    def fields(self, want: Fields, live: Fields, at: _Place) -> tuple[Fields, Fields]:
        at = at.opened() if live else at
        implied = self._defaults(want, at)
        ours, plain = at.owners.ours or {}, not at.paths.deeper
        spares_extras = plain and not (at.exact or at.atomic)
        result, applied = {}, {}
        for key in want | live:
            found = live.get(key)
            # The first and third cases only save time, on most fields of a converged object.
            if key not in want and spares_extras and "f:" + key not in ours:
                kept, said = found, _ABSENT
            elif key not in want:
                kept, said = self._unwanted(found, at.field(key, implied.get(key)))
            elif plain and type(found) in _SCALARS and type(want[key]) is type(found) and want[key] == found:
                kept = said = found
            else:
                kept, said = self._wanted(want[key], found, at.field(key, implied.get(key)))
            if kept is not _ABSENT:
                result[key] = kept
            if said is not _ABSENT:
                applied[key] = said
        if live and not (result or self._built_in or at.atomic):
            self.must_patch = True  # An apply that empties a custom resource's map leaves null there.
        return result, applied

    def _wanted(self, want: Any, live: Any, at: _Place) -> tuple[Any, Any]:
        if at.paths.initial:
            return (_ABSENT, _ABSENT) if live is None else self._spared(live, at)
        if want is None:
            return (_ABSENT, _ABSENT) if live is None else self._removed(at)
        if at.paths.verbatim and live is not None:
            return self._verbatim(want, live, at)
        if isinstance(want, dict) and isinstance(live, dict):
            return self.fields(want, live, at)
        if isinstance(want, list) and isinstance(live, list):
            return self._list(want, live, at)
        want = _sent(want, at.paths)
        if live is None:
            if not (at.paths.verbatim and want) and self._dropped(want, at):
                return _ABSENT, want
        elif _equal(want, live, at):
            return live, want
        self.sets = True
        return want, want

    def _verbatim(self, want: Any, live: Any, at: _Place) -> tuple[Any, Any]:
        if not _identical(want, live):
            self.sets = True
            shared = bool(at.owners.theirs) or at.owners.ours is None
            self.must_patch |= not at.atomic and _apply_falls_short(want, live, shared)
        return want, want

    def _unwanted(self, live: Any, at: _Place) -> tuple[Any, Any]:
        if at.paths.keep or at.paths.initial:
            return self._spared(live, at)
        ours = at.owners.ours is not None
        if not (ours or at.exact or at.paths.deeper) or live is None:
            return live, _ABSENT
        if (at.atomic or not ours) and self._is_default(live, at):
            return live, _ABSENT
        shared = not (at.exact or at.atomic) and any(at.owners.theirs)
        if (shared or at.paths.deeper) and isinstance(live, dict | list):
            return self._thinned(live, at)
        return self._removed(at) if ours or at.exact else (live, _ABSENT)

    def _thinned(self, live: Any, at: _Place) -> tuple[Any, Any]:
        """An unwanted value, some of which may have to stay."""
        if isinstance(live, list) and not at.owners.in_parts:
            return self._removed(at) if at.exact or at.owners.ours is not None else (live, _ABSENT)
        kept, said = self._wanted(type(live)(), live, at)
        if kept != live and (not kept or self._is_default(kept, at._replace(owners=NOBODY, atomic=True))):
            return self._removed(at)
        return kept, said or _ABSENT

    def _spared(self, live: Any, at: _Place) -> tuple[Any, Any]:
        # An apply removes what it owned and no longer names.
        return live, live if at.atomic or at.owners.ours is not None else _ABSENT

    def _removed(self, at: _Place) -> tuple[Any, Any]:
        if at.atomic:
            self.sets = True
        elif at.owners.theirs or at.owners.ours is None:
            self.must_patch = True
        else:
            self.removes = True
        return _ABSENT, _ABSENT

    def _list(self, want: list[Any], live: list[Any], at: _Place) -> tuple[list[Any], list[Any]]:
        entries = [] if at.atomic else at.owners.entries()
        if entries:
            first = entries[0][1]
            return self._merged(want, live, at, tuple(first) if isinstance(first, dict) else (), entries)
        if not at.atomic and at.parent == "metadata" and at.name in _METADATA_LISTS:
            return self._merged(want, live, at, _METADATA_LISTS[at.name], [])
        if len(want) != len(live):
            self.sets = True
        pairs = zip(want, live, strict=False)
        steps = [self._wanted(new, old, at.entry(new, at.owners, atomic=True)) for new, old in pairs]
        steps = [(None, None) if step[1] is _ABSENT else step for step in steps]
        added = _sent(want[len(live) :], at.paths)
        return [kept for kept, _ in steps] + added, [said for _, said in steps] + added

    def _merged(
        self,
        want: list[Any],
        live: list[Any],
        at: _Place,
        keys: tuple[str, ...],
        owned: list[tuple[str, Any]],
    ) -> tuple[list[Any], list[Any]]:
        """A list whose entries are told apart by these key fields, or by their value if there are none."""

        def identity(entry: Any) -> Any:
            return tuple(map(entry.get, keys)) if isinstance(entry, dict) else entry

        members = {identity(key): member for member, key in owned}

        def place(entry: Any) -> _Place:
            return at.entry(entry, at.owners.below(members.get(identity(entry), "")), atomic=False)

        positions = {identity(entry): position for position, entry in enumerate(live)}
        result: dict[int, Any] = {}
        applied: list[Any] = []
        for entry in want:
            name = identity(self._defaults(entry, at) | entry if isinstance(entry, dict) else entry)
            position = positions.get(name)
            if position is None and keys and None in name:  # A CRD may default a key field.
                position = next((found for key, found in positions.items() if _fills(name, key)), None)
            if position is None or position in result:
                self.sets = True
                result[len(live) + len(applied)] = said = _sent(entry, at.paths.entry(entry), initial=True)
            else:
                result[position], said = self._wanted(entry, live[position], place(live[position]))
            applied.append(said)
        if at.name not in _METADATA_LISTS and list(result) != sorted(result):
            self.sets = True  # An apply also puts its entries in order.
        for position, entry in enumerate(live):
            if position not in result:
                here = place(entry)
                foreign = here.exact and (here.owners.anyone or not self._tracked)
                if foreign or here.owners.ours is not None or _is_replaced_owner(entry, want, at):
                    self._removed(here)
                else:
                    result[position] = entry
        order = list(result) if at.exact else sorted(result)
        return [result[position] for position in order], applied

    def _defaults(self, want: Fields, at: _Place) -> Fields:
        if not self._built_in:
            return {}
        found = defaults(self._kind if (at.parent, at.name) == ("", "spec") else at.name, want)
        return found | at.default if isinstance(at.default, dict) else found

    def _is_default(self, live: Any, at: _Place) -> bool:
        """Whether the server could have put this value here by itself."""
        # A default that was worked out from other fields, as policyTypes is, goes stale when they change.
        predicted = isinstance(at.default, str | list)
        if self._tracked and not (at.atomic or at.owners.anyone or predicted):
            return True
        if live in ({}, []):
            return live == at.default or not self._counts_when_empty(at)
        if isinstance(live, dict):
            at, implied = at.opened(), self._defaults({}, at)
            return at.name not in MEANINGFUL_WHEN_EMPTY and all(
                self._is_default(value, at.field(key, implied.get(key))) for key, value in live.items()
            )
        return live is None or _equal(at.default, live, at)

    def _dropped(self, want: Any, at: _Place) -> bool:
        """Whether this value's absence is as good as the value."""
        if isinstance(want, dict) and want:
            return not self._counts_when_empty(at) and all(
                self._dropped(value, at.field(key, None)) for key, value in want.items()
            )
        in_map = at.parent in STRING_MAPS or at.parent in QUANTITY_MAPS
        if want or (in_map and not isinstance(want, dict | list)):
            return False
        if self._built_in and not at.atomic and at.owners.ours is not None:
            return True  # We sent it, and the server left it out.
        if isinstance(want, dict | list) or (want == "" and self._built_in):
            return not self._counts_when_empty(at)
        return _equal(want, at.default, at)

    def _counts_when_empty(self, at: _Place) -> bool:
        return at.name in MEANINGFUL_WHEN_EMPTY or (self._literal and at.parent != "metadata")


def _equal(want: Any, live: Any, at: _Place) -> bool:
    if _identical(want, live):
        return True
    if at.parent in QUANTITY_MAPS or at.name == "sizeLimit":
        with suppress(ValueError):
            return Quantity.parse(str(want)) == Quantity.parse(str(live))
    return False


def _identical(want: Any, live: Any) -> bool:
    """Equal as JSON, in which true is not 1."""
    if want != live:
        return False
    if isinstance(want, dict):
        return all(_identical(value, live[key]) for key, value in want.items())
    if isinstance(want, list):
        return all(map(_identical, want, live))
    return isinstance(want, bool) == isinstance(live, bool)


def _apply_falls_short(want: Any, live: Any, shared: bool) -> bool:
    """Whether a key has to go that others may own, or a map has to be emptied."""
    if not (isinstance(live, dict) and live):
        return False
    if not (isinstance(want, dict) and want):
        return True
    return any(_apply_falls_short(want[key], live[key], shared) if key in want else shared for key in live)


def _fills(partial: tuple[Any, ...], whole: tuple[Any, ...]) -> bool:
    return all(part is None or part == value for part, value in zip(partial, whole, strict=True))


def _is_replaced_owner(entry: Any, want: list[Any], at: _Place) -> bool:
    """Whether this refers to a deleted namesake of a wanted owner. The server allows one controller."""
    return at.name == "ownerReferences" and any(
        (owner["kind"], owner["name"]) == (entry["kind"], entry["name"]) for owner in want
    )
