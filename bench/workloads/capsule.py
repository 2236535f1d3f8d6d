"""20 Tenants of 25 namespaces are brought up, then their quota usage changes in a storm.

Bring-up runs from starting the contender until every Tenant is Ready and every quota is right. The
storm sets each quota's `status.used` three times, as the quota controller would, and runs until every
allowance is right. Requests are counted until the contender has gone quiet after each.

The floor is no controller. It sends only the necessary writes, which are worked out before its clock starts,
and is told when the storm has been sent. So it shows how long the API server takes over those writes.

BENCH_CAPSULE_COMMAND starts upstream Capsule's manager; give it `--workers=32 --client-connection-qps=-1`.
It gets its environment, a certificate and a port from here. No webhook is registered, but its other
controllers run too. No flag keeps it from listening on every interface, so before building it, put 127.0.0.1
into `HealthProbeBindAddress` and as the webhook server's `Host`, both in `cmd/controller/main.go`.
BENCH_CAPSULE_CRDS is the folder of Capsule's CRDs, which all then use instead of decklog's own.
The objects that each leaves behind are compared with decklog's. Differences go to `out/capsule-NAME.diff`.
"""

import asyncio
import difflib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from bench.harness.cluster import ACCOUNT, Cluster, Object, is_true, key, require, send_all
from bench.harness.comparison import Figures, Trial, Workload, console
from bench.harness.programs import BENCH, DECKLOG, OUT, Command, Program, decklog
from bench.workloads import capsule_floor
from decklog.sandbox import free_port
from decklog.workers.webhooks.certificates import Certificate

_CONTENDERS = ("decklog", "upstream", "floor")
_GROUP = "/apis/capsule.clastix.io/v1beta2"
TENANTS = f"{_GROUP}/tenants"
_NAMESPACES = "/api/v1/namespaces"
_QUOTAS = "/api/v1/resourcequotas"
_OURS = "?labelSelector=projectcapsule.dev/tenant"
# How many objects tenant.yaml asks for in each namespace.
_CHILDREN = {
    _QUOTAS: 1,
    "/api/v1/limitranges": 1,
    "/apis/networking.k8s.io/v1/networkpolicies": 1,
    "/apis/rbac.authorization.k8s.io/v1/rolebindings": 3,
    f"{_GROUP}/rulestatuses": 1,
}
TENANT = yaml.safe_load((BENCH / "tenant.yaml").read_text())
_LIMITS = TENANT["spec"]["resourceQuotas"]["items"][0]["hard"]
_STORM_ROUNDS = 3
# Capsule's manager panics on the configuration that it makes for itself, which has no `admission`.
_NO_WEBHOOKS = {"name": "capsule", "client": {}}
_CONFIGURATION = {
    "apiVersion": TENANT["apiVersion"],
    "kind": "CapsuleConfiguration",
    "metadata": {"name": "default"},
    "spec": {"admission": {"validating": _NO_WEBHOOKS, "mutating": _NO_WEBHOOKS}},
}
# These differ between any two runs.
_VOLATILE = {
    "creationTimestamp",
    "generation",
    "lastTransitionTime",
    "managedFields",
    "resourceVersion",
    "uid",
}


async def run(trial: Trial) -> Figures:
    # The square root shares the scale between the two dimensions.
    cluster, side = trial.cluster, trial.scale**0.5
    tenants, members = max(1, round(20 * side)), max(2, round(25 * side))
    await cluster.install(crds())
    await cluster.create(f"{_GROUP}/capsuleconfigurations", _CONFIGURATION)
    namespaces = await _seed(cluster, tenants, members)
    count = len(namespaces)
    tenant_view, quotas = await cluster.view(TENANTS), await cluster.view(_QUOTAS)

    with Program(cluster, await _command(trial, namespaces, members)) as program:
        times = await asyncio.gather(
            tenant_view.wait_for(tenants, lambda tenant: is_ready(tenant, members)),
            quotas.wait_for(count, lambda quota: _is_right(quota, members, rounds=0)),
        )
        await program.wait_quiet()
        bring_up, servers_cpu = await cluster.requests(), program.control_plane_cpu_seconds()
        own_cpu = program.cpu_seconds()
        await check(cluster, tenants, members, rounds=0)

        began = time.perf_counter()
        for rounds in range(1, _STORM_ROUNDS + 1):
            await send_all(_report_usage(cluster, namespace, rounds) for namespace in namespaces)
        sent = time.perf_counter()
        if trial.contender == "floor":
            os.kill(program.pid, signal.SIGUSR1)
        ended = await quotas.wait_for(count, lambda quota: _is_right(quota, members, rounds=_STORM_ROUNDS))
        await program.wait_quiet()
        total = await cluster.requests()
        figures = {
            "namespaces": count,
            "bring_up_seconds": max(times) - program.started,
            "bring_up_api_requests": sum(bring_up),
            "bring_up_api_writes": bring_up.writes,
            "bring_up_cpu_seconds": own_cpu,
            "bring_up_control_plane_cpu_seconds": servers_cpu,
            "storm_seconds": ended - began,
            "storm_sending_seconds": sent - began,
            "storm_api_requests": sum(total) - sum(bring_up),
            "storm_api_writes": total.writes - bring_up.writes,
            "cpu_seconds": program.cpu_seconds(),
            "peak_memory_mb": program.peak_memory_mb(),
        }
    await check(cluster, tenants, members, rounds=_STORM_ROUNDS)
    await _save_objects(cluster, _objects_file(trial.contender))
    return figures


async def _command(trial: Trial, namespaces: Sequence[str], members: int) -> Command:
    if trial.contender == "floor":
        return await _floor(trial.cluster, namespaces, members)
    if trial.contender == "decklog":
        return decklog("run", "--controller", "capsule-tenant")
    home, certificate = trial.cluster.home, Certificate.make(["127.0.0.1"], time.time())
    (home / "tls.crt").write_bytes(certificate.chain)
    (home / "tls.key").write_bytes(certificate.key)
    flags = [f"--webhook-cert-path={home}", f"--webhook-port={free_port()}", "--metrics-addr=0"]
    account = {"NAMESPACE": "default", "SERVICE_ACCOUNT": ACCOUNT}
    return Command([*shlex.split(os.environ["BENCH_CAPSULE_COMMAND"]), *flags], account)


async def _floor(cluster: Cluster, namespaces: Sequence[str], members: int) -> Command:
    classes = await cluster.items("/apis/scheduling.k8s.io/v1/priorityclasses")
    listed = {"priority": [each["metadata"]["name"] for each in classes]}
    bring_up: list[capsule_floor.Write] = []
    for tenant in await cluster.items(TENANTS):
        selector = f"?labelSelector=capsule.clastix.io/tenant={tenant['metadata']['name']}"
        bring_up += capsule_floor.bring_up(tenant, await cluster.items(_NAMESPACES + selector), listed)
    storm = [("PATCH", _quota_path(each), _allowance(each, members, _STORM_ROUNDS)) for each in namespaces]
    files = {cluster.home / "bring-up.json": bring_up, cluster.home / "storm.json": storm}
    for file, writes in files.items():
        file.write_text(json.dumps(writes))
    return Command([sys.executable, "-P", BENCH / "peers" / "plain_writes.py", *files])


def _missing(contender: str) -> str | None:
    if contender == "upstream" and not all(map(os.getenv, ("BENCH_CAPSULE_COMMAND", "BENCH_CAPSULE_CRDS"))):
        return "set BENCH_CAPSULE_COMMAND to the command that starts it, and BENCH_CAPSULE_CRDS to its CRDs"
    return None


def crds() -> str:
    if folder := os.environ.get("BENCH_CAPSULE_CRDS"):
        return "\n---\n".join(path.read_text() for path in Path(folder).glob("*.yaml"))
    manifests = subprocess.check_output(
        [DECKLOG, "manifests", "--stand-ins", "--controller", "capsule-tenant"]
    )
    return yaml.safe_dump_all(
        each for each in yaml.safe_load_all(manifests) if each["kind"] == "CustomResourceDefinition"
    )


async def _seed(cluster: Cluster, tenants: int, members: int) -> list[str]:
    kind = {"apiVersion": TENANT["apiVersion"], "kind": "Tenant"}
    namespaces = []
    for name in (f"t{number}" for number in range(tenants)):
        tenant = await cluster.create(TENANTS, {**TENANT, "metadata": {"name": name}})
        owner = {**kind, "name": name, "uid": tenant["metadata"]["uid"]}
        # Capsule's admission webhook would add both.
        metadata = {"ownerReferences": [owner], "labels": {"capsule.clastix.io/tenant": name}}
        namespaces += [{"name": f"{name}-{number}", **metadata} for number in range(members)]
    await send_all(cluster.create(_NAMESPACES, {"metadata": metadata}) for metadata in namespaces)
    # Namespace by namespace across Tenants, so that every Tenant is busy throughout a storm.
    return sorted((metadata["name"] for metadata in namespaces), key=_member_number)


def _member_number(namespace: str) -> int:
    return int(namespace.split("-")[1])


def _used(member: int, rounds: int) -> int:
    return rounds * (1 + member % 3)


async def _report_usage(cluster: Cluster, namespace: str, rounds: int) -> None:
    used = dict.fromkeys(_LIMITS, str(_used(_member_number(namespace), rounds)))
    await cluster.patch(f"{_quota_path(namespace)}/status", {"status": {"used": used}})


def _quota_path(namespace: str) -> str:
    return f"{_NAMESPACES}/{namespace}/resourcequotas/capsule-{namespace.split('-')[0]}-0"


def is_ready(tenant: Object, members: int) -> bool:
    return is_true(tenant, "Ready") and tenant["status"].get("size") == members


def _allowance(namespace: str, members: int, rounds: int) -> Object:
    total = sum(_used(member, rounds) for member in range(members))
    return capsule_floor.allowance(_LIMITS, total=total, own=_used(_member_number(namespace), rounds))


def _is_right(quota: Object, members: int, *, rounds: int) -> bool:
    """Whether a namespace may use what it has plus whatever its Tenant has left."""
    wanted = _allowance(quota["metadata"]["namespace"], members, rounds)
    return all(
        entries.items() <= quota[part].get(field, {}).items()
        for part, fields in wanted.items()
        for field, entries in fields.items()
    )


async def check(cluster: Cluster, tenants: int, members: int, *, rounds: int) -> None:
    for path, each in _CHILDREN.items():
        found = len(await cluster.items(path + _OURS))
        require(found == each * tenants * members, f"{found} objects in {path}")
    for tenant in await cluster.items(TENANTS):
        require(is_ready(tenant, members), f"Tenant {tenant['metadata']['name']} is not Ready")
    for quota in await cluster.items(_QUOTAS):
        require(_is_right(quota, members, rounds=rounds), f"ResourceQuota {key(quota)} is wrong")


def _objects_file(contender: str) -> Path:
    return OUT / f"capsule-objects-{contender}.json"


async def _save_objects(cluster: Cluster, file: Path) -> None:
    paths = [TENANTS, _NAMESPACES, f"{_GROUP}/globalresourcequotas", *(path + _OURS for path in _CHILDREN)]
    objects = {
        f"{Path(path.removesuffix(_OURS)).name} {key(item)}": _stable(item)
        for path in paths
        for item in await cluster.items(path)
    }
    file.write_text(json.dumps(objects))


def _stable(value: Any, field: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _stable(inner, name) for name, inner in value.items() if name not in _VOLATILE}
    if isinstance(value, list):
        # Neither controller promises an order for these two.
        order = {"conditions": "type", "spaces": "name"}.get(field)
        return [_stable(inner) for inner in (sorted(value, key=lambda x: x[order]) if order else value)]
    return value


def _compare_objects(contenders: Sequence[str]) -> None:
    if contenders[0] == "decklog":
        for other in contenders[1:]:
            _compare_with(other)


def _compare_with(other: str) -> None:
    ours, theirs = (json.loads(_objects_file(name).read_text()) for name in ("decklog", other))
    names = sorted(ours.keys() | theirs.keys())
    differing = [name for name in names if ours.get(name) != theirs.get(name)]
    with (OUT / f"capsule-{other}.diff").open("w") as file:
        for name in differing:
            old, new = (yaml.safe_dump(side.get(name)).splitlines(keepends=True) for side in (theirs, ours))
            file.writelines(difflib.unified_diff(old, new, f"{other} {name}", f"decklog {name}"))
    console.print(f"{other}: {len(differing)} of {len(names)} objects differ from decklog's; see {file.name}")


WORKLOAD = Workload("capsule", _CONTENDERS, run, _missing, _compare_objects)
