"""Test controllers against a real API server, with plain synchronous calls.

def test_widget_gets_a_config_map(control_plane):
    with Rig(control_plane, widgets) as rig:
        rig.apply(Widget(metadata=Metadata(name="a", namespace="default"), spec=WidgetSpec(value="1")))
        rig.settle()
        assert rig.get(ConfigMap, "a", "default")["data"] == {"value": "1"}
"""

from decklog.replay import assert_replays
from decklog.testing.cluster import Cluster, wait
from decklog.testing.rig import Rig

__all__ = ["Cluster", "Rig", "assert_replays", "wait"]
