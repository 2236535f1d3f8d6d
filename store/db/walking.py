"""Narrows a query to one object's events, in a way that makes the database use its index by object."""

from typing import Any

import sqlalchemy as sa

from decklog.store.db.database import Transaction


def along(
    tx: Transaction, query: sa.Select[Any], row: Any, object_: Any, *, oldest_first: bool = False
) -> sa.Select[Any]:
    """Narrow a query on events, whose columns are `row`, to one object's, newest first."""
    # Given `=`, PostgreSQL may walk all objects' events by id, hoping to meet this one soon. BETWEEN keeps
    # it on the index by object.
    ours = row.object == object_ if tx.is_sqlite else row.object.between(object_, object_)
    order = (row.object, row.id)
    return query.where(ours).order_by(*(order if oldest_first else map(sa.desc, order)))
