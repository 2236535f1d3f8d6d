import pytest

from decklog.workers.controllers.capsule_tenant import controller
from tests.upstream import upstream_files


@pytest.fixture(scope="module")
def rig(open_rig):
    with open_rig(controller, crds=upstream_files("capsule", "crds")) as running:
        yield running
