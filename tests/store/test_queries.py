import pytest

from decklog.data.filters import Filter
from decklog.data.objects import Ref
from decklog.data.streams.events import BatchType, Change, ChangeType, Position
from decklog.data.streams.quota import QuotaShare, QuotaSync, QuotaUsage
from decklog.data.streams.records import Failure, Outcome, Verb, Write
from decklog.errors import DecklogError
from decklog.store.db.errors import Ambiguous, NotRecorded
from decklog.store.query import history, objects, quota, summary
from decklog.store.query.history import HistoryFilter
from decklog.store.query.objects import ObjectFilter
from tests.store.builders import CONFIG_MAP, T0, WIDGET, Feeder, item, record, write


@pytest.fixture
def reconciles(feed):
    feed.listing()
    feed.listing(kind=CONFIG_MAP)
    failure = {"outcome": Outcome.ERROR, "error": Failure("ValueError", "100% Wrong")}
    feed.history(
        record(item("a"), id="1", at=T0 + 1, writes=[write(item("c", kind=CONFIG_MAP))]),
        record(item("a"), id="2", at=T0 + 2, **failure),
        record(item("a", namespace="lab"), id="3", at=T0 + 2, worker="worker-2", **failure),
        record(item("a"), id="4", at=T0 + 2.5, duration=9.0, throttled="spec.size: a against b"),
        record(item("c", kind=CONFIG_MAP), id="5", at=T0 + 3, controller="copier", shadow=True),
    )


FILTERS = [
    (HistoryFilter(), "12345"),
    (HistoryFilter(controllers=("copier",)), "5"),
    (HistoryFilter(primary=ObjectFilter(kind="Widget", name="a")), "1234"),
    (HistoryFilter(primary=ObjectFilter(namespace="lab")), "3"),
    (HistoryFilter(wrote=ObjectFilter(kind="ConfigMap")), "1"),
    (HistoryFilter(outcomes=(Outcome.ERROR,), worker="worker-1"), "2"),
    (HistoryFilter(error="0% wrong"), "23"),
    (HistoryFilter(error="1%g"), ""),
    (HistoryFilter(since=T0 + 2, until=T0 + 2.5), "234"),
    (HistoryFilter(shadow=False, with_writes=True), "1"),
    (HistoryFilter(throttled=True), "4"),
]


@pytest.mark.parametrize("few", [500, 0])
def test_filters_select_the_same_in_pages_and_tails(database, reconciles, monkeypatch, few):
    monkeypatch.setattr(objects, "_FEW", few)
    with database.read() as tx:
        for wanted, expected in FILTERS:
            ids, cursor = "", ""
            while cursor is not None:
                page = history.page(tx, wanted, limit=1, cursor=cursor)
                ids, cursor = "".join(line.id for line in page.items) + ids, page.next
            tail, position = history.tail(tx, wanted, 0)
            assert (ids, "".join(line.id for line in tail)) == (expected, expected), wanted
            assert history.tail(tx, wanted, position) == ([], history.last_serial(tx))


def test_page_size_and_cursor_are_checked(database):
    with database.read() as tx:
        for bad in ({"limit": 0}, {"limit": 1001}, {"cursor": "x"}):
            with pytest.raises(DecklogError):
                history.page(tx, HistoryFilter(), **bad)


def test_kinds_are_taken_as_kubectl_takes_them(database, reconciles):
    with database.read() as tx:
        for text in (
            "Widget",
            "WIDGETS",
            "wd",
            "widgets.example.com",
            "widget.example",
            "widgets.v1.example.com",
        ):
            assert objects.resolve_kind(tx, text) == ("example.com", "Widget")
        assert objects.find(tx, "cm/c") == CONFIG_MAP.ref("shop", "c")
        assert objects.find(tx, "wd/lab/a") == objects.find(tx, "wd/a", "lab")
        with pytest.raises(Ambiguous, match="lab, shop"):
            objects.find(tx, "wd/a")
        with pytest.raises(NotRecorded, match="ConfigMap, Widget"):
            objects.find(tx, "gadget/a")


def test_what_is_typed_for_an_object_is_honoured_or_refused(database, reconciles, feed):
    twin = Ref("other.example.com", "Widget", "shop", "twin")
    feed.history(record(item("a "), writes=[Write(1, Verb.PATCH, twin, "", b"{}", T0)]))
    with database.read() as tx:
        for ref in (WIDGET.ref("shop", "a "), WIDGET.ref("shop", "a"), twin):
            assert objects.find(tx, objects.spelled(ref)) == ref
        assert objects.find(tx, " cm/c ", "shop") == objects.find(tx, "cm/shop/c", "shop")
        with pytest.raises(DecklogError, match="not in the namespace lab"):
            objects.parse(tx, "cm/shop/c", "lab")
        with pytest.raises(NotRecorded, match="write ConfigMap/shop/c"):
            objects.find(tx, "c")


def test_summaries_count_reconciles_by_controller_key_and_worker(database, reconciles):
    everything = HistoryFilter()
    with database.read() as tx:
        _, widgets = summary.controllers(tx, everything)
        assert (widgets.passes, widgets.failure_rate, widgets.writes, widgets.longest) == (4, 0.5, 1, 9.0)
        busiest, slowest, failing = summary.keys(tx, everything).values()
        assert [key.passes for key in busiest] == [3, 1, 1]
        assert (slowest[0].longest, sum(key.failures for key in failing)) == (9.0, 2)
        assert [line.id for line in summary.failed_keys(tx, everything)[0].read()] == ["3"]
        assert [line.id for line in summary.hot_loops(tx, everything).read()] == ["4"]
        shares = summary.activity(tx, T0 - 600, T0 + 600, minutes=5, by="worker")
        assert [(row.name, row.passes, row.failures) for row in shares] == [
            ("worker-1", 3, 1),
            ("worker-2", 1, 1),
        ]


def sync(at, used, *, generation=1, uid="one", **fields):
    shares = (QuotaShare("dev", used, "10"), QuotaShare("prod", "0", "5"))
    state = QuotaSync("oil", uid, generation, (QuotaUsage(0, "pods", "10", used, shares),))
    return record(item("oil"), id=f"at{at}", at=T0 + at, quota=state, **fields)


def totals(database, at=None):
    with database.read() as tx:
        return [(each.total, each.reconcile) for each in quota.state(tx, at=at and T0 + at)]


def test_quota_keeps_only_changes(database, feed):
    feed.history(sync(1, "1"), sync(2, "1"))
    feed.history(sync(3, "4"))
    assert [totals(database, at) for at in (0.5, 2.5, None)] == [[], [("1", "at1")], [("4", "at3")]]
    with database.read() as tx:
        assert [sample.used for sample in quota.samples(tx, "oil")] == ["1", "4"]
        assert len(quota.samples(tx, "oil", namespace="prod")) == 1


def test_older_late_and_shadow_syncs_never_overwrite(database, feed):
    feed.history(sync(5, "1", generation=2), sync(6, "2"), sync(4, "3", generation=2))
    feed.history(sync(7, "4", generation=2, shadow=True))
    assert totals(database) == [("1", "at5")]


def test_sync_from_a_slow_clock_wins_when_it_saw_more(database, feed):
    feed.history(sync(5, "1", position=Position("e", 1)), sync(4, "2", position=Position("e", 2)))
    assert totals(database) == [("2", "at4")]


@pytest.mark.parametrize("order", ["sync first", "deletion first", "listing"])
def test_quota_of_a_tenant_deleted_while_no_worker_ran_goes_too(database, feed, order):
    feed.listing(oil := item("oil", uid="one"))
    if order != "deletion first":
        feed.history(sync(1, "1"))
        assert totals(database) == [("1", "at1")]
    if order == "listing":
        feed.listing(at=T0 + 3)
    else:
        feed.change(oil, ChangeType.DELETED, at=T0 + 3)
    if order == "deletion first":
        feed.history(sync(1, "1"))
    assert (totals(database), totals(database, 2)) == ([], [("1", "at1")])
    feed.history(sync(5, "0", uid="two"))  # A namesake, whose event is still on its way.
    assert totals(database) == [("0", "at5")]


@pytest.mark.parametrize("sync_first", [True, False])
@pytest.mark.parametrize("seen", ["watched", "watched, and deleted too", "listed"])
def test_quota_goes_though_a_namesake_follows_its_tenant_at_once(database, feed, seen, sync_first):
    feed.listing(oil := item("oil", uid="one"))
    if sync_first:
        feed.history(sync(1, "1"))
    namesake = item("oil", uid="two")
    changes = [Change(ChangeType.DELETED, oil), Change(ChangeType.ADDED, namesake)]
    if seen == "listed":
        feed.listing(namesake, at=T0 + 3)
    elif seen == "watched":
        feed.batch(BatchType.EVENTS, changes, at=T0 + 3)
    else:
        feed.batch(BatchType.EVENTS, [*changes, Change(ChangeType.DELETED, namesake)], at=T0 + 3)
    if not sync_first:
        feed.history(sync(1, "1"))
    assert (totals(database), totals(database, 2)) == ([], [("1", "at1")])


def test_quota_ends_with_its_tenant_though_a_namesakes_sync_is_in_the_same_backlog(database, feed):
    feed.listing(oil := item("oil", uid="one"))
    feed.change(oil, ChangeType.DELETED, at=T0 + 3)
    feed.change(item("oil", uid="two"), ChangeType.ADDED, at=T0 + 49)
    feed.history(sync(1, "1"), sync(50, "2", uid="two"))
    assert [totals(database, at) for at in (2, 20, None)] == [[("1", "at1")], [], [("2", "at50")]]


def test_quota_goes_though_a_feed_of_metadata_brings_its_tenant_later(database, feed):
    slow = Feeder(database, filter=Filter(metadata_only=True))
    feed.listing(oil := item("oil", uid="one"))
    slow.listing(oil)
    feed.change(oil, ChangeType.DELETED, at=T0 + 3)
    slow.change(item("oil", uid="one"), at=T0 + 4)
    feed.history(sync(1, "1"))
    assert totals(database) == []


def test_quota_comes_back_with_a_tenant_that_a_restore_brings_back(database, feed):
    feed.listing(oil := item("oil", uid="one"))
    feed.history(sync(1, "1"))
    feed.change(oil, ChangeType.DELETED, at=T0 + 2)
    feed.listing(oil, at=T0 + 3)
    feed.history(sync(4, "2"))
    assert totals(database) == [("2", "at4")]


def test_current_quota_goes_with_its_tenant(database, feed):
    feed.history(
        sync(1, "1", generation=7), record(item("oil"), at=T0 + 2, controller="other", outcome=Outcome.GONE)
    )
    assert totals(database) == [("1", "at1")]
    feed.history(record(item("oil"), at=T0 + 4, outcome=Outcome.GONE), sync(3, "2", generation=8))
    assert (totals(database), totals(database, 2)) == ([], [("1", "at1")])
    feed.history(sync(5, "0", uid="two"))
    assert totals(database) == [("0", "at5")]
