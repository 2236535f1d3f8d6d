"""A Plugin's Cluster, and the client that reads from it. Upstream: util.go."""

from decklog import ApiError, Client

from .report import CLUSTER_ACCESS_FAILED, Failure, Report
from .resources import Cluster

KUBECONFIG_KEY = "greenhousekubeconfig"
_SECRET_TYPES = ("greenhouse.sap/kubeconfig", "greenhouse.sap/oidc")


def cluster_of(report: Report) -> Cluster | None:
    """None for the central cluster."""
    if not (name := report.plugin.spec.cluster_name):
        return None
    if (cluster := report.ctx.get(Cluster, name)) is None:
        raise _inaccessible(f"cluster {name} does not exist")
    return cluster


async def connect(report: Report) -> Client:
    """It sends nothing to the cluster, so an unusable kubeconfig shows only at the first request."""
    if (cluster := cluster_of(report)) is None:
        return report.ctx
    name = cluster.metadata.name
    if cluster.status.ready.status != "True":
        raise _inaccessible(f"cluster {name} is not ready")
    try:
        secret = await report.secret(name)
    except ApiError as error:
        raise _inaccessible(f"failed to get secret for cluster {name}: {error}") from None
    if secret is None:
        raise _inaccessible(f"failed to get secret for cluster {name}: Secret {name} does not exist")
    if secret.type not in _SECRET_TYPES:
        raise _inaccessible(f"cannot access cluster {name}: its Secret is not of type {_SECRET_TYPES[0]}")
    if not (kubeconfig := secret.data.get(KUBECONFIG_KEY) or secret.data.get("kubeconfig")):
        raise _inaccessible(f"cannot access cluster {name}: its Secret does not contain a kubeconfig")
    return report.ctx.remote(kubeconfig, str(cluster.key))


def _inaccessible(message: str) -> Failure:
    return Failure(CLUSTER_ACCESS_FAILED, message, "cluster_access_failed")
