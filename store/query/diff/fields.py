"""Field-level differences between two versions of an object, and the field managers behind them."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from decklog.data.builtin import BOOKKEEPING_FIELDS
from decklog.data.filters import is_metadata_only
from decklog.data.managed_fields import authors
from decklog.data.paths import EntryName, EntryWith, Step, Steps, format_path, parse_path
from decklog.store.query.diff import secrets

# These change with every write and say nothing of it.
_NOISE = tuple(("metadata", name) for name in BOOKKEEPING_FIELDS)
_canonical = msgspec.json.Encoder(order="sorted").encode
_ITEM_KEYS = ("name", "type")


class _Element(NamedTuple):
    """A step into a list. `key` names the field that identifies the elements, where one does."""

    place: int
    key: str
    value: dict[str, Any]

    @property
    def step(self) -> EntryName | EntryWith | int:
        if self.key == "name":
            return EntryName(self.value["name"])
        return EntryWith(self.key, self.value[self.key]) if self.key else self.place


_Path = tuple[str | _Element, ...]


class FieldChange(msgspec.Struct, frozen=True):
    """`before` is UNSET for a field that was added, and `after` for one that was removed.

    A Secret's value has neither, and a `note` that says what is known of it.
    """

    path: str
    before: Any | UnsetType = UNSET
    after: Any | UnsetType = UNSET
    note: str | UnsetType = UNSET


class Sameness(enum.StrEnum):
    """Why a comparison shows no change."""

    SAME = "same"
    SAME_FIELD = "same-field"
    NO_SUCH_FIELD = "no-such-field"
    NO_OBJECT = "no-object"
    BOOKKEEPING = "bookkeeping"
    """They differ only in fields that change with every write."""


class ObjectDiff:
    """What changed between two JSON bodies, where None is an object that does not exist.

    With `field`, only what changed at or below that path. What changed under the paths in `ignore` is
    left out.

    The other arguments tell more about who changed what, above all in a Secret. `through` has every version
    that lay between the two, if those are known, and `request` is the one request that made the change.
    """

    def __init__(
        self,
        before: bytes | None,
        after: bytes | None,
        *,
        field: str | None = None,
        ignore: Sequence[str] = (),
        through: Sequence[bytes | None] | None = None,
        request: bytes | None = None,
    ) -> None:
        self._wanted = wanted = None if field is None else parse_path(field)
        ignored = [steps for path in ignore for steps in parse_path(path)]
        self._before, self._after = map(_decoded, (before, after))
        if before and after and is_metadata_only(before) != is_metadata_only(after):
            # The rest is not known on one side, and would seem to have been added or removed.
            self._before, self._after = (
                {"metadata": side["metadata"]} for side in (self._before, self._after)
            )
        self._one_request = through is not None and not through
        self._hidden = self._hidden_changes(through, request)
        visible = _walk((), self._before, self._after)
        hidden = [(place, UNSET, UNSET) for place in sorted(self._hidden)]
        self._found = [
            (path, old, new)
            for path, old, new in (*visible, *hidden)
            if (path not in _NOISE if wanted is None else any(_concerns(s, path, old, new) for s in wanted))
            if not any(len(steps) <= len(path) and _follows(steps, path) for steps in ignored)
        ]
        self.changes = [
            FieldChange(_text(path), old, new, str(self._hidden[path]) if old is new is UNSET else UNSET)
            for path, old, new in self._found
        ]

    @property
    def sameness(self) -> Sameness | None:
        """Why `changes` is empty; None if it is not."""
        if self.changes:
            return None
        if not (versions := [side for side in (self._before, self._after) if side is not UNSET]):
            return Sameness.NO_OBJECT
        if self._wanted is None:
            return Sameness.SAME if _same(self._before, self._after) else Sameness.BOOKKEEPING
        present = any(_has(version, steps) for version in versions for steps in self._wanted)
        return Sameness.SAME_FIELD if present else Sameness.NO_SUCH_FIELD

    def managers(self) -> list[str]:
        """Who made the changes, as far as `managedFields` tells. It often does not for a removal."""
        places = [
            [part.value if isinstance(part, _Element) else part for part in path]
            for path, _, new in self._found
            if new is not UNSET
        ]
        found = set(authors(self._before, self._after, places, one_request=self._one_request))
        if found and self._one_request:  # It had one manager, so others who may have set a value did not.
            return sorted(found)
        hidden = (self._hidden[path] for path, old, new in self._found if old is new is UNSET)
        return sorted(found.union(*(change.managers for change in hidden)))

    def _hidden_changes(
        self, through: Sequence[bytes | None] | None, request: bytes | None
    ) -> dict[Any, secrets.HiddenChange]:
        ends = [side for side in (self._before, self._after) if side is not UNSET]
        if not (ends and all(map(secrets.is_stored_secret, ends))):
            return {}
        versions = [side or None for side in (self._before, *map(_decoded, through or ()), self._after)]
        return secrets.hidden_changes(
            versions, adjacent=through is not None, request=_decoded(request) or None
        )


def written_values(request: bytes) -> list[FieldChange]:
    """The values that a request sets in a Secret, where it is not known what they were before."""
    note = str(secrets.HiddenChange(secrets.Finding.MAYBE))
    return [FieldChange(_text(place), note=note) for place in secrets.sent_places(_decoded(request))]


def _decoded(body: bytes | None) -> Any:
    return UNSET if body is None else msgspec.json.decode(body)


def _same(old: Any, new: Any) -> bool:
    """Equal as JSON. To Python, true equals 1 at any depth."""
    return bool(old == new) and (old is UNSET or _canonical(old) == _canonical(new))


def _walk(path: _Path, old: Any, new: Any) -> Iterator[tuple[_Path, Any, Any]]:
    if _same(old, new):
        return
    present = [side for side in (old, new) if side is not UNSET]
    if any(present) and all(isinstance(side, dict) for side in present):
        old, new = old or {}, new or {}
        for key in sorted(old.keys() | new.keys()):
            was, now = old.get(key, UNSET), new.get(key, UNSET)
            if (inner := (*path, key)) not in _NOISE:
                yield from _walk(inner, was, now)
            elif was != now:
                yield inner, was, now
    elif any(present) and all(isinstance(s, list) and all(isinstance(e, dict) for e in s) for s in present):
        key = next((key for key in _ITEM_KEYS if all(_identifies(key, side) for side in present)), "")
        olds, news = _elements(old or [], key), _elements(new or [], key)
        if [name for name in olds if name in news] != [name for name in news if name in olds]:
            olds, news = _elements(old, ""), _elements(new, "")  # Reordered, which only positions show.
        for name, element in (olds | news).items():
            sides = (side[name].value if name in side else UNSET for side in (olds, news))
            yield from _walk((*path, element), *sides)
    else:
        yield path, old, new


def _identifies(key: str, elements: list[dict[str, Any]]) -> bool:
    return len({element[key] for element in elements if isinstance(element.get(key), str)}) == len(elements)


def _elements(values: list[dict[str, Any]], key: str) -> dict[object, _Element]:
    return {(element := _Element(place, key, value)).step: element for place, value in enumerate(values)}


def _text(path: _Path) -> str:
    return format_path(part.step if isinstance(part, _Element) else part for part in path)


def _follows(steps: Steps, path: _Path) -> bool:
    """Whether the two agree as far as the shorter goes."""
    return all(
        step.picks(part.value, part.place) if isinstance(part, _Element) else step.names(part)
        for step, part in zip(steps, path, strict=False)
    )


def _concerns(steps: Steps, path: _Path, old: Any, new: Any) -> bool:
    """Whether a change is at or below a field, or is of a whole value within which that field changed."""
    if path in _NOISE:  # These count only when they are asked for by name.
        return steps[:2] == path
    if not _follows(steps, path):
        return False
    inner = steps[len(path) :]
    return not inner or old is new is UNSET or not _same(_values_at(old, inner), _values_at(new, inner))


def _values_at(value: Any, steps: Steps) -> list[Any]:
    found = [] if value is UNSET else [value]
    for step in steps:
        found = [inner for each in found for inner in _picked(each, step)]
    return found


def _picked(value: Any, step: Step) -> list[Any]:
    if isinstance(value, dict):
        return [inner for key, inner in value.items() if step.names(key)]
    if isinstance(value, list):
        return [entry for place, entry in enumerate(value) if step.picks(entry, place)]
    return []


def _has(version: Any, steps: Steps) -> bool:
    hidden = secrets.hidden_places(version) if secrets.is_stored_secret(version) else []
    return bool(_values_at(version, steps)) or any(_follows(steps, place) for place in hidden)
