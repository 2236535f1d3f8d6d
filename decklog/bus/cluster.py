"""The streams of one Kubernetes cluster. Several clusters can share a NATS under different names."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from decklog.bus.connection import Connection, NatsOptions, Rejected, persist
from decklog.bus.stream import WRONG_LAST_SEQUENCE, Stream
from decklog.data.events import Batch, Feed
from decklog.data.members import Beat
from decklog.data.records import HistoryEntry
from decklog.errors import DecklogError
from decklog.service.health import Health

LEASE_LOG_SECONDS = 60
_SECOND = 10**9
_CLUSTER_NAME = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")
_SET_UP_SECONDS = 10  # Long enough for a NATS cluster to elect a leader.


def feed_subject(feed: Feed) -> str:
    """Group, kind, version and namespace, each as one token."""
    kind = feed.kind
    tokens = (kind.group or "core", kind.plural, kind.version, feed.namespace or "_all")
    return ".".join(re.sub(r"[^-\w]", "_", token, flags=re.ASCII) for token in tokens)


class Bus:
    def __init__(self, options: NatsOptions, cluster: str, health: Health) -> None:
        if not _CLUSTER_NAME.fullmatch(cluster):
            raise DecklogError(f"{cluster!r} cannot name a cluster: use up to 63 of a-z, 0-9 and dashes")
        self.cluster = cluster
        self.health = health
        self.connection = Connection(options)
        # A full stream refuses new messages; by default it would drop ones that are not recorded yet.
        log = {"discard": "new", "max_bytes": options.stream_bytes, "duplicate_window": 30 * _SECOND}
        leases = {"max_age": LEASE_LOG_SECONDS * _SECOND, "max_bytes": 2**25, "deny_purge": True}
        self.events: Stream[Batch] = self._stream("events", Batch, log)
        self.history: Stream[list[HistoryEntry]] = self._stream("history", list[HistoryEntry], log)
        self.leases: Stream[Beat] = self._stream("leases", Beat, leases)
        self._identity: Stream[str] = self._stream("identity", str, {"max_bytes": 2**16})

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

    async def cluster_uid(self) -> str | None:
        """The uid of the cluster's kube-system Namespace, once a watcher or worker has pinned it."""
        pinned = await self._identity.last("uid")
        return pinned[1] if pinned else None

    async def pin(self, uid: str) -> None:
        """Tie these streams to a cluster, and refuse any other."""
        await persist(lambda: self._pin(uid), seconds=_SET_UP_SECONDS)

    async def _pin(self, uid: str) -> None:
        try:
            await self._identity.append("uid", uid, first=True)
        except Rejected as refusal:
            if refusal.code != WRONG_LAST_SEQUENCE:
                raise
            if (pinned := await self.cluster_uid()) != uid:
                raise DecklogError(
                    f"the streams named {self.cluster!r} belong to another cluster (kube-system uid "
                    f"{pinned}, not {uid}): check the kubeconfig, or give this cluster its own --cluster name"
                ) from None

    def _stream(self, name: str, type: Any, config: dict[str, Any]) -> Stream[Any]:
        stream, prefix = f"DECKLOG_{self.cluster}_{name.upper()}", f"decklog.{self.cluster}.{name}"
        return Stream(self.connection, self.health, stream, prefix, type, config)
