"""The settings, and the parts of Greenhouse's and Flux's objects that this controller reads."""

from typing import Any

from decklog import Condition, LabelSelector, Model, Resource, field

GREENHOUSE = "greenhouse.sap/v1alpha1"
OWNED_BY = "greenhouse.sap/owned-by"
RECONCILE = "greenhouse.sap/reconcile"
SHARED_CHARTS = "greenhouse"
"""The namespace that holds the HelmCharts of ClusterPluginDefinitions."""


class Settings(Model):
    dns_domain: str
    expression_evaluation_enabled: bool = False
    integration_enabled: bool = False
    oci_mirroring_enabled: bool = False
    helm: str = "helm"


class StatusConditions(Model):
    conditions: list[Condition] = []


class Status(Model):
    status_conditions: StatusConditions = field(default_factory=StatusConditions)

    @property
    def ready(self) -> Condition:
        return Condition.find(self.status_conditions.conditions, "Ready") or Condition(type="Ready")


class SecretKey(Model):
    name: str
    key: str


class Reference(Model):
    expression: str
    kind: str = ""
    name: str = ""
    selector: LabelSelector | None = None

    @property
    def target_kind(self) -> str:
        return self.kind or "Plugin"


class ValueSource(Model):
    secret: SecretKey | None = None
    ref: Reference | None = None


class OptionValue(Model):
    name: str
    value: Any = None
    expression: str | None = None
    value_from: ValueSource | None = None

    @property
    def secret(self) -> SecretKey | None:
        """As upstream, a Secret wins over any other source of the same entry."""
        return self.value_from.secret if self.value_from else None

    @property
    def ref(self) -> Reference | None:
        """The reference, unless the entry has a source that beats it."""
        beaten = self.value is not None or self.expression is not None or self.secret
        return self.value_from.ref if self.value_from and not beaten else None


class DefinitionRef(Model):
    kind: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


class PluginRef(Model):
    name: str = ""
    plugin_preset: str = ""


class WaitFor(Model):
    plugin_ref: PluginRef


class IgnoreDifference(Model):
    paths: list[str] = []
    group: str = ""
    version: str = ""
    kind: str = ""
    name: str = ""


class PluginSpec(Model):
    plugin_definition_ref: DefinitionRef = field(default_factory=DefinitionRef)
    cluster_name: str = ""
    release_name: str = ""
    release_namespace: str = ""
    deletion_policy: str = ""
    option_values: list[OptionValue] = []
    wait_for: list[WaitFor] = []
    ignore_differences: list[IgnoreDifference] = []


class PluginStatus(Status):
    version: str = ""
    description: str = ""
    weight: int | None = None
    helm_chart: dict[str, Any] = {}
    ui_application: dict[str, Any] = {}
    helm_release_status: dict[str, Any] = {}
    exposed_services: dict[str, Any] = {}
    last_reconciled_at: str = ""
    tracked_objects: list[str] = []
    image_replication: list[str] = []


class Plugin(Resource, api=GREENHOUSE):
    spec: PluginSpec = field(default_factory=PluginSpec)
    status: PluginStatus = field(default_factory=PluginStatus)

    @property
    def release_name(self) -> str:
        return self.spec.release_name or self.metadata.name

    @property
    def release_namespace(self) -> str:
        return self.spec.release_namespace or self.metadata.namespace


class PluginPreset(Resource, api=GREENHOUSE):
    pass


class Chart(Model):
    name: str
    repository: str
    version: str


class Option(Model):
    name: str
    default: Any = None


class DefinitionSpec(Model):
    version: str = ""
    description: str = ""
    weight: int | None = None
    helm_chart: Chart | None = None
    ui_application: dict[str, Any] = {}
    options: list[Option] = []


class Definition(Resource):
    spec: DefinitionSpec = field(default_factory=DefinitionSpec)
    status: Status = field(default_factory=Status)

    @property
    def chart_name(self) -> str:
        """The name of its Flux HelmChart; empty if it is only a UI."""
        return f"{self.metadata.name}-{self.spec.helm_chart.version}" if self.spec.helm_chart else ""


class PluginDefinition(Definition, api=GREENHOUSE):
    pass


class ClusterPluginDefinition(Definition, api=GREENHOUSE, namespaced=False):
    pass


class Cluster(Resource, api=GREENHOUSE):
    status: Status = field(default_factory=Status)


class Team(Resource, api=GREENHOUSE):
    pass


class OrganizationSpec(Model):
    config_map_ref: str = ""


class Organization(Resource, api=GREENHOUSE, namespaced=False):
    spec: OrganizationSpec = field(default_factory=OrganizationSpec)


class HelmChart(Resource, api="source.toolkit.fluxcd.io/v1"):
    pass


class Snapshot(Model):
    version: int = 0
    status: str = ""
    first_deployed: str = ""
    last_deployed: str = ""


class HelmReleaseStatus(Model):
    conditions: list[Condition] = []
    history: list[Snapshot] = []
    last_attempted_release_action: str = ""


class HelmRelease(Resource, api="helm.toolkit.fluxcd.io/v2"):
    spec: dict[str, Any] = {}
    status: HelmReleaseStatus = field(default_factory=HelmReleaseStatus)

    @property
    def suspended(self) -> bool:
        return bool(self.spec.get("suspend"))


DEFINITIONS: dict[str, type[Definition]] = {
    "PluginDefinition": PluginDefinition,
    "ClusterPluginDefinition": ClusterPluginDefinition,
}
TARGETS: dict[str, type[Resource]] = {"Plugin": Plugin, "PluginPreset": PluginPreset}
"""The kinds that a reference can name."""
