"""Reads, writes and watches the Leases of one name, in any namespace.

A Lease is created with PUT, like every other write here. RBAC can confine that to one name, which it
cannot do for a POST, and it confines lists and watches in the same way when they select by name.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from decklog.data.objects import parse_page
from decklog.data.streams.claims import LEASE
from decklog.errors import Unreachable
from decklog.kube.client import KubeClient, path_of, status_error
from decklog.loop.clock import LoopTimeout

_REQUEST_SECONDS = 5  # A request that hangs must leave time for another before a claim runs out.
_WATCH_SECONDS = 300
_REQUESTS_AT_A_TIME = 16
_RUN_BY, _PLACEHOLDER, _ASKED_BY, _OVERRULED_BY = _NOTES = (
    "decklog/run-by",
    "decklog/reserved",
    "decklog/asked-by",
    "decklog/overruled-by",
)


class Lease(msgspec.Struct, frozen=True):
    """One version of a Lease. With only a namespace, it stands for one that does not exist."""

    namespace: str
    holder: str = ""
    run_by: str = ""
    """The holder's user and host, for people."""
    acquired: str = ""
    renewed: str = ""
    seconds: int = 0
    is_placeholder: bool = False
    """Whether a cluster-wide holder keeps the namespace with it. It renews such a Lease only when asked."""
    asked_by: str = ""
    """Who wants to know whether the holder of a placeholder still runs."""
    overruled_by: str = ""
    """The cluster-wide holder that was there first, and has told this Lease's holder to stop."""
    metadata: dict[str, Any] = {}

    @property
    def version(self) -> tuple[str, str]:
        return self.metadata.get("uid", ""), self.metadata.get("resourceVersion", "")


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Leases:
    """Every failure is an ApiError. An empty namespace means all of them."""

    def __init__(self, kube: KubeClient, name: str) -> None:
        self.name = name
        self._kube = kube
        self._named = [("fieldSelector", f"metadata.name={name}")]
        self._slots = asyncio.Semaphore(_REQUESTS_AT_A_TIME)

    async def read(self, namespace: str) -> list[Lease]:
        page = parse_page(await self._request("GET", path_of(LEASE, namespace), self._named))
        return [_decode(bytes(body)) for body in page.items or ()]

    async def write(self, lease: Lease) -> Lease:
        """Raises Conflict if the Lease has changed, come or gone since it was read."""
        path, params = path_of(LEASE, lease.namespace, self.name), [("fieldManager", "decklog")]
        return _decode(await self._request("PUT", path, params, _encode(self.name, lease)))

    async def watch(self, namespace: str) -> AsyncGenerator[Lease, None]:
        """Those that exist and then each change, for some minutes. A deleted one comes as if it never was."""
        params = [*self._named, ("watch", "true"), ("timeoutSeconds", str(_WATCH_SECONDS))]
        stream = self._kube.lines(path_of(LEASE, namespace), params, silence_seconds=_WATCH_SECONDS + 10)
        async with aclosing(stream):
            async for lines in stream:
                for event in (msgspec.json.decode(line, type=_WatchEvent) for line in lines if line):
                    if event.type == "ERROR":
                        raise status_error(bytes(event.object))
                    lease = _decode(bytes(event.object))
                    yield Lease(lease.namespace) if event.type == "DELETED" else lease

    async def _request(
        self, method: str, path: str, params: Sequence[tuple[str, str]], body: bytes | None = None
    ) -> bytes:
        try:
            async with self._slots, LoopTimeout(_REQUEST_SECONDS):
                return await self._kube.request(method, path, params, body=body)
        except TimeoutError:
            raise Unreachable(f"the API server at {self._kube.server} does not answer: check it") from None


def _decode(body: bytes) -> Lease:
    found = msgspec.json.decode(body)
    metadata, spec = found["metadata"], found.get("spec", {})
    metadata.pop("managedFields", None)
    notes = metadata.get("annotations", {})
    return Lease(
        metadata["namespace"],
        spec.get("holderIdentity", ""),
        notes.get(_RUN_BY, ""),
        spec.get("acquireTime", ""),
        spec.get("renewTime", ""),
        spec.get("leaseDurationSeconds", 0),
        _PLACEHOLDER in notes,
        notes.get(_ASKED_BY, ""),
        notes.get(_OVERRULED_BY, ""),
        metadata,
    )


def _encode(name: str, lease: Lease) -> bytes:
    values = (lease.run_by, "true" if lease.is_placeholder else "", lease.asked_by, lease.overruled_by)
    notes = {key: value for key, value in lease.metadata.get("annotations", {}).items() if key not in _NOTES}
    notes |= {key: value for key, value in zip(_NOTES, values, strict=True) if value}
    spec = {
        "holderIdentity": lease.holder,
        "acquireTime": lease.acquired,
        "renewTime": lease.renewed,
        "leaseDurationSeconds": lease.seconds,
    }
    # No Lease has the version 1, so a creation that comes second is a conflict like any other.
    metadata = {"name": name, "resourceVersion": "1"} | lease.metadata | {"annotations": notes}
    given = {key: value for key, value in spec.items() if value}
    return msgspec.json.encode(
        {"apiVersion": LEASE.api_version, "kind": LEASE.kind, "metadata": metadata, "spec": given}
    )
