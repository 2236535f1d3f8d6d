"""What a listing asks of the API server, and what it publishes, among many strangers."""

import pytest

from decklog import Metadata
from decklog.data.filters import Filter
from decklog.data.objects import Item
from decklog.data.streams.events import Feed
from decklog.errors import ApiError
from decklog.kinds import ConfigMap
from decklog.kube.auth.credentials import Kubeconfig
from decklog.kube.client import JSON, KubeClient
from decklog.models.resource import kind_of
from decklog.watcher import source

KIND, NAMESPACE = kind_of(ConfigMap), "filters-listing"
OWNED, LABELLED = Filter(owner="/Namespace", manager="nobody"), Filter(labels="ours")
NAMES, OURS = "abcdefghijkl", "fk"


@pytest.fixture(scope="module", autouse=True)
def config_maps(cluster, control_plane):
    cluster.namespace(NAMESPACE)
    uid = control_plane.kubectl("get", "namespace", NAMESPACE, "--output=jsonpath={.metadata.uid}")
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": NAMESPACE, "uid": uid}
    for name in NAMES:
        marks = {"labels": {"ours": ""}, "owner_references": [owner]} if name in OURS else {}
        cluster.apply(ConfigMap(metadata=Metadata(namespace=NAMESPACE, name=name, **marks), data={"a": name}))


@pytest.fixture
async def kube(control_plane):
    async with KubeClient(Kubeconfig(str(control_plane.kubeconfig)).load) as client:
        yield client


async def listed(kube, filter, **options):
    pages, token, items = source.Source(Feed(KIND, NAMESPACE, filter), kube), "", []
    while True:
        page = await pages.page(token, **options)
        items += map(Item.of, page.bodies(KIND))
        if not (token := page.metadata.token):
            return items


async def test_pages_of_strangers_come_without_content_and_our_objects_whole(kube, monkeypatch):
    monkeypatch.setattr(source, "_PAGE_SIZE", 2)
    items = await listed(kube, OWNED)
    assert "".join(item.name for item in items) == NAMES
    # The first page, each with one of ours, and the one after that.
    assert "".join(item.name for item in items if b'"data":' in item.body) == "abefghkl"
    whole = {item.name: item for item in await listed(kube, Filter())}
    assert [item for item in items if item.name in OURS] == [whole[name] for name in OURS]


@pytest.mark.parametrize("cache", ["current", "behind", "refusing"])
async def test_selector_among_many_is_listed_from_the_watch_cache_only_if_that_is_current(
    kube, cluster, monkeypatch, cache
):
    monkeypatch.setattr(source, "_PAGE_SIZE", 1)
    monkeypatch.setattr(source, "_MANY_TO_SEARCH", 5)
    monkeypatch.setattr(source, "_CACHE_WAIT_SECONDS", 0.05 if cache == "behind" else 60)
    page, answered = kube.page, []

    async def noting(path, params, *, accept=JSON, **options):
        asked = dict(params)
        if "resourceVersion" in asked:
            if cache == "refusing":
                raise ApiError("resourceVersionMatch is not supported", 400)
            if cache == "behind":
                asked["resourceVersion"] += "000"
            else:  # With an old etcd, only a change to the kind moves the cache on.
                cluster.apply(ConfigMap(metadata=Metadata(namespace=NAMESPACE, name="a"), data={"a": "new"}))
        body = await page(path, asked.items(), accept=accept, **options)
        if "labelSelector" in asked and "continue" not in asked:
            answered.append(asked.get("resourceVersionMatch"))
        return body

    monkeypatch.setattr(kube, "page", noting)
    for cached in (True, False):
        assert "".join(item.name for item in await listed(kube, LABELLED, cached=cached)) == OURS
    assert answered == ["NotOlderThan" if cache == "current" else None, None]
