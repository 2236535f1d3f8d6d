"""What wakes a Tenant, and the rights and gauges that the controller needs."""

from contextlib import suppress
from datetime import datetime, timedelta

from decklog import EVERY, Context, Controller, InvalidObject, Key, Keys, Resource, View
from decklog.kinds import (
    DeviceClass,
    LeaseSpec,
    Namespace,
    PriorityClass,
    RuntimeClass,
    ServiceAccount,
    StorageClass,
)

from . import models
from .allowances import is_pressing
from .models import Child, ResourceQuota, Tenant, TenantOwner, controller_of, tenants_of

# Tags of the changes for which a short reconcile is enough.
QUOTA = "quota"
LEDGER = "ledger"  # As QUOTA, for a Tenant that has a ledger.
CLASS = "class"
MEMBER = "member"

UNCLAIMED = ""
"""In the CLAIMS index: objects with a marker label that nothing controls."""

# Each sync rewrites every member's quota, so the changes of a rollout are answered together.
_SYNC_PAUSE = timedelta(milliseconds=250)
# Every reservation ends within a minute, so a ledger that keeps one for this long has been left behind.
_ABANDONED = timedelta(minutes=5)
_METADATA = ("metadata.labels", "metadata.annotations", "metadata.deletionTimestamp")
_OWNED_METADATA = (*_METADATA, "metadata.ownerReferences")

controller = Controller(
    "capsule-tenant",
    Tenant,
    settings=models.Settings,
    on=(
        "metadata.generation",
        "metadata.finalizers",
        *_METADATA,
        f"status.conditions[type={models.ENFORCED}]",
    ),
    # The first reconcile of a Tenant with thousands of members sends tens of thousands of writes.
    timeout=timedelta(minutes=15),
)


def _claimants(child: Child) -> list[str]:
    labels, owner = child.metadata.labels, controller_of(child)
    claimants = [owner] if owner else []
    if labels.get(models.MANAGED_BY_LABEL) == "controller" and labels.get(models.TENANT_LABEL):
        claimants.append(labels[models.TENANT_LABEL])
    if owner is None and child.marker in labels:
        claimants.append(UNCLAIMED)
    return claimants


def _namespace_tenants(obj: Resource, view: View | Context[models.Settings]) -> list[str]:
    namespace = view.get(Namespace, obj.metadata.namespace)
    return tenants_of(namespace) if namespace else []


def _keys(names: list[str]) -> Keys:
    return [Key("", name) for name in names if name]


def _child_keys(child: Child, view: View) -> Keys:
    """A child wakes its own Tenant, and its namespace's, which may have to adopt, prune or replace it."""
    names = _claimants(child)
    if child.marker in child.metadata.labels or child.metadata.name.startswith("capsule"):
        names += _namespace_tenants(child, view)
    return _keys(names)


def _quota_changed(old: ResourceQuota, new: ResourceQuota) -> bool:
    """A new quota's first status is all zeros, so it changes no total and need not wake the Tenant."""

    def state(quota: ResourceQuota) -> object:
        used = {resource: amount for resource, amount in quota.status.used.items() if amount != "0"}
        return used, quota.spec.hard, quota.metadata.annotations

    return state(old) != state(new)


class Ledger(Resource, api="coordination.k8s.io/v1", kind="Lease"):
    """capsule-admission keeps one for a Tenant and a kind while it admits such objects."""

    spec: LeaseSpec = LeaseSpec()

    @property
    def tenant(self) -> str:
        return self.metadata.annotations.get("decklog/ledger-name", "")

    def has_reservations(self, now: datetime) -> bool:
        is_kept = self.spec.renew_time is not None and now - self.spec.renew_time < _ABANDONED
        return is_kept and "decklog/ledger-reserving" in self.metadata.labels


_LEDGERS = controller.index(Ledger, "tenant", lambda ledger: [ledger.tenant])


def ledgers_of(tenant: str, reader: View | Context[models.Settings]) -> list[Ledger]:
    """One in a member is left out, as an owner's own making."""
    ledgers = reader.list(Ledger, index=(_LEDGERS, tenant))
    return [ledger for ledger in ledgers if not _namespace_tenants(ledger, reader)]


def _counted_keys(ledger: Ledger, view: View) -> Keys:
    """Custom resources are not watched, so a ledger's change is the only news of one."""
    tenant = view.get(Tenant, ledger.tenant)
    prefix = f"{models.LIMIT_PREFIX}{ledger.metadata.labels.get('decklog/ledger-of')}."
    is_counted = tenant is not None and any(key.startswith(prefix) for key in tenant.metadata.annotations)
    return _ledger_keys(ledger, view) if is_counted else []


def _ledger_keys(ledger: Ledger, view: View) -> Keys:
    return [] if _namespace_tenants(ledger, view) else _keys([ledger.tenant])


def _keys_with_ledger(quota: ResourceQuota, view: View) -> Keys:
    return _keys([name for name in tenants_of(quota) if ledgers_of(name, view)])


def _keys_without_ledger(quota: ResourceQuota, view: View) -> Keys:
    return _keys([name for name in tenants_of(quota) if not ledgers_of(name, view)])


def _pressed_keys(quota: ResourceQuota, view: View) -> Keys:
    """Where a ledger holds the limit, allowances need not shrink at once."""
    tenants = filter(None, (view.get(Tenant, name) for name in tenants_of(quota)))
    return [
        tenant.key
        for tenant in tenants
        if is_pressing(quota, tenant.status.size, only_freed=bool(ledgers_of(tenant.metadata.name, view)))
    ]


def owner_matches(tenant: Tenant, owner: TenantOwner) -> bool:
    """Whether a TenantOwner belongs to the Tenant. An invalid selector matches nothing."""
    labels = owner.metadata.labels
    for selector in tenant.spec.permissions.match_owners if tenant.spec.permissions and labels else ():
        with suppress(InvalidObject):
            if selector.matches(labels):
                return True
    return labels.get(models.TENANT_LABEL) == tenant.metadata.name


def _owner_keys(owner: TenantOwner, view: View) -> Keys:
    return [tenant.key for tenant in view.list(Tenant) if owner_matches(tenant, owner)]


def _account_keys(account: ServiceAccount, view: View) -> Keys:
    promoted = account.metadata.labels.keys() & {models.OWNER_PROMOTION_LABEL, models.PROMOTION_LABEL}
    return _keys(_namespace_tenants(account, view)) if promoted else ()


def _configuration_keys(configuration: models.CapsuleConfiguration, view: View) -> Keys:
    return EVERY if configuration.metadata.name == view.settings.configuration_name else ()


_CHILD_CHANGES: dict[type[Child], tuple[str, ...]] = {
    models.LimitRange: (*_OWNED_METADATA, "spec"),
    models.NetworkPolicy: (*_OWNED_METADATA, "spec"),
    models.RoleBinding: (*_OWNED_METADATA, "subjects"),
    models.RuleStatus: (*_OWNED_METADATA, "spec"),
    models.GlobalResourceQuota: (*_OWNED_METADATA, "spec"),
    ResourceQuota: ("metadata.labels", "metadata.ownerReferences", "spec.scopeSelector"),
}
CLAIMS = {model: controller.index(model, "claims", _claimants) for model in _CHILD_CHANGES}
"""For each child kind, its objects by the name of the Tenant that controls or labelled them."""

for _child, _paths in _CHILD_CHANGES.items():
    controller.watches(_child, _child_keys, on=_paths, tag=MEMBER)
    controller.allow(_child, "create", "patch", "delete")
for _tenant_keys, _tag in ((_keys_without_ledger, QUOTA), (_keys_with_ledger, LEDGER)):
    controller.watches(
        ResourceQuota,
        _tenant_keys,
        on=("status.used", "spec.hard", "metadata.annotations"),
        when=_quota_changed,
        tag=_tag,
        debounce=_SYNC_PAUSE,
    )
controller.watches(ResourceQuota, _pressed_keys, on=("status.used",), tag=QUOTA)
for _mapping, _pause in ((_counted_keys, timedelta(0)), (_ledger_keys, _SYNC_PAUSE)):
    controller.watches(
        Ledger,
        _mapping,
        labels="decklog/ledger=capsule-admission",
        on=("metadata.labels",),
        tag=LEDGER,
        debounce=_pause,
    )
controller.owns(Namespace, on=_OWNED_METADATA, tag=MEMBER, verbs=("patch", "delete"))
controller.reads(Namespace)
controller.watches(ServiceAccount, _account_keys, metadata_only=True, on=("metadata.labels",), tag=MEMBER)
controller.watches(TenantOwner, _owner_keys, on=("metadata.labels", "spec"))
controller.watches(models.CapsuleConfiguration, _configuration_keys, on=("spec",))
for _class in (StorageClass, PriorityClass, RuntimeClass):
    controller.watches(_class, EVERY, metadata_only=True, on=("metadata.labels",), tag=CLASS)
for _optional in (models.GatewayClass, DeviceClass):
    controller.watches(
        _optional, EVERY, metadata_only=True, on=("metadata.labels",), tag=CLASS, optional=True
    )

controller.allow("clusterroles.rbac.authorization.k8s.io", "bind")
# Listing counts custom resources and finds Pods; the other two clean up terminating namespaces.
controller.allow("*.*", "list", "delete", "patch")
controller.secret_fields(*models.ROUTE_KEY)

_NAMESPACE = ("tenant", "target_namespace")
_RESOURCE = ("tenant", "resource", "resourcequotaindex")
NAMESPACE_COUNT = controller.gauge("capsule_tenant_namespace_count", "Members of the Tenant.", ("tenant",))
CONDITION = controller.gauge(
    "capsule_tenant_condition", "1 if the Tenant's condition is True.", ("tenant", "condition")
)
RELATIONSHIP = controller.gauge("capsule_tenant_namespace_relationship", "1 for each member.", _NAMESPACE)
NAMESPACE_CONDITION = controller.gauge(
    "capsule_tenant_namespace_condition", "1 if the member's condition is True.", (*_NAMESPACE, "condition")
)
USAGE = controller.gauge("capsule_tenant_resource_usage", "What all members use together.", _RESOURCE)
LIMIT = controller.gauge("capsule_tenant_resource_limit", "What all members may use together.", _RESOURCE)
