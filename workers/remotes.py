"""Clients for other clusters, built from kubeconfigs that are stored in Secrets.

Whoever can write such a Secret must not be able to run a command here or read this machine's files,
so only inline credentials are accepted. No error quotes the kubeconfig.
"""

import hashlib
import ssl
import tempfile
from collections import OrderedDict
from typing import Any

import msgspec
import yaml
from yarl import URL

from decklog.errors import UnusableKubeconfig
from decklog.kube.client import KubeClient
from decklog.kube.credentials import Credentials

TIMEOUT_SECONDS = 20
_CLIENT_LIMIT = 512
_ANSWER_LIMIT = 2**27
_NOT_INLINE = (
    "exec",
    "auth-provider",
    "tokenFile",
    "client-certificate",
    "client-key",
    "certificate-authority",
)


class _Entry(msgspec.Struct):
    name: str
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="kebab"):
    clusters: list[_Entry]
    users: list[_Entry]
    contexts: list[_Entry]
    current_context: str = ""


class _Access(msgspec.Struct, rename="kebab"):
    server: str
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    token: str = ""
    client_certificate_data: bytes = b""
    client_key_data: bytes = b""


def _unusable(cause: str) -> UnusableKubeconfig:
    return UnusableKubeconfig(
        f"the kubeconfig in the Secret is unusable: {cause}", 400, UnusableKubeconfig.__name__
    )


def _only(entries: list[_Entry], name: str | None, section: str) -> dict[str, Any]:
    found = [entry for entry in entries if name in (None, entry.name)]
    if len(found) != 1:
        raise _unusable(f"it must name exactly one {section}")
    return getattr(found[0], section) or {}


def inline_credentials(kubeconfig: bytes) -> Credentials:
    try:
        file = msgspec.convert(yaml.safe_load(kubeconfig), _File)
        context = _only(file.contexts, file.current_context or None, "context")
        settings = _only(file.users, context.get("user", ""), "user")
        settings |= _only(file.clusters, context.get("cluster", ""), "cluster")
        if refused := [field for field in _NOT_INLINE if settings.get(field)]:
            raise _unusable(f"it uses {refused[0]}; put the credentials inline")
        access = msgspec.convert(settings, _Access)
        server = URL(access.server)
        if server.scheme != "https" or not server.host or server.user:
            raise _unusable("its server must be an https URL")
        if not (access.token or access.client_key_data):
            raise _unusable("it has no token and no client key")
        authorization = f"Bearer {access.token.strip()}" if access.token else ""
        return Credentials(str(server).rstrip("/"), _tls(access), authorization, access.tls_server_name)
    except (yaml.YAMLError, msgspec.ValidationError, ValueError, OSError, RecursionError):
        raise _unusable("it is malformed") from None


def _tls(access: _Access) -> ssl.SSLContext:
    tls = ssl.create_default_context(cadata=access.certificate_authority_data.decode() or None)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if access.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if access.client_key_data:
        with tempfile.NamedTemporaryFile() as pair:  # OpenSSL loads a key only from a path.
            pair.write(access.client_certificate_data + b"\n" + access.client_key_data)
            pair.flush()
            tls.load_cert_chain(pair.name, password="")
    return tls


class Remotes:
    """A client is kept for as long as its kubeconfig is among those most recently used."""

    def __init__(self) -> None:
        self._clients: OrderedDict[bytes, KubeClient] = OrderedDict()

    async def client(self, kubeconfig: bytes) -> KubeClient:
        name = hashlib.sha256(kubeconfig).digest()
        if (client := self._clients.get(name)) is None:
            credentials = inline_credentials(kubeconfig)
            client = KubeClient(
                lambda: credentials, timeout_seconds=TIMEOUT_SECONDS, answer_limit=_ANSWER_LIMIT
            )
            self._clients[name] = client
        self._clients.move_to_end(name)
        if len(self._clients) > _CLIENT_LIMIT:
            await self._clients.popitem(last=False)[1].close()
        return client

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()
