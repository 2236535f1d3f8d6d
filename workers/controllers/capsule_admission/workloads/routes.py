"""Gateways and routes: their classes and hostnames (Capsule's internal/webhook/gateway and rules)."""

from typing import Any

from decklog import replace

from ...capsule_tenant.models import ROUTE_KEY, GatewayClass
from ..declaration import MEMBERS, Review, controller
from ..enforce.hostnames import Gateway, GRPCRoute, HTTPRoute, ListenerSet, Route, TLSRoute, judge_hosts
from .bounds import EDITS, bounds_of
from .classes import check_class

ROUTES = (HTTPRoute, GRPCRoute, TLSRoute, ListenerSet, Route)

controller.secret_fields(*ROUTE_KEY)


@controller.mutates(Gateway, namespace_labels=MEMBERS, match_conditions=[EDITS])
async def complete_gateway(gateway: Gateway, ctx: Review) -> Gateway:
    bounds = None if gateway.spec.gateway_class_name else await bounds_of(ctx, gateway)
    if bounds is None or (allowed := bounds.limits.gateway_options.allowed_classes) is None:
        return gateway
    return replace(gateway, spec=replace(gateway.spec, gateway_class_name=allowed.default))


@controller.validates(Gateway, namespace_labels=MEMBERS, match_conditions=[EDITS])
async def check_gateway(gateway: Gateway, ctx: Review) -> None:
    spec = gateway.spec
    if (ctx.old is None or ctx.old.spec != spec) and (bounds := await bounds_of(ctx, gateway)):
        await check_class(
            ctx, bounds.limits.gateway_options.allowed_classes, GatewayClass, spec.gateway_class_name
        )
        judge_hosts(await bounds.judge(), "Gateway", spec.hosts())


async def check_route(route: Any, ctx: Review) -> None:
    if (ctx.old is None or ctx.old.spec != route.spec) and (bounds := await bounds_of(ctx, route)):
        judge_hosts(await bounds.judge(), ctx.kind.kind, route.spec.hosts())


for _model in ROUTES:
    controller.validates(_model, namespace_labels=MEMBERS, match_conditions=[EDITS])(check_route)
