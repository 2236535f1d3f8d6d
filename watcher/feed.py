"""Lists and watches one feed, and publishes what it sees to EVENTS. It keeps no content.

A feed is one kind, in one namespace or in all, with one filter. `Source` makes its requests, `Watch` keeps
its watch open and calls `_forward` with each arrival, and `Sieve` takes out what the filter excludes.

A feed starts with a listing, which is published as a BEGIN batch, PAGE batches and an END batch. It then
watches from the listing's resourceVersion, and publishes the events that arrive together as one batch. When
the watch breaks, the feed is listed again, and that listing says that changes may have been missed.
"""

import asyncio
import enum
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from decklog.data.objects import Page, parse_event
from decklog.data.redaction import public_item
from decklog.data.secret_annotations import Patterns
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed
from decklog.errors import ApiError, NotFound
from decklog.kube.client import KubeClient, status_error
from decklog.service.health import Health
from decklog.service.racing import until_one_ends
from decklog.watcher.metrics import WatcherMetrics
from decklog.watcher.progress import Progress
from decklog.watcher.publisher import Publisher
from decklog.watcher.sieve import Sieve, Sifted
from decklog.watcher.silence import Silences
from decklog.watcher.source import Source
from decklog.watcher.timing import Timing as Timing
from decklog.watcher.watch import Watch

log = logging.getLogger("decklog.watcher")

_CATCH_UP_SECONDS = 10
_PAGES_AT_ONCE = 6
_CHANGE_TYPES = {change.name: change for change in ChangeType}
_RESTARTED = "the watcher was restarted"
_OTHER_ANNOTATIONS = "controllers now declare other annotations, so some may seem to have come or gone"


@dataclass(frozen=True)
class Shared:
    """What all the feeds of a watcher use."""

    kube: KubeClient
    publisher: Publisher
    health: Health
    metrics: WatcherMetrics
    timing: Timing
    silences: Silences
    probe: Callable[[], Awaitable[None]]
    """Checks that the expected cluster answers, and raises an ApiError soon if it does not."""
    pages: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PAGES_AT_ONCE))
    """Held while a page is in memory, since all feeds are listed together at a start or after an outage."""


class _State(enum.Enum):
    """What a feed is doing. A routine day alternates between LISTING and WATCHING."""

    RESUMING = enum.auto()
    """An earlier watcher left a version in the stream, and the server may or may not still know it."""
    LISTING = enum.auto()
    """A listing is due or under way. Its end leads to WATCHING."""
    WATCHING = enum.auto()
    """Changes are published as they arrive, until the watch breaks or a listing is due."""
    ABSENT = enum.auto()
    """Readers have been told that the cluster does not serve the kind. The feed keeps trying to list it."""
    UNAVAILABLE = enum.auto()
    """Readers have been told why the kind cannot be listed. The feed keeps trying to list it."""


class FeedWatcher:
    """Keeps one feed published for as long as `run` runs.

    `resume` is the feed's last batch in the stream, if an earlier watcher left one. `trimmed` says that the
    stream has lost its oldest messages, so that there may have been an earlier watcher all the same.
    """

    def __init__(self, feed: Feed, resume: Batch | None, shared: Shared, *, trimmed: bool) -> None:
        self.feed = feed
        self.listing = resume.listing if resume else 0
        """The stream sequence of the feed's latest BEGIN or UNAVAILABLE batch."""
        self.progress = Progress(feed, shared.health)
        self._shared = shared
        self._source = Source(feed, shared.kube)
        self._sieve = Sieve(feed, self._source)
        self._watch = Watch(
            feed,
            self._source,
            self.progress,
            shared.silences,
            shared.timing,
            lambda lines: self._forward(lines),
        )
        self._watch.version = resume.resource_version if resume else ""
        self._state = _State.RESUMING if self._watch.version else _State.LISTING
        # While UNAVAILABLE, the cause that readers were given, so that it is not published again.
        self._unavailable_cause = ""
        # Why changes may have been missed, if they may. The next listing reports it, and history shows a gap.
        self._gap_reason = _RESTARTED if resume or trimmed else ""
        # A resumed watch first replays what happened since `_resumed_from`. If a listing cuts that short,
        # some of those changes were never published, so the gap reaches back to that time.
        self._resumed_from = (resume.missed_since or resume.time) if resume else None
        self._catching_up_until = 0.0
        self._asked = asyncio.Event()  # Set while a member waits for a new listing.
        # A feed of Secrets publishes only the annotations that controllers declare. These are the ones in the
        # current listing, and the ones that the next listing will have.
        self.annotations = self._next_annotations = (resume.annotations or ()) if resume else ()
        # A sparse feed's batches name the controllers' field managers, by which the recorder knows their
        # children. None means that history keeps the whole feed. Again, the current ones and the next.
        self._writers = self._next_writers = resume.writers if resume else None
        self._published_at = time.monotonic()
        self._events = shared.metrics.events.labels(str(feed.kind))
        self._listings = shared.metrics.listings.labels(str(feed.kind))

    def relist(self, after: int) -> None:
        """Make sure that a listing begins after this sequence of EVENTS, unless one already has."""
        if self.listing <= after:
            self._asked.set()

    def show_annotations(self, patterns: Patterns) -> None:
        """Make sure that a listing of Secrets begins with these annotations, unless the last one did."""
        if self.feed.kind.is_secret:
            self._next_annotations = patterns
            if patterns != self.annotations and self._state is _State.WATCHING:
                self._asked.set()

    def name_writers(self, writers: tuple[str, ...] | None) -> None:
        """Make the feed sparse, with these field managers, or whole with None. A switch takes a listing."""
        self._next_writers = writers
        if (writers is None) == (self._writers is None):
            self._writers = writers
        elif self._state is _State.WATCHING:
            self._asked.set()

    async def run(self) -> None:
        """Run until cancelled. Failures of the API server are retried; a failure of NATS raises BusError."""
        retry_seconds, pause = self._shared.timing.retry_seconds, 0.0
        if self._state is _State.RESUMING:
            await self._resume()
        while True:
            began = time.monotonic()
            try:
                if self._state is not _State.WATCHING:
                    await self._list()
                    self.progress.confirm()
                    self.progress.move()
                if self._state is _State.WATCHING:
                    await self._watch_until_asked()
                    pause = 0.0
                    continue
            except (ApiError, msgspec.DecodeError) as error:
                if self._watch.version:
                    log.info("the watch of %s ended, so it is listed again: %s", self.feed, error)
                    self.progress.fail(f"it ended, and is listed again: {error}", expected=True)
                    self._state = _State.LISTING
                else:
                    self.progress.fail(str(error))
                    await self._report_unavailable(str(error))
                self._watch.version, self._gap_reason = "", str(error)
            lasted = time.monotonic() - began > retry_seconds
            pause = 0.0 if lasted else min(pause * 2 or 0.1, retry_seconds)
            await self._rest(pause)

    async def _rest(self, seconds: float) -> None:
        """Wait before the next attempt to list.

        A request for a listing ends the wait for an absent kind, because a reconcile is waiting to hear
        whether the kind is still missing. It does not shorten the backoff after a failure.
        """
        if self._state is not _State.ABSENT:
            return await asyncio.sleep(seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._asked.wait()

    async def _resume(self) -> None:
        """Go on from the earlier watcher's version, unless the server has fallen back behind it."""
        self._state = _State.WATCHING
        if self._asked.is_set():
            return  # The watch ends at once, and the listing that follows reports the restart as a gap.
        if await self._watch.server_has_reached_version() and await self._resume_sieve():
            self._gap_reason, self._catching_up_until = "", time.monotonic() + _CATCH_UP_SECONDS
            self._watch.late_since = self._resumed_from
        else:
            self._state, self._watch.version = _State.LISTING, ""

    async def _resume_sieve(self) -> bool:
        try:
            await self._sieve.resume(self._watch.version)
        except (ApiError, msgspec.DecodeError):
            return False
        return True

    async def _publish(self, type: BatchType, **fields: Any) -> int:
        self._published_at = time.monotonic()
        annotations = self.annotations if self.feed.kind.is_secret else None
        fields |= {"listing": self.listing, "annotations": annotations, "writers": self._writers}
        return await self._shared.publisher.publish(Batch(self.feed, type, time.time(), **fields))

    async def _report_unavailable(self, cause: str) -> None:
        """Tell readers why the feed cannot be listed: once for each cause, and whenever one of them asks."""
        reported = self._state is _State.UNAVAILABLE and self._unavailable_cause == cause
        if not reported or self._asked.is_set():
            self.listing = await self._publish(BatchType.UNAVAILABLE, detail=cause)
            self._asked.clear()
            self._state, self._unavailable_cause = _State.UNAVAILABLE, cause

    async def _page(self, token: str, *, cached: bool = False) -> tuple[str, str]:
        """Publish one page. Returns the listing's version, and the token of the next page if there is one."""
        async with self._shared.pages:
            page = await self._source.page(token, cached=cached)
            metadata, sifted = page.metadata, self._added(page)
            del page  # It holds the whole answer, and publishing may have to wait.
            if sifted:
                await self._publish(BatchType.PAGE, **sifted.batch_fields())
        return metadata.resource_version, metadata.token

    def _added(self, page: Page) -> Sifted:
        kind = self.feed.kind
        return self._sieve.page(public_item(kind, body, self.annotations) for body in page.bodies(kind))

    async def _list(self) -> None:
        """Publish a listing. The state is then WATCHING, or ABSENT if the cluster does not serve the kind."""
        patiently, refusals = self.progress.patiently, self.progress.refusals
        if self._gap_reason:
            await patiently(self._shared.probe)  # After a break, another cluster may answer at the address.
        names = await patiently(self._source.look_up)
        if self._state in (_State.ABSENT, _State.UNAVAILABLE) and not self._asked.is_set():
            # Ask for one object first, so that a kind that stays missing or forbidden publishes nothing.
            try:
                await patiently(self._source.version)
            except NotFound:
                if self._state is _State.ABSENT:
                    return
        missed_since = self._resumed_from if time.monotonic() < self._catching_up_until else None
        if missed_since is not None:
            self._gap_reason = self._gap_reason or _RESTARTED
        if self.listing and self.annotations != self._next_annotations:
            self._gap_reason = self._gap_reason or _OTHER_ANNOTATIONS
        self.annotations, self._writers = self._next_annotations, self._next_writers
        reason = self._gap_reason or ("a worker asked" if self._asked.is_set() else "routine")
        is_first = not (self.listing or self._gap_reason)
        # BEGIN is stored before the list is asked for, so the listing is newer than anything before it.
        self.listing = await self._publish(
            BatchType.BEGIN, detail=reason, gap=bool(self._gap_reason), missed_since=missed_since, names=names
        )
        self._asked.clear()
        self._state, self._gap_reason, self._catching_up_until = _State.LISTING, "", 0.0
        self._listings.inc()
        self._sieve.begin_listing()
        try:
            version, token = await patiently(partial(self._page, "", cached=is_first))
        except NotFound:
            await self._publish(BatchType.END, absent=True)
            self._state = _State.ABSENT
            return
        while token:
            version, token = await patiently(partial(self._page, token))
        self._watch.version = version
        await self._publish(BatchType.END, resource_version=version, gap=self.progress.refusals > refusals)
        self._state = _State.WATCHING

    async def _watch_until_asked(self) -> None:
        """Watch until a member asks for a listing or the routine one is due. Raises when the watch breaks."""
        period = self._shared.timing.relist_seconds * random.uniform(0.9, 1.1)
        await until_one_ends(self._watch_on(), self._asked.wait(), asyncio.sleep(period))
        if self._watch.refusals:  # Changes went unwatched meanwhile, and now they will never be brought.
            self._gap_reason = "the API server was refusing the watch"
        self.progress.stop("it is being listed")
        self._state, self._watch.version = _State.LISTING, ""

    async def _watch_on(self) -> None:
        async def publish_version() -> None:
            await self._publish(BatchType.EVENTS, resource_version=self._watch.version)

        await self._watch.run(publish_version)

    async def _forward(self, lines: list[bytes]) -> None:
        """Publish the watch events that arrived together as one batch, with Secret values taken out."""
        watch, publisher = self._watch, self._shared.publisher
        changes: list[Change] = []
        version, error = watch.version, None
        for event in map(parse_event, lines):
            if event.type == "ERROR":
                error = status_error(bytes(event.object))
                break
            item = public_item(self.feed.kind, bytes(event.object), self.annotations)
            version = item.resource_version
            if not changes:
                watch.end_lateness_at(version)
            if event.type in _CHANGE_TYPES:
                changes.append(Change(_CHANGE_TYPES[event.type], item))
        sifted = await self._sieve.events(changes)
        # A bookmark or a stranger's edit moves only the version. That is worth a message only now and then.
        due = time.monotonic() > self._published_at + self._shared.timing.bookmark_seconds
        if sifted or (due and version != watch.version):
            late = watch.late_since if sifted.changes else None
            await self._publish(
                BatchType.EVENTS, resource_version=version, missed_since=late, **sifted.batch_fields()
            )
            self._events.inc(len(sifted.changes))
        if changes or version != watch.version:
            watch.move_to(version, changed=bool(changes))
        if error is not None:
            raise error
        if publisher.pause_seconds:
            await asyncio.sleep(publisher.pause_seconds)
