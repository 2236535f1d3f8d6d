"""Replay and shadow mode against real servers."""

import base64
import json
import secrets
from datetime import UTC, datetime, timedelta

from decklog import Controller, Metadata
from decklog.data.streams.records import Outcome
from decklog.kinds import ConfigMap, Secret
from decklog.manifests import crd
from decklog.replay import assert_replays, replay, save
from decklog.replay.comparison import Unseen
from decklog.testing import Cluster, Rig, wait
from tests.processes import Installation
from tests.replay.widgets import Widget, WidgetSpec, config

ran = []
busy = Controller("busy", Widget, owns=[ConfigMap, Secret])
busy.reads(ConfigMap)
busy.allow("events", "create", "patch")


def announce(name: str) -> None:
    ran.append(name)


@busy.reconciler
async def does_everything(widget, ctx):
    await ctx.add_finalizer(widget, "example.com/busy")
    await ctx.ensure(config("made", value=widget.spec.value))
    await ctx.ensure(Secret(metadata=Metadata(name="made"), string_data={"password": "hunter2-plain"}))
    if stale := ctx.get(ConfigMap, "stale"):
        await ctx.delete(stale)
        assert await ctx.fetch(ConfigMap, "stale") is None
        ctx.requeue(timedelta(0))
    if access := await ctx.fetch(Secret, "remote"):
        remote = ctx.remote(access.data["kubeconfig"], "far")
        await remote.set_labels(await remote.fetch(ConfigMap, "far", ctx.key.namespace), {"seen": "yes"})
    await ctx.effect(announce, ctx.key.namespace)
    await ctx.emit(widget, "Made", "all done")
    await ctx.set_status(widget, note=" ".join(c.metadata.name for c in ctx.list(ConfigMap, owner=widget)))


def populate(cluster, remote=None):
    namespace = cluster.namespace(f"replay-{secrets.token_hex(4)}")
    cluster.apply(ConfigMap(metadata=Metadata(name="stale", namespace=namespace)))
    if remote:
        remote.apply(ConfigMap(metadata=Metadata(name="far", namespace=remote.namespace(namespace))))
        data = {"kubeconfig": base64.b64encode(remote.kubeconfig.read_bytes()).decode()}
        metadata = {"name": "remote", "namespace": namespace}
        cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
    cluster.install(crd(Widget))
    cluster.apply(Widget(metadata=Metadata(name="a", namespace=namespace), spec=WidgetSpec(value="one")))
    return namespace


def mark(plane):
    """Where the audit log ends, and the time: the entries of earlier requests may still be on their way."""
    return max(plane.audit_log.stat().st_size - 1, 0), datetime.now(UTC)


def verbs_since(plane, since, wanted):
    """The verbs of the requests that were made after a `mark`, up to a marker that is sent now."""
    (offset, moment), marker = since, secrets.token_hex(6)
    plane.kubectl("get", "configmap", marker, "--ignore-not-found")
    wait(lambda: marker.encode() in plane.audit_log.read_bytes()[offset:])
    lines = plane.audit_log.read_bytes()[offset:].split(b"\n")[1:-1]
    entries = [entry for entry in map(json.loads, lines) if wanted(entry)]
    return {
        each["verb"] for each in entries if datetime.fromisoformat(each["requestReceivedTimestamp"]) > moment
    }


async def test_guarantee_10_replay_is_exact_and_harmless(control_plane, remote_control_plane, tmp_path):
    with Cluster(control_plane.kubeconfig) as cluster, Cluster(remote_control_plane.kubeconfig) as remote:
        namespace = populate(cluster, remote)
        with Rig(control_plane, busy, namespaces=[namespace]) as rig:
            rig.settle()
            rig.patch(Widget, "a", {"spec": {"value": "two"}}, namespace)
            rig.settle()
        assert remote.get(ConfigMap, "far", namespace)["metadata"]["labels"] == {"seen": "yes"}
    assert {record.outcome for record in rig.recorded} == {Outcome.OK}
    effects, here, far = len(ran), mark(control_plane), mark(remote_control_plane)

    comparisons = [await replay(busy, record) for record in rig.recorded]
    assert [str(each) for each in comparisons if not each.same] == []
    assert set().union(*(each.unseen for each in comparisons)) == {Unseen.EFFECT, Unseen.SECRET_VALUE}
    save(tmp_path / "all.decklog", rig.recorded)
    assert_replays(tmp_path / "all.decklog", busy)

    assert len(ran) == effects
    assert not verbs_since(control_plane, here, lambda entry: entry["user"]["username"] == rig.user)
    assert not verbs_since(remote_control_plane, far, lambda entry: namespace in entry["requestURI"])


async def test_shadow_changes_nothing_and_does_not_spin(control_plane, remote_control_plane):
    with Cluster(control_plane.kubeconfig) as cluster, Cluster(remote_control_plane.kubeconfig) as remote:
        namespace = populate(cluster, remote)
    here, far = mark(control_plane), mark(remote_control_plane)
    with Rig(control_plane, busy, namespaces=[namespace], shadow=True) as rig:
        rig.settle()
        rig.advance(timedelta(seconds=10))
        rig.settle()
        (record,) = rig.recorded
        rig.advance(timedelta(seconds=60))
        wait(lambda: len(rig.recorded) == 2)

    assert (record.outcome, record.shadow) == (Outcome.OK, True), record.error
    assert [f"{write.verb} {write.ref.kind} {write.ref.cluster}".strip() for write in record.writes] == [
        "patch Widget",
        "create ConfigMap",
        "create Secret",
        "delete ConfigMap",
        "patch ConfigMap far",
        "effect Effect",
        "apply Event",
        "patch Widget",
    ]
    assert json.loads(record.writes[-1].body)["status"] == {"note": "made"}
    assert not any(
        text in repr(record) for text in ("hunter2", base64.b64encode(b"hunter2-pl").decode()[:12])
    )
    assert (await replay(busy, record)).same
    assert namespace not in ran
    local = verbs_since(control_plane, here, lambda entry: entry["user"]["username"] == rig.user)
    assert {"get", "list"} <= local <= {"get", "list", "watch"}
    assert verbs_since(remote_control_plane, far, lambda e: namespace in e["requestURI"]) == {"get"}


def test_shadow_worker_runs_beside_a_live_one_and_its_history_replays(control_plane, nats_server, tmp_path):
    live, candidate = "tests.replay.widgets:widgets", "tests.replay.widgets:shouting"
    with (
        Cluster(control_plane.kubeconfig) as cluster,
        Installation(tmp_path, control_plane.kubeconfig, nats_url=nats_server.url) as site,
    ):
        site.env["DECKLOG_WATCH_NAMESPACE"] = namespace = populate(cluster)
        parts = [site.start("run", "-c", live), site.start("worker", "-c", candidate, "--shadow")]
        assert [part.wait_ready().metric("decklog_partitions") for part in parts] == [240, 240]
        wait(lambda: site.json("history", "--shadow", "--wrote", "configmap/a"))
        wait(lambda: site.json("history", "--live", "--wrote", "configmap/a"))
        assert cluster.get(ConfigMap, "a", namespace)["data"] == {"value": "one"}
        for part in parts:
            part.stop()
        assert site.json("replay", "--live", "-c", live)["verdicts"]["same"]
        changed = site.run("replay", "--live", "-c", candidate)
        assert changed.returncode == 1
        assert 'data.value: "one" -> "ONE"' in changed.stdout
        fed = site.json("replay", "--events", "-c", candidate)
        assert fed[-1]["writes"][0]["body"]["data"] == {"value": "ONE"}
