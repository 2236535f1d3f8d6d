"""The streams of one Kubernetes cluster. Several clusters can share a NATS under different names.

The streams are tied to their cluster: its identity is stored beside them, and a part that reaches another
cluster is refused. Otherwise a wrong kubeconfig would have workers write to one cluster what they had
worked out from another.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import msgspec

from decklog.bus.connection import BusError, Connection, NatsOptions, Rejected, persist
from decklog.bus.stream import WRONG_LAST_SEQUENCE, Stream, StreamState
from decklog.data.identity import merged, same_cluster, system_uid
from decklog.data.objects import digest
from decklog.data.streams.claims import Renewal
from decklog.data.streams.events import Batch, Feed
from decklog.data.streams.members import Beat
from decklog.data.streams.records import HistoryEntry
from decklog.data.streams.settlements import Settlement
from decklog.data.streams.wakes import Wake
from decklog.errors import DecklogError
from decklog.loop.chores import in_step
from decklog.service.health import Health

T = TypeVar("T")

log = logging.getLogger("decklog")

LEASE_LOG_SECONDS = 60
SMALLEST_LOG_BYTES = 16 * 2**20
"""To fit the storage that there is, EVENTS and HISTORY are made smaller than asked, down to this."""
_SECOND = 10**9
_CLUSTER_NAME = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")
_SET_UP_SECONDS = 10  # Long enough for a NATS cluster to elect a leader.
_TIE_SECONDS = 2
_WAKES_SECONDS = 60


def feed_subject(feed: Feed) -> str:
    """Group, kind, version and namespace, each as one token. The last also names the filter, if any."""
    kind, place = feed.kind, feed.namespace or "_all"
    if feed.filter:
        place += "_" + digest(msgspec.json.encode(feed.filter))
    tokens = (kind.group or "core", kind.plural, kind.version, place)
    return ".".join(re.sub(r"[^-\w]", "_", token, flags=re.ASCII) for token in tokens)


class _TiedStream(Stream[T]):
    """Awaits `check` before it uses a stream that is new to it: after a wipe, it may be another cluster's."""

    def __init__(self, check: Callable[[], Awaitable[None]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._check = check
        self._checked_epoch = ""
        self._checked_client: object = None

    async def state(self) -> StreamState:
        client = await self._connection.client()
        state = await super().state()
        if state.epoch != self._checked_epoch:
            self._checked_client = None
            await self._check()
        self._checked_epoch, self._checked_client = state.epoch, client
        return state

    async def _prepare(self) -> None:
        if await self._connection.client() is not self._checked_client:
            await self.state()


class Bus:
    def __init__(self, options: NatsOptions, cluster: str, health: Health) -> None:
        if not _CLUSTER_NAME.fullmatch(cluster):
            raise DecklogError(f"{cluster!r} cannot name a cluster: use up to 63 of a-z, 0-9 and dashes")
        self.cluster = cluster
        self.health = health
        self.connection = Connection(options)
        self._marks = ""
        # A full stream refuses new messages; by default it would drop ones that are not recorded yet.
        logs = {"discard": "new", "max_bytes": options.stream_bytes, "duplicate_window": 30 * _SECOND}
        leases = {"max_age": LEASE_LOG_SECONDS * _SECOND, "max_bytes": 2**25, "deny_purge": True}
        self.events: Stream[Batch] = self._stream("events", Batch, logs)
        self.history: Stream[list[HistoryEntry]] = self._stream("history", list[HistoryEntry], logs)
        self.leases: Stream[Beat] = self._stream("leases", Beat, leases)
        # Created by the first worker that has something to keep. When it is full, the oldest entries go.
        settled = {"max_msgs_per_subject": 1, "max_bytes": 2**26}
        self.settled: Stream[Settlement] = Stream(*self._layout("settled"), Settlement, settled)
        # Created by the first worker that claims a controller. `decklog.bus.roll` says what it holds.
        claims = {"max_msgs_per_subject": 1, "max_bytes": 2**22}
        self.claims: Stream[Renewal | str] = self._stream("claims", Renewal | str, claims)
        # Created by the first worker whose controller has a source. When it is full, the oldest keys go.
        wakes = {"max_age": _WAKES_SECONDS * _SECOND, "max_bytes": 2**24}
        self.wakes: Stream[Wake] = self._stream("wakes", Wake, wakes)
        self._identity: Stream[str] = Stream(*self._layout("identity"), str, {"max_bytes": 2**16})
        self._log_bytes = options.stream_bytes
        for stream in (
            self.events,
            self.history,
            self.leases,
            self.settled,
            self.claims,
            self.wakes,
            self._identity,
        ):
            stream.free_storage = self._halve_logs

    @classmethod
    @asynccontextmanager
    async def open(
        cls, options: NatsOptions, cluster: str, health: Health | None = None
    ) -> AsyncIterator["Bus"]:
        """Connect, and create the streams that are missing. An unreachable NATS raises at once."""
        if not options.url:
            raise DecklogError(
                "no NATS is named: set DECKLOG_NATS_URL, or use `decklog run`, which starts its own"
            )
        bus = cls(options, cluster, health or Health())
        try:
            await bus.connection.client()
            for stream in (bus.events, bus.history, bus.leases, bus._identity):
                await persist(stream.state, seconds=_SET_UP_SECONDS)
            yield bus
        finally:
            await bus.connection.close()

    async def resize_logs(self, max_bytes: int, *, may_grow: bool = True) -> None:
        """Set the size limit of EVENTS and of HISTORY. Nothing that they hold is lost."""
        self._log_bytes = max_bytes
        for stream in (self.events, self.history):
            await stream.resize(max_bytes, may_grow=may_grow)

    async def _halve_logs(self) -> bool:
        """NATS reserves a stream's whole limit. Smaller logs only bridge a shorter SQL outage."""
        if (half := self._log_bytes // 2) < SMALLEST_LOG_BYTES:
            return False
        log.warning("NATS has too little storage, so EVENTS and HISTORY get %d MiB each", half >> 20)
        await self.resize_logs(half, may_grow=False)
        return True

    async def cluster_uid(self) -> str | None:
        """The cluster's identity (see `decklog.data.identity`), once a watcher or worker has stored it."""
        tied = await self._identity.last("marks") or await self._identity.last("uid")
        return tied[1] if tied else None

    async def tie(self, identity: str, *, replacing: str | None = None) -> None:
        """Tie these streams, and any that replace them after a wipe, to a cluster. Refuse any other.

        `replacing` is an identity that they may be tied to now, and that is to be forgotten.
        """
        self._marks = identity
        await persist(lambda: self._tie(replacing), seconds=_SET_UP_SECONDS)

    async def keep_tied(self) -> None:
        """Restore the tie if its stream is deleted alone, or after the others: nothing else would notice."""
        while True:
            await asyncio.sleep(in_step(_TIE_SECONDS))
            with suppress(BusError):
                await self._tie()

    def check_cluster(self, identity: str) -> None:
        """Refuse a cluster other than the one that this process tied the streams to."""
        if self._marks:
            self._marks = self._joined(self._marks, identity)

    async def _tie(self, replacing: str | None = None) -> None:
        """The streams and this process each learn the marks that only the other knew."""
        while self._marks:
            tied = await self.cluster_uid()
            known = self._marks if tied is None or tied == replacing else self._joined(tied, self._marks)
            self._marks = known
            if known == tied:
                return
            state = await self._identity.state()
            try:
                if await self.cluster_uid() == tied:
                    follows = 0 if tied is None else None
                    await self._identity.append("marks", known, after=state.last, follows=follows)
                    if uid := system_uid(known):  # Parts of version 0.1 read only this.
                        await self._identity.append("uid", uid)
            except Rejected as refusal:
                if refusal.code != WRONG_LAST_SEQUENCE or await self.cluster_uid() == tied:
                    raise

    def _joined(self, tied: str, identity: str) -> str:
        if same := same_cluster(tied, identity):
            return merged(tied, identity)
        why, step = f"(kube-system uid {system_uid(tied)}, not {system_uid(identity)})", ""
        if same is None:
            why = "as far as these credentials can tell"
            step = "; if it is the same one, start once with the right to get the Namespace kube-system"
        raise DecklogError(
            f"the streams named {self.cluster!r} belong to another cluster {why}: "
            f"check the kubeconfig, or give this cluster its own --cluster name{step}"
        )

    def _stream(self, name: str, type: Any, config: dict[str, Any]) -> Stream[Any]:
        return _TiedStream(self._tie, *self._layout(name), type, config)

    def _layout(self, name: str) -> tuple[Connection, Health, str, str]:
        stream, prefix = f"DECKLOG_{self.cluster}_{name.upper()}", f"decklog.{self.cluster}.{name}"
        return self.connection, self.health, stream, prefix
