"""Credentials from a kubeconfig that someone else wrote.

Its author must not be able to run a command here or read this machine's files, so only inline
credentials are accepted. No error quotes the kubeconfig.
"""

import base64
import re
import ssl
import tempfile
from typing import Any, TypeVar

import msgspec
import yaml
from yarl import URL

from decklog.errors import UnusableKubeconfig
from decklog.kube.credentials import Credentials, Route

T = TypeVar("T")

_SIZE_LIMIT = 2**18  # Room for a large CA bundle. Parsing YAML takes seconds for each megabyte.
_NOT_INLINE = (
    "exec",
    "auth-provider",
    "tokenFile",
    "client-certificate",
    "client-key",
    "certificate-authority",
)
# Ignoring these would act with other rights than the author meant.
_UNSUPPORTED = ("as", "as-uid", "as-groups", "as-user-extra", "username", "password")
_TOKEN = re.compile(r"[!-~]*")


class _Entry(msgspec.Struct):
    name: str = ""
    cluster: dict[str, Any] = {}
    user: dict[str, Any] = {}
    context: dict[str, Any] = {}


class _File(msgspec.Struct, rename="kebab"):
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None
    contexts: list[_Entry] | None = None
    current_context: str | None = None


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""


class _Cluster(msgspec.Struct, rename="kebab"):
    server: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _User(msgspec.Struct, rename="kebab"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


def inline_credentials(kubeconfig: bytes) -> Credentials:
    """Raises UnusableKubeconfig. It can block for a moment."""
    if len(kubeconfig) > _SIZE_LIMIT:
        raise _unusable(f"it is over {_SIZE_LIMIT // 1024} KiB; keep only one cluster in it")
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(kubeconfig)):
            raise _unusable("it has YAML aliases; write them out")  # Nested merges grow exponentially.
        file = msgspec.convert(yaml.safe_load(kubeconfig), _File)
        context = _only(file.contexts, file.current_context or None, "context", _Context)
        cluster = _only(file.clusters, context.cluster, "cluster", _Cluster)
        user = _only(file.users, context.user, "user", _User)
        return _credentials(cluster, user)
    except (yaml.YAMLError, msgspec.ValidationError, ValueError, RecursionError, ssl.SSLError):
        raise _unusable("it is malformed; check it with `kubectl config view`") from None


def _unusable(cause: str) -> UnusableKubeconfig:
    message = f"the kubeconfig in the Secret is unusable: {cause}"
    return UnusableKubeconfig(message, 400, UnusableKubeconfig.__name__)


def _only(entries: list[_Entry] | None, name: str | None, section: str, model: type[T]) -> T:
    found = [getattr(entry, section) for entry in entries or () if name in (None, entry.name)]
    if len(found) != 1:
        raise _unusable(f"it must name exactly one {section}")
    fields = {field: value for field, value in found[0].items() if value not in (None, "", [])}
    if refused := [field for field in _NOT_INLINE if field in fields]:
        raise _unusable(f"it uses {refused[0]}; put the credentials inline")
    if refused := [field for field in _UNSUPPORTED if fields.get(field)]:
        raise _unusable(f"it sets `{refused[0]}`; give only a token or a client certificate")
    return msgspec.convert(fields, model)


def _credentials(cluster: _Cluster, user: _User) -> Credentials:
    server = URL(cluster.server.strip())
    if server.scheme != "https" or not server.host or server.user or server.query_string or server.fragment:
        raise _unusable("its server must be a plain https URL")
    if cluster.proxy_url and URL(cluster.proxy_url).scheme not in ("http", "https"):
        raise _unusable("its proxy-url must be an http or https URL")
    if cluster.insecure_skip_tls_verify and cluster.certificate_authority_data:
        raise _unusable("it has both a CA and insecure-skip-tls-verify; keep one")
    if not _TOKEN.fullmatch(token := user.token.strip()):
        raise _unusable("its token has a space or a character outside ASCII")
    if not (token or user.client_key_data):
        raise _unusable("it has no token and no client key")
    route = Route(
        str(server).rstrip("/"),
        _pem(cluster.certificate_authority_data),
        _pem(user.client_certificate_data) if user.client_key_data else b"",
        _pem(user.client_key_data),
        not cluster.insecure_skip_tls_verify,
        cluster.tls_server_name,
        str(URL(cluster.proxy_url)) if cluster.proxy_url else None,  # As it was checked.
    )
    _check_certificates(route)
    return Credentials(route, f"Bearer {token}" if token else "")


def _pem(data: str) -> bytes:
    """`base64` wraps its lines, and kubectl takes that."""
    return base64.b64decode("".join(data.split()), validate=True)


def _check_certificates(route: Route) -> None:
    """Otherwise a malformed one would look like a cluster that cannot be reached."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if route.authorities:
        tls.load_verify_locations(cadata=route.authorities.decode("ascii", errors="ignore"))
    if route.key:
        with tempfile.NamedTemporaryFile() as pair:  # Python loads a key only from a path.
            pair.write(route.certificate + b"\n" + route.key)
            pair.flush()
            tls.load_cert_chain(pair.name, password="")
