"""The little of HTTP/1.1 that an API server uses to call a webhook: a POST with a length, and its answer.

A general server takes more CPU for a request than the review does, so this only has llhttp parse the head.
Every refusal ends its connection, so no two parties can disagree on where the next request starts.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

HEAD_BYTES = 2**16
_HEAD_END = b"\r\n\r\n"


class Refusal(Exception):
    """A request that gets this status and message, and no further."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Head(NamedTuple):
    method: bytes
    path: str
    """Without the query."""
    length: int | None
    """Of the body. None unless it is stated."""
    is_last: bool
    """Whether the caller wants the connection closed afterwards."""


class _Parts:
    """Collects what the parser finds. The parser refuses a second length, and one beside an encoding."""

    url = b""
    length: int | None = None

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-length":
            self.length = int(value)


class Connection(asyncio.Protocol):
    """Holds what a caller has sent, for a task that runs `converse` and reads it request by request.

    It adds itself to `busy` whenever something arrives. A read raises OSError once the caller has gone.
    """

    transport: asyncio.Transport
    task: asyncio.Task[None]
    deadline = math.inf
    """When the caller has kept us waiting for too long. One sweep costs less than a timer for each."""

    def __init__(
        self, converse: Callable[["Connection"], Coroutine[Any, Any, None]], busy: set["Connection"]
    ) -> None:
        self.is_congested = False
        self._converse = converse
        self._busy = busy
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._news: asyncio.Future[None] | None = None
        self._is_paused = self.has_ended = False

    def connection_made(self, transport: Any) -> None:
        self.transport, self.task = transport, self._loop.create_task(self._converse(self))

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._busy.add(self)
        if len(self._received) > HEAD_BYTES and not self._is_paused:  # Until the task asks for more.
            self._is_paused = True
            self.transport.pause_reading()
        self._tell()

    def connection_lost(self, error: Exception | None) -> None:
        self.has_ended = True
        self._tell()

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        self._tell()

    async def read_head(self) -> Head:
        received, searched = self._received, 0
        while (end := received.find(_HEAD_END, searched, HEAD_BYTES)) < 0:
            if len(received) >= HEAD_BYTES:
                raise Refusal(431, f"the headers are longer than {HEAD_BYTES} bytes")
            searched = max(0, len(received) - len(_HEAD_END))
            await self._more()
        head = bytes(received[: end + len(_HEAD_END)])
        del received[: len(head)]
        return _parsed(head)

    async def read(self, length: int) -> bytes:
        while len(self._received) < length:
            await self._more()
        body = bytes(self._received[:length])
        del self._received[:length]
        return body

    def write(self, data: bytes) -> None:
        if not (self.has_ended or self.transport.is_closing()):
            self.transport.write(data)

    async def drain(self) -> None:
        """Wait until the caller has taken most of what was written."""
        while self.is_congested:
            await self._more(reading=False)

    def _more(self, *, reading: bool = True) -> asyncio.Future[None]:
        if self.has_ended:
            raise ConnectionResetError
        if self._is_paused and reading:
            self._is_paused = False
            self.transport.resume_reading()
        self._news = self._loop.create_future()
        return self._news

    def _tell(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)


@lru_cache(256)  # An API server's calls of one webhook differ only in their length.
def _parsed(head: bytes) -> Head:
    parser = HttpRequestParser(parts := _Parts())
    with suppress(HttpParserError, HttpParserUpgrade, UnicodeError):
        parser.feed_data(head)
        if parser.get_http_version() in ("1.0", "1.1"):
            path = (parse_url(parts.url).path or b"/").decode("ascii")
            return Head(parser.get_method(), path, parts.length, not parser.should_keep_alive())
    raise Refusal(400, "this is not a request of HTTP/1.1")


def json_response(body: bytes, *, last: bool) -> bytes:
    return _head(200, "application/json", len(body), last) + body


def text_response(status: int, message: str) -> bytes:
    """It is the last on its connection."""
    body = f"{message}\n".encode()
    return _head(status, "text/plain; charset=utf-8", len(body), True) + body


@lru_cache(256)
def _head(status: int, type: str, length: int, last: bool) -> bytes:
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        f"Content-Type: {type}",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, "Connection: close"] if last else lines).encode() + _HEAD_END
