import pytest

from decklog.workers.controllers.capsule_tenant import controller, models
from tests.upstream import crds


@pytest.fixture(scope="module")
def rig(open_rig):
    with open_rig(controller, crds=crds("capsule", models.Tenant)) as running:
        yield running
