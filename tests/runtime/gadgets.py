"""A small controller for the runtime's tests. Each Gadget gets a ConfigMap and a status."""

from decklog import Condition, Context, Controller, Metadata, Model, Resource, field
from decklog.kinds import ConfigMap


class GadgetSpec(Model):
    value: str = ""


class GadgetStatus(Model):
    value: str = ""
    conditions: list[Condition] = []


class Gadget(Resource, api="runtime.decklog.test/v1"):
    spec: GadgetSpec
    status: GadgetStatus = field(default_factory=GadgetStatus)


def gadget(namespace, name, value="1"):
    return Gadget(metadata=Metadata(namespace=namespace, name=name), spec=GadgetSpec(value=value))


gadgets = Controller("gadgets", Gadget, owns=[ConfigMap])


@gadgets.reconciler
async def reconcile(gadget: Gadget, ctx: Context) -> None:
    if gadget.spec.value == "raise":
        raise ValueError("the gadget asked for it")
    await ctx.ensure(
        ConfigMap(metadata=Metadata(name=gadget.metadata.name), data={"value": gadget.spec.value})
    )
    await ctx.set_status(gadget, Condition.of("Ready", True, "Done"), value=gadget.spec.value)
