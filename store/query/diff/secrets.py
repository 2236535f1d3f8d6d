"""Says which of a Secret's values changed between two versions, although history holds none of them.

All that is stored is managedFields, which names each key and the field manager that last set it. So a key
that comes, goes or passes to another manager has changed for certain. When a manager sets one of its own keys
again, only the time of its entry moves, and that does not tell which of its keys it was.

A key that was applied on the server as `stringData` is listed under that name, where no value is ever stored.
So its listing can go while the value stays, and the value can go while its listing stays.
"""

import enum
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from decklog.data.managed_fields import Fields, entries_of, fields_of, latest_entries, touched_entries
from decklog.data.redaction import MASK

Place = tuple[str, ...]

_SECTIONS: dict[Place, Place] = {
    ("data",): ("data",),
    ("stringData",): ("data",),  # The server moves these into `data`.
    ("metadata", "annotations"): ("metadata", "annotations"),
}
_ANY_VALUE = ("data",)


class Finding(enum.StrEnum):
    """From the weakest to the strongest."""

    MAYBE = "may have changed"
    ONE_OF = "this or another value changed"
    CHANGED = "changed"
    ADDED = "added"
    REMOVED = "removed"


class HiddenChange(NamedTuple):
    finding: Finding
    managers: frozenset[str] = frozenset()

    def __str__(self) -> str:
        author = f" (field manager {', '.join(sorted(self.managers))})" if self.managers else ""
        return f"{self.finding}; values are not recorded{author}"


def is_stored_secret(version: Any) -> bool:
    """Whether this is a Secret as the watcher publishes it."""
    return (
        isinstance(version, dict)
        and (version.get("apiVersion"), version.get("kind")) == ("v1", "Secret")
        and not version.keys() & {"data", "stringData"}
        and isinstance(version.get("metadata"), dict)
        and "uid" in version["metadata"]
    )


def hidden_places(version: Fields) -> list[Place]:
    """Where this version has values that are not recorded. Without managedFields, that may be any key."""
    return list(_owners(version)) if entries_of(version) else list(set(_SECTIONS.values()))


def hidden_changes(
    versions: Sequence[Fields | None], *, adjacent: bool, request: Fields | None = None
) -> dict[Place, HiddenChange]:
    """What became of the values from the first version to the last. None is a Secret that does not exist.

    With `adjacent`, each version came from the one before by a single request. `request` is that request's
    body, where there is only one and it is known.
    """
    found: dict[Place, HiddenChange] = {}
    strength = list(Finding).index
    for old, new in pairwise(versions):
        for place, change in _between(old, new, adjacent, request).items():
            if any(_is_recorded(version, place) for version in (old, new)):
                continue
            if earlier := found.get(place):
                back = earlier.finding is Finding.REMOVED
                finding = Finding.MAYBE if back else max(earlier.finding, change.finding, key=strength)
                change = HiddenChange(finding, earlier.managers | change.managers)
            found[place] = change
    return found


def _is_recorded(version: Fields | None, place: Place) -> bool:
    """An annotation that a controller has declared is stored, and is compared like any other field."""
    shown = (version["metadata"].get("annotations") or {}) if version else {}
    return place[:-1] == ("metadata", "annotations") and shown.get(place[-1], MASK) != MASK


def _between(
    old: Fields | None, new: Fields | None, adjacent: bool, request: Fields | None
) -> dict[Place, HiddenChange]:
    if new is None:
        return dict.fromkeys(_owners(old) if old else (), HiddenChange(Finding.REMOVED))
    if old is None:
        added = {place: HiddenChange(Finding.ADDED) for place in sent_places(request or {})}
        return added | {place: HiddenChange(Finding.ADDED, names) for place, names in _owners(new).items()}
    if old["metadata"].get("resourceVersion") == new["metadata"].get("resourceVersion"):
        return {}
    comparable = bool(entries_of(old) and entries_of(new))
    replaced = old["metadata"]["uid"] != new["metadata"]["uid"]
    certain = _changes_of_ownership(old, new, replaced) if comparable else {}
    if request is not None:
        suspects = {place: _owners(new).get(place, frozenset()) for place in sent_places(request)}
    elif adjacent and entries_of(old) == entries_of(new) and (loose := _applied_as_text(old)):
        # Anyone may have removed one of these, which leaves no trace.
        suspects = dict.fromkeys([*loose, *_owners(new, _writers(old, new, adjacent))], frozenset())
    elif comparable:
        suspects = _owners(new, None if replaced else _writers(old, new, adjacent))
    else:
        suspects = {_ANY_VALUE: frozenset()}
    # A new version in which nothing else is new must have a new value.
    if adjacent and not replaced and _visible(old, comparable) == _visible(new, comparable):
        suspects = suspects or {_ANY_VALUE: frozenset()}
        finding = Finding.CHANGED if len(suspects) == 1 and _ANY_VALUE not in suspects else Finding.ONE_OF
    else:
        finding = Finding.MAYBE
    return {place: HiddenChange(finding, names) for place, names in suspects.items()} | certain


def _changes_of_ownership(old: Fields, new: Fields, replaced: bool) -> dict[Place, HiddenChange]:
    before, after = _owners(old), _owners(new)
    loose = set() if replaced else _applied_as_text(old)
    found = {
        place: HiddenChange(Finding.MAYBE if place in loose else Finding.REMOVED)
        for place in before.keys() - after.keys()
    }
    for place, names in after.items():
        if place not in before:
            found[place] = HiddenChange(Finding.ADDED, names)
        elif not replaced and names.isdisjoint(before[place]):
            found[place] = HiddenChange(Finding.CHANGED, names)
    return found


def _applied_as_text(version: Fields) -> set[Place]:
    """The keys that managedFields lists under `stringData` alone."""

    def listed(section: str) -> set[Place]:
        trees = ({section: fields_of(entry).get(section)} for entry in entries_of(version))
        return {place for tree in trees for place in _keys(tree, "f:")}

    return listed("f:stringData") - listed("f:data")


def _writers(old: Fields, new: Fields, adjacent: bool) -> list[Fields]:
    """The entries whose managers may have set a value. A second write within a second moves no time."""
    touched = touched_entries(old, new)
    if not adjacent:
        recent = {entry.get("manager") for entry in latest_entries(old)}
        return [entry for entry in entries_of(new) if entry in touched or entry.get("manager") in recent]
    deleting = old["metadata"].get("deletionTimestamp") != new["metadata"].get("deletionTimestamp")
    only_removed = entries_of(old) != entries_of(new)
    return touched if touched or deleting or only_removed else latest_entries(new)


def _visible(version: Fields, with_owners: bool) -> Any:
    """All that is recorded of a version, apart from its number and the times in managedFields."""
    owned = {(e.get("manager"), e.get("operation")): fields_of(e) for e in entries_of(version) if with_owners}
    return version | {"metadata": version["metadata"] | {"resourceVersion": None, "managedFields": owned}}


def _owners(version: Fields, entries: list[Fields] | None = None) -> dict[Place, frozenset[str]]:
    """Each key of a value or an annotation with its managers, among all entries or only the given ones."""
    found: dict[Place, frozenset[str]] = {}
    for entry in entries_of(version) if entries is None else entries:
        for place in _keys(fields_of(entry), "f:"):
            found[place] = found.get(place, frozenset()) | {entry.get("manager", "")}
    return found


def sent_places(request: Fields) -> list[Place]:
    return _keys(request, "")


def _keys(tree: Fields, prefix: str) -> list[Place]:
    """The keys that an object, or a field set in which each name has this prefix, has in those sections."""
    found = []
    for section, place in _SECTIONS.items():
        node: Any = tree
        for name in section:
            node = node.get(prefix + name) if isinstance(node, dict) else None
        keys = node if isinstance(node, dict) else ()
        found += [(*place, key.removeprefix(prefix)) for key in keys if key.startswith(prefix)]
    return found
