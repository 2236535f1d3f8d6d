"""The five children of a Widget in the operator workloads, for the peers that write plain JSON."""

from collections.abc import Mapping
from typing import Any


def children(name: str, spec: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By their resource."""
    selector = {"app": name}
    pod = {"serviceAccountName": name, "containers": [{"name": "main", "image": f"shop:{spec['value']}"}]}
    rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get"]}
    data = {"value": spec["value"], "payload": spec.get("payload", "")}
    service = {"clusterIP": "None", "selector": selector, "ports": [{"port": 80}]}
    template = {"metadata": {"labels": selector}, "spec": pod}
    deployment = {"selector": {"matchLabels": selector}, "template": template}
    return {
        "configmaps": {"apiVersion": "v1", "kind": "ConfigMap", "data": data},
        "serviceaccounts": {"apiVersion": "v1", "kind": "ServiceAccount"},
        "roles": {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "rules": [rule]},
        "services": {"apiVersion": "v1", "kind": "Service", "spec": service},
        "deployments": {"apiVersion": "apps/v1", "kind": "Deployment", "spec": deployment},
    }


def collection(resource: str, child: Mapping[str, Any], namespace: str) -> str:
    api = "/api/v1" if child["apiVersion"] == "v1" else f"/apis/{child['apiVersion']}"
    return f"{api}/namespaces/{namespace}/{resource}"
