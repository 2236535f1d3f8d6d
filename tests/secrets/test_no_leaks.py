"""Guarantee 9, end to end: real processes handle marked Secrets, and everything they leave is searched."""

import asyncio
import base64
import gzip
import json
from functools import partial

import pytest

from decklog.kinds import Event, Secret
from decklog.manifests import crd
from decklog.sandbox import NatsServer
from decklog.testing import wait
from tests.processes import Installation
from tests.secrets.keepers import Keeper, keeper
from tests.secrets.kubeconfigs import address, kubeconfig, silent_server
from tests.secrets.sweep import decoded_streams, decoded_tables, leaks

NAMESPACE = "secrets-no-leaks"
CONTROLLER = ("--controller", "tests.secrets.keepers:controller")
PASSWORD = "MARKER-password"
WORKING = ["literal", "generate", "setting", "copy", "derive", "notify", "delete", "remote"]
FAILING = ["format", "derive-masked", "publish", "reveal", "bad-patch"]


def plant(cluster, name, value):
    """As `kubectl apply` leaves it, with a copy of the data in an annotation."""
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "stringData": {"password": value, "unread": "MARKER-unread"},
    }
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(secret)}
    cluster.apply(
        secret | {"metadata": {"name": f"{name}-source", "namespace": NAMESPACE, "annotations": annotations}}
    )


@pytest.fixture(scope="module")
def traces(cluster, control_plane, remote_control_plane, tmp_path_factory):
    directory, remote = tmp_path_factory.mktemp("no-leaks"), remote_control_plane
    with silent_server(remote) as server:
        closed = address(server)
    cases = {mode: (mode, PASSWORD) for mode in WORKING + FAILING} | {
        "remote": ("remote", kubeconfig(remote) + "# MARKER-comment"),
        "parse": ("parse", "user: me\ntoken: [MARKER-in-a-line-so-long-that-the-parser-cuts-it-short"),
        "malformed": ("remote", "token: [MARKER-malformed"),
        "command": ("remote", kubeconfig(remote, user={"exec": {"command": "MARKER-command"}})),
        "refused": ("remote", kubeconfig(remote, user={"token": "MARKER-token"})),
        "unreachable": ("remote", kubeconfig(remote, cluster={"server": closed["server"] + "/MARKER-path"})),
    }
    cluster.namespace(NAMESPACE)
    cluster.install(crd(Keeper))
    remote.kubectl("create", "namespace", NAMESPACE)
    remote.kubectl("create", "secret", "generic", "far", "-n", NAMESPACE, "--from-literal=key=MARKER-far")
    for name, (_, value) in cases.items():
        plant(cluster, name, value)
    database = directory / "history.db"
    with (
        NatsServer(directory / "nats") as nats,
        Installation(
            directory,
            control_plane.kubeconfig,
            nats_url=nats.url,
            database_url=f"sqlite:///{database}",
            env={"DECKLOG_KEEPERS_TOKEN": "MARKER-setting"},
        ) as installed,
    ):
        options = ("--log-level", "debug")
        installed.start("watcher", *options)
        worker = installed.start("worker", *CONTROLLER, "--watch-namespace", NAMESPACE, *options).wait_ready()
        plant(cluster, "watched", PASSWORD)  # The others came in a listing.
        cluster.apply(*(keeper(NAMESPACE, name, mode) for name, (mode, _) in cases.items()))

        def has_finished(name):
            status = cluster.get(Keeper, name, NAMESPACE).get("status", {})
            return (
                "error" in status if name not in WORKING else status or cluster.get(Secret, name, NAMESPACE)
            )

        for name in cases:
            wait(partial(has_finished, name))
        # A reconcile's metrics change only as it ends, which is after its status shows.
        wait(lambda: "while parsing a flow sequence" in worker.get("/metrics")[1])
        found = {"metrics": "".join(part.get("/metrics")[1] for part in installed.parts)}
        worker.stop()
        # The recorder trims the streams, so they are read before it starts.
        found["streams"] = asyncio.run(decoded_streams(nats.url))
        installed.start("recorder", *options)
        wait(
            lambda: (
                len({row["primary"]["name"] for row in installed.json("history", "--limit", "0")})
                == len(cases)
            )
        )
        found["tables"] = decoded_tables(database)
        export = directory / "all.decklog"
        assert installed.run("export", "--all", "-f", str(export)).returncode == 0
        found["export"] = repr(gzip.decompress(export.read_bytes()))
        found["replay"] = installed.run("replay", str(export), *CONTROLLER)
    found["logs"] = "".join(part.log.read_text() for part in installed.parts)
    found["events"] = repr(cluster.list(Event, NAMESPACE))
    found["statuses"] = repr(cluster.list(Keeper, NAMESPACE))
    return found


@pytest.mark.parametrize("place", ["streams", "tables", "logs", "metrics", "export", "events", "statuses"])
def test_guarantee_9_secret_values_reach_nothing(traces, remote_control_plane, place):
    # Each place quotes the errors, so a search that could not read it would fail here.
    assert "while parsing a flow sequence" in traces[place]
    assert leaks(traces[place], "MARKER-", remote_control_plane.token) == []


def test_the_values_did_reach_the_secrets(traces, cluster):
    for name in ("copy", "setting", "generate", "literal"):
        assert b"MARKER-" in base64.b64decode(cluster.get(Secret, name, NAMESPACE)["data"]["password"])
    assert cluster.get(Keeper, "remote", NAMESPACE)["status"]["secrets"] == "1"
    assert "sending b'[secret]'" in traces["logs"]
    assert "illegal base64" in cluster.get(Keeper, "bad-patch", NAMESPACE)["status"]["error"]


def test_the_export_replays_without_them(traces):
    assert traces["replay"].returncode == 0, traces["replay"].stdout + traces["replay"].stderr


def test_the_search_found_messages_in_every_stream(traces):
    for name in "EVENTS", "HISTORY", "LEASES", "SETTLED", "CLAIMS":
        assert f"DECKLOG_default_{name}" in traces["streams"]
