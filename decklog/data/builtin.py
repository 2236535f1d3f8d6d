"""What decklog must know about Kubernetes' own kinds where it has no cluster to ask.

Tests compare each table with what a real API server publishes.
"""

_IRREGULAR_PLURALS = {
    ("", "Endpoints"): "endpoints",
    ("metrics.k8s.io", "NodeMetrics"): "nodes",
    ("metrics.k8s.io", "PodMetrics"): "pods",
}

_EVENT_TIMES = (("eventTime",), ("series", "lastObservedTime"))
MICRO_TIMES: dict[tuple[str, str], tuple[tuple[str, ...], ...]] = {
    ("", "Event"): _EVENT_TIMES,
    ("events.k8s.io", "Event"): _EVENT_TIMES,
    ("coordination.k8s.io", "Lease"): (("spec", "acquireTime"), ("spec", "renewTime")),
    ("coordination.k8s.io", "LeaseCandidate"): (("spec", "pingTime"), ("spec", "renewTime")),
}
"""By group and kind, the fields of Go's type MicroTime, which takes exactly six decimals."""

METADATA_FIELDS = (
    *("annotations", "creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp", "finalizers"),
    *("generateName", "generation", "labels", "managedFields", "name", "namespace", "ownerReferences"),
    *("resourceVersion", "selfLink", "uid"),
)

BOOKKEEPING_FIELDS = ("generation", "managedFields", "resourceVersion")
"""The fields of metadata that the server changes with any write, and that comparisons therefore leave out."""

TOP_LEVEL_FIELDS = (
    *("action", "address_type", "aggregation_rule", "allow_volume_expansion", "allowed_topologies"),
    *("automount_service_account_token", "binary_data", "capacity", "conditions", "count", "data"),
    *("delete_options", "deprecated_count", "deprecated_first_timestamp", "deprecated_last_timestamp"),
    *("deprecated_source", "description", "driver_name", "endpoints", "event_time", "first_timestamp"),
    *("global_default", "handler", "image_pull_secrets", "immutable", "involved_object", "last_timestamp"),
    *("maximum_volume_size", "message", "mount_options", "node_topology", "note", "overhead", "parameters"),
    *("ports", "preemption_policy", "provisioner", "reason", "reclaim_policy", "regarding", "related"),
    *("reporting_component", "reporting_controller", "reporting_instance", "revision", "role_ref", "rules"),
    *("scheduling", "secrets", "series", "source", "storage_class_name", "string_data", "subjects"),
    *("subsets", "target", "template", "type", "value", "volume_binding_mode", "webhooks"),
)
"""What some built-in kind has beside `metadata`, `spec` and `status`, spelled as in a model."""


def usual_plural(group: str, kind: str) -> str:
    """The plural of a built-in kind. For a custom kind it is a guess, which discovery may correct."""
    name = kind.lower()
    if irregular := _IRREGULAR_PLURALS.get((group, kind)):
        return irregular
    if name.endswith(("s", "x", "z", "ch", "sh")):
        return name + "es"
    return name[:-1] + "ies" if name.endswith("y") and name[-2:-1] not in "aeiou" else name + "s"
