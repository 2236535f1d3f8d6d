"""Alembic migrations of the store.

To change the schema, edit `decklog.store.db.schema`, add the next numbered file to `versions`, set
`schema.REVISION` to its number, and run `python -m decklog.migrations`. A test fails until all are done.

That command writes `sqlite.sql`: what the migrations make of an empty SQLite file. A new file is set up from
it, because loading and running Alembic would be a fifth of the first start of `decklog run`.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

if TYPE_CHECKING:
    from alembic.config import Config

SQLITE_SCRIPT = Path(__file__).with_name("sqlite.sql")
STATEMENT_END = ";\n\n"


def configure(connection: Connection | None = None) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(connection: Connection) -> None:
    """Run the missing migrations inside the connection's transaction."""
    from alembic import command

    command.upgrade(configure(connection), "head")


def set_up_sqlite(connection: Connection) -> None:
    """Fill an empty SQLite file inside the connection's transaction, which `executescript` would commit."""
    for statement in SQLITE_SCRIPT.read_text(encoding="utf-8").split(STATEMENT_END):
        connection.exec_driver_sql(statement)
