import random

import pytest
from msgspec.structs import replace

from decklog.data.objects import digest
from decklog.data.streams.events import Position
from decklog.data.streams.records import Failure, Intent, Op, Outcome, Read, pack_digests
from decklog.store.db.compression import compress
from decklog.store.db.errors import Ambiguous, NotRecorded
from decklog.store.db.positions import StoredStream
from decklog.store.ingest import batches
from decklog.store.query import gaps, history, records
from decklog.store.query.history import HistoryFilter
from tests.store.builders import CONFIG_MAP, T0, WIDGET, item, record, write


def lines(database):
    return list(history.stream(database, HistoryFilter()))


def intent(of, index):
    return Intent(of.id, of.controller, of.primary, of.worker, replace(of.writes[index], after=""))


def test_intents_show_as_unknown_until_their_record_comes(database, feed):
    done = record(item("a"), writes=[write(item("x", kind=CONFIG_MAP)), write(item("a"), sequence=2)])
    feed.history(intent(done, 0))
    feed.history(intent(done, 1), intent(done, 1))
    assert [(line.outcome, line.writes) for line in lines(database)] == [(Outcome.UNKNOWN, 2)]
    feed.history(done)
    feed.history(intent(done, 0))
    assert [(line.outcome, line.writes) for line in lines(database)] == [(Outcome.OK, 2)]


def test_record_is_stored_once(database, feed):
    done = record(item("a"), writes=[write(item("a"))])
    feed.history(intent(done, 0), done, done)
    feed.history(done)
    assert [line.id for line in lines(database)] == [done.id]


def test_unchanged_idle_reconciles_are_counted_once_each(database, feed):
    a = item("a")
    first, second, third = (record(a, at=T0 + offset, worker=f"w{offset}") for offset in range(3))
    feed.history(first, second)
    feed.history(second, third)
    feed.history(record(item("a"), at=T0 + 3), record(a, at=T0 + 4, controller="other"))
    feed.history(third)
    assert [(line.repeats, line.repeated_at) for line in lines(database)] == [
        (2, T0 + 2),
        (0, None),
        (0, None),
    ]


def test_replay_of_a_period_includes_reconciles_counted_on_an_earlier_row(database, feed):
    a, b = item("a"), item("b")
    feed.history(quiet := record(a, at=T0), record(b, at=T0), record(a, at=T0 + 100))
    assert [found.id for found in records.stream(database, HistoryFilter(since=T0 + 50))] == [quiet.id]


def test_gap_starts_at_the_last_stored_reconcile_however_late_that_was_stored(database, feed):
    a = item("a")
    feed.history(record(a, at=T0), record(a, at=T0 + 600))
    batches.skip(
        database, StoredStream.HISTORY, feed.position(StoredStream.HISTORY), Position("second"), "wiped"
    )
    with database.read() as tx:
        assert [gap.reason for gap in gaps.between(tx, T0 + 601, T0 + 602)] == ["wiped"]
        assert not gaps.between(tx, T0, T0 + 500)


def test_failures_are_never_folded(database, feed):
    a = item("a")
    feed.history(*(record(a, at=T0 + offset, outcome=Outcome.ERROR) for offset in range(2)))
    assert len(lines(database)) == 2


def test_record_loads_with_all_its_content(database, feed):
    a, b, answer = item("a"), item("b"), item("x", kind=CONFIG_MAP, data={"nul": "\0"})
    feed.listing(a, b)
    members = pack_digests([a.digest, b.digest])
    carried = {digest(body): body for body in (members, answer.body, b"{}", b"named by nothing")}
    listed = Read(Op.LIST, WIDGET.ref(), result=digest(members))
    done = record(a, reads=[listed], writes=[write(answer)], settings=digest(b"{}"), objects=carried)
    feed.history(done)
    whole = replace(done, objects=carried | {a.digest: a.body, b.digest: b.body})
    with database.read() as tx:
        assert records.load(tx, done.id[:8].upper()) == whole
    assert list(records.stream(database, HistoryFilter())) == [whole]
    assert not records.missing(whole)


def test_content_that_was_never_stored_is_reported(database, feed):
    a = item("a")
    feed.history(record(a))
    assert [records.missing(found) for found in records.stream(database, HistoryFilter())] == [{a.digest}]


def test_id_prefix_must_fit_one_reconcile(database, feed):
    feed.history(record(item("a"), id="abc1"), record(item("b"), id="abc2"))
    with database.read() as tx:
        with pytest.raises(Ambiguous, match="abc1, abc2"):
            records.find(tx, "abc")
        with pytest.raises(NotRecorded):
            records.find(tx, "ab%")


def test_nul_in_text_is_kept_in_the_record(database, feed):
    failed = record(item("a\0"), outcome=Outcome.ERROR, error=Failure("ValueError", "bad \0 byte"))
    assert feed.history(failed) == 0
    assert lines(database)[0].error == "ValueError: bad \ufffd byte"
    assert next(records.stream(database, HistoryFilter())).error == failed.error


def test_bad_record_becomes_a_gap_and_the_rest_is_stored(database, feed):
    good = [record(item(name), at=T0 + offset) for offset, name in enumerate("abc")]
    bad = [
        record(item("x"), settings="not hex"),
        record(item("y"), at=float("nan")),
        record(item("z"), writes=[write(item("z")), write(item("z"))]),
    ]
    assert feed.history(good[0], bad[0], bad[1], good[1], bad[2], good[2]) == 3
    assert [line.id for line in lines(database)] == [done.id for done in good]
    with database.read() as tx:
        assert len(gaps.between(tx)) == 3


def test_packing_keeps_any_bytes():
    generator = random.Random(1)
    pieces = [b"\xd9\x20", b"\xd9", b"\x00", b"\x01", b"\n", b"0123456789abcdef"]
    for _ in range(500):
        body = b"".join(generator.choices(pieces, k=12))
        done = record(item("a"), writes=[replace(write(item("a")), body=body)])
        columns = (done.id, done.controller, done.worker, done.started, done.duration)
        assert records.unpack((*columns, compress(records.encode(done)))) == done
