"""The tables. They are private: the views that the migrations define are the stable interface.

Times are seconds since the epoch, and digests are their 16 bytes. There are no foreign keys, since
each would cost a lookup per row; every writer holds the lock on its row of `clusters` instead.
"""

import functools
import hashlib
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

from decklog.data.objects import Ref

REVISION = "0006"
"""The migration that these tables match. Revisions are numbered in order."""
VERSION_TABLE = "schema_version"
RECENT_OBJECTS = 4096
"""How many objects the store's caches remember. A reconcile, its writes and their events name the same
objects within moments of each other, so a few are enough."""
BLOCK = 512
"""How many reconciles or events share their rows of `spans`."""
SUMS = ("listed", "passes", "failures", "conflicts", "writes", "duration")
"""The columns of the totals that add up. `listed` counts rows, and `passes` their repeats too."""

metadata = MetaData()

# Only a column declared INTEGER becomes SQLite's rowid, which needs no index of its own.
_Id = BigInteger().with_variant(Integer, "sqlite")
# Sorted by code point on both engines, so that a prefix is a range.
_Name = Text().with_variant(Text(collation="C"), "postgresql")

# Spelled out, because SQLite uses a partial index only for a query that repeats its condition.
# The migrations make those indexes partial on PostgreSQL too. Saying so here would load its whole dialect.
NOT_OK = text("outcome <> 'ok'")
THROTTLED = text("throttled <> ''")
RAN_AGAIN = text("passes > 1")
HAS_FAILED = text("failures > 0")


def _required(name: str, type_: Any) -> Column[Any]:
    return Column(name, type_, nullable=False)


def _key(name: str, type_: Any) -> Column[Any]:
    return Column(name, type_, primary_key=True, autoincrement=False)


@functools.lru_cache(RECENT_OBJECTS)
def object_id(cluster: str, ref: Ref) -> int:
    """The key of `objects`. It is computed, so that storing a row about an object needs no lookup."""
    identity = "\0".join((cluster, ref.group, ref.kind, ref.namespace, ref.name, ref.cluster))
    return int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest(), signed=True)


def answer_key(digest: str) -> int | None:
    """What `writes.answer` holds for an answer with this digest."""
    return int(digest[:7], 16) if digest else None


def content_key(digest: bytes) -> int:
    """What `packed_contents.key` holds for content with this digest. Several may share one."""
    return int.from_bytes(digest[:5])


def _sums() -> list[Column[Any]]:
    return [_required(name, Double if name == "duration" else BigInteger) for name in SUMS]


# One row for each cluster name. `uid` is the identity that it is tied to, and `pruned_until` is the time
# before which retention has removed its events. Reconciles may reach further back.
clusters = Table(
    "cluster_names",
    metadata,
    _key("name", _Name),
    Column("uid", Text),
    Column("pruned_until", Double),
    # From this position on, history can still show objects as they were.
    Column("pruned_position", BigInteger),
    Column("reconciles_pruned_until", Double),
)

# How far each stream is stored. `base + sequence` keeps rising when a stream starts again at 1.
positions = Table(
    "positions",
    metadata,
    _key("cluster", _Name),
    _key("stream", _Name),
    _key("base", BigInteger),
    _required("epoch", Text),
    _required("sequence", BigInteger),
    _required("stored_at", Double),
)

# Bodies that were compressed together: either records, or as many contents as `contents` says.
packs = Table(
    "packs",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("cluster", _Name),
    _required("contents", Integer),
    _required("body", LargeBinary),
    sqlite_autoincrement=True,
)

# The packs in which to look for content. Only a pack has the whole digests.
packed_contents = Table(
    "packed_contents", metadata, _key("key", BigInteger), _key("pack", BigInteger), sqlite_with_rowid=False
)

# The object versions, list results and answers that are in no pack, compressed.
contents = Table(
    "contents",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("cluster", _Name),
    _required("digest", LargeBinary),
    _required("body", LargeBinary),
    Index("contents_by_digest", "digest"),
)

# The name of every object that history mentions. Other tables hold its id in their column `object`.
objects = Table(
    "objects",
    metadata,
    _key("id", _Id),
    _required("cluster", _Name),
    _required("api_group", _Name),
    _required("kind", _Name),
    _required("namespace", _Name),
    _required("name", _Name),
    _required("remote", _Name),
    Index("objects_by_name", "cluster", "kind", "name", "namespace"),
)

# One row for each kind and namespace that the watcher has published.
feeds = Table(
    "feeds",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("cluster", _Name),
    _required("api_group", _Name),
    _required("version", _Name),
    _required("kind", _Name),
    _required("plural", _Name),
    _required("namespaced", Boolean),
    _required("namespace", _Name),
    _required("names", Text),
    # The positions of the BEGIN of the listing under way, and of the latest whole one.
    Column("listing", BigInteger),
    Column("whole_listing", BigInteger),
    # When the feed's first listing ended, and when the watcher last reported on it (an END or EVENTS batch).
    Column("listed_position", BigInteger),
    Column("listed_at", Double),
    Column("seen_position", BigInteger),
    Column("seen_at", Double),
    # When the recorder last found the feed being watched, and all its batches stored.
    Column("watched_at", Double),
    # The feed's Filter as JSON, or empty if it has none.
    Column("filter", Text, nullable=False, server_default=text("''")),
)

# The periods in which a feed was stored only for the objects that mattered. One lasts while `until` is null.
sparse_periods = Table(
    "sparse_periods",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("cluster", _Name),
    _required("feed", Integer),
    _required("since", Double),
    Column("until", Double),
    _required("since_position", BigInteger),
    Column("until_position", BigInteger),
)

# The objects that mattered in a sparse period, and were still as their last event before it shows them.
carried_over = Table(
    "carried_over", metadata, _key("period", Integer), _key("object", BigInteger), sqlite_with_rowid=False
)

# The objects of a listing, only within the transaction that looks for those which it lacks.
listed_objects = Table(
    "listed_objects", metadata, _key("feed", Integer), _key("object", BigInteger), sqlite_with_rowid=False
)

# The pages of listings that have not ended yet.
listing_pages = Table(
    "listing_pages",
    metadata,
    _key("feed", Integer),
    _key("position", BigInteger),
    _required("entries", LargeBinary),
)

# One row for each change to an object. `position` is the base plus the sequence of its batch.
events = Table(
    "events",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("cluster", _Name),
    _required("feed", Integer),
    _required("object", BigInteger),
    _required("position", BigInteger),
    _required("at", Double),
    _required("type", Text),
    # Found by comparing a listing with the view, so `at` is when it was noticed.
    _required("listed", Boolean),
    _required("resource_version", Text),
    _required("digest", LargeBinary),
    Index("events_by_object", "object", "id"),
    Index("events_by_time", "feed", "at"),
    sqlite_autoincrement=True,
)

# One row for each reconcile, with its record; the other columns are for lists and filters.
# A reconcile with only intents has a row with outcome `unknown`, which its record replaces.
reconciles = Table(
    "reconciles",
    metadata,
    Column("serial", _Id, primary_key=True),
    _required("cluster", _Name),
    _required("id", _Name),
    _required("controller", _Name),
    _required("object", BigInteger),
    _required("worker", Text),
    _required("started", Double),
    _required("duration", Double),
    _required("outcome", Text),
    _required("trigger", Text),
    _required("reads", Integer),
    _required("writes", Integer),
    _required("error", Text),
    _required("throttled", Text),
    _required("shadow", Boolean),
    # A hash of what a reconcile read, if it did nothing. Those that follow it with the same hash are its
    # repeats, and are only counted here.
    Column("fingerprint", BigInteger),
    _required("repeats", BigInteger),
    Column("repeated_at", Double),
    _required("record", LargeBinary),
    # The version of the controller's code; empty in the records of a release that had none.
    Column("version", Text, nullable=False, server_default=text("''")),
    # A review is stored here too. It has a webhook, and its operation as its trigger.
    Column("webhook", Text, nullable=False, server_default=text("''")),
    Column("username", Text, nullable=False, server_default=text("''")),
    Column("patched", Boolean, nullable=False, server_default=false()),
    Column("dry_run", Boolean, nullable=False, server_default=false()),
    # If the record is in a pack, `record` is empty.
    Column("pack", BigInteger),
    Index("reconciles_by_id", "id", "cluster", unique=True),
    Index("reconciles_by_time", "cluster", "started"),
    Index("reconciles_by_object", "object", "started"),
    Index("reconciles_not_ok", "cluster", "started", sqlite_where=NOT_OK),
    Index("reconciles_throttled", "cluster", "started", sqlite_where=THROTTLED),
    sqlite_autoincrement=True,
)

# One row for each write of a reconcile, so that writes can be found by target. The record has the rest.
writes = Table(
    "writes",
    metadata,
    _key("reconcile", BigInteger),
    _key("sequence", Integer),
    _required("object", BigInteger),
    _required("at", Double),
    _required("verb", Text),
    _required("subresource", Text),
    _required("outcome", Text),
    # The start of the answer's digest, which is enough among one object's writes at one time.
    Column("answer", Integer),
    # The answer's, which finds the event also where the two differ in form, as those of a Secret do.
    Column("resource_version", Text),
    Index("writes_by_object", "object", "at"),
    sqlite_with_rowid=False,
)

# Totals per minute, repeats included, so that an overview need not read `reconciles`.
activity = Table(
    "activity",
    metadata,
    _key("cluster", _Name),
    _key("minute", BigInteger),
    _key("controller", _Name),
    _key("worker", _Name),
    _key("outcome", _Name),
    _required("passes", BigInteger),
    _required("writes", BigInteger),
    _required("duration", Double),
    _required("longest", Double),
    _required("waited", Double),
    # How many of `passes` have no row in `reconciles`.
    Column("repeats", BigInteger, nullable=False, server_default=text("0")),
    sqlite_with_rowid=False,
)

# The sums of the rows of `reconciles` that are no reviews, for each controller and for each of its keys.
controller_totals = Table(
    "controller_totals",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("cluster", _Name),
    _required("controller", _Name),
    *_sums(),
    Index("controller_totals_by_name", "cluster", "controller", unique=True),
)
key_totals = Table(
    "key_totals",
    metadata,
    _key("controller", BigInteger),
    _key("object", BigInteger),
    *_sums(),
    _required("longest", Double),
    Index("key_totals_by_longest", "controller", "longest", "object"),
    Index("key_totals_by_passes", "controller", "passes", "object", sqlite_where=RAN_AGAIN),
    Index("key_totals_by_failures", "controller", "failures", "object", sqlite_where=HAS_FAILED),
    sqlite_with_rowid=False,
)

# Where in a block of reconciles or events a facet occurs. See `decklog.store.query.spans`.
spans = Table(
    "spans",
    metadata,
    _key("cluster", _Name),
    _key("facet", _Name),
    _key("block", BigInteger),
    _required("low", Double),
    _required("high", Double),
    sqlite_with_rowid=False,
)

# A gap is in one feed, or without a feed in a whole stream. It is open while `until` is null.
gaps = Table(
    "gaps",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("cluster", _Name),
    _required("stream", Text),
    Column("feed", Integer),
    Column("since", Double),
    Column("until", Double),
    Column("since_position", BigInteger),
    Column("until_position", BigInteger),
    _required("reason", Text),
    Index("gaps_by_time", "cluster", "until"),
)

# One row for each tenant whose quota a reconcile has reported.
quota_tenants = Table(
    "quota_tenants",
    metadata,
    _key("cluster", _Name),
    _key("tenant", _Name),
    _required("uid", Text),
    _required("generation", BigInteger),
    _required("controller", Text),
    _required("object", BigInteger),
    _required("gone", Boolean),
    # The time and EVENTS position of the latest report, which tell a late record from a new one.
    _required("at", Double),
    _required("epoch", Text),
    _required("sequence", BigInteger),
    Index("quota_tenants_by_object", "object"),
)

# One row for as long as a value held. With an empty namespace, it is the tenant's total and limit.
quota_usage = Table(
    "quota_usage",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("cluster", _Name),
    _required("tenant", _Name),
    _required("item", Integer),
    _required("resource", _Name),
    _required("namespace", _Name),
    _required("used", Text),
    _required("hard", Text),
    _required("since", Double),
    Column("until", Double),
    _required("reconcile", Text),
    Index("quota_usage_by_tenant", "cluster", "tenant", "until", "since"),
)
