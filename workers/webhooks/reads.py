"""The back end of a review, which only reads and reserves.

A cached read is answered from the worker's cache while that is current. When it is not, as at the start or
while NATS is away, the API server is asked instead: a verdict may neither wait for NATS nor rest on an old
view. So it is for a namespace that only other workers cache. A handler does not await a cached read, so it is
stopped, the answer is fetched, and it runs again.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn, TypeVar

from cachetools import TTLCache

from decklog.api.declaring.watches import CacheReader, cached_item, cached_items
from decklog.api.webhooks.reserving import ReserveCall
from decklog.data.filters import Filter, stranger_error
from decklog.data.objects import Item, Key, Kind, parse_page
from decklog.data.redaction import public_item
from decklog.data.secret_annotations import Patterns
from decklog.data.streams.events import Feed, Position, feeds_of
from decklog.data.streams.records import Op, Write
from decklog.data.table import BY_NAMESPACE, Selection, Table
from decklog.engine.backend import Call, Target
from decklog.errors import NOT_SERVED, ApiError, EffectError, Interrupted, NotFound
from decklog.kube.client import KubeClient, path_of
from decklog.kube.served import explain_refusal, served_kind
from decklog.workers.cache.view import Cache, Reader
from decklog.workers.ledgers.ledgers import Reserver
from decklog.workers.loading import Hosted
from decklog.workers.secrets.effects import run_effect
from decklog.workers.secrets.vault import Vault

T = TypeVar("T")

_SHARED_SECONDS = 1  # For how long one listing answers all the reviews that need it.
_PAGE_SIZE = 500
_Scope = tuple[Kind, str, str]
"""A kind, a namespace and a name. An empty namespace or name stands for all."""


@dataclass(frozen=True)
class WorkerView:
    """What a worker lends to reviews. Each part may be used from any thread."""

    worker: str
    cache: Cache
    is_current: Callable[[Kind], bool]
    position: Callable[[], Position | None]
    _readers: dict[tuple[Kind, Filter], Reader] = field(default_factory=dict)

    def reader(self, kind: Kind, filter: Filter) -> Reader:
        if (reader := self._readers.get((kind, filter))) is None:
            reader = self._readers[kind, filter] = self.cache.reader({kind: filter})
        return reader


class Reads:
    """What all reviews share. `view` is None while no worker runs."""

    def __init__(self, kube: KubeClient, namespaces: Sequence[str], secret_annotations: Patterns) -> None:
        self._shown = secret_annotations
        self.kube = kube
        self.namespaces = namespaces
        self.view: WorkerView | None = None
        self._listings: TTLCache[Feed, asyncio.Task[Table]] = TTLCache(256, _SHARED_SECONDS)

    async def request(self, target: Target) -> bytes:
        """One object, or a page of a list."""
        kind = await served_kind(self.kube, target.kind, listing_all=not (target.name or target.namespace))
        try:
            return await self.kube.request("GET", path_of(kind, target.namespace, target.name), target.params)
        except ApiError as error:
            raise await explain_refusal(self.kube, target.kind, error) from None

    async def table(self, kind: Kind, namespace: str, name: str, filter: Filter) -> Table:
        """What a current cache with this filter would hold of this scope. Raises for an object outside it."""
        if name:
            try:
                item = public_item(kind, await self.request(Target(kind, namespace, name)), self._shown)
            except NotFound as error:
                if error.reason == NOT_SERVED:
                    raise
                return Table()
            if (shown := filter.shown(kind, item)) is None:
                raise stranger_error(kind, item.key, filter)
            return Table([shown])
        feeds = feeds_of(kind, [namespace] if namespace else self.namespaces, filter)
        tables = await asyncio.gather(*(asyncio.shield(self._listing(feed)) for feed in feeds))
        return tables[0] if len(tables) == 1 else Table(i for table in tables for i in table.items.values())

    def _listing(self, feed: Feed) -> asyncio.Task[Table]:
        if (task := self._listings.get(feed)) is None:
            task = self._listings[feed] = asyncio.create_task(self._list(feed))
            task.add_done_callback(
                lambda done: done.cancelled() or done.exception()
            )  # All may have given up.
        return task

    async def _list(self, feed: Feed) -> Table:
        items, token = list[Item](), ""
        while True:
            params = (("limit", str(_PAGE_SIZE)), ("continue", token), *feed.filter.params)
            page = parse_page(await self.request(Target(feed.kind, feed.namespace, params=params)))
            ours = (body for body in page.bodies(feed.kind) if not feed.filter.is_stranger(body))
            items += (feed.filter.trim(feed.kind, public_item(feed.kind, body, self._shown)) for body in ours)
            if not (token := page.metadata.token):
                return Table(items)


class ReviewBackend:
    """Serves every run of one review."""

    def __init__(self, reads: Reads, hosted: Hosted) -> None:
        self.wanted: dict[_Scope, None] = {}
        """What the last run was stopped for."""
        self.fetched: dict[_Scope, Table | ApiError] = {}
        self.reserver: Reserver | None = None
        self._reads = reads
        self._hosted = hosted
        self._filters = hosted.controller.filters

    @cached_property
    def vault(self) -> Vault:
        return Vault(self._hosted.secret_settings, self._hosted.controller.secret_annotations.declared)

    async def fetch_wanted(self) -> None:
        wanted, self.wanted = self.wanted, {}
        for scope in wanted:
            try:
                self.fetched[scope] = await self._reads.table(*scope, self._filters[scope[0]])
            except ApiError as error:
                absent = error.reason == NOT_SERVED and self._hosted.controller.cached[scope[0]]
                self.fetched[scope] = Table() if absent else error

    def get(self, kind: Kind, key: Key) -> Item | None:
        scope = kind, *key
        item = self._answer(scope, lambda cache: cached_item(cache, kind, key)) if key.name else None
        if item is None and key.name and self._filters[kind].can_be_crossed and scope not in self.fetched:
            self._stop_for(scope)  # It may exist outside the selector.
        return item

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        namespace = dict(selection.terms).get(BY_NAMESPACE, "")
        return self._answer((kind, namespace, ""), lambda cache: cached_items(cache, kind, selection))

    async def read(self, op: Op, target: Target) -> bytes:
        try:
            answer = await self._reads.request(target)
        except ApiError as error:
            raise self.vault.public_error(error, target) from None
        return self.vault.seal(answer, "") if target.kind.is_secret else answer

    async def call(self, call: Call, write: Write | None) -> bytes:
        if not isinstance(call, ReserveCall):
            return await run_effect(call, self.vault)
        if self.reserver is None:
            raise EffectError("only a validation that is declared with reserves=True can call ctx.reserve")
        return await self.reserver.reserve(call)

    def mask(self, text: str) -> str:
        return self.vault.reconciler_masker.mask(text)

    def _answer(self, scope: _Scope, read: Callable[[CacheReader], T]) -> T:
        (kind, namespace, _), view, watched = scope, self._reads.view, self._reads.namespaces
        if namespace and watched and namespace not in watched:
            return read(_Fetched(Table(), watched=False))
        if scope not in self.fetched and view is not None:
            cache = view.reader(kind, self._filters[kind])

            def is_usable() -> bool:
                return view.is_current(kind) and (not namespace or cache.is_watched(kind, namespace))

            if is_usable():
                try:
                    return read(cache)
                finally:
                    if not is_usable():  # The worker's thread has dropped the namespace, or met a gap.
                        self._stop_for(scope)
        if (found := self.fetched.get(scope)) is None:
            self._stop_for(scope)
        if isinstance(found, ApiError):
            raise found
        return read(_Fetched(found, watched=True))

    def _stop_for(self, scope: _Scope) -> NoReturn:
        self.wanted[scope] = None
        raise Interrupted(f"the cache of {scope[0]} is not current")


@dataclass(frozen=True)
class _Fetched:
    """An answer of the API server, in the place of the cache."""

    table: Table
    watched: bool

    def get(self, kind: Kind, key: Key) -> Item | None:
        return self.table.items.get(key)

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        return self.table.select(selection)

    def is_watched(self, kind: Kind, namespace: str) -> bool:
        return self.watched
