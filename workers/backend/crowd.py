"""Bounds the requests that a worker's reconciles have under way side by side.

Each request takes a connection, which costs both ends a TLS handshake and memory, and a busy API server only
queues it. A reconcile's first request never waits, so one whose requests hang cannot stop the others.
"""

import asyncio
from collections import deque

AT_ONCE = 64


class Crowd:
    """Every `enter` that returns needs one `leave`. Reconciles are named by their ids."""

    def __init__(self, at_once: int = AT_ONCE) -> None:
        self._room = at_once
        """Negative when first requests alone are more than fit."""
        self._inside: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def enter(self, reconcile: str) -> None:
        """Returns when this reconcile may send one more request."""
        if self._room > 0 or reconcile not in self._inside:
            return self._count(reconcile, 1)
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(reconcile, deque()).append(turn)
        try:
            await turn
        except BaseException:
            if not turn.cancel() and not turn.cancelled():  # It had been let in already.
                self.leave(reconcile)
            raise

    def leave(self, reconcile: str) -> None:
        self._count(reconcile, -1)
        while reconcile in self._waiting and reconcile not in self._inside:
            self._let_in(reconcile)
        while self._waiting and self._room > 0:
            self._let_in(next(iter(self._waiting)))

    def _let_in(self, reconcile: str) -> None:
        """Its next request. One that has more waiting goes to the back of the line."""
        turns = self._waiting.pop(reconcile)
        if not (turn := turns.popleft()).cancelled():
            turn.set_result(None)
            self._count(reconcile, 1)
        if turns:
            self._waiting[reconcile] = turns

    def _count(self, reconcile: str, change: int) -> None:
        self._room -= change
        if inside := self._inside.pop(reconcile, 0) + change:
            self._inside[reconcile] = inside
