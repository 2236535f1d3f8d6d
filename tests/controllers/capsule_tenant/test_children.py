"""Owners, and the objects that a Tenant creates."""

from itertools import pairwise

import pytest

from decklog.workers.controllers.capsule_tenant import models
from tests.controllers.capsule_tenant.tenants import API, Tenant, core, user
from tests.upstream import samples

RBAC = "rbac.authorization.k8s.io"
LIMITS = {"limits": [{"type": "Container", "max": {"cpu": "0.5", "memory": "1.5Gi"}, "min": {"cpu": "0.1"}}]}
POLICY = {"ingress": [{"from": [{"podSelector": {}}], "ports": [{"port": 80}]}], "egress": [{}]}
EVERYTHING = {
    "owners": [user("alice", "admin")],
    "additionalRoleBindings": [{"clusterRoleName": "view", "subjects": [{"kind": "Group", "name": "all"}]}],
    "limitRanges": {"items": [LIMITS]},
    "networkPolicies": {"items": [POLICY]},
    "resourceQuotas": {"items": [{"hard": {"pods": 3, "requests.memory": "1.5Gi", "requests.cpu": "100u"}}]},
    "rules": [{"enforce": {"action": "deny"}, "quota": [{"name": "all", "hard": {"requests.cpu": "0.5"}}]}],
}


def custom(kind, name, spec, **labels):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}


@pytest.fixture
def configure(rig):
    def apply(name="default", **spec):
        rig.apply(custom("CapsuleConfiguration", name, spec))
        rig.settle()

    yield apply
    rig.delete("capsuleconfigurations", "default")


def test_edits_and_deletions_of_children_are_undone(rig):
    tenant = Tenant(rig, "undone", EVERYTHING)
    member = tenant.join("a")
    rig.settle()
    peer = {"podSelector": {}, "namespaceSelector": {}}
    for kind, name, field, edit in (
        ("limitranges", "capsule-undone-0", "spec", {"limits": [{"type": "Pod", "max": {"cpu": "9"}}]}),
        (
            "networkpolicies",
            "capsule-undone-0",
            "spec",
            {"ingress": [{"from": [peer], "ports": [{"port": 80}]}]},
        ),
        ("networkpolicies", "capsule-undone-0", "spec", {"podSelector": {"matchLabels": {"a": "b"}}}),
        ("resourcequotas", "capsule-undone-0", "spec", {"hard": {"pods": "99", "secrets": "1"}}),
        ("rolebindings", "capsule:managed:f93a4d3523f699fb", "subjects", [{"kind": "User", "name": "eve"}]),
        ("rulestatuses", "capsule-managed-rules", "spec", []),
        ("globalresourcequotas", "undone-all", "spec", {"quota": {"hard": {"pods": "9"}}}),
    ):
        before = rig.get(kind, name, member)
        rig.patch(kind, name, {field: edit}, member)
        rig.settle()
        assert rig.get(kind, name, member)[field] == before[field], kind
        rig.delete(kind, name, member)
        rig.wait(lambda: rig.get(kind, name, member)[field] == before[field])  # noqa: B023


def test_changes_that_do_not_matter_wake_nothing(rig):
    member = Tenant(rig, "quiet", EVERYTHING).join("a")
    rig.settle()
    since = rig.mark()
    rig.create(core("ServiceAccount", "plain", member))
    rig.apply(custom("TenantOwner", "unrelated", user("bob")))
    rig.apply(custom("CapsuleConfiguration", "unrelated", {}))
    rig.patch(
        "resourcequotas",
        "capsule-quiet-0",
        {"status": {"hard": {"pods": "3"}}},
        member,
        subresource="status",
    )
    rig.settle()
    assert rig.records("quiet", since=since) == []


def test_a_tenant_owner_that_matches_or_did_wakes_its_tenant(rig):
    tenant = Tenant(rig, "matched", {})
    rig.settle()
    rig.apply(
        custom("TenantOwner", "matched", user("bob", "view"), **{"projectcapsule.dev/tenant": "matched"})
    )
    rig.settle()
    assert tenant.status["owners"] == [user("bob", "view")]
    rig.patch("tenantowners", "matched", {"metadata": {"labels": None}})
    rig.settle()
    assert not tenant.status.get("owners")


def test_a_new_member_gets_its_limits_side_by_side_and_access_only_after_them(rig):
    tenant = Tenant(rig, "staged", EVERYTHING)
    rig.settle()
    since = rig.mark()
    tenant.join("a")
    rig.settle()
    record = rig.records(tenant.name, since=since)[0]
    spans = {order: (began, ended) for order, began, ended in record.timings}

    def spans_of(*kinds):
        return sorted(spans[write.order] for write in record.writes if write.ref.kind in kinds)

    limits, access = spans_of("LimitRange", "NetworkPolicy", "ResourceQuota"), spans_of("RoleBinding")
    assert (len(limits), len(access)) == (3, 2)
    assert max(ended for _, ended in limits) <= access[0][0]
    assert any(later[0] < earlier[1] for earlier, later in pairwise(limits))


def test_each_object_is_written_once_and_a_restart_writes_nothing(rig):
    rig.stop()
    tenant = Tenant(rig, "once", EVERYTHING)
    for suffix in "abc":
        tenant.join(suffix)
    since = rig.mark()
    rig.start()
    rig.settle()
    written = [(each.ref, each.subresource) for each in rig.writes(tenant.name, since=since)]
    assert len(written) == len(set(written)) == 3 * 7 + 3
    since = rig.mark()
    rig.restart()
    rig.settle()
    (record,) = rig.records(tenant.name, since=since)
    assert (record.writes, {read.op for read in record.reads}) == ([], {"get", "list", "settled"})


def test_taking_over_another_controllers_objects_writes_nothing(rig):
    tenant = Tenant(rig, "takeover", EVERYTHING)
    members = [tenant.join(suffix) for suffix in "ab"]
    rig.settle()
    rig.stop()
    for member in members:
        for kind in (models.LimitRange, models.NetworkPolicy, models.ResourceQuota, models.RoleBinding):
            for child in rig.list(kind, member):
                rig.delete(kind, child["metadata"]["name"], member)
                for field in ("managedFields", "resourceVersion", "uid"):
                    del child["metadata"][field]
                rig.create(
                    child | {"apiVersion": kind.__kind__.api_version, "kind": kind.__name__},
                    manager="capsule",
                )
        # Go writes its empty structs, and lists members in the order that they finished.
        rules = {"spec": [{"enforce": {"action": "deny", "workloads": {}, "services": {}, "ingress": {}}}]}
        child = rig.get("rulestatuses", "capsule-managed-rules", member)
        rig.delete("rulestatuses", "capsule-managed-rules", member)
        kept = {
            field: child["metadata"][field] for field in ("name", "namespace", "labels", "ownerReferences")
        }
        rig.create(child | rules | {"metadata": kept}, manager="capsule")
    spaces = [space | {"enforce": {}, "metadata": {}} for space in reversed(tenant.status["spaces"])]
    rig.patch("tenants", tenant.name, {"status": {"spaces": spaces}}, subresource="status", manager="capsule")
    since = rig.mark()
    rig.start()
    rig.settle()
    assert rig.records(tenant.name, since=since)
    assert rig.writes(tenant.name, since=since) == []


def test_owners_are_merged_from_every_source(rig, configure):
    permissions = {"allowOwnerPromotion": True, "matchOwners": [{"matchLabels": {"merged": "yes"}}]}
    zoe = user("zoe", "view", "edit")  # From one source, so her roles keep their order.
    owners = [zoe, user("root", "edit"), user("nobody")]
    tenant = Tenant(rig, "merged", {"owners": owners, "permissions": permissions})
    member = tenant.join("a")
    rig.create(core("ServiceAccount", "robot", member, labels={"owner.projectcapsule.dev/promote": "true"}))
    rig.apply(custom("TenantOwner", "merged", {"kind": "Group", "name": "team"}, merged="yes"))
    configure(administrators=[{"kind": "User", "name": "root"}])
    team = {"kind": "Group", "name": "team", "clusterRoles": ["admin", "capsule-namespace-deleter"]}
    users = [user("nobody"), user("root", "capsule-namespace-deleter", "edit"), zoe]
    assert tenant.status["owners"] == [team, *users]

    configure(allowServiceAccountPromotion=True, rbac={"promotionClusterRoles": ["view"]})
    robot = {
        "kind": "ServiceAccount",
        "name": f"system:serviceaccount:{member}:robot",
        "clusterRoles": ["view"],
    }
    assert tenant.status["owners"][1] == robot
    assert ("view", "robot") in tenant.grants(member)
    tenant.edit(permissions=None)
    assert [owner["name"] for owner in tenant.status["owners"]] == ["nobody", "root", "zoe"]


def test_an_empty_selector_matches_no_unlabelled_tenant_owner(rig):
    rig.apply(
        custom("TenantOwner", "merged-bare", user("bare")),
        custom("TenantOwner", "merged-any", user("any"), a="b"),
    )
    tenant = Tenant(rig, "merged-empty", {"permissions": {"matchOwners": [{}]}})
    rig.settle()
    assert {owner["name"] for owner in tenant.status["owners"]} & {"bare", "any"} == {"any"}


def test_promotions_merge_by_account_and_targets(rig):
    def rule(roles, selector=None, **rest):
        return {"permissions": {"promotions": [{"clusterRoles": roles, "selector": selector or {}}]}, **rest}

    test_only = {"matchLabels": {"env": "test"}}
    rules = [
        rule(["view"]),
        rule(["edit"], {"matchLabels": {"tier": "ci"}}),
        rule(["admin"], namespaceSelector=test_only),
        rule(["cluster-admin"], {"matchLabels": {"tier": "other"}}),
    ]
    tenant = Tenant(rig, "promoted", {"rules": rules})
    test, prod = tenant.join("a", labels={"env": "test"}), tenant.join("b")
    rig.create(
        core("ServiceAccount", "ci", test, labels={"projectcapsule.dev/promote": "true", "tier": "ci"})
    )
    rig.settle()
    account = {"kind": "ServiceAccount", "name": f"system:serviceaccount:{test}:ci"}
    assert tenant.status["promotions"] == [
        account | {"clusterRoles": ["admin"], "targets": [test]},
        account | {"clusterRoles": ["edit", "view"], "targets": [test, prod]},
    ]
    assert tenant.grants(prod) == [("edit", "ci"), ("view", "ci")]
    rig.delete("serviceaccounts", "ci", test)
    rig.settle()
    assert "promotions" not in tenant.status
    assert tenant.grants(test) == []


def test_children_are_adopted_in_place_unless_another_owner_controls_them(rig):
    tenant = Tenant(rig, "adopting", {})
    member = tenant.join("a")
    foreign = {"labels": {"own": "1", "capsule.clastix.io/tenant": "adopting"}, "annotations": {"own": "1"}}
    adopted = rig.create(core("LimitRange", "capsule-adopting-0", member, **foreign))
    uid = rig.create(core("ConfigMap", "boss", member))["metadata"]["uid"]
    boss = {"apiVersion": "v1", "kind": "ConfigMap", "name": "boss", "uid": uid, "controller": True}
    taken = rig.create(core("LimitRange", "capsule-adopting-1", member, ownerReferences=[boss]))
    tenant.edit(limitRanges={"items": [LIMITS, LIMITS]})

    metadata = tenant.item("limitranges", member)["metadata"]
    assert (metadata["uid"], metadata["annotations"]) == (adopted["metadata"]["uid"], {"own": "1"})
    assert metadata["ownerReferences"] == [
        tenant.reference | {"controller": True, "blockOwnerDeletion": True}
    ]
    assert metadata["labels"] == {
        "own": "1",
        "capsule.clastix.io/limit-range": "0",
        "projectcapsule.dev/managed-by": "controller",
        "projectcapsule.dev/tenant": "adopting",
    }
    assert tenant.item("limitranges", member, 1) == taken
    assert "controlled by ConfigMap boss" in tenant.ready[2]
    rig.delete("limitranges", "capsule-adopting-1", member)
    tenant.wait_ready(1)


def test_objects_whose_label_names_no_item_are_deleted(rig):
    tenant = Tenant(
        rig, "pruned", {"limitRanges": {"items": [LIMITS] * 2}, "networkPolicies": {"items": [POLICY]}}
    )
    member = tenant.join("a")
    rig.create(core("ResourceQuota", "stray", member, labels={"capsule.clastix.io/resource-quota": "0"}))
    rig.create(core("ResourceQuota", "own", member))
    rig.settle()
    assert tenant.item("limitranges", member, 1)["spec"]["limits"][0]["max"] == {
        "cpu": "500m",
        "memory": "1536Mi",
    }
    tenant.edit(limitRanges={"items": [LIMITS]}, networkPolicies=None)
    kinds = ("limitranges", "networkpolicies", "resourcequotas")
    assert [each["metadata"]["name"] for kind in kinds for each in rig.list(kind, member)] == [
        "capsule-pruned-0",
        "own",
    ]


def test_role_bindings_follow_owners_extras_and_rules(rig):
    alice = {"apiGroup": RBAC, "kind": "User", "name": "alice"}
    same_hash = {"clusterRoleName": "admin", "subjects": [alice], "annotations": {"note": "later"}}
    same_hash["labels"] = {"team": "a", "projectcapsule.dev/tenant": "lost"}
    only_prod = {"bindings": [{"clusterRoleName": "view", "subjects": [{"kind": "Group", "name": "audit"}]}]}
    robot = {"kind": "ServiceAccount", "name": "system:serviceaccount:ci:robot", "clusterRoles": ["edit"]}
    spec = {
        "owners": [user("alice", "admin"), robot],
        "additionalRoleBindings": [same_hash],
        "rules": [{"namespaceSelector": {"matchLabels": {"env": "prod"}}, "permissions": only_prod}],
    }
    tenant = Tenant(rig, "bound", spec)
    member, name = tenant.join("a", labels={"env": "prod"}), "capsule:managed:f93a4d3523f699fb"
    rig.settle()
    rig.patch("rolebindings", name, {"metadata": {"labels": {"x": "y"}, "annotations": {"x": "y"}}}, member)
    rig.settle()
    metadata = rig.get("rolebindings", name, member)["metadata"]
    assert metadata["annotations"] == {"note": "later"}
    assert metadata["labels"] == {
        "team": "a",
        "capsule.clastix.io/role-binding": "f93a4d3523f699fb",
        "projectcapsule.dev/managed-by": "controller",
        "projectcapsule.dev/tenant": "bound",
    }
    subjects = [each["subjects"] for each in rig.list("rolebindings", member)]
    assert [{"kind": "ServiceAccount", "namespace": "ci", "name": "robot"}] in subjects
    assert tenant.grants(member) == [("admin", "alice"), ("edit", "robot"), ("view", "audit")]
    rig.patch("namespaces", member, {"metadata": {"labels": {"env": "dev"}}})
    rig.settle()
    assert tenant.grants(member) == [("admin", "alice"), ("edit", "robot")]


def test_a_binding_of_our_name_to_another_role_is_replaced(rig):
    tenant = Tenant(rig, "bound-squat", {})
    member = tenant.join("a")
    binding = core("RoleBinding", "capsule:managed:f93a4d3523f699fb", member) | {"apiVersion": f"{RBAC}/v1"}
    rig.create(binding | {"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "view"}})
    tenant.edit(owners=[user("alice", "admin")])
    assert tenant.grants(member) == [("admin", "alice")]


def test_rule_status_lists_the_matching_rules_rendered(rig):
    def enforce(*names):
        return {"action": "allow", "workloads": {"schedulers": [{"exact": list(names), "negate": False}]}}

    templates = [
        "{{ .tenant.metadata.name }}/{{ .tenant.status.size }}/{{ (index .tenant.rbac 0).Name }}",
        '{{ index .namespace.metadata.labels "capsule.clastix.io/tenant" | upper }}',
    ]
    audience = [{"kind": "User", "name": "alice"}]
    tenant = Tenant(rig, "rendered", {"owners": [user("alice")]})
    member = tenant.join("a")
    rig.settle()
    assert rig.get("rulestatuses", "capsule-managed-rules", member)["spec"] == []
    status = {"status": {"observedGeneration": 7, "conditions": []}}
    rig.patch("rulestatuses", "capsule-managed-rules", status, member, subresource="status")
    tenant.edit(
        rules=[
            {"enforce": enforce(*templates), "audience": audience},
            {"enforce": enforce("never"), "namespaceSelector": {"matchLabels": {"env": "prod"}}},
            {"permissions": {"bindings": []}},
            {"enforce": enforce("last")},
        ]
    )
    tenant.join("b")
    rig.settle()
    found = rig.get("rulestatuses", "capsule-managed-rules", member)
    assert found["spec"] == [
        {"audience": audience, "enforce": enforce("rendered/2/alice", "RENDERED")},
        {"enforce": enforce("last")},
    ]
    assert found["metadata"]["labels"]["projectcapsule.dev/name"] == "capsule-managed-rules"
    assert found["status"]["observedGeneration"] == 7


def test_each_quota_of_a_rule_gets_a_global_quota(rig):
    def rule(name, **rest):
        return {"quota": [{"name": name, "hard": {"pods": "1"}}], **rest}

    def names():
        found = rig.list("globalresourcequotas", labels="projectcapsule.dev/tenant=ruled")
        return [each["metadata"]["labels"]["projectcapsule.dev/rule-quota"] for each in found]

    tenant = Tenant(rig, "ruled", {"rules": [rule("a", namespaceSelector={"matchLabels": {"env": "test"}})]})
    rig.settle()
    assert rig.get("globalresourcequotas", "ruled-a")["spec"] == {
        "namespaceSelectors": [{"matchLabels": {"env": "test", "capsule.clastix.io/tenant": "ruled"}}],
        "quota": {"hard": {"pods": "1"}},
    }
    tenant.edit(rules=[rule("b"), rule("b"), rule("c")])
    assert "'b' is repeated" in tenant.ready[2]
    assert names() == ["a", "b", "c"]
    tenant.edit(rules=[rule("b")])
    assert (names(), tenant.ready[0]) == (["b"], "True")


@pytest.mark.skipif(not samples("capsule"), reason="Capsule's samples are not beside the checkout")
def test_capsules_samples_converge(rig):
    rig.apply(*samples("capsule"))
    tenants = [Tenant(rig, name) for name in ("solar", "green", "wind")]
    for tenant in tenants:
        tenant.join("test", labels={"env": "test"})
    rig.settle()
    assert [tenant.ready[0] for tenant in tenants] == ["True"] * 3
    assert ("admin", "oidc:org:platform") in tenants[0].grants("solar-test")
    assert rig.get("globalresourcequotas", "solar-max-pods")
    assert "ownerReferences" not in rig.get("globalresourcequotas", "green-shared-compute")["metadata"]
    since = rig.mark()
    rig.restart()
    rig.settle()
    assert not any(rig.writes(tenant.name, since=since) for tenant in tenants)
