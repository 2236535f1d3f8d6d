"""Makes sure that no reconcile acts on a selector's silence.

The API server says nothing of the objects outside a selector, so the cache cannot tell one of those from one
that does not exist. `Context.get` cannot wait to ask, and returns None. The server is asked before the
reconcile changes anything or ends. If the object is there after all, the reconcile meets a Conflict, and in
the retry `get` raises the error that names the declaration to add.
"""

import asyncio
from contextlib import suppress

from decklog.data.filters import Filter, stranger_error
from decklog.data.objects import Key, Kind
from decklog.data.streams.records import Op
from decklog.engine.backend import Target
from decklog.engine.journal import Journal
from decklog.errors import Conflict, NotFound


class Absences:
    def __init__(self, journal: Journal) -> None:
        self.outside: dict[tuple[Kind, Key], Filter] = {}
        """What was taken for absent, and exists outside that filter."""
        self._journal = journal
        self._assumed: dict[tuple[Kind, Key], Filter] = {}
        self._asking = asyncio.Lock()

    def assume(self, kind: Kind, key: Key, filter: Filter) -> None:
        self._assumed[kind, key] = filter
        self._journal.before_change = self.confirm

    def withdraw(self, kind: Kind, key: Key) -> None:
        """The reconcile turns to the API server for this object by itself."""
        self._assumed.pop((kind, key), None)

    async def confirm(self) -> None:
        """Raises Conflict if an assumption was wrong, and ApiError if the server cannot be asked."""
        async with self._asking:
            while self._assumed:
                (kind, key), selector = next(iter(self._assumed.items()))
                with suppress(NotFound):
                    body = await self._journal.read(Op.FETCH, Target(kind, *key))
                    if not selector.selects(kind, body):  # Otherwise its event is on the way.
                        self.outside[kind, key] = selector
                self.withdraw(kind, key)
        for (kind, key), selector in self.outside.items():
            raise Conflict(str(stranger_error(kind, key, selector)), 409, "Conflict")
