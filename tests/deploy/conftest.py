import subprocess

import pytest

from decklog.manifests import crd
from decklog.sandbox import PostgresServer, tool
from tests.deploy.secured import Certificates, require_tls
from tests.runtime.gadgets import Gadget


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def tls_postgres(tmp_path_factory, certificates):
    """A server that refuses plain text."""
    with PostgresServer(tmp_path_factory.mktemp("tls-postgres"), fsync=False) as server:
        require_tls(server, certificates)
        yield server


@pytest.fixture
def gadgets(cluster):
    cluster.install(crd(Gadget))
    return "tests/runtime/gadgets.py"


@pytest.fixture
def program(tmp_path):
    """Runs Helm or Compose, away from the user's own configuration."""

    def run(name, *arguments, check=True, **env):
        command = [tool(name), *map(str, arguments)]
        result = subprocess.run(command, env={"HOME": tmp_path, **env}, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result

    return run
