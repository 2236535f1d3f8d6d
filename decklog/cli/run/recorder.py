"""`decklog recorder`, and the retention options that `run` shares."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from decklog.api.declaring.settings import parse_duration
from decklog.cli import options
from decklog.errors import DecklogError
from decklog.models.quantity import Quantity

if TYPE_CHECKING:
    from decklog.bus import NatsOptions
    from decklog.service.server import Service

_NO_LIMIT = ("off", "none", "0")
# A limit below these is far likelier to be a forgotten unit than a decision to lose all history.
# An hour also refuses 12M or 36m, typed for months.
_LEAST_AGE = timedelta(hours=1)
_LEAST_BYTES = 10_000_000
_SQLITE = "sqlite:///"


def _age(_: click.Context, __: click.Parameter, text: str) -> timedelta | None:
    if (text := text.strip().lower()) in _NO_LIMIT:
        return None
    try:
        if (age := parse_duration(text)) >= _LEAST_AGE:
            return age
    except (ValueError, OverflowError):
        pass
    raise click.BadParameter("write a duration of at least 1h, such as 12h or 30d, or off")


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


def fitted_size(size: int | None, database_url: str) -> int | None:
    """The default size limit is cut down to half the disk of an SQLite file. One that was given stands.

    It follows the disk's whole size, so that others who fill the disk for a while cost no history, and it is
    never less than the file has already.
    """
    source = click.get_current_context().get_parameter_source("retention_size")
    if size is None or source is not ParameterSource.DEFAULT or not database_url.startswith(_SQLITE):
        return size
    file, held = Path(database_url.removeprefix(_SQLITE)).expanduser().absolute(), 0
    with suppress(OSError):  # The recorder says what is wrong with the file.
        held = file.stat().st_size
    with suppress(OSError):
        # Some network and FUSE file systems give no size.
        if total := shutil.disk_usage(next(filter(Path.exists, file.parents))).total:
            return min(size, max(total // 2, held, _LEAST_BYTES))
    return size


def retention_arguments(age: timedelta | None, size: int | None) -> list[str]:
    """The options that give a recorder these limits."""
    seconds = f"{age.total_seconds():.0f}s" if age else "off"
    return ["--retention-age", seconds, "--retention-size", str(size or "off")]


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
)
"""Gives the command `retention_age` and `retention_size`, each None for no limit."""


@click.command()
@options.nats_options
@options.database_option
@options.cluster_option
@retention_options
@options.service_options()
def recorder(
    nats: NatsOptions,
    database_url: str,
    cluster: str,
    retention_age: timedelta | None,
    retention_size: int | None,
    serve: Callable[..., None],
) -> None:
    """Store events and reconciles from NATS in SQL. A second recorder stands by."""
    from decklog.bus import Bus
    from decklog.service.server import until_stopped
    from decklog.store.recorder import run_recorder
    from decklog.store.retention.pruning import Retention

    if not nats.url:
        raise DecklogError("the recorder needs NATS: set DECKLOG_NATS_URL, or use `decklog run`")
    retention = Retention(age=retention_age, size_bytes=retention_size)

    async def main(service: Service) -> None:
        async with Bus.open(nats, cluster, service.health) as bus:
            await until_stopped(service, run_recorder(bus, database_url, retention, service.health))

    serve(main)
