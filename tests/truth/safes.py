"""A controller that makes every kind of write, and a rig whose history goes to both databases at once."""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager, suppress

import msgspec
from click.testing import CliRunner
from msgspec.structs import replace

from decklog import Context, Controller, Metadata, Model, Resource
from decklog.bus import Bus, NatsOptions
from decklog.bus.membership import Membership
from decklog.cli.main import decklog
from decklog.data.streams.events import feeds_of
from decklog.data.streams.members import BeatContent
from decklog.kinds import ConfigMap, Job, Secret, ServiceAccount
from decklog.models.resource import kind_of
from decklog.service.health import Health
from decklog.store.db import positions
from decklog.store.db.database import Database
from decklog.store.ingest import kept
from decklog.store.recorder import run_recorder
from decklog.store.retention.pruning import Retention
from decklog.testing import wait

HOLD = "truth.decklog.test/hold"
POD = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}
JOB = {"metadata": {}, "spec": {"template": {"spec": POD}}}


class SafeSpec(Model):
    value: str = ""
    children: int = 0
    does: list[str] = []
    """Of `secret`, `job`, `hold`, `account`, `remote`, `label`, `unlabel`, `delete` and `force-delete`."""


class Safe(Resource, api="truth.decklog.test/v1"):
    spec: SafeSpec


class Gate:
    """While it is shut, a reconcile waits at it, after its reads and before its writes."""

    def __init__(self):
        self.open, self.reached = threading.Event(), threading.Event()
        self.open.set()

    def __enter__(self):
        self.reached.clear()
        self.open.clear()
        return self

    def __exit__(self, *exc_info):
        self.open.set()

    async def wait(self):
        self.reached.set()
        while not self.open.is_set():
            await asyncio.sleep(0.01)


gate = Gate()


def safes(*, version="1", suffix="", kinds=(ConfigMap, Secret, Job)):
    controller = Controller("safes", Safe, owns=kinds, version=version)
    for kind in kinds:
        controller.reads(kind)
    controller.allow(ServiceAccount, "get", "create", "patch")

    @controller.reconciler
    async def keep(safe: Safe, ctx: Context) -> None:
        name, spec = safe.metadata.name, safe.spec
        if ConfigMap not in kinds:
            return
        other = ctx.get(ConfigMap, f"{name}-other")
        children = [ctx.get(ConfigMap, f"{name}-{number}") for number in range(spec.children)]
        await gate.wait()
        if safe.terminating:
            await ctx.remove_finalizer(safe, HOLD)
            return
        for number in range(len(children)):
            meta = Metadata(name=f"{name}-{number}")
            await ctx.ensure(ConfigMap(metadata=meta, data={"value": spec.value + suffix}))
        if "hold" in spec.does:
            await ctx.add_finalizer(safe, HOLD)
        if "secret" in spec.does:
            data = {"token": spec.value, "user": "MARKER-user"}
            await ctx.ensure(Secret(metadata=Metadata(name=name), string_data=data))
        if "job" in spec.does and not ctx.list(Job, namespace=safe.metadata.namespace, labels={"safe": name}):
            meta = Metadata(
                namespace=safe.metadata.namespace, generate_name=f"{name}-", labels={"safe": name}
            )
            await ctx.create(replace(msgspec.convert(JOB, Job), metadata=meta))
        if "account" in spec.does:
            await _keep_label(ctx, ServiceAccount, safe)
        if "remote" in spec.does:
            access = await ctx.fetch(Secret, "access")
            await _keep_label(ctx.remote(access.data["kubeconfig"], "edge"), ConfigMap, safe)
        if other and {"label", "unlabel"} & set(spec.does):
            value = spec.value if "label" in spec.does else None
            if other.metadata.labels.get("safe") != value:
                await ctx.patch(other, {"metadata": {"labels": {"safe": value}}}, force=True)
        if other and {"delete", "force-delete"} & set(spec.does) and not other.terminating:
            await ctx.delete(other, force="force-delete" in spec.does)

    return controller


async def _keep_label(client, model, safe):
    name, namespace, labels = safe.metadata.name, safe.metadata.namespace, {"safe": safe.spec.value}
    if found := await client.fetch(model, name, namespace):
        await client.set_labels(found, labels)
    else:
        await client.create(model(metadata=Metadata(namespace=namespace, name=name, labels=labels)))


class Scene(ExitStack):
    """Every question is put to both databases, which must give the same answer."""

    def __init__(self, rig, namespace, urls):
        super().__init__()
        self.rig, self.namespace, self.urls = rig, namespace, urls
        self.databases = [self.enter_context(Database.open(url)) for url in urls]
        self._tasks = [rig.call(self._start(url)) for url in urls]
        self.callback(lambda: rig.call(self._stop()))
        wait(lambda: hasattr(self, "_bus"))

    async def _start(self, url):
        async def record():
            async with Bus.open(NatsOptions(self.rig.nats.url), "default") as self._bus:
                await run_recorder(self._bus, url, Retention(age=None, size_bytes=None), Health())

        return asyncio.create_task(record())

    async def _stop(self):
        for task in self._tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    @contextmanager
    def keeping_all(self, model):
        """As `--kind` does, have every object of a kind recorded."""
        feeds = feeds_of(kind_of(model), [self.namespace])

        async def want():
            member = Membership(self._bus, "watcher", lambda: BeatContent(feeds=feeds))
            return member, asyncio.create_task(member.run())

        def is_whole(database):
            with database.read() as tx:
                return feeds[0] in kept.read(tx).whole

        async def stop():
            task.cancel()
            await asyncio.wait([task])
            await member.leave()

        member, task = self.rig.call(want())
        try:
            wait(lambda: all(map(is_whole, self.databases)))
            yield
        finally:
            self.rig.call(stop())

    def make(self, name, **spec):
        meta = Metadata(namespace=self.namespace, name=name)
        self.rig.create(Safe(metadata=meta, spec=SafeSpec(**{"value": "one", **spec})), manager="dana")
        self.settle()

    def create(self, kind, name, manager, *, metadata=None, **fields):
        metadata = {"namespace": self.namespace, "name": name, **(metadata or {})}
        self.rig.create({"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}, manager=manager)

    def edit(self, kind, name, manager, **changes):
        self.rig.patch(kind, name, changes, self.namespace, manager=manager)

    def delete(self, kind, name):
        self.rig.delete(kind, name, self.namespace)

    def run_code(self, controller):
        self.rig.stop()
        self.rig.controllers = (controller,)
        self.rig.start()

    def settle(self):
        """Wait until the controller is at rest, and both databases have all that it did."""
        self.rig.settle()
        written = {record.id for record in self.rig.recorded[-50:] if record.writes}
        wait(lambda: not self.rig.worker.world.history.unsent_bytes)
        wait(lambda: all(self._has_all(database, written) for database in self.databases))

    def _has_all(self, database, written):
        stored = self.sql(database, "SELECT id FROM decklog_reconciles WHERE outcome <> 'unknown'")
        events, history = (self.rig.call(each.state()).tail for each in (self._bus.events, self._bus.history))
        with database.read() as tx:
            return (
                written <= {id_ for (id_,) in stored}
                and positions.stored(tx, positions.StoredStream.EVENTS) == events
                and positions.stored(tx, positions.StoredStream.HISTORY).sequence == history.sequence
            )

    @staticmethod
    def sql(database, query):
        with database.read() as tx:
            return [tuple(row) for row in tx.connection.exec_driver_sql(query)]

    def rows(self, query):
        one, other = (self.sql(database, query) for database in self.databases)
        assert one == other
        return one

    def text(self, *arguments):
        """Standard output and standard error together."""
        one, other = (self._invoke(url, arguments).output for url in self.urls)
        assert one == other
        return one

    def json(self, *arguments):
        answers = [json.loads(self._invoke(url, [*arguments, "-o", "json"]).stdout) for url in self.urls]
        one, other = map(_without_row_numbers, answers)
        assert one == other
        return one

    def why(self, *arguments):
        """Each step as its link, its object's name and its reconcile or managers; and then the origin."""
        chain = self.json("why", *arguments)
        steps = [
            (
                step["link"],
                step["ref"]["name"],
                step["reconcile"]["id"] if step["reconcile"] else step["managers"],
            )
            for step in chain["steps"]
        ]
        return [*steps, chain["origin"]]

    def sender(self, verb, resource, name=None):
        """The reconcile of the last such request that succeeded, by the API server's audit log."""

        def logged():
            with self.rig.plane.audit_log.open("rb") as log:
                entries = [
                    json.loads(line) for line in log if self.namespace.encode() in line and line[-1:] == b"\n"
                ]
            return [
                entry["auditID"].rpartition("-")[0]
                for entry in entries
                if (entry["verb"], entry["objectRef"].get("resource")) == (verb, resource)
                if name in (None, entry["objectRef"].get("name")) and entry["responseStatus"]["code"] < 300
                if entry["userAgent"].startswith("decklog") and entry["auditID"].count("-") == 1
            ]

        return wait(logged)[-1]

    @staticmethod
    def _invoke(url, arguments):
        return CliRunner().invoke(
            decklog, arguments, env={"DECKLOG_DATABASE_URL": url}, catch_exceptions=False
        )


def _without_row_numbers(value):
    if isinstance(value, dict):
        return {
            key: _without_row_numbers(inner)
            for key, inner in value.items()
            if (key, type(inner)) != ("id", int)
        }
    return [_without_row_numbers(inner) for inner in value] if isinstance(value, list) else value
