"""What a part answers on /healthz, /readyz and /metrics, and to whom."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from decklog.service.health import Health
from decklog.service.hosts import is_expected

if TYPE_CHECKING:
    from aiohttp import web

log = logging.getLogger("decklog")

PATHS = ("/healthz", "/readyz", "/metrics")
_TEXT = {"Content-Type": "text/plain; charset=utf-8"}


class Visitor(Protocol):
    """What a request says about who sent it."""

    @property
    def headers(self) -> Mapping[str, str]: ...
    @property
    def cookies(self) -> Mapping[str, str]: ...


@dataclass
class Service:
    """What a part is given. It should finish its work and return once `stopping` is set."""

    health: Health = field(default_factory=Health)
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    url: str = ""
    fallback: "Callable[[web.Request], Awaitable[web.StreamResponse]] | None" = None
    """Answers every other path."""
    may_look: Callable[[Visitor], bool] = lambda _: True
    """Whether a request may read the metrics and the problems, both of which name objects."""


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str] = _TEXT


def answer(service: Service, path: str, visitor: Visitor, *, on_loopback: bool) -> Answer:
    """The answer to a GET of one of PATHS."""
    if path == "/healthz":
        dead = sorted(service.health.dead)
        return _lines(503, f"down: {', '.join(dead)}") if dead else _lines(200, "ok")
    # Labels and problems name objects, which a web page must not be able to read from loopback.
    if on_loopback and not is_expected(visitor.headers.get("Host", "")):
        return _lines(421, "ask for localhost or an address")
    if path == "/readyz":
        if not (problems := service.health.report()):
            return _lines(200, "ok")
        return _lines(503, *(problems if service.may_look(visitor) else ["not ready"]))
    if not service.may_look(visitor):
        refusal = _lines(401, "the console is exposed on this port, so its metrics need the console's token")
        return refusal._replace(headers=_TEXT | {"WWW-Authenticate": "Bearer"})
    return _metrics(service.registry)


def _metrics(registry: CollectorRegistry) -> Answer:
    """All or nothing: an alert cannot fire on a series that is left out, but it can on a failed scrape."""
    try:
        return Answer(200, generate_latest(registry), {"Content-Type": CONTENT_TYPE_LATEST})
    except Exception as error:
        log.exception("cannot collect the metrics")
        cause = f"{type(error).__name__}: {error}"
        return _lines(500, f"cannot collect the metrics ({cause}): the log has the traceback")


def _lines(status: int, *lines: str) -> Answer:
    return Answer(status, "".join(f"{line}\n" for line in lines).encode(errors="replace"))
