"""Slow reconcilers in real processes, at full size. tests/runtime/test_blocking.py has the quick ones."""

import pytest

from decklog import Metadata
from decklog.kinds import ConfigMap
from decklog.manifests import crd
from tests.processes import Installation
from tests.runtime.gadgets import Gadget, gadget


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("form", "way", "count", "workers"),
    [
        ("awaiting", "list 200", 100, 2),
        ("awaiting", "sleep 5", 3, 2),
        ("awaiting", "sleep 0.1", 200, 2),
        ("awaiting", "hold 5", 3, 2),
        ("awaiting", "sleep 35", 1, 0),
        ("awaiting", "hold 5", 3, 0),
        ("plain", "sleep 1", 64, 0),
        ("plain", "compute 0.25", 64, 1),
    ],
)
def test_guarantee_1_slow_reconciler_converges_and_runs_once(
    tmp_path, control_plane, cluster, nats_server, namespace, form, way, count, workers
):
    """With no `workers`, it is `decklog run`."""
    cluster.install(crd(Gadget))
    if way.startswith("list"):
        cluster.apply(*(ConfigMap(metadata=Metadata(namespace=namespace, name=f"c{n}")) for n in range(2000)))
    options = {
        "env": {"DECKLOG_WATCH_NAMESPACE": namespace},
        **({"nats_url": nats_server.url} if workers else {}),
    }
    with Installation(tmp_path, control_plane.kubeconfig, **options) as installation:
        controller = f"--controller=tests.faults.slow:{form}"
        commands = [["watcher"], *[["worker", controller]] * workers] if workers else [["run", controller]]
        parts = [installation.start(*command) for command in commands]
        for part in parts:
            part.wait_ready()
        cluster.apply(*(gadget(namespace, f"g{number}", way) for number in range(count)))

        def converged():
            return all("status" in each for each in cluster.list(Gadget, namespace))

        cluster.wait(converged, timeout_seconds=400)
        log = "".join(part.log.read_text() for part in parts)
    assert log.count("being slow") == count
    assert "it ran out" not in log and "Traceback" not in log
    assert ("blocks the event loop" in log) == (form == "awaiting")
