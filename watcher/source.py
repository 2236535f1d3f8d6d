"""The requests that one feed makes of the API server: discovery, pages of a listing, and watches.

Pages are sized by their bytes, so that the watcher's memory depends neither on the number of objects nor on
their size. The server can only be asked for a number of objects. That number follows from the size of the
last page, and a page that turns out too large is broken off and asked for again with fewer.

A listing leaves strangers' content with the server where it can. Pages come in the order of namespaces and
names, so one that has only strangers is usually followed by another. The next is therefore asked for as
metadata, and again in full only if it has something of ours.
"""

import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress

from decklog.data.nesting import shallow
from decklog.data.objects import Item, Page, parse_event, parse_page
from decklog.data.selectors import Term, spell
from decklog.data.streams.events import Feed
from decklog.errors import ApiError, NotFound, Unreachable
from decklog.kube.client import (
    JSON,
    METADATA,
    METADATA_LIST,
    TOO_LARGE,
    TOO_MANY_REQUESTS,
    KubeClient,
    Params,
    path_of,
    status_error,
)
from decklog.kube.served import watchable_resource, with_plural_advice
from decklog.loop.clock import LoopTimeout

_PAGE_SIZE = 500
_FIRST_PAGE_SIZE = 64  # Nothing is known of the objects yet, and each may take megabytes.
_PAGE_BYTES = 4 * 2**20
_STEP = 8  # From one request to the next, the number of objects changes by at most this factor.
_MANY_TO_SEARCH = 2000  # The server searches so many objects of 4 kB in etcd in about 75 ms.
_CACHE_WAIT_SECONDS = 0.25
_BACKOFF_SECONDS = (1.0, 30.0)  # The first and the longest wait after a 429, as in client-go.


def backoff_seconds(refusal: ApiError, refusals: int) -> float:
    """How long to wait after so many 429s in a row. It varies, so that feeds do not return together."""
    first, longest = _BACKOFF_SECONDS
    usual = min(first * 2.0 ** min(refusals - 1, 10), longest)
    return max(usual, refusal.retry_after_seconds) * random.uniform(1, 1.25)


def _at(version: str, match: str = "Exact") -> list[tuple[str, str]]:
    return [("resourceVersion", version), ("resourceVersionMatch", match)]


class Source:
    """Every failure is an ApiError, or a DecodeError for an answer that is not the API server's."""

    def __init__(self, feed: Feed, kube: KubeClient) -> None:
        self._feed = feed
        self._kube = kube
        self._served, self._path = feed.kind, path_of(feed.kind, feed.namespace)
        self._page_sizes = dict.fromkeys((JSON, METADATA_LIST), _FIRST_PAGE_SIZE)
        self._among_strangers = False
        # Only with a Secret's data can the watcher tell whether an annotation gives it away.
        self._whole = feed.kind.is_secret or not feed.filter.metadata_only
        self._form = JSON if self._whole else METADATA_LIST

    async def look_up(self) -> tuple[str, ...]:
        """Learn where the kind is served, and return its other names. Raises if the model is wrong."""
        if (found := await watchable_resource(self._kube, self._feed.kind)) is None:
            return ()
        self._served, self._path = found.kind, path_of(found.kind, self._feed.namespace)
        plural = () if found.kind == self._feed.kind else (found.kind.plural,)
        return (found.singular, *found.short_names, *plural)

    async def page(self, token: str, *, cached: bool = False) -> Page:
        """The first page of a listing, or the one that this token of the last page leads to.

        With `cached`, a first page may come from the server's watch cache. That is as new as any other,
        unless etcd was restored under a running server, so a listing that is to mend something never does.
        """
        if not token:
            page = (cached and await self._cached_page()) or await self._page([], self._form)
        else:
            place = [("continue", token)]
            if self._among_strangers and self._has_only_strangers(
                page := await self._page(place, METADATA_LIST)
            ):
                return page
            page = await self._page(place, self._form)
        self._among_strangers = self._whole and self._has_only_strangers(page)
        return page

    def _has_only_strangers(self, page: Page) -> bool:
        is_stranger = self._feed.filter.is_stranger
        return bool(page.items) and all(is_stranger(shallow(bytes(raw))) for raw in page.items or ())

    async def _cached_page(self) -> Page | None:
        """A first page from the watch cache, if that is current and a selector has many objects to search.

        Before etcd 3.4.31 and 3.5.13, the server otherwise reads every object of the kind from etcd.
        """
        if self._feed.filter.can_be_crossed:
            with suppress(ApiError, TimeoutError):
                now = parse_page(await self._kube.page(self._path, [("limit", "1")], accept=METADATA_LIST))
                if now.metadata.remaining >= _MANY_TO_SEARCH:
                    # With such an etcd, the cache reaches this version only when the kind next changes.
                    async with LoopTimeout(_CACHE_WAIT_SECONDS):
                        return await self._page(
                            _at(now.metadata.resource_version, "NotOlderThan"), self._form
                        )
        return None

    async def _page(self, place: Params, form: str) -> Page:
        while True:
            size = min(self._page_sizes[form], _PAGE_SIZE)
            try:
                body = await self._ask(place, size, form)
            except ApiError as error:
                if error.code != TOO_LARGE or size == 1:
                    raise
                self._page_sizes[form] = max(size // _STEP, 1)
                continue
            page = parse_page(body)
            fitting = len(page.items or ()) * _PAGE_BYTES // len(body) if page.items else size * _STEP
            self._page_sizes[form] = max(min(fitting, size * _STEP), 1)
            return page

    async def version(self) -> str:
        """The resourceVersion that the server has reached."""
        return parse_page(await self._ask([], 1, self._form)).metadata.resource_version

    def watch(
        self, version: str, seconds: int, *, silence_seconds: float, opened: Callable[[], None] = lambda: None
    ) -> AsyncGenerator[list[bytes], None]:
        """The lines of a watch from this version, which the server is to end after so many seconds."""
        params = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        params |= {"resourceVersion": version, **dict(self._feed.filter.params)}
        return self._kube.lines(
            self._path,
            params.items(),
            accept=JSON if self._whole else METADATA,
            silence_seconds=silence_seconds,
            opened=opened,
            retry_busy=False,
        )

    async def has_changed_since(self, version: str, *, stall_seconds: float) -> bool:
        """Ask with a watch of one second, the shortest there is. One that does not end raises Unreachable."""
        async with aclosing(self.watch(version, 1, silence_seconds=1 + stall_seconds)) as chunks:
            async for lines in chunks:
                for event in map(parse_event, lines):
                    if event.type == "ERROR":
                        raise status_error(bytes(event.object))
                    if event.type != "BOOKMARK":
                        return True
        return False

    async def had(self, item: Item, version: int) -> bool:
        """Whether the object existed at this version. If the server cannot go back to it, whether it does."""
        path = path_of(self._served, item.namespace)
        named = [Term("metadata.name", "in", (item.name,))]

        async def exists(*params: tuple[str, str]) -> bool:
            asked = [("fieldSelector", spell(named)), *params]
            page = parse_page(await self._kube.request("GET", path, asked, accept=METADATA_LIST))
            return any(Item.of(body).uid == item.uid for body in page.bodies(self._served))

        try:
            return await exists(*_at(str(version)))
        except NotFound:  # The kind itself has gone.
            return False
        except ApiError as error:
            if isinstance(error, Unreachable) or error.code == TOO_MANY_REQUESTS:
                raise
            return await exists()

    async def metadata_at(self, version: str) -> AsyncIterator[Item]:
        """Every object's metadata, as it was at a version of the last few minutes."""
        params = _at(version)
        while True:
            asked = [("limit", str(_PAGE_SIZE)), *params]
            page = parse_page(await self._kube.page(self._path, asked, accept=METADATA_LIST))
            for body in page.bodies(self._served):
                yield Item.of(shallow(body))
            if not page.metadata.token:
                return
            params = [("continue", page.metadata.token)]

    async def _ask(self, place: Params, size: int, form: str) -> bytes:
        params = [("limit", str(size)), *place, *self._feed.filter.params]
        most_bytes = 2 * _PAGE_BYTES if size > 1 else None
        try:
            return await self._kube.page(self._path, params, accept=form, most_bytes=most_bytes)
        except ApiError as error:
            raise with_plural_advice(self._feed.kind, self._served, error) from None
