"""From a change in a real cluster to SQL history, through the commands."""

import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from decklog.kinds import ConfigMap
from decklog.manifests import crd
from tests.processes import DECKLOG, Installation
from tests.runtime.gadgets import Gadget, gadget

GADGETS = "tests/runtime/gadgets.py"


@pytest.fixture(scope="module", autouse=True)
def definition(cluster):
    cluster.install(crd(Gadget))


def values(cluster, namespace):
    return {found["metadata"]["name"]: found["data"]["value"] for found in cluster.list(ConfigMap, namespace)}


@pytest.mark.quick
def test_run_reconciles_records_and_replays(tmp_path, control_plane, cluster):
    cluster.apply(gadget(cluster.namespace("run"), "one"))
    with Installation(
        tmp_path, control_plane.kubeconfig, env={"DECKLOG_WATCH_NAMESPACE": "run"}
    ) as installation:
        retention = ("--retention-age", "3d", "--retention-size", "off")
        run = installation.start("run", "--controller", GADGETS, "--kind", "sa", *retention).wait_ready()
        cluster.wait(lambda: values(cluster, "run") == {"one": "1"})
        (first,) = cluster.wait(lambda: installation.json("history", "--outcome", "ok"))

        def status_is_at_rest():  # The latest beat may be from before the reconcile.
            (gadgets,) = installation.json("status")["controllers"]
            assert list(gadgets.pop("versions").values()) == [1]
            assert gadgets == {"name": "gadgets", "workers": 1, "partitions": 240, "backlog": 0}
            return True

        cluster.wait(status_is_at_rest)
        assert run.metric('decklog_reconciles_total{controller="gadgets",outcome="ok"}') == 1
        cluster.apply(gadget("run", "one", "2"))
        cluster.wait(lambda: cluster.get(Gadget, "one", "run")["status"]["value"] == "2")
        assert cluster.wait(lambda: installation.json("events", "serviceaccount/default"))
        run.stop(grace_seconds=60)
        assert run.returncode == 0
        assert "history is kept for 3 days, with no size limit" in (tmp_path / "0-run.log").read_text()
        assert len(installation.json("history", "--with-writes")) == 2
        shown = installation.run("show", first["id"][:8]).stdout
        assert "ConfigMap run/one" in shown
        assert installation.run("replay", "--all", "--controller", GADGETS).returncode == 0
    assert stat.S_IMODE((tmp_path / "home").stat().st_mode) == 0o700


def test_three_workers_share_the_keys_and_killing_one_leaves_nothing_undone(
    tmp_path, control_plane, cluster, nats_server, postgres
):
    names = [f"g{number}" for number in range(45)]
    env = {"DECKLOG_WATCH_NAMESPACE": cluster.namespace("shared")}
    urls = {"nats_url": nats_server.url, "database_url": postgres.create_database()}
    with Installation(tmp_path, control_plane.kubeconfig, env=env, **urls) as installation:
        watcher = installation.start("watcher")
        workers = installation.start_workers(3, GADGETS)
        cluster.apply(*(gadget("shared", name) for name in names))
        cluster.wait(lambda: values(cluster, "shared") == dict.fromkeys(names, "1"))
        cluster.wait(lambda: all(worker.metric("decklog_reconciles_total") for worker in workers))
        assert watcher.wait_ready().metric('decklog_api_requests_total{code="200",method="GET"}')
        assert "history is not reaching this database" in installation.run("status").stdout
        installation.start("recorder")
        workers[0].kill()
        cluster.apply(*(gadget("shared", name, "2") for name in names))
        cluster.wait(lambda: values(cluster, "shared") == dict.fromkeys(names, "2"))
        cluster.wait(
            lambda: len(installation.json("history", "--wrote", "cm", "--limit", "0")) >= 2 * len(names)
        )


def test_streams_of_another_cluster_are_refused(tmp_path, control_plane, remote_control_plane, nats_server):
    with Installation(tmp_path, control_plane.kubeconfig, nats_url=nats_server.url) as installation:
        installation.start("watcher").wait_ready()
        other = {"KUBECONFIG": str(remote_control_plane.kubeconfig)}
        assert "belong to another cluster" in installation.run("watcher", env=other).stderr
        installation.start("watcher", "--cluster", "second", env=other).wait_ready()


def processes_using(directory):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process.name] * (bytes(directory) in (process / "environ").read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.timeout(300)
def test_demo_shows_history_and_ctrl_c_leaves_no_process(tmp_path):
    (kubeconfig := tmp_path / "own-kubeconfig").write_text("untouched")
    env = os.environ | {"DECKLOG_HOME": str(tmp_path), "KUBECONFIG": str(kubeconfig)}
    with subprocess.Popen([*DECKLOG, "demo"], env=env, stdout=subprocess.PIPE, text=True) as demo:
        lines = []
        for line in demo.stdout:
            lines.append(line)
            if "until Ctrl-C" in line:
                assert len(processes_using(tmp_path)) > 4
                demo.send_signal(signal.SIGINT)
    shown = "".join(lines)
    assert (demo.returncode, shown.count(": created")) == (0, 6)
    assert "exceeded quota" in shown
    assert "namespace/solar-prod created" in shown and "for alice; Denied: Cannot exceed Namespace" in shown
    assert "by field manager a-colleague" in shown
    assert "\nsame\n" in shown
    assert (processes_using(tmp_path), kubeconfig.read_text()) == ([], "untouched")
