"""Carries the change that a mutation made to a model over to the whole object, and makes a JSON patch of it.

A model knows only some fields, so comparing its JSON with the object would remove all the others. Instead the
model that the handler was given is compared with the one that it returned, and only what differs between
those two is changed in the object.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import compress, filterfalse
from operator import is_not
from typing import Any

import msgspec
from msgspec.structs import astuple

from decklog.errors import DecklogError
from decklog.models.annotations import OTHER_FIELDS
from decklog.models.resource import Resource, to_data

Operation = dict[str, Any]

_ABSENT = msgspec.UNSET
_NEW = object()
_MAPPINGS = (msgspec.Struct, dict)


def carried_over(data: Any, old: Any, new: Any) -> Any:
    """`data`, which a model reads as `old`, changed so that it reads as `new`. The rest is shared."""
    if old is new or old == new:
        return data
    if isinstance(data, dict) and isinstance(old, _MAPPINGS) and isinstance(new, _MAPPINGS):
        return _mapping(data, old, new)
    if isinstance(data, list) and isinstance(old, list | tuple) and isinstance(new, list | tuple):
        places = _origins(data, old, new)
        return [
            to_data(entry) if place is None else carried_over(data[place], old[place], entry)
            for place, entry in zip(places, new, strict=True)
        ]
    return to_data(new)


def json_patch(before: Any, after: Any, path: str = "") -> list[Operation]:
    """The operations of RFC 6902 that lead from one to the other."""
    if before is after:
        return []
    if isinstance(before, dict) and isinstance(after, dict):
        operations: list[Operation] = []
        for key in filterfalse(after.__contains__, before):
            operations.append({"op": "remove", "path": _below(path, key)})
        for key, value in after.items():
            if (was := before.get(key, _NEW)) is _NEW:
                operations.append({"op": "add", "path": _below(path, key), "value": value})
            elif value is not was:
                operations += json_patch(was, value, _below(path, key))
        return operations
    if isinstance(before, list) and isinstance(after, list):
        return list(_list_patch(before, after, path))
    return [] if before == after else [{"op": "replace", "path": path, "value": after}]


def with_patch(body: bytes, patch: bytes) -> bytes:
    """An object after a patch that `json_patch` made for it."""
    data = msgspec.json.decode(body)
    for operation in msgspec.json.decode(patch or b"[]"):
        holder = data
        *steps, last = (
            step.replace("~1", "/").replace("~0", "~") for step in operation["path"].split("/")[1:]
        )
        for step in steps:
            holder = holder[int(step) if isinstance(holder, list) else step]
        place = int(last) if isinstance(holder, list) else last
        if operation["op"] == "remove":
            del holder[place]
        elif operation["op"] == "add" and isinstance(holder, list):
            holder.insert(int(last), operation["value"])
        else:
            holder[place] = operation["value"]
    return msgspec.json.encode(data)


def _below(path: str, key: object) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"


def _list_patch(before: list[Any], after: list[Any], path: str) -> Iterator[Operation]:
    """Entries that stay at the end are left out, so that history blames a webhook only for what it added."""
    kept = 0
    while kept < min(len(before), len(after)) and before[-1 - kept] is after[-1 - kept]:
        kept += 1
    had, has = len(before) - kept, len(after) - kept
    for place in range(min(had, has)):
        yield from json_patch(before[place], after[place], f"{path}/{place}")
    for place in reversed(range(has, had)):
        yield {"op": "remove", "path": f"{path}/{place}"}
    for place in range(had, has):
        yield {"op": "add", "path": f"{path}/{place}", "value": after[place]}


def _entries(value: Any) -> Mapping[str, Any]:
    """By their JSON names."""
    if isinstance(value, dict):
        return {key if type(key) is str else str(to_data(key)): entry for key, entry in value.items()}
    entries = dict(zip(value.__struct_encode_fields__, astuple(value), strict=True))
    others = entries.pop(OTHER_FIELDS, None)
    if isinstance(value, Resource):  # Only one that was read may say these.
        entries.pop("apiVersion", None)
        entries.pop("kind", None)
    return {**others, **entries} if others else entries


def _pairs(old: Any, new: Any) -> Iterable[tuple[str, Any, Any]]:
    """The JSON name, the old value and the new one of each entry that may have changed."""
    if new.__class__ is old.__class__ and (names := _fixed_names(old.__class__)):
        was, now = astuple(old), astuple(new)
        return compress(zip(names, was, now, strict=True), map(is_not, was, now))
    before, after = _entries(old), _entries(new)
    return [(key, before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in {**before, **after}]


@cache
def _fixed_names(model: type) -> tuple[str, ...]:
    """The JSON names of a model whose entries are just its fields, which is quick to compare. Else none."""
    names: tuple[str, ...] = getattr(model, "__struct_encode_fields__", ())
    special = {OTHER_FIELDS, "apiVersion", "kind"} if issubclass(model, Resource) else {OTHER_FIELDS}
    return names if special.isdisjoint(names) else ()


def _mapping(data: dict[str, Any], old: Any, new: Any) -> dict[str, Any]:
    result = data.copy()
    for key, was, value in _pairs(old, new):
        if value is was or value == was:
            continue
        if value is None or value is _ABSENT:
            result.pop(key, None)
        elif data.get(key) is None and isinstance(was, msgspec.Struct):
            result[key] = carried_over({}, was, value)  # The model's default stood in for it.
        else:
            result[key] = carried_over(data.get(key), was, value)
    return result


def _origins(data: list[Any], old: Sequence[Any], new: Sequence[Any]) -> list[int | None]:
    """For each new entry, the place of the old one that it is a copy of. None if it is a new one.

    An entry keeps the unknown fields of its origin, so a wrong guess would give them to another.
    """
    origins: list[int | None] = [None] * len(new)
    left = dict.fromkeys(range(len(old)))
    shared: set[object] = set()

    def own_name(entry: Any) -> object:
        """Two mounts of one volume have the same name, which then tells nothing."""
        return None if (name := _name(entry)) in shared else name

    for mark in (id, own_name, _spelling):
        if mark is own_name:
            others = [entry for entry, origin in zip(new, origins, strict=True) if origin is None]
            for entries in ([old[place] for place in left], others):
                shared.update(name for name, count in Counter(map(_name, entries)).items() if count > 1)
        places: dict[object, deque[int]] = defaultdict(deque)
        marks = {place: mark(old[place]) for place in left}
        wanted = {at: mark(entry) for at, entry in enumerate(new) if origins[at] is None}
        for at, found in wanted.items():  # Of several that fit, the one in the same place comes first.
            if found is not None and marks.get(at) == found:
                origins[at] = at
                del left[at]
        for place in left:
            places[marks[place]].append(place)
        for at, found in wanted.items():
            if origins[at] is None and found is not None and places[found]:
                origins[at] = place = places[found].popleft()
                del left[place]
    unplaced = [at for at, origin in enumerate(origins) if origin is None]
    pairs = dict(zip(left, unplaced, strict=True)) if len(unplaced) == len(left) else {}
    for place in left if unplaced else ():
        nameless, heir = own_name(old[place]) is None, pairs.get(place)
        if nameless and heir != place and _has_unknown(data[place], old[place]):
            raise DecklogError(
                "entries of a list were both changed and added, moved or removed, and they have fields that "
                "the model does not know: give the model those fields or a `name` that tells the entries "
                "apart, or make the two changes in two webhooks"
            )
        if heir is not None and (nameless or _is_renamed(old[place], new[heir])):
            origins[heir] = place
    return origins


def _name(entry: Any) -> object:
    name = entry.get("name") if isinstance(entry, dict) else getattr(entry, "name", None)
    return name if isinstance(name, str) and name else None


def _spelling(entry: Any) -> bytes:
    return msgspec.json.encode(to_data(entry), order="deterministic")


def _is_renamed(old: Any, new: Any) -> bool:
    if not isinstance(new, _MAPPINGS):
        return False
    before, after = ({**to_data(entry), "name": ""} for entry in (old, new))
    return len(before) > 1 and before == after


def _has_unknown(data: Any, value: Any) -> bool:
    if isinstance(data, dict) and isinstance(value, _MAPPINGS):
        known = _entries(value)
        return any(key not in known or _has_unknown(entry, known[key]) for key, entry in data.items())
    return isinstance(data, list) and isinstance(value, list | tuple) and any(map(_has_unknown, data, value))
