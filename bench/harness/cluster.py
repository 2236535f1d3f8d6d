"""A fresh control plane, and the client that feeds and observes it.

Contenders log in as a ServiceAccount that three FlowSchemas single out. The API server therefore
counts their reads and writes apart from the harness's and its own, and throttles none of them.
"""

import asyncio
import contextlib
import json
import shutil
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from decklog.errors import DecklogError
from decklog.sandbox import ControlPlane

Object = dict[str, Any]

ACCOUNT = "contender"
_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_WRITES = ["create", "update", "patch", "delete", "deletecollection"]
# The verbs and resources of each FlowSchema. A request counts for the first that fits it.
_FLOWS = {
    "leases": (_WRITES, ["leases"]),
    "writes": (_WRITES, ["*"]),
    "reads": (["get", "list", "watch"], ["*"]),
}
_DISPATCHED = "apiserver_flowcontrol_dispatched_requests_total"
_REQUESTS_AT_ONCE = 16
_LONGEST_EVENT_BYTES = 2**22


class Requests(NamedTuple):
    reads: int
    writes: int


class View:
    """The objects of one collection by name, kept current by a watch."""

    def __init__(self, objects: Iterable[Object]) -> None:
        self.objects = {key(item): item for item in objects}
        self._listeners: set[Callable[[Object], None]] = set()

    def update(self, item: Object, *, deleted: bool) -> None:
        if deleted:
            del self.objects[key(item)]
        else:
            self.objects[key(item)] = item
        for listener in self._listeners:
            listener(item)

    async def wait_for(self, count: int, is_right: Callable[[Object], bool]) -> float:
        """Wait until `count` objects are right at once, and return when that was."""
        right = {name for name, item in self.objects.items() if is_right(item)}

        def completes(item: Object) -> bool:
            name = key(item)
            (right.add if name in self.objects and is_right(item) else right.discard)(name)
            return len(right) >= count

        return time.perf_counter() if len(right) >= count else await self.wait_change(completes)

    async def wait_change(self, matches: Callable[[Object], bool]) -> float:
        """Wait for the next change that matches, and return when it arrived."""
        arrived: asyncio.Future[float] = asyncio.get_running_loop().create_future()

        def listener(item: Object) -> None:
            if not arrived.done() and matches(item):
                arrived.set_result(time.perf_counter())

        self._listeners.add(listener)
        try:
            return await arrived
        finally:
            self._listeners.remove(listener)


class Cluster:
    """One run's control plane. Contenders get `kubeconfig`, and keep their files in `directory`."""

    def __init__(self, plane: ControlPlane, session: aiohttp.ClientSession) -> None:
        self.plane = plane
        self.directory = plane.directory.parent
        self.kubeconfig = self.directory / "kubeconfig"
        self.home = self.directory / "home"
        self.home.mkdir(mode=0o700)
        self._state = (plane.directory / "etcd", self.home)
        self._session = session
        self._tasks: list[asyncio.Task[None]] = []
        self.failure: DecklogError | None = None
        self._run = asyncio.current_task()

    async def install(self, manifests: str) -> None:
        """Create CRDs from YAML, and wait until they are served."""
        self.plane.kubectl("create", "--filename=-", stdin=manifests)
        # `kubectl wait` fails on a CRD whose conditions are still null.
        while not all(is_true(crd, "Established") for crd in await self.items(_CRDS)):
            await asyncio.sleep(0.1)
        # The first request for a kind starts its watch cache, and is told to retry a second later.
        self.plane.kubectl("get", ",".join(crd["metadata"]["name"] for crd in await self.items(_CRDS)))

    async def create(self, path: str, body: Object) -> Object:
        return msgspec.json.decode(await self._send("POST", path, json=body))

    async def patch(self, path: str, body: Object) -> Object:
        headers = {"Content-Type": "application/merge-patch+json"}
        return msgspec.json.decode(await self._send("PATCH", path, json=body, headers=headers))

    async def delete(self, path: str) -> None:
        await self._send("DELETE", path)

    async def items(self, path: str) -> list[Object]:
        return msgspec.json.decode(await self._send("GET", path))["items"]

    async def view(self, path: str) -> View:
        """Follow a collection until the run ends."""
        listing = msgspec.json.decode(await self._send("GET", path))
        view = View(listing["items"])
        self.supervise(self._follow(path, listing["metadata"]["resourceVersion"], view))
        return view

    async def requests(self) -> Requests:
        """Return how many requests the API server has taken from contenders."""
        counts = await self._dispatched()
        return Requests(counts["reads"], counts["writes"] + counts["leases"])

    async def object_writes(self) -> int:
        """Return their writes to anything but Leases, which even an idle contender renews."""
        return (await self._dispatched())["writes"]

    def save(self, copy: Path) -> None:
        """Copy the cluster's objects and the contender's files. The cluster must have stopped."""
        for source in self._state:
            shutil.copytree(source, copy / source.name)

    def restore(self, copy: Path) -> None:
        """Start again from what `save` copied, here or in another run."""
        self.plane.apiserver.kill()
        self.plane.etcd.stop()
        for target in self._state:
            shutil.rmtree(target)
            shutil.copytree(copy / target.name, target)
        self.plane.etcd.start()
        self.plane.apiserver.start()
        _issue_kubeconfig(self)

    def supervise(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Run something in the background until the run ends, which its failure brings about at once."""

        async def supervised() -> None:
            try:
                await work
            except Exception as error:
                self.failure = DecklogError(str(error) or repr(error))
                self._run.cancel()

        self._tasks.append(asyncio.create_task(supervised()))
        return self._tasks[-1]

    async def _dispatched(self) -> dict[str, int]:
        lines = (await self._send("GET", "/metrics")).decode().splitlines()
        families = text_string_to_metric_families("\n".join(x for x in lines if x.startswith(_DISPATCHED)))
        counts = {sample.labels["flow_schema"]: sample.value for f in families for sample in f.samples}
        return {flow: int(counts.get(f"{ACCOUNT}-{flow}", 0)) for flow in _FLOWS}

    async def _send(self, method: str, path: str, **options: Any) -> bytes:
        async with self._session.request(method, path, **options) as response:
            body = await response.read()
        if not response.ok:
            raise DecklogError(f"{method} {path} failed: {body.decode()}")
        return body

    async def _follow(self, path: str, version: str, view: View) -> None:
        while True:  # The server ends a watch that falls behind.
            query = {"watch": "true", "resourceVersion": version}
            async with self._session.get(path, params=query, raise_for_status=True) as response:
                async for line in response.content:
                    event = msgspec.json.decode(line)
                    if event["type"] == "ERROR":
                        raise DecklogError(f"watching {path} failed: {event['object']['message']}")
                    version = event["object"]["metadata"]["resourceVersion"]
                    view.update(event["object"], deleted=event["type"] == "DELETED")


@contextlib.asynccontextmanager
async def fresh_cluster(directory: Path) -> AsyncIterator[Cluster]:
    with ControlPlane(directory / "control-plane") as plane:
        async with aiohttp.ClientSession(
            plane.url,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.ca_file), limit=0),
            headers={"Authorization": f"Bearer {plane.token}"},
            timeout=aiohttp.ClientTimeout(),  # The run as a whole has a deadline.
            read_bufsize=_LONGEST_EVENT_BYTES,
        ) as session:
            cluster = Cluster(plane, session)
            _admit_contenders(cluster)
            try:
                yield cluster
            except asyncio.CancelledError:
                if cluster.failure:
                    raise cluster.failure from None
                raise
            finally:
                for task in cluster._tasks:
                    task.cancel()
                await asyncio.gather(*cluster._tasks, return_exceptions=True)


async def send_all(requests: Iterable[Awaitable[Any]]) -> None:
    """Make requests as fast as the API server takes them. Pass a generator."""
    remaining = iter(requests)

    async def sender() -> None:
        for request in remaining:
            await request

    await asyncio.gather(*(sender() for _ in range(_REQUESTS_AT_ONCE)))


def key(item: Object) -> str:
    metadata = item["metadata"]
    return f"{metadata.get('namespace', '')}/{metadata['name']}"


def is_true(item: Object, condition: str) -> bool:
    conditions = item.get("status", {}).get("conditions") or []
    return any(each["type"] == condition and each["status"] == "True" for each in conditions)


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise DecklogError(f"wrong final state: {problem}")


def _admit_contenders(cluster: Cluster) -> None:
    kubectl = cluster.plane.kubectl
    subject = {"kind": "ServiceAccount", "serviceAccount": {"namespace": "default", "name": ACCOUNT}}
    anywhere = {"apiGroups": ["*"], "namespaces": ["*"], "clusterScope": True}
    for precedence, (flow, (verbs, resources)) in enumerate(_FLOWS.items(), start=1000):
        rule = {
            "subjects": [subject],
            "resourceRules": [{"verbs": verbs, "resources": resources, **anywhere}],
            "nonResourceRules": [{"verbs": verbs, "nonResourceURLs": ["*"]}] if resources == ["*"] else [],
        }
        schema = {
            "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
            "kind": "FlowSchema",
            "metadata": {"name": f"{ACCOUNT}-{flow}"},
            "spec": {
                "priorityLevelConfiguration": {"name": "exempt"},
                "matchingPrecedence": precedence,
                "rules": [rule],
            },
        }
        kubectl("create", "--filename=-", stdin=json.dumps(schema))
    kubectl("create", "serviceaccount", ACCOUNT)
    role = ["--clusterrole=cluster-admin", f"--serviceaccount=default:{ACCOUNT}"]
    kubectl("create", "clusterrolebinding", ACCOUNT, *role)
    _issue_kubeconfig(cluster)


def _issue_kubeconfig(cluster: Cluster) -> None:
    token = cluster.plane.kubectl("create", "token", ACCOUNT, "--duration=24h")
    cluster.plane.write_kubeconfig(cluster.kubeconfig, token=token)
