"""Requests to an API server. Every failure is an ApiError."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import lru_cache
from typing import Self
from urllib.parse import quote, urlencode

import msgspec
from yarl import URL

from decklog.data.objects import Kind
from decklog.errors import ApiError, Interrupted, Unreachable, api_error
from decklog.kube.auth.login import Login
from decklog.kube.route import Credentials, Route
from decklog.kube.transport import Answer, NoAnswer, NotSent, TooLarge, Transport

JSON = "application/json"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
RBAC_ADVICE = ": grant the RBAC that `decklog manifests` prints"
Params = Iterable[tuple[str, str]]

GONE, TOO_LARGE, TOO_MANY_REQUESTS = 410, 413, 429

_BUSY_RETRIES = 4
_LONGEST_RETRY_AFTER_SECONDS = 300  # A longer wait is taken for a proxy's mistake.
_RELOAD_SECONDS = 60  # Token files are rotated before they expire, without a word.
_RELOAD_PAUSE_SECONDS = 1  # So that a refused token does not run a credential plugin for each request.
_ANSWER_LIMIT = 2**30
NAMESPACE = Kind("", "v1", "Namespace", "namespaces", namespaced=False)


@lru_cache(maxsize=1024)
def _quoted(part: str) -> str:
    """A slash stands for what cannot be a part of a path."""
    return "/" if part in (".", "..") or "/" in part or "%" in part else quote(part, safe=":")


_query = lru_cache(maxsize=256)(urlencode)


def _target(path: str, params: Params) -> str:
    return f"{path}?{query}" if (query := _query(tuple(params))) else path


def path_of(kind: Kind, namespace: str = "", name: str = "", subresource: str = "") -> str:
    parts = ["apis", kind.group, kind.version] if kind.group else ["api", kind.version]
    parts += ["namespaces", namespace] if namespace else []
    parts += filter(None, (kind.plural, name, subresource))
    quoted = list(map(_quoted, parts))
    if "/" in quoted:
        # The server decodes a path before it routes it, so quoting would not keep these as text.
        raise api_error(f"no {kind.kind} can be called {name!r} in {namespace!r}", 404, "NotFound")
    return "/" + "/".join(quoted)


class _Details(msgspec.Struct, rename="camel"):
    retry_after_seconds: int = 0


class _Status(msgspec.Struct):
    message: str = ""
    reason: str = ""
    code: int = 0
    details: _Details | None = None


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
    error = api_error(message, code, status.reason)
    if status.details:
        error.retry_after_seconds = min(status.details.retry_after_seconds, _LONGEST_RETRY_AFTER_SECONDS)
    return error


def _identity(credentials: Credentials) -> list[bytes]:
    """The headers that say who is asking. libcurl sends an empty one only if it ends in a semicolon."""
    headers = [f"Authorization: {credentials.authorization}".encode()] if credentials.authorization else []
    for name, value in credentials.impersonation:
        headers.append((f"{name}: {value}" if value.strip() else f"{name};").encode())
    return headers


class KubeClient:
    """`load` gives credentials. It runs in a thread, and again when they grow old or are refused.

    `async with` waits for the first ones, however long a login takes. A request waits only a few seconds,
    and then fails with the cause; `on_answer` hears of that as code 0.
    """

    def __init__(
        self,
        load: Callable[[], Credentials],
        *,
        timeout_seconds: float = 60,
        answer_limit: int = _ANSWER_LIMIT,
    ) -> None:
        self._login = Login(load, reload_seconds=_RELOAD_SECONDS, pause_seconds=_RELOAD_PAUSE_SECONDS)
        self._answer_limit = answer_limit
        self._transport = Transport(timeout_seconds=timeout_seconds, answer_limit=answer_limit)
        self.on_answer: Callable[[str, int], None] = lambda method, code: None

    async def __aenter__(self) -> Self:
        try:
            await self._login.wait_loaded()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @property
    def server(self) -> str:
        """Empty until credentials have been loaded."""
        credentials = self._login.current
        return str(URL(credentials.route.server).with_user(None)) if credentials else ""

    @property
    def authorities(self) -> bytes:
        """The certificates, in PEM, that the server's is checked against. Empty for the system's, or none."""
        return self._login.current.route.authorities if self._login.current else b""

    def for_another_loop(self) -> "KubeClient":
        """A client with no connection in common, which borrows this one's credentials and loads none."""
        credentials = self._login.current
        assert credentials is not None
        return KubeClient(lambda: credentials)

    async def close(self) -> None:
        await self._transport.close()
        await self._login.close()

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
        headers = [f"Accept: {accept}".encode()]
        if body is not None:
            headers.append(f"Content-Type: {content_type}".encode())
        if audit_id:
            headers.append(f"Audit-ID: {audit_id}".encode())
        target = _target(path, params)

        def send(route: Route, identity: list[bytes]) -> Awaitable[Answer]:
            return self._transport.send(route, method, target, headers + identity, body, allowed)

        return (await self._exchange(method, send, self._answer_limit, retry_busy=True)).rstrip(b"\n")

    async def page(
        self, path: str, params: Params, *, accept: str = JSON, most_bytes: int | None = None
    ) -> bytes:
        """One page of a list, which travels in gzip. The caller decides when to ask again after a 429.

        A page of more than `most_bytes` is broken off, with the code TOO_LARGE.
        """
        target, limit = _target(path, params), most_bytes or self._answer_limit

        def send(route: Route, identity: list[bytes]) -> Awaitable[Answer]:
            headers = [f"Accept: {accept}".encode(), *identity]
            return self._transport.send(route, "GET", target, headers, None, lambda: True, limit)

        return await self._exchange("GET", send, limit, retry_busy=False)

    async def _exchange(
        self,
        method: str,
        send: Callable[[Route, list[bytes]], Awaitable[Answer]],
        limit: int,
        *,
        retry_busy: bool,
    ) -> bytes:
        attempt = 0
        while True:
            credentials = await self._credentials(method)
            try:
                answer = await send(credentials.route, _identity(credentials))
            except NoAnswer as failure:
                raise self._unreachable(method, failure) from None
            except NotSent:
                raise Interrupted("the lease ran out before the write was sent") from None
            except TooLarge:
                raise ApiError(f"{self.server} sent over {limit} bytes: ask for less", TOO_LARGE) from None
            self.on_answer(method, answer.status)
            if answer.status < 300:
                return answer.body
            await self._recover(answer, credentials, attempt := attempt + 1, retry_busy)

    async def lines(
        self,
        path: str,
        params: Params,
        *,
        accept: str = JSON,
        silence_seconds: float,
        opened: Callable[[], None] = lambda: None,
        retry_busy: bool = True,
    ) -> AsyncGenerator[list[bytes], None]:
        """The lines of a streamed answer, as many at a time as have arrived.

        `opened` is called when the server has accepted the request. Without `retry_busy`, a 429 is raised.
        """
        target, attempt = _target(path, params), 0
        while True:
            credentials = await self._credentials("GET")
            headers = [f"Accept: {accept}".encode(), *_identity(credentials)]
            parts = self._transport.stream(credentials.route, target, headers, silence_seconds)
            try:
                async with aclosing(parts):
                    if (part := await anext(parts, None)) is not None:
                        self.on_answer("GET", part.status)
                        if part.status < 300:
                            opened()
                    unfinished: list[bytes] = []
                    while part is not None and part.status < 300:
                        *whole, rest = part.body.split(b"\n")
                        if whole:
                            whole[0], unfinished = b"".join([*unfinished, whole[0]]), []
                            yield whole
                        unfinished.append(rest)
                        part = await anext(parts, None)
            except NoAnswer as failure:
                raise self._unreachable("GET", failure) from None
            if part is None:
                return
            await self._recover(part, credentials, attempt := attempt + 1, retry_busy)

    async def _credentials(self, method: str) -> Credentials:
        try:
            return await self._login.credentials()
        except ApiError:
            self.on_answer(method, 0)
            raise

    async def _recover(
        self, refusal: Answer, credentials: Credentials, attempts: int, retry_busy: bool
    ) -> None:
        """Returns when it is time to try again. Only 401 and 429 say that nothing was carried out."""
        wait = min(refusal.retry_after_seconds, _LONGEST_RETRY_AFTER_SECONDS)
        if refusal.status == 401 and attempts == 1:
            await self._login.replace(credentials)
        elif refusal.status == TOO_MANY_REQUESTS and retry_busy and attempts <= _BUSY_RETRIES:
            await asyncio.sleep(wait or 1)
        else:
            error = status_error(refusal.body, refusal.status)
            error.retry_after_seconds = max(error.retry_after_seconds, wait)
            raise error

    def _unreachable(self, method: str, failure: NoAnswer) -> Unreachable:
        self.on_answer(method, 0)
        return Unreachable(f"cannot reach the API server at {self.server} ({failure}): check the kubeconfig")
