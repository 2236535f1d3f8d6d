import pytest

from decklog.workers.controllers.gardener_required_runtime import controller
from decklog.workers.controllers.gardener_required_runtime.models import OBJECT_KINDS, Extension, Garden


@pytest.fixture(scope="module")
def running(open_rig, bare_plane, crds_once):
    definitions = crds_once(bare_plane, "gardener", Extension, Garden, *OBJECT_KINDS.values())
    with open_rig(controller, plane=bare_plane, crds=definitions) as rig:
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
