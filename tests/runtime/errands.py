"""A controller that runs whatever a test puts in WORK, once, as the reconcile of a new Errand."""

import itertools
from typing import Literal

from decklog import (
    Controller,
    DecklogError,
    Model,
    Object,
    Resource,
)
from decklog.data.streams.records import TriggerType
from decklog.kinds import ConfigMap, Secret, Service, ServiceAccount
from decklog.manifests import crd

NS, API, HOLD = "answers", "answers.decklog.test/v1", "decklog.test/hold"
Errand = Object.of(API, "Errand")
Octopus = Object.of(API, "Octopus")  # Its plural is octopi.
Endpoints = Object.of("v1", "Endpoints")
Lease = Object.of("coordination.k8s.io/v1", "Lease")
AnySecret = Object.of("v1", "Secret")


class Mode(Model):
    mode: Literal["a", "b"] | None = "a"


class Switch(Resource, api=API, crd=True):
    spec: Mode
    status: Mode | None = None


def definition(kind, *, plural=None, status=True, api=API):
    made = crd(Object.of(api, kind, plural=plural), strict=False)
    if not status:
        del made["spec"]["versions"][0]["subresources"]
    return made


errands = Controller("errands", Errand, owns=[ConfigMap, Lease, Octopus, Secret, Switch])
errands.reads(ConfigMap)
errands.reads(Octopus)
errands.watches(
    ServiceAccount,
    lambda account, view: view.list(ConfigMap, namespace=account.metadata.labels.get("in", NS)) and [],
)
errands.allow(Endpoints, "get", "list")
errands.allow(Service, "get", "create", "patch")
for group in ("answers.decklog.test", "gone.decklog.test"):
    errands.allow(f"*.{group}", "*")
errands.allow("nodes", "get", "list")
errands.allow("configmaps", "get", "list")
WORK, RESULTS, NUMBERS = {}, {}, itertools.count()


@errands.reconciler
async def reconcile(errand, ctx):
    if ctx.triggers[0].type is TriggerType.ADDED and ctx.triggers[0].ref.kind == "Errand":
        try:
            RESULTS[ctx.key.name] = await WORK[ctx.key.name](ctx)
        except DecklogError as error:
            RESULTS[ctx.key.name] = error
            raise  # So that a replay must end with the same error.
