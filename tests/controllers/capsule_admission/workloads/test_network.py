"""What an owner's Services and Ingresses are held to."""

import msgspec

from decklog.manifests import crd
from decklog.workers.controllers.capsule_admission.enforce.hostnames import Gateway, HTTPRoute, Route
from tests.controllers.capsule_admission.owners import denied
from tests.controllers.capsule_admission.workloads.objects import ingress, manifest, service

ANNOTATION = "kubernetes.io/ingress.class"


def test_service_options_hold_and_an_older_service_can_still_be_labelled(home):
    older = home.owner.create(service(home.name, type="NodePort"))["metadata"]["name"]
    home.limit(
        serviceOptions={
            "allowedServices": {"nodePort": False},
            "externalIPs": {"allowed": ["192.0.2.0/25", "192.0.2.200"]},
            "forbiddenLabels": {"deniedRegex": "^net/"},
            "additionalMetadata": {"labels": {"net/zone": "oil"}},
        }
    )
    made = home.owner.create(service(home.name, externalIPs=["192.0.2.1", "192.0.2.200"]))
    assert made["metadata"]["labels"]["net/zone"] == "oil"
    home.owner.patch("services", older, {"metadata": {"labels": {"a": "b"}}}, home.name)
    for change, why in (
        ({"spec": {"type": "NodePort"}}, "type NodePort are forbidden"),
        ({"spec": {"externalIPs": ["192.0.2.129"]}}, "external IP 192.0.2.129"),
        ({"metadata": {"labels": {"net/open": "yes"}}}, "label net/open is forbidden"),
    ):
        with denied(why):
            home.owner.patch("services", made["metadata"]["name"], change, home.name)


def test_ingress_class_and_hostnames_are_limited(home):
    home.limit(
        ingressOptions={
            "allowedClasses": {"default": "inner"},
            "allowedHostnames": {"allowedRegex": r"\.oil\.example$"},
        }
    )
    made = home.owner.create(ingress(home.name, "a.oil.example"))
    assert made["spec"]["ingressClassName"] == "inner"
    for change, why in (
        ({"metadata": {"annotations": {ANNOTATION: "outer"}}}, "IngressClass outer is forbidden"),
        (ingress(home.name, "a.gas.example"), "hostname a.gas.example is forbidden"),
        (ingress(home.name, "*.oil.example"), "wildcard"),
        (ingress(home.name, ""), "empty hostname"),
    ):
        change["metadata"].pop("name", None)
        with denied(why):
            home.owner.patch("ingresses", made["metadata"]["name"], change, home.name)


def test_hostname_collides_only_within_the_scope(home, tenant, rig):
    host, other = f"{tenant.name}.example", tenant.join()
    first = tenant.owner.create(ingress(other, host))["metadata"]["name"]
    home.limit(ingressOptions={"hostnameCollisionScope": "Cluster"})
    with denied("already used in this cluster") as refusal:
        home.owner.create(ingress(home.name, host))
    assert first not in str(refusal.value)
    home.owner.create(ingress(home.name, host, "/other"))
    home.limit(ingressOptions={"hostnameCollisionScope": "Tenant"})
    home.owner.create(ingress(home.name, host))
    with denied("already used in this tenant"):
        home.owner.create(ingress(home.name, host, "/other"))


def test_gateway_gets_its_class_and_a_route_is_held_to_the_rules(home, rig):
    for model in (Gateway, HTTPRoute):
        definition = crd(model, strict=False)
        definition["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
        rig.install(definition)
    hosts = {"types": ["HTTPRoute"], "hostnames": [{"exact": ["a.example"]}]}
    home.limit(
        gatewayOptions={"allowedClasses": {"default": "inner"}},
        rules=[{"enforce": {"action": "allow", "ingress": hosts}}],
    )

    def create(kind, **spec):
        return rig.create(manifest("gateway.networking.k8s.io/v1", kind, home.name, spec=spec))

    assert create("Gateway")["spec"]["gatewayClassName"] == "inner"
    with denied("GatewayClass outer is forbidden"):
        create("Gateway", gatewayClassName="outer")
    create("HTTPRoute", hostnames=["a.example"])
    with denied(r"spec.hostnames\[1\] is not allowed"):
        create("HTTPRoute", hostnames=["a.example", "b.example"])


def test_key_of_an_openshift_route_reaches_no_record(home, rig):
    definition = crd(Route, strict=False)
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = {
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": True,
    }
    rig.install(definition)
    try:
        spec = {"host": "a.example", "tls": {"key": "hush"}}
        copy = {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": str(spec)}}
        name = rig.create(manifest("route.openshift.io/v1", "Route", home.name, copy, spec=spec))["metadata"][
            "name"
        ]
        rule = {"apiGroups": ["route.openshift.io"], "kinds": ["Route"], "labels": {"team": {"managed": "a"}}}
        home.limit(rules=[{"enforce": {"action": "allow", "metadata": [rule]}}])
        rig.wait(lambda: rig.get("routes", name, home.name)["metadata"].get("labels", {}).get("team") == "a")
        rig.settle()
        assert rig.get("routes", name, home.name)["spec"] == spec
        for records in (rig.reviews(), rig.records()):
            recorded = msgspec.msgpack.encode(records)
            assert b"hush" not in recorded and b'"key":"[secret]"' in recorded
    finally:
        rig.delete("customresourcedefinitions", definition["metadata"]["name"])
