"""A worker keeps nothing of objects that are gone, or of label keys that were asked for once."""

import gc

import msgspec

from decklog.api.declaring.watches import select
from decklog.api.reconciling import ReconcileRun
from decklog.data.objects import Item
from decklog.data.table import LABEL_INDEXES, Table
from decklog.kinds import ConfigMap
from tests.runtime.gadgets import Gadget, gadget, gadgets


def labelled(name, **labels):
    return Item.of(msgspec.json.encode({"metadata": {"name": name, "labels": labels}}))


def test_table_keeps_only_the_label_indexes_that_were_used_last():
    table = Table([labelled("a", app="shop", key0="x")])

    def names(**labels):
        return [item.name for item in table.select(select("", labels, None, None))]

    assert names(app="shop") == ["a"]
    in_use = next(iter(table._indexes.values()))
    for number in range(10 * LABEL_INDEXES):
        assert (names(**{f"key{number}": "x"}), names(app="shop")) == (["a"] * (number == 0), ["a"])
    assert len(table._indexes) == LABEL_INDEXES and any(each is in_use for each in table._indexes.values())
    table.put((item := labelled("b", key0="x")).key, item)
    assert names(key0="x") == ["a", "b"]


def test_worker_keeps_nothing_of_objects_that_came_and_went(open_rig, cluster):
    namespace, names = cluster.namespace("memory"), [f"g{number}" for number in range(5)]
    gc.collect()
    gc.disable()  # A worker's collector seldom runs, so a cycle is as good as a leak.
    try:
        with open_rig(gadgets, namespaces=[namespace]) as rig:
            rig.apply(*(gadget(namespace, name) for name in names))
            rig.settle()
            assert len(rig.worker.world.settlements._known) == len(names)
            for model in (Gadget, ConfigMap):  # In turn, or a Gadget that is still cached remakes its child.
                for name in names:
                    rig.delete(model, name, namespace)
                rig.settle()
            assert not rig.worker.world.settlements._known
            runs = [each for each in gc.get_objects() if type(each) is ReconcileRun]
            assert not [run for run in runs if run.context.key.namespace == namespace]
    finally:
        gc.enable()
