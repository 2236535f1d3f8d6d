"""Adds which code ran, which version a write was answered with, and until when a feed was watched.

Earlier writes are tied to their events by digest. That cannot work for a Secret, whose answer is stored in
another form than its event, or for a creation with `generateName`, which was stored without a name. Those
rows are completed from their records. The others are left alone, so that a large history migrates quickly.

The totals of each minute also get to say how many of their reconciles were repeats.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

from decklog.data.answers import answer_to, target_of
from decklog.store.db.compression import decompress
from decklog.store.db.database import Transaction
from decklog.store.db.schema import object_id
from decklog.store.query import objects, records
from decklog.store.query.history import write_outcome

revision = "0002"
down_revision = "0001"

_CHUNK = 500
_INCOMPLETE = sa.text(
    """
    SELECT DISTINCT o.cluster, w.reconcile FROM objects o JOIN writes w ON w.object = o.id
    WHERE (o.name = '' OR (o.api_group = '' AND o.kind = 'Secret')) AND w.outcome = 'ok'
    """
)
_RECORDS = sa.text(
    "SELECT serial, id, controller, worker, started, duration, record FROM reconciles WHERE serial IN :among"
).bindparams(sa.bindparam("among", expanding=True))
_CONTENTS = sa.text(
    "SELECT digest, body FROM contents WHERE cluster = :cluster AND digest IN :among"
).bindparams(sa.bindparam("among", expanding=True))
_COMPLETE = sa.text(
    """
    UPDATE writes SET object = :object, resource_version = :resource_version, outcome = :outcome
    WHERE reconcile = :reconcile AND sequence = :sequence
    """
)
# Only a reconcile that succeeded, or found its object gone, can be a repeat.
_COUNT_REPEATS = """
    UPDATE activity SET repeats = passes - (
        SELECT count(*) FROM reconciles r
        WHERE r.cluster = activity.cluster AND r.controller = activity.controller
            AND r.started >= activity.minute * 60 AND r.started < activity.minute * 60 + 60
            AND r.worker = activity.worker AND r.outcome = activity.outcome AND NOT r.shadow
    )
    WHERE outcome IN ('ok', 'gone')
"""
# Release 0.1 stored a change once for each feed that brought it. The first copy stays.
_DROP_COPIES = """
    DELETE FROM events WHERE id IN (
        SELECT id FROM (
            SELECT id, feed,
                first_value(feed) OVER (PARTITION BY object, digest, type = 'deleted' ORDER BY id) AS kept
            FROM events WHERE feed IN (
                SELECT a.id FROM feeds a JOIN feeds b
                ON (a.cluster, a.api_group, a.version, a.kind) = (b.cluster, b.api_group, b.version, b.kind)
                WHERE a.id <> b.id AND '' IN (a.namespace, b.namespace)
            )
        ) AS copies WHERE feed <> kept
    )
"""


def upgrade() -> None:
    if op.get_bind().dialect.name != "sqlite":
        # A recorder that still runs locks this table first. In any other order, the two could deadlock.
        op.execute("LOCK TABLE clusters")
    op.execute(_DROP_COPIES)
    op.add_column("reconciles", sa.Column("version", sa.Text, nullable=False, server_default=""))
    op.add_column("writes", sa.Column("resource_version", sa.Text))
    op.add_column("feeds", sa.Column("watched_at", sa.Double))
    op.add_column("activity", sa.Column("repeats", sa.BigInteger, nullable=False, server_default="0"))
    op.execute(_COUNT_REPEATS)
    connection = op.get_bind()
    incomplete: dict[str, list[int]] = {}
    for cluster, serial in connection.execute(_INCOMPLETE):
        incomplete.setdefault(cluster, []).append(serial)
    for cluster, serials in incomplete.items():
        for start in range(0, len(serials), _CHUNK):
            _complete_writes(Transaction(connection, cluster), serials[start : start + _CHUNK])
    _replace_views()


def _complete_writes(tx: Transaction, serials: Sequence[int]) -> None:
    found = [
        (serial, write)
        for serial, *stored in tx.connection.execute(_RECORDS, {"among": serials}).all()
        for write in records.unpack(stored).writes
        if write.after and (write.ref.is_secret or not write.ref.name)
    ]
    content: dict[str, bytes] = {}
    digests = [bytes.fromhex(write.after) for _, write in found]
    for start in range(0, len(digests), _CHUNK):
        some = {"cluster": tx.cluster, "among": digests[start : start + _CHUNK]}
        content |= {name.hex(): decompress(body) for name, body in tx.connection.execute(_CONTENTS, some)}
    rows: list[dict[str, Any]] = []
    refs = {}
    for serial, write in found:
        answer = answer_to(write, content)
        target = target_of(write, answer)
        refs[id_ := object_id(tx.cluster, target)] = target
        rows.append(
            {
                "reconcile": serial,
                "sequence": write.sequence,
                "object": id_,
                "resource_version": answer.resource_version or None,
                "outcome": write_outcome(write, answer, shadow=False).value,
            }
        )
    objects.register(tx, refs)
    if rows:
        tx.connection.execute(_COMPLETE, rows)


def _replace_views() -> None:
    connection = op.get_bind()
    sqlite = connection.dialect.name == "sqlite"

    def time(column: str) -> str:
        return (
            f"strftime('%Y-%m-%d %H:%M:%f', {column}, 'unixepoch')" if sqlite else f"to_timestamp({column})"
        )

    views = {
        "decklog_reconciles": f"""
            SELECT r.cluster, r.id, r.controller, o.api_group, o.kind, o.namespace, o.name, r.worker,
                {time("r.started")} AS started_at, r.duration AS seconds, r.outcome,
                r."trigger" AS triggered_by, r.reads, r.writes, NULLIF(r.error, '') AS error,
                NULLIF(r.throttled, '') AS hot_loop, r.shadow, r.repeats,
                {time("r.repeated_at")} AS repeated_at, NULLIF(r.version, '') AS controller_version
            FROM reconciles r JOIN objects o ON o.id = r.object""",
        "decklog_writes": f"""
            SELECT r.cluster, r.id AS reconcile, w.sequence, r.controller, {time("w.at")} AS written_at,
                w.verb, o.api_group, o.kind, o.namespace, o.name, w.subresource,
                NULLIF(o.remote, '') AS remote_cluster, w.outcome, w.resource_version,
                NULLIF(r.version, '') AS controller_version
            FROM writes w JOIN reconciles r ON r.serial = w.reconcile JOIN objects o ON o.id = w.object""",
    }
    for name, query in views.items():
        # PostgreSQL keeps the grants on a view that is replaced, and the views that users have built on it.
        if sqlite:
            connection.exec_driver_sql(f"DROP VIEW {name}")
        connection.exec_driver_sql(f"CREATE {'' if sqlite else 'OR REPLACE'} VIEW {name} AS {query}")
