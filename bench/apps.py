"""The operator workloads in decklog: five children of different kinds, and a status.

With BENCH_FINALIZER set, each Widget also has a finalizer. `plain` is a `def` reconciler, without that.
"""

import os

from decklog import Context, Controller, LabelSelector, Metadata, Model, Resource, SyncContext
from decklog.kinds import (
    ConfigMap,
    Container,
    Deployment,
    DeploymentSpec,
    PodSpec,
    PodTemplateSpec,
    PolicyRule,
    Role,
    Service,
    ServiceAccount,
    ServicePort,
    ServiceSpec,
)

_FINALIZER = "bench.decklog.dev/cleanup" if os.environ.get("BENCH_FINALIZER") else ""
_CHILDREN = [ConfigMap, ServiceAccount, Role, Service, Deployment]


class WidgetSpec(Model):
    value: str
    payload: str = ""


class WidgetStatus(Model):
    observed_generation: int = 0


class Widget(Resource, api="bench.decklog.dev/v1"):
    spec: WidgetSpec
    status: WidgetStatus = WidgetStatus()


def children(widget: Widget) -> list[Resource]:
    name, value = widget.metadata.name, widget.spec.value
    metadata, selector = Metadata(name=name, labels={"version": value}), {"app": name}
    pod = PodSpec(service_account_name=name, containers=[Container(name="main", image=f"shop:{value}")])
    template = PodTemplateSpec(metadata=Metadata(labels=selector), spec=pod)
    rule = PolicyRule(api_groups=[""], resources=["configmaps"], resource_names=[name], verbs=["get"])
    return [
        ConfigMap(metadata=metadata, data={"value": value, "payload": widget.spec.payload}),
        ServiceAccount(metadata=metadata),
        Role(metadata=metadata, rules=[rule]),
        Service(
            metadata=metadata,
            spec=ServiceSpec(cluster_ip="None", selector=selector, ports=[ServicePort(port=80)]),
        ),
        Deployment(
            metadata=metadata,
            spec=DeploymentSpec(selector=LabelSelector(match_labels=selector), template=template),
        ),
    ]


apps = Controller("apps", Widget, owns=_CHILDREN)
plain = Controller("plain", Widget, owns=_CHILDREN)


@apps.reconciler
async def reconcile(widget: Widget, ctx: Context) -> None:
    if widget.metadata.deletion_timestamp:
        await ctx.remove_finalizer(widget, _FINALIZER)
        return
    if _FINALIZER:
        await ctx.add_finalizer(widget, _FINALIZER)
    await ctx.ensure(children(widget))
    await ctx.set_status(widget, observed_generation=widget.metadata.generation)


@plain.reconciler
def reconcile_plainly(widget: Widget, ctx: SyncContext) -> None:
    ctx.ensure(children(widget))
    ctx.set_status(widget, observed_generation=widget.metadata.generation)
