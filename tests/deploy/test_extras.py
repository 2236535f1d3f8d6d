"""decklog with no extras: what is missing is named, and the README's controller needs none of it."""

import re
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from decklog import extras
from decklog.cli.main import decklog
from decklog.errors import DecklogError
from decklog.sandbox import tool
from decklog.testing import wait
from tests.deploy.building import build
from tests.deploy.test_wheel import WIDGET
from tests.processes import ROOT, Installation


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("postgres", ["history", "--database-url", "postgres://localhost/decklog"]),
        ("reload", ["run", "--reload", "-c", "kyma-purge"]),
        ("sandbox", ["sandbox"]),
        ("capsule", ["manifests", "-c", "capsule-tenant"]),
    ],
)
def test_feature_names_the_extra_that_it_lacks(extra, arguments, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, extras._MODULES[extra], None)
    for name in [name for name in sys.modules if "controllers.capsule_tenant" in name]:
        monkeypatch.delitem(sys.modules, name)
    env = {"DECKLOG_HOME": str(tmp_path), "DECKLOG_TOOLS_DIR": str(tmp_path / "tools")}
    with pytest.raises(DecklogError, match=re.escape(f"install decklog[{extra}]")):
        CliRunner().invoke(decklog, arguments, env=env, catch_exceptions=False)


def test_every_extra_that_an_error_names_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras._MODULES.keys() <= project["optional-dependencies"].keys()


@pytest.mark.shipping
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_readme_works_in_a_new_environment(source, tmp_path, control_plane, cluster):
    """The wheel gets no extra, and the git URL the one that the README names."""
    subprocess.run([sys.executable, "-m", "venv", environment := tmp_path / "venv"], check=True)
    wanted = (
        build("wheel", ROOT, tmp_path) if source == "wheel" else f"decklog[test] @ git+file://localhost{ROOT}"
    )
    (project := tmp_path / "project").mkdir()
    (project / "widgets.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    )
    place, program = cluster.namespace(f"from-{source}"), [environment / "bin" / "decklog"]
    env = {
        "PYTHONPATH": "",
        "DECKLOG_WATCH_NAMESPACE": place,
        "DECKLOG_NATS_SERVER": str(tool("nats-server")),
    }
    with Installation(tmp_path, control_plane.kubeconfig, env=env, program=program, cwd=project) as installed:
        subprocess.run([environment / "bin" / "pip", "install", "-q", wanted], env=installed.env, check=True)
        cluster.install(installed.output("manifests", "--crds", "--controller", "widgets.py"))
        running = installed.start("run", "--controller", "widgets.py").wait_ready()
        cluster.apply(WIDGET | {"metadata": {"name": "one", "namespace": place}})
        wait(lambda: "widgets" in installed.run("why", "configmap/one").stdout)
        # `why` can answer from a write's intent, before the reconcile's record is stored.
        wait(lambda: "one" in installed.run("history", "--outcome", "ok").stdout)
        assert "same" in installed.output("replay", "--all", "--controller", "widgets.py")
        running.stop(grace_seconds=60)
