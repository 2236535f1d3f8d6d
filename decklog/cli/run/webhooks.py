"""The options by which `decklog worker` and `decklog run` serve webhooks, and the start of those."""

import functools
import ipaddress
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from decklog.admission.configurations import PORT, Address
from decklog.cli.options import Command, combined, option
from decklog.errors import DecklogError
from decklog.service.hosts import Network, host_name, is_loopback
from decklog.workers.loading import Hosted

if TYPE_CHECKING:
    from decklog.kube.auth.credentials import Kubeconfig
    from decklog.service.server import Service
    from decklog.workers.webhooks.serving import Webhooks

log = logging.getLogger("decklog.webhooks")


@dataclass(frozen=True)
class WebhookOptions:
    address: Address | None
    host: str
    port: int
    certificates: Path | None
    client_ca: Path | None
    callers: tuple[Network, ...]

    @asynccontextmanager
    async def serving(
        self,
        hosted: Sequence[Hosted],
        service: "Service",
        kubeconfig: "Kubeconfig",
        *,
        namespaces: Sequence[str],
        shadow: bool,
        server: str = "",
    ) -> AsyncIterator["Webhooks | None"]:
        """Without an address, they are registered here, provided that the API `server` is on this machine."""
        names = ", ".join(each.controller.name for each in hosted if each.controller.has_webhooks)
        needy = ", ".join(each.controller.name for each in hosted if each.controller.webhooks_required)
        if needy and namespaces and not shadow:
            raise DecklogError(f"{needy} must review all namespaces: leave out --watch-namespace")

        def go_on_without(cause: object) -> None:
            if needy and not shadow:
                raise DecklogError(f"{needy} is not safe to run without its webhooks: {cause}")
            log.warning("the webhooks of %s are not served: %s", names, cause)

        if not names or not (self.address or is_loopback(host_name(server))):
            if names:
                go_on_without("apply `decklog manifests`, and pass --webhooks")
            yield None
            return
        from decklog.workers.webhooks.installed import Installed
        from decklog.workers.webhooks.local import Local, Unreached
        from decklog.workers.webhooks.serving import Webhooks

        place: Installed | Local = Local(credentials=kubeconfig.load)
        if self.address:
            place = Installed(**vars(self))
            if not (self.client_ca or self.callers or is_loopback(self.host)):
                log.warning(
                    "whoever can read the webhook configurations and reach port %d can put false reviews "
                    "in history: pass --webhook-client-ca or --webhook-callers",
                    self.port,
                )
        webhooks = Webhooks(
            hosted,
            place,
            kubeconfig.load,
            service.registry,
            service.health,
            namespaces=namespaces,
            shadow=shadow,
        )
        async with AsyncExitStack() as stack:
            try:
                served = await stack.enter_async_context(webhooks)
            except Unreached as error:
                go_on_without(error)
                served = None
            yield served


def _address(_: click.Context, __: click.Parameter, text: str | None) -> Address | None:
    if not (text := (text or "").strip()):
        return None
    if len(parts := text.split("/")) != 2 or not all(parts):
        raise click.BadParameter("write the Service that `decklog manifests` prints as NAMESPACE/NAME")
    return Address(*parts)


def _networks(_: click.Context, __: click.Parameter, text: str | None) -> tuple[Network, ...]:
    try:
        return tuple(map(ipaddress.ip_network, (text or "").replace(",", " ").split()))
    except ValueError as error:
        raise click.BadParameter(f"{error}: write them like 10.0.0.0/28,10.0.1.5") from None


def _gathered(command: Command) -> Command:
    @functools.wraps(command)
    def gathered(
        webhooks: Address | None,
        webhook_port: int,
        webhook_certs: Path | None,
        webhook_client_ca: Path | None,
        webhook_callers: tuple[Network, ...],
        **arguments: Any,
    ) -> Any:
        if webhooks is None and (webhook_certs or webhook_client_ca or webhook_callers):
            raise click.UsageError(
                "--webhook-certs, --webhook-client-ca and --webhook-callers go with --webhooks"
            )
        host = click.get_current_context().params["host"]
        options = WebhookOptions(
            webhooks, host, webhook_port, webhook_certs, webhook_client_ca, webhook_callers
        )
        return command(webhooks=options, **arguments)

    return gathered


webhook_options = combined(
    option(
        "--webhooks",
        metavar="NAMESPACE/NAME",
        callback=_address,
        help="Serve webhooks behind this Service, which `decklog manifests` prints.",
    ),
    click.option(
        "--webhook-port", type=click.IntRange(0, 65535), default=PORT, show_default=True, help="On --host."
    ),
    option(
        "--webhook-certs",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="A folder with your own tls.crt, tls.key and, for decklog to inject, ca.crt.",
    ),
    option(
        "--webhook-client-ca",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Also require a client certificate that this CA has signed.",
    ),
    option(
        "--webhook-callers",
        metavar="NETWORKS",
        callback=_networks,
        help="Take calls only from these addresses or networks, separated by commas.",
    ),
    _gathered,
)
"""Gives the command `webhooks: WebhookOptions`."""
