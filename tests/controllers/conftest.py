import pytest

from decklog.manifests import crd
from decklog.sandbox import ControlPlane
from tests.upstream import crds


@pytest.fixture(scope="session")
def bare_plane(tmp_path_factory):
    """Without a controller manager, for tests that remove CRDs or make webhooks that refuse pods."""
    with ControlPlane(tmp_path_factory.mktemp("bare")) as plane:
        yield plane


@pytest.fixture(scope="session")
def crds_once():
    """A rig's `crds`. Upstream's are slow to parse and validate, so a cluster is sent them only once."""
    sent = set()

    def definitions(plane, project, *models):
        if (plane, project) in sent:
            return [crd(models[0], strict=False)]  # It exists, so this replaces nothing.
        sent.add((plane, project))
        return crds(project, *models)

    return definitions
