"""The chart, given what `decklog manifests` prints for a controller that has webhooks."""

import yaml
from click.testing import CliRunner

from decklog.cli.dev.manifests import manifests
from decklog.cli.run.parts import worker
from tests.deploy.test_chart import grants, helm, render  # noqa: F401
from tests.processes import ROOT

SOURCE = str(ROOT / "examples" / "cronjob" / "cronjobs.py")


def values(namespace="default", source=SOURCE, **webhooks):
    def printed(option):
        return CliRunner().invoke(manifests, ["-c", source, "-n", namespace, option]).stdout

    own = {"worker": printed("--rbac"), "watcher": printed("--watcher")}
    return {
        "controllers": [source],
        "ownRbac": own,
        "webhooks": {"manifests": printed("--webhooks"), **webhooks},
    }


def test_service_leads_to_workers_that_serve_the_webhooks(render, control_plane, tmp_path):  # noqa: F811
    documents = render(
        **values(certSecret="own", callers="10.0.0.0/28, fd00::1"),
        worker={"shadow": True},
        watchNamespaces=["default"],
    )
    named = {(each["kind"], each["metadata"]["name"]): each for each in documents}
    pod = named["Deployment", "decklog-worker"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert (
        named["Service", "decklog-webhooks"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    )
    assert container["readinessProbe"]["httpGet"] == {
        "path": "/readyz",
        "port": "webhooks",
        "scheme": "HTTPS",
    }
    assert {"name": "webhooks", "secret": {"secretName": "own"}} in pod["spec"]["volumes"]
    arguments = [each.replace("/etc/decklog/webhooks", str(tmp_path)) for each in container["args"][1:]]
    given = worker.make_context("worker", arguments).params
    assert (given["webhooks"], given["webhook_certs"]) == (("default", "decklog-webhooks"), tmp_path)
    assert [*map(str, given["webhook_callers"])] == ["10.0.0.0/28", "fd00::1/128"]
    assert ("default", "", "secrets", "patch", "decklog-webhooks") in grants(documents, "decklog-worker")

    configurations = [each for each in documents if "webhooks" in each]
    for (webhook,) in (each["webhooks"] for each in configurations):
        assert webhook["failurePolicy"] == "Ignore"
        assert [term["operator"] for term in webhook["namespaceSelector"]["matchExpressions"]] == [
            "NotIn",
            "In",
        ]
    created = "create", "--validate=false", "--dry-run=server", "-oname", "-f-"
    assert len(control_plane.kubectl(*created, stdin=yaml.safe_dump_all(configurations)).split()) == 2


def test_bundled_controller_gets_its_webhooks_and_just_the_printed_rights(render):  # noqa: F811
    given = values(source="capsule-admission")
    documents, printed = render(**given), [*yaml.safe_load_all(given["ownRbac"]["worker"])]
    assert grants(documents, "decklog-worker") == grants(printed, "decklog") != set()
    configurations = [
        each for each in yaml.safe_load_all(given["webhooks"]["manifests"]) if "webhooks" in each
    ]
    assert configurations and all(each in documents for each in configurations)


def test_manifests_of_another_release_are_refused(helm):  # noqa: F811
    refusal = helm("template", "--kube-version=1.34", check=False, **values("elsewhere"))
    assert "print it with --name decklog --namespace default" in refusal.stderr
