"""The settings, and the parts of each kind that the controller reads. Defaults are the CRDs'."""

from collections.abc import Mapping
from typing import Any, ClassVar

from decklog import (
    AdmissionContext,
    Condition,
    Context,
    LabelSelector,
    Model,
    Object,
    OwnerReference,
    Resource,
    View,
    field,
)
from decklog.kinds import LimitRangeSpec, NetworkPolicySpec, ScopeSelector

GROUP = "capsule.clastix.io"
API = f"{GROUP}/v1beta2"
RBAC_GROUP = "rbac.authorization.k8s.io"

TENANT_LABEL = "projectcapsule.dev/tenant"
NAMESPACE_TENANT_LABEL = f"{GROUP}/tenant"
MANAGED_BY_LABEL = "projectcapsule.dev/managed-by"
NAME_LABEL = "kubernetes.io/metadata.name"
CORDONED_LABEL = "projectcapsule.dev/cordoned"
OWNER_PROMOTION_LABEL = "owner.projectcapsule.dev/promote"
PROMOTION_LABEL = "projectcapsule.dev/promote"
RULES_LABEL = "decklog/metadata-rules"
"""capsule-admission puts it on the members in which it must review every object, and spares the others."""
LIMIT_PREFIX = "quota.resources.capsule.clastix.io/"
"""That of the annotations by which a Tenant limits the number of its custom resources."""
ENFORCED = "Enforced"
"""The condition by which capsule-admission says what it cannot enforce in a Tenant. It is never True."""


class Settings(Model):
    configuration_name: str = "default"
    cleanup_grace_seconds: float | None = None
    namespace_concurrency: int = 8

    def __post_init__(self) -> None:
        if self.namespace_concurrency < 1:
            raise ValueError("NAMESPACE_CONCURRENCY must be at least 1")
        if not (self.cleanup_grace_seconds or 0) >= 0:
            raise ValueError("CLEANUP_GRACE_SECONDS must be 0 or more; leave it unset for no cleanup")


class User(Model):
    kind: str
    name: str


class Owner(User):
    cluster_roles: list[str] = field(default_factory=lambda: ["admin", "capsule-namespace-deleter"])


class Promotion(Owner):
    targets: list[str] = []


class Subject(User):
    api_group: str = ""
    namespace: str = ""


class ExtraMetadata(Model):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class SelectedMetadata(ExtraMetadata):
    namespace_selector: LabelSelector = LabelSelector()


class Binding(ExtraMetadata):
    cluster_role_name: str
    subjects: list[Subject] = []


class Forbidden(Model):
    denied: list[str] = []
    denied_regex: str = ""


class NamespaceOptions(Model):
    quota: int | None = None
    forbidden_labels: Forbidden = Forbidden()
    forbidden_annotations: Forbidden = Forbidden()
    required_metadata: ExtraMetadata = ExtraMetadata()
    additional_metadata: ExtraMetadata = ExtraMetadata()
    additional_metadata_list: list[SelectedMetadata] = []
    managed_metadata_only: bool = False


class Allowed(LabelSelector):
    allowed: list[str] = []
    allowed_regex: str = ""
    default: str = ""


class ClassOptions(Model):
    allowed_classes: Allowed = Allowed()


class Permissions(Model):
    allow_owner_promotion: bool = True
    match_owners: list[LabelSelector] = []


class LimitRanges(Model):
    items: list[LimitRangeSpec] = []


class NetworkPolicies(Model):
    items: list[NetworkPolicySpec] = []


class QuotaSpec(Model):
    hard: Mapping[str, int | str] = {}
    scopes: list[str] = []
    scope_selector: ScopeSelector | None = None


class Quotas(Model):
    scope: str = "Tenant"
    items: list[QuotaSpec] = []


class RuleQuota(QuotaSpec):
    name: str = ""


class PromotionRule(Model):
    cluster_roles: list[str] = []
    selector: LabelSelector = LabelSelector()


class RulePermissions(Model):
    bindings: list[Binding] = []
    promotions: list[PromotionRule] = []


class Rule(Model):
    namespace_selector: LabelSelector = LabelSelector()
    audience: list[dict[str, Any]] = []
    enforce: dict[str, Any] | None = None
    permissions: RulePermissions = RulePermissions()
    quota: list[RuleQuota] = []


class TenantSpec(Model):
    owners: list[Owner] = []
    permissions: Permissions | None = None
    cordoned: bool = False
    prevent_deletion: bool = False
    force_tenant_prefix: bool | None = None
    rules: list[Rule] = []
    additional_role_bindings: list[Binding] = []
    namespace_options: NamespaceOptions = NamespaceOptions()
    node_selector: dict[str, str] | None = None
    limit_ranges: LimitRanges = LimitRanges()
    network_policies: NetworkPolicies = NetworkPolicies()
    resource_quotas: Quotas = Quotas()
    container_registries: Allowed = Allowed()
    ingress_options: ClassOptions = ClassOptions()
    gateway_options: ClassOptions = ClassOptions()
    storage_classes: Allowed = Allowed()
    priority_classes: Allowed = Allowed()
    runtime_classes: Allowed = Allowed()
    device_classes: Allowed = Allowed()


class Classes(Model):
    storage: list[str] = []
    priority: list[str] = []
    runtime: list[str] = []
    gateway: list[str] = []
    device: list[str] = []


class Summary(Model):
    state: str = ""
    observed_generation: int = 0
    size: int = 0
    classes: Classes = Classes()
    conditions: list[Condition] = []


class Tenant(Resource, api=API, namespaced=False):
    """Without the status fields that grow with the members, which a short reconcile need not decode."""

    spec: TenantSpec = TenantSpec()
    status: Summary = Summary()


class Space(Model):
    name: str
    uid: str = ""
    metadata: ExtraMetadata | None = None  # Optional, so that an empty one is written, as Capsule does.
    conditions: list[Condition] = []


class TenantStatus(Summary):
    namespaces: list[str] = []
    spaces: list[Space] = []
    owners: list[Owner] = []
    promotions: list[Promotion] = []


class TenantWithStatus(Resource, api=API, kind="Tenant", namespaced=False):
    status: TenantStatus = TenantStatus()


class OwnerSpec(Owner):
    aggregate: bool = True


class Report(Model):
    """The status of a TenantOwner, which capsule-admission writes."""

    observed_generation: int = 0
    conditions: list[Condition] = []
    tenants: list[str] = []


class TenantOwner(Resource, api=API, namespaced=False):
    spec: OwnerSpec
    status: Report = Report()


class Roles(Model):
    provisioner: str = "capsule-namespace-provisioner"
    deleter: str = "capsule-namespace-deleter"
    administration_cluster_roles: list[str] = field(default_factory=lambda: ["capsule-namespace-deleter"])
    promotion_cluster_roles: list[str] = field(
        default_factory=lambda: ["capsule-namespace-provisioner", "capsule-namespace-deleter"]
    )


class Configuration(Model):
    users: list[User] = []
    user_names: list[str] = []
    user_groups: list[str] = []
    ignore_user_with_groups: list[str] = []
    administrators: list[User] = []
    force_tenant_prefix: bool = False
    protected_namespace_regex: str = ""
    allow_service_account_promotion: bool = False
    rbac: Roles = Roles()


class ConfigurationReport(Report):
    users: list[User] = []


class CapsuleConfiguration(Resource, api=API, namespaced=False):
    spec: Configuration = Configuration()
    status: ConfigurationReport = ConfigurationReport()


def read_configuration(ctx: Context[Any] | AdmissionContext[Any] | View) -> Configuration:
    """The one that the settings name, or else what Capsule would create in its place."""
    found = ctx.get(CapsuleConfiguration, ctx.settings.configuration_name)
    return found.spec if found else Configuration(users=[User(kind="Group", name="projectcapsule.dev")])


class Child(Resource):
    """A kind that Tenants create. Its `marker` label says which part of the spec an object stands for."""

    marker: ClassVar[str] = ""
    exact: ClassVar[tuple[str, ...]] = ("spec",)


class LimitRange(Child, api="v1"):
    marker = f"{GROUP}/limit-range"

    spec: LimitRangeSpec = field(default_factory=LimitRangeSpec)


class NetworkPolicy(Child, api="networking.k8s.io/v1"):
    marker = f"{GROUP}/network-policy"

    spec: NetworkPolicySpec = field(default_factory=NetworkPolicySpec)


class QuotaStatus(Model):
    used: dict[str, str] = {}


class ResourceQuota(Child, api="v1"):
    marker = f"{GROUP}/resource-quota"

    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()


class RoleBinding(Child, api=f"{RBAC_GROUP}/v1"):
    marker = f"{GROUP}/role-binding"
    exact = ("subjects", "metadata.labels", "metadata.annotations")

    role_ref: Subject
    subjects: list[Subject] = []


class RuleStatus(Child, api=API):
    spec: list[dict[str, Any]] | None = None
    status: dict[str, Any] | None = None


class GlobalResourceQuota(Child, api=API, namespaced=False):
    marker = "projectcapsule.dev/rule-quota"

    spec: dict[str, Any] = {}
    status: dict[str, Any] | None = None


class GatewayClass(Resource, api="gateway.networking.k8s.io/v1", namespaced=False):
    pass


ROUTE_KEY = Object.of("route.openshift.io/v1", "Route"), "spec.tls.key"
"""An OpenShift Route may hold a private key, and both controllers come across objects of any kind."""


def tenant_references(obj: Resource) -> list[OwnerReference]:
    """An object's owner references to Tenants, the controlling one first."""
    references = sorted(obj.metadata.owner_references, key=lambda reference: not reference.controller)
    return [ref for ref in references if ref.kind == "Tenant" and ref.api_version.startswith(f"{GROUP}/")]


def tenants_of(obj: Resource) -> list[str]:
    return [reference.name for reference in tenant_references(obj)]


def controller_of(obj: Resource) -> str | None:
    """The name of the Tenant that controls an object; empty if something else does, None if nothing."""
    if (owner := obj.controlled_by) is None:
        return None
    return owner.name if owner.kind == "Tenant" and owner.name in tenants_of(obj) else ""
