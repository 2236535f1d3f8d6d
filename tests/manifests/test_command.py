"""What `decklog manifests` prints, and above all which CRDs it does not."""

import pytest
import yaml
from click.testing import CliRunner

from decklog import DecklogError
from decklog.cli.manifests import manifests

SOURCE = """
from decklog import Controller, Model, Resource
from decklog.kinds import ConfigMap

class Settings(Model):
    token: str

class Widget(Resource, api="example.com/v1", crd=True):
    spec: dict[str, str]

class Certificate(Resource, api="cert-manager.io/v1"):
    spec: dict[str, str]

controller = Controller("widgets", Widget, owns=[Certificate, ConfigMap], settings=Settings)

@controller.reconciler
async def reconcile(widget, ctx):
    pass
"""
ACCESS = ["ServiceAccount", "ClusterRole", "ClusterRoleBinding"]


@pytest.fixture
def widgets(tmp_path):
    (path := tmp_path / "printed_widgets.py").write_text(SOURCE)
    return str(path)


def printed(controller, *flags):
    result = CliRunner().invoke(manifests, ["--controller", controller, *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [
        document["metadata"]["name"] if document["kind"] == "CustomResourceDefinition" else document["kind"]
        for document in yaml.safe_load_all(result.stdout)
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["widgets.example.com", *ACCESS]),
        (["--crds"], ["widgets.example.com"]),
        (["--rbac"], ACCESS),
        (["--watcher"], ACCESS),
        (["--rbac", "--watch-namespace=shop"], [*ACCESS, "Role", "RoleBinding"]),
        (["--crds", "--stand-ins"], ["certificates.cert-manager.io", "widgets.example.com"]),
    ],
)
def test_flags_choose_what_is_printed(widgets, flags, expected):
    assert printed(widgets, *flags) == expected


def test_an_existing_crd_is_never_replaced_by_a_bundled_controllers():
    assert printed("kyma-purge") == ACCESS
    with pytest.raises(DecklogError, match="crd=True.*--stand-ins"):
        printed("kyma-purge", "--crds")
    assert printed("kyma-purge", "--crds", "--stand-ins") == ["kymas.operator.kyma-project.io"]
