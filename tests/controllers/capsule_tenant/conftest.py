import pytest

from decklog.workers.controllers.capsule_tenant import controller, models


@pytest.fixture(scope="module")
def rig(open_rig, control_plane, crds_once):
    with open_rig(controller, crds=crds_once(control_plane, "capsule", models.Tenant)) as running:
        yield running
