import pytest

from decklog.sandbox import ControlPlane
from decklog.workers.controllers.overcommit_class import controller
from decklog.workers.controllers.overcommit_class.models import Certificate, Overcommit, OvercommitClass
from tests.controllers.overcommit_class.classes import OVERCOMMIT
from tests.upstream import crds


@pytest.fixture(scope="session")
def overcommit_plane(tmp_path_factory):
    """A cluster of its own, because these webhooks refuse pods."""
    with ControlPlane(tmp_path_factory.mktemp("overcommit")) as plane:
        yield plane


@pytest.fixture(scope="module")
def rig(open_rig, overcommit_plane):
    definitions = crds("overcommit", Overcommit, OvercommitClass, Certificate)
    with open_rig(controller, plane=overcommit_plane, crds=definitions) as rig:
        rig.apply(OVERCOMMIT)
        yield rig
        for cls in rig.list(OvercommitClass):
            rig.patch(OvercommitClass, cls["metadata"]["name"], {"metadata": {"finalizers": None}})
            rig.delete(OvercommitClass, cls["metadata"]["name"])
