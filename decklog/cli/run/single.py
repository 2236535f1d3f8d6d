"""`decklog run`: every part on one machine.

The watcher and the worker share this process. The recorder has its own, so that SQL never holds up a
reconcile; so has the console, from its first request on, and NATS unless a URL names one. The first
recorder is a fork of this process.
"""

import asyncio
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from decklog.cli.main import main as entry_point
from decklog.cli.options import controller_option, database_option, local_nats_file
from decklog.cli.run.console import TOKEN_VARIABLE, announced, console_access
from decklog.cli.run.parts import (
    cluster_options,
    connected,
    extra_feeds,
    hosted_controllers,
    kind_option,
    shadow_option,
)
from decklog.cli.run.recorder import fitted_size, retention_arguments, retention_options
from decklog.cli.run.reload import reload_option
from decklog.cli.run.webhooks import WebhookOptions, webhook_options
from decklog.process.files import write_private
from decklog.process.nats import NatsServer
from decklog.process.spare import Spare

if TYPE_CHECKING:
    from decklog.bus import NatsOptions
    from decklog.kube.auth.credentials import Kubeconfig
    from decklog.service.server import Service

log = logging.getLogger("decklog")

_RECORDER_DRAIN_SECONDS = 10
_DISK_SHARE = 5  # EVENTS and HISTORY each get at most one part in so many of the room on the disk.
_DECKLOG = (sys.executable, "-P", "-m", "decklog")


@click.command()
@reload_option
@controller_option
@shadow_option
@kind_option
@database_option
@retention_options
@webhook_options
@cluster_options
def run(
    controllers: Sequence[str],
    shadow: bool,
    kinds: Sequence[str],
    database_url: str,
    retention_age: timedelta | None,
    retention_size: int | None,
    webhooks: WebhookOptions,
    kubeconfig: "Kubeconfig",
    nats: "NatsOptions",
    cluster: str,
    namespaces: Sequence[str],
    serve: Callable[..., None],
) -> None:
    """Run controllers, with everything that they need, against the current kubeconfig."""
    # First, so that the recorder's process gets nothing of the worker's or the controllers'.
    spare = click.get_current_context().with_resource(Spare("decklog", entry_point))

    from decklog.bus.roll import disown_if_copied
    from decklog.cli.run.supervision import Supervisor
    from decklog.console.relay import Relay
    from decklog.kube.client import KubeClient
    from decklog.watcher.watcher import Watcher
    from decklog.workers.access import check_access
    from decklog.workers.worker import Worker

    hosted = hosted_controllers(controllers)
    exclusive = not nats.url
    access = console_access()
    retention = retention_arguments(retention_age, fitted_size(retention_size, database_url))

    async def main(service: "Service") -> None:
        service.may_look = access.shows_metrics
        async with (
            KubeClient(kubeconfig.load) as kube,
            # First, since listing a kind may need its conversion.
            webhooks.serving(
                hosted, service, kubeconfig, namespaces=namespaces, shadow=shadow, server=kube.server
            ) as served,
        ):
            await check_access(kube, hosted, namespaces)
            feeds = await extra_feeds(kube, kinds, namespaces)
            own_nats = children.enter_context(_local_nats()) if exclusive else None
            options = _fitted(nats, own_nats) if own_nats else nats
            environment = _environment(options, database_url, cluster)
            console = Relay([*_DECKLOG, "console", "--socket"], environment | {TOKEN_VARIABLE: access.token})
            async with (
                connected(
                    service, kube, options, cluster, namespaces, patient=bool(served and webhooks.address)
                ) as bus,
                console,
                asyncio.TaskGroup() as group,
            ):
                if exclusive:
                    await bus.resize_logs(options.stream_bytes)
                    await disown_if_copied(bus, local_nats_file().parent)
                service.fallback = console.handle
                children.enter_context(announced(service.url, access))
                recorder = spare.process(["recorder", "--port", "0", *retention], environment)
                children.callback(recorder.stop, grace_seconds=_RECORDER_DRAIN_SECONDS)
                recorder.start()
                registry = service.registry
                watcher = Watcher(
                    bus, kube, registry, feeds=feeds, namespaces=namespaces, exclusive=exclusive
                )
                worker = Worker(
                    bus,
                    kube,
                    registry,
                    hosted,
                    namespaces=namespaces,
                    shadow=shadow,
                    exclusive=exclusive,
                    beside=[watcher.membership],
                    apart=not exclusive,
                    webhooks=served,
                )
                supervisor = Supervisor(bus, own_nats, recorder, watcher.membership.alive)
                tasks = [group.create_task(watcher.run()), group.create_task(supervisor.run())]
                service.health.ok("process")
                await worker.run(service.stopping)
                for task in tasks:
                    task.cancel()

    with ExitStack() as children:
        serve(main)


@contextmanager
def _local_nats() -> Iterator[NatsServer]:
    with NatsServer(local_nats_file().parent, thrifty=True) as server:
        write_private(local_nats_file(), server.url)
        try:
            yield server
        finally:
            local_nats_file().unlink(missing_ok=True)


def _fitted(nats: "NatsOptions", server: NatsServer) -> "NatsOptions":
    """The options for our own NATS, with streams that leave most of the disk to history and to others."""
    from decklog.bus.streams import SMALLEST_LOG_BYTES

    fitting = max(server.usable_bytes() // _DISK_SHARE >> 20 << 20, SMALLEST_LOG_BYTES)
    if fitting < nats.stream_bytes:
        log.info(
            "the disk of %s is small, so EVENTS and HISTORY get %d MiB each", server.directory, fitting >> 20
        )
    return dataclasses.replace(nats, url=server.url, stream_bytes=min(fitting, nats.stream_bytes))


def _environment(nats: "NatsOptions", database_url: str, cluster: str) -> dict[str, str]:
    """URLs hold passwords, so they go in the environment and not on the command line."""
    settings = {
        "NATS_URL": nats.url,
        "NATS_CA": nats.ca_file,
        "NATS_CERT": nats.cert_file,
        "NATS_KEY": nats.key_file,
        "NATS_CREDS": nats.credentials_file,
        "NATS_REPLICAS": nats.replicas,
        "STREAM_MEGABYTES": nats.stream_bytes >> 20,
        "DATABASE_URL": database_url,
        "CLUSTER": cluster,
        "LOG_LEVEL": logging.getLevelName(log.getEffectiveLevel()),
    }
    return os.environ | {f"DECKLOG_{name}": str(value) for name, value in settings.items() if value}
