"""A NATS connection that is opened again whenever it is found closed.

nats-py's own reconnecting is turned off, for two reasons. It gives up for good after some errors. And once it
is connected again it sends what it buffered meanwhile, which could deliver a stale beat and so renew a lease
that its member has already lost.
"""

import asyncio
import math
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
import nats.errors
import tenacity
from nats.aio.client import Client, RawCredentials

from decklog import extras
from decklog.bus.failures import Failures
from decklog.errors import DecklogError
from decklog.loop.clock import LoopTimeout

T = TypeVar("T")

REQUEST_SECONDS = 2.0
RETRY_SECONDS = 0.2
# nats-py's own timeout also counts the time when the loop is held up. It is only for the case that nats-py
# swallows the cancellation from ours.
_BACKSTOP_SECONDS = 120

_CREDS = re.compile(r"BEGIN NATS USER JWT-+\n[-.\w]+\n.*BEGIN USER NKEY SEED-+\nSU[A-Z2-7]{56}\n", re.DOTALL)


class BusError(DecklogError):
    """NATS did not answer. What was sent may have arrived."""


class NoResponder(BusError):
    """Nothing listens on the subject: the stream is missing, or has no leader."""


class Rejected(BusError):
    """JetStream refused. `code` is its error code."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Full(Rejected):
    """A stream has no room for a value, so nothing was sent. The value would take `share` of an empty one."""

    def __init__(self, message: str, code: int, share: float) -> None:
        super().__init__(message, code)
        self.share = share


@dataclass(frozen=True)
class NatsOptions:
    url: str
    """One or more servers, joined by commas, each as `nats://` or `tls://[user:password@]host[:port]`.

    One `tls://`, a CA or a client certificate makes verified TLS compulsory for every server.
    """
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    credentials_file: Path | None = None
    replicas: int = 0
    """For new streams. 0 means three on a NATS cluster, else one."""
    stream_bytes: int = 2**30
    """The size limit of each new stream."""

    def __repr__(self) -> str:
        return "NatsOptions(...)"  # The URL holds a password.


@dataclass(frozen=True)
class _NatsAddress:
    address: str
    login: dict[str, Any]

    @classmethod
    def parse(cls, url: str) -> "_NatsAddress":
        try:
            parts = urlsplit(url if "://" in url else f"nats://{url}")
            if parts.scheme not in ("nats", "tls") or not parts.hostname or parts.path.strip("/"):
                raise ValueError
            host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
            address = f"{parts.scheme}://{host}:{parts.port or 4222}"
        except ValueError:
            raise DecklogError(
                "the NATS URL is malformed: write nats://USER:PASSWORD@HOST:PORT, "
                "with the password percent-encoded"
            ) from None
        if parts.password is not None:
            return cls(address, {"user": unquote(parts.username or ""), "password": unquote(parts.password)})
        return cls(address, {"token": unquote(parts.username)} if parts.username else {})


class _JetStreamError(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Reply(msgspec.Struct):
    error: _JetStreamError | None = None


_reply = msgspec.json.Decoder(_Reply).decode


@contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Raise CancelledError after the block if the task was cancelled inside it.

    nats-py swallows a cancellation that comes while it flushes or closes, or at the same time as an answer.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


class _Client(Client):
    async def _close(self, status: int, do_cbs: bool = True) -> None:
        """nats-py flushes as it closes. On a dead socket that raises, and it would leave the rest undone."""
        try:
            await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            self._pending, self._pending_data_size, self._status = [], 0, Client.DISCONNECTED
            await super()._close(status, do_cbs)
        except asyncio.CancelledError:  # It counts as closed already, so no later call would free the socket.
            if self._transport:
                self._transport.close()  # type: ignore[no-untyped-call]
            raise


class Connection:
    def __init__(self, options: NatsOptions) -> None:
        self.options = options
        self._servers = [_NatsAddress.parse(url.strip()) for url in options.url.strip().strip(",").split(",")]
        self._client: Client | None = None
        self._opening = asyncio.Lock()
        self.failures = Failures()

    def __str__(self) -> str:
        return ",".join(server.address for server in self._servers)

    async def client(self) -> Client:
        """The open client. Tries each server once, then raises BusError."""
        if self._client is not None and self._client.is_connected:
            return self._client
        async with self._opening:
            if self._client is None or not self._client.is_connected:
                with keeping_cancellation():
                    await self.close()
                    self._client = await self._open_any()
            return self._client

    async def close(self) -> None:
        if (client := self._client) is not None:
            self._client = None
            await _close(client)

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        headers: dict[str, str] | None = None,
        timeout: float = REQUEST_SECONDS,
    ) -> bytes:
        """Ask JetStream, and return its JSON answer."""
        client = await self.client()
        try:
            with keeping_cancellation():
                async with LoopTimeout(timeout):
                    answer = (await client.request(subject, payload, _BACKSTOP_SECONDS, headers=headers)).data
        except nats.errors.NoRespondersError:
            raise NoResponder(f"JetStream at {self} does not answer: check that it is enabled") from None
        except (nats.errors.Error, OSError) as error:
            raise self._silent(error) from None
        if b'"error"' in answer and (refusal := _reply(answer).error):
            raise Rejected(f"NATS at {self} refused: {refusal.description}", refusal.err_code)
        return answer

    async def publish(self, subject: str, payload: bytes) -> None:
        """Send a message that nothing answers."""
        client = await self.client()
        try:
            with keeping_cancellation():
                await client.publish(subject, payload)
        except (nats.errors.Error, OSError) as error:
            raise self._silent(error) from None

    def _silent(self, error: Exception) -> BusError:
        return BusError(f"NATS at {self} did not answer ({str(error) or 'timeout'}): check the server")

    async def _open_any(self) -> Client:
        cause = ""
        for server in list(self._servers):
            # The server that was used last is tried last, since it has most likely just failed.
            self._servers.append(self._servers.pop(0))
            try:
                return await self._open(server)
            except (nats.errors.Error, OSError, ValueError) as error:
                cause = str(error) or "timed out"
        raise BusError(f"cannot connect to NATS at {self} ({cause}): check DECKLOG_NATS_URL and the server")

    async def _open(self, server: _NatsAddress) -> Client:
        client, errors = _Client(), list[Exception]()

        async def note(error: Exception) -> None:
            errors[:] = [error]

        async def fail_requests() -> None:
            # nats-py would let open requests time out, and by then a lease has nearly run out.
            for answer in list(client._resp_map.values()):
                if not answer.done():
                    answer.set_exception(nats.errors.ConnectionClosedError())

        creds = self.options.credentials_file
        credentials, tls = _read_creds(creds) if creds else None, self._tls()
        try:
            async with LoopTimeout(REQUEST_SECONDS + 1):
                await client.connect(
                    server.address,
                    name="decklog",
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=int(REQUEST_SECONDS),
                    # A silent link is noticed in about the time of a lease; the default takes minutes.
                    ping_interval=1,
                    max_outstanding_pings=2,
                    error_cb=note,
                    closed_cb=fail_requests,
                    tls=tls,
                    user_credentials=credentials,
                    **server.login,
                )
        except BaseException as error:
            await _close(client)
            if isinstance(error, nats.errors.NoServersError) and errors:
                raise errors[0] from None
            raise
        return client

    def _tls(self) -> ssl.SSLContext | None:
        """Made for each connection, so that renewed certificates need no restart."""
        options = self.options
        named = any(server.address.startswith("tls") for server in self._servers)
        if not (named or options.ca_file or options.cert_file):
            return None
        try:
            context = ssl.create_default_context(cafile=options.ca_file)
            if options.cert_file:
                context.load_cert_chain(options.cert_file, options.key_file, password="")
        except OSError as error:
            raise BusError(
                f"cannot load the certificates for NATS ({error}): "
                "give --nats-ca, --nats-cert and --nats-key as PEM files with no passphrase"
            ) from None
        return context


def _read_creds(path: Path) -> RawCredentials:
    extras.require("nkeys", "a .creds file")
    # nats-py reads for ever in a file that has no JWT, and keeps the CR of a CRLF.
    if not _CREDS.search(text := path.read_text(errors="replace")):
        raise BusError(f"{path} is no NATS .creds file: it must hold a user's JWT and its seed")
    return RawCredentials(text)


async def _close(client: Client) -> None:
    # Closing flushes, which a dead link never completes, and nats-py cannot close a half-open client.
    with suppress(Exception):
        async with asyncio.timeout(0.5):
            await client.close()


async def persist(attempt: Callable[[], Awaitable[T]], *, seconds: float = math.inf) -> T:
    """Repeat an attempt until it raises no BusError. After `seconds`, the last error is raised."""
    ends_at = time.monotonic() + seconds
    try:
        return await attempt()  # Most succeed, and setting up the retries costs more than a request does.
    except BusError:
        if time.monotonic() >= ends_at:
            raise
    await asyncio.sleep(RETRY_SECONDS)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(BusError),
        wait=tenacity.wait_fixed(RETRY_SECONDS),
        stop=tenacity.stop_after_delay(ends_at - time.monotonic()),
        reraise=True,
    )
    async def retried() -> T:
        return await attempt()

    return await retried()
