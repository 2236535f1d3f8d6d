"""How kinds, objects and object versions are identified."""

import hashlib
from typing import NamedTuple

import msgspec

from decklog.data.nesting import at_any_depth


class Kind(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A resource that an API server serves, at one version. The core group is empty."""

    group: str
    version: str
    kind: str
    plural: str
    namespaced: bool = True

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def is_secret(self) -> bool:
        return self.plural == "secrets" and not self.group

    def ref(self, namespace: str = "", name: str = "", cluster: str = "") -> "Ref":
        return Ref(self.group, self.kind, namespace, name, cluster)

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


class Key(NamedTuple):
    """What one reconcile is for. The namespace of a cluster-scoped object is empty."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Ref(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An object, or a whole kind when `name` is empty. `cluster` is set for a remote cluster only."""

    group: str
    kind: str
    namespace: str = ""
    name: str = ""
    cluster: str = ""

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)

    @property
    def is_secret(self) -> bool:
        return self.kind == "Secret" and not self.group

    def __str__(self) -> str:
        text = f"{self.kind} {self.key}".strip()
        return f"{text} in {self.cluster}" if self.cluster else text


def digest(body: bytes) -> str:
    """Names content. A resourceVersion cannot: it is reused after etcd is restored."""
    if (last := _last_item).body is body:
        return last.digest
    return hashlib.sha256(body).hexdigest()[:32]


class _Identity(msgspec.Struct, rename="camel", gc=False):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    resource_version: str = ""


class _Identified(msgspec.Struct, gc=False):
    metadata: _Identity = msgspec.field(default_factory=_Identity)


_identify = msgspec.json.Decoder(_Identified).decode


class Item(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One version of an object: its JSON as the API server sent it, and its identity."""

    namespace: str
    name: str
    uid: str
    resource_version: str
    digest: str
    body: bytes

    @classmethod
    def of(cls, body: bytes) -> "Item":
        global _last_item
        if (item := _last_item).body is not body:
            meta = _identify(body).metadata
            item = cls(meta.namespace, meta.name, meta.uid, meta.resource_version, digest(body), body)
            _last_item = item
        return item

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)


# The answer to a write goes to the cache, the journal and the reconciler in turn, and is hashed only once.
# To begin with it has a body that nothing else has.
_last_item = Item("", "", "", "", "", bytes(2))


class _PageMeta(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    token: str = msgspec.field(default="", name="continue")
    remaining: int = msgspec.field(default=0, name="remainingItemCount")
    """About how many objects follow. The server does not count them under a selector."""


def version_number(resource_version: str) -> int:
    """Versions of one kind are ordered integers, in every server that stores them in etcd."""
    return int(resource_version) if resource_version.isdecimal() else 0


class Page(msgspec.Struct):
    """One answer to a list request. `metadata.token` is empty on the last."""

    metadata: _PageMeta
    items: list[msgspec.Raw] | None = None

    def bodies(self, kind: Kind) -> list[bytes]:
        """Each object as a get or a watch would return it, so that one version has one digest.

        Lists of built-in kinds leave out each item's kind and apiVersion.
        """
        head = msgspec.json.encode({"kind": kind.kind, "apiVersion": kind.api_version})[:-1] + b","
        bodies = [bytes(raw) for raw in self.items or ()]
        return [head + body[1:] if body.startswith(b'{"metadata"') else body for body in bodies]


parse_page = at_any_depth(msgspec.json.Decoder(Page).decode)


class WatchEvent(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


parse_event = at_any_depth(msgspec.json.Decoder(WatchEvent).decode)


class ApiResource(msgspec.Struct, frozen=True):
    """What discovery says about a kind. Of a resource's served versions, one is `preferred`."""

    kind: Kind
    verbs: tuple[str, ...] = ()
    singular: str = ""
    short_names: tuple[str, ...] = ()
    preferred: bool = True
