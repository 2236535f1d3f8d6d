"""Keeps leases alive while a reconciler holds up the event loop that should renew them.

The stand-in appends a copy of a member's last stored beat, on the condition that it is still the last. So it
never says anything new, and can never undo a newer beat. Each copy that NATS acknowledges before the lease
has run out renews the lease as the member's own beat would.

It acts only for a loop that is held up. It does nothing for one that is cut off from NATS, that has been
stuck for longer than its patience, or whose process is paused or dead: those lose their leases on time.

It runs in a thread or, where other workers could take over, in a process. A thread needs the interpreter
lock, which one long call into C, or many threads that compute, can keep from it for seconds. Either way the
two sides share a few numbers in memory, each written by one side only. All times are `time.monotonic`, which
is the same for the processes of one machine.
"""

import asyncio
import dataclasses
import logging
import mmap
import os
import pickle
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from decklog.bus.connection import BusError, NatsOptions
from decklog.bus.membership import BEAT_SECONDS, LEASE_SECONDS, Membership
from decklog.bus.streams import Bus
from decklog.loop.chores import in_step
from decklog.loop.clock import LATE_SECONDS, TICK_SECONDS, loop_clock
from decklog.service.health import Health

log = logging.getLogger("decklog.worker")

# The places of the shared numbers. The stand-in writes `_STARTED`, and the second of each member's two.
_DUE, _LATE_AT, _STARTED, _MEMBERS = range(4)
_OVERDUE_SECONDS = 1.5 * BEAT_SECONDS
_SUPERVISE_SECONDS = 1


@dataclasses.dataclass(frozen=True)
class _Task:
    """All that the stand-in needs to know."""

    options: NatsOptions
    cluster: str
    members: list[str]
    patience_seconds: float


class StandIn:
    """For these members, which share the running loop. The loop's clock must tick while `run` runs."""

    def __init__(self, bus: Bus, members: Sequence[Membership], *, apart: bool) -> None:
        self._bus = bus
        self._members = members
        self._apart = apart
        self._numbers: memoryview[float] | None = None

    @property
    def started(self) -> bool:
        """Whether a reconciler may block by now."""
        return not self._apart or (self._numbers is not None and bool(self._numbers[_STARTED]))

    async def run(self) -> None:
        clock, names = loop_clock(), [member.name for member in self._members]
        task = _Task(self._bus.connection.options, self._bus.cluster, names, clock.patience_seconds)
        with _nameless_file() as file:
            file.truncate(mmap.PAGESIZE)
            numbers = self._numbers = _mapped(file.fileno())

            def note_tick() -> None:
                numbers[_DUE], numbers[_LATE_AT] = clock.due, clock.late_at

            for index, member in enumerate(self._members):
                member.renewals = _renewals(numbers, index)
            note_tick()
            clock.on_tick.append(note_tick)
            try:
                await (_keep_process(task, file.fileno()) if self._apart else _keep_thread(task, numbers))
            finally:
                clock.on_tick.remove(note_tick)


def _nameless_file() -> IO[bytes]:
    """A container may have no directory to write in."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("decklog-stand-in"), "r+b")
    return tempfile.TemporaryFile()


def _mapped(descriptor: int) -> "memoryview[float]":
    return memoryview(mmap.mmap(descriptor, mmap.PAGESIZE)).cast("d")


def _renewals(numbers: "memoryview[float]", member: int) -> "memoryview[float]":
    return numbers[_MEMBERS + 2 * member :][:2]


async def _keep_thread(task: _Task, numbers: "memoryview[float]") -> None:
    stopped = threading.Event()
    arguments = task, numbers, stopped.wait, lambda: True
    threading.Thread(target=_stand_by, args=arguments, name="decklog-stand-in", daemon=True).start()
    try:
        await asyncio.Future()
    finally:
        stopped.set()


async def _keep_process(task: _Task, descriptor: int) -> None:
    """It has a session of its own, so that Ctrl-C does not end it while the worker is still draining."""
    # nats-py would import aiohttp for WebSockets, which adds a quarter to the memory of this process.
    lean = "import sys; sys.modules['aiohttp'] = None"
    program = f"{lean}; import {__name__} as it; it.main({descriptor}, {os.getpid()})"
    command = [sys.executable, "-P", "-c", program]
    while True:
        with subprocess.Popen(  # noqa: ASYNC220 - the loop's own way forks, which is slow with a large cache
            command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[descriptor], start_new_session=True
        ) as process:
            try:
                assert process.stdin is not None
                with suppress(BrokenPipeError):
                    process.stdin.write(pickle.dumps(task))  # Not an argument, because it holds a password.
                while process.poll() is None:  # noqa: ASYNC110
                    await asyncio.sleep(_SUPERVISE_SECONDS)
            finally:
                process.kill()
        log.error("the stand-in for beats exited with status %s, and is started again", process.returncode)


def main(descriptor: int, worker_pid: int) -> None:
    """The stand-in's process. It ends with the worker's."""
    import psutil

    def ended(seconds: float) -> bool:
        # A child that the worker has forked may keep the pipe open.
        return bool(select.select([sys.stdin], [], [], seconds)[0]) or os.getppid() != worker_pid

    def awake() -> bool:
        paused = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
        return psutil.Process(worker_pid).status() not in paused

    with suppress(EOFError, psutil.NoSuchProcess):
        _stand_by(pickle.load(sys.stdin.buffer), _mapped(descriptor), ended, awake)


def _stand_by(
    task: _Task, numbers: "memoryview[float]", ended: Callable[[float], bool], awake: Callable[[], bool]
) -> None:
    """`ended` waits for up to so many seconds. There is a connection to NATS only while one is needed."""

    def needed() -> bool:
        now = time.monotonic()
        late = now - numbers[_DUE]
        return (
            late > LATE_SECONDS or now < numbers[_LATE_AT] + LEASE_SECONDS
        ) and late < task.patience_seconds

    def overdue() -> "dict[str, memoryview[float]]":
        now, members = time.monotonic(), {n: _renewals(numbers, at) for at, n in enumerate(task.members)}
        return {n: sent for n, sent in members.items() if _OVERDUE_SECONDS < now - max(sent) < LEASE_SECONDS}

    async def stand_in() -> None:
        bus = Bus(task.options, task.cluster, Health())
        try:
            while needed() and not ended(0):
                for member, renewals in overdue().items():
                    with suppress(BusError):
                        await _repeat(bus, member, renewals, awake)
                await asyncio.sleep(TICK_SECONDS / 2)
        finally:
            await bus.connection.close()

    numbers[_STARTED] = 1
    while not ended(in_step(TICK_SECONDS)):
        if needed() and overdue() and awake():
            asyncio.run(stand_in())


async def _repeat(bus: Bus, member: str, renewals: "memoryview[float]", awake: Callable[[], bool]) -> None:
    if (last := await bus.leases.last(member)) is not None and awake():
        (sequence, beat), sent = last, time.monotonic()
        if sent < max(renewals) + LEASE_SECONDS:
            await bus.leases.append(member, beat, follows=sequence)
            if time.monotonic() < max(renewals) + LEASE_SECONDS:  # A later acknowledgement revives nothing.
                renewals[1] = sent
