"""`python -m decklog.migrations` writes `sqlite.sql` again."""

import sqlalchemy as sa

from decklog.migrations import SQLITE_SCRIPT, STATEMENT_END, upgrade

_HEADING = "-- Generated from the migrations by `python -m decklog.migrations`. Do not edit.\n\n"
# In the order of their making, by which SQLite chooses between indexes that are equally good.
_DEFINITIONS = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY rowid"

with sa.create_engine("sqlite://").begin() as connection:
    upgrade(connection)
    definitions = connection.exec_driver_sql(_DEFINITIONS).scalars().all()
    dump = connection.connection.driver_connection.iterdump()  # type: ignore[union-attr]
    rows = [line.removesuffix(";") for line in dump if line.startswith("INSERT")]
SQLITE_SCRIPT.write_text(_HEADING + STATEMENT_END.join([*definitions, *rows]) + ";\n", encoding="utf-8")
