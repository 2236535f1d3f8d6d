"""The decisions that need no cluster."""

import hashlib
import random

import msgspec
import pytest

from decklog import DecklogError, Metadata, Quantity
from decklog.kinds import StorageClass
from decklog.manifests import rbac
from decklog.workers.controllers.capsule_tenant import controller, models
from decklog.workers.controllers.capsule_tenant.access import binding_hash
from decklog.workers.controllers.capsule_tenant.allowances import (
    annotation_key,
    is_pressing,
    stored_quantity,
)
from decklog.workers.controllers.capsule_tenant.classes import allowed_names
from decklog.workers.controllers.capsule_tenant.limits.quotas import Pool
from decklog.workers.controllers.capsule_tenant.metadata import common_metadata, plan_metadata
from decklog.workers.controllers.capsule_tenant.models import (
    Allowed,
    Binding,
    ExtraMetadata,
    ResourceQuota,
    Subject,
    Tenant,
)

FORCED = {"capsule.clastix.io/tenant": "t", "kubernetes.io/metadata.name": "n"}


def tenant(annotations=None, **spec):
    return msgspec.convert(
        {"metadata": {"name": "t", "annotations": annotations or {}}, "spec": spec}, Tenant
    )


def planned(subject, labels=None):
    live = Metadata(name="n", labels=labels or {})
    return plan_metadata(subject, common_metadata(subject), live, ExtraMetadata())[0]


def test_later_sources_win_and_list_entries_only_fill():
    wanted = planned(
        tenant(
            {
                "quota.resources.capsule.clastix.io/a.b_v1": "1",
                "capsule.clastix.io/forbidden-namespace-labels-regexp": "^x",
                "other": "no",
            },
            cordoned=True,
            nodeSelector={"b": "2", "a": "1"},
            storageClasses={"allowed": ["z", "a"], "allowedRegex": ""},
            containerRegistries={"allowedRegex": "r.*"},
            ingressOptions={"allowedClasses": {"allowed": ["nginx"]}},
            namespaceOptions={
                "additionalMetadata": {
                    "labels": {"projectcapsule.dev/cordoned": "no", "first": "kept"},
                    "annotations": {"raw": "{{ namespace }}", "capsule.clastix.io/storage-classes": "lost"},
                },
                "additionalMetadataList": [
                    {"labels": {"first": "lost", "{{tenant.name}}-key": "{{ namespace }}{{ unknown }}"}},
                    {"labels": {"t-key": "lost"}},
                    {"namespaceSelector": {"matchLabels": {"env": "prod"}}, "labels": {"prod": "yes"}},
                ],
            },
        )
    )
    assert wanted.labels == FORCED | {
        "projectcapsule.dev/custom-resources": "true",
        "projectcapsule.dev/cordoned": "true",
        "first": "kept",
        "t-key": "n",
    }
    assert wanted.annotations == {
        "raw": "{{ namespace }}",
        "scheduler.alpha.kubernetes.io/node-selector": "a=1,b=2",
        "capsule.clastix.io/storage-classes": "z,a",
        "capsule.clastix.io/ingress-classes": "nginx",
        "capsule.clastix.io/allowed-registries-regexp": "r.*",
        "capsule.clastix.io/forbidden-namespace-labels-regexp": "^x",
    }


def test_an_entry_may_select_on_a_label_that_another_sets():
    entries = [
        {"namespaceSelector": {"matchLabels": {"a": "1"}}, "labels": {"b": "1"}},
        {"namespaceSelector": {"matchLabels": FORCED}, "labels": {"a": "1"}},
    ]
    subject = tenant(namespaceOptions={"additionalMetadataList": entries})
    assert planned(subject).labels == FORCED | {"a": "1", "b": "1"}


def test_an_entry_that_undoes_its_own_match_fails_instead_of_looping():
    selector = {"matchExpressions": [{"key": "a", "operator": "DoesNotExist"}]}
    entries = [{"namespaceSelector": selector, "labels": {"a": "1"}}]
    with pytest.raises(DecklogError, match="never settles"):
        planned(tenant(namespaceOptions={"additionalMetadataList": entries}))


def test_the_hash_is_capsules_and_unpadded():
    def of(name):
        subject = Subject(api_group="rbac.authorization.k8s.io", kind="User", name=name)
        return binding_hash(Binding(cluster_role_name="admin", subjects=[subject]))

    assert of("alice") == "f93a4d3523f699fb"
    assert any(len(of(f"{n}-user")) < 16 for n in range(200))


def pool(limit, uses):
    quotas = {
        f"n{n}": msgspec.convert(
            {"metadata": {}, "status": {"used": {"r": use} if use else {}}}, ResourceQuota
        )
        for n, use in enumerate(uses)
    }
    return Pool(tenant(), 0, {"r": stored_quantity(limit)}, quotas)


def test_each_member_may_add_exactly_what_the_tenant_has_left():
    rng = random.Random(20)
    for _ in range(500):
        unit = rng.choice(["m", "", "Mi", "G"])
        limit = f"{rng.randrange(2000)}{rng.choice(['', '.5']) if unit != 'm' else ''}{unit}"
        uses = [rng.choice([None, f"{rng.randrange(600)}{unit}"]) for _ in range(rng.randrange(1, 8))]
        amounts = [Quantity.parse(use or 0).nanos for use in uses]
        left = max(Quantity.parse(limit).nanos - sum(amounts), 0)
        shared = pool(limit, uses)
        for n, used in enumerate(amounts):
            assert Quantity.parse(str(shared.hard(f"n{n}")["r"])).nanos == used + left


def synced(limit, total, then, now):
    """A quota that used `then` of the Tenant's `total` at the last sync."""
    notes = {"quota.capsule.clastix.io/hard-r": str(limit), "quota.capsule.clastix.io/used-r": str(total)}
    spec, status = {"hard": {"r": str(max(limit - total, 0) + then)}}, {"used": {"r": str(now)}}
    return msgspec.convert(
        {"metadata": {"annotations": notes}, "spec": spec, "status": status}, ResourceQuota
    )


def test_changes_that_may_wait_take_less_than_half_of_what_was_left():
    rng, waited = random.Random(20), 0
    for _ in range(500):
        limit, before = rng.randrange(300), [rng.randrange(5, 30) for _ in range(rng.randrange(1, 6))]
        after = [use + rng.randrange(-5, 20) for use in before]
        quotas = [synced(limit, sum(before), then, now) for then, now in zip(before, after, strict=True)]
        if before != after and not any(is_pressing(quota, len(quotas)) for quota in quotas):
            assert 2 * abs(sum(after) - sum(before)) < limit - sum(before)
            waited += 1
    assert waited > 50


def test_at_the_limit_any_change_is_pressing():
    assert [is_pressing(synced(10, 12, 4, now), 3) for now in (3, 4, 5)] == [True, False, True]
    assert [is_pressing(synced(10, 12, 4, now), 3, only_freed=True) for now in (3, 5)] == [True, False]


def test_a_fractional_binary_limit_is_not_worn_down():
    shared = pool("1.5Gi", ["256Mi", None, "256Mi"])
    assert [str(shared.hard(name)["r"]) for name in ("n0", "n1", "n2", "new")] == ["1280Mi", "1Gi"] * 2


def test_the_total_has_the_format_of_its_first_term_that_is_not_zero():
    assert str(pool("10G", ["0", "1Gi", "1073741824"]).totals["r"]) == "2Gi"


def test_a_long_resource_name_is_hashed():
    prefix = "quota.capsule.clastix.io/hard-"
    assert annotation_key(prefix, "a/" + "b" * 31) == f"{prefix}a_{'b' * 31}"
    assert annotation_key(prefix, "a/" + "b" * 32) == prefix + hashlib.md5(b"a_" + b"b" * 32).hexdigest()


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ({}, "fast gold slow"),
        ({"allowedRegex": "^f", "default": "gold"}, "fast gold slow"),
        ({"allowed": ["slow", "absent"]}, "slow"),
        ({"matchLabels": {"name": "fast"}, "default": "gold"}, "fast gold"),
        ({"allowed": ["absent"], "allowedRegex": "[[:alpha:]]o"}, "gold slow"),
    ],
)
def test_classes_are_allowed_by_name_pattern_or_label(allowed, expected):
    names = ("fast", "gold", "slow")
    classes = [
        StorageClass(metadata=Metadata(name=name, labels={"name": name}), provisioner="none")
        for name in names
    ]
    assert allowed_names(msgspec.convert(allowed, Allowed), classes) == expected.split()


def test_settings_have_defaults_and_refuse_values_out_of_range():
    defaults = controller.load_settings({})
    assert msgspec.structs.astuple(defaults) == ("default", None, 8)
    for name, value in (("NAMESPACE_CONCURRENCY", "0"), ("CLEANUP_GRACE_SECONDS", "-1")):
        with pytest.raises(DecklogError, match=name):
            controller.load_settings({f"DECKLOG_CAPSULE_TENANT_{name}": value})


def test_rights_allow_creating_only_its_own_kinds_of_children():
    (role,) = [
        each
        for each in rbac([(controller, models.Settings())], name="a", namespace="b")
        if each["kind"] == "ClusterRole"
    ]
    verbs = {}
    for rule in role["rules"]:
        for resource in rule["resources"]:
            verbs.setdefault(resource, set()).update(rule["verbs"])
    assert verbs["*"] == {"list", "delete", "patch"}
    assert verbs["clusterroles"] == {"bind"}
    creatable = "globalresourcequotas limitranges networkpolicies resourcequotas rolebindings rulestatuses"
    assert sorted(resource for resource in verbs if "create" in verbs[resource]) == creatable.split()
