"""Many keys force labels on one object while others meddle and its watch comes and goes.

The campaign meets a given order of these only once in a hundred seeds. Here a small model of the API server
makes them quickly, and the campaign's oracle judges what `why` says of them.
"""

import json
import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from decklog.data.objects import Item
from decklog.data.streams.records import Verb
from decklog.presenting.plain import iso_time
from decklog.store.db.database import Database
from tests.chaos.truth import Inquest, Request, stored_changes
from tests.store.builders import CONFIG_MAP, T0, Feeder, item, record, write

OURS = "decklog-widgets"


class Board:
    """As on a real server, a patch that changes a value takes the field and moves its manager's time on."""

    def __init__(self):
        self.labels, self.version, self.requests = {}, 1, defaultdict(list)
        self._owners, self._times = {}, {}
        self.requests["u", "1"].append(
            Request("made", "create", "maker", T0, T0, json.loads(self.item().body))
        )

    def item(self):
        owned = defaultdict(dict)
        for label, manager in self._owners.items():
            owned[manager][f"f:{label}"] = {}
        entries = [
            {"manager": name, "time": self._times[name], "fieldsV1": {"f:metadata": {"f:labels": fields}}}
            for name, fields in owned.items()
        ]
        entries.append({"manager": "maker", "time": iso_time(T0), "fieldsV1": {"f:data": {}}})
        meta = {"name": "board", "namespace": "shop", "uid": "u", "resourceVersion": str(self.version)}
        meta |= {"labels": self.labels, "managedFields": entries}
        return Item.of(json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta}).encode())

    def patch(self, id_, manager, label, value, at):
        if self.labels.get(label) != value:
            self.version += 1
            if value is None:
                del self.labels[label], self._owners[label]
            else:
                self.labels[label], self._owners[label] = value, manager
                self._times[manager] = iso_time(int(at))
        request = Request(id_, "patch", manager, at, at + 0.001, json.loads(self.item().body), True)
        self.requests["u", str(self.version)].append(request)


def force(board, label, read, at, dice):
    """One reconcile's patch. Returns its record, which may have no answer."""
    id_, value = f"{dice.getrandbits(80):020x}", dice.choice(["1", "1", "1", "2", None])
    if (is_answered := dice.random() < 0.9) or dice.random() < 0.5:
        board.patch(f"{id_}-1", OURS, label, value, at)
    waited = 0.002 + dice.choice([0, 0.5]) * dice.random()  # For its intent, while others overtake it.
    sent = write(answer := board.item(), before=read, at=at - waited, verb=Verb.PATCH)
    body = json.dumps({"metadata": {"labels": {label: value}, "uid": "u"}}).encode()
    sent = replace(sent, body=body, after=sent.after if is_answered else "")
    objects = {each.digest: each.body for each in ((read, answer) if is_answered else (read,))}
    return record(item(label), id=id_, at=sent.at, duration=waited + 0.01, writes=[sent], objects=objects)


def play(feed, dice):
    """Returns the board, and the audit ids of the writes that history must name."""
    board, at, heard_at, is_watched, records = Board(), T0, T0, True, []
    feed.listing(*(seen := [board.item()]), kind=CONFIG_MAP)
    for _ in range(80):
        at += 0.01 + dice.choice([0.2, 0.2, 0.2, 5]) * dice.random()
        heard_at = max(heard_at, at + 0.002 + dice.choice([0, 0, 0.3]) * dice.random())
        label, version = dice.choice("abc"), board.version
        if (roll := dice.random()) < 0.2:
            if is_watched := not is_watched:
                seen.append(board.item())
                feed.listing(seen[-1], kind=CONFIG_MAP, at=heard_at, gap=True)
        elif roll < 0.5:
            board.patch("outside", "frank", label, dice.choice([None, None, "theirs"]), at)
        else:
            records.append(force(board, label, dice.choice(seen[-3:]), at, dice))  # A cache lags.
        if is_watched and board.version > version:
            seen.append(feed.change(board.item(), at=heard_at))
    feed.history(*records)
    # A removal leaves no trace of its manager, so of two that fit, history names neither.
    named = (each for each in records if each.writes[0].after and b"null" not in each.writes[0].body)
    return board, {f"{each.id}-1" for each in named}


@pytest.mark.parametrize("seed", [*range(12), 24, 38])
def test_why_gives_no_false_answer(tmp_path, seed):
    with Database.open(f"sqlite:///{tmp_path}/history.db") as database:
        board, answered = play(Feeder(database), random.Random(seed))
        inquest = Inquest(board.requests, answered)
        assert list(inquest.false_answers(database, stored_changes(database, "shop"))) == []
    assert inquest.counts["changes put down to a reconcile"]
