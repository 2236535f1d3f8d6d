"""Helm releases that hold marked values, and the objects that they expose."""

import base64
import gzip
import hashlib
import json
import subprocess

import yaml

from decklog.sandbox import tool
from decklog.workers.controllers.greenhouse_plugin.resources import Plugin
from tests.controllers.greenhouse_plugin.organization import gh
from tests.controllers.greenhouse_plugin.servers import chart_archive

PORTS = [{"name": "metrics", "port": 9090}, {"name": "ui", "port": 443, "appProtocol": "https"}]
PASSWORD = {
    "apiVersion": "v1",
    "kind": "Secret",
    "metadata": {"name": "db"},
    "stringData": {"a": "marker-db"},
}


def exposed(api, kind, name, spec, annotations):
    annotations = {
        gh(key.replace("_", "-")): value for key, value in ({"expose": "true"} | annotations).items()
    }
    return {
        "apiVersion": api,
        "kind": kind,
        "metadata": {"name": name, "annotations": annotations},
        "spec": spec,
    }


def service(name, ports=PORTS, api="v1", **annotations):
    return exposed(api, "Service", name, {"ports": ports}, annotations)


def ingress(name, hosts, tls=None, **annotations):
    spec = {"rules": [{"host": host} for host in hosts], "tls": tls}
    return exposed("networking.k8s.io/v1", "Ingress", name, spec, annotations)


def packed(content):
    return base64.b64encode(gzip.compress(content, mtime=0)).decode()


def release_of(*objects):
    return json.dumps({"manifest": yaml.safe_dump_all([PASSWORD, *objects])}).encode()


def store(org, release, version=1):
    """Put a revision in the central cluster, as Helm would."""
    labels = {"owner": "helm", "name": "app", "version": str(version)}
    org.secret(f"sh.helm.release.v1.app.v{version}", "helm.sh/release.v1", labels, release=release)
    org.annotate(Plugin, {"reconcile": hashlib.sha256(release.encode()).hexdigest()})


def install(org, directory, name, namespace, *objects):
    """Have real Helm install or upgrade a release in the remote cluster."""
    (chart := directory / "app.tgz").write_bytes(
        chart_archive("app", {"all.yaml": yaml.safe_dump_all([PASSWORD, *objects])})
    )
    command = ["upgrade", "--install", name, chart, "--set=token=marker-value", "--create-namespace"]
    where = [f"--namespace={namespace}", f"--kubeconfig={org.remote.kubeconfig}"]
    subprocess.run([tool("helm"), *command, *where], check=True, env={"HOME": str(directory)})
