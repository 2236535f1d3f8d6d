"""Which keys a change wakes."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import msgspec

from decklog.api.model import R, Resource, decode, kind_of
from decklog.data.objects import Item, Key, Kind
from decklog.data.table import BY_NAMESPACE, BY_OWNER, Index, Selection, by_label, owner_term
from decklog.errors import DecklogError, InvalidObject


class Every(enum.Enum):
    EVERY = "every"


EVERY = Every.EVERY
"""Stands for the keys of all the controller's primary objects."""

Keys = Iterable[Key] | Every


class Cache(Protocol):
    def get(self, kind: Kind, key: Key) -> Item | None: ...

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]: ...


def select(
    namespace: str, labels: Mapping[str, str] | None, owner: Resource | None, index: tuple[Index, str] | None
) -> Selection:
    terms = [(by_label(label), value) for label, value in sorted((labels or {}).items())]
    if owner is not None:
        kind = kind_of(type(owner))
        terms.append((BY_OWNER, owner_term(kind.group, kind.kind, owner.metadata.name)))
        namespace = namespace or owner.metadata.namespace
    if namespace:
        terms.append((BY_NAMESPACE, namespace))
    return Selection((*terms, index) if index else tuple(terms))


class View:
    """The cache as a key-mapping function sees it. It leaves out objects that do not fit their model."""

    def __init__(self, cache: Cache, settings: Any) -> None:
        self.settings = settings
        self._cache = cache

    def get(self, model: type[R], name: str, namespace: str = "") -> R | None:
        kind = kind_of(model)
        item = self._cache.get(kind, Key(namespace if kind.namespaced else "", name))
        return next(iter(_fitting(model, [item] if item else [])), None)

    def list(
        self,
        model: type[R],
        *,
        namespace: str = "",
        labels: Mapping[str, str] | None = None,
        owner: Resource | None = None,
        index: tuple[Index, str] | None = None,
    ) -> list[R]:
        return _fitting(model, self._cache.list(kind_of(model), select(namespace, labels, owner, index)))


def _fitting(model: type[R], items: Iterable[Item]) -> list[R]:
    objects = []
    for item in items:
        with suppress(InvalidObject):
            objects.append(decode(model, item))
    return objects


def _projection(paths: Iterable[Sequence[str]]) -> Any:
    """A struct type that keeps these paths, undecoded, and skips the rest of an object."""
    branches: dict[str, list[Sequence[str]]] = {}
    for head, *rest in paths:
        branches.setdefault(head, []).append(rest)
    fields = [
        (f"f{number}", _projection(rests) | None if all(rests) else msgspec.Raw, None)
        for number, rests in enumerate(branches.values())
    ]
    names = {f"f{number}": head for number, head in enumerate(branches)}
    return msgspec.defstruct("Projection", fields, rename=names, gc=False)


@cache
def _projector(paths: tuple[str, ...]) -> Callable[[bytes], object]:
    return msgspec.json.Decoder(_projection(path.split(".") for path in paths)).decode


def _checked(key: object) -> Key:
    if not (isinstance(key, Key) and isinstance(key.namespace, str) and isinstance(key.name, str)):
        raise DecklogError(f"{key!r} is no key: return a list of Key(namespace, name), both strings")
    return key


@dataclass(frozen=True)
class Watch:
    """One rule. Creations and deletions always pass `on` and `when`; updates must pass both."""

    model: type[Resource]
    keys: Callable[[Item, View], Keys]
    on: tuple[str, ...] = ()
    when: Callable[[Any, Any], bool] | None = None
    tag: str = ""
    debounce_seconds: float = 0

    def woken(self, old: Item | None, new: Item | None, view: View) -> set[Key] | Every:
        """The keys for the old and the new version together."""
        if old and new and not self._matters(old, new):
            return set()
        woken: set[Key] = set()
        for item in filter(None, (old, new)):
            if (keys := self.keys(item, view)) is EVERY:
                return EVERY
            woken.update(map(_checked, keys))
        return woken

    def _matters(self, old: Item, new: Item) -> bool:
        try:
            if self.on and (project := _projector(self.on))(old.body) == project(new.body):
                return False
            return self.when is None or self.when(decode(self.model, old), decode(self.model, new))
        except (InvalidObject, msgspec.ValidationError):
            return True  # The pass will report what is wrong with the object.
