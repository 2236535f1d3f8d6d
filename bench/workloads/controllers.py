"""The bundled controllers other than Capsule's, each at a usual size and at ten times it.

Every count grows tenfold, so a ratio above 10 means that something grows faster than the job. The clock
runs from starting `decklog run` until the last object is right; the other figures are read once it has
gone quiet. It is then restarted, which shows what a reconcile of a settled object costs.
"""

import base64
import functools
import gzip
import json
from collections.abc import Callable
from typing import Any

import yaml

from bench.harness.cluster import Cluster, Object, fresh_cluster, is_true, key, require, send_all
from bench.harness.comparison import Figures, Trial, Workload
from bench.harness.programs import BENCH, Program, decklog
from bench.workloads import widgets
from decklog import Controller, Resource
from decklog.kinds import Deployment, MutatingWebhookConfiguration, Namespace, Secret, Service
from decklog.kube.client import path_of
from decklog.manifests import crd, is_custom
from decklog.models.resource import kind_of
from decklog.workers.controllers import (
    gardener_required_runtime,
    greenhouse_plugin,
    kyma_purge,
    overcommit_class,
)
from decklog.workers.controllers.gardener_required_runtime import models as gardener
from decklog.workers.controllers.greenhouse_plugin import resources as greenhouse
from decklog.workers.controllers.kyma_purge import models as kyma
from decklog.workers.controllers.overcommit_class import models as overcommit

_FACTORS = {"tenfold": 10, "usual": 1}
_READY = {"statusConditions": {"conditions": [{"type": "Ready", "status": "True"}]}}


async def _gardener(trial: Trial) -> Figures:
    """10 Extensions, of which half have 10 objects in use each, beside 500 objects of shoots."""
    cluster, count = trial.cluster, _size(trial, 10)
    await _install(cluster, gardener_required_runtime.controller)
    await _add(cluster, gardener.Garden, "garden", spec={})
    types = [f"type-{number}" for number in range(count)]
    used = types[::2]
    for name in types:
        offers = [{"kind": kind, "type": name} for kind in ("DNSRecord", "Extension")]
        await _add(cluster, gardener.Extension, name, spec={"resources": offers})
    specs = [{"type": name, "class": "garden"} for name in used * 10] + [{"type": n} for n in types * 50]
    await send_all(_add(cluster, gardener.DNSRecord, f"r{n}", spec=spec) for n, spec in enumerate(specs))

    def is_right(extension: Object) -> bool:
        wanted = extension["metadata"]["name"] in used
        return "status" in extension and is_true(extension, "RequiredRuntime") == wanted

    return await _measure(cluster, gardener_required_runtime.controller, count, is_right)


async def _greenhouse(trial: Trial, *, references: bool = False) -> Figures:
    """100 installed Plugins share a definition and a Secret, on 5 Clusters, in an organization of 10 Teams.

    Each Cluster is a namespace of the one control plane, reached through its own kubeconfig.
    With `references`, every Plugin also reads a value from one PluginPreset, and leaves its mark there.
    """
    cluster, clusters = trial.cluster, [f"edge-{number}" for number in range(_size(trial, 5))]
    await _install(cluster, greenhouse_plugin.controller)
    chart = {"name": "app", "repository": "oci://registry.example.com", "version": "1"}
    await _add(cluster, greenhouse.PluginDefinition, "app", spec={"helmChart": chart}, status=_READY)
    await _add(cluster, greenhouse.HelmChart, "app-1")
    await _add(cluster, Secret, "login", stringData={"password": "a-long-password"})
    await send_all(_add(cluster, greenhouse.Team, f"team-{number}") for number in range(_size(trial, 10)))
    for name in clusters:
        access = {"kubeconfig": f"# {name}\n{cluster.kubeconfig.read_text()}"}
        await _add(cluster, Namespace, name)
        await _add(cluster, Secret, name, type="greenhouse.sap/kubeconfig", stringData=access)
        await _add(cluster, greenhouse.Cluster, name, status=_READY)
    options: list[Object] = [{"name": f"app.option{number}", "value": number} for number in range(10)]
    options.append({"name": "password", "valueFrom": {"secret": {"name": "login", "key": "password"}}})
    if references:
        await _add(cluster, greenhouse.PluginPreset, "shared", spec={"region": "eu"})
        ref = {"kind": "PluginPreset", "name": "shared", "expression": "object.spec.region"}
        options.append({"name": "region", "valueFrom": {"ref": ref}})
    common = {"pluginDefinitionRef": {"kind": "PluginDefinition", "name": "app"}, "optionValues": options}
    release = {"release": _helm_release()}

    async def install(name: str, where: str) -> None:
        stored = {"namespace": where, "labels": {"owner": "helm", "name": name, "version": "1"}}
        await _add(cluster, Secret, name, stored, stringData=release)
        spec = common | {"clusterName": where, "releaseNamespace": where}
        await _add(cluster, greenhouse.Plugin, name, spec=spec)

    def is_right(plugin: Object) -> bool:
        return len(plugin.get("status", {}).get("exposedServices", ())) == 1

    count = 20 * len(clusters)
    await send_all(install(f"p{number}", where) for number, where in enumerate(clusters * 20))
    settings = {"DNS_DOMAIN": "example.com", "INTEGRATION_ENABLED": str(references).lower()}
    env = {f"DECKLOG_GREENHOUSE_PLUGIN_{name}": value for name, value in settings.items()}
    figures = await _measure(cluster, greenhouse_plugin.controller, count, is_right, **env)
    values = [each["spec"]["values"] for each in await cluster.items(_path(greenhouse.HelmRelease))]
    named = [each["global"]["greenhouse"]["clusterNames"] for each in values]
    require(named == [sorted(clusters)] * count, "a HelmRelease is missing, or lacks a Cluster's name")
    require(all(("region" in each) == references for each in values), "a reference is not resolved")
    return figures


def _helm_release() -> str:
    """As Helm stores it: one exposed Service among 50 ConfigMaps of a kilobyte."""
    metadata = {"name": "app", "annotations": {"greenhouse.sap/expose": "true"}}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}
    others = [{"kind": "ConfigMap", "data": {"text": str(list(range(n, 9999, 60)))}} for n in range(50)]
    release = json.dumps({"manifest": yaml.safe_dump_all([service, *others])})
    return base64.b64encode(gzip.compress(release.encode())).decode()


async def _overcommit(trial: Trial) -> Figures:
    """20 classes, each with its four children."""
    cluster, count = trial.cluster, _size(trial, 20)
    await _install(cluster, overcommit_class.controller)
    await _add(cluster, Namespace, namespace := overcommit.Settings().namespace)
    await _add(cluster, overcommit.Overcommit, "cluster", spec={"overcommitLabel": "example.com/class"})
    spec = {"cpuOvercommit": 0.5, "memoryOvercommit": 0.5, "excludedNamespaces": "^kube-"}
    await send_all(_add(cluster, overcommit.OvercommitClass, f"c{n}", spec=spec) for n in range(count))
    figures = await _measure(
        cluster, overcommit_class.controller, count, lambda each: is_true(each, "ResourcesReady")
    )
    for model in Deployment, Service, overcommit.Certificate, MutatingWebhookConfiguration:
        found = len(await cluster.items(_path(model, namespace)))
        require(found == count, f"{found} {model.__name__}s for {count} classes")
    return figures


async def _kyma(trial: Trial) -> Figures:
    """50 Kymas need the finalizer. One more is due, and a second control plane has 300 objects to strip."""
    cluster, count, planted = trial.cluster, _size(trial, 50), _size(trial, 300)
    await _install(cluster, kyma_purge.controller)
    await send_all(_add(cluster, kyma.Kyma, f"k{number}") for number in range(count))
    await _add(cluster, kyma.Kyma, "due", {"finalizers": [kyma.FINALIZER, "example.com/stay"]})
    cluster.plane.kubectl("delete", "kyma", "due", "--wait=false")

    def is_right(each: Object) -> bool:
        return (kyma.FINALIZER in each["metadata"].get("finalizers", ())) != (key(each) == "default/due")

    async with fresh_cluster(cluster.directory / "remote") as remote:
        await remote.install((BENCH / "widgets.crd.yaml").read_text())
        widget = {"apiVersion": "bench.decklog.dev/v1", "kind": "Widget", "spec": {"value": "v"}}
        guarded = ({"name": f"w{number}", "finalizers": ["example.com/guard"]} for number in range(planted))
        await send_all(remote.create(widgets.WIDGETS, widget | {"metadata": each}) for each in guarded)
        access = {"config": remote.kubeconfig.read_text()}
        await _add(cluster, Secret, "access", {"labels": {kyma.ACCESS_LABEL: "due"}}, stringData=access)
        figures = await _measure(
            cluster, kyma_purge.controller, count + 1, is_right, DECKLOG_KYMA_PURGE_TIMEOUT="0s"
        )
        left = [each["metadata"].get("finalizers") for each in await remote.items(widgets.WIDGETS)]
        require(left == [None] * planted, "a remote object is gone, or still has finalizers")
        return figures | {"remote_api_requests": sum(await remote.requests())}


async def _measure(
    cluster: Cluster,
    controller: Controller[Any, Any],
    count: int,
    is_right: Callable[[Object], bool],
    **env: str,
) -> Figures:
    path, command = _path(controller.primary), decklog("run", "--controller", controller.name, **env)
    view = await cluster.view(path)
    with Program(cluster, command) as program:
        seconds = await view.wait_for(count, is_right) - program.started
        await program.wait_quiet()
        first, written = await cluster.requests(), await cluster.object_writes()
        figures = {
            "objects": count,
            "seconds": seconds,
            "cpu_seconds": program.cpu_seconds(),
            "peak_memory_mb": program.peak_memory_mb(),
            "api_reads": first.reads,
            "api_writes": first.writes,
        }
    with Program(cluster, command) as program:
        await program.wait_quiet()
        total = await cluster.requests()
        figures["restart_cpu_seconds"] = program.cpu_seconds()
    require(await cluster.object_writes() == written, "the restart wrote something")
    require(sum(map(is_right, await cluster.items(path))) == count, "an object did not stay right")
    return figures | {"restart_api_reads": total.reads - first.reads}


def _size(trial: Trial, usual: int) -> int:
    return trial.size(usual) * _FACTORS[trial.contender]


def _path(model: type[Resource], namespace: str = "default") -> str:
    kind = kind_of(model)
    return path_of(kind, namespace if kind.namespaced else "", "")


async def _install(cluster: Cluster, controller: Controller[Any, Any]) -> None:
    models = [model for kind, model in controller.models.items() if is_custom(kind)]
    await cluster.install(yaml.safe_dump_all(crd(model, strict=False) for model in models))


async def _add(
    cluster: Cluster, model: type[Resource], name: str, metadata: Object | None = None, **fields: Any
) -> None:
    kind, metadata = kind_of(model), {"name": name} | (metadata or {})
    path = _path(model, metadata.get("namespace", "default"))
    await cluster.create(
        path, {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata} | fields
    )
    if "status" in fields:
        await cluster.patch(f"{path}/{name}/status", {"status": fields["status"]})


WORKLOADS = [
    Workload("gardener", tuple(_FACTORS), _gardener),
    Workload("greenhouse", tuple(_FACTORS), _greenhouse),
    Workload("greenhouse-references", tuple(_FACTORS), functools.partial(_greenhouse, references=True)),
    Workload("overcommit", tuple(_FACTORS), _overcommit),
    Workload("kyma", tuple(_FACTORS), _kyma),
]
