"""`decklog recorder`, and the retention options that `run` shares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from decklog.api.quantity import Quantity
from decklog.api.settings import parse_duration
from decklog.cli import options
from decklog.errors import DecklogError

if TYPE_CHECKING:
    from decklog.bus import NatsOptions
    from decklog.service.server import Service
    from decklog.store.retention import Retention

_NO_LIMIT = ("off", "none", "0")
# A limit below these is far likelier a forgotten unit than a wish to lose all history.
_LEAST_AGE = timedelta(minutes=10)
_LEAST_BYTES = 10_000_000


def _age(_: click.Context, __: click.Parameter, text: str) -> timedelta | None:
    if (text := text.strip().lower()) in _NO_LIMIT:
        return None
    try:
        if (age := parse_duration(text)) >= _LEAST_AGE:
            return age
    except (ValueError, OverflowError):
        pass
    raise click.BadParameter("write a duration of at least 10m, such as 12h or 30d, or off")


def _size(_: click.Context, __: click.Parameter, text: str) -> int | None:
    if text.strip().lower() in _NO_LIMIT:
        return None
    try:
        quantity = Quantity.parse(text.replace(" ", "").upper().removesuffix("B").replace("I", "i"))
        if (size := int(float(quantity))) >= _LEAST_BYTES:
            return size
    except (DecklogError, OverflowError):
        pass
    raise click.BadParameter("write a size of at least 10MB, such as 500MB or 20Gi, or off")


def _retention(command: options.Command) -> options.Command:
    @functools.wraps(command)
    def retaining(retention_age: timedelta | None, retention_size: int | None, **arguments: Any) -> Any:
        from decklog.store.retention import Retention

        return command(retention=Retention(age=retention_age, size_bytes=retention_size), **arguments)

    return retaining


retention_options = options.combined(
    # Two weeks leave a full week to replay against an upgrade.
    options.option(
        "--retention-age",
        default="14d",
        show_default=True,
        callback=_age,
        help="Prune older history, or off.",
    ),
    options.option(
        "--retention-size",
        default="5GB",
        show_default=True,
        callback=_size,
        help="Prune the oldest history of this cluster beyond this size, or off.",
    ),
    _retention,
)
"""Passes `retention: Retention`."""


@click.command()
@options.nats_options
@options.database_option
@options.cluster_option
@retention_options
@options.service_options()
def recorder(
    nats: NatsOptions, database_url: str, cluster: str, retention: Retention, serve: Callable[..., None]
) -> None:
    """Store events and reconciles from NATS in SQL. A second recorder stands by."""
    from decklog.bus import Bus
    from decklog.service.server import until_stopped
    from decklog.store.recorder import run_recorder

    if not nats.url:
        raise DecklogError("the recorder needs NATS: set DECKLOG_NATS_URL, or use `decklog run`")

    async def main(service: Service) -> None:
        async with Bus.open(nats, cluster, service.health) as bus:
            await until_stopped(service, run_recorder(bus, database_url, retention, service.health))

    serve(main)
