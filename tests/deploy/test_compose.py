"""docker-compose.yml, as Compose itself reads it."""

import json
import re
import shutil
import stat
import subprocess
from urllib.parse import urlsplit

import pytest

from decklog.sandbox import tool
from tests.deploy.containers import Containers, follow_a_change
from tests.deploy.secured import Nats
from tests.processes import ROOT


@pytest.fixture
def compose(tmp_path, program):
    file = shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    return lambda **options: program("docker-compose", "--file", file, "config", "--format=json", **options)


def write_env(directory, *arguments):
    return subprocess.run(
        [ROOT / "deploy" / "compose-env", *arguments], cwd=directory, capture_output=True, text=True
    )


def test_no_credential_has_a_default(tmp_path, compose):
    (tmp_path / "kube config").touch()
    assert write_env(tmp_path, "kube config", "kyma-purge").returncode == 0
    written = (tmp_path / ".env").read_text()
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    assert ".env exists" in write_env(tmp_path, "kube config", "kyma-purge").stderr
    credentials = dict(re.findall(r"(\w+(?:PASSWORD|TOKEN))=(\w{48})\n", written))
    assert len(set(credentials.values())) == 3
    for name in credentials:
        assert "run deploy/compose-env first" in compose(check=False, **{name: ""}).stderr


def test_ports_are_on_loopback_and_workers_can_scale(tmp_path, compose):
    (tmp_path / "kubeconfig").touch()
    write_env(tmp_path, "kubeconfig", "kyma-purge", "capsule-tenant")
    services = json.loads(compose().stdout)["services"]
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", ())} == {"127.0.0.1"}
    assert not services["worker"].keys() & {"ports", "container_name", "hostname", "volumes"}
    assert services["worker"]["command"][-4:] == [
        "--controller",
        "kyma-purge",
        "--controller",
        "capsule-tenant",
    ]
    assert {name for name, one in services.items() if "secrets" in one} == {"watcher", "worker"}


def local_nats(directory, config):
    config = (
        config.replace("0.0.0.0:4222", "127.0.0.1:PORT").replace("/data", "STORE").replace(":8222", ":-1")
    )
    assert "sync_interval: always" in config
    if " v2.9." in subprocess.check_output([tool("nats-server"), "--version"], text=True):
        config = config.replace("sync_interval: always", "")  # It came with 2.10.
    return Nats(directory, config)


@pytest.mark.timeout(300)
def test_services_reconcile_and_record(tmp_path, compose, control_plane, cluster, gadgets, postgres):
    write_env(tmp_path, control_plane.kubeconfig, gadgets)
    database, watched = urlsplit(postgres.create_database()), cluster.namespace("compose")
    project = json.loads(
        compose(DECKLOG_POSTGRES_PASSWORD=database.password, DECKLOG_WATCH_NAMESPACE=watched).stdout
    )

    def local(name):
        text = json.dumps(project["services"][name]["environment"])
        text = text.replace("@nats:4222", f"@127.0.0.1:{nats.port}")
        text = text.replace("@postgres:5432/decklog", f"@127.0.0.1:{database.port}{database.path}")
        text = text.replace("/run/secrets/kubeconfig", project["secrets"]["kubeconfig"]["file"])
        return project["services"][name]["command"], json.loads(text)

    with (
        local_nats(tmp_path, project["configs"]["nats"]["content"]) as nats,
        Containers(tmp_path) as containers,
    ):
        assert "set up at" in containers.complete(*local("migrate"))
        parts = [
            containers.serve(*local(name)) for name in ("watcher", "worker", "worker", "recorder", "console")
        ]
        console = [part.wait_ready() for part in parts][-1]
        follow_a_change(
            cluster, watched, console, local("console")[1]["DECKLOG_CONSOLE_TOKEN"], "localhost:8080"
        )
        cluster.wait(lambda: [worker.metric("decklog_partitions") for worker in parts[1:3]] == [120, 120])
        check = project["services"]["console"]["healthcheck"]["test"][-1]
        subprocess.run([console.command[0], "-c", check.replace("8080", str(console.port))], check=True)
