"""The Tenant itself, its status and its members' metadata."""

from datetime import timedelta

from decklog import Object
from decklog.manifests import crd
from decklog.workers.controllers.capsule_tenant import models
from tests.controllers.capsule_tenant.tenants import (
    FINALIZER,
    INVALID_SELECTOR,
    Tenant,
    conditions,
    core,
    user,
)

READY = ("True", "Succeeded", "reconciled")
ACTIVE = ("False", "Active", "not cordoned")


def metadata(rig, namespace):
    return rig.get("namespaces", namespace)["metadata"]


def test_the_finalizer_is_held_only_for_members_or_rule_quotas(rig):
    tenant = Tenant(rig, "held", {"permissions": {"allowOwnerPromotion": False}})
    spec = tenant.get()["spec"]
    rig.settle()
    assert tenant.get()["metadata"]["labels"] == {"kubernetes.io/metadata.name": "held"}
    assert "finalizers" not in tenant.get()["metadata"]
    member = tenant.join("a")
    rig.settle()
    assert tenant.get()["metadata"]["finalizers"] == [FINALIZER]
    rig.patch("namespaces", member, {"metadata": {"ownerReferences": None}})
    rig.settle()
    assert not tenant.get()["metadata"].get("finalizers")
    assert (tenant.get()["spec"], tenant.get()["metadata"]["generation"]) == (spec, 1)
    tenant.edit(rules=[{"quota": [{"name": "q", "hard": {"pods": "1"}}]}])
    assert tenant.get()["metadata"]["finalizers"] == [FINALIZER]


def test_status_lists_the_members_or_none(rig):
    tenant = Tenant(rig, "listed", {})
    rig.settle()
    assert [tenant.status[key] for key in ("state", "size", "observedGeneration")] == ["Active", 0, 1]
    assert not tenant.status.keys() & {
        "namespaces",
        "spaces",
        "owners",
        "promotions",
    }  # As Capsule omits them.
    tenant.join("b")
    rig.settle()
    tenant.join("a")
    tenant.edit(cordoned=True)
    assert [tenant.status[key] for key in ("state", "size", "observedGeneration")] == ["Cordoned", 2, 2]
    assert tenant.status["namespaces"] == ["listed-a", "listed-b"]


def test_conditions_say_whether_a_tenant_is_ready_and_cordoned(rig):
    tenant = Tenant(rig, "cordoned", {})
    rig.settle()
    assert conditions(tenant.status) == {"Ready": READY, "Cordoned": ACTIVE}
    tenant.edit(cordoned=True)
    assert conditions(tenant.status) == {
        "Ready": READY,
        "Cordoned": ("True", "Cordoned", "Tenant is cordoned"),
    }
    assert not any("observedGeneration" in each for each in tenant.status["conditions"])


def test_every_failure_is_reported_and_stops_nothing_else(rig):
    spec = {
        "owners": [{"kind": "ServiceAccount", "name": "robot"}, user("alice", "admin")],
        "limitRanges": {"items": [{"limits": [{"type": "Container", "min": {"cpu": 2}, "max": {"cpu": 1}}]}]},
        "networkPolicies": {"items": [{"podSelector": {}}]},
        "storageClasses": {"allowed": ["a"], "allowedRegex": "("},
        "permissions": {"matchOwners": [INVALID_SELECTOR]},
    }
    tenant, other = Tenant(rig, "failing", spec), Tenant(rig, "failing-other", {})
    member = tenant.join("a")
    rig.settle()
    status, reason, message = tenant.ready
    assert (status, reason, other.ready) == ("False", "Failed", READY)
    for cause in ("'robot' is malformed", "LimitRange", "storage classes", "matchOwners"):
        assert cause in message
    assert tenant.grants(member) == [("admin", "alice")]
    assert tenant.item("networkpolicies", member)

    since = rig.mark()
    rig.advance(timedelta(minutes=6))
    rig.wait(lambda: any(each.triggers[0].type == "retry" for each in rig.records("failing", since=since)))
    assert not rig.writes("failing", since=since, kind="tenants")
    tenant.edit(owners=None, limitRanges=None, storageClasses=None, permissions=None)
    assert tenant.ready == READY


def test_an_owner_reference_makes_a_member_and_a_label_does_not(rig):
    tenant = Tenant(rig, "owning", {})
    plain = tenant.join("plain")
    rig.create(
        core("Namespace", "owning-ruled", "", ownerReferences=[tenant.reference | {"controller": True}])
    )
    rig.create(core("Namespace", "owning-labelled", "", labels={"capsule.clastix.io/tenant": "owning"}))
    rig.settle()
    assert tenant.status["namespaces"] == [plain, "owning-ruled"]


def test_two_tenants_of_one_namespace_do_not_fight(rig):
    first, second = (
        Tenant(rig, f"owning-{name}", {"owners": [user(name, "view")]}) for name in ("one", "two")
    )
    rig.create(core("Namespace", "owning-both", "", ownerReferences=[first.reference, second.reference]))
    rig.settle()
    assert first.ready == READY
    assert "also belongs to Tenant owning-one" in second.ready[2]
    assert first.grants("owning-both") == [("view", "one")]
    rig.patch("namespaces", "owning-both", {"metadata": {"ownerReferences": [second.reference]}})
    second.wait_ready(1)
    rig.settle()
    assert second.grants("owning-both") == [("view", "two")]


def test_a_failed_member_gets_no_children_and_loses_revoked_ones(rig):
    tenant = Tenant(rig, "broken", {"owners": [user("old", "admin")]})
    good, bad = (
        tenant.join("good", labels={"x": "y", "projectcapsule.dev/cordoned": "true"}),
        tenant.join("bad"),
    )
    rig.settle()
    assert tenant.space(good)["uid"] == metadata(rig, good)["uid"]
    assert conditions(tenant.space(good))["Cordoned"] == ("True", "Cordoned", "namespace is cordoned")
    assert conditions(tenant.space(bad)) == {"Ready": READY, "Cordoned": ACTIVE}

    enforce = {"workloads": {"schedulers": [{"exact": ["{{ .namespace.metadata.labels.x }}"]}]}}
    tenant.edit(owners=[user("new", "admin")], rules=[{"enforce": enforce}])
    status, reason, message = conditions(tenant.space(bad))["Ready"]
    assert (status, reason) == ("False", "Failed")
    assert message.startswith("Failed to reconcile: ")
    assert f"namespace {bad}" in tenant.ready[2]
    assert (tenant.grants(good), tenant.grants(bad)) == ([("admin", "new")], [])
    tenant.edit(rules=None)


def test_only_recorded_keys_are_removed(rig):
    extra = {"labels": {"a": "1", "b": "1"}, "annotations": {"note": "1"}}
    tenant = Tenant(rig, "recorded", {"namespaceOptions": {"additionalMetadata": extra}})
    member = tenant.join("a", labels={"own": "1", "capsule.clastix.io/tenant": "x"}, annotations={"own": "1"})
    forced = {"capsule.clastix.io/tenant": "recorded", "kubernetes.io/metadata.name": member}
    rig.settle()
    assert tenant.space(member)["metadata"] == extra
    tenant.edit(namespaceOptions={"additionalMetadata": {"labels": {"b": None}, "annotations": None}})
    assert metadata(rig, member)["labels"] == forced | {"a": "1", "own": "1"}
    assert metadata(rig, member)["annotations"] == {"own": "1"}

    tenant.edit(namespaceOptions={"managedMetadataOnly": True, "additionalMetadata": {"labels": {"c": "1"}}})
    assert metadata(rig, member)["labels"] == forced | {"a": "1", "c": "1"}
    assert "annotations" not in metadata(rig, member)
    assert tenant.space(member)["metadata"] == {"labels": {"a": "1"}}

    tenant.edit(namespaceOptions=None)
    newcomer = tenant.join("b")
    rig.settle()
    assert tenant.space(member)["metadata"] == tenant.space(newcomer)["metadata"] == {}


def test_quick_edits_leave_no_key_behind(rig):
    tenant = Tenant(rig, "recorded-quick", {})
    members = [tenant.join(suffix) for suffix in "abcd"]
    for number in range(15):
        labels = {f"key-{number - 1}": None, f"key-{number}": "1"}
        rig.patch(
            "tenants", tenant.name, {"spec": {"namespaceOptions": {"additionalMetadata": {"labels": labels}}}}
        )
    rig.settle()
    for member in members:
        assert [key for key in metadata(rig, member)["labels"] if key.startswith("key-")] == ["key-14"]


def test_a_namespace_that_leaves_loses_its_children_and_keeps_its_metadata(rig):
    spec = {
        "owners": [user("alice", "admin")],
        "limitRanges": {"items": [{"limits": [{"type": "Pod", "max": {"cpu": "1"}}]}]},
        "networkPolicies": {"items": [{"podSelector": {}}]},
        "resourceQuotas": {"items": [{"hard": {"pods": "1"}}]},
        "nodeSelector": {"pool": "a"},
    }
    tenant = Tenant(rig, "leaving", spec)
    stays, leaves = tenant.join("stays"), tenant.join("leaves")
    rig.settle()
    before = rig.patch("namespaces", leaves, {"metadata": {"ownerReferences": None}})["metadata"]
    rig.settle()
    assert [space["name"] for space in tenant.status["spaces"]] == tenant.status["namespaces"] == [stays]
    assert (len(tenant.children(stays)), tenant.children(leaves)) == (5, [])
    assert metadata(rig, leaves) == before


def test_gauges_follow_their_subjects(rig):
    quotas = {"items": [{"hard": {"requests.cpu": "1500m"}}]}
    tenant = Tenant(rig, "gauged", {"namespaceOptions": {"quota": 5}, "resourceQuotas": quotas})
    member = tenant.join("a")
    rig.settle()

    def gauge(name, **labels):
        return rig.metric(f"capsule_tenant_{name}", tenant="gauged", **labels)

    assert gauge("namespace_count") == gauge("namespace_relationship", target_namespace=member) == 1
    for name, value in (("Ready", 1), ("Cordoned", 0)):
        assert gauge("condition", condition=name) == value
        assert gauge("namespace_condition", target_namespace=member, condition=name) == value
    for resource, index, values in (("namespaces", "", [1, 5]), ("requests.cpu", "0", [0, 1.5])):
        labels = {"resource": resource, "resourcequotaindex": index}
        assert [gauge("resource_usage", **labels), gauge("resource_limit", **labels)] == values

    rig.patch("namespaces", member, {"metadata": {"ownerReferences": None}})
    tenant.edit(resourceQuotas=None)
    assert member not in rig.metrics()
    assert gauge("resource_limit", resource="requests.cpu", resourcequotaindex="0") is None
    rig.delete("tenants", "gauged")
    rig.settle()
    assert 'tenant="gauged"' not in rig.metrics()
    assert not rig.writes(kind="events")


def test_a_large_tenant_gathers_arrivals_into_few_reconciles(rig):
    tenant = Tenant(rig, "large", {})
    for number in range(33):
        tenant.join(number)
    tenant.wait_ready(33)
    rig.settle()
    since = rig.mark()
    tenant.join("late")
    tenant.wait_ready(34)
    rig.settle()
    arrival = next(each for each in rig.records("large", since=since) if each.triggers[0].tag == "member")
    assert (len(arrival.reads), arrival.writes) == (1, [])
    assert sorted(each.ref.kind for each in rig.writes("large", since=since)) == [
        "Namespace",
        "RuleStatus",
        "Tenant",
    ]


def test_custom_resources_are_counted_in_members(rig):
    rig.install(crd(Object.of("counted.example.com/v1", "Database"), strict=False))
    limit, used = "quota.resources.capsule.clastix.io/", "used.resources.capsule.clastix.io/"
    tenant = Tenant(rig, "counted", {"permissions": {"allowOwnerPromotion": False}})
    a, b = tenant.join("a"), tenant.join("b")
    for name, namespace in (("one", a), ("two", b), ("going", b), ("outside", "default")):
        database = core("Database", name, namespace, finalizers=["example.com/hold"])
        rig.create(database | {"apiVersion": "counted.example.com/v1"})
    rig.delete("databases.counted.example.com", "going", b)
    keys = ("databases.counted.example.com_v1", "absent.example.com_v1", "malformed")
    rig.patch("tenants", "counted", {"metadata": {"annotations": {limit + key: "5" for key in keys}}})
    rig.settle()
    counts = {k: v for k, v in tenant.get()["metadata"]["annotations"].items() if k.startswith(used)}
    assert counts == {used + keys[0]: "2", used + keys[1]: "0"}
    assert tenant.get()["spec"]["permissions"] == {"allowOwnerPromotion": False}
    assert tenant.ready[0] == "True"


def test_a_new_class_takes_a_reconcile_that_reads_only_classes(rig):
    chosen = {"matchLabels": {"classes": "yes"}}
    spec = {f"{name}Classes": chosen for name in ("storage", "priority", "runtime")}
    tenant = Tenant(rig, "classes", spec | {"deviceClasses": chosen | {"allowedRegex": "classes"}})
    rig.settle()
    since = rig.mark()
    for api, kind, rest in (
        ("storage.k8s.io/v1", "StorageClass", {"provisioner": "example.com/none"}),
        ("scheduling.k8s.io/v1", "PriorityClass", {"value": 1}),
        ("node.k8s.io/v1", "RuntimeClass", {"handler": "none"}),
        ("resource.k8s.io/v1", "DeviceClass", {"spec": {}}),
    ):
        for name, labels in (("classes-yes", {"classes": "yes"}), ("classes-no", {})):
            rig.create(
                {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels}, **rest}
            )
    rig.settle()
    assert tenant.status["classes"] == {
        name: ["classes-yes"] for name in ("storage", "priority", "runtime", "device")
    }
    kinds = {read.ref.kind for record in rig.records("classes", since=since) for read in record.reads}
    assert all(kind == "Tenant" or kind.endswith("Class") for kind in kinds)


def test_gateway_classes_count_once_their_crd_is_served(rig):
    tenant = Tenant(rig, "classes-gateway", {})
    definition = crd(models.GatewayClass, strict=False)
    definition["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for a test"}
    rig.install(definition)
    rig.create(core("GatewayClass", "classes", "") | {"apiVersion": "gateway.networking.k8s.io/v1"})
    rig.restart()
    rig.wait(lambda: tenant.status["classes"]["gateway"] == ["classes"])
