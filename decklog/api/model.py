"""Typed views of Kubernetes objects. A model names only the fields that its controller needs."""

import enum
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

import msgspec

from decklog.api.secret import SecretValue
from decklog.data.nesting import CUT, DEPTH_LIMIT
from decklog.data.objects import Item, Key, Kind
from decklog.errors import DecklogError, InvalidObject

T = TypeVar("T")
R = TypeVar("R", bound="Resource")


def _plural(kind: str) -> str:
    name = kind.lower()
    if name.endswith(("s", "x", "z", "ch", "sh")):
        return name + "es"
    return name[:-1] + "ies" if name.endswith("y") and name[-2:-1] not in "aeiou" else name + "s"


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(msgspec.field,))
class _ModelType(msgspec.StructMeta):
    def __new__(
        cls,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, Any],
        *,
        api: str | None = None,
        kind: str | None = None,
        plural: str | None = None,
        namespaced: bool = True,
        crd: bool = False,
        **options: Any,
    ) -> Any:
        if api is not None:
            group, _, version = api.rpartition("/")
            kind = kind or name
            namespace["__kind__"] = Kind(group, version, kind, plural or _plural(kind), namespaced)
            namespace["__crd__"] = crd
        options.setdefault("kw_only", True)
        return super().__new__(cls, name, bases, namespace, **options)


if TYPE_CHECKING:

    @dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(msgspec.field,))
    class _Struct(msgspec.Struct, frozen=True):
        def __init_subclass__(
            cls,
            *,
            api: str = "",
            kind: str = "",
            plural: str = "",
            namespaced: bool = True,
            crd: bool = False,
            **options: Any,
        ) -> None: ...

else:

    class _Struct(msgspec.Struct, metaclass=_ModelType, frozen=True, rename="camel"):
        pass


class Model(_Struct):
    """A frozen msgspec struct whose snake_case fields are camelCase in JSON.

    Unknown fields are ignored when it is read, and survive when the object is written.
    """


class OwnerReference(Model):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False
    block_owner_deletion: bool = False


class Metadata(Model):
    name: str = ""
    namespace: str = ""
    generate_name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    finalizers: list[str] = []
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Resource(Model):
    """A model of a whole object. The class name is the kind, unless `kind=` says otherwise.

    class Widget(Resource, api="example.com/v1"):  # also: plural=, namespaced=
        spec: WidgetSpec

    `crd=True` says that the kind is yours and the model complete, so `decklog manifests` prints its CRD.
    """

    __kind__: ClassVar[Kind]
    __crd__: ClassVar[bool] = False

    metadata: Metadata

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def terminating(self) -> bool:
        """Whether its deletion has started."""
        return self.metadata.deletion_timestamp is not None

    @property
    def controlled_by(self) -> OwnerReference | None:
        """The owner reference that is marked as its controller, if any."""
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    def as_owner(self) -> OwnerReference:
        """The reference that makes this object the controller of another."""
        kind = kind_of(type(self))
        return OwnerReference(
            api_version=kind.api_version,
            kind=kind.kind,
            name=self.metadata.name,
            uid=self.metadata.uid,
            controller=True,
            block_owner_deletion=True,
        )


class Object(Resource):
    """Any kind, without a model: `Certificate = Object.of("cert-manager.io/v1", "Certificate")`."""

    spec: Any = None
    status: Any = None

    @staticmethod
    def of(api: str, kind: str, *, plural: str | None = None, namespaced: bool = True) -> "type[Object]":
        group, _, version = api.rpartition("/")
        return Object.of_kind(Kind(group, version, kind, plural or _plural(kind), namespaced))

    @staticmethod
    @cache
    def of_kind(kind: Kind) -> "type[Object]":
        """The model of a kind that `discover` returned."""
        model: type[Object] = _ModelType(kind.kind, (Object,), {"__kind__": kind})
        return model


def kind_of(model: type[Resource]) -> Kind:
    try:
        return model.__kind__
    except AttributeError:
        name = model.__name__
        raise DecklogError(
            f'{name} has no API: declare it as class {name}(Resource, api="GROUP/v1")'
        ) from None


def decode_hook(wanted: type, value: Any) -> Any:
    if wanted is SecretValue:
        return SecretValue(value)
    raise NotImplementedError(f"a model cannot hold a {wanted.__name__}")


@cache
def _decoder(model: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(model, dec_hook=decode_hook)


def from_json(model: type[T], body: bytes) -> T:
    value: T = _decoder(model).decode(body)  # type: ignore[arg-type]
    return value


def decode(model: type[R], item: Item) -> R:
    if CUT in item.body:
        raise InvalidObject(f"{kind_of(model).kind} {item.key} is nested over {DEPTH_LIMIT} deep: flatten it")
    try:
        return from_json(model, item.body)
    except msgspec.ValidationError as error:
        raise InvalidObject(
            f"{kind_of(model).kind} {item.key} does not fit the model {model.__name__}: {error}"
        ) from None


@cache
def model_fields(model: type[msgspec.Struct]) -> tuple[tuple[str, str, bool], ...]:
    """For each field: its name, its JSON name, and whether its default is empty, zero or false."""
    described = []
    for field in msgspec.structs.fields(model):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        empty = not field.required and default is not None and not to_data(default)
        described.append((field.name, field.encode_name, empty))
    return tuple(described)


def to_data(value: Any) -> Any:
    """A value as JSON data.

    Like Go's `omitempty`, a model leaves out None, and an empty, zero or false value where that is the
    field's default. To send a zero, declare the field as `int | None = None`. Dicts keep everything.
    """
    if value is None or type(value) in (str, int, bool, float):
        return value
    if isinstance(value, msgspec.Struct):
        data = {}
        for name, json_name, omit_empty in model_fields(type(value)):
            if (field := getattr(value, name)) is None or (omit_empty and not field):
                continue
            if (converted := to_data(field)) or not omit_empty:
                data[json_name] = converted
        return data
    if isinstance(value, dict):
        return {key: to_data(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(entry) for entry in value]
    if isinstance(value, set | frozenset):
        return sorted(to_data(entry) for entry in value)  # Set order differs between processes.
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if isinstance(value, SecretValue):
        return value.handle
    return value.value if isinstance(value, enum.Enum) else msgspec.to_builtins(value)


def manifest(obj: Resource) -> dict[str, Any]:
    """The object as JSON data, with its apiVersion and kind."""
    kind = kind_of(type(obj))
    return {"apiVersion": kind.api_version, "kind": kind.kind, **to_data(obj)}
