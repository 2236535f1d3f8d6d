"""A sparse feed, fed to the store as the recorder would feed it."""

import random
import tracemalloc
from datetime import timedelta

import pytest
import sqlalchemy as sa

from decklog import Controller
from decklog.data.filters import Filter
from decklog.data.streams.events import Batch, BatchType, Change, ChangeType, Feed, Position
from decklog.data.streams.members import Beat, Freshness
from decklog.data.streams.records import Op, Read
from decklog.errors import DecklogError
from decklog.kinds import ConfigMap
from decklog.presenting.causes import describe_origin
from decklog.replay.events import EventReplay
from decklog.store.db import contents, schema
from decklog.store.db.database import Database
from decklog.store.db.errors import NotRecorded
from decklog.store.db.positions import StoredStream
from decklog.store.ingest import batches, choosing, kept, watching
from decklog.store.ingest.choosing import Chooser
from decklog.store.query import events, gaps, records, sparse, versions, why
from decklog.store.query.history import HistoryFilter
from decklog.store.retention.pruning import Meter, Retention, prune
from tests.mattered.sweep import everything_in
from tests.store.builders import CONFIG_MAP, T0, Feeder, item, record, ref

MAPS = Feed(CONFIG_MAP)
OURS = {"decklog-widgets/create": {}}


def config(name, **fields):
    return item(name, kind=CONFIG_MAP, **fields)


class Sparse(Feeder):
    """Each batch is a second after the last."""

    def __init__(self, database):
        super().__init__(database)
        self.feed, self.writers = MAPS, ("decklog-widgets",)
        self.chooser = Chooser(Position("first", 0))

    def batch(self, type_, changes=(), *, kind=CONFIG_MAP, at=None, **fields):
        before = self.position()
        to = Position("first", before.sequence + 1)
        batch = Batch(self.feed, type_, T0 + to.sequence, list(changes), writers=self.writers, **fields)
        batches.store_events(self.database, before, to, [(to.sequence, batch)], chooser=self.chooser)
        self.chooser.position = to
        return to.sequence

    def reading(self, *read):
        """The record of a reconcile that begins and ends now."""
        now, reads = self.position(), [Read(Op.GET, ref(each), result=each.digest) for each in read]
        carried = {
            "objects": {e.digest: e.body for e in read},
            "versions": [(MAPS, [e.digest for e in read])],
        }
        return record(item("a"), reads=reads, began=now.sequence, position=now, **carried)

    def history(self, *entries):
        before = self.position(StoredStream.HISTORY)
        to = Position("first", before.sequence + 1)
        batches.store_history(self.database, before, to, entries, chooser=self.chooser)

    def get(self, of, moment=None):
        with self.database.read() as tx:
            return versions.object_at(tx, ref(of), moment).items

    def rows(self):
        with self.database.read() as tx:
            count = sa.select(sa.func.count())
            return sum(tx.scalar(count.select_from(table)) for table in schema.metadata.sorted_tables)


@pytest.fixture
def maps(database):
    return Sparse(database)


def test_strangers_add_no_row_and_are_not_recorded_rather_than_absent(maps):
    child, stranger = config("child", managers=OURS), config("stranger", data={"a": "MARKER"})
    maps.listing(child, stranger, config("rival", managers={"decklog-widgets-2": {}}, data={"a": "MARKER"}))
    rows = maps.rows()
    for type_ in (ChangeType.MODIFIED, ChangeType.DELETED, ChangeType.ADDED):
        maps.change(stranger := config("stranger", data={"a": "MARKER"}), type_)
    maps.listing(child, stranger, end=False)
    assert "MARKER" not in everything_in(maps.database)
    maps.listing(child, stranger)
    assert maps.rows() == rows
    assert maps.get(child) == [child]
    with pytest.raises(NotRecorded, match="not recorded"):
        maps.get(stranger)
    with maps.database.read() as tx:
        assert not gaps.between(tx)
        assert [sparse.kinds(tx, T0 + 5, None, ref=ref(e)) for e in (child, stranger)] == [[], ["ConfigMap"]]
        with pytest.raises(NotRecorded, match="--kind configmap"):
            versions.objects_at(tx, CONFIG_MAP, None)


def test_stranger_that_takes_the_name_of_a_deleted_child_is_not_kept_nor_denied(maps):
    child, other = config("child", managers=OURS), config("other", managers=OURS)
    maps.listing(child, other)
    maps.change(child, ChangeType.DELETED)
    usurpers = [config(name, uid=f"later-{name}", data={"a": "MARKER"}) for name in ("child", "other")]
    maps.change(usurpers[0], ChangeType.ADDED)
    maps.listing(*usurpers, gap=True)
    assert "MARKER" not in everything_in(maps.database)
    for each in usurpers:
        with pytest.raises(NotRecorded, match="not recorded whether another"):
            maps.get(each)
        with maps.database.read() as tx:
            assert sparse.kinds(tx, T0 + 4, None, ref=ref(each)) == ["ConfigMap"]


def test_stranger_that_takes_a_name_in_a_gap_is_not_kept_though_one_backlog_brings_both(maps):
    maps.listing()
    maps.batch(BatchType.UNAVAILABLE, detail="forbidden")
    child, usurper = config("child", managers=OURS), config("child", uid="later", data={"a": "MARKER"})
    before, backlog = maps.position(), []
    for sequence, each in enumerate((child, usurper), before.sequence + 1):
        changes = [Change(ChangeType.MODIFIED, each)]
        backlog.append((sequence, Batch(MAPS, BatchType.EVENTS, T0 + 9, changes, writers=maps.writers)))
    batches.store_events(maps.database, before, Position("first", sequence), backlog, chooser=maps.chooser)
    stored = everything_in(maps.database)
    assert (child.uid in stored, "MARKER" in stored) == (True, False)


def test_object_is_tracked_from_when_it_is_read_and_its_edits_are_explained(maps):
    maps.listing(source := config("source", data={"a": "1"}), outdated := config("outdated"))
    slow = maps.reading(source, outdated)
    maps.change(config("outdated"))
    maps.history(slow)
    assert maps.get(source) == [source]
    with pytest.raises(NotRecorded):
        maps.get(outdated)
    maps.change(config("source", data={"a": "2"}, managers={"erin": {"f:data": {"f:a": {}}}}))
    with maps.database.read() as tx:
        chain = why.explain(tx, ref(source))
    (step,) = chain.steps
    assert ([each.path for each in step.changes], step.managers, chain.origin) == (
        ["data.a"],
        ["erin"],
        "outside",
    )


def test_edit_whose_earlier_version_was_not_recorded_is_not_said_to_have_set_a_field(maps):
    maps.listing(config("source", data={"old": "1"}))
    edited = config("source", data={"old": "1", "new": "2"}, managers={"erin": {"f:data": {"f:new": {}}}})
    maps.chooser.hear([Beat("a", "worker", 1, woken=[edited.uid])], [])
    maps.change(edited)
    with maps.database.read() as tx:
        with pytest.raises(NotRecorded, match="does not reach back"):
            why.explain(tx, ref(edited), field="data.old")
        assert "the version before it is not recorded" in describe_origin(why.explain(tx, ref(edited)))


def test_whole_feed_that_a_filtered_one_has_replaced_answers_only_for_its_own_time(maps):
    maps.writers, child = None, config("child")
    maps.listing(child, stranger := config("stranger"))
    before = maps.position()
    maps.feed = Feed(CONFIG_MAP, "", Filter(fields="metadata.name=child"))
    maps.listing(child)
    watching.note(maps.database, [Freshness(maps.feed, 0)], T0 + 10)
    assert maps.get(stranger, before) == maps.get(stranger, T0 + 3) == [stranger]
    for moment in (None, maps.position(), T0 + 9):
        assert maps.get(child, moment) == [child]
        for each in (stranger, config("made-since")):
            with pytest.raises(NotRecorded, match="not recorded"):
                maps.get(each, moment)


def test_question_about_one_object_stays_on_the_index_by_object(maps):
    maps.listing(busy := config("busy", managers=OURS))
    maps.change(config("busy", managers=OURS))
    copied = [column for column in schema.events.c if column.name != "id"]
    with maps.database.write() as tx:
        for _ in range(12):
            tx.connection.execute(
                schema.events.insert().from_select(copied, sa.select(*copied).filter_by(listed=False))
            )
        tx.connection.exec_driver_sql("ANALYZE events")
    with maps.database.read() as tx:
        sent, explain = [], "EXPLAIN QUERY PLAN " if tx.is_sqlite else "EXPLAIN "
        sa.event.listen(tx.connection, "before_cursor_execute", lambda *given: sent.append(given[2:4]))
        assert sparse.kinds(tx, T0 + 3.5, None, ref=ref(busy)) == []
        plans = [
            tx.connection.exec_driver_sql(explain + q, p).all() for q, p in sent[:] if "FROM events" in q
        ]
    assert plans
    assert all("events_by_object" in str(plan) for plan in plans)


def test_record_with_unreadable_content_stops_nothing(maps):
    maps.listing(source := config("source"))
    damaged = maps.reading(other := config("other"), source)
    damaged.objects[other.digest] = b"{"
    maps.chooser.hear([], [damaged])
    maps.history(damaged)
    assert maps.get(source) == [source]


def test_upgraded_database_keeps_its_strangers_but_does_not_call_them_unchanged(maps):
    maps.writers, old = None, [config("stranger"), config("source")]
    maps.listing(*old)
    before = maps.position()
    with maps.database.read() as tx:
        said = kept.read(tx)
    maps.writers = ()
    maps.listing(config("stranger", data={"a": "MARKER"}), old[1])
    maps.history(maps.reading(old[1]))
    assert [maps.get(each, before) for each in old] == [[each] for each in old]
    assert maps.get(old[1]) == [old[1]]
    with pytest.raises(NotRecorded, match="not recorded"):
        maps.get(old[0])
    with maps.database.read() as tx:
        assert len(events.page(tx, events.EventFilter()).items) == 2
        assert (said.whole, kept.read(tx).whole) == ([MAPS], [])
        assert said.losses != kept.read(tx).losses
        assert tx.rows(sa.text("SELECT kind, ended_at FROM decklog_sparse")) == [("ConfigMap", None)]


def test_event_replay_takes_only_a_time_in_which_the_kind_was_kept_whole(maps):
    controller, maps.writers = Controller("maps", ConfigMap), None
    maps.listing(config("stranger"))
    maps.writers = ()
    maps.listing(config("stranger"))
    assert EventReplay(maps.database, controller, None, until=T0 + 3.5).start == T0 + 3
    with pytest.raises(DecklogError, match=r"recorded only in part.*--kind"):
        EventReplay(maps.database, controller, None)
    maps.writers = None
    maps.listing(config("stranger"))
    assert EventReplay(maps.database, controller, None).start == T0 + 9


def test_filtered_feed_is_said_to_lack_objects_unless_a_whole_one_runs_beside_it(maps):
    def said():
        with maps.database.read() as tx:
            return sparse.kinds(tx, None, None)

    maps.writers, maps.feed = None, Feed(CONFIG_MAP, "", Filter(labels="app=shop"))
    maps.listing()
    assert said() == ["ConfigMap"]
    with maps.database.read() as tx:
        assert "app=shop" in tx.scalar(sa.text("SELECT feed_filter FROM decklog_sparse"))
    maps.feed = MAPS
    maps.listing()
    assert said() == []


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 6))])
def test_whatever_history_says_of_an_object_is_true_and_it_has_nothing_of_strangers(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(choosing, "_REMEMBERED", 3)
    dice, cluster, truth, mattered, made, late = random.Random(seed), {}, {}, set(), [], []
    with Database.open(f"sqlite:///{tmp_path / 'history.db'}") as database:
        maps = Sparse(database)
        maps.listing()
        for step in range(120):
            name, action = dice.choice("abcdef"), dice.choice("cccccddrrwsslg" + "kx"[step % 2])
            old = cluster.get(name)
            if action in "cg":
                uid, ours = old.uid if old and action == "c" else f"uid-{step}", dice.random() < 0.1
                made.append(new := config(name, uid=uid, managers=OURS if ours else None))
                cluster[name] = new
                mattered |= {uid} if ours else set()
            if action == "c":
                maps.change(new, ChangeType.MODIFIED if old else ChangeType.ADDED)
            elif action == "d" and old:
                maps.change(cluster.pop(name), ChangeType.DELETED)
            elif action in "rw" and old:
                mattered.add(old.uid)
                late += [maps.reading(old)] * (action == "r")
                maps.chooser.hear([Beat("a", "worker", 1, woken=[old.uid] * (action == "w"))], late[:1])
            elif action == "s" and late:
                maps.history(late.pop(0))
            elif action in "lgk":
                maps.writers = None if action == "k" and seed == 0 else ("decklog-widgets",)
                maps.listing(*cluster.values(), gap=action == "g")
            elif action == "x":
                maps.chooser = Chooser(maps.position())
            mattered |= {each.uid for each in cluster.values() if maps.writers is None}
            truth[maps.position()] = dict(cluster)

        answers = 0
        with database.read() as tx:
            stored = contents.load(tx, [each.digest for each in made])
            assert {each.uid for each in made if each.digest in stored} <= mattered
            for position, state in list(truth.items())[::3]:
                for name in "abcdef":
                    try:
                        found = versions.object_at(tx, CONFIG_MAP.ref("shop", name), position)
                    except NotRecorded:
                        assert name not in state or b"decklog-widgets" not in state[name].body
                    else:
                        answers += 1
                        assert found.gaps or found.items == ([state[name]] if name in state else [])
        assert answers > 10


def test_churn_is_cut_and_evicts_no_reconcile(maps):
    def noise():
        return {"a": dice.randbytes(1000).hex()}

    dice, maps.writers = random.Random(0), None
    maps.listing(source := config("source", data=noise()))
    maps.history(*(maps.reading(source, config(f"read-{number}", data=noise())) for number in range(20)))
    for _ in range(30):
        maps.batch(
            BatchType.EVENTS, [Change(ChangeType.MODIFIED, config("source", data=noise())) for _ in range(10)]
        )
    with maps.database.read() as tx:
        limit, before = Meter().size(tx) // 3, kept.read(tx).losses
    list(prune(maps.database, Retention(age=timedelta(days=1), size_bytes=limit), T0 + 3600))
    left = list(records.stream(maps.database, HistoryFilter()))
    assert [len(records.missing(each)) for each in left] == [1] * 20  # The Widget was never stored.
    with maps.database.read() as tx:
        assert limit / 2 < Meter().size(tx) <= limit
        assert gaps.pruned_until(tx) > T0
        assert gaps.pruned_until(tx, StoredStream.HISTORY) is None
        assert kept.read(tx).losses != before


@pytest.mark.long
def test_listing_is_compared_in_flat_memory(maps):
    def peak(count):
        """Of a listing in which a third of the objects are new, a third have changed and a third are gone."""
        for first in (0, count // 3):
            begin = maps.batch(BatchType.BEGIN)
            for start in range(first, first + count, 300):
                page = [config(f"{count}-{number}") for number in range(start, start + 300)]
                maps.batch(BatchType.PAGE, [Change(ChangeType.ADDED, each) for each in page], listing=begin)
            if first:
                tracemalloc.start()
            maps.batch(BatchType.END, listing=begin)
        with maps.database.read() as tx:
            used = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            names = {each.name for each in versions.objects_at(tx, CONFIG_MAP, None).items}
        assert names == {f"{count}-{number}" for number in range(count // 3, count // 3 + count)}
        return used

    maps.writers = None
    small = peak(5400)  # Enough to fill the store's caches of names.
    assert peak(21_600) < 2 * small
