"""What the API server does to the built-in kinds when it stores them.

managedFields cannot always tell a default from somebody's edit: a plain create owns the defaults that it
was given, and an atomic list has one owner for all that is in it. A default that is missing here costs
`ensure` a write that changes nothing, never a wrong object.

Places are named by the field that holds them; an object's own spec is named by its kind.
"""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

QUANTITY_MAPS = frozenset(
    {"capacity", "default", "defaultRequest", "hard", "limits", "max", "maxLimitRequestRatio", "min"}
    | {"overhead", "requests"}
)
STRING_MAPS = frozenset(
    {"annotations", "binaryData", "data", "labels", "matchLabels", "nodeSelector", "parameters", "selector"}
    | {"stringData", "volumeAttributes"}
)
MEANINGFUL_WHEN_EMPTY = frozenset(
    {"emptyDir", "labelSelector", "namespaceSelector", "podSelector", "selector", "storageClassName"}
)
"""An empty selector, for one, selects everything, and an absent one nothing."""

_GROUPS = frozenset(
    {"", "apps", "autoscaling", "batch", "policy"}
    | {f"{name}.k8s.io" for name in ("admissionregistration", "apiextensions", "certificates")}
    | {f"{name}.k8s.io" for name in ("coordination", "discovery", "networking", "node", "scheduling")}
    | {f"{name}.k8s.io" for name in ("flowcontrol.apiserver", "rbac.authorization", "resource", "storage")}
)
_RBAC = "rbac.authorization.k8s.io"

WITHOUT_DEFAULTS = frozenset(
    {("", kind) for kind in ("ConfigMap", "LimitRange", "ResourceQuota")}
    | {(_RBAC, kind) for kind in ("ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding")}
)
"""By group and kind. Their only defaults are inside atomic values, so a create owns what an apply would."""


def is_built_in(api_version: str) -> bool:
    return api_version.rpartition("/")[0] in _GROUPS


def defaults(place: str, given: Fields) -> Fields:
    """The values that the server takes for the fields that `given` leaves out."""
    found = _DEFAULTS.get(place, {})
    return found if isinstance(found, dict) else found(given)


def _container(given: Fields) -> Fields:
    name, _, pinned = str(given.get("image", "")).rpartition("/")[2].partition("@")
    latest = name.endswith(":latest") or not (pinned or ":" in name)
    return {
        "imagePullPolicy": "Always" if latest else "IfNotPresent",
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
    }


def _pod(given: Fields) -> Fields:
    return {
        "dnsPolicy": "ClusterFirst",
        "enableServiceLinks": True,
        "hostNetwork": False,
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "serviceAccount": given.get("serviceAccountName"),
        "terminationGracePeriodSeconds": 30,
    }


def _limits(given: Fields) -> Fields:
    if given.get("type") != "Container":
        return {}
    default = (given.get("max") or {}) | (given.get("default") or {})
    return {"default": default, "defaultRequest": (given.get("min") or {}) | default}


_PROBE = {
    "failureThreshold": 3,
    "initialDelaySeconds": 0,
    "periodSeconds": 10,
    "successThreshold": 1,
    "timeoutSeconds": 1,
}
_WORKLOAD = {"minReadySeconds": 0, "replicas": 1, "revisionHistoryLimit": 10}
_SURGE = {"maxSurge": "25%", "maxUnavailable": "25%"}

_DEFAULTS: dict[str, Fields | Callable[[Fields], Fields]] = {
    "Deployment": _WORKLOAD
    | {"progressDeadlineSeconds": 600, "strategy": {"type": "RollingUpdate", "rollingUpdate": _SURGE}},
    "StatefulSet": _WORKLOAD
    | {
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
        "podManagementPolicy": "OrderedReady",
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
    },
    "Service": {
        "externalTrafficPolicy": "Cluster",
        "internalTrafficPolicy": "Cluster",
        "sessionAffinity": "None",
        "type": "ClusterIP",
    },
    "NetworkPolicy": lambda given: {
        "podSelector": {},
        "policyTypes": ["Ingress", "Egress"] if given.get("egress") else ["Ingress"],
    },
    "Pod": _pod,
    "spec": _pod,
    "containers": _container,
    "initContainers": _container,
    **dict.fromkeys(("livenessProbe", "readinessProbe", "startupProbe"), _PROBE),
    **dict.fromkeys(("configMap", "downwardAPI", "projected", "secret"), {"defaultMode": 0o644}),  # noqa: RUF024
    "fieldRef": {"apiVersion": "v1"},
    "httpGet": {"path": "/", "scheme": "HTTP"},
    "volumeMounts": {"readOnly": False},
    "ports": lambda given: {"protocol": "TCP", "targetPort": given.get("port")},
    "limits": _limits,
    "roleRef": {"apiGroup": _RBAC},
    "subjects": lambda given: {"apiGroup": "" if given.get("kind") == "ServiceAccount" else _RBAC},
    "webhooks": {
        "failurePolicy": "Fail",
        "matchPolicy": "Equivalent",
        "namespaceSelector": {},
        "objectSelector": {},
        "reinvocationPolicy": "Never",
        "timeoutSeconds": 10,
    },
    "service": {"port": 443},
    "rules": {"scope": "*"},
}
