"""Keeps one feed's watches going, each from the version at which the last one ended.

A watch goes on from its version only while there is good reason to think that the same server still answers.
One that was restored from a backup accepts a watch from a version that it has not reached, and then silently
misses changes. So a watch is renewed without more ado only if it ended on time. In three other cases it is
renewed if the server shows that it has reached our version:

- It was refused with 429, and has been let in after a wait.
- The server ended it early while it was delivering changes, as it does to a watcher that falls behind.
- It was cut after it had lasted a while, as proxies do to long or idle requests.

Any other end is a break, after which the feed must be listed again. A watch that does go on first brings
what happened meanwhile. Those changes are *late*: they were made well before we see them.

A watch that falls silent is checked, when `silence` says so, by a second one of one second from the same
version. If that brings a change which the first does not, or does not end, the first has stalled.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import msgspec

from decklog.data.streams.events import Feed
from decklog.errors import ApiError, Unreachable
from decklog.kube.client import GONE, TOO_MANY_REQUESTS
from decklog.loop.chores import in_step
from decklog.loop.clock import LoopTimeout, loop_clock
from decklog.service.racing import until_one_ends
from decklog.watcher.progress import Progress
from decklog.watcher.silence import Silences
from decklog.watcher.source import Source
from decklog.watcher.timing import Timing

_REFUSAL_SECONDS = 0.2  # A refusal can also come as the first event of a watch that was let in.
_SAMPLE_SHARE = 0.1  # How much of a watch is left when the server's version is sampled.


class _Cut(Exception):
    """The watch ended before its time. `resumable` says whether that may have an ordinary cause."""

    def __init__(self, error: ApiError, *, resumable: bool) -> None:
        self.error = error
        self.resumable = resumable


class Watch:
    """`forward` publishes the lines that arrived together and calls `move_to`, or raises their error."""

    def __init__(
        self,
        feed: Feed,
        source: Source,
        progress: Progress,
        silences: Silences,
        timing: Timing,
        forward: Callable[[list[bytes]], Awaitable[None]],
    ) -> None:
        self.version = ""
        """The resourceVersion from which the next watch goes on. It is empty while there is none to trust."""
        self.uncached = feed.kind.plural == "events"
        """Whether the server seems to serve the kind straight from etcd, as it does Events by default. It
        then sends no bookmarks, and a quiet feed's version is compacted away unless we move it on."""
        self.refusals = 0
        """How often in a row the watch has been refused with 429."""
        self.late_since: float | None = None
        """While the watch may still bring late changes, the time from which it has lacked them."""
        self._late_through: int | None = None  # The server's version when the watch went on, once known.
        self._feed = feed
        self._now = loop_clock().now  # A loop that a reconciler holds up cannot hear the server.
        self._source = source
        self._progress = progress
        self._silences = silences
        self._timing = timing
        self._forward = forward
        self._arrived_at = 0.0  # When the watch last brought lines. It is infinite while they are published.
        self._sample: tuple[str, str] | None = None  # Our version, and the server's at that moment.
        self._sample_ripe_at = 0.0  # By then, the watch has had time to bring what came before the sample.

    def move_to(self, version: str, *, changed: bool) -> None:
        """The watch has brought changes up to this version, or only a bookmark."""
        self.version = version
        self.uncached &= changed
        (self._silences.changed if changed else self._silences.heard)(self._feed, self._now())
        self._progress.confirm()

    def end_lateness_at(self, version: str) -> None:
        """The watch brings this version next. From one that is newer than its renewal on, none is late."""
        if self.late_since and self._late_through is not None and int(version) > self._late_through:
            self.late_since = None

    def _fall_behind(self) -> None:
        self.late_since, self._late_through = self.late_since or self._progress.confirmed_time(), None

    async def run(self, moved_on: Callable[[], Awaitable[None]]) -> None:
        """Watch until that breaks, and raise the cause. `moved_on` is awaited when a sample is adopted.

        It returns if the version expires between two watches of a quiet feed. The feed must then be listed,
        but has missed no more than it does before a routine listing.
        """
        self._silences.changed(self._feed, self._now())
        self.refusals, quiet_at = 0, ""
        try:
            while True:
                try:
                    await self._watch_once()
                except _Cut as cut:
                    self._progress.stop("its watch is being renewed")
                    self._fall_behind()
                    if not (cut.resumable and await self.server_has_reached_version()):
                        raise cut.error from None
                    quiet_at = ""
                except ApiError as error:
                    if error.code == GONE and quiet_at == self.version:
                        self.uncached = True
                        return
                    if error.code != TOO_MANY_REQUESTS:
                        raise
                    self.refusals, quiet_at = self.refusals + 1, ""
                    self._fall_behind()
                    await self._progress.wait_out(error, self.refusals)
                    self._silences.changed(self._feed, self._now())
                else:
                    self.late_since = None
                    if self._adopt_sample():
                        await moved_on()
                    was_quiet = self._now() > self._arrived_at + self._timing.stall_seconds
                    quiet_at = self.version if was_quiet else ""
                    self._silences.heard(self._feed, self._now())
                    self._progress.confirm()
        finally:
            self.late_since = None
            self._silences.forget(self._feed)

    async def server_has_reached_version(self) -> bool:
        """False if the server is behind our version, as after a restore, or if that cannot be found out."""

        async def ask() -> str:
            async with LoopTimeout(self._timing.probe_seconds):
                await self._source.look_up()
                return await self._source.version()

        try:
            self._late_through = int(await self._progress.patiently(ask))
            return self._late_through >= int(self.version)
        except (ApiError, ValueError, TimeoutError, msgspec.DecodeError):
            return False

    async def _watch_once(self) -> None:
        """Returns if the watch ends on time."""
        # Lengths vary, so that feeds that began together are not renewed together for ever.
        seconds = max(round(self._timing.watch_seconds * random.uniform(0.85, 1)), 1)
        opened, self._sample, self._arrived_at = asyncio.Event(), None, 0.0

        async def confirm_open() -> None:
            try:
                async with LoopTimeout(self._timing.quiet_seconds + self._timing.stall_seconds):
                    await opened.wait()
            except TimeoutError:
                raise self._stalled("the server has not answered it") from None
            if self.refusals:
                await asyncio.sleep(_REFUSAL_SECONDS)
                if not await self.server_has_reached_version():
                    raise ApiError("the server may have been restored while it refused the watch")
                self.refusals = 0
            self._progress.move()
            await asyncio.Event().wait()

        await until_one_ends(self._read(seconds, opened.set), confirm_open(), self._guard(seconds))

    async def _read(self, seconds: int, opened: Callable[[], None]) -> None:
        began, version = time.monotonic(), self.version
        silence = 2 * (seconds + self._timing.stall_seconds)  # `_guard` gives up first.
        try:
            watch = self._source.watch(version, seconds, silence_seconds=silence, opened=opened)
            async with aclosing(watch) as chunks:
                async for lines in chunks:
                    self._arrived_at = float("inf")
                    await self._forward(lines)
                    self._arrived_at = self._now()
        except Unreachable as error:
            raise _Cut(error, resumable=time.monotonic() > began + self._timing.quiet_seconds) from None
        if (lasted := time.monotonic() - began) < max(seconds * 0.9, seconds - 1):
            ordinary = self.version != version or lasted > self._timing.quiet_seconds
            raise _Cut(ApiError("the server closed the watch early"), resumable=ordinary)

    async def _guard(self, seconds: int) -> None:
        """Raise if the watch stalls. Shortly before its end, sample the version of an uncached kind."""
        timing, ends_at, sampled = self._timing, self._now() + seconds, False
        while True:
            await asyncio.sleep(in_step(min(1, timing.quiet_seconds / 4, seconds / 4)))
            now = self._now()
            if now < self._arrived_at:
                continue  # Publishing holds the watch up, so its silence says nothing about the server.
            if now > max(ends_at, self._arrived_at) + timing.stall_seconds:
                raise self._stalled("it did not end on time")
            if self._silences.is_due(self._feed, now):
                self._silences.heard(self._feed, now)
                await self._check()
            elif self.uncached and not sampled and now > ends_at - max(seconds * _SAMPLE_SHARE, 1):
                sampled = True
                await self._take_sample()

    async def _check(self) -> None:
        arrived, since = self._arrived_at, self._sampled_version() or self.version
        try:
            changed = await self._source.has_changed_since(since, stall_seconds=self._timing.stall_seconds)
        except Unreachable as error:
            if self._arrived_at == arrived:
                raise self._stalled(str(error)) from None
        except ApiError as error:
            # A refusal shows that the server is there, and is no reason to give up a watch that it serves.
            if error.code == GONE:
                self.uncached = True
                await self._take_sample()
        else:
            if not changed:
                return self._progress.confirm()
            with suppress(TimeoutError):
                async with LoopTimeout(self._timing.stall_seconds):
                    await asyncio.Event().wait()
            if self._arrived_at == arrived:
                raise self._stalled("it did not bring a change that the server has")

    def _stalled(self, why: str) -> ApiError:
        self._silences.stalled(self._now())
        return Unreachable(f"the watch went silent: {why}")

    async def _take_sample(self) -> None:
        ours = self.version
        with suppress(ApiError, TimeoutError):
            async with LoopTimeout(self._timing.probe_seconds):
                self._sample = ours, await self._source.version()
                self._sample_ripe_at = self._now() + self._timing.watch_seconds * _SAMPLE_SHARE / 4

    def _sampled_version(self) -> str:
        """The server's version at the latest sample, if the watch has brought nothing since."""
        return self._sample[1] if self._sample and self._sample[0] == self.version else ""

    def _adopt_sample(self) -> bool:
        """A watch that was silent for a while after the sample, to its end, has shown all up to it."""
        with suppress(ValueError):
            sampled = self._sampled_version()
            if self._now() >= self._sample_ripe_at and int(sampled) > int(self.version):
                self.version = sampled
                return True
        return False
