"""What a cluster needs in order to call webhooks: a Service, a Secret, the configurations, and CRDs.

None of them has a certificate or a path in it. The workers add those, and applying this again leaves them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from decklog.admission.configurations import (
    CONFIGURATIONS,
    CRD,
    PORT,
    SECRET,
    SERVED_BY,
    Address,
    configuration,
    conversion,
    entries,
    roles_of,
)
from decklog.api.controller import Controller, Permission
from decklog.api.webhooks.versions import Version, Versions
from decklog.data.streams.claims import LEASE
from decklog.manifests.definitions import crd

Data = dict[str, Any]

_KEEPING = ("get", "patch", "watch")
_LEDGER_VERBS = ("get", "list", "create", "update", "delete")


@dataclass(frozen=True)
class Serving:
    """How the API server reaches the workers: through the Service, or at a `url` outside the cluster."""

    address: Address
    url: str = ""

    def client(self) -> Data:
        return {"url": self.url} if self.url else {"service": self.address._asdict() | {"port": 443}}

    def notes(self) -> dict[str, str]:
        return {SERVED_BY: str(self.address)} if self.url else {}


def webhook_manifests(
    controllers: Sequence[Controller[Any, Any]],
    serving: Serving,
    *,
    pod_labels: Mapping[str, str] | None = None,
    watch_namespaces: Sequence[str] = (),
    shadow: bool = False,
    stopped: bool = False,
) -> list[Data]:
    """Empty for controllers that have no webhooks. Workers in `shadow` mode never make a request fail.

    Workers that are `stopped` for good get empty configurations, since `kubectl apply` deletes nothing.
    """
    if not any(controller.has_webhooks for controller in controllers):
        return []
    address = serving.address
    manifests: list[Data] = [{"apiVersion": "v1", "kind": "Secret", "metadata": address._asdict()}]
    if not serving.url:
        spec = {
            "selector": dict(pod_labels or {SERVED_BY: address.name}),
            "ports": [{"name": "webhooks", "port": 443, "targetPort": PORT}],
        }
        manifests.append({"apiVersion": "v1", "kind": "Service", "metadata": address._asdict(), "spec": spec})
    for role in roles_of(controllers):
        listed = entries(
            controllers,
            role,
            own_namespace=address.namespace,
            own_secret=address.name,
            watched=watch_namespaces,
            fail_open=shadow,
        )
        metadata = {"name": address.configuration} | _annotated(serving.notes())
        called = [entry | {"clientConfig": serving.client()} for entry in listed if not stopped]
        manifests.append(configuration(role, metadata, called))
    return manifests


def versioned_crds(controllers: Sequence[Controller[Any, Any]], serving: Serving) -> dict[str, Data]:
    """By name, the CRDs whose versions the controllers describe."""
    described = {name: versions for controller in controllers for name, versions in controller.crds.items()}
    return {name: _versioned(versions, serving) for name, versions in described.items()}


def serving_rights(controller: Controller[Any, Any], address: Address) -> Iterator[Permission]:
    """What a worker needs in order to keep the controller's webhooks callable, and their ledgers."""
    if controller.has_webhooks:
        yield Permission("", SECRET.plural, _KEEPING, (address.name,), lambda _: address.namespace)
    for kind in map(CONFIGURATIONS.__getitem__, roles_of([controller])):
        yield Permission(kind.group, kind.plural, _KEEPING, (address.configuration,))
    for kind in (webhook.kind for webhook in controller.reserving):
        yield Permission(LEASE.group, LEASE.plural, _LEDGER_VERBS, (), lambda _: address.namespace)
        yield Permission(kind.group, kind.plural, ("list", "watch"), namespaced=kind.namespaced)
        yield Permission("", "namespaces", ("list",))
    for kind in (versions.kind for versions in controller.converted):
        yield Permission(CRD.group, CRD.plural, _KEEPING, (str(kind),))
        yield Permission(kind.group, kind.plural, ("get",), namespaced=kind.namespaced)


def _versioned(versions: Versions, serving: Serving) -> Data:
    versions.check()
    definition = crd(versions.storage.model)
    definition["spec"]["versions"] = [_version(version) for version in versions.by_name.values()]
    if len(versions.by_name) > 1:
        definition["spec"]["conversion"] = conversion(serving.client())
        definition["metadata"] |= _annotated(definition["metadata"].get("annotations", {}) | serving.notes())
    return definition


def _version(version: Version) -> Data:
    entry: Data = crd(version.model)["spec"]["versions"][0]
    entry |= {"served": version.served, "storage": version.storage}
    if version.deprecated:
        entry["deprecated"] = True
        if isinstance(version.deprecated, str):
            entry["deprecationWarning"] = version.deprecated
    return entry


def _annotated(annotations: dict[str, str]) -> Data:
    return {"annotations": annotations} if annotations else {}
