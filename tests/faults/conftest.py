import secrets

import pytest

from tests.chaos.proxies import ApiProxy
from tests.faults.watching import Scene


@pytest.fixture
async def api(control_plane):
    """A proxy before the shared cluster, on the test's own event loop."""
    proxy = await ApiProxy(control_plane, control_plane.token).start()
    yield proxy
    await proxy.close()


@pytest.fixture
def namespace(cluster):
    return cluster.namespace(f"faults-{secrets.token_hex(4)}")


@pytest.fixture
def scene(api, bus, cluster, namespace, tmp_path):
    made = Scene(api, bus, cluster, namespace, tmp_path)
    made.put("old")
    return made
