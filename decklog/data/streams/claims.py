"""What the CLAIMS stream carries, and the names of Leases that workers and their RBAC must agree on."""

from collections.abc import Sequence

import msgspec

from decklog.data.objects import Kind

LEASE = Kind("coordination.k8s.io", "v1", "Lease", "leases")
LEASE_VERBS = ("create", "list", "update", "watch")

COMMON_NAMESPACE = "default"
"""It holds the claims that are not confined to namespaces, because every cluster has it for good."""


class Renewal(msgspec.Struct, frozen=True):
    """What the worker that renewed a claim tells the other workers of its installation."""

    scope: list[str]
    """The result of `lease_namespaces` for that worker."""
    places: list[str]
    """The namespaces that it found held."""
    beats: dict[str, int]
    """The number of each worker's last beat before it looked, which dates the renewal on that one's clock."""


def lease_name(controller: str) -> str:
    return f"decklog-{controller}"


def lease_namespaces(primary: Kind, watched: Sequence[str]) -> Sequence[str]:
    """Where an installation reads and writes the controller's Leases. No namespaces means all of them.

    Objects of a cluster-scoped kind are seen by every installation, whichever namespaces it watches.
    """
    return sorted(watched) if primary.namespaced else [COMMON_NAMESPACE]
