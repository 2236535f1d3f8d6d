"""The HTTPS listener. It reads no body before it knows that the caller is the API server."""

import asyncio
import logging
import math
import socket
import ssl
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from decklog.data.streams.admissions import Role
from decklog.errors import DecklogError
from decklog.service.hosts import Network, is_among, plain_address
from decklog.workers.webhooks import wire
from decklog.workers.webhooks.certificates import Certificate
from decklog.workers.webhooks.protocol import Malformed
from decklog.workers.webhooks.tokens import Tokens
from decklog.workers.webhooks.wire import Connection, Head, Refusal

log = logging.getLogger("decklog.webhooks")

Answerer = Callable[[str, bytes, str], Awaitable[bytes]]
"""Takes the name of a webhook or a CRD, a request's body, and the address that it came from."""

# An update carries two objects of up to 1.5 MiB, which JSON may spell in several times as much.
_REVIEW_BYTES = 16 * 2**20
_CONVERSION_BYTES = 128 * 2**20  # A whole list is converted at once.
_BODY_SECONDS = 10
_GOODBYE_SECONDS = 1  # For a caller to read a refusal, and to answer the closing of its connection.
# The API server drops an idle connection after 90 s. If we did first, a request could cross our closing.
_IDLE_SECONDS = 150
_SWEEP_SECONDS = 5
_WARNING_SECONDS = 300  # Between two log lines about one caller.
# A burst begins when this many requests for one webhook wait together, and lasts while that keeps happening.
_BURST_REQUESTS = 4
_BURST_SECONDS = 0.1
# The rest after a round grows with its requests, so a few senders wait less than a crowd does.
_REST_SECONDS_EACH = 0.001
_LONGEST_REST_SECONDS = 0.008
_ROLES = {role.value: role for role in Role}


class Server:
    """A caller needs a token and, if these are given, a certificate from `client_ca` and one of `callers`."""

    def __init__(
        self,
        listener: socket.socket,
        tokens: Tokens,
        answerers: dict[Role, Answerer],
        *,
        client_ca: Path | None,
        callers: Sequence[Network],
        refused: Callable[[int], None],
    ) -> None:
        self.certificate: Certificate | None = None
        self._listener = listener
        self._tokens = tokens
        self._answerers = answerers
        self._client_ca = client_ca
        self._callers = callers
        self._refused = refused
        self._draining = False
        self._listening: asyncio.Server | None = None
        self._connections: set[Connection] = set()
        self._busy: set[Connection] = set()  # Those with a request that has no answer yet.
        self._round: deque[str] = deque(maxlen=32)  # The webhooks that have answered since none was busy.
        self._burst_until = 0.0
        self._turned_away: TTLCache[str, None] = TTLCache(256, _WARNING_SECONDS)

    async def present(self, certificate: Certificate) -> None:
        """Serve new connections with this certificate. The first call starts listening."""
        if certificate == self.certificate:
            return
        context = certificate.context()
        if self._client_ca is not None:
            context.verify_mode = ssl.CERT_OPTIONAL  # The kubelet's probe has none.
            try:
                context.load_verify_locations(cadata=self._client_ca.read_text("utf-8-sig"))
            except (OSError, ValueError, TypeError):
                raise DecklogError(f"{self._client_ca} is not a certificate in PEM: check the file") from None
        self.certificate, self._context = certificate, context
        if self._listening is None:
            context.sni_callback = self._choose_context
            self._listening = await asyncio.get_running_loop().create_server(
                lambda: Connection(self._converse, self._busy),
                sock=self._listener,
                backlog=1024,
                ssl=context,
                ssl_handshake_timeout=_BODY_SECONDS,
                ssl_shutdown_timeout=_GOODBYE_SECONDS,
            )
            self._sweep()

    def drain(self) -> None:
        """Go on answering, but fail the readiness probe and have callers take their connections elsewhere."""
        self._draining = True

    async def close(self, grace_seconds: float) -> None:
        """Requests that are under way get this long to be answered."""
        if self._listening is None:
            return
        self.drain()
        self._sweeping.cancel()
        # Once the listener is closed, this no longer waits for its connections.
        disconnected = asyncio.create_task(self._listening.wait_closed())
        await asyncio.sleep(0)
        self._listening.close()
        for connection in self._connections - self._busy:
            connection.transport.close()
        if self._connections:
            await asyncio.wait([each.task for each in self._connections], timeout=grace_seconds)
        await asyncio.wait([disconnected], timeout=2 * _GOODBYE_SECONDS)

    def _choose_context(self, connection: Any, *_: object) -> None:
        connection.context = self._context

    def _sweep(self) -> None:
        for connection in [each for each in self._connections if each.deadline < time.monotonic()]:
            connection.transport.abort()
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    async def _converse(self, connection: Connection) -> None:
        connection.deadline = time.monotonic() + _BODY_SECONDS
        self._connections.add(connection)
        try:
            caller = plain_address((connection.transport.get_extra_info("peername") or [""])[0])
            is_known = self._is_known(connection, caller)
            with suppress(OSError):  # The caller has gone.
                try:
                    while await self._exchange(connection, caller, is_known):
                        pass
                except Refusal as refusal:
                    await self._refuse(connection, refusal)
        finally:
            self._connections.discard(connection)
            self._busy.discard(connection)
            connection.transport.close()

    def _is_known(self, connection: Connection, caller: str) -> bool:
        certified = self._client_ca is None or connection.transport.get_extra_info("peercert")
        return bool(certified) and (not self._callers or is_among(caller, self._callers))

    async def _exchange(self, connection: Connection, caller: str, is_known: bool) -> bool:
        """Answer one request. Returns whether another may follow."""
        head = await connection.read_head()
        connection.deadline = time.monotonic() + _BODY_SECONDS
        if head.path == "/readyz" and head.method == b"GET":
            connection.write(wire.text_response(*((503, "stopping") if self._draining else (200, "ok"))))
            return False
        role, name, length = self._admit(head, caller, is_known)
        body = await connection.read(length)
        connection.deadline = math.inf  # A handler has its own.
        try:
            answer = await self._answerers[role](name, body, caller)
        except Malformed as error:
            raise Refusal(400, str(error)) from None
        except Exception as error:  # Its message could hold a Secret's value.
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error("a request got no answer: %s\n%s", type(error).__name__, place)
            raise Refusal(500, "the worker failed; its log has the cause") from None
        if connection.has_ended:
            self._tokens.note_late_answer()
        last = head.is_last or self._draining
        connection.write(wire.json_response(answer, last=last))
        connection.deadline = time.monotonic() + _IDLE_SECONDS
        if connection.is_congested:
            await connection.drain()
        self._busy.discard(connection)
        self._gather(name)
        return not last

    def _gather(self, name: str) -> None:
        """In a burst, rest between rounds of answers, so that each round has several requests.

        A thread that wakes for each request finds the processor's caches cold, which costs more than the
        review does. The requests that count as a burst are for one webhook, so they have different senders.
        """
        self._round.append(name)
        if self._busy:
            return
        if self._round.count(name) >= _BURST_REQUESTS:
            self._burst_until = time.monotonic() + _BURST_SECONDS
        seconds = min(max(len(self._round), _BURST_REQUESTS) * _REST_SECONDS_EACH, _LONGEST_REST_SECONDS)
        self._round.clear()
        if time.monotonic() < self._burst_until:
            asyncio.get_running_loop().call_soon(self._rest, seconds)  # The answers have left by then.

    def _rest(self, seconds: float) -> None:
        if not self._busy:
            time.sleep(seconds)  # Unlike a timer, this keeps requests from waking the thread.

    def _admit(self, head: Head, caller: str, is_known: bool) -> tuple[Role, str, int]:
        if head.method != b"POST":
            raise Refusal(404, "this port takes reviews from the API server, and GET /readyz")
        role, name, token = _route(head.path)
        has_token = role is not None and self._tokens.admits(role, token)
        if has_token and not is_known and caller not in self._turned_away:
            self._turned_away[caller] = None
            log.warning(
                "%s has the token, and is refused: if it is the API server, "
                "check --webhook-callers and --webhook-client-ca",
                caller,
            )
        if role is None or not (has_token and is_known):
            raise Refusal(403, "only the API server may call this webhook")
        if head.length is None:
            raise Refusal(411, "state the body's length with one Content-Length")
        if head.length > (limit := _CONVERSION_BYTES if role is Role.CONVERT else _REVIEW_BYTES):
            raise Refusal(413, f"the body is larger than {limit >> 20} MiB, which is the limit")
        return role, name, head.length

    async def _refuse(self, connection: Connection, refusal: Refusal) -> None:
        self._refused(refusal.status)
        connection.write(wire.text_response(refusal.status, refusal.message))
        # A caller that is still sending would get a reset in place of the answer.
        async with asyncio.timeout(_GOODBYE_SECONDS):
            while True:
                await connection.read(wire.HEAD_BYTES)


@lru_cache(256)
def _route(path: str) -> tuple[Role | None, str, str]:
    """The role, the name and the token in a path."""
    _, role, name, token, *_ = (*path.split("/"), "", "", "")
    return _ROLES.get(role), name, token
