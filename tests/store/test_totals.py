"""Totals and spans are kept beside the rows, and every answer from them is the one that the rows give."""

import random
from datetime import timedelta

import pytest
import sqlalchemy as sa
from msgspec.structs import astuple, replace

from decklog.data.streams.admissions import Admission, Role, User
from decklog.data.streams.events import BatchType, Change, ChangeType
from decklog.data.streams.records import Intent, Outcome, Verb
from decklog.store.db import packs, schema
from decklog.store.db.database import Database
from decklog.store.db.errors import DatabaseUnavailable
from decklog.store.query import events, history, records, searching, spans, summary
from decklog.store.query.events import EventFilter
from decklog.store.query.history import HistoryFilter
from decklog.store.query.objects import ObjectFilter
from decklog.store.retention.pruning import Retention, prune
from tests.store.builders import CONFIG_MAP, T0, WIDGET, Feeder, item, record, write

ROUNDS = 14
ONE_HOUR = Retention(age=timedelta(hours=1), size_bytes=None)
KEPT = (schema.controller_totals, schema.key_totals, schema.spans)
FILTERS = [
    HistoryFilter(worker="rare"),
    HistoryFilter(worker="nobody"),
    HistoryFilter(controllers=("b", "c"), since=T0 + 300, until=T0 + 900),
    HistoryFilter(primary=ObjectFilter(namespace="rare"), shadow=False),
    HistoryFilter(primary=ObjectFilter(kind="Widget", namespace="shop"), shadow=True),
    HistoryFilter(wrote=ObjectFilter(kind="ConfigMap", namespace="rare")),
    HistoryFilter(verbs=(Verb.DELETE, Verb.PATCH), with_writes=True, reviews=False),
    HistoryFilter(reviews=True, username="dana"),
]
EVENT_FILTERS = [
    EventFilter(types=(ChangeType.DELETED, ChangeType.ADDED)),
    EventFilter(object=ObjectFilter(kind="ConfigMap", namespace="rare"), since=T0 + 250),
    EventFilter(kinds=(("", "ConfigMap"),), types=(ChangeType.DELETED,), until=T0 + 1000),
]


def live_through(feed, seed, rounds=ROUNDS, first=0):
    """Stores late and repeated records, repeats, reviews, and intents whose records come later or never."""
    chance, held_back = random.Random(seed), []

    def seldom(usual, *rare):
        return chance.choice(rare) if chance.random() < 0.08 else usual

    widgets = [item(f"w{number}", namespace="rare" if number < 2 else "shop") for number in range(30)]
    for start in (T0 + 100 * number for number in range(first, first + rounds)):
        entries, held_back = held_back, []
        for _ in range(100):
            child = item("c", kind=CONFIG_MAP, namespace=seldom("shop", "rare"))
            made = record(
                seldom(chance.choice(widgets), item(f"once-{chance.random()}")),
                at=start + chance.randrange(seldom(0, -500), 100)
                if start > T0 + 500
                else start + chance.randrange(100),
                controller=seldom("a", "b", "c"),
                worker=seldom("usual", "rare"),
                outcome=seldom(Outcome.OK, Outcome.ERROR, Outcome.TIMEOUT, Outcome.CONFLICT),
                duration=chance.randrange(1, 10_000) / 1024,
                shadow=seldom(False, True),
                writes=[write(child, at=start, verb=seldom(Verb.APPLY, Verb.DELETE))] * chance.randrange(2),
                admission=seldom(None, Admission("check", Role.VALIDATE, "CREATE", user=User("dana"))),
            )
            if made.writes and not made.admission and seldom(False, True):
                entries.append(Intent(made.id, made.controller, made.primary, made.worker, made.writes[0]))
                held_back += [made] * chance.randrange(2)
            else:
                entries.append(made)
        feed.history(*entries)
        held_back += chance.sample(entries, 5)
        for kind in (WIDGET, CONFIG_MAP):
            named = [item(f"o{n}", kind=kind, namespace=seldom("shop", "rare")) for n in range(45)]
            changes = [Change(seldom(ChangeType.MODIFIED, ChangeType.DELETED), each) for each in named]
            feed.batch(BatchType.EVENTS, changes, kind=kind, at=start)


def assert_totals_agree(tx):
    for controllers in ((), ("c",)):
        kept = HistoryFilter(controllers=controllers)
        counted = replace(kept, as_of=2**62)  # This leaves nothing out, but is answered from the rows.
        assert summary.controllers(tx, kept) == summary.controllers(tx, counted) != []
        for limit in (3, 200):
            assert summary.keys(tx, kept, limit=limit) == summary.keys(tx, counted, limit=limit)
    assert tx.scalar(sa.select(sa.func.min(schema.key_totals.c.listed))) == 1


def pages(read):
    found, cursor = [], ""
    while cursor is not None:
        page = read(cursor)
        found, cursor = found + page.items, page.next
    return found


def assert_searches_agree(tx):
    row = schema.reconciles.c
    for wanted in FILTERS:
        query = sa.select(row.serial).where(*history.conditions(tx, wanted)).order_by(row.started, row.serial)
        serials = [serial for (serial,) in tx.rows(query)]
        assert serials or wanted.worker == "nobody"
        rising = pages(lambda at, w=wanted: history.page(tx, w, limit=61, cursor=at, oldest_first=True))
        falling = pages(lambda at, w=wanted: history.page(tx, w, limit=61, cursor=at))
        stepwise = pages(lambda at, w=wanted: searching.reconciles(tx, w, limit=61, cursor=at, seconds=0))
        assert [line.serial for line in rising] == serials
        assert rising[::-1] == falling == stepwise
    everything = events.select(tx, None, limit=10**6)
    for wanted in EVENT_FILTERS:
        expected = [
            event
            for event in everything
            if event.type in (wanted.types or ChangeType)
            and (wanted.since or 0) < event.at <= (wanted.until or event.at)
            and (event.ref.group, event.ref.kind) in (wanted.kinds or [astuple(event.ref)[:2]])
            and (not wanted.object or (event.ref.kind, event.ref.namespace) == ("ConfigMap", "rare"))
        ]
        rising = pages(lambda at, w=wanted: events.page(tx, w, limit=61, cursor=at, oldest_first=True))
        stepwise = pages(lambda at, w=wanted: searching.changes(tx, w, limit=61, cursor=at, seconds=0))
        assert rising[::-1] == stepwise == expected != []
    stored = tx.rows(sa.select(schema.events.c.id, schema.events.c.position).filter_by(cluster=tx.cluster))
    for position in range(2 * ROUNDS + 2):
        assert spans.last_event_at(tx, position) == max((i for i, p in stored if p <= position), default=0)


def test_answers_are_those_of_the_rows_also_while_and_after_pruning(
    database_url, database, feed, monkeypatch
):
    monkeypatch.setattr(spans, "_AT_A_TIME", 2)
    monkeypatch.setattr("decklog.store.retention.marking.CHUNK", 300)
    with Database.open(database_url, "staging") as staging:
        live_through(Feeder(staging), 2, rounds=2)
        live_through(feed, 1)
        with database.read() as tx:
            assert tx.scalar(sa.select(sa.func.sum(schema.reconciles.c.repeats))) > 50
            assert_totals_agree(tx)
            assert_searches_agree(tx)
        for step, _ in enumerate(prune(database, ONE_HOUR, T0 + 3600 + 700)):
            if step < 6:
                with database.read() as tx:
                    assert_totals_agree(tx)
        with database.read() as tx:
            assert summary.controllers(tx, HistoryFilter())[0].passes < 800
            assert_totals_agree(tx)
            assert_searches_agree(tx)
        list(prune(database, ONE_HOUR, T0 + 86400))
        with database.read() as tx:
            assert summary.controllers(tx, HistoryFilter()) == []
            left = tx.rows(schema.spans.select().filter_by(cluster=tx.cluster))
            blocks = {event.id // schema.BLOCK for event in events.select(tx, None, limit=10**6)}
            assert {(span.facet[:6], span.block) for span in left} == {("event ", block) for block in blocks}
        with staging.read() as tx:
            assert_totals_agree(tx)


def test_period_that_leaves_a_reconcile_out_is_not_answered_from_the_totals(database, feed):
    feed.history(*(record(item(name), at=T0 + at) for at, name in enumerate("abc")))
    with database.read() as tx:
        for since, until, passes in [(0, 2, 3), (0.5, 2, 2), (0, 1.5, 2)]:
            (found,) = summary.controllers(tx, HistoryFilter(since=T0 + since, until=T0 + until))
            assert found.passes == passes


def take_back_to_0005(tx):
    """Leaves the rows as they were stored then, provided that none is in a pack."""
    for table in (*KEPT, schema.packs, schema.packed_contents):
        table.drop(tx.connection)
    for statement in (
        "ALTER TABLE cluster_names RENAME TO clusters",
        "ALTER TABLE reconciles DROP COLUMN pack",
        "CREATE INDEX events_by_position ON events (feed, position)",
        "CREATE INDEX reconciles_by_controller ON reconciles (cluster, controller, started)",
        f"UPDATE {schema.VERSION_TABLE} SET version_num = '0005'",
    ):
        tx.connection.exec_driver_sql(statement)


def test_migration_works_out_what_the_recorder_would_have_kept(database, feed, monkeypatch):
    def kept():
        with database.read() as tx:
            ids = sa.select(schema.controller_totals.c.id, schema.controller_totals.c.controller)
            names = dict(tx.rows(ids))
            totals = {(names[id_], *rest) for table in KEPT[:2] for id_, *rest in tx.rows(table.select())}
        return totals, list(records.stream(database, HistoryFilter()))

    with monkeypatch.context() as patch:
        patch.setattr(packs, "divide", lambda bodies, _: ([], bodies))
        live_through(feed, 3, rounds=7)
    before = kept()
    with database.write() as tx:
        take_back_to_0005(tx)
    assert database.upgrade() == "0005"
    assert kept() == before
    live_through(feed, 4, rounds=1, first=7)
    with database.read() as tx:
        assert_totals_agree(tx)
        assert_searches_agree(tx)


def test_recorder_of_an_earlier_release_meets_an_outage_after_the_migration(database):
    def begin_as_it_did():
        with database.read() as tx:
            tx.connection.exec_driver_sql("SELECT name FROM clusters")

    with database.write() as tx:
        take_back_to_0005(tx)
    begin_as_it_did()
    database.upgrade()
    with pytest.raises(DatabaseUnavailable):  # An error of one row would make it drop that message.
        begin_as_it_did()
