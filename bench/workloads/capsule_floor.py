"""The writes that `tenant.yaml` makes necessary, one for each object, for the capsule workload's floor."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from bench.harness.cluster import Object
from decklog.workers.controllers.capsule_tenant.access import binding_hash
from decklog.workers.controllers.capsule_tenant.models import Binding, Subject

Write = tuple[str, str, Object]
"""A method, a path and a body."""

_CAPSULE = "capsule.clastix.io"
_RBAC = "rbac.authorization.k8s.io"


def bring_up(tenant: Object, members: Sequence[Object], classes: Object) -> Iterator[Write]:
    name, spec = tenant["metadata"]["name"], tenant["spec"]
    path = f"/apis/{tenant['apiVersion']}/tenants/{name}"
    finalizers = ["controller.projectcapsule.dev/finalize"]
    yield (
        "PATCH",
        path,
        {"metadata": {"labels": {"kubernetes.io/metadata.name": name}, "finalizers": finalizers}},
    )
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    conditions = [
        {"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": now}
        for kind, status, reason, message in (
            ("Ready", "True", "Succeeded", "reconciled"),
            ("Cordoned", "False", "Active", "not cordoned"),
        )
    ]
    spaces = []
    for member in members:
        namespace, uid = member["metadata"]["name"], member["metadata"]["uid"]
        annotations = {
            "scheduler.alpha.kubernetes.io/node-selector": "pool=shared",
            "example.com/home": f"{name}/{namespace}",
        }
        metadata = spec["namespaceOptions"]["additionalMetadata"] | {"annotations": annotations}
        yield "PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": metadata}
        spaces.append({"name": namespace, "uid": uid, "metadata": metadata, "conditions": conditions})
    owner = {key: tenant[key] for key in ("apiVersion", "kind")} | {
        "name": name,
        "uid": tenant["metadata"]["uid"],
    }
    owners = [owner | {"controller": True, "blockOwnerDeletion": True}]
    labels = {"projectcapsule.dev/managed-by": "controller", "projectcapsule.dev/tenant": name}
    for api, plural, child in _children(tenant):
        metadata = child["metadata"] | {
            "labels": child["metadata"]["labels"] | labels,
            "ownerReferences": owners,
        }
        for space in spaces:
            yield "POST", f"{api}/namespaces/{space['name']}/{plural}", child | {"metadata": metadata}
    status = {
        "state": "Active",
        "observedGeneration": 1,
        "size": len(spaces),
        "namespaces": [space["name"] for space in spaces],
        "spaces": spaces,
        "owners": spec["owners"],
        "classes": classes,
        "conditions": conditions,
    }
    yield "PATCH", f"{path}/status", {"status": status}


def allowance(limits: Object, *, total: int, own: int) -> Object:
    """What a quota has when its namespace uses `own` of each resource, and its Tenant `total`."""
    annotations = {
        f"quota.{_CAPSULE}/{prefix}-{resource}": str(amount)
        for resource, limit in limits.items()
        for prefix, amount in (("hard", limit), ("used", total))
    }
    hard = {resource: str(max(int(limit) - total, 0) + own) for resource, limit in limits.items()}
    return {"metadata": {"annotations": annotations}, "spec": {"hard": hard}}


def _children(tenant: Object) -> Iterator[tuple[str, str, Object]]:
    """What each member gets, after the path of its API and its plural."""
    spec = tenant["spec"]

    def item(marker: str) -> Object:
        return {"name": f"capsule-{tenant['metadata']['name']}-0", "labels": {f"{_CAPSULE}/{marker}": "0"}}

    rules = {"name": "capsule-managed-rules", "labels": {"projectcapsule.dev/name": "capsule-managed-rules"}}
    kind = {"apiVersion": tenant["apiVersion"], "kind": "RuleStatus"}
    yield f"/apis/{tenant['apiVersion']}", "rulestatuses", kind | {"metadata": rules, "spec": []}
    quota = allowance(spec["resourceQuotas"]["items"][0]["hard"], total=0, own=0)
    yield "/api/v1", "resourcequotas", quota | {"metadata": quota["metadata"] | item("resource-quota")}
    yield "/api/v1", "limitranges", {"metadata": item("limit-range"), "spec": spec["limitRanges"]["items"][0]}
    policy = {"metadata": item("network-policy"), "spec": spec["networkPolicies"]["items"][0]}
    yield "/apis/networking.k8s.io/v1", "networkpolicies", policy
    grants = [(role, owner) for owner in spec["owners"] for role in owner["clusterRoles"]]
    grants += [(each["clusterRoleName"], each["subjects"][0]) for each in spec["additionalRoleBindings"]]
    for role, user in grants:
        subject = {"kind": user["kind"], "name": user["name"]}
        name = binding_hash(Binding(cluster_role_name=role, subjects=[Subject(api_group=_RBAC, **subject)]))
        binding = {
            "metadata": {"name": f"capsule:managed:{name}", "labels": {f"{_CAPSULE}/role-binding": name}},
            "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [subject],
        }
        yield f"/apis/{_RBAC}/v1", "rolebindings", binding
