"""A rig that can put its cluster back as it was, which is far quicker than starting another."""

import asyncio
from contextlib import suppress
from typing import Self

import msgspec

from decklog.data.managed_fields import entries_of
from decklog.data.objects import Key, Kind, parse_page
from decklog.data.streams.records import Verb
from decklog.errors import Conflict, DecklogError, NotFound
from decklog.kube.client import JSON, NAMESPACE, path_of
from decklog.models.resource import kind_of
from decklog.testing.cluster import AnyKind, Data, wait
from decklog.testing.rig import Rig

Objects = dict[tuple[Kind, Key], Data]


def terminating(obj: Data) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def _is_the_servers(obj: Data) -> bool:
    """The API server makes such an object when it sees fit, and makes it again if it is deleted."""
    return {entry["manager"] for entry in entries_of(obj)} == {"kube-apiserver"}


class ScratchRig(Rig):
    """It follows the kinds that the controllers cache or write, or that are written through the rig.

    On exit, objects of those kinds are as they were on entry. So nothing else may be using the cluster.
    """

    def __enter__(self) -> Self:
        self._followed = {kind for controller in self.controllers for kind in controller.cached}
        self._named: set[tuple[str, str]] = set()  # The kinds and names that went through the rig.
        autostart, self._autostart = self._autostart, False
        super().__enter__()
        try:
            self._grant_rights()
            served = [one.kind for one in self._discover() if one.preferred and "watch" in one.verbs]
            found = self.call(self._list_all({*served, *self._followed}))
            self._original = {at: obj for at, obj in found.items() if not terminating(obj)}
            self._written.clear()
            self._written_kinds.clear()
            self._named.clear()
            self._cleanup.callback(self.reset)
            if autostart:
                self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def objects(self) -> Objects:
        """Every object of the followed kinds, except those that the API server has since made for itself."""
        written = {
            (w.ref.kind, w.ref.group)
            for w in self.writes()
            if w.verb is not Verb.EFFECT and not w.ref.cluster
        }
        written |= self._written_kinds
        known = {(kind.kind, kind.group) for kind in self._followed}
        for name, group in written - known - {("Event", "")}:
            with suppress(DecklogError):  # A write to a kind that is not served.
                self._follow(self.kind(f"{name}.{group}".rstrip(".")))
        found = self.call(self._list_all(self._followed))
        return {at: obj for at, obj in found.items() if at in self._original or not _is_the_servers(obj)}

    def reset(self) -> None:
        """Stop the controllers, remove what is new whatever its finalizers, and undo the other changes."""
        self.stop()
        wait(self._restore)
        self._offset = 0.0

    def finish_namespace(self, name: str) -> None:
        """Let a terminating namespace go, which Kubernetes does only after some seconds."""
        with suppress(NotFound):
            emptied: Data = self._request("GET", path_of(NAMESPACE, name=name)) | {"spec": {}}
            self._request("PUT", path_of(NAMESPACE, "", name, "finalize"), {}, emptied, JSON)

    def _path(self, kind: AnyKind, namespace: str, name: str, subresource: str = "") -> str:
        self._named.add((self.kind(kind).kind, name))
        return super()._path(kind, namespace, name, subresource)

    def _follow(self, kind: Kind) -> None:
        # A kind that cannot be listed, such as a review, leaves nothing behind.
        if any(found.kind == kind and "list" in found.verbs for found in self._served):
            self._followed.add(kind)

    def _restore(self) -> bool:
        """One round of undoing. Returns whether there was nothing left to undo."""
        named = self._named | {(write.ref.kind, write.ref.name) for write in self.writes()}

        def ours(place: tuple[Kind, Key]) -> bool:
            """What Kubernetes did meanwhile to an older object, such as collect it, stays done."""
            return place not in self._original or (place[0].kind, place[1].name) in named

        current = {place: obj for place, obj in self.objects().items() if ours(place)}
        original = {
            place: obj for place, obj in self._original.items() if place[0] in self._followed and ours(place)
        }
        for place in sorted(current.keys() | original.keys(), key=lambda place: place[0] == NAMESPACE):
            with suppress(NotFound, Conflict):
                self._undo(*place, original.get(place), current.get(place))
        return current == original

    def _as_stored(self, kind: Kind) -> Kind:
        """Any other version of a CRD needs its conversion, which is away while the rig is stopped."""
        described = (each.crds[str(kind)] for each in self.controllers if str(kind) in each.crds)
        return next((kind_of(versions.storage.model) for versions in described), kind)

    def _undo(self, followed: Kind, key: Key, original: Data | None, current: Data | None) -> None:
        kind = self._as_stored(followed)
        if current is not None and (original is None or terminating(current)):
            if current["metadata"].get("finalizers"):
                self.patch(kind, key.name, {"metadata": {"finalizers": None}}, key.namespace)
            if kind == NAMESPACE and terminating(current):
                self.finish_namespace(key.name)
            else:
                self._request("DELETE", path_of(kind, *key), {"gracePeriodSeconds": "0"})
        elif original is not None and current != original:
            now = current["metadata"] if current else {}
            identity = {field: now.get(field) for field in ("uid", "resourceVersion")}
            body = original | {"metadata": original["metadata"] | identity}
            path = path_of(kind, key.namespace, key.name if current else "")
            self._original[followed, key] = self._request("PUT" if current else "POST", path, {}, body, JSON)

    async def _list_all(self, kinds: set[Kind]) -> Objects:
        async def listed(kind: Kind) -> list[Data]:
            try:
                page = parse_page(await self._admin.request("GET", path_of(self._as_stored(kind))))
            except NotFound:
                return []
            return [msgspec.json.decode(body) for body in page.bodies(kind)]

        ordered = sorted(kinds, key=str)
        return {
            (kind, Key(obj["metadata"].get("namespace", ""), obj["metadata"]["name"])): obj
            for kind, objects in zip(ordered, await asyncio.gather(*map(listed, ordered)), strict=True)
            for obj in objects
        }
