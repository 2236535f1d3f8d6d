"""One reconcile, from when its key leaves the queue until it ends: its right to write, and its waits."""

import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Protocol

from decklog.api.reconciling import ReconcileRun
from decklog.bus.membership import Membership
from decklog.data.objects import Key, Kind
from decklog.workers.cache.own_writes import Author
from decklog.workers.claims import Claim


class Scheduler(Protocol):
    """What a reconcile needs from the runner that started it."""

    def set_away(self, key: Key, away: bool) -> None: ...

    async def wait_fresh(self, key: Key, kinds: Collection[Kind]) -> None: ...


class RunningReconcile:
    """`author` is what `OwnWrites` knows this reconcile by. `retried` says that the key's last one failed."""

    def __init__(
        self,
        key: Key,
        author: Author,
        *,
        retried: bool,
        scheduler: Scheduler,
        membership: Membership,
        claim: Claim | None,
    ) -> None:
        self.id = secrets.token_hex(10)
        self.key = key
        self.author = author
        self.retried = retried
        self.began = self._admitted = time.monotonic()
        self.run: ReconcileRun | None = None
        self.revoked = ""
        """Why it may write no more, if it may not."""
        self._scheduler = scheduler
        self._membership = membership
        self._claim = claim
        self._remote_calls = 0

    def admit(self, *, exists: bool) -> bool:
        """Whether the reconciler may start: the worker still has the key, and the installation its claim.

        Nothing is written for an object that is gone, so that needs no claim.
        """
        self._admitted = time.monotonic()
        if self._claim is None or not exists:
            return self.has_key()
        return self._claim.ready and self.leased()

    def has_key(self) -> bool:
        """Whether no other worker of this installation can have taken the key over."""
        return not self.revoked and self._membership.valid

    def leased(self) -> bool:
        """Whether neither another worker nor another installation can have taken the key over."""
        claim = self._claim
        return self.has_key() and (claim is None or claim.permits(self.key.namespace, self._admitted))

    def revoke(self, reason: str) -> None:
        """Refuse all further writes, and cancel the reconciler."""
        self.revoked = reason
        if self.run is not None:
            self.run.interrupt(reason)

    async def wait_fresh(self, kinds: Collection[Kind]) -> None:
        await self._scheduler.wait_fresh(self.key, kinds)

    @contextmanager
    def away(self) -> Iterator[None]:
        """Surrounds a wait for a remote cluster, during which another key may run in this one's place."""
        self._remote_calls += 1
        self._scheduler.set_away(self.key, True)
        try:
            yield
        finally:
            self._remote_calls -= 1
            if not self._remote_calls:
                self._scheduler.set_away(self.key, False)
