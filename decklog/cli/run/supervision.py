"""Keeps the children of `decklog run` working: its own nats-server, and the recorder.

A child is started again when it has exited, and also when it runs and does no work. nats-server needs that
after its disk was full: 2.9 turns JetStream off, and 2.15 drops in silence whatever is sent to a stream that
has had a write error. Neither recovers before a restart.

The console needs none of this, since `decklog.console.relay` starts it for a request.
"""

import asyncio
import logging
import shutil
from collections.abc import Callable, Sequence

from decklog.bus import Bus
from decklog.data.streams.members import Beat
from decklog.errors import AlreadyReported, DecklogError
from decklog.loop.chores import in_step
from decklog.loop.clock import loop_clock
from decklog.process.child import Process
from decklog.process.nats import NatsServer

log = logging.getLogger("decklog")

NATS_PATIENCE_SECONDS = 6.0
"""A nats-server that has failed to store in one of its streams for this long is restarted."""
RECORDER_PATIENCE_SECONDS = 30.0
"""So is a recorder that has stopped beating for this long, while NATS works."""

_LOOK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_LASTING_SECONDS = 3.0  # What the recorder reports for less, as it does while it starts, is not passed on.
_LEAST_FREE_BYTES = 16 * 2**20  # On a full disk, a starting nats-server would fail to rewrite its own files.
_REFUSED_TO_RUN = 2


class _Backoff:
    """Pauses that grow while a child keeps failing, and start afresh once it has run for a while."""

    def __init__(self) -> None:
        self._seconds, self._ended_at = 0.0, -float("inf")

    async def wait(self) -> None:
        lasted = loop_clock().now() > self._ended_at + 2 * _LONGEST_PAUSE_SECONDS
        self._seconds = 0.0 if lasted else min(self._seconds * 2 or 0.5, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(self._seconds)
        self._ended_at = loop_clock().now()


class Supervisor:
    """`nats` is None when a URL names another's server. `beats` gives those of the living members."""

    def __init__(
        self, bus: Bus, nats: NatsServer | None, recorder: Process, beats: Callable[[], Sequence[Beat]]
    ) -> None:
        self._bus = bus
        self._nats = nats
        self._recorder = recorder
        self._beats = beats
        self._had_outage = False

    async def run(self) -> None:
        """Runs until cancelled. Raises AlreadyReported if the recorder refuses to run for good."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_recorder())
            if self._nats is not None:
                group.create_task(self._keep_nats(self._nats))

    async def _keep_nats(self, nats: NatsServer) -> None:
        health, failures, backoff = self._bus.health, self._bus.connection.failures, _Backoff()
        while True:
            await asyncio.sleep(in_step(_LOOK_SECONDS))
            if nats.running and not failures.have_lasted(NATS_PATIENCE_SECONDS):
                health.ok("nats-server")
                continue
            self._had_outage = True
            try:
                if shutil.disk_usage(nats.directory).free < _LEAST_FREE_BYTES:
                    health.down("nats-server", f"the disk of {nats.directory} is full: make room")
                    continue
                cause = "it stores nothing" if nats.running else f"it exited with status {nats.returncode}"
                health.down("nats-server", f"{cause}, and is started again")
                await backoff.wait()
                await asyncio.to_thread(nats.restart)
                failures.clear()
            except FileNotFoundError:  # Its directory was removed. Starting makes a new one.
                await asyncio.to_thread(nats.kill)
                nats.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            except (DecklogError, OSError) as error:
                log.error("nats-server did not start: %s", error)

    async def _keep_recorder(self) -> None:
        recorder, backoff = self._recorder, _Backoff()
        while True:
            await self._wait_recorder_failed()
            # It has said why. Only a first recorder that met no outage shows that something is set up wrong.
            if recorder.returncode == _REFUSED_TO_RUN and not self._had_outage:
                raise AlreadyReported
            self._had_outage = True
            cause = "it is frozen" if recorder.running else f"it exited with status {recorder.returncode}"
            self._bus.health.problem("recorder", f"{cause}, and is started again")
            await asyncio.to_thread(recorder.kill)
            await backoff.wait()
            try:
                await asyncio.to_thread(recorder.start)
            except DecklogError as error:
                log.error("the recorder did not start: %s", error)

    async def _wait_recorder_failed(self) -> None:
        """Pass the recorder's problems on as our own, until it has exited or frozen."""
        health, now = self._bus.health, loop_clock().now
        earlier = {beat.member for beat in self._beats()} if self._had_outage else set()
        well_at, heard_at = now(), None  # It may take long before its first beat, as when it migrates.
        while self._recorder.running:
            await asyncio.sleep(in_step(_LOOK_SECONDS))
            beats = [beat for beat in self._beats() if beat.role == "recorder" and beat.member not in earlier]
            nats_is_away = "lease" in health.problems
            self._had_outage |= nats_is_away
            if beats or (nats_is_away and heard_at is not None):
                heard_at = now()
            if heard_at is None:
                well_at = now()
            elif now() > heard_at + RECORDER_PATIENCE_SECONDS:
                return
            elif not (problems := beats[0].problems if beats else ["it is not beating"]):
                well_at = now()
                health.ok("recorder", recovered=False)
            elif now() > well_at + _LASTING_SECONDS:
                health.waiting("recorder", problems[0].removeprefix("recorder: "))  # It has logged that.
