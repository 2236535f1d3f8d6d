"""Workers' webhooks as a deployment runs them, with no NATS at all, behind a stand-in for their Service."""

import asyncio
import base64
import http.client
import itertools
import ssl
import time
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from prometheus_client import CollectorRegistry

from decklog.admission.configurations import Address
from decklog.kube.auth.credentials import Kubeconfig
from decklog.manifests import rbac
from decklog.manifests.webhooks import Serving, versioned_crds, webhook_manifests
from decklog.service.health import Health
from decklog.workers.loading import host
from decklog.workers.webhooks.installed import Installed
from decklog.workers.webhooks.serving import Webhooks


class Deployment:
    """The workers have only the rights that `decklog manifests` prints. They review `watched`, or all."""

    def __init__(self, cluster, plane, directory, *controllers, home, watched="", by_url=True):
        self.cluster, self.home = cluster, home
        self.address = Address.of_installation(home, "decklog")
        self.endpoints, self.records, self.health = [], [], Health()
        self.seconds_ahead = 0
        self._hosted, self._watched = host(controllers, {}), [watched] if watched else []
        self._turns, self._workers, self._connections = itertools.count(), [], set()
        self._service = cluster.call(asyncio.start_server(self._forward, "127.0.0.1", 0))
        self.port = self._service.sockets[0].getsockname()[1]
        rights = rbac(
            [(each, None) for each in controllers],
            name="decklog",
            namespace=home,
            watch_namespaces=self._watched,
        )
        serving = Serving(self.address, f"https://127.0.0.1:{self.port}" if by_url else "")
        self.manifests = webhook_manifests(controllers, serving, watch_namespaces=self._watched)
        self.manifests += versioned_crds(controllers, serving).values()
        cluster.apply(*rights, *self.manifests)
        self.kubeconfig = plane.write_kubeconfig(
            directory / "kubeconfig", token=cluster.token("decklog", home)
        )

    def start(self, **options):
        place = Installed(
            **{"drain_seconds": 0, "settle_seconds": 0.5, "check_seconds": 60} | options,
            address=self.address,
            port=0,
            now=lambda: time.time() + self.seconds_ahead,
        )
        credentials = Kubeconfig(str(self.kubeconfig)).load
        worker = Webhooks(
            self._hosted, place, credentials, CollectorRegistry(), self.health, namespaces=self._watched
        )
        worker.on_record = self.records.append
        self._workers.append(self.cluster.call(worker.__aenter__()))
        self.endpoints.append(worker.port)
        return worker

    def stop(self, worker):
        """As in a cluster, it is told to stop before it is taken out of the Service."""
        worker.drain()
        self.cluster.wait(lambda: self.send(worker, "GET", "/readyz")[0] == 503)
        self.endpoints.remove(worker.port)
        self._workers.remove(worker)
        self.cluster.call(worker.close())

    def close(self):
        for manifest in self.manifests:
            self.cluster.delete(manifest["kind"], manifest["metadata"]["name"], self.home)
        for worker in self._workers:
            self.cluster.call(worker.close())
        self.cluster.call(self._close_service())

    def wake(self):
        """Have the workers look at the time and at their files."""
        notes = {"metadata": {"annotations": {"woken": str(time.time())}}}
        self.cluster.patch("secret", self.address.name, notes, self.home)

    def client(self, webhook="check"):
        configuration = self.cluster.get("ValidatingWebhookConfiguration", self.address.configuration)
        return next(
            each["clientConfig"] for each in configuration["webhooks"] if each["name"].startswith(webhook)
        )

    def path(self):
        return urlsplit(self.client()["url"]).path

    def bundle(self):
        return base64.b64decode(self.client()["caBundle"]).decode()

    def served(self, worker):
        return ssl.get_server_certificate(("127.0.0.1", worker.port))

    def send(self, worker, method, path, body=None, headers=None, *, identity=None):
        context = ssl.create_default_context(cadata=self.bundle())
        if identity is not None:
            identity.configure_cert(context)
        connection = http.client.HTTPSConnection("127.0.0.1", worker.port, context=context, timeout=30)
        try:
            content = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
            connection.request(method, path, content, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    async def _forward(self, reader, writer):
        async def copy(source, sink):
            with suppress(ConnectionError):
                while data := await source.read(2**16):
                    sink.write(data)
            sink.close()

        self._connections.add(asyncio.current_task())
        if not self.endpoints:
            return writer.close()
        port = self.endpoints[next(self._turns) % len(self.endpoints)]
        try:
            from_worker, to_worker = await asyncio.open_connection("127.0.0.1", port)
        except ConnectionError:
            return writer.close()
        await asyncio.gather(copy(reader, to_worker), copy(from_worker, writer))

    async def _close_service(self):
        self._service.close()
        await asyncio.gather(*self._connections, return_exceptions=True)
