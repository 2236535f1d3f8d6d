import pytest

from decklog.workers.controllers.overcommit_class import controller
from decklog.workers.controllers.overcommit_class.models import Certificate, Overcommit, OvercommitClass
from tests.controllers.overcommit_class.classes import OVERCOMMIT


@pytest.fixture(scope="module")
def rig(open_rig, bare_plane, crds_once):
    definitions = crds_once(bare_plane, "overcommit", Overcommit, OvercommitClass, Certificate)
    with open_rig(controller, plane=bare_plane, crds=definitions) as rig:
        rig.apply(OVERCOMMIT)
        yield rig
        for cls in rig.list(OvercommitClass):
            rig.patch(OvercommitClass, cls["metadata"]["name"], {"metadata": {"finalizers": None}})
            rig.delete(OvercommitClass, cls["metadata"]["name"])
