"""The calls that ask an API server directly, whether our own cluster's or a remote one's.

Each is recorded by the journal. Reads from the cache and `ensure` are in `Context`, which extends `Client`.
"""

import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec

from decklog.data.filters import is_metadata_only
from decklog.data.objects import ApiResource, Item, Kind, parse_page
from decklog.data.streams.records import Op, Verb
from decklog.engine.backend import Remote, Target
from decklog.engine.journal import Journal
from decklog.engine.versions import DELETION, Versions
from decklog.errors import NOT_SERVED, DecklogError, NotFound
from decklog.models.annotation_access import SecretAnnotations, not_cached
from decklog.models.resource import R, Resource, from_json, kind_of, manifest, to_data
from decklog.models.secret import SEALED_ANNOTATIONS
from decklog.models.times import with_micro_times

PAGE_SIZE = 500  # What kubectl and client-go ask for.
_DISCOVERY = Kind("", "v1", "Discovery", "", namespaced=False)


class Client:
    """Live reads and writes.

    A method that changes an object takes one that this reconcile has read, and succeeds only if nobody else
    has changed it since; otherwise it raises Conflict. The reconcile's own earlier writes do not count, so
    one object can be written several times without reading it again.
    """

    def __init__(self, journal: Journal, remote: Remote | None = None) -> None:
        self._journal = journal
        self._remote = remote
        self._versions = Versions()
        self._handed_out: list[tuple[Resource, Item]] | None = None  # To find objects that were changed.

    async def fetch(self, model: type[R], name: str, namespace: str = "") -> R | None:
        """Read one object from the API server; None if it does not exist.

        Raises NotFound if its kind is not served, and ApiError if the cluster contradicts the model.
        """
        item = await self._fetch(kind_of(model), namespace, name)
        return self._decode(model, item, whole=True) if item else None

    async def fetch_all(
        self,
        model: type[R],
        *,
        namespace: str = "",
        labels: Mapping[str, str] | None = None,
        name: str = "",
        metadata_only: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> AsyncIterator[R]:
        """List from the API server, a page at a time. Raises NotFound if the kind is not served."""
        kind = kind_of(model)
        params = [("limit", str(page_size))]
        if labels:
            params.append(("labelSelector", label_query(labels)))
        if name:
            params.append(("fieldSelector", "metadata.name=" + re.sub(r"([\\,=])", r"\\\1", name)))
        token = ""
        while True:
            asked = (*params, ("continue", token)) if token else tuple(params)
            target = Target(
                kind, namespace if kind.namespaced else "", "", self._remote, asked, metadata_only
            )
            page = parse_page(await self._journal.read(Op.PAGE, target))
            for body in page.bodies(kind):
                yield self._decode(model, Item.of(body), whole=not metadata_only)
            if not (token := page.metadata.token):
                return

    async def discover(self) -> list[ApiResource]:
        """Every resource that the cluster serves, once for each version. See `Object.of_kind`."""
        found = await self._journal.read(Op.DISCOVER, Target(_DISCOVERY, remote=self._remote))
        return from_json(list[ApiResource], found)

    def raw(self, obj: Resource) -> dict[str, Any]:
        """All fields of an object that this reconcile has read, as JSON data, after its own writes."""
        data: dict[str, Any] = msgspec.json.decode(self._whole(obj, "the rest").body)
        if obj.__kind__.is_secret:
            data.pop(SEALED_ANNOTATIONS, None)
            found = data["metadata"].get("annotations", {})
            data["metadata"]["annotations"] = SecretAnnotations(
                found, self._journal.secret_annotations, str(obj.key)
            )
        return data

    async def create(self, obj: R) -> R:
        """Create the object as given. Raises Conflict if it exists."""
        meta = obj.metadata
        target = self._target(kind_of(type(obj)), meta.namespace, meta.name)
        return self._decode(type(obj), await self._send(Verb.CREATE, target, manifest(obj), None))

    async def patch(self, obj: R, changes: Mapping[str, Any], *, force: bool = False) -> R:
        """Send a JSON merge patch, in which None removes a field.

        With `force`, it also applies if others have changed the object, though not if they replaced it.
        A later write without `force` still meets that change, unless it takes the object returned here.
        """
        data = with_micro_times(kind_of(type(obj)), changes, to_data(dict(changes)))
        return await self._patch(obj, data, force=force)

    async def delete(self, obj: Resource, *, force: bool = False) -> None:
        """Start the object's deletion, and its dependents' in the background. Already gone is fine."""
        item = self._versions.latest(obj)
        options = {
            "propagationPolicy": "Background",
            "preconditions": self._versions.preconditions(obj, force=force),
        }
        target = Target(kind_of(type(obj)), item.namespace, item.name, self._remote)
        try:
            answer = await self._journal.write(Verb.DELETE, target, options, item)
        except NotFound as error:
            if _is_about_the_kind(error):
                raise
            return
        # An object that has to wait for its finalizers is answered with. One that is gone may not be.
        if b'"deletionTimestamp"' in answer and (after := Item.of(answer)).uid == item.uid:
            self._versions.note_write(item, after, DELETION if force else None)

    async def set_labels(self, obj: R, labels: Mapping[str, str | None]) -> R:
        """Set these labels and remove those given as None, unless that is so already."""
        return await self._set_entries(obj, "labels", labels)

    async def set_annotations(self, obj: R, annotations: Mapping[str, str | None]) -> R:
        """Set these annotations and remove those given as None, unless that is so already."""
        return await self._set_entries(obj, "annotations", annotations)

    async def add_finalizer(self, obj: R, finalizer: str) -> R:
        """Add it, unless it is there or the object is terminating (the server would refuse)."""
        current = self._decode(type(obj), self._versions.latest(obj))
        if finalizer in current.metadata.finalizers or current.terminating:
            return current
        return await self._patch(obj, {"metadata": {"finalizers": [*current.metadata.finalizers, finalizer]}})

    async def remove_finalizer(self, obj: R, finalizer: str) -> R:
        """Remove it, if it is there. A terminating object goes with its last finalizer."""
        current = self._decode(type(obj), self._versions.latest(obj))
        if finalizer not in current.metadata.finalizers:
            return current
        others = [name for name in current.metadata.finalizers if name != finalizer]
        try:
            return await self._patch(obj, {"metadata": {"finalizers": others}})
        except NotFound as error:
            if _is_about_the_kind(error):
                raise
            return current

    async def _set_entries(self, obj: R, section: str, wanted: Mapping[str, str | None]) -> R:
        current = self._decode(type(obj), self._versions.latest(obj))
        entries = getattr(current.metadata, section)
        changes = {key: value for key, value in wanted.items() if entries.get(key) != value}
        return await self._patch(obj, {"metadata": {section: changes}}) if changes else current

    async def _fetch(self, kind: Kind, namespace: str, name: str) -> Item | None:
        return await self._journal.fetch(self._target(kind, namespace, name)) if name else None

    def _whole(self, obj: Resource, needed: str) -> Item:
        """Its latest version, for a use that needs more than the metadata."""
        if is_metadata_only((item := self._versions.latest(obj)).body):
            raise not_cached(obj, needed)
        return item

    def _target(self, kind: Kind, namespace: str, name: str) -> Target:
        return Target(kind, self._namespace(kind, namespace), name, self._remote)

    def _namespace(self, kind: Kind, namespace: str) -> str:
        if kind.namespaced and not namespace:
            raise DecklogError(f"{kind.kind} is namespaced: give a namespace")
        return namespace if kind.namespaced else ""

    def _decode(self, model: type[R], item: Item, *, whole: bool = False) -> R:
        self._versions.note_read(item)
        obj = self._journal.secret_annotations.decode(model, item, whole=whole)
        if self._handed_out is not None and len(self._handed_out) < PAGE_SIZE and not obj.__kind__.is_secret:
            self._handed_out.append((obj, item))
        return obj

    async def _patch(self, obj: R, data: dict[str, Any], *, force: bool = False, subresource: str = "") -> R:
        kind, item = kind_of(type(obj)), self._versions.latest(obj)
        data = data | {"metadata": data.get("metadata", {}) | self._versions.preconditions(obj, force=force)}
        # What was read as metadata is answered as metadata, or history would show the rest as added.
        partial = self._remote is not None and item.body.startswith(b'{"kind":"PartialObjectMetadata"')
        target = Target(kind, item.namespace, item.name, self._remote, metadata_only=partial)
        return self._decode(
            type(obj), await self._send(Verb.PATCH, target, data, item, subresource, force=force)
        )

    async def _send(
        self,
        verb: Verb,
        target: Target,
        data: dict[str, Any],
        before: Item | None,
        subresource: str = "",
        *,
        force: bool = False,
    ) -> Item:
        """Write through the journal, and note the new version for this reconcile's later writes."""
        after = Item.of(await self._journal.write(verb, target, data, before, subresource))
        if before is not None:
            self._versions.note_write(before, after, data if force else None)
        return after


def _is_about_the_kind(error: NotFound) -> bool:
    """Whether the kind is not served. The object may exist in another version, or once its server is up."""
    return error.reason == NOT_SERVED


def label_query(labels: Mapping[str, str]) -> str:
    """A request's `labelSelector` for the objects that have all these labels."""
    return ",".join(map(_label_term, sorted(labels.items())))


def _label_term(label: tuple[str, str]) -> str:
    if any(character in ",=!() " for character in "".join(label)):
        raise DecklogError(f"{label[0]}={label[1]} is not a valid label, so nothing can be selected by it")
    return "=".join(label)
