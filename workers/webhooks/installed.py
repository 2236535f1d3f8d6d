"""Keeps the webhooks of a deployment callable. Every worker does the same, and none is a leader.

`decklog manifests` prints an empty Secret, and configurations with neither a path nor a CA bundle, so that
applying them again undoes nothing. The workers share a certificate and a key for tokens through the Secret,
and fill in the rest. Each write has a precondition, so of two workers that act at once, one wins and the
other takes its result.

A new certificate is trusted before it is served: it joins the bundles beside its predecessor, which stays in
use until every bundle has had the new one for a while.
"""

import asyncio
import base64
import copy
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from decklog.admission.configurations import (
    CONFIGURATIONS,
    CRD,
    PORT,
    SECRET,
    SERVED_BY,
    Address,
    entry_name,
    roles_of,
)
from decklog.api.controller import Controller
from decklog.data.streams.admissions import Role
from decklog.errors import Conflict, DecklogError
from decklog.kube.client import KubeClient
from decklog.service.hosts import Network
from decklog.workers.webhooks.certificates import Certificate, extended
from decklog.workers.webhooks.server import Server
from decklog.workers.webhooks.tokens import FIXED, GRACE_SECONDS, Issue, Tokens
from decklog.workers.webhooks.watching import Data, Watched

TOKEN_SECONDS = 900
"""How often the token in a configuration is replaced. A start or a late answer has it replaced sooner."""

_APPLY = "apply the output of `decklog manifests`"
_TOKEN_KEY = "token.key"
_SLOTS = (("tls.crt", "tls.key"), ("previous.crt", "previous.key"))


@dataclass(frozen=True, kw_only=True)
class Installed:
    """How a worker serves the webhooks that `decklog manifests` printed."""

    address: Address
    host: str = "127.0.0.1"
    port: int = PORT
    certificates: Path | None = None
    """A folder with the user's own certificate."""
    client_ca: Path | None = None
    callers: tuple[Network, ...] = ()
    """Where the API server's calls come from. If there are none, any address may call."""
    drain_seconds: float = 5
    """A stopping worker goes on answering for this long, while the cluster takes it out of the Service."""
    settle_seconds: float = 10
    """How long API servers get to learn of a new certificate."""
    check_seconds: float = 30
    """How often files and ages are looked at. Objects are watched."""
    now: Callable[[], float] = time.time


class Keeper:
    """A `shadow` leaves conversions to the installation that it runs beside."""

    def __init__(
        self,
        options: Installed,
        controllers: Sequence[Controller[Any, Any]],
        kube: KubeClient,
        server: Server,
        tokens: Tokens,
        report: Callable[[str], None],
        *,
        shadow: bool,
    ) -> None:
        address = options.address
        self._options = options
        self._server = server
        self._tokens = tokens
        self._report = report
        self._secret = Watched(kube, SECRET, address.name, address.namespace)
        crds = dict.fromkeys(str(versions.kind) for each in controllers for versions in each.converted)
        self._targets = [
            *(
                (role, Watched(kube, CONFIGURATIONS[role], address.configuration))
                for role in roles_of(controllers)
            ),
            *((Role.CONVERT, Watched(kube, CRD, name)) for name in crds if not shadow),
        ]
        self._declared = {
            entry_name(each.name, webhook): webhook.role
            for each in controllers
            for webhook in each.webhooks.values()
        }
        self._shared: dict[str, str] = {}  # The Secret's data, as it was last read.
        self._certificates: list[Certificate] = []  # The newest first.
        self._trusted_since: tuple[Certificate, float] | None = None
        self._started = False

    async def start(self) -> None:
        """Returns once requests are answered."""
        await self._keep()
        self._started = True

    async def run(self) -> None:
        changed = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for watched in (self._secret, *(target for _, target in self._targets)):
                group.create_task(watched.keep_watching(changed))
            while True:
                options, waiting = self._options, self._server.certificate != self._certificates[0]
                with suppress(TimeoutError):
                    async with asyncio.timeout(options.settle_seconds if waiting else options.check_seconds):
                        await changed.wait()
                changed.clear()
                try:
                    await self._keep()
                except DecklogError as error:
                    self._report(str(error))

    async def drain(self) -> None:
        self._server.drain()
        await asyncio.sleep(self._options.drain_seconds)

    async def stop(self) -> None:
        """The configurations stay, for the other workers."""

    async def _keep(self) -> None:
        while True:
            with suppress(Conflict):
                return await self._try_keeping()

    async def _try_keeping(self) -> None:
        found = [(role, target, await target.read()) for role, target in self._targets]
        clients = [client for role, _, obj in found for _, client in self._clients(role, obj)]
        address = self._options.address
        hosts = {f"{address.name}.{address.namespace}.svc", *(_host(client) for client in clients)} - {""}
        await self._share(hosts)
        if self._server.certificate is None:
            await self._server.present(self._choose(hosts, trusted=False))
        problems = []
        for role, target, obj in found:
            if obj is None or not (named := dict(self._clients(role, obj))):
                problems.append(f"{target.ref} does not exist or does not name {address}: {_APPLY}")
                continue
            await self._fill_in(role, target, obj)
            if absent := [name for name, its in self._declared.items() if its is role and name not in named]:
                problems.append(f"{target.ref} lacks {', '.join(absent)}, which is never called: {_APPLY}")
        await self._server.present(self._choose(hosts, trusted=True))
        served = self._server.certificate
        if served is not None and served.expires < self._options.now():
            problems.append("their certificate has expired: renew the one in --webhook-certs")
        self._report("; ".join(problems))

    async def _share(self, hosts: set[str]) -> None:
        """Take the key and the certificates from the Secret, once it has what it should."""
        if (secret := await self._secret.read()) is None:
            raise DecklogError(f"{self._secret.ref} does not exist: {_APPLY}")
        stored: dict[str, str] = secret.get("data") or {}
        data = dict(stored or self._shared)  # One that was emptied gets back what the workers are using.
        data[_TOKEN_KEY] = data.get(_TOKEN_KEY) or _base64(secrets.token_bytes(32))
        now, folder = self._options.now(), self._options.certificates
        if folder is not None:
            supplied = Certificate.read(folder)
            certificates = list(dict.fromkeys([supplied, *self._certificates]))[:2]
        else:
            certificates = [each for each in _stored_certificates(data) if each.expires > now]
            if not certificates or certificates[0].is_due(now) or not certificates[0].names(hosts):
                certificates = [Certificate.make(hosts, now), *certificates[:1]]
                for (chain, key), each in zip(_SLOTS, certificates, strict=False):
                    data |= {chain: _base64(each.chain), key: _base64(each.key)}
        if data != stored:
            await self._secret.patch(secret, {"data": data})
        self._shared, self._certificates = data, certificates
        self._tokens.use_key(base64.b64decode(data[_TOKEN_KEY]))

    def _choose(self, hosts: set[str], *, trusted: bool) -> Certificate:
        """The one to serve. `trusted` says that every bundle has the newest by now."""
        newest, *older = self._certificates
        if trusted and (self._trusted_since is None or self._trusted_since[0] != newest):
            self._trusted_since = newest, time.monotonic()
        since = self._trusted_since[1] if self._trusted_since and trusted else time.monotonic()
        if not older or time.monotonic() >= since + self._options.settle_seconds:
            return newest
        still_good = self._options.certificates is not None or older[0].names(hosts)
        return older[0] if still_good and older[0].authority != newest.authority else newest

    def _clients(self, role: Role, obj: Data | None) -> list[tuple[str, Data]]:
        """The name and `clientConfig` of each webhook in the object that leads to this installation."""
        if obj is None:
            return []
        if role is Role.CONVERT:
            client = obj["spec"].get("conversion", {}).get("webhook", {}).get("clientConfig", {})
            named = [(obj["metadata"]["name"], client)]
        else:
            named = [(entry["name"], entry["clientConfig"]) for entry in obj.get("webhooks") or ()]
        notes, address = obj["metadata"].get("annotations", {}), self._options.address
        return [
            (name, client)
            for name, client in named
            if ((service := client.get("service", {})) and (service["namespace"], service["name"]) == address)
            or ("url" in client and notes.get(SERVED_BY) == str(address))
        ]

    async def _fill_in(self, role: Role, target: Watched, obj: Data) -> None:
        wanted = copy.deepcopy(obj)
        clients = self._clients(role, wanted)
        issue = FIXED if role is Role.CONVERT else self._issue(role, [client for _, client in clients])
        for name, client in clients:
            path = self._tokens.path(role, name, issue)
            if "service" in client:
                client["service"]["path"] = path
            else:
                client["url"] = urlsplit(client["url"])._replace(path=path).geturl()
            if bundle := self._bundle(base64.b64decode(client.get("caBundle", ""))):
                client["caBundle"] = _base64(bundle)
        if wanted != obj:
            converting = role is Role.CONVERT
            changes = {"spec": {"conversion": wanted["spec"]["conversion"]}} if converting else wanted
            await target.patch(obj, changes if converting else {"webhooks": wanted["webhooks"]})
        self._tokens.observe(role, issue)

    def _issue(self, role: Role, clients: list[Data]) -> Issue:
        """The token that a configuration should have."""
        paths = (
            client["service"].get("path", "") if "service" in client else client["url"] for client in clients
        )
        current = max(
            filter(None, (self._tokens.issue_of(role, p.rpartition("/")[2]) for p in paths)), default=None
        )
        if current is None:
            return self._tokens.successor(None)
        self._tokens.observe(role, current)
        # A worker that starts may be ending an outage, in which the token was shown to users.
        is_shown = not self._started or self._tokens.may_be_shown(role, current)
        lifetime = GRACE_SECONDS if is_shown else TOKEN_SECONDS
        return self._tokens.successor(current) if self._options.now() > current.at + lifetime else current

    def _bundle(self, present: bytes) -> bytes:
        if self._options.certificates is None:
            return b"".join(each.authority for each in self._certificates)
        # Each worker sees the user's new files at another time, so none may drop what another has added.
        newest = self._certificates[0]
        return (
            present
            if newest.is_trusted_by(present)
            else extended(present, newest.authority, self._options.now())
        )


def _stored_certificates(data: dict[str, str]) -> list[Certificate]:
    pairs = ([base64.b64decode(data.get(name, "")) for name in slot] for slot in _SLOTS)
    found = [Certificate(chain, key, chain) for chain, key in pairs if chain]
    return [each for each in found if each.is_usable]


def _host(client: Data) -> str:
    return urlsplit(client.get("url", "")).hostname or ""


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
