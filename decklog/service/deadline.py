"""Ends a process that does not stop when told to. Python can kill neither a task nor a thread."""

import atexit
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

log = logging.getLogger("decklog")

_LAST_WORDS_SECONDS = 2


class Deadline:
    """Once set, exits with status 2 unless its `with` block ends in time. `explain` says what holds it up.

    It has its own thread, since the event loop may be what is stuck.
    """

    def __init__(self, explain: Callable[[], str]) -> None:
        self._explain = explain
        self._moments = queue.SimpleQueue[float | None]()  # Safe to use in a signal handler.

    def __enter__(self) -> Self:
        threading.Thread(target=self._wait, name="decklog-deadline", daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._moments.put(None)

    def set(self, seconds: float) -> None:
        """The earliest one counts."""
        self._moments.put(time.monotonic() + seconds)

    def _wait(self) -> None:
        earliest = time.monotonic() + threading.TIMEOUT_MAX / 2
        with suppress(queue.Empty):
            while (moment := self._moments.get(timeout=max(earliest - time.monotonic(), 0))) is not None:
                earliest = min(earliest, moment)
            return
        last_words = threading.Thread(target=self._give_up, daemon=True)
        last_words.start()
        last_words.join(_LAST_WORDS_SECONDS)
        os._exit(2)

    def _give_up(self) -> None:
        log.error("the process did not stop in time, and exits anyway: %s", self._explain())
        atexit._run_exitfuncs()  # They end its child processes.
