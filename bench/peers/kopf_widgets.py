"""The widgets controller in kopf: one owned ConfigMap and one status patch each.

It has the fastest fair settings: async handlers on one connection pool, no Events, no peering, and
kopf's bookkeeping in the status, where it costs no request of its own. Unlike the other contenders
it does not watch ConfigMaps, unless BENCH_CHECK_CHILDREN asks it to cache them and check each on start.
"""

import json
import os
from typing import Any

import aiohttp
import kopf

WIDGETS = ("bench.decklog.dev", "v1", "widgets")


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = kopf.StatusDiffBaseStorage()
    settings.persistence.progress_storage = kopf.StatusProgressStorage()
    login = kopf.login_with_kubeconfig(settings=settings)
    memo.session = aiohttp.ClientSession(
        login.server,
        connector=aiohttp.TCPConnector(ssl=login.as_ssl_context(), limit=32),
        headers={**login.as_http_headers(), "Content-Type": "application/apply-patch+yaml"},
        timeout=aiohttp.ClientTimeout(sock_read=60),  # Waiting for a free connection is no failure.
        raise_for_status=True,
    )


@kopf.on.login()
async def log_in(settings: kopf.OperatorSettings, **_: Any) -> kopf.ConnectionInfo | None:
    # By default kopf imports the `kubernetes` package for this, which is slower.
    return kopf.login_with_kubeconfig(settings=settings)


@kopf.on.cleanup()
async def stop(memo: kopf.Memo, **_: Any) -> None:
    await memo.session.close()


@kopf.on.create(*WIDGETS)
@kopf.on.update(*WIDGETS)
async def reconcile(body: kopf.Body, patch: kopf.Patch, memo: kopf.Memo, **_: Any) -> None:
    name, namespace = body.meta.name, body.meta.namespace
    child = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "ownerReferences": [kopf.build_owner_reference(body)]},
        "data": {"value": body.spec["value"]},
    }
    path = f"/api/v1/namespaces/{namespace}/configmaps/{name}?fieldManager=kopf&force=true"
    async with memo.session.patch(path, data=json.dumps(child)) as response:
        await response.read()
    patch.status["observedGeneration"] = body.meta["generation"]


if os.environ.get("BENCH_CHECK_CHILDREN"):

    @kopf.index("v1", "configmaps")
    async def children(name: str, namespace: str, body: kopf.Body, **_: Any) -> dict[tuple[str, str], Any]:
        return {(namespace, name): body.get("data")}

    @kopf.on.resume(*WIDGETS)
    async def check_child(body: kopf.Body, children: kopf.Index, reason: str, **rest: Any) -> None:
        cached = children.get((body.meta.namespace, body.meta.name), [])
        if reason == kopf.Reason.RESUME and dict(body.spec) not in cached:
            await reconcile(body=body, **rest)
