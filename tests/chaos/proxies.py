"""Loopback proxies that misbehave on request. They run on one event loop; any thread may set them."""

import asyncio
import io
import json
import socket
import ssl
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event
from weakref import WeakSet

import aiohttp
from aiohttp import web
from yarl import URL

from decklog.process.child import LOOPBACK
from decklog.process.files import write_private

_POLL_SECONDS = 0.02
_TLS_SHUTDOWN_SECONDS = 30  # After this long, asyncio gives up a connection that it is not reading.
_PASSED_ON = ("Accept", "Content-Type", "Audit-ID")


class Link:
    """One client's TCP path to some servers. While `silent`, sockets stay open and data waits."""

    def __init__(self):
        self.silent = False
        self.opened = 0
        self.bytes_passed = 0
        self._servers = []
        self._writers = set()

    async def front(self, url):
        """The same URL, through this link."""
        target = URL(url)

        async def connect(reader, writer):
            self.opened += 1
            with suppress(OSError, asyncio.CancelledError), self._tracked(writer):
                theirs = await asyncio.open_connection(LOOPBACK, target.port)
                with self._tracked(theirs[1]):
                    await asyncio.gather(self._pump(reader, theirs[1]), self._pump(theirs[0], writer))

        self._servers.append(server := await asyncio.start_server(connect, LOOPBACK, 0))
        return str(target.with_port(server.sockets[0].getsockname()[1]))

    async def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def close(self):
        self.silent = False
        for server in self._servers:
            server.close()
        await self.cut()
        while self._writers:
            await asyncio.sleep(_POLL_SECONDS)

    @contextmanager
    def _tracked(self, writer):
        self._writers.add(writer)
        try:
            yield
        finally:
            self._writers.discard(writer)
            writer.close()

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while True:
                data = await reader.read(2**18)
                while self.silent > 0:
                    await asyncio.sleep(_POLL_SECONDS)
                if not data:
                    break
                self.bytes_passed += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()


@dataclass(frozen=True)
class Request:
    client: str
    """The bearer token, up to its first dot."""
    token: str
    method: str
    path: str
    query: dict
    body: bytes

    @property
    def is_watch(self):
        return "watch" in self.query

    @property
    def is_list(self):
        return "limit" in self.query

    @property
    def is_claim(self):
        return self.path.startswith("/apis/coordination.k8s.io/")

    @property
    def is_write(self):
        """Whether it is a reconcile's write."""
        return self.method != "GET" and not self.is_claim

    @property
    def is_ticket(self):
        return b'"generateName"' in self.body


@dataclass(eq=False)
class Rule:
    """What happens to the requests that match, at most `times` times."""

    matches: Callable[[Request], bool]
    status: int = 0
    """Answer with this error."""
    forward: bool = True
    """Whether the server gets the request first."""
    retry_after_seconds: int = 1
    in_stream: bool = False
    """Report `status` as a watch does: in an ERROR event, after 200."""
    hold: bool = False
    """Keep the answer back while the rule is in force. For watches, also those already open."""
    then: Callable[[Request], None] = lambda request: None
    """Called before the client gets its answer."""
    times: float = float("inf")
    hit: Event = field(default_factory=Event)


class AbortingConnector(aiohttp.TCPConnector):
    """Leaves no socket open when it is closed.

    aiohttp ends a cancelled request's TLS politely, and forgets the connection. Its socket then stays open
    until the server has answered, which on a busy machine is after the test's event loop has ended.
    """

    def __init__(self, **options):
        super().__init__(socket_factory=self._new_socket, **options)
        self._sockets = WeakSet()

    def _new_socket(self, address_info):
        self._sockets.add(made := socket.socket(*address_info[:3]))
        return made

    async def close(self, **options):
        await super().close(**options)
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        async with asyncio.timeout(_TLS_SHUTDOWN_SECONDS + 1):
            while any(each.fileno() >= 0 for each in self._sockets):
                await asyncio.sleep(_POLL_SECONDS)


class ApiProxy:
    """Takes any token as the name of its client, and uses `token` towards the API server."""

    def __init__(self, plane, token):
        self._plane = plane
        self._token = token
        self._rules = ()
        self.watches = set()

    async def start(self):
        tls = ssl.create_default_context(cafile=self._plane.ca_file)
        self._session = aiohttp.ClientSession(
            connector=AbortingConnector(limit=0, ssl=tls),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=("Accept-Encoding",),
        )
        application = web.Application(client_max_size=2**24)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0).start()
        self.url = f"http://{LOOPBACK}:{self._runner.addresses[0][1]}"
        return self

    async def close(self):
        await self._runner.cleanup()
        await self._session.close()

    def kubeconfig(self, path, user):
        """Write one that leads here. `user` is its entry, such as `{"token": ...}`."""
        write_private(
            path,
            json.dumps(
                {
                    "clusters": [{"name": "proxy", "cluster": {"server": self.url}}],
                    "users": [{"name": "proxy", "user": user}],
                    "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
                    "current-context": "proxy",
                }
            ),
        )
        return path

    @contextmanager
    def rule(self, matches, **effects):
        rule = Rule(matches, **effects)
        self._rules += (rule,)
        try:
            yield rule
        finally:
            self._rules = tuple(other for other in self._rules if other is not rule)

    def refusing(self, matches, status, **effects):
        return self.rule(matches, status=status, forward=False, **effects)

    def stalling_watches(self):
        return self.rule(lambda request: request.is_watch, hold=True)

    async def cut_watches(self):
        for transport in list(self.watches):
            transport.abort()

    async def close_idle_connections(self):
        for handler in self._runner.server.connections:
            if handler._waiter is not None:  # It waits for the next request.
                handler.force_close()

    async def _handle(self, incoming):
        token = incoming.headers.get("Authorization", "").removeprefix("Bearer ")
        body = await incoming.read()
        request = Request(
            token.split(".")[0], token, incoming.method, incoming.path, dict(incoming.query), body
        )
        rule = next((r for r in self._rules if r.times and not r.hold and r.matches(request)), None)
        if rule is not None:
            rule.times -= 1
        try:
            answer = await self._forward(incoming, request) if rule is None or rule.forward else None
        except (aiohttp.ClientError, OSError):
            if incoming.transport is not None:
                incoming.transport.abort()
            return web.Response()
        if rule is None:
            return answer
        rule.then(request)
        rule.hit.set()
        return _error(rule) if rule.status else answer

    async def _forward(self, incoming, request):
        headers = {name: incoming.headers[name] for name in _PASSED_ON if name in incoming.headers}
        headers |= {"Authorization": f"Bearer {self._token}", "User-Agent": request.client}
        url = URL(self._plane.url + incoming.raw_path, encoded=True)
        async with self._session.request(
            request.method, url, data=io.BytesIO(request.body) if request.body else None, headers=headers
        ) as answer:
            if not request.is_watch or answer.status != 200:
                body = await answer.read()
                await self._wait_released(request)
                return web.Response(body=body, status=answer.status, content_type=answer.content_type)
            stream = web.StreamResponse()
            await stream.prepare(incoming)
            self.watches.add(transport := incoming.transport)
            try:
                async for chunk in answer.content.iter_any():
                    await self._wait_released(request)
                    await stream.write(chunk)
                await self._wait_released(request)
            finally:
                self.watches.discard(transport)
            return stream

    async def _wait_released(self, request):
        while holding := [rule for rule in self._rules if rule.hold and rule.matches(request)]:
            holding[0].hit.set()
            await asyncio.sleep(_POLL_SECONDS)


def _error(rule):
    status = {"kind": "Status", "status": "Failure", "code": rule.status, "message": "injected"}
    if rule.in_stream:
        status["details"] = {"retryAfterSeconds": rule.retry_after_seconds}
        return web.Response(text=json.dumps({"type": "ERROR", "object": status}) + "\n")
    return web.json_response(
        status, status=rule.status, headers={"Retry-After": str(rule.retry_after_seconds)}
    )
