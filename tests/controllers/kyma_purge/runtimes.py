"""A Kyma, its Secret, and objects in the remote cluster that it stands for."""

from contextlib import suppress

from decklog import NotFound, Object
from decklog.kinds import Event, Secret
from decklog.manifests import crd
from decklog.workers.controllers.kyma_purge.models import ACCESS_LABEL, FINALIZER, Kyma
from tests.secrets.kubeconfigs import kubeconfig

NAMESPACE = "kcp-system"
OTHER = "operator.kyma-project.io/Kyma"
GUARDS = ["purge.test/instance", "purge.test/backup"]

Instance = Object.of("purge.test/v1", "Instance")
Bucket = Object.of("purge.test/v1", "Bucket", namespaced=False)
Spare = Object.of("purge.test/v1", "Spare")
REMOTE_CRDS = [crd(model, strict=False) for model in (Instance, Bucket, Spare, Kyma)]

# No more than the manual asks for: in particular, no get on custom resources.
REMOTE_RIGHTS = """
{apiVersion: v1, kind: ServiceAccount, metadata: {name: purger}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: purger}
rules:
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
- {apiGroups: ["*"], resources: ["*"], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: purger}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: purger}
subjects: [{kind: ServiceAccount, name: purger, namespace: default}]
"""


class Case:
    def __init__(self, name, rig, remote, plane):
        self.name, self.rig, self.remote, self.plane = name, rig, remote, plane
        self._planted = []

    @property
    def kyma(self):
        return self.rig.get(Kyma, self.name, NAMESPACE)

    @property
    def finalizers(self):
        return self.kyma["metadata"].get("finalizers", [])

    def create(self, **metadata):
        metadata = {"name": self.name, "namespace": NAMESPACE} | metadata
        kyma = {
            "apiVersion": "operator.kyma-project.io/v1beta2",
            "kind": "Kyma",
            "spec": {"channel": "regular"},
        }
        return self.rig.create(kyma | {"metadata": metadata})

    def edit(self, **metadata):
        self.rig.patch(Kyma, self.name, {"metadata": metadata}, NAMESPACE)

    def delete(self):
        self.rig.delete(Kyma, self.name, NAMESPACE)

    def terminate(self, **metadata):
        """Create the Kyma with the purge finalizer, and start its deletion."""
        self.create(**{"finalizers": [FINALIZER]} | metadata)
        self.delete()

    def wait_released(self):
        self.rig.wait(lambda: self.kyma is None or FINALIZER not in self.finalizers)
        self.rig.settle()

    def kubeconfig(self, **changes):
        return kubeconfig(self.plane, **{"user": {"token": self.remote.token("purger", "default")}} | changes)

    def give_access(self, config=None, *, secret="access", key="config"):
        metadata = {
            "name": f"{secret}-{self.name}",
            "namespace": NAMESPACE,
            "labels": {ACCESS_LABEL: self.name},
        }
        data = {key: config or self.kubeconfig()}
        self.rig.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})

    def revoke_access(self, secret="access"):
        self.rig.delete(Secret, f"{secret}-{self.name}", NAMESPACE)

    def plant(self, model=Instance, name="one", namespace="default", finalizers=GUARDS, **fields):
        """Create a remote object, and return a function that gives its finalizers."""
        kind = self.remote.kind(model)
        metadata = {"name": name, "finalizers": finalizers} | (
            {"namespace": namespace} if kind.namespaced else {}
        )
        self.remote.create(
            {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}
        )
        self._planted.append((kind, name, namespace))
        return lambda: self.remote.get(kind, name, namespace)["metadata"].get("finalizers", [])

    def events(self, reason):
        return [
            event
            for event in self.rig.list(Event, NAMESPACE)
            if (event["involvedObject"]["name"], event["reason"]) == (self.name, reason)
        ]

    def warning(self, reason="PurgeFailed"):
        event = self.rig.wait(lambda: self.events(reason)[0])
        assert event["type"] == "Warning"
        self.rig.settle()
        return event["message"]

    def remote_calls(self):
        calls = [call for record in self.rig.records(self.name) for call in (*record.reads, *record.writes)]
        return [call for call in calls if call.ref.cluster]

    def remote_writes(self):
        return [write for write in self.rig.writes(self.name) if write.ref.cluster]

    def clean_up(self):
        """A purge reaches everything in the remote cluster, so no test may leave one pending."""
        self.delete()
        with suppress(NotFound):
            self.edit(finalizers=None)
        self.rig.settle()
        for kind, name, namespace in self._planted:
            with suppress(NotFound):
                self.remote.patch(kind, name, {"metadata": {"finalizers": None}}, namespace)
                self.remote.delete(kind, name, namespace)


def refusing(cluster, group, resource, expression, message):
    """Has admission refuse the updates for which `expression` is false. Returns what undoes that."""
    base = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "purge-refusal"}}
    rule = {"apiGroups": [group], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": [resource]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": expression, "message": message}],
    }
    binding = {"policyName": "purge-refusal", "validationActions": ["Deny"]}
    cluster.apply(
        base | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        base | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    return lambda: cluster.delete("ValidatingAdmissionPolicyBinding", "purge-refusal")
