"""Adds packs, the totals of controllers and keys, and spans. The last two are worked out from the rows.

No stored row is changed: what is there stays outside packs until retention removes it.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_SUMS = """
    count(*), sum(1 + r.repeats), sum(CASE WHEN r.outcome IN ('error', 'timeout') THEN 1 ELSE 0 END),
    sum(CASE WHEN r.outcome = 'conflict' THEN 1 ELSE 0 END), sum(r.writes), sum(r.duration)
"""
# Grouping by expressions makes SQLite read the table in its order, and not jump about along an index.
_ADD_CONTROLLERS = f"""
    INSERT INTO controller_totals (cluster, controller, listed, passes, failures, conflicts, writes, duration)
    SELECT r.cluster || '', r.controller || '', {_SUMS} FROM reconciles r WHERE r.webhook = '' GROUP BY 1, 2
"""
_ADD_KEYS = f"""
    INSERT INTO key_totals
    SELECT c.id + 0, r.object + 0, {_SUMS}, max(r.duration)
    FROM reconciles r CROSS JOIN controller_totals c
    WHERE c.cluster = r.cluster AND c.controller = r.controller AND r.webhook = '' GROUP BY 1, 2
"""
# Each gives the cluster, the key and the place of some rows, and their facets. A null one is left out.
_SPANNED = [
    (
        "reconciles r CROSS JOIN objects o WHERE o.id = r.object",
        ("r.cluster", "r.serial", "r.started"),
        [
            "'controller=' || r.controller",
            "'kind=' || o.kind",
            "'namespace=' || o.namespace",
            "'worker=' || r.worker",
            "CASE WHEN r.shadow THEN 'shadow=' ELSE 'live=' END",
            "CASE WHEN r.webhook <> '' THEN 'review=' ELSE 'reconcile=' END",
            "CASE WHEN r.webhook <> '' THEN 'username=' || r.username END",
            "CASE WHEN r.writes > 0 THEN 'wrote=' END",
        ],
    ),
    (
        "writes w CROSS JOIN reconciles r CROSS JOIN objects o "
        "WHERE r.serial = w.reconcile AND o.id = w.object",
        ("r.cluster", "r.serial", "r.started"),
        ["'wrote kind=' || o.kind", "'wrote namespace=' || o.namespace", "'verb=' || w.verb"],
    ),
    (
        "events e CROSS JOIN objects o WHERE o.id = e.object",
        ("e.cluster", "e.id", "e.id"),
        ["'event kind=' || o.kind", "'event namespace=' || o.namespace", "'event type=' || e.type"],
    ),
    ("events e", ("e.cluster", "e.id", "e.position"), ["'event position='"]),
]


def upgrade() -> None:
    # A recorder of an earlier release that still runs would store rows without spans, which no search finds.
    # Each of its transactions begins by locking a row of this table. That now fails, and it keeps trying as
    # in an outage, so its messages stay in the streams.
    op.rename_table("clusters", "cluster_names")
    # Spans take the place of these two, and the new tables take their room.
    op.drop_index("events_by_position")
    op.drop_index("reconciles_by_controller")
    _add_packs()
    _add_totals()
    _add_spans()
    op.drop_index("quota_usage_by_tenant")
    op.create_index("quota_usage_by_tenant", "quota_usage", ["cluster", "tenant", "until", "since"])
    if op.get_bind().dialect.name != "sqlite":
        op.execute("ALTER TABLE packs ALTER body SET STORAGE EXTERNAL")  # It is compressed already.


def _required(type_: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, nullable=False) for name in names]


def _key(type_: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, primary_key=True, autoincrement=False) for name in names]


def _add_packs() -> None:
    op.create_table(
        "packs",
        sa.Column("id", _ID, primary_key=True),
        *_required(_NAME, "cluster"),
        *_required(sa.Integer, "contents"),
        *_required(sa.LargeBinary, "body"),
        sqlite_autoincrement=True,
    )
    op.create_table("packed_contents", *_key(sa.BigInteger, "key", "pack"), sqlite_with_rowid=False)
    op.add_column("reconciles", sa.Column("pack", sa.BigInteger))


def _add_totals() -> None:
    counts = ("listed", "passes", "failures", "conflicts", "writes")
    op.create_table(
        "controller_totals",
        sa.Column("id", _ID, primary_key=True),
        *_required(_NAME, "cluster", "controller"),
        *_required(sa.BigInteger, *counts),
        *_required(sa.Double, "duration"),
    )
    op.create_index("controller_totals_by_name", "controller_totals", ["cluster", "controller"], unique=True)
    op.create_table(
        "key_totals",
        *_key(sa.BigInteger, "controller", "object"),
        *_required(sa.BigInteger, *counts),
        *_required(sa.Double, "duration", "longest"),
        sqlite_with_rowid=False,
    )
    op.execute(_ADD_CONTROLLERS)
    op.execute(_ADD_KEYS)
    op.create_index("key_totals_by_longest", "key_totals", ["controller", "longest", "object"])
    for column, least in (("passes", 1), ("failures", 0)):
        where = sa.text(f"{column} > {least}")
        columns = ["controller", column, "object"]
        op.create_index(
            f"key_totals_by_{column}", "key_totals", columns, sqlite_where=where, postgresql_where=where
        )


def _add_spans() -> None:
    op.create_table(
        "spans",
        *_key(_NAME, "cluster", "facet"),
        *_key(sa.BigInteger, "block"),
        *_required(sa.Double, "low", "high"),
        sqlite_with_rowid=False,
    )
    for source, (cluster, key, place), facets in _SPANNED:
        named = ", ".join(f"{facet} AS f{number}" for number, facet in enumerate(facets))
        grouped = ", ".join(str(column) for column in range(1, len(facets) + 3))
        each = " UNION ALL ".join(
            f"SELECT cluster, f{number} AS facet, block, low, high FROM alike"
            for number in range(len(facets))
        )
        op.get_bind().exec_driver_sql(
            f"""
            INSERT INTO spans WITH alike AS (
                SELECT {key} / 512 AS block, {cluster} AS cluster, {named},
                    min({place}) AS low, max({place}) AS high
                FROM {source} GROUP BY {grouped}
            )
            SELECT cluster, facet, block, min(low), max(high) FROM ({each}) AS facets
            WHERE facet IS NOT NULL GROUP BY 1, 2, 3
            """
        )
