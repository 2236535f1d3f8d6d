"""A backlog of feeds that overlap is stored as its batches are one by one, but with few statements."""

import itertools
import random

import pytest
import sqlalchemy as sa

from decklog.data.filters import Filter
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed, Position
from decklog.store.db.database import Database
from decklog.store.ingest import batches
from decklog.store.query import events
from decklog.store.query.events import EventFilter
from tests.store.builders import T0, WIDGET, item

FEEDS = [Feed(WIDGET), Feed(WIDGET, "shop"), Feed(WIDGET, "", Filter(labels="!left"))]


def add_listing(stream, feed, items=()):
    stream.append(Batch(feed, BatchType.BEGIN, T0))
    begin, changes = len(stream), [Change(ChangeType.ADDED, each) for each in items]
    stream.append(Batch(feed, BatchType.PAGE, T0, changes, listing=begin))
    stream.append(Batch(feed, BatchType.END, T0, listing=begin))


def store(database, stream, first, last):
    before = Position("first", first) if first else Position()
    numbered = list(enumerate(stream[first:last], first + 1))
    assert not batches.store_events(database, before, Position("first", last), numbered)


def stored(database):
    with database.read() as tx:
        found = events.page(tx, EventFilter(), oldest_first=True, limit=1000).items
    return [(event.type, event.digest, event.previous) for event in found]


def racing_feeds(dice):
    """Each feed brings the same changes at its own pace, and now and then skips ahead with a listing."""
    changes, states, alive, uids = [], [{}], {}, itertools.count()
    for number in range(60):
        name = dice.choice("abc")
        type_ = dice.choice([ChangeType.MODIFIED] * 3 + [ChangeType.DELETED, ChangeType.LEFT])
        type_ = type_ if name in alive else ChangeType.ADDED
        alive[name] = item(name, uid=alive[name].uid if name in alive else f"uid-{next(uids)}", spec=number)
        changes.append(Change(type_, alive.pop(name) if type_ is ChangeType.DELETED else alive[name]))
        states.append(dict(alive))
    stream, reached = [], {}
    while feeds := [feed for feed in FEEDS if reached.get(feed, 0) < len(changes)]:
        feed = dice.choice(feeds)
        begin = reached.get(feed)
        reached[feed] = end = min((begin or 0) + dice.randint(1, 3), len(changes))
        if begin is None or dice.random() < 0.05:
            add_listing(stream, feed, states[end].values())
        else:
            stream.append(Batch(feed, BatchType.EVENTS, T0, [seen_by(feed, c) for c in changes[begin:end]]))
    return stream


def seen_by(feed, change):
    stays = change.type is ChangeType.LEFT and not feed.filter
    return Change(ChangeType.MODIFIED, change.item) if stays else change


@pytest.mark.parametrize("seed", range(4))
def test_backlog_gives_the_events_that_its_batches_give_one_by_one(database, tmp_path, seed):
    stream = racing_feeds(random.Random(seed))
    store(database, stream, 0, len(stream))
    stepwise = Database(f"sqlite:///{tmp_path}/stepwise.db", database.cluster)
    stepwise.prepare()
    for number in range(len(stream)):
        store(stepwise, stream, number, number + 1)
    expected = stored(stepwise)
    stepwise.close()
    assert len(expected) > 40
    assert stored(database) == expected


def test_statements_do_not_grow_with_the_number_of_batches(database):
    stream, sent = [], []
    for feed in FEEDS:
        add_listing(stream, feed)
    store(database, stream, 0, len(stream))

    def statements(edits):
        first = len(stream)
        for number in range(edits):
            change = Change(ChangeType.MODIFIED, item(f"w{number // 2}", spec=number))
            stream.extend(Batch(feed, BatchType.EVENTS, T0, [change]) for feed in FEEDS)
        sent.clear()
        store(database, stream, first, len(stream))
        return len(sent)

    def count(*_):
        sent.append(None)

    sa.event.listen(sa.Engine, "before_cursor_execute", count)
    try:
        few, many = statements(10), statements(100)
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", count)
    assert len(stored(database)) == 110
    assert many < 2 * few


def test_change_is_stored_once_though_both_feeds_are_new_in_the_backlog(database):
    stream, edit = [], Change(ChangeType.MODIFIED, item("a"))
    for feed in FEEDS[:2]:
        add_listing(stream, feed)
    stream.extend(Batch(feed, BatchType.EVENTS, T0, [edit]) for feed in FEEDS[:2])
    store(database, stream, 0, len(stream))
    assert len(stored(database)) == 1
