"""The operator workloads in kopf: five children of different kinds, and a status.

It applies the children side by side, and neither watches nor checks them.
"""

import asyncio
import json
import os
from typing import Any

import kopf

from bench.peers.children import children, collection

WIDGETS = ("bench.decklog.dev", "v1", "widgets")


@kopf.on.create(*WIDGETS)
@kopf.on.update(*WIDGETS)
async def reconcile(body: kopf.Body, patch: kopf.Patch, memo: kopf.Memo, **_: Any) -> None:
    name, owner = body.meta.name, kopf.build_owner_reference(body)
    metadata = {"name": name, "labels": {"version": body.spec["value"]}, "ownerReferences": [owner]}

    async def apply(resource: str, child: dict[str, Any]) -> None:
        path = f"{collection(resource, child, body.meta.namespace)}/{name}?fieldManager=kopf&force=true"
        async with memo.session.patch(path, data=json.dumps(child | {"metadata": metadata})) as response:
            await response.read()

    await asyncio.gather(*(apply(*each) for each in children(name, body.spec).items()))
    patch.status["observedGeneration"] = body.meta["generation"]


if os.environ.get("BENCH_FINALIZER"):

    @kopf.on.delete(*WIDGETS)
    async def clean_up(**_: Any) -> None:
        """Having this handler makes kopf add its finalizer."""
