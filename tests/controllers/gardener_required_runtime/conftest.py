import pytest

from decklog.sandbox import ControlPlane
from decklog.workers.controllers.gardener_required_runtime import controller
from decklog.workers.controllers.gardener_required_runtime.models import OBJECT_KINDS, Extension, Garden
from tests.upstream import crds


@pytest.fixture(scope="session")
def garden_plane(tmp_path_factory):
    """A cluster of its own, because one test removes a CRD."""
    with ControlPlane(tmp_path_factory.mktemp("garden")) as plane:
        yield plane


@pytest.fixture(scope="session")
def garden_crds():
    return crds("gardener", Extension, Garden, *OBJECT_KINDS.values())


@pytest.fixture(scope="module")
def running(open_rig, garden_plane, garden_crds):
    with open_rig(controller, plane=garden_plane, crds=garden_crds) as rig:
        yield rig


@pytest.fixture
def rig(running):
    """Every Garden and Extension bears on all others, so each test starts with none."""
    yield running
    for model in Extension, Garden:
        for obj in running.list(model):
            running.patch(model, obj["metadata"]["name"], {"metadata": {"finalizers": None}})
            running.delete(model, obj["metadata"]["name"])
    running.settle()
