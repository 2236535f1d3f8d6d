"""The kinds and settings of gardener-required-runtime."""

from typing import Annotated, Any

from msgspec import Meta

from decklog import Model, Resource, field

_OPERATOR = "operator.gardener.cloud/v1alpha1"
_EXTENSIONS = "extensions.gardener.cloud/v1alpha1"


class Settings(Model):
    concurrent_syncs: Annotated[int, Meta(ge=1)] = 5


class Offer(Model):
    kind: str = ""
    type: str = ""
    auto_enable: list[str] = []


class ExtensionSpec(Model):
    resources: list[Offer] = []


class ExtensionStatus(Model):
    # Plain data, so that other controllers' conditions go back exactly as they came.
    conditions: list[dict[str, Any]] = []


class Extension(Resource, api=_OPERATOR, namespaced=False):
    """The registration of an extension. `ExtensionResource` is the other kind of this name."""

    spec: ExtensionSpec = field(default_factory=ExtensionSpec)
    status: ExtensionStatus = field(default_factory=ExtensionStatus)


class Typed(Model):
    type: str = ""


class Backup(Model):
    provider: str = ""


class EtcdMain(Model):
    backup: Backup | None = None


class Etcd(Model):
    main: EtcdMain = field(default_factory=EtcdMain)


class VirtualCluster(Model):
    etcd: Etcd = field(default_factory=Etcd)


class Dns(Model):
    providers: list[Typed] = []


class GardenSpec(Model):
    virtual_cluster: VirtualCluster = field(default_factory=VirtualCluster)
    dns: Dns = field(default_factory=Dns)
    extensions: list[Typed] = []


class Garden(Resource, api=_OPERATOR, namespaced=False):
    spec: GardenSpec = field(default_factory=GardenSpec)


class ObjectSpec(Typed):
    class_: str = field(default="shoot", name="class")


class ExtensionObject(Resource):
    """Something that an extension acts on."""

    spec: ObjectSpec = field(default_factory=ObjectSpec)

    @property
    def garden_type(self) -> str | None:
        """Its type, if it is for the garden runtime cluster."""
        return self.spec.type if self.spec.class_ == "garden" else None


class BackupBucket(ExtensionObject, api=_EXTENSIONS, namespaced=False):
    pass


class BackupEntry(ExtensionObject, api=_EXTENSIONS, namespaced=False):
    pass


class DNSRecord(ExtensionObject, api=_EXTENSIONS):
    pass


class ExtensionResource(ExtensionObject, api=_EXTENSIONS, kind="Extension"):
    pass


OBJECT_KINDS: dict[str, type[ExtensionObject]] = {
    "BackupBucket": BackupBucket,
    "BackupEntry": BackupEntry,
    "DNSRecord": DNSRecord,
    "Extension": ExtensionResource,
}
