"""Shows a controller the annotations of a Secret that it has declared, and raises when it asks for another.

A hidden annotation must not pass for one that is absent. Other controllers' declarations are hidden as well,
though the cache has them, so that a controller behaves the same whatever runs beside it.
The same goes for the data of a cached Secret: a reconciler that took it for empty would write empty copies.
And it goes for all but the metadata of an object that was cached with `metadata_only`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import msgspec

from decklog.data.filters import is_metadata_only
from decklog.data.objects import Item
from decklog.data.secret_annotations import MASK, Patterns, covers, matches
from decklog.errors import DecklogError
from decklog.models.resource import R, Resource, decode, from_json
from decklog.models.secret import SecretValue


class NeverShown(DecklogError):
    """Code asked for a part of an object that it gets of none. The mistake is the code's."""


_WHOLE: dict[type, type] = {}
"""For each class that `_metadata_model` has made, the model that it stands in for."""


def not_cached(obj: Resource, what: str) -> NeverShown:
    """The error for a use of more than the metadata."""
    name = type(obj).__name__
    return NeverShown(
        f"{what} of {name} {obj.key} is not in the cache, which has only its metadata: "
        f"declare .reads({name}) without metadata_only, or use `await ctx.fetch({name}, ...)`"
    )


@cache
def _metadata_model(model: type[R]) -> type[R]:
    """A subclass whose other fields raise when they are read."""

    def refusing(field: str) -> property:
        def refuse(obj: Resource) -> NoReturn:
            raise not_cached(obj, "any other field" if field == "other_fields" else f"`{field}`")

        return property(refuse)

    namespace = {
        "__post_init__": lambda obj: None,
        "__repr__": lambda obj: f"{model.__name__}(metadata={obj.metadata!r}, ...)",
        "__eq__": lambda obj, other: type(other) is type(obj) and obj.metadata == other.metadata,
    }
    metaclass: Any = type(model)
    guarded: type[R] = metaclass(model.__name__, (model,), namespace)
    for field, name in zip(model.__struct_fields__, model.__struct_encode_fields__, strict=True):
        if name not in ("metadata", "apiVersion", "kind"):
            setattr(guarded, field, refusing(field))
    _WHOLE[guarded] = model
    return guarded


def _metadata_only(model: type[R], item: Item) -> R:
    kind, fields = model.__kind__, dict[str, Any].fromkeys(model.__struct_fields__)
    known = {"api_version": kind.api_version, "kind": kind.kind}
    fields |= {name: value for name, value in known.items() if name in fields}
    obj: R = _metadata_model(model)(**fields | {"metadata": from_json(Resource, item.body).metadata})
    return obj


@dataclass(frozen=True)
class AnnotationAccess:
    declared: Patterns = ()
    recorded: Patterns = ()
    """What records have of Secrets. It differs from `declared` only in the replay of an earlier reconcile."""
    lack: Callable[[str], object] = lambda what: None
    """Ends such a replay, for want of an annotation."""

    def decode(self, model: type[R], item: Item, *, whole: bool = False) -> R:
        """As `decklog.models.resource.decode`, for code that a controller's author has written.

        `whole` says that the item came from the API server with its data, even if there is none.
        """
        model = _WHOLE.get(model, model)
        obj: R = _metadata_only(model, item) if is_metadata_only(item.body) else decode(model, item)
        if model.__kind__.is_secret:
            guarded = SecretAnnotations(obj.metadata.annotations, self, str(obj.key))
            msgspec.structs.force_setattr(obj.metadata, "annotations", guarded)
            if (
                type(obj) is model
                and not whole
                and "data" in model.__struct_fields__
                and not getattr(obj, "data", None)
            ):
                msgspec.structs.force_setattr(obj, "data", UnreadData(str(obj.key)))
        return obj


NO_ANNOTATIONS = AnnotationAccess()


class UnreadData(Mapping[str, SecretValue]):
    """The `data` of a Secret that was read without it."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def _refuse(self, *_: object) -> NoReturn:
        raise NeverShown(
            f"the data of Secret {self._secret} was not read, since the cache never holds it: "
            "use the Secret that `await ctx.fetch(Secret, ...)` returns"
        )

    __getitem__ = __iter__ = __len__ = __or__ = __ror__ = _refuse

    def __eq__(self, other: object) -> bool:
        """So that two reads of one cached Secret are equal."""
        return isinstance(other, UnreadData) or self._refuse()

    def __repr__(self) -> str:
        return "(not read)"


def without_unread_data(value: Any) -> Any:
    """An effect's arguments as they are recorded. A cached Secret may be among them, for its metadata."""
    if isinstance(value, list | tuple):
        return [without_unread_data(entry) for entry in value]
    if type(value) is dict:
        return {key: without_unread_data(entry) for key, entry in value.items()}
    if isinstance(value, Resource) and isinstance(getattr(value, "data", None), UnreadData):
        return msgspec.structs.replace(value, data=None)
    return value


class SecretAnnotations(dict[str, str]):
    """The `metadata.annotations` of a Secret that was read."""

    __slots__ = ("_access", "_secret", "_withheld")

    def __init__(self, found: dict[str, str], access: AnnotationAccess, secret: str) -> None:
        declared = {name: text for name, text in found.items() if matches(access.declared, name)}
        super().__init__({name: text for name, text in declared.items() if text != MASK})
        self._withheld = [name for name, text in declared.items() if text == MASK]
        self._access = access
        self._secret = secret

    def __getitem__(self, name: str) -> str:
        self._check(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._check(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - this is `get`

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __bool__(self) -> bool:
        """There may be hidden ones, and `(annotations or {}).get(name)` must come here too."""
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        found = dict(super().items()) | dict.fromkeys(self._withheld, MASK)
        return SecretAnnotations, (found, self._access, self._secret)

    def copy(self) -> dict[str, str]:
        """All that the controller has declared."""
        if not self._access.declared:
            raise NeverShown(_hidden(f"the annotations of Secret {self._secret} are", "example.com/name"))
        if not covers(self._access.recorded, self._access.declared):
            self._access.lack(f"some annotations of Secret {self._secret}")
        for name in self._withheld:
            self._check(name)
        return dict(super().items())

    def _check(self, name: str) -> None:
        what = f"annotation {name} of Secret {self._secret}"
        if not matches(self._access.declared, name):
            raise NeverShown(_hidden(f"{what} is", name))
        if not matches(self._access.recorded, name):
            self._access.lack(what)
        if name in self._withheld:
            raise DecklogError(f"{what} is hidden, since it has the Secret's data in it: take that out of it")


def _hidden(subject: str, name: str) -> str:
    return (
        f"{subject} hidden, since tools keep a copy of the data in annotations: declare those that you need, "
        f'with Controller(..., secret_annotations=["{name}"])'
    )
