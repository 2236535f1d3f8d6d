"""Compares a desired object with a live one, and works out the patch between them.

The patched object has the desired fields, other writers' fields, and nothing else of ours. "Ours" includes
the defaults that the server filled in for our earlier writes, so the server works those out anew, as it
would for a creation. Say that we once created a Deployment, and an autoscaler has scaled it since:

    live                                  set by       desired                     after the patch
    replicas: 4                           autoscaler                               replicas: 4
    strategy.type: RollingUpdate          us, default  strategy.type: Recreate     strategy.type: Recreate
    strategy.rollingUpdate.maxSurge: 25%  us, default                              (gone)
    revisionHistoryLimit: 10              us, default                              (the server restores it)

That makes three differences. The last is not a real one, but nothing here can know that: only the server
can say so, and `converging` asks it.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from decklog.apply.differences import ABSENT, Difference, Entry, Leftover, Path, identity_of, name_of
from decklog.apply.lists import interleaved, name_in, partners_of, steps_into, with_kept_entries
from decklog.apply.options import Paths
from decklog.apply.ownership import same_owner
from decklog.apply.patches import identical, merge_patch, needs_null
from decklog.data.managed_fields import Fields, Owners, entries_of

FREE_FORM_MAPS = ("labels", "annotations", "data", "binaryData")

_SCALARS = (str, int, bool)
_METADATA = ("labels", "annotations", "ownerReferences", "finalizers")
_METADATA_KEYS = {"ownerReferences": ("uid",), "finalizers": ()}
_NOT_COMPARED = ("apiVersion", "kind", "status")
_KUBERNETES = frozenset({"kube-controller-manager"})


class Patch(NamedTuple):
    """A merge patch; or with `whole`, the top-level and metadata fields to replace, which may hold nulls."""

    fields: Fields
    whole: bool = False


@dataclass(frozen=True)
class PlanInput:
    """What a plan is made from."""

    desired: Fields
    live: Fields
    manager: str
    paths: Paths
    agreed: Collection[str] = ()
    """Places that an earlier `ensure` desired and found right. They are ours, whoever managedFields
    credits."""
    spared: frozenset[str] = frozenset()
    """The names of differences to leave as they are."""
    dropped: frozenset[Path] = frozenset()
    """The places of leftovers to remove after all."""

    def of(self, live: Fields) -> "PlanInput":
        """The same desired object, against another version of the live one."""
        return PlanInput(self.desired, live, self.manager, self.paths)


class Plan:
    """The `differences` between the two objects, and the `patch` that removes them.

    Making a plan walks both objects once, and each step returns what the live value must become.
    """

    def __init__(self, given: PlanInput) -> None:
        self.given = given
        self.differences: list[Difference] = []
        self.leftovers: list[Leftover] = []
        self.agreed: set[str] = set()
        """The names of the desired places that are live, and that managedFields does not credit to us."""
        live = given.live
        entries = entries_of(live)
        # After creates and patches alone, what nobody owns is the work of admission or of an allocator.
        self._defaults_may_be_unowned = not entries or any(e.get("operation") == "Apply" for e in entries)
        self._before = _compared(live)
        root = _Place((), Owners.of(live, given.manager), given.paths)
        self._after = self._fields(_compared(given.desired), self._before, root)

    def sparing(self, differences: Iterable[Difference]) -> "Plan":
        """The same plan, except that these differences stay."""
        names = {difference.name for difference in differences}
        return Plan(replace(self.given, spared=self.given.spared | names)) if names else self

    def dropping(self, leftovers: Iterable[Leftover]) -> "Plan":
        """The same plan, except that these leftovers go."""
        places = {leftover.path for leftover in leftovers}
        return Plan(replace(self.given, dropped=self.given.dropped | places))

    def beside(self, difference: Difference) -> list[Leftover]:
        """The leftovers in the same map or list."""
        return self._leftovers_in.get(difference.path[:-1], [])

    @cached_property
    def _leftovers_in(self) -> dict[Path, list[Leftover]]:
        found: dict[Path, list[Leftover]] = {}
        for leftover in self.leftovers:
            found.setdefault(leftover.path[:-1], []).append(leftover)
        return found

    @cached_property
    def patch(self) -> Patch:
        before, after = self._before, self._after
        changes = merge_patch(before, after)
        if not needs_null(before, after):
            return Patch(changes)
        metadata = {
            key: after["metadata"].get(key) for key in merge_patch(before["metadata"], after["metadata"])
        }
        return Patch({key: after.get(key) for key in before | after} | {"metadata": metadata}, whole=True)

    def _fields(self, want: Fields, live: Fields, at: "_Place") -> Fields:
        at = at.opened()
        # Most fields of a converged object are equal scalars of ours, and need no place of their own.
        simple = not at.paths.deeper
        ours = at.owners.ours[0][1] if at.owners.ours else ()
        result = {}
        for key, value in want.items():
            found = live.get(key, ABSENT)
            equal = type(found) in _SCALARS and type(value) is type(found) and value == found
            if equal and simple and (at.atomic or "f:" + key in ours):
                result[key] = found
            elif (kept := self._wanted(value, found, at.field(key))) is not ABSENT:
                result[key] = kept
        for key, found in live.items():
            if key not in want and (kept := self._unwanted(found, at.field(key))) is not ABSENT:
                result[key] = kept
        return result

    def _wanted(self, want: Any, live: Any, at: "_Place") -> Any:
        if at.paths.initial:
            return live
        if at.owners.ours and not at.owners.theirs and identical(want, live):
            return live  # Nothing inside can differ, be left over or be someone else's.
        if want is None and not at.verbatim:
            return live if live is None or live is ABSENT else self._differ(live, ABSENT, at)
        if live is not ABSENT and not (at.owners.ours or at.atomic) and at.path != ("metadata",):
            self.agreed.add(_agreement(live, at))
        if want in ("", [], {}) and at.owners.others == _KUBERNETES and not (at.owners.ours or at.exact):
            return live  # To Kubernetes an empty value is no value, and its controller would fill it again.
        if isinstance(want, dict) and isinstance(live, dict):
            return self._fields(want, live, at)
        if isinstance(want, list) and isinstance(live, list):
            return self._list(want, live, at)
        sent = _sent(want, at.paths, at.verbatim)
        if live is ABSENT and sent in ({}, []) and (want or at.in_metadata):
            return ABSENT  # The map only says which keys must be absent, or the server would not store it.
        return live if identical(sent, live) else self._differ(live, sent, at)

    def _unwanted(self, live: Any, at: "_Place") -> Any:
        if at.keep or at.paths.initial or (live is None and not at.verbatim):
            return live
        if at.path in self.given.dropped:
            return self._differ(live, ABSENT, at)
        ours = self._is_ours(live, at)
        if live and (ours or at.exact or at.paths.deeper):
            if isinstance(live, dict):
                return self._thinned(live, at, ours)
            if isinstance(live, list) and (keys := self._keys([], live, at)) is not None:
                return self._merged([], live, at, keys) or ABSENT
        if ours or self._is_extra(at):
            return self._differ(live, ABSENT, at)
        self.leftovers.append(Leftover(at.path, live, at.owners))
        return live

    def _thinned(self, live: Fields, at: "_Place", ours: bool) -> Any:
        """An unwanted map, some of whose fields may have to stay."""
        if not (ours or at.exact):
            at = msgspec.structs.replace(at, foreign=True)
        kept = self._fields({}, live, at)
        if kept and kept != live and not at.paths.deeper:
            self.leftovers.append(Leftover(at.path, kept, at.owners, orphaned=True))
        return kept or ABSENT

    def _is_ours(self, live: Any, at: "_Place") -> bool:
        if at.atomic:
            return not at.foreign  # Kubernetes replaces such a value whole, and so do we.
        if at.owners.ours:
            return not at.owners.joined or live == {}
        agreed = self.given.agreed
        return bool(agreed) and _agreement(live, at) in agreed

    def _is_extra(self, at: "_Place") -> bool:
        return at.exact and (at.owners.anyone or at.verbatim or self._defaults_may_be_unowned)

    def _differ(self, live: Any, wanted: Any, at: "_Place") -> Any:
        difference = Difference.at(at.path, live, wanted, at.owners)
        if difference.name not in self.given.spared:
            self.differences.append(difference)
            return wanted
        if difference.removes:
            self.leftovers.append(Leftover(at.path, live, at.owners))
        return live

    def _list(self, want: list[Any], live: list[Any], at: "_Place") -> list[Any]:
        if (keys := self._keys(want, live, at)) is not None:
            return self._merged(want, live, at, keys)
        return self._whole_list(
            with_kept_entries(want, live, at.paths) if at.paths.deeper else want, live, at
        )

    def _whole_list(self, want: list[Any], live: list[Any], at: "_Place") -> list[Any]:
        """A list that has one owner. Its entries are compared by position."""
        namesakes = {name_in(entry): entry for entry in live} if at.paths.deeper else {}
        result = []
        for position in range(max(len(want), len(live))):
            new, old = (side[position] if position < len(side) else ABSENT for side in (want, live))
            here = at.entry(Entry(position), position, old if new is ABSENT else new, at.owners, atomic=True)
            if new is not None and ABSENT not in (new, old) and name_in(new) == name_in(old):
                result.append(self._wanted(new, old, here))
                continue
            if name_in(new) is not None and name_in(new) in namesakes:  # It has moved, with what it keeps.
                count = len(self.differences)
                sent = self._wanted(new, namesakes[name_in(new)], here)
                del self.differences[count:]
            else:
                sent = _sent(new, here.paths, here.verbatim, initial=True)
            result.append(old if identical(sent, old) else self._differ(old, sent, here))
        return [entry for entry in result if entry is not ABSENT]

    def _keys(self, want: list[Any], live: list[Any], at: "_Place") -> tuple[str, ...] | None:
        """The fields that tell a list's entries apart: none if their values do, and None if nothing does."""
        if at.atomic or at.verbatim:
            return None
        if at.in_metadata:
            return _METADATA_KEYS.get(str(at.path[-1]))
        if entries := at.owners.entries():
            keyed = (identity for member, identity in entries.items() if member.startswith("k:"))
            return tuple(dict.fromkeys(key for identity in keyed for key in identity))
        # Nobody owns an entry to learn from. Under `spec`, lists of named things are merged by name.
        named = all(name_in(entry) is not None for entry in want + live)
        return ("name",) if named and at.path[0] == "spec" and not at.owners.whole else None

    def _merged(self, want: list[Any], live: list[Any], at: "_Place", keys: tuple[str, ...]) -> list[Any]:
        """A list whose entries are owned one by one."""
        members = {identity_of(identity, keys): member for member, identity in at.owners.entries().items()}
        steps, live_steps, places = steps_into(want, keys), steps_into(live, keys), []
        for number, step in enumerate(live_steps):
            owners = at.owners.below(members.get(Entry(0, step.keys, step.value), ""))
            places.append(at.entry(step, number, live[number], owners, atomic=False))
        partners = partners_of(steps, live_steps, [bool(place.owners.ours) for place in places])
        result: list[tuple[int | None, Any]] = []
        for number, (step, entry, position) in enumerate(zip(steps, want, partners, strict=True)):
            if position is None:
                here = at.entry(step, number, entry, Owners(), atomic=False)
                kept = self._differ(ABSENT, _sent(entry, here.paths, False, initial=True), here)
            else:
                # The server fills in a key field that is left out, so another value there is a difference.
                whole = dict.fromkeys(keys) | entry if 0 < len(step.keys) < len(keys) else entry
                kept = self._wanted(whole, live[position], places[position])
            if kept is not ABSENT:
                result.append((position, kept))
        order = [position for position in partners if position is not None]
        if order != sorted(order):
            unordered = at.in_metadata or self._differ(live, steps, at) is live
            if unordered:
                result.sort(key=lambda pair: len(live) if pair[0] is None else pair[0])
        taken = set(order)
        others = {
            position: kept
            for position, entry in enumerate(live)
            if position not in taken and (kept := self._surplus(entry, want, places[position])) is not ABSENT
        }
        return interleaved(result, others, len(live))

    def _surplus(self, entry: Any, want: list[Any], at: "_Place") -> Any:
        """A live entry of a merged list that is not desired. It goes or stays whole."""
        if at.keep or at.paths.initial:
            return entry
        # The server allows one controller, so a deleted namesake of a desired owner has to go.
        namesake = at.path[:2] == ("metadata", "ownerReferences") and any(same_owner(entry, o) for o in want)
        if namesake or self._is_ours(entry, at) or self._is_extra(at) or at.path in self.given.dropped:
            return self._differ(entry, ABSENT, at)
        self.leftovers.append(Leftover(at.path, entry, at.owners))
        return entry


def creation(desired: Fields, paths: Paths) -> Fields:
    """What to send when the object does not exist."""
    if b"null" not in msgspec.json.encode(desired):  # Most have no None, and this is far quicker than a walk.
        return dict(desired)
    created: Fields = _sent(desired, paths, False, initial=True)
    return created


def without_initial(desired: Fields, paths: Paths) -> Fields:
    """What is asked of an object that exists."""
    asked: Fields = _sent(desired, paths, False)
    return asked


def _sent(value: Any, paths: Paths, verbatim: bool, *, initial: bool = False) -> Any:
    """A desired value without the keys that None marks as absent, and unless asked for, the initial ones."""
    if verbatim or paths.verbatim or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_sent(entry, paths.entry(entry, n), False, initial=True) for n, entry in enumerate(value)]
    return {
        key: _sent(entry, below, False, initial=initial)
        for key, entry in value.items()
        if ((below := paths.below(key)).verbatim or entry is not None) and (initial or not below.initial)
    }


def _agreement(live: Any, at: "_Place") -> str:
    """A plain value stops being ours when someone changes it. A map or a list entry does not."""
    return name_of(
        at.path
        if isinstance(live, dict) or (isinstance(live, list) and not at.owners.whole)
        else (at.path, live)
    )


def _compared(obj: Fields) -> Fields:
    """The part of an object that a writer chooses."""
    metadata = {key: obj["metadata"][key] for key in _METADATA if key in obj["metadata"]}
    return {key: value for key, value in obj.items() if key not in _NOT_COMPARED} | {"metadata": metadata}


class _Place(msgspec.Struct, frozen=True, gc=False):
    path: Path
    owners: Owners
    paths: Paths
    exact: bool = False
    keep: bool = False
    verbatim: bool = False
    atomic: bool = False
    """Inside a value that has one owner for all that is in it."""
    foreign: bool = False
    """Inside a value that is neither desired nor ours."""

    @property
    def in_metadata(self) -> bool:
        return self.path[0] == "metadata"

    def opened(self) -> "_Place":
        """The place of a map. One of labels or data also looks atomic once its owner's last key is gone."""
        if self.atomic or not self.path or not self.owners.whole:
            return self
        return self if self.path[-1] in FREE_FORM_MAPS else msgspec.structs.replace(self, atomic=True)

    def field(self, key: str) -> "_Place":
        owners = self.owners if self.atomic else self.owners.below("f:" + key)
        return self._below(key, owners, self.paths.below(key), self.atomic)

    def entry(self, step: Entry, position: int, value: Any, owners: Owners, *, atomic: bool) -> "_Place":
        return self._below(step, owners, self.paths.entry(value, position), atomic)

    def _below(self, step: str | Entry, owners: Owners, paths: Paths, atomic: bool) -> "_Place":
        verbatim = self.verbatim or paths.verbatim
        exact = self.exact or verbatim or paths.exact
        return _Place(
            (*self.path, step), owners, paths, exact, self.keep or paths.keep, verbatim, atomic, self.foreign
        )
