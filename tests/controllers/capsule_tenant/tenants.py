"""A Tenant as a test handles it."""

from decklog.testing import wait

API = "capsule.clastix.io/v1beta2"
FINALIZER = "controller.projectcapsule.dev/finalize"
HOLD = ["example.com/hold"]
INVALID_SELECTOR = {"matchExpressions": [{"key": "a", "operator": "In"}]}
CHILD_KINDS = ("limitranges", "networkpolicies", "resourcequotas", "rolebindings", "rulestatuses")


def user(name, *roles):
    return {"kind": "User", "name": name, "clusterRoles": list(roles)}


def conditions(holder):
    return {each["type"]: (each["status"], each["reason"], each["message"]) for each in holder["conditions"]}


def pod(name, namespace, finalizers=(), **requests):
    container = {"name": "main", "image": "none", "resources": {"requests": requests}}
    metadata = {"name": name, "namespace": namespace, "finalizers": list(finalizers)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}


def core(kind, name, namespace, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace, **metadata}}


class Tenant:
    """Its members are named NAME-SUFFIX. With a `spec` it is created; without, it must exist."""

    def __init__(self, cluster, name, spec=None, **metadata):
        self.cluster, self.name = cluster, name
        if spec is not None:
            cluster.create(
                {"apiVersion": API, "kind": "Tenant", "metadata": {"name": name, **metadata}, "spec": spec}
            )
        self.reference = {
            "apiVersion": API,
            "kind": "Tenant",
            "name": name,
            "uid": self.get()["metadata"]["uid"],
        }

    def get(self):
        return self.cluster.get("tenants", self.name)

    @property
    def status(self):
        return self.get()["status"]

    @property
    def ready(self):
        return conditions(self.status)["Ready"]

    def space(self, namespace):
        return {space["name"]: space for space in self.status["spaces"]}[namespace]

    def join(self, suffix, **metadata):
        name = f"{self.name}-{suffix}"
        self.cluster.create(core("Namespace", name, "", ownerReferences=[self.reference], **metadata))
        return name

    def edit(self, **spec):
        self.cluster.patch("tenants", self.name, {"spec": spec})
        self.cluster.settle()

    def wait_ready(self, size):
        wait(lambda: self.status["size"] == size and self.ready[0] == "True")

    def item(self, kind, namespace, index=0):
        return self.cluster.get(kind, f"capsule-{self.name}-{index}", namespace)

    def children(self, namespace):
        labels = f"projectcapsule.dev/tenant={self.name}"
        return [each for kind in CHILD_KINDS for each in self.cluster.list(kind, namespace, labels=labels)]

    def grants(self, namespace):
        """Each bound role, with the name of its first subject."""
        bindings = self.cluster.list("rolebindings", namespace)
        return sorted((each["roleRef"]["name"], each["subjects"][0]["name"]) for each in bindings)
