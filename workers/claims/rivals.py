"""What a worker has seen of other installations' Leases: whether their holders run, or are gone."""

import getpass
import math
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass

from decklog.kube.leases import Lease

_LONGEST_SECONDS = 300  # However long a Lease says that it lasts.
_TEXT_LIMIT = 200


def signature(cluster: str) -> str:
    """Who runs this process, as a rival will name it."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = str(os.getuid())
    return f"user {user} on host {socket.gethostname()} with --cluster {cluster}"


def holder_of(lease: Lease) -> str:
    """Who has the namespace, and since when. Whoever may write the Lease chose this text."""
    since = f", since {lease.acquired[:19].replace('T', ' ')} UTC" if lease.acquired else ""
    text = lease.overruled_by or f"{(lease.run_by or lease.holder)[:_TEXT_LIMIT]}{since}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: 2 * _TEXT_LIMIT])


@dataclass
class _Sighting:
    lease: Lease
    expires: float
    renewed: bool


class Rivals:
    """`default_seconds` is the duration of a Lease that names none."""

    def __init__(self, default_seconds: float) -> None:
        self._default_seconds = default_seconds
        self._seen: dict[str, _Sighting] = {}

    def see(self, lease: Lease, *, periods: int = 1) -> None:
        """This version has just been read. It expires if it stays for so many of its durations."""
        known = self._seen.get(lease.namespace)
        if known is not None and known.lease.version == lease.version:
            return
        seconds = periods * min(lease.seconds or self._default_seconds, _LONGEST_SECONDS)
        # A placeholder stays unchanged under a running holder too, until somebody asks.
        expires = math.inf if lease.is_placeholder and not lease.asked_by else time.monotonic() + seconds
        renewed = known is not None and known.lease.renewed != lease.renewed
        self._seen[lease.namespace] = _Sighting(lease, expires, renewed)

    def keep_only(self, namespaces: Iterable[str]) -> None:
        self._seen = {namespace: self._seen[namespace] for namespace in namespaces if namespace in self._seen}

    def was_renewed(self, lease: Lease) -> bool:
        return self._seen[lease.namespace].renewed

    def has_expired(self, lease: Lease) -> bool:
        seen = self._seen.get(lease.namespace)
        return seen is not None and seen.lease.version == lease.version and time.monotonic() > seen.expires

    def next_expiry(self) -> float:
        now = time.monotonic()
        return min((seen.expires for seen in self._seen.values() if seen.expires > now), default=math.inf)
