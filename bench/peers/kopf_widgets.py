"""The widgets controller in kopf: one owned ConfigMap and one status patch each.

It has the fastest fair settings: async handlers on one connection pool, no Events, no peering, and
kopf's bookkeeping in the status, where it costs no request of its own. Unlike the other contenders
it never checks a ConfigMap that it has written, and caches them only when BENCH_CACHE_CHILDREN is set.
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
        connector=aiohttp.TCPConnector(ssl=login.as_ssl_context(), limit=64),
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


if os.environ.get("BENCH_CACHE_CHILDREN"):
    children: dict[tuple[str, str], kopf.RawBody] = {}

    # Not `kopf.index`, whose start-up is quadratic in the number of objects (kopf 1.45).
    @kopf.on.event("v1", "configmaps")
    async def cache_child(event: kopf.RawEvent, name: str, namespace: str, **_: Any) -> None:
        children[namespace, name] = event["object"]
