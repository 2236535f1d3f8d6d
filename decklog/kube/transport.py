"""HTTP to one server, through libcurl: many requests share an HTTP/2 connection where the server has it."""

import asyncio
import io
import re
import ssl
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

import pycurl
from yarl import URL

from decklog.kube.credentials import Route

_CONNECT_SECONDS = 10
_IDLE_HANDLES = 256
_STREAM_BUFFER_BYTES = 2**20
_STALL_SECONDS = 1
_LOOKUP_SECONDS = 60  # A resolver gives up sooner: by default after 10 s for each of three servers.
_NUMERIC_HOST = re.compile(r"\w+://([\d.]+|\[.*\])(:\d+)?(/|$)")


class Answer(NamedTuple):
    status: int
    body: bytes
    retry_after_seconds: int = 0


class NoAnswer(Exception):
    """The request may or may not have been carried out."""


class NotSent(Exception):
    pass


class TooLarge(Exception):
    pass


class _Connections:
    """Connections over one route. Once retired, they close when the last request on them has ended."""

    def __init__(self, route: Route, options: dict[int, Any]) -> None:
        self.route = route
        self.retired = False
        self.multi = pycurl.AsyncCurlMulti()
        self._base, self._headers, self._options = route.server, [b"Expect:"], options | _options(route)
        if route.server_name:  # libcurl checks the certificate against the host in the URL.
            server = URL(route.server)
            self._base = str(server.with_host(route.server_name))
            self._headers.append(f"Host: {server.host_port_subcomponent}".encode())
            self._options[pycurl.CONNECT_TO] = [f"::{server.host_subcomponent}:{server.port}"]
        self._idle: list[pycurl.Curl] = []
        self._in_use = 0
        self._answered = self._lookups_end = 0.0

    def take(self, target: str, headers: list[bytes]) -> pycurl.Curl:
        if self._idle:
            handle = self._idle.pop()
        else:
            handle = pycurl.Curl()
            for option, value in self._options.items():
                handle.setopt(option, value)
        handle.setopt(pycurl.URL, (self._base + target).encode())
        handle.setopt(pycurl.HTTPHEADER, headers + self._headers)
        self._in_use += 1
        return handle

    async def give_back(self, handle: pycurl.Curl, *, reusable: bool) -> None:
        self._in_use -= 1
        if reusable:
            self._answered = time.monotonic()
            if len(self._idle) < _IDLE_HANDLES:
                self._idle.append(handle)
        await self.close_if_done()

    async def close_if_done(self) -> None:
        if not self.retired or self._in_use:
            return
        # Closing waits for libcurl's name lookups, which would block the event loop while DNS is silent.
        if (seconds := self._lookups_end - time.monotonic()) > 0:
            asyncio.get_running_loop().call_later(seconds, lambda: asyncio.create_task(self.multi.aclose()))
        else:
            await self.multi.aclose()

    def is_silent(self, since: float) -> bool:
        return time.monotonic() > max(since, self._answered) + _STALL_SECONDS

    def stalled(self, *, connected: bool) -> None:
        # A connection that has gone silent would otherwise take every new request until TCP gave up.
        self.retired |= connected
        if not _NUMERIC_HOST.match(self.route.proxy or self.route.server):
            self._lookups_end = time.monotonic() + _LOOKUP_SECONDS

    def failure(self, error: pycurl.error, *, connected: bool) -> Exception:
        code, message = error.args[0], str(error.args[-1]) or "the connection was closed"
        if code == pycurl.E_FILESIZE_EXCEEDED:
            return TooLarge()
        if code == pycurl.E_OPERATION_TIMEDOUT:
            self.stalled(connected=connected)
        return NoAnswer(message.replace(self.route.proxy, "proxy-url") if self.route.proxy else message)


class Transport:
    """Both methods raise NoAnswer. Redirects are not followed."""

    def __init__(self, *, timeout_seconds: float, answer_limit: int) -> None:
        self.closed = False
        self._options = {
            pycurl.TIMEOUT_MS: int(timeout_seconds * 1000),
            pycurl.CONNECTTIMEOUT_MS: int(min(timeout_seconds, _CONNECT_SECONDS) * 1000),
            pycurl.MAXFILESIZE_LARGE: answer_limit,
        }
        self._current: _Connections | None = None

    async def close(self) -> None:
        self.closed = True
        await self._retire()

    async def send(
        self,
        route: Route,
        method: str,
        target: str,
        headers: list[bytes],
        body: bytes | None,
        allowed: Callable[[], bool],
    ) -> Answer:
        """A body goes out at most once. If `allowed()` is false at that moment, this raises NotSent."""
        sent, began = False, time.monotonic()

        def connected(*addresses: object) -> int:
            # Waiting for a connection can outlast a lease. And when a connection that was used before
            # ends with no answer, libcurl sends the request again, whatever its method.
            nonlocal sent
            if body is not None and (sent or not allowed()):
                return pycurl.PREREQFUNC_ABORT
            sent = True
            return pycurl.PREREQFUNC_OK

        connections = await self._connections(route)
        handle, answer, done = connections.take(target, headers), io.BytesIO(), False
        try:
            handle.setopt(*((pycurl.HTTPGET, 1) if body is None else (pycurl.POSTFIELDS, body)))
            handle.setopt(pycurl.CUSTOMREQUEST, method)
            handle.setopt(pycurl.WRITEFUNCTION, answer.write)
            handle.setopt(pycurl.PREREQFUNCTION, connected)
            await connections.multi.add_handle(handle)
            done = True
            return _answer(handle, answer.getvalue())
        except pycurl.error as error:
            if error.args[0] == pycurl.E_ABORTED_BY_CALLBACK:
                raise (NoAnswer("the connection was closed") if sent else NotSent()) from None
            raise connections.failure(error, connected=sent) from None
        except asyncio.CancelledError:
            if connections.is_silent(began):  # The caller's deadline came before ours.
                connections.stalled(connected=sent)
            raise
        finally:
            answer.close()  # An idle handle keeps its callbacks.
            await connections.give_back(handle, reusable=done)

    async def stream(
        self, route: Route, target: str, headers: list[bytes], silence_seconds: float
    ) -> AsyncGenerator[Answer, None]:
        """A GET's answer in parts, each with what has arrived, if anything. A refusal comes whole."""
        chunks: list[bytes] = []
        arrived, buffered = asyncio.Event(), 0

        def write(chunk: bytes) -> int:
            nonlocal buffered
            if buffered > _STREAM_BUFFER_BYTES:
                return pycurl.WRITEFUNC_PAUSE
            chunks.append(chunk)
            buffered += len(chunk)
            arrived.set()
            return len(chunk)

        def header(line: bytes) -> None:
            if not line.strip():
                arrived.set()

        connections = await self._connections(route)
        handle = connections.take(target, headers)
        handle.unsetopt(pycurl.PREREQFUNCTION)
        for option, value in (
            # On a busy shared connection the server falls behind with a watch, and then ends it.
            (pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1),
            (pycurl.HTTPGET, 1),
            (pycurl.CUSTOMREQUEST, "GET"),
            (pycurl.TIMEOUT_MS, 0),
            (pycurl.MAXFILESIZE_LARGE, 0),
            (pycurl.WRITEFUNCTION, write),
            (pycurl.HEADERFUNCTION, header),
        ):
            handle.setopt(option, value)
        transfer = connections.multi.add_handle(handle)
        transfer.add_done_callback(lambda _: arrived.set())
        try:
            while chunks or not transfer.done():
                async with asyncio.timeout(silence_seconds):
                    await arrived.wait()
                arrived.clear()
                if (status := handle.getinfo(pycurl.RESPONSE_CODE)) >= 300:
                    if transfer.done() or buffered > _STREAM_BUFFER_BYTES:
                        yield _answer(handle, b"".join(chunks))
                        return
                elif status:
                    part, paused = b"".join(chunks), buffered > _STREAM_BUFFER_BYTES
                    chunks.clear()
                    buffered = 0
                    if paused and not transfer.done():
                        handle.pause(pycurl.PAUSE_CONT)
                    yield Answer(status, part)
            transfer.result()
        except pycurl.error as error:
            raise connections.failure(error, connected=False) from None  # libcurl times only the connecting.
        except TimeoutError:
            connections.stalled(connected=True)
            raise NoAnswer("timed out") from None
        finally:
            if not transfer.cancel() and not transfer.cancelled():
                transfer.exception()  # Or asyncio would log that nobody has looked at it.
            await connections.give_back(handle, reusable=False)

    async def _connections(self, route: Route) -> _Connections:
        if self.closed:
            raise NoAnswer("the client is closed")
        if self._current is None or self._current.retired or self._current.route != route:
            await self._retire()
            try:
                self._current = _Connections(route, self._options)
            except ValueError:
                raise NoAnswer("its server or tls-server-name is malformed") from None
        return self._current

    async def _retire(self) -> None:
        if (old := self._current) is not None:
            self._current, old.retired = None, True
            await old.close_if_done()


def _answer(handle: pycurl.Curl, body: bytes) -> Answer:
    status = handle.getinfo(pycurl.RESPONSE_CODE)
    return Answer(status, body, handle.getinfo(pycurl.RETRY_AFTER) if status == 429 else 0)


def _options(route: Route) -> dict[int, Any]:
    options: dict[int, Any] = {
        pycurl.USERAGENT: "decklog",
        pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
        pycurl.DEFAULT_PROTOCOL: "https",
        pycurl.NOSIGNAL: 1,
        # Not PIPEWAIT: a request that waits for a connection which turns out to be HTTP/1.1 is not woken.
        # Empty, so that the environment's proxy settings count only as the kubeconfig loader read them.
        pycurl.PROXY: (route.proxy or "").encode(),
        pycurl.NOPROXY: route.no_proxy.encode(),
    }
    if not route.verify:
        checks = (pycurl.SSL_VERIFYPEER, pycurl.SSL_VERIFYHOST)
        options |= dict.fromkeys((*checks, pycurl.PROXY_SSL_VERIFYPEER, pycurl.PROXY_SSL_VERIFYHOST), 0)
    if route.authorities:
        options |= dict.fromkeys((pycurl.CAINFO_BLOB, pycurl.PROXY_CAINFO_BLOB), route.authorities)
        options |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH))
    else:
        system = ssl.get_default_verify_paths()
        found = {pycurl.CAINFO: system.cafile, pycurl.CAPATH: system.capath}
        options |= {option: path.encode() for option, path in found.items() if path}
    if route.certificate:
        options |= {
            pycurl.SSLCERT_BLOB: route.certificate,
            pycurl.SSLKEY_BLOB: route.key or route.certificate,
        }
        options[pycurl.KEYPASSWD] = ""  # OpenSSL would ask for one on the terminal.
    return options
