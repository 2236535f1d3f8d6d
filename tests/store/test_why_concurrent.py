"""Forced patches that several keys sent at once to an object whose watch was away."""

import json
import random

import pytest
from msgspec.structs import replace

from decklog.data.objects import Item
from decklog.data.streams.records import Verb
from decklog.presenting.plain import iso_time
from decklog.store.db.positions import StoredStream
from decklog.store.query import gaps, why
from tests.store.builders import CONFIG_MAP, T0, item, record, write
from tests.store.test_why import widget


def board(data):
    owned = {"f:data": {f"f:{key}": {} for key in data}}
    return item("board", kind=CONFIG_MAP, data=data, managers={"decklog-widgets": owned})


def forcing(key, value, read, answer, at):
    sent = write(answer, before=read, at=at, verb=Verb.PATCH)
    sent = replace(sent, body=json.dumps({"data": {key: value}}).encode())
    objects = {each.digest: each.body for each in (read, answer)}
    return record(widget(1), id=f"sets-{key}", at=at, duration=1, writes=[sent], objects=objects)


def author(database, key):
    with database.read() as tx:
        chain = why.explain(tx, why.find(tx, "configmap/board"), field=f"data.{key}")
    return chain.steps[0].reconcile.id if chain.steps[0].reconcile else chain.origin


@pytest.mark.parametrize("seed", range(6))
def test_each_field_goes_to_its_patch_in_whatever_order_they_were_sent(database, feed, seed):
    dice, data = random.Random(seed), {"idle": "1", "lazy": "1"}
    first = live = board(data)
    feed.listing(first, kind=CONFIG_MAP)
    records = []
    for key in dice.sample(["a", "b", "c", "idle", "lazy"], 5):
        if key not in data:
            live = board(data := data | {key: "1"})
        records.append(forcing(key, "1", first, live, T0 + 3 + dice.random()))
    feed.history(*records)
    feed.listing(live, kind=CONFIG_MAP, at=T0 + 5, gap=True)
    assert [author(database, key) for key in "abc"] == ["sets-a", "sets-b", "sets-c"]


def test_patch_that_undid_an_unseen_edit_is_not_put_down_to_someone_outside(database, feed):
    first, again = board({"a": "1"}), board({"a": "1"})
    feed.listing(first, kind=CONFIG_MAP)
    feed.history(forcing("a", "1", first, again, T0 + 3))
    feed.listing(again, kind=CONFIG_MAP, at=T0 + 5, gap=True)
    with database.read() as tx:
        assert why.explain(tx, why.find(tx, "configmap/board")).origin is why.Origin.UNMATCHED


def written_at(version, at):
    body = json.loads(version.body)
    body["metadata"]["managedFields"][0]["time"] = iso_time(at)
    return Item.of(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("patch", "own_time", "origin"),
    [
        (("a", "1"), T0 + 10, why.Origin.UNMATCHED),
        (("a", "1"), T0 + 9, why.Origin.UNMATCHED),
        (("a", "1"), T0, why.Origin.OUTSIDE),
        (("gone", None), T0, why.Origin.UNMATCHED),
        (("gone", []), T0, why.Origin.UNMATCHED),
    ],
)
def test_version_is_anothers_only_if_the_patch_after_their_edit_surely_did_nothing(
    database, feed, patch, own_time, origin
):
    first, last = written_at(board({"a": "1", "b": "1"}), T0), written_at(board({"a": "1"}), own_time)
    feed.listing(first, kind=CONFIG_MAP)
    feed.history(forcing(*patch, first, last, T0 + 10))
    feed.listing(last, kind=CONFIG_MAP, at=T0 + 12, gap=True)
    with database.read() as tx:
        assert why.explain(tx, why.find(tx, "configmap/board")).origin is origin
    assert author(database, "b") is why.Origin.OUTSIDE


def test_edit_before_an_idle_patch_is_not_put_down_to_someone_outside_across_a_gap(database, feed):
    first, made, last = board({"b": "1"}), board({"a": "1", "b": "1"}), board({"a": "1"})
    last = Item.of(last.body.replace(b" ", b""))  # As an API server spells it.
    feed.history(forcing("a", "1", first, made, T0), forcing("gone", None, made, last, T0 + 60))
    with database.write() as tx:
        gaps.mark(tx, StoredStream.HISTORY, T0 + 20, T0 + 30, "records were lost")
    assert author(database, "b") is why.Origin.NOT_RECORDED
