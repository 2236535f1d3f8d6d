"""HTTP through libcurl, which keeps connections open for the next request.

`Transport.send` makes one request, and `Transport.stream` follows a watch. A write is checked against its
lease at the last moment, once there is a connection, and is never sent twice.
"""

import asyncio
import io
import ssl
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

import pycurl
from yarl import URL

from decklog.kube.route import Route
from decklog.loop.clock import LoopTimeout

_CONNECT_SECONDS = 10
_IDLE_HANDLES = 256
_IDLE_SECONDS = 60  # An API server closes an idle connection after 90 s.
# A watch may be silent for minutes. Probes keep a NAT from forgetting it, and with Linux's nine attempts they
# end it within 20 s when the peer is gone, without a request to the server.
_KEEPALIVE = {pycurl.TCP_KEEPALIVE: 1, pycurl.TCP_KEEPIDLE: 10, pycurl.TCP_KEEPINTVL: 1}
_STREAM_BUFFER_BYTES = 2**20
_BLOCKING_SECONDS = 30
_BLOCKING_ANSWER_BYTES = 2**20


class Answer(NamedTuple):
    status: int
    body: bytes
    retry_after_seconds: int = 0


class NoAnswer(Exception):
    """The request may or may not have been carried out."""


class NotSent(Exception):
    """The write was no longer allowed when there was a connection for it."""


class TooLarge(Exception):
    """The answer was broken off at its limit."""


class Transport:
    """Both methods raise NoAnswer. Redirects are not followed."""

    def __init__(self, *, timeout_seconds: float, answer_limit: int) -> None:
        self.closed = False
        # Not libcurl's own timeouts, which would also count the time when the event loop is held up.
        self._connect_seconds = min(timeout_seconds, _CONNECT_SECONDS)
        self._further_seconds = timeout_seconds - self._connect_seconds
        self._limits = {pycurl.MAXFILESIZE_LARGE: answer_limit}
        self._multi = pycurl.AsyncCurlMulti()  # It keeps up to four connections for each request under way.
        self._idle: list[tuple[Route, pycurl.Curl]] = []
        self._in_use = 0

    async def close(self) -> None:
        """Requests that are under way end first."""
        self.closed = True
        if not self._in_use:
            self._idle.clear()
            await self._multi.aclose()

    async def send(
        self,
        route: Route,
        method: str,
        target: str,
        headers: list[bytes],
        body: bytes | None,
        allowed: Callable[[], bool],
        unpacked_limit: int = 0,
    ) -> Answer:
        """A body goes out at most once. If `allowed()` is false at that moment, this raises NotSent.

        With `unpacked_limit`, the answer may come in gzip, and is broken off with TooLarge at that size.
        """
        sent, timeout = False, LoopTimeout(self._connect_seconds)

        def connected(*addresses: object) -> int:
            # Waiting for a connection can outlast a lease. And when a connection that was used before
            # ends with no answer, libcurl sends the request again, whatever its method.
            nonlocal sent
            if body is not None and (sent or not allowed()):
                return pycurl.PREREQFUNC_ABORT
            if not sent:
                timeout.extend(self._further_seconds)
            sent = True
            return pycurl.PREREQFUNC_OK

        def write_within_limit(chunk: bytes) -> int:
            return answer.write(chunk) if answer.tell() + len(chunk) <= unpacked_limit else 0

        handle, answer = self._take(route, target, headers), io.BytesIO()
        try:
            handle.setopt(*((pycurl.HTTPGET, 1) if body is None else (pycurl.POSTFIELDS, body)))
            handle.setopt(pycurl.CUSTOMREQUEST, method)
            handle.setopt(pycurl.WRITEFUNCTION, write_within_limit if unpacked_limit else answer.write)
            if unpacked_limit and route.compression:
                handle.setopt(pycurl.ACCEPT_ENCODING, "gzip")
            handle.setopt(pycurl.PREREQFUNCTION, connected)
            async with timeout:
                await self._multi.add_handle(handle)
            if len(self._idle) < _IDLE_HANDLES and not unpacked_limit:
                self._idle.append((route, handle))
            return _answer(handle, answer.getvalue())
        except pycurl.error as error:
            if error.args[0] == pycurl.E_ABORTED_BY_CALLBACK:
                raise (NoAnswer("the connection was closed") if sent else NotSent()) from None
            raise _failure(error, route) from None
        except TimeoutError:
            raise NoAnswer("timed out" if sent else "timed out while connecting") from None
        finally:
            answer.close()  # An idle handle keeps its callbacks.
            await self._done()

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

        handle = self._take(route, target, headers)
        handle.unsetopt(pycurl.PREREQFUNCTION)
        for option, value in (
            (pycurl.HTTPGET, 1),
            (pycurl.CUSTOMREQUEST, "GET"),
            (pycurl.CONNECTTIMEOUT_MS, int(self._connect_seconds * 1000)),
            (pycurl.MAXFILESIZE_LARGE, 0),
            (pycurl.WRITEFUNCTION, write),
            (pycurl.HEADERFUNCTION, header),
        ):
            handle.setopt(option, value)
        transfer = self._multi.add_handle(handle)
        transfer.add_done_callback(lambda _: arrived.set())
        try:
            while chunks or not transfer.done():
                async with LoopTimeout(silence_seconds):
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
            raise _failure(error, route) from None
        except TimeoutError:
            raise NoAnswer("timed out") from None
        finally:
            if not transfer.cancel() and not transfer.cancelled():
                transfer.exception()  # Or asyncio would log that nobody has looked at it.
            await self._done()

    def _take(self, route: Route, target: str, headers: list[bytes]) -> pycurl.Curl:
        if self.closed:
            raise NoAnswer("the client is closed")
        base, host = _addressed(route.server, route.server_name)
        set_up_for, handle = self._idle.pop() if self._idle else (None, None)
        if handle is None or set_up_for is not route:
            handle = pycurl.Curl()
            for option, value in (self._limits | _options(route)).items():
                handle.setopt(option, value)
        handle.setopt(pycurl.URL, (base + target).encode())
        handle.setopt(pycurl.HTTPHEADER, [*host, *headers, b"Expect:"])
        self._in_use += 1
        return handle

    async def _done(self) -> None:
        self._in_use -= 1
        if self.closed:
            await self.close()


def send_blocking(route: Route, headers: list[bytes], form: bytes | None) -> Answer:
    """Gets the URL in `route.server`, or posts a form to it. Raises NoAnswer or TooLarge."""
    options = _options(route) | {
        pycurl.URL: route.server.encode(),
        pycurl.HTTPHEADER: [*headers, b"Expect:"],
        pycurl.TIMEOUT: _BLOCKING_SECONDS,
        pycurl.MAXFILESIZE_LARGE: _BLOCKING_ANSWER_BYTES,
        **({pycurl.FOLLOWLOCATION: 1} if form is None else {pycurl.POSTFIELDS: form}),
    }
    with closing(pycurl.Curl()) as handle:
        try:
            for option, value in options.items():
                handle.setopt(option, value)
            return _answer(handle, handle.perform_rb())
        except pycurl.error as error:
            raise _failure(error, route) from None


def _failure(error: pycurl.error, route: Route) -> Exception:
    code, message = error.args[0], str(error.args[-1]) or "the connection was closed"
    if code in (pycurl.E_FILESIZE_EXCEEDED, pycurl.E_WRITE_ERROR):
        return TooLarge()
    return NoAnswer(message.replace(route.proxy, "proxy-url") if route.proxy else message)


def _answer(handle: pycurl.Curl, body: bytes) -> Answer:
    status = handle.getinfo(pycurl.RESPONSE_CODE)
    return Answer(status, body, handle.getinfo(pycurl.RETRY_AFTER) if status == 429 else 0)


@lru_cache(maxsize=64)
def _addressed(server: str, name: str | None) -> tuple[str, tuple[bytes, ...]]:
    """The URL and headers to use. libcurl checks a certificate against the host in the URL."""
    if not name:
        return server, ()
    try:
        return str(URL(server).with_host(name)), (f"Host: {URL(server).host_port_subcomponent}".encode(),)
    except ValueError:
        raise NoAnswer("its server or tls-server-name is malformed") from None


def _options(route: Route) -> dict[int, Any]:
    options: dict[int, Any] = {
        pycurl.USERAGENT: "decklog",
        pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
        pycurl.NOSIGNAL: 1,
        # On HTTP/2, a server that sheds a connection fails the writes that race it, and drops slow watches.
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.UPLOAD_BUFFERSIZE: 2**14,  # One TLS record. Each idle handle keeps this much.
        pycurl.MAXAGE_CONN: _IDLE_SECONDS,
        **_KEEPALIVE,
        # Empty, so that the environment's proxy settings count only as they were read for the route.
        pycurl.PROXY: (route.proxy or "").encode(),
        pycurl.NOPROXY: b"",
    }
    if route.server_name:
        server = URL(route.server)
        options[pycurl.CONNECT_TO] = [f"::{server.host_subcomponent}:{server.port}"]
    if not route.verify:
        checks = (pycurl.SSL_VERIFYPEER, pycurl.SSL_VERIFYHOST)
        options |= dict.fromkeys((*checks, pycurl.PROXY_SSL_VERIFYPEER, pycurl.PROXY_SSL_VERIFYHOST), 0)
    if route.authorities:
        options |= dict.fromkeys((pycurl.CAINFO_BLOB, pycurl.PROXY_CAINFO_BLOB), route.authorities)
        options |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH))
    else:
        system = ssl.get_default_verify_paths()
        found = dict.fromkeys((pycurl.CAINFO, pycurl.PROXY_CAINFO), system.cafile)
        found |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH), system.capath)
        options |= {option: path.encode() for option, path in found.items() if path}
    if route.certificate:
        # Like kubectl, show it to an HTTPS proxy that asks for one too.
        options |= dict.fromkeys((pycurl.SSLCERT_BLOB, pycurl.PROXY_SSLCERT_BLOB), route.certificate)
        options |= dict.fromkeys((pycurl.SSLKEY_BLOB, pycurl.PROXY_SSLKEY_BLOB), route.key)
        # OpenSSL would ask for a passphrase on the terminal.
        options |= dict.fromkeys((pycurl.KEYPASSWD, pycurl.PROXY_KEYPASSWD), "")
    return options
