"""The first schema, and the views that docs/sql.md describes."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _create_tables()
    _create_views()


def _create_tables() -> None:
    op.create_table(
        "clusters",
        sa.Column("name", _NAME, primary_key=True),
        sa.Column("uid", sa.Text),
        sa.Column("pruned_until", sa.Double),
        sa.Column("pruned_position", sa.BigInteger),
    )
    op.create_table(
        "positions",
        sa.Column("cluster", _NAME, primary_key=True),
        sa.Column("stream", _NAME, primary_key=True),
        sa.Column("base", sa.BigInteger, primary_key=True),
        sa.Column("epoch", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("stored_at", sa.Double, nullable=False),
    )
    op.create_table(
        "contents",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_index("contents_by_digest", "contents", ["digest"])
    op.create_table(
        "objects",
        sa.Column("id", _ID, primary_key=True, autoincrement=False),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("api_group", _NAME, nullable=False),
        sa.Column("kind", _NAME, nullable=False),
        sa.Column("namespace", _NAME, nullable=False),
        sa.Column("name", _NAME, nullable=False),
        sa.Column("remote", _NAME, nullable=False),
    )
    op.create_index("objects_by_name", "objects", ["cluster", "kind", "name", "namespace"])
    op.create_table(
        "feeds",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("api_group", _NAME, nullable=False),
        sa.Column("version", _NAME, nullable=False),
        sa.Column("kind", _NAME, nullable=False),
        sa.Column("plural", _NAME, nullable=False),
        sa.Column("namespaced", sa.Boolean, nullable=False),
        sa.Column("namespace", _NAME, nullable=False),
        sa.Column("names", sa.Text, nullable=False),
        sa.Column("listing", sa.BigInteger),
        sa.Column("whole_listing", sa.BigInteger),
        sa.Column("listed_position", sa.BigInteger),
        sa.Column("listed_at", sa.Double),
        sa.Column("seen_position", sa.BigInteger),
        sa.Column("seen_at", sa.Double),
    )
    op.create_table(
        "listing_pages",
        sa.Column("feed", sa.Integer, primary_key=True),
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("entries", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("feed", sa.Integer, nullable=False),
        sa.Column("object", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("listed", sa.Boolean, nullable=False),
        sa.Column("resource_version", sa.Text, nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("events_by_object", "events", ["object", "id"])
    op.create_index("events_by_position", "events", ["feed", "position"])
    op.create_index("events_by_time", "events", ["feed", "at"])
    op.create_table(
        "reconciles",
        sa.Column("serial", _ID, primary_key=True),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("id", _NAME, nullable=False),
        sa.Column("controller", _NAME, nullable=False),
        sa.Column("object", sa.BigInteger, nullable=False),
        sa.Column("worker", sa.Text, nullable=False),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("duration", sa.Double, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("trigger", sa.Text, nullable=False),
        sa.Column("reads", sa.Integer, nullable=False),
        sa.Column("writes", sa.Integer, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.Column("throttled", sa.Text, nullable=False),
        sa.Column("shadow", sa.Boolean, nullable=False),
        sa.Column("fingerprint", sa.BigInteger),
        sa.Column("repeats", sa.BigInteger, nullable=False),
        sa.Column("repeated_at", sa.Double),
        sa.Column("record", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("reconciles_by_controller", "reconciles", ["cluster", "controller", "started"])
    op.create_index("reconciles_by_id", "reconciles", ["id", "cluster"], unique=True)
    op.create_index("reconciles_by_object", "reconciles", ["object", "started"])
    op.create_index("reconciles_by_time", "reconciles", ["cluster", "started"])
    op.create_index(
        "reconciles_not_ok",
        "reconciles",
        ["cluster", "started"],
        sqlite_where=sa.text("outcome <> 'ok'"),
        postgresql_where=sa.text("outcome <> 'ok'"),
    )
    op.create_index(
        "reconciles_throttled",
        "reconciles",
        ["cluster", "started"],
        sqlite_where=sa.text("throttled <> ''"),
        postgresql_where=sa.text("throttled <> ''"),
    )
    op.create_table(
        "writes",
        sa.Column("reconcile", sa.BigInteger, primary_key=True),
        sa.Column("sequence", sa.Integer, primary_key=True),
        sa.Column("object", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("verb", sa.Text, nullable=False),
        sa.Column("subresource", sa.Text, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("answer", sa.Integer),
        sqlite_with_rowid=False,
    )
    op.create_index("writes_by_object", "writes", ["object", "at"])
    op.create_table(
        "activity",
        sa.Column("cluster", _NAME, primary_key=True),
        sa.Column("minute", sa.BigInteger, primary_key=True),
        sa.Column("controller", _NAME, primary_key=True),
        sa.Column("worker", _NAME, primary_key=True),
        sa.Column("outcome", _NAME, primary_key=True),
        sa.Column("passes", sa.BigInteger, nullable=False),
        sa.Column("writes", sa.BigInteger, nullable=False),
        sa.Column("duration", sa.Double, nullable=False),
        sa.Column("longest", sa.Double, nullable=False),
        sa.Column("waited", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "gaps",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("stream", sa.Text, nullable=False),
        sa.Column("feed", sa.Integer),
        sa.Column("since", sa.Double),
        sa.Column("until", sa.Double),
        sa.Column("since_position", sa.BigInteger),
        sa.Column("until_position", sa.BigInteger),
        sa.Column("reason", sa.Text, nullable=False),
    )
    op.create_index("gaps_by_time", "gaps", ["cluster", "until"])
    op.create_table(
        "quota_tenants",
        sa.Column("cluster", _NAME, primary_key=True),
        sa.Column("tenant", _NAME, primary_key=True),
        sa.Column("uid", sa.Text, nullable=False),
        sa.Column("generation", sa.BigInteger, nullable=False),
        sa.Column("controller", sa.Text, nullable=False),
        sa.Column("object", sa.BigInteger, nullable=False),
        sa.Column("gone", sa.Boolean, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("epoch", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
    )
    op.create_index("quota_tenants_by_object", "quota_tenants", ["object"])
    op.create_table(
        "quota_usage",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("cluster", _NAME, nullable=False),
        sa.Column("tenant", _NAME, nullable=False),
        sa.Column("item", sa.Integer, nullable=False),
        sa.Column("resource", _NAME, nullable=False),
        sa.Column("namespace", _NAME, nullable=False),
        sa.Column("used", sa.Text, nullable=False),
        sa.Column("hard", sa.Text, nullable=False),
        sa.Column("since", sa.Double, nullable=False),
        sa.Column("until", sa.Double),
        sa.Column("reconcile", sa.Text, nullable=False),
    )
    op.create_index("quota_usage_by_tenant", "quota_usage", ["cluster", "tenant", "until"])


def _create_views() -> None:
    sqlite = op.get_bind().dialect.name == "sqlite"

    def time(column: str) -> str:
        return (
            f"strftime('%Y-%m-%d %H:%M:%f', {column}, 'unixepoch')" if sqlite else f"to_timestamp({column})"
        )

    digest = "lower(hex(e.digest))" if sqlite else "encode(e.digest, 'hex')"
    views = {
        "decklog_reconciles": f"""
            SELECT r.cluster, r.id, r.controller, o.api_group, o.kind, o.namespace, o.name, r.worker,
                {time("r.started")} AS started_at, r.duration AS seconds, r.outcome,
                r."trigger" AS triggered_by, r.reads, r.writes, NULLIF(r.error, '') AS error,
                NULLIF(r.throttled, '') AS hot_loop, r.shadow, r.repeats,
                {time("r.repeated_at")} AS repeated_at
            FROM reconciles r JOIN objects o ON o.id = r.object""",
        "decklog_writes": f"""
            SELECT r.cluster, r.id AS reconcile, w.sequence, r.controller, {time("w.at")} AS written_at,
                w.verb, o.api_group, o.kind, o.namespace, o.name, w.subresource,
                NULLIF(o.remote, '') AS remote_cluster, w.outcome
            FROM writes w JOIN reconciles r ON r.serial = w.reconcile JOIN objects o ON o.id = w.object""",
        "decklog_events": f"""
            SELECT e.cluster, e.id, {time("e.at")} AS seen_at, e.type, o.api_group, o.kind, o.namespace,
                o.name, e.resource_version, {digest} AS digest, e.listed
            FROM events e JOIN objects o ON o.id = e.object""",
        "decklog_quota_history": f"""
            SELECT cluster, tenant, item, resource, NULLIF(namespace, '') AS namespace, used, hard,
                {time("since")} AS synced_at, {time("until")} AS replaced_at, reconcile
            FROM quota_usage""",
        "decklog_quota": f"""
            SELECT cluster, tenant, item, resource, NULLIF(namespace, '') AS namespace, used, hard,
                {time("since")} AS synced_at, reconcile
            FROM quota_usage WHERE until IS NULL""",
        "decklog_gaps": f"""
            SELECT g.cluster, g.stream, f.api_group, f.kind, {time("g.since")} AS started_at,
                {time("g.until")} AS ended_at, g.reason
            FROM gaps g LEFT JOIN feeds f ON f.id = g.feed""",
    }
    for name, query in views.items():
        op.get_bind().exec_driver_sql(f"CREATE VIEW {name} AS {query}")
