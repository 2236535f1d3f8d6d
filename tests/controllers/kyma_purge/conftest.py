import re

import pytest

from decklog.testing import Cluster
from decklog.workers.controllers.kyma_purge import controller
from decklog.workers.controllers.kyma_purge.models import Kyma
from tests.controllers.kyma_purge.runtimes import NAMESPACE, REMOTE_CRDS, REMOTE_RIGHTS, Case


@pytest.fixture(scope="session")
def remote(remote_control_plane):
    with Cluster(remote_control_plane.kubeconfig) as remote:
        remote.install(*REMOTE_CRDS)
        remote.apply(REMOTE_RIGHTS)
        yield remote


@pytest.fixture(scope="module")
def rig(open_rig, control_plane, crds_once):
    # Due at once, unless a module says otherwise.
    env = {"DECKLOG_KYMA_PURGE_TIMEOUT": "0s", "DECKLOG_KYMA_PURGE_SKIP_CRDS": " Spare.Purge.test "}
    crds = crds_once(control_plane, "kyma", Kyma)
    with open_rig(controller, crds=crds, namespaces=[NAMESPACE], env=env) as rig:
        yield rig


@pytest.fixture
def case(rig, remote, remote_control_plane, request):
    name = re.sub("[^a-z0-9]+", "-", request.node.name.lower().removeprefix("test_"))
    case = Case(f"{name[:35]}x{name[-20:]}".strip("-"), rig, remote, remote_control_plane)
    yield case
    case.clean_up()
