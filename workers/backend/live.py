"""The back end that really reads and writes.

Cached reads come from the worker's cache, and live ones from an API server. A write takes three steps:

1. Its intent is stored in HISTORY, so that not even a crash leaves a write without a trace.
2. It is sent, provided that the key's lease still holds once there is a connection.
3. `OwnWrites` is told the answer, or that none came, so that the key's later reads show the write.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec
from cachetools import LRUCache

from decklog.api.controller import Controller
from decklog.api.declaring.watches import cached_item, cached_items
from decklog.data.filters import EVERYTHING, Filter, stranger_error
from decklog.data.objects import Item, Key, Kind, Ref
from decklog.data.streams.records import Intent, Op, Verb, Write
from decklog.data.streams.settlements import Settlement
from decklog.data.table import Selection
from decklog.engine.backend import Call, DryRun, Target
from decklog.engine.literals import Literal
from decklog.errors import ApiError, Conflict, Interrupted, NotFound
from decklog.kube.client import JSON, METADATA, METADATA_LIST, KubeClient, Params, path_of
from decklog.kube.discovery import discover
from decklog.kube.served import explain_refusal, known_kind, served_kind
from decklog.workers.backend.crowd import Crowd
from decklog.workers.backend.history import HistoryWriter
from decklog.workers.backend.remotes import Remotes
from decklog.workers.backend.requests import Request, naming_unknown_fields, request_for
from decklog.workers.backend.settlements import Settlements
from decklog.workers.cache.following import Follower
from decklog.workers.cache.own_writes import Author, OwnWrites
from decklog.workers.cache.refreshing import Refresher
from decklog.workers.cache.view import Cache, Reader
from decklog.workers.hooks import Hooks
from decklog.workers.secrets.effects import run_effect
from decklog.workers.secrets.vault import Vault

_SETTLED_LIMIT = 100_000


@dataclass(kw_only=True)
class World:
    """What all of a worker's reconciles share."""

    worker: str
    shadow: bool
    now: Callable[[], float]
    """The clock of reconciles and timers."""
    hooks: Hooks
    kube: KubeClient
    cache: Cache
    follower: Follower
    refresher: Refresher
    own_writes: OwnWrites
    history: HistoryWriter
    settlements: Settlements
    crowd: Crowd = field(default_factory=Crowd)
    remotes: Remotes = field(default_factory=Remotes)
    settled_secrets: MutableMapping[str, int] = field(default_factory=lambda: LRUCache(_SETTLED_LIMIT))


class ScheduledReconcile(Protocol):
    """What the back end needs to know from the scheduler about the reconcile that it serves."""

    id: str
    key: Key
    author: Author
    retried: bool
    """Whether the key's last reconcile failed."""

    def leased(self) -> bool:
        """Whether the key is still ours at this instant."""

    def away(self) -> AbstractContextManager[None]:
        """While a remote cluster is awaited, another key may run in this one's place."""

    async def wait_fresh(self, kinds: Collection[Kind]) -> None:
        """Until the cache of these kinds is newer than the key's newest trigger so far."""


class LiveBackend:
    def __init__(
        self,
        world: World,
        controller: Controller[Any, Any],
        view: Reader,
        reconcile: ScheduledReconcile,
        secret_settings: Mapping[str, bytes],
    ) -> None:
        self.vault = Vault(secret_settings, controller.secret_annotations.declared)
        """Keeps Secret values from the reconciler: it *seals* them into handles, and *unseals* a write's."""
        self.outside: Collection[tuple[Kind, Key]] = ()
        """Objects that have just been found to exist outside the controller's selectors."""
        self._world = world
        self._controller = controller
        self._view = view
        self._reconcile = reconcile
        self._began = time.monotonic()

    def get(self, kind: Kind, key: Key) -> Item | None:
        item = cached_item(self._view, kind, key)
        if item is None and (kind, key) in self.outside:
            raise stranger_error(kind, key, self.filter_of(kind))
        return item

    def filter_of(self, kind: Kind) -> Filter:
        return self._controller.filters.get(kind, EVERYTHING)

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        return cached_items(self._view, kind, selection)

    async def refresh(self, kinds: Collection[Kind]) -> None:
        await self._reconcile.wait_fresh(kinds)

    async def recall(self, ref: Ref, uid: str) -> Settlement | None:
        return await self._world.settlements.recall(self._controller.name, self._reconcile.key, uid)

    def remember(self, uid: str, settlement: Settlement) -> None:
        if self._reconcile.leased():  # Otherwise the key's next holder may know better already.
            self._world.settlements.remember(self._controller.name, self._reconcile.key, uid, settlement)

    def is_settled(self, ref: Ref, item: Item, desired_digest: str) -> bool:
        return self._world.settled_secrets.get(item.uid) == self._settled_mark(item, desired_digest)

    def settle(self, item: Item, desired_digest: str) -> None:
        self._world.settled_secrets[item.uid] = self._settled_mark(item, desired_digest)

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def note_literals(self, secret: Ref, literals: Sequence[Literal]) -> None:
        self.vault.note_literals(secret, literals)

    def mask(self, text: str) -> str:
        return self.vault.reconciler_masker.mask(text)

    async def read(self, op: Op, target: Target) -> bytes:
        client = await self._client(target)
        with self._asking(target):
            if op is Op.DISCOVER:
                return msgspec.json.encode(await discover(client))
            kind = await served_kind(client, target.kind, listing_all=op is Op.PAGE and not target.namespace)
            path = path_of(kind, target.namespace, target.name)
            accept = METADATA_LIST if target.metadata_only else JSON
            try:
                answer = await self._send(client, "GET", path, target.params, accept=accept)
                return self._sealed(target, answer)
            except ApiError as error:
                raise await explain_refusal(client, target.kind, error) from None

    async def write(self, write: Write, target: Target, body: bytes) -> bytes:
        """Store the intent, send the request, and tell `OwnWrites` the outcome."""
        client, request = await self._request(write.verb, target, write.subresource, body)
        await self._intend(write)
        try:
            with self._reconcile.away() if target.remote else self._world.history.writing():
                answer = await self._send(
                    client,
                    request.method,
                    request.path,
                    request.params,
                    body=request.body,
                    content_type=request.content_type,
                    accept=METADATA if target.metadata_only else JSON,
                    allowed=self._reconcile.leased,
                    audit_id=f"{self._reconcile.id}-{write.sequence}",
                )
        except ApiError as error:
            # Without an answer, or with a server error, the write may have landed. A conflict in a retry
            # suggests that the cache is far behind. Either way, the target is read before the key runs again.
            stale = isinstance(error, Conflict | NotFound) and self._reconcile.retried
            if stale or error.code == 0 or error.code >= 500:
                self._note_unconfirmed(write.ref)
            raise await self._refusal(client, target, write.subresource, error) from None
        except asyncio.CancelledError:
            self._note_unconfirmed(write.ref)
            raise
        seen_through = self.filter_of(target.kind)
        self._world.own_writes.note_answer(
            self._reconcile.author, write.verb, target, body, answer, seen_through
        )
        return self._sealed(target, answer)

    async def dry_run(self, request: DryRun) -> bytes:
        target = request.target
        client, prepared = await self._request(request.verb, target, "", request.body)
        method, content_type, path, params, body = prepared
        try:
            answer = await self._send(
                client,
                method,
                path,
                [*params, ("dryRun", "All")],
                body=body,
                content_type=content_type,
                audit_id=f"{self._reconcile.id}-dry-run",
            )
        except ApiError as error:
            if isinstance(error, Conflict | NotFound) and self._reconcile.retried:
                self._note_unconfirmed(target.ref)
            raise await self._refusal(client, target, "", error) from None
        return self.vault.seal_dry_run(answer, target) if target.kind.is_secret else answer

    async def call(self, call: Call, write: Write | None) -> bytes:
        if write is not None:
            await self._intend(write)
        return await run_effect(call, self.vault)

    async def _request(
        self, verb: Verb, target: Target, subresource: str, body: bytes
    ) -> tuple[KubeClient, Request]:
        sent = self.vault.unseal(body, target) if target.kind.is_secret else body
        client = await self._client(target)
        if (kind := known_kind(client, target.kind)) is None:
            with self._asking(target):
                kind = await served_kind(client, target.kind)
        if kind != target.kind:
            target = msgspec.structs.replace(target, kind=kind)
        return client, request_for(verb, target, subresource, sent, self._controller.field_manager)

    async def _send(
        self, client: KubeClient, method: str, path: str, params: Params, **options: Any
    ) -> bytes:
        """Call `KubeClient.request`. A request to our own cluster may have to wait for room first."""
        if client is not self._world.kube:
            return await client.request(method, path, params, **options)
        await self._world.crowd.enter(self._reconcile.id)
        try:
            return await client.request(method, path, params, **options)
        finally:
            self._world.crowd.leave(self._reconcile.id)

    async def _refusal(
        self, client: KubeClient, target: Target, subresource: str, error: ApiError
    ) -> ApiError:
        """What the reconcile is told of a refused write."""
        with self._asking(target):
            cause = await explain_refusal(client, target.kind, error, subresource)
        return self.vault.public_error(naming_unknown_fields(cause, target), target)

    async def _intend(self, write: Write) -> None:
        """Wait until the write's intent is in HISTORY. Raises Interrupted if the key is no longer ours."""
        reconcile, controller = self._reconcile, self._controller
        if reconcile.leased():
            primary = controller.kind.ref(*reconcile.key)
            await self._world.history.intend(
                Intent(reconcile.id, controller.name, primary, self._world.worker, write, controller.version)
            )
        if not reconcile.leased():
            raise Interrupted("the key's lease ran out before the write was sent")

    async def _client(self, target: Target) -> KubeClient:
        if target.remote is None:
            return self._world.kube
        return await self._world.remotes.client(self.vault.reveal(target.remote.kubeconfig.handle))

    @contextmanager
    def _asking(self, target: Target) -> Iterator[None]:
        """Around requests that only read. Their errors come out as the reconcile may see them."""
        try:
            with self._reconcile.away() if target.remote else nullcontext():
                yield
        except ApiError as error:
            raise self.vault.public_error(error, target) from None

    def _settled_mark(self, item: Item, desired_digest: str) -> int:
        """Stands for "this version of a Secret is right for that desired one".

        The Secret's digest would not do, since it changes with the annotations that others declare.
        """
        return hash((self._controller.name, item.resource_version, desired_digest))

    def _sealed(self, target: Target, answer: bytes) -> bytes:
        return self.vault.seal(answer, target.ref.cluster) if target.kind.is_secret else answer

    def _note_unconfirmed(self, ref: Ref) -> None:
        self._world.own_writes.note_unconfirmed(self._reconcile.author, ref)
