import gzip
import random
from pathlib import Path

import msgspec
import pytest

from decklog import Controller, DecklogError
from decklog.replay import assert_replays, files, load, replay, save
from tests.replay.widgets import Widget, record, shouting, widgets

FORMAT_1 = Path(__file__).with_name("format-1.decklog")


@pytest.fixture
async def path(tmp_path):
    save(
        tmp_path / "two.decklog",
        [await record(widgets, id="one"), await record(widgets, id="two", prefix="p")],
    )
    return tmp_path / "two.decklog"


async def test_saved_records_replay_the_same(path):
    assert [(r.id, (await replay(widgets, r)).same) for r in load(path)] == [("one", True), ("two", True)]


def test_recording_of_the_first_format_still_replays():
    assert_replays(FORMAT_1, widgets)


async def test_helper_fails_with_the_diff_also_in_an_async_test(path):
    with pytest.raises(AssertionError, match='(?s)2 of 2 reconciles.*data.value: "one" -> "ONE"'):
        assert_replays(path, shouting)


def test_helper_fails_when_it_would_compare_nothing():
    with pytest.raises(AssertionError, match="no reconcile of other"):
        assert_replays(FORMAT_1, Controller("other", Widget))


def test_truncated_or_damaged_file_is_refused(tmp_path):
    whole, rng = FORMAT_1.read_bytes(), random.Random(1)
    broken = [whole[:length] for length in range(0, len(whole), 7)]
    for position in rng.sample(range(10, len(whole) - 12), 50):
        broken.append(whole[:position] + bytes([whole[position] ^ 0xFF]) + whole[position + 1 :])
    for data in broken:
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(DecklogError, match="truncated or damaged|not a decklog recording"):
            load(tmp_path / "bad")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"apiVersion: v1\n", "not a decklog recording"),
        (gzip.compress(b"some log\n"), "not a decklog recording"),
        (gzip.compress(b"decklog-recording 2\n"), "format 2.*upgrade decklog"),
        (gzip.compress(b"decklog-recording 1\n" + msgspec.msgpack.encode({"records": 1})), "damaged"),
    ],
    ids=["text", "gzip", "newer", "shape"],
)
def test_foreign_file_is_refused(tmp_path, data, message):
    (tmp_path / "other").write_bytes(data)
    with pytest.raises(DecklogError, match=message):
        load(tmp_path / "other")


def test_size_limit_holds_both_ways_and_keeps_the_old_file(path, monkeypatch):
    records, before = load(path), path.read_bytes()
    monkeypatch.setattr(files, "SIZE_LIMIT", 1000)
    with pytest.raises(DecklogError, match="unpacks to more than"):
        load(path)
    with pytest.raises(DecklogError, match="export fewer"):
        save(path, records)
    assert path.read_bytes() == before


def test_only_a_recording_is_overwritten(path, tmp_path):
    assert save(path, load(path)[:1]) == 1
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DecklogError, match="exists and is not a recording"):
        save(notes, load(path))
    assert notes.read_text() == "mine"
