"""The widgets controller in decklog: one owned ConfigMap and one status patch each."""

from decklog import Context, Controller, Metadata, Model, Resource
from decklog.kinds import ConfigMap


class WidgetSpec(Model):
    value: str


class WidgetStatus(Model):
    observed_generation: int = 0


class Widget(Resource, api="bench.decklog.dev/v1"):
    spec: WidgetSpec
    status: WidgetStatus = WidgetStatus()


widgets = Controller("widgets", Widget, owns=[ConfigMap])


@widgets.reconciler
async def reconcile(widget: Widget, ctx: Context) -> None:
    metadata = Metadata(name=widget.metadata.name, namespace=widget.metadata.namespace)
    await ctx.ensure(ConfigMap(metadata=metadata, data={"value": widget.spec.value}))
    await ctx.set_status(widget, observed_generation=widget.metadata.generation)
