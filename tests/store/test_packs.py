"""What is stored together is compressed together, and each part still comes back, and goes, by itself."""

from datetime import timedelta

import sqlalchemy as sa
from msgspec.structs import replace

from decklog.store.db import contents, packs, schema
from decklog.store.db.database import Database
from decklog.store.query import records
from decklog.store.query.history import HistoryFilter
from decklog.store.retention import marking
from decklog.store.retention.pruning import Retention, prune
from tests.store.builders import T0, Feeder, item, record

DAY = 86400


def carrying(version, at=T0):
    return record(version, at=at, objects={version.digest: version.body})


def members(database):
    with database.read() as tx:
        bodies = tx.connection.scalars(sa.select(schema.packs.c.body).where(tx.owns(schema.packs)))
        return sorted(name for body in bodies for name in packs.members(body))


def names(stored):
    digests = [bytes.fromhex(digest) for each in stored for digest in each.objects]
    return sorted(digests + [each.id.encode() for each in stored])


def test_content_is_stored_once_whether_it_came_alone_or_with_others(database, feed):
    alone, large, *small = item("alone"), item("large", data="x" * packs.CONTENT_BYTES), item("a"), item("b")
    feed.change(alone)
    for _ in range(2):
        feed.listing(alone, large, *small)
        feed.change(small[0])
    assert members(database) == sorted(bytes.fromhex(each.digest) for each in small)
    bodies = {each.digest: each.body for each in (alone, large, *small)}
    with database.read() as tx:
        assert len(tx.rows(schema.contents.select())) == 2
        assert contents.load(tx, [*bodies, item("absent").digest]) == bodies


def test_content_that_shares_its_key_is_told_apart_and_outlasts_the_other(database_url, database, feed):
    old, young, absent = (replace(item(name), digest="ab" * 15 + name) for name in ("00", "01", "02"))
    feed.history(carrying(old), carrying(young, T0 + 9 * DAY))
    digests = [old.digest, young.digest, absent.digest]
    with database.read() as tx:
        assert contents.load(tx, digests) == {old.digest: old.body, young.digest: young.body}
    list(prune(database, Retention(age=timedelta(days=2), size_bytes=None), T0 + 10 * DAY))
    with database.read() as tx:
        assert contents.load(tx, digests[1:]) == {young.digest: young.body}
    with Database.open(database_url, "staging") as staging, staging.read() as tx:
        assert contents.load(tx, digests) == {}


def test_pruning_takes_the_old_members_out_of_a_pack(database_url, database, feed, monkeypatch):
    monkeypatch.setattr(marking, "_PACKS_AT_A_TIME", 2)
    made = [carrying(item(f"w{n}", data="x" * 900), T0 + (n > 100) * 9 * DAY + n) for n in range(150)]
    young = [each for each in made if each.started > T0 + DAY]
    feed.history(*made)
    with Database.open(database_url, "staging") as staging:
        Feeder(staging).history(*made)
        list(prune(database, Retention(age=timedelta(days=2), size_bytes=None), T0 + 10 * DAY))
        list(marking.sweep(database))  # One sweep in many thousands leaves a member to the next.
        assert sorted(records.stream(staging, HistoryFilter()), key=lambda each: each.id) == made
    assert list(records.stream(database, HistoryFilter())) == young
    assert members(database) == names(young)
    with database.read() as tx:
        assert len(tx.rows(schema.packed_contents.select())) == len(made) + len(young)
