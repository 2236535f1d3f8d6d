"""Requests to an API server. Every failure is an ApiError."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from decklog.data.objects import Item, Kind
from decklog.errors import ApiError, DecklogError, Interrupted, Unreachable, api_error
from decklog.kube.credentials import Credentials

log = logging.getLogger("decklog")

JSON = "application/json"
RBAC_ADVICE = ": grant the RBAC that `decklog manifests` prints"
Params = Iterable[tuple[str, str]]

_BUSY_RETRIES = 4
_RELOAD_SECONDS = 600  # Token files are rotated before they expire, without a word.
_RELOAD_PAUSE_SECONDS = 1  # So that a refused token does not run a credential plugin for each request.
_ANSWER_LIMIT = 2**30
NAMESPACE = Kind("", "v1", "Namespace", "namespaces", namespaced=False)


@lru_cache(maxsize=1024)
def _quoted(part: str) -> str:
    return quote(part, safe=":")


_query = lru_cache(maxsize=256)(urlencode)


def path_of(kind: Kind, namespace: str = "", name: str = "", subresource: str = "") -> str:
    parts = ["apis", kind.group, kind.version] if kind.group else ["api", kind.version]
    parts += ["namespaces", namespace] if namespace else []
    parts += filter(None, (kind.plural, name, subresource))
    if any(part in (".", "..") or "/" in part or "%" in part for part in parts):
        # The server decodes a path before it routes it, so quoting would not keep these as text.
        raise api_error(f"no {kind.kind} can be called {name!r} in {namespace!r}", 404, "NotFound")
    return "/" + "/".join(map(_quoted, parts))


class _Status(msgspec.Struct):
    message: str = ""
    reason: str = ""
    code: int = 0


def status_error(body: bytes, code: int = 0) -> ApiError:
    """The error for a Status object, or for whatever else a proxy answered with."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except msgspec.DecodeError:
        status = _Status(" ".join(body[:200].decode(errors="replace").split()))
    code = code or status.code
    message = status.message or f"HTTP {code}"
    if code == 401:
        message = f"the API server refused the credentials ({message}): check the kubeconfig"
    elif code == 403 and re.search(r'cannot \w+ resource "', message):
        message += RBAC_ADVICE
    return api_error(message, code, status.reason)


class _GuardedBody(aiohttp.Payload):
    """Checks at the last moment: waiting for a connection can outlast a lease."""

    _autoclose = True

    def __init__(self, body: bytes, content_type: str, allowed: Callable[[], bool]) -> None:
        super().__init__(body, content_type=content_type)
        self._size = len(body)
        self._allowed = allowed
        self.refused = False

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return bytes(self._value).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        if not self._allowed():
            self.refused = True
            raise OSError("not sent")
        await writer.write(self._value)


class KubeClient:
    """`load` gives credentials. It is called again, in a thread, when they expire or are refused."""

    def __init__(
        self,
        load: Callable[[], Credentials],
        *,
        timeout_seconds: float = 60,
        answer_limit: int = _ANSWER_LIMIT,
    ) -> None:
        self._load = load
        self._credentials = load()
        self._loaded = time.time()
        self._loading = asyncio.Lock()
        self._timeout = aiohttp.ClientTimeout(total=timeout_seconds, connect=min(timeout_seconds, 10))
        self._answer_limit = answer_limit
        self.on_answer: Callable[[str, int], None] = lambda method, code: None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            headers={"User-Agent": "decklog"},
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
            read_bufsize=2**19,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @property
    def server(self) -> str:
        return str(URL(self._credentials.server).with_user(None))

    async def close(self) -> None:
        await self._session.close()

    async def cluster_uid(self) -> str:
        """The uid of kube-system, which lasts as long as the cluster."""
        try:
            return Item.of(await self.request("GET", path_of(NAMESPACE, name="kube-system"))).uid
        except msgspec.DecodeError:
            raise DecklogError(
                f"{self.server} is not a Kubernetes API server: check the kubeconfig"
            ) from None

    async def request(
        self,
        method: str,
        path: str,
        params: Params = (),
        *,
        body: bytes | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        allowed: Callable[[], bool] = lambda: True,
        audit_id: str = "",
    ) -> bytes:
        """The answer's body. If `allowed()` is false when the body is about to go, raises Interrupted.

        The server's audit log shows `audit_id` as the request's auditID.
        """
        headers = {"Accept": accept} | ({"Audit-ID": audit_id} if audit_id else {})
        payload = None if body is None else _GuardedBody(body, content_type, allowed)
        try:
            async with self._open(method, path, params, headers, self._timeout, payload) as response:
                return (await self._read(response)).rstrip(b"\n")
        except Unreachable:
            if payload is not None and payload.refused:
                raise Interrupted("the lease ran out before the write was sent") from None
            raise

    async def lines(
        self, path: str, params: Params, *, silence_seconds: float
    ) -> AsyncGenerator[list[bytes], None]:
        """The lines of a streamed answer, as many at a time as have arrived."""
        timeout = aiohttp.ClientTimeout(connect=10, sock_read=silence_seconds)
        async with self._open("GET", path, params, {"Accept": JSON}, timeout, None) as response:
            unfinished: list[bytes] = []
            async for chunk in response.content.iter_any():
                *whole, rest = chunk.split(b"\n")
                if whole:
                    whole[0], unfinished = b"".join([*unfinished, whole[0]]), []
                    yield whole
                unfinished.append(rest)

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        chunks, size = [], 0
        while chunk := await response.content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > self._answer_limit:
                raise ApiError(f"{self.server} sent over {self._answer_limit} bytes: ask for less", 413)
        return b"".join(chunks)

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        params: Params,
        headers: dict[str, str],
        timeout: aiohttp.ClientTimeout,
        data: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Retries only what the server has said that it did not carry out: 401 and 429."""
        query = _query(tuple(params))
        if time.time() > min(
            self._loaded + _RELOAD_SECONDS, (self._credentials.expires or float("inf")) - 10
        ):
            await self._reload()
        try:
            for attempt in range(_BUSY_RETRIES + 1):
                used = self._credentials
                async with self._session.request(
                    method,
                    URL(f"{used.server}{path}{'?' if query else ''}{query}", encoded=True),
                    data=data,
                    headers=headers | ({"Authorization": used.authorization} if used.authorization else {}),
                    ssl=used.tls,
                    server_hostname=used.server_name,
                    proxy=used.proxy,
                    timeout=timeout,
                    allow_redirects=False,
                ) as response:
                    self.on_answer(method, response.status)
                    if response.status < 300:
                        yield response
                        return
                    error = status_error(await self._read(response), response.status)
                    pause = response.headers.get("Retry-After", "")
                if error.code == 401 and attempt == 0:
                    await self._reload()
                elif error.code == 429 and attempt < _BUSY_RETRIES:
                    await asyncio.sleep(min(int(pause) if pause.isdecimal() else 1, 10))
                else:
                    raise error
        except (aiohttp.ClientError, OSError) as failure:
            self.on_answer(method, 0)
            cause = str(getattr(failure, "os_error", failure)) or "timed out"
            raise Unreachable(
                f"cannot reach the API server at {self.server} ({cause}): check the kubeconfig"
            ) from None

    async def _reload(self) -> None:
        async with self._loading:
            if time.time() > self._loaded + _RELOAD_PAUSE_SECONDS:
                try:
                    loaded = await asyncio.to_thread(self._load)
                    if loaded.server == self._credentials.server:
                        self._credentials = loaded
                    else:  # As after `kubectl config use-context`.
                        log.warning("the kubeconfig names another server now: staying with %s", self.server)
                except DecklogError as error:
                    raise ApiError(str(error), 401, "Unauthorized") from None
                finally:
                    self._loaded = time.time()
