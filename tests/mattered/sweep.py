"""Decodes all that a database of either engine holds, to be searched for a marker."""

import sqlalchemy as sa

from decklog.store.db.compression import decompress

_COMPRESSED = {"contents.body", "reconciles.record", "packs.body"}


def everything_in(database):
    with database.read() as tx:
        found = sa.MetaData()
        found.reflect(tx.connection)
        return repr(
            [
                decompress(cell) if cell and f"{table.name}.{column}" in _COMPRESSED else cell
                for table in found.sorted_tables
                for row in tx.rows(table.select())
                for column, cell in row._mapping.items()
            ]
        )
