"""A cluster is recognised, and told from another, by a user who may read only their own namespace."""

import pytest

from decklog import DecklogError
from decklog.bus import NatsOptions
from decklog.cli.run.parts import connected
from decklog.data.identity import merged, same_cluster, system_uid
from decklog.data.objects import Item, Kind
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import KubeClient, path_of
from decklog.kube.identity import identify
from decklog.service.health import Health
from decklog.service.server import Service
from decklog.store import recorder
from decklog.store.db.database import Database
from decklog.store.db.identity import tie
from decklog.store.db.schema import clusters, events
from decklog.store.retention.pruning import Retention
from decklog.testing import Cluster, wait
from tests.faults.test_nats import wipe
from tests.faults.waiting import running, until

ACCOUNTS = Kind("", "v1", "ServiceAccount", "serviceaccounts")
RBAC = "rbac.authorization.k8s.io"


def tenant(plane, namespace, directory):
    """A kubeconfig with rights in this namespace alone."""
    metadata = {"name": "tenant", "namespace": namespace}
    role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"}
    subjects = [{"kind": "ServiceAccount", **metadata}]
    with Cluster(plane.kubeconfig) as cluster:
        cluster.namespace(namespace)
        cluster.apply(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
            {
                "apiVersion": f"{RBAC}/v1",
                "kind": "RoleBinding",
                "metadata": metadata,
                "roleRef": role,
                "subjects": subjects,
            },
        )
        path = plane.write_kubeconfig(
            directory / f"{plane.port}-{namespace}", token=cluster.token("tenant", namespace)
        )
    with Cluster(path) as own:
        wait(lambda: _allowed(own, namespace))
    return path


def _allowed(cluster, namespace):
    try:
        return cluster.get("namespaces", namespace)
    except DecklogError:
        return None


def client(kubeconfig):
    return KubeClient(Kubeconfig(str(kubeconfig)).load)


@pytest.fixture
def connect(nats_server):
    """Opens the streams as a starting part does, and returns the identity that they have then."""

    async def opened(kubeconfig, *namespaces):
        options = NatsOptions(nats_server.url)
        async with (
            client(kubeconfig) as kube,
            connected(Service(), kube, options, "default", namespaces) as bus,
        ):
            return await bus.cluster_uid()

    return opened


async def publish_account(bus, plane, namespace):
    async with client(plane.kubeconfig) as kube:
        item = Item.of(await kube.request("GET", path_of(ACCOUNTS, namespace, "tenant")))
    await bus.events.append(
        "any", Batch(Feed(ACCOUNTS), BatchType.EVENTS, 1, [Change(ChangeType.ADDED, item)])
    )


async def uid_of(plane):
    async with client(plane.kubeconfig) as kube:
        return system_uid(await identify(kube))


def test_only_kube_system_proves_a_difference_and_any_mark_proves_sameness():
    assert same_cluster("a server:1", "b server:1") is False
    assert same_cluster("a namespace:1", "namespace:1 server:2") is True
    assert same_cluster("a", "namespace:1") is None
    grown = "a"
    for number in range(1000):
        grown = merged(grown, f"namespace:{number}")
    assert same_cluster(grown, "a") and same_cluster(grown, "namespace:999") and len(grown) < 2**13


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
async def test_streams_open_for_every_user_of_their_cluster_and_for_none_of_another(
    connect, control_plane, remote_control_plane, tmp_path, shop, yard, order
):
    users = [(control_plane.kubeconfig,), *((tenant(control_plane, n, tmp_path), n) for n in (shop, yard))]
    strangers = [(remote_control_plane.kubeconfig,), (tenant(remote_control_plane, shop, tmp_path), shop)]
    for index in order:
        assert await connect(*users[index])
        for stranger in strangers:
            with pytest.raises(DecklogError, match="belong to another cluster"):
                await connect(*stranger)


async def test_streams_that_know_only_kube_system_are_recognised_by_their_objects(
    connect, bus, control_plane, remote_control_plane, tmp_path, shop
):
    ours, theirs = (tenant(plane, shop, tmp_path) for plane in (control_plane, remote_control_plane))
    await bus._identity.append("uid", uid := await uid_of(control_plane))
    await publish_account(bus, control_plane, shop)
    with pytest.raises(DecklogError, match="another cluster.*kube-system"):
        await connect(theirs, shop)
    assert system_uid(await connect(ours, shop)) == uid


async def test_empty_streams_that_know_only_kube_system_vouch_for_nobody(
    connect, bus, control_plane, tmp_path, shop
):
    await bus._identity.append("uid", await uid_of(control_plane))
    assert system_uid(await connect(tenant(control_plane, shop, tmp_path), shop)) == ""


async def test_database_that_knows_only_kube_system_is_recognised_by_its_objects(
    connect, bus, nats_server, database_url, control_plane, remote_control_plane, tmp_path, shop, monkeypatch
):
    monkeypatch.setattr(recorder, "RETRY_SECONDS", 0.01)
    ours, theirs = (tenant(plane, shop, tmp_path) for plane in (control_plane, remote_control_plane))

    def record():
        return recorder.run_recorder(bus, database_url, Retention(age=None, size_bytes=None), Health())

    with Database.open(database_url) as database:

        def rows(table):
            with database.read() as tx:
                return tx.rows(table.select())

        tie(database, uid := await uid_of(control_plane))
        await publish_account(bus, control_plane, shop)
        async with running(record()):
            await until(lambda: rows(events))

        wipe(nats_server)
        await connect(theirs, shop)
        await publish_account(bus, remote_control_plane, shop)
        with pytest.raises(DecklogError, match="history of another cluster"):
            await record()

        wipe(nats_server)
        await connect(ours, shop)
        await publish_account(bus, control_plane, shop)
        async with running(record()):
            await until(lambda: "namespace:" in rows(clusters)[0].uid)
        assert system_uid(rows(clusters)[0].uid) == uid
