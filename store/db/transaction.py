"""Statements on one cluster's rows, the same on SQLite and on PostgreSQL."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

_LAST_KEY = sa.select(sa.func.last_insert_rowid())


class Transaction:
    """One consistent view of one cluster's history."""

    def __init__(self, connection: sa.Connection, cluster: str) -> None:
        self.connection = connection
        self.cluster = cluster
        self.is_sqlite = connection.dialect.name == "sqlite"

    def owns(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """The condition that a row belongs to this cluster."""
        return owned(table, self.cluster)

    def rows(self, query: sa.Executable) -> Sequence[Any]:
        return self.connection.execute(query).all()

    def first(self, query: sa.Executable) -> Any:
        return self.connection.execute(query).first()

    def scalar(self, query: sa.Executable) -> Any:
        return self.connection.execute(query).scalar()

    def among(self, statement: Any, column: sa.ColumnElement[Any], values: Collection[Any]) -> list[Any]:
        """Run a select, update or delete where the column has one of any number of values.

        A select may have the parameter `cluster`, so that it can be built once.
        """
        if not (listed := list(values)):
            return []
        narrowed = _narrowed(statement, column, self.is_sqlite)
        ours = {"cluster": self.cluster} if statement.is_select else {}
        found: list[Any] = []
        is_joined = self.is_sqlite and isinstance(column.type, sa.LargeBinary)
        for given in _joined(listed) if is_joined else [{"among": listed}]:
            result = self.connection.execute(narrowed, given | ours)
            if result.returns_rows:
                found += result.all()
        return found

    def append_new(self, table: sa.Table, rows: Mapping[Any, tuple[Any, ...]]) -> None:
        """Insert those of the rows, given by primary key, that the table lacks."""
        if self.is_sqlite:
            self._insert_many(table, list(rows.values()), "ON CONFLICT DO NOTHING")
        else:  # COPY has no such clause.
            (key,) = table.primary_key
            known = {found for (found,) in self.among(sa.select(key), key, rows)}
            self.append(table, [row for each, row in rows.items() if each not in known])

    def append(self, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """Insert many rows, each with the table's columns in order, less a generated key.

        This goes straight to the driver, which takes a third of the CPU.
        """
        if self.is_sqlite:
            self._insert_many(table, list(rows))
        elif rows:
            self._copy(table, rows)

    def append_numbered(self, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> list[int]:
        """As `append`, and returns the generated keys."""
        if not rows:
            return []
        self.append(table, rows)
        if self.is_sqlite:  # It has one writer at a time, so the keys follow each other.
            last = self.scalar(_LAST_KEY)
            return list(range(last - len(rows) + 1, last + 1))
        # We hold the cluster's lock, so its newest rows are ours.
        newest = self.connection.scalars(_newest(table), {"cluster": self.cluster, "count": len(rows)})
        return list(newest.all()[::-1])

    def merge(
        self,
        table: sa.Table,
        rows: Sequence[tuple[Any, ...]],
        *,
        on: Sequence[str],
        sums: Sequence[str] = (),
        lowest: Sequence[str] = (),
        highest: Sequence[str] = (),
    ) -> None:
        """As `append`, but a row that agrees with a stored one `on` some columns is combined with that.

        No two of the rows may agree with each other.
        """
        least, most = ("min", "max") if self.is_sqlite else ("least", "greatest")
        changes = [f"{name} = {table.name}.{name} + excluded.{name}" for name in sums]
        for choose, names in ((least, lowest), (most, highest)):
            changes += [f"{name} = {choose}({table.name}.{name}, excluded.{name})" for name in names]
        clause = f"ON CONFLICT ({', '.join(on)}) DO UPDATE SET {', '.join(changes)}"
        if self.is_sqlite:
            self._insert_many(table, list(rows), clause)
        elif rows:
            target, columns = _target(table)
            arrays = ", ".join(f"%b::{name}[]" for name in self._type_names(columns))
            values = tuple(map(list, zip(*rows, strict=True)))
            self.connection.exec_driver_sql(
                f"INSERT INTO {target} SELECT * FROM unnest({arrays}) {clause}", values
            )

    def _type_names(self, columns: Sequence[sa.Column[Any]]) -> list[str]:
        return [c.type.compile(self.connection.dialect).partition(" COLLATE")[0].lower() for c in columns]

    def _insert_many(self, table: sa.Table, rows: list[tuple[Any, ...]], clause: str = "") -> None:
        if rows:
            target, columns = _target(table)
            marks = ", ".join("?" * len(columns))
            self.connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({marks}) {clause}", rows)

    def _copy(self, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
        target, columns = _target(table)
        dialect = self.connection.dialect
        driver: Any = self.connection.connection.driver_connection
        statement = f"COPY {target} FROM STDIN (FORMAT BINARY)"
        try:
            with driver.cursor() as cursor, cursor.copy(statement) as copy:
                copy.set_types(self._type_names(columns))
                for row in rows:
                    copy.write_row(row)
        except dialect.loaded_dbapi.Error as error:
            raise exc.DBAPIError.instance(statement, None, error, dialect.loaded_dbapi.Error) from error


# Building a statement, and finding it among the compiled ones, costs more than running it.
@functools.lru_cache(64)
def _narrowed(statement: Any, column: sa.ColumnElement[Any], is_sqlite: bool) -> Any:
    if not is_sqlite:
        return statement.where(column == sa.any_(sa.bindparam("among", type_=sa.ARRAY(column.type))))
    # With a parameter for each value, the driver would keep a large statement for each number of values.
    listed = sa.func.json_each(sa.bindparam("among", type_=sa.JSON)).table_valued("value").c.value
    if isinstance(column.type, sa.LargeBinary):
        part = sa.func.substr(sa.bindparam("joined", type_=sa.LargeBinary), listed, sa.bindparam("length"))
        return statement.where(column.in_(sa.select(part)))
    return statement.where(column.in_(sa.select(listed)))


def _joined(values: list[bytes]) -> Iterator[dict[str, Any]]:
    """JSON cannot hold bytes. So SQLite gets those of one length as one value, and where each starts."""
    for length, group in groupby(sorted(values, key=len), len):
        some = list(group)
        starts = [1 + number * length for number in range(len(some))]
        yield {"joined": b"".join(some) or b"\0", "length": length, "among": starts}


@functools.cache
def _newest(table: sa.Table) -> sa.Select[Any]:
    (key,) = table.primary_key
    return sa.select(key).where(owned(table)).order_by(key.desc()).limit(sa.bindparam("count"))


def owned(table: sa.Table, cluster: Any = sa.bindparam("cluster")) -> sa.ColumnElement[bool]:  # noqa: B008
    """The condition that a row belongs to a cluster, by default the one in the parameter `cluster`.

    It is wrapped in CASE so that no planner uses an index on the cluster, which nearly all rows match, in
    place of a better one.
    """
    return sa.case((table.c.cluster == cluster, True), else_=False)


@functools.lru_cache(64)
def _target(table: sa.Table) -> tuple[str, list[sa.Column[Any]]]:
    columns = [column for column in table.columns if column is not table.autoincrement_column]
    return "{} ({})".format(table.name, ", ".join(f'"{column.name}"' for column in columns)), columns
