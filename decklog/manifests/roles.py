"""A ServiceAccount, and the least RBAC that lets it run some controllers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from decklog.admission.configurations import Address
from decklog.api.controller import READ_VERBS, Controller, Permission
from decklog.data.streams.claims import LEASE, LEASE_VERBS, lease_name, lease_namespaces
from decklog.manifests.webhooks import serving_rights

_RBAC = "rbac.authorization.k8s.io"
_EVERYWHERE = ""


class _Grant(NamedTuple):
    namespace: str
    group: str
    resource: str
    verb: str
    name: str = ""

    def covers(self, other: "_Grant") -> bool:
        wildcards = (_EVERYWHERE, "*", "*", "*", "")
        return all(
            mine in (theirs, every) for mine, theirs, every in zip(self, other, wildcards, strict=True)
        )


# For a resource that a rule names with a string, which does not say where its objects live.
_NAMESPACED_GROUPS = (
    "",
    "apps",
    "autoscaling",
    "batch",
    "coordination.k8s.io",
    "discovery.k8s.io",
    "events.k8s.io",
    "policy",
)
_CLUSTER_SCOPED_IN_THEM = ("*", "componentstatuses", "namespaces", "nodes", "persistentvolumes")
_NAMESPACED_ELSEWHERE = (
    ("networking.k8s.io", "ingresses"),
    ("networking.k8s.io", "networkpolicies"),
    (_RBAC, "rolebindings"),
    (_RBAC, "roles"),
)


def rbac(
    controllers_with_settings: Sequence[tuple[Controller[Any, Any], Any]],
    *,
    name: str,
    namespace: str,
    watcher_only: bool = False,
    watch_namespaces: Sequence[str] = (),
    webhooks: bool = True,
) -> list[dict[str, Any]]:
    """The ServiceAccount `namespace/name`, then each role followed by its binding.

    `watcher_only` grants only listing and watching the cached kinds. `watch_namespaces` confines the
    rights on namespaced kinds to those namespaces, unless a rule names its own. Without `webhooks`, the
    rights to serve them are left out.
    """
    grants = _identifying(watch_namespaces)
    for controller, settings in controllers_with_settings:
        if not (watcher_only or controller.has_only_webhooks):
            grants.update(_claiming(controller, watch_namespaces))
        serving = serving_rights(controller, Address.of_installation(namespace, name)) if webhooks else ()
        for permission in _watching(controller) if watcher_only else (*working(controller), *serving):
            grants.update(
                _Grant(place, permission.group, permission.resource, verb, only)
                for place in _places(permission, controller, settings, watch_namespaces)
                for verb in permission.verbs
                for only in permission.names or ("",)
            )
    needed: dict[str, list[_Grant]] = defaultdict(list)
    for grant in sorted(grants):
        if not any(other != grant and other.covers(grant) for other in grants):
            needed[grant.namespace].append(grant)
    account = {"name": name, "namespace": namespace}
    manifests: list[dict[str, Any]] = [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account}]
    for place, granted in needed.items():
        manifests += _role_and_binding(place, _rules(granted), account)
    return manifests


def working(controller: Controller[Any, Any]) -> Iterator[Permission]:
    """What its reconciles need: the declared rules, and the right to make what it creates a child."""
    if controller.has_only_webhooks:  # A webhook writes nothing but Events.
        for rule in controller.permissions:
            needed = (*READ_VERBS, "create") if rule.resource == "events" else READ_VERBS
            yield replace(rule, verbs=tuple(verb for verb in needed if {verb, "*"} & {*rule.verbs}))
        return
    yield from controller.permissions
    if any({"create", "*"} & {*rule.verbs} and rule.resource != "events" for rule in controller.permissions):
        # Admission asks for this before it lets an owner reference block the owner's deletion.
        kind = controller.kind
        yield Permission(kind.group, f"{kind.plural}/finalizers", ("update",), namespaced=kind.namespaced)


def _identifying(watched: Sequence[str]) -> set[_Grant]:
    """Parts tell clusters apart by the uids of Namespaces. A Role can grant reading its own Namespace."""
    own = {_Grant(place, "", "namespaces", "get", place) for place in watched}
    return own or {_Grant(_EVERYWHERE, "", "namespaces", "get", "kube-system")}


def _claiming(controller: Controller[Any, Any], watched: Sequence[str]) -> Iterator[_Grant]:
    """The Lease that keeps other installations from running the controller, and no other Lease."""
    for place in lease_namespaces(controller.kind, watched) or [_EVERYWHERE]:
        for verb in LEASE_VERBS:
            yield _Grant(place, LEASE.group, LEASE.plural, verb, lease_name(controller.name))


def _is_namespaced(permission: Permission, controller: Controller[Any, Any]) -> bool:
    group, plural = permission.group, permission.resource.partition("/")[0]
    return (
        permission.namespaced
        or any(
            (kind.group, kind.plural, kind.namespaced) == (group, plural, True) for kind in controller.cached
        )
        or (group in _NAMESPACED_GROUPS and plural not in _CLUSTER_SCOPED_IN_THEM)
        or (group, plural) in _NAMESPACED_ELSEWHERE
    )


def _watching(controller: Controller[Any, Any]) -> Iterator[Permission]:
    for kind in controller.cached:
        yield Permission(kind.group, kind.plural, ("list", "watch"), namespaced=kind.namespaced)


def _places(
    permission: Permission, controller: Controller[Any, Any], settings: Any, watched: Sequence[str]
) -> Sequence[str]:
    if permission.namespace is not None and (place := permission.namespace(settings)):
        return [place]
    if not (watched and _is_namespaced(permission, controller)):
        return [_EVERYWHERE]
    if permission.resource == "events" and not controller.kind.namespaced:
        return [*watched, "default"]  # Where Events about cluster-scoped objects go.
    return watched


def _rules(grants: Sequence[_Grant]) -> list[dict[str, list[str]]]:
    """One rule for the resources of a group that have the same verbs and name."""
    verbs: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for grant in grants:
        verbs[grant.group, grant.resource, grant.name].append(grant.verb)
    resources: dict[tuple[str, str, tuple[str, ...]], list[str]] = defaultdict(list)
    for (group, resource, name), allowed in verbs.items():
        resources[group, name, tuple(allowed)].append(resource)
    return [
        {"apiGroups": [group], "resources": listed, "verbs": list(allowed)}
        | ({"resourceNames": [name]} if name else {})
        for (group, name, allowed), listed in resources.items()
    ]


def _role_and_binding(place: str, rules: list[Any], account: dict[str, str]) -> list[dict[str, Any]]:
    # The account's full name keeps these from replacing a built-in role, or another installation's.
    name = f"decklog:{account['namespace']}:{account['name']}"
    kind = "Role" if place else "ClusterRole"

    def manifest(kind: str, **fields: Any) -> dict[str, Any]:
        metadata = {"name": name} | ({"namespace": place} if place else {})
        return {"apiVersion": f"{_RBAC}/v1", "kind": kind, "metadata": metadata, **fields}

    role = {"apiGroup": _RBAC, "kind": kind, "name": name}
    return [
        manifest(kind, rules=rules),
        manifest(f"{kind}Binding", roleRef=role, subjects=[{"kind": "ServiceAccount", **account}]),
    ]
