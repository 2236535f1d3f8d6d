"""Guarantee 2 between installations that share nothing but the cluster."""

import asyncio
import getpass
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from decklog.sandbox import NatsServer
from tests.claims.sites import BRIEF, ENDLESS, copy_store
from tests.claims.tickets import Booth, Stub, authors, stub, tickets
from tests.faults.test_nats import wipe
from tests.faults.waiting import until


@pytest.fixture
def served(cluster, name):
    """Creates a Stub, waits for its ticket, and returns the authors of all the namespace's tickets."""

    async def serve(namespace):
        before = len(authors(cluster, namespace))
        cluster.create(stub(name, namespace))
        await until(lambda: len(authors(cluster, namespace)) > before)
        return authors(cluster, namespace)

    return serve


@pytest.fixture
def lease(cluster, name):
    return lambda namespace: cluster.get("leases", f"decklog-{name}", namespace)


def cut_off(api, client):
    """Its requests about Leases fail, and its watch of them says nothing. All else still gets through."""
    return (
        api.refusing(lambda r: r.client == client and r.is_claim, 503),
        api.rule(lambda r: r.client == client and r.is_claim and r.is_watch, hold=True),
    )


async def renewals(lease, namespace, count):
    for _ in range(count):
        before = lease(namespace)["spec"]["renewTime"]
        await until(lambda before=before: lease(namespace)["spec"]["renewTime"] != before)


@pytest.mark.parametrize(
    ("first", "second"),
    [("", ""), ("shop yard", "shop"), ("", "shop"), ("", "yard"), ("shop", "")],
    ids=[
        "both cluster-wide",
        "overlapping",
        "namespaced second",
        "in an empty namespace",
        "cluster-wide second",
    ],
)
async def test_guarantee_2_second_installation_says_who_holds_the_controller(
    sites, served, api, name, shop, yard, first, second
):
    await (await sites.start("one", *(f"{name}-{word}" for word in first.split()))).holding()
    await served(shop)
    with api.rule(lambda request: request.client == "two" and request.is_write) as writes:
        # The holder gets more time than usual to object, for the sake of a busy machine.
        patient = replace(ENDLESS, settle_seconds=1)
        late = await sites.start("two", *(f"{name}-{word}" for word in second.split()), timing=patient)
        refusal = await late.refusal()
    assert f"user {getpass.getuser()} on host {socket.gethostname()} with --cluster one, since 20" in refusal
    assert "--shadow" in refusal
    assert not writes.hit.is_set()
    assert (await served(shop), await served(yard) if first != "shop" else ["one"]) == (["one"] * 2, ["one"])


async def test_installations_in_different_namespaces_both_run(sites, served, shop, yard):
    await sites.start("one", shop)
    await sites.start("two", yard)
    assert (await served(shop), await served(yard)) == (["one"], ["two"])


async def test_cluster_scoped_objects_have_one_installation_whatever_is_watched(sites, name, shop, yard):
    await (await sites.start("one", shop, controllers=[tickets(name, "one", Booth)])).holding()
    late = await sites.start("two", yard, controllers=[tickets(name, "two", Booth)])
    assert "--cluster one" in await late.refusal()


async def test_of_simultaneous_starts_exactly_one_runs(sites, cluster, name, shop, yard):
    for _ in range(10):
        cluster.create(stub(name, shop))

    def start(site, order):
        return sites.start(site, shop, yard, controllers=[tickets(name + end, site) for end in order])

    started = await asyncio.gather(
        start("one", ["", "-b"]), start("two", ["-b", ""]), start("six", ["", "-b"])
    )
    await until(lambda: sum(each.task.done() for each in started) == 2 and len(authors(cluster, shop)) >= 10)
    assert sum(each.holds for each in started) == 1
    assert authors(cluster, shop) in (["one"] * 10, ["two"] * 10, ["six"] * 10)


async def test_worker_that_waits_for_one_controller_looks_at_the_rest_and_takes_none(
    sites, cluster, name, shop
):
    spec = {"holderIdentity": "gone", "leaseDurationSeconds": 300}
    metadata = {"name": f"decklog-{name}", "namespace": shop}
    cluster.create(
        {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}
    )
    await (await sites.start("one", shop, controllers=[tickets(f"{name}-c", "one")])).holding()
    late = await sites.start(
        "two", shop, controllers=[tickets(name + end, "two") for end in ("", "-b", "-c")]
    )
    assert f"the controller {name}-c is held" in await late.refusal()
    assert cluster.get("leases", f"decklog-{name}-b", shop) is None


async def test_shadow_runs_beside_the_holder_and_asks_for_no_lease(sites, api, shop):
    await (await sites.start("one", shop)).holding()
    with api.rule(lambda r: r.client == "two" and (r.is_claim or r.is_write)) as asked:
        shadow = await sites.start("two", shop, shadow=True)
        await until(lambda: not shadow.health.problems)
        await shadow.stop()
    assert not asked.hit.is_set()


async def test_workers_share_renewals_and_only_the_last_to_stop_frees_the_claim(
    sites, served, api, lease, shop
):
    pace = replace(BRIEF, valid_seconds=2.5, expiry_seconds=3)
    workers = [await (await sites.start("one", timing=pace, client=client)).holding() for client in "abc"]
    with api.refusing(lambda request: request.is_claim and request.client != "a", 503):
        await renewals(lease, "default", 9)  # They take longer than a claim lasts.
        await until(lambda: all(worker.holds for worker in workers))
    await served(shop)
    await workers[0].stop()
    assert lease("default")["spec"]["holderIdentity"] and lease(shop)["spec"]["holderIdentity"]
    await asyncio.gather(workers[1].stop(), workers[2].stop())
    assert lease("default")["spec"] == lease(shop)["spec"] == {}
    await sites.start("two", shop)
    assert await served(shop) == ["one", "two"]


@pytest.mark.parametrize("wide", [False, True], ids=["namespaced", "cluster-wide"])
async def test_guarantee_2_holder_that_is_cut_off_is_replaced_and_starts_nothing_more(
    sites, served, api, cluster, name, shop, yard, wide
):
    waiting, go, effects = [], asyncio.Event(), []

    async def announce() -> None:
        effects.append("announced")

    async def dawdle(ctx):
        if not go.is_set():
            waiting.append(ctx.key)
            await go.wait()
            await ctx.effect(announce)

    slow = [tickets(name, "one", before=dawdle)]
    old = await sites.start("one", *([] if wide else [shop]), timing=BRIEF, controllers=slow)
    cluster.create(stub(name, shop))
    await until(lambda: waiting)
    refusing, silent = cut_off(api, "one")
    with refusing, silent:
        new = await sites.start("two", shop, timing=BRIEF)
        await until(lambda: authors(cluster, shop))
        go.set()
        await until(lambda: not old.worker.runners[0].running)
    if wide:  # It still has its own Lease, and so takes the namespace back.
        await until(lambda: new.says("--cluster one"))
        assert (await served(yard), await served(shop), effects) == (["one"], ["one", "two"], [])
    else:
        await until(lambda: old.says("--cluster two"))
        assert (await served(shop), effects) == (["two", "two"], [])
        await new.stop()
        assert await served(shop) == ["one", "two", "two"]


async def test_holder_that_slept_or_lost_its_peers_writes_nothing_before_it_has_looked_again(
    sites, api, nats_server, monkeypatch, shop
):
    worker = await (await sites.start("one", shop)).holding()
    refusing, silent = cut_off(api, "one")
    with refusing, silent:
        an_hour_on = SimpleNamespace(monotonic=time.monotonic, time=lambda: time.time() + 3600)
        monkeypatch.setattr("decklog.workers.claims.tenure.time", an_hour_on)
        assert not worker.holds
    await worker.holding()
    refusing, silent = cut_off(api, "one")
    with refusing, silent:
        worker.worker.membership._deadline = worker.worker.membership.renewals[1] = (
            1  # As after a long pause.
        )
        await until(lambda: worker.worker.membership.valid and worker.says("injected"))
        assert not worker.holds
    await worker.holding()


async def test_returning_holder_lists_again_before_it_trusts_its_cache(sites, api, cluster, name, shop):
    old = await (await sites.start("one", shop, timing=BRIEF)).holding()
    await until(lambda: not old.health.problems)
    refusing, silent = cut_off(api, "one")
    with api.rule(lambda r: r.client == "one-watcher" and r.is_watch and "configmaps" in r.path, hold=True):
        with refusing, silent:
            new = await (await sites.start("two", shop, timing=BRIEF)).holding()
            cluster.create(stub(name, shop))
            await until(lambda: authors(cluster, shop))
            await new.stop()
        await until(lambda: old.holds and old.worker.runners[0].idle)
    assert authors(cluster, shop) == ["two"]


@pytest.mark.parametrize("year", [2001, 2999])
async def test_lease_of_a_holder_that_is_gone_runs_out_whatever_its_clock_said(
    sites, served, cluster, name, shop, year
):
    moment = f"{year}-01-01T00:00:00.000000Z"
    notes = {"decklog/run-by": "eve\x1b[2J\nforged"}
    spec = {"holderIdentity": "*.>", "leaseDurationSeconds": 1, "acquireTime": moment, "renewTime": moment}
    metadata = {"name": f"decklog-{name}", "namespace": shop, "annotations": notes}
    cluster.create(
        {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}
    )
    new = await sites.start("one", shop)
    await until(lambda: new.says(rf"eve\x1b[2J\nforged, since {year}"))
    assert await served(shop) == ["one"]


async def test_lease_that_is_deleted_or_restored_is_taken_up_again(sites, served, cluster, lease, name, shop):
    await (await sites.start("one", shop, timing=replace(ENDLESS, renew_seconds=200))).holding()
    cluster.delete("leases", f"decklog-{name}", shop)
    await until(lambda: lease(shop))
    # As an etcd restore brings back the Lease of an installation that has long gone.
    earlier = {"spec": {"holderIdentity": "worker-gone.0123abcd", "leaseDurationSeconds": 1}}
    cluster.patch("leases", f"decklog-{name}", earlier, shop)
    await until(lambda: "gone" not in lease(shop)["spec"]["holderIdentity"])
    assert await served(shop) == ["one"]


async def test_nats_wipe_neither_locks_out_nor_splits_an_installation(sites, nats_server, lease, shop):
    workers = [await (await sites.start("one", shop, client=client)).holding() for client in "ab"]
    before = lease(shop)["spec"]
    wipe(nats_server)
    workers.append(await (await sites.start("one", shop, client="c")).holding())
    await until(lambda: all(worker.holds for worker in workers))
    assert lease(shop)["spec"]["acquireTime"] == before["acquireTime"]


async def test_copy_of_the_streams_does_not_give_two_holders(sites, nats_server, tmp_path, shop):
    original = await (await sites.start("one", shop)).holding()
    copy = NatsServer(tmp_path / "copy")
    copy_store(nats_server.store, copy.store)
    with copy:
        twin = await sites.start("one", shop, client="twin", nats=copy)
        await until(lambda: twin.task.done() or (twin.holds and original.says("another installation")))
        assert twin.holds != original.holds
        await twin.stop()


async def test_namespace_that_comes_late_is_claimed_and_one_that_terminates_is_served(
    sites, served, cluster, lease, name
):
    await (await sites.start("one", late := f"{name}-late")).holding()
    assert await served(cluster.namespace(late)) == ["one"]
    assert lease(late)["spec"]["holderIdentity"]
    held = cluster.create(stub(name, late, finalizers=["claims.decklog.test/hold"]))["metadata"]["name"]
    cluster.delete("namespaces", late)
    cluster.delete("leases", f"decklog-{name}", late)
    cluster.delete(Stub, held, late)
    await until(lambda: cluster.get(Stub, held, late) is None)


async def test_namespace_that_refuses_a_lease_is_served_all_the_same(sites, served, api, shop, yard):
    await (await sites.start("one")).holding()
    with api.refusing(lambda r: r.is_claim and r.method == "PUT" and yard in r.path, 403) as refused:
        assert (await served(yard), await served(shop)) == (["one"], ["one"])
    assert refused.hit.is_set()
