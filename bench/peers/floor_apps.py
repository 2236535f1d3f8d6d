"""The least that a Python program can do for the `operator` workload, through libcurl or aiohttp.

It follows the six kinds, and sends six writes for each new generation of a Widget, 64 at a time. It has no
cache, models, comparison, queue, lease or history, and passes over the children's events unread.
"""

import asyncio
import gc
import os
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
import uvloop

from bench.peers.children import children, collection
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import KubeClient

WIDGETS = "/apis/bench.decklog.dev/v1/namespaces/default/widgets"
AT_ONCE = 64
_PLACES = asyncio.Semaphore(AT_ONCE)
_TYPES = {"POST": "application/json", "PATCH": "application/merge-patch+json"}


class Libcurl:
    def __init__(self, kubeconfig: Kubeconfig) -> None:
        self._client = KubeClient(kubeconfig.load)

    async def write(self, method: str, path: str, body: bytes) -> bytes:
        async with _PLACES:
            return await self._client.request(method, path, body=body, content_type=_TYPES[method])

    async def watch(self, path: str) -> AsyncIterator[bytes]:
        async for lines in self._client.lines(path, [("watch", "1")], silence_seconds=3600):
            for line in lines:
                yield line


class Aiohttp:
    def __init__(self, kubeconfig: Kubeconfig) -> None:
        import aiohttp  # Only this contender is to pay for the import.

        credentials = kubeconfig.load()
        tls = ssl.create_default_context(cadata=credentials.route.authorities.decode())
        self._session = aiohttp.ClientSession(
            credentials.route.server,
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),
            headers={"Authorization": credentials.authorization},
            timeout=aiohttp.ClientTimeout(sock_read=3600),
            raise_for_status=True,
        )

    async def write(self, method: str, path: str, body: bytes) -> bytes:
        headers = {"Content-Type": _TYPES[method]}
        async with _PLACES, self._session.request(method, path, data=body, headers=headers) as answer:
            return await answer.read()

    async def watch(self, path: str) -> AsyncIterator[bytes]:
        async with self._session.get(path, params={"watch": "1"}) as answer:
            async for line in answer.content:
                yield line


async def main(client_type: Callable[[Kubeconfig], Libcurl | Aiohttp]) -> None:
    gc.set_threshold(50_000)  # As in decklog.
    client = client_type(Kubeconfig(os.environ["KUBECONFIG"]))
    widgets_at_once = asyncio.Semaphore(AT_ONCE)

    async def write(method: str, path: str, body: dict[str, Any]) -> None:
        await client.write(method, path, msgspec.json.encode(body))

    async def reconcile(widget: dict[str, Any]) -> None:
        name, uid, generation = (widget["metadata"][field] for field in ("name", "uid", "generation"))
        owner = {"apiVersion": widget["apiVersion"], "kind": "Widget", "name": name, "uid": uid}
        metadata = {"name": name, "labels": {"version": widget["spec"]["value"]}}
        metadata["ownerReferences"] = [owner | {"controller": True}]
        method, suffix = ("POST", "") if generation == 1 else ("PATCH", f"/{name}")
        async with widgets_at_once:
            await asyncio.gather(
                *(
                    write(
                        method,
                        collection(resource, child, "default") + suffix,
                        child | {"metadata": metadata},
                    )
                    for resource, child in children(name, widget["spec"]).items()
                )
            )
            await write("PATCH", f"{WIDGETS}/{name}/status", {"status": {"observedGeneration": generation}})

    async def pass_over(path: str) -> None:
        async for _ in client.watch(path):
            pass

    async with asyncio.TaskGroup() as tasks:
        for resource, child in children("", {"value": ""}).items():
            tasks.create_task(pass_over(collection(resource, child, "default")))
        async for line in client.watch(WIDGETS):
            widget = msgspec.json.decode(line)["object"]
            if widget.get("status", {}).get("observedGeneration") != widget["metadata"]["generation"]:
                tasks.create_task(reconcile(widget))


if __name__ == "__main__":
    uvloop.run(main({"floor": Libcurl, "floor-aiohttp": Aiohttp}[sys.argv[1]]))
