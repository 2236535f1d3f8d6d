"""Keeps each ledger's sheet in an annotation of a Lease. Every change names the version that it replaces."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from decklog.api.webhooks.reserving import amounts_of
from decklog.data.objects import Kind, digest, parse_page
from decklog.data.streams.claims import LEASE
from decklog.errors import Conflict, DecklogError, NotFound
from decklog.kube.client import KubeClient, path_of
from decklog.workers.ledgers.sheet import Sheet

LABEL = "decklog/ledger"
"""Its value is the controller's name."""

_PLURAL = "decklog/ledger-of"
_RESERVING = "decklog/ledger-reserving"
_GIVEN_NAME = "decklog/ledger-name"
_SHEET = "decklog/sheet"
_MANAGER = [("fieldManager", "decklog-ledger")]


class _Metadata(msgspec.Struct, rename="camel", omit_defaults=True):
    name: str
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Lease(msgspec.Struct):
    metadata: _Metadata


class Title(NamedTuple):
    """Which ledger. `given` is what the handler calls it."""

    lease: str
    controller: str
    plural: str
    given: str

    @classmethod
    def of(cls, controller: str, kind: Kind, given: str) -> "Title":
        readable = re.sub(r"[^a-z0-9]+", "-", f"{controller} {kind.plural} {given}".lower())[:160].strip("-")
        unique = digest(msgspec.json.encode([controller, str(kind), given]))[:12]
        return cls(f"decklog-{readable}-{unique}", controller, kind.plural, given)


class Stored(NamedTuple):
    """A ledger as it was read. One that does not exist has no uid and no version."""

    title: Title
    uid: str = ""
    version: str = ""
    sheet: Sheet = Sheet()


def _stored(body: bytes) -> Stored:
    meta = msgspec.json.decode(body, type=_Lease).metadata
    try:
        sheet = msgspec.json.decode(meta.annotations.get(_SHEET, ""), type=Sheet)
        for entry in sheet.entries.values():
            amounts_of(entry.covered)
        sheet.without(sheet.entries)  # This reads all the other amounts.
    except (ValueError, DecklogError):  # Somebody has edited it. An empty sheet is counted anew.
        sheet = Sheet()
    named = meta.labels.get(LABEL, ""), meta.labels.get(_PLURAL, ""), meta.annotations.get(_GIVEN_NAME, "")
    return Stored(Title(meta.name, *named), meta.uid, meta.resource_version, sheet)


class Leases:
    """The ledgers in one namespace."""

    def __init__(self, kube: KubeClient, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace

    async def read(self, title: Title) -> Stored:
        try:
            return _stored(await self._kube.request("GET", self._path(title.lease)))._replace(title=title)
        except NotFound:
            return Stored(title)

    async def read_all(self, controllers: list[str]) -> list[Stored]:
        chosen = [("labelSelector", f"{LABEL} in ({','.join(controllers)})")]
        return [
            *map(_stored, parse_page(await self._kube.request("GET", self._path(), chosen)).bodies(LEASE))
        ]

    async def write(self, read: Stored, sheet: Sheet) -> Stored:
        """Raises Conflict unless the ledger is still as it was `read`."""
        title = read.title
        labels = {LABEL: title.controller, _PLURAL: title.plural} | (
            {_RESERVING: "true"} if sheet.entries else {}
        )
        notes = {_GIVEN_NAME: title.given, _SHEET: msgspec.json.encode(sheet).decode()}
        metadata = _Metadata(title.lease, read.uid, read.version, labels, notes)
        spec = {"renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}  # Only for those who watch it.
        body = msgspec.json.encode(
            {"apiVersion": LEASE.api_version, "kind": LEASE.kind, "metadata": metadata, "spec": spec}
        )
        method, path = ("PUT", self._path(title.lease)) if read.uid else ("POST", self._path())
        answer = msgspec.json.decode(await self._kube.request(method, path, _MANAGER, body=body), type=_Lease)
        return read._replace(uid=answer.metadata.uid, version=answer.metadata.resource_version, sheet=sheet)

    async def delete(self, read: Stored) -> None:
        """Unless it has changed since it was read."""
        options = msgspec.json.encode({"preconditions": {"uid": read.uid, "resourceVersion": read.version}})
        with suppress(Conflict, NotFound):
            await self._kube.request("DELETE", self._path(read.title.lease), body=options)

    def _path(self, name: str = "") -> str:
        return path_of(LEASE, self._namespace, name)


class NoLeases(Leases):
    """For shadow mode, which reserves nothing: every ledger is empty, so a count judges each request."""

    async def read(self, title: Title) -> Stored:
        return Stored(title)

    async def read_all(self, controllers: list[str]) -> list[Stored]:
        return []
