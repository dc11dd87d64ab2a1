"""Query helpers: prepared statements, rows as dataclasses, filters, keyset pagination, and the driver's errors."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, Generic, NamedTuple, TypeVar, cast

from sqlalchemy import (
    ARRAY,
    Column,
    ColumnElement,
    Connection,
    Delete,
    Dialect,
    Executable,
    Insert,
    RowMapping,
    Select,
    Table,
    TextClause,
    Update,
    any_,
    func,
    literal,
    select,
)
from sqlalchemy.exc import DBAPIError

from agentpool.errors import InvalidRequest
from agentpool.records import Page

T = TypeVar("T")

DRIVER = "agentpool.driver"
"""SQLite keeps its `sqlite3.Connection` under this key of `Connection.info`."""

Row = Mapping[Any, Any]
_Conversions = Sequence[tuple[str, Callable[[Any], Any] | None]]


class _Compiled(NamedTuple):
    sql: str
    parameters: _Conversions
    columns: _Conversions

    def bind(self, values: Row) -> list[Any]:
        return [
            convert(value) if (value := values[name]) is not None and convert else value
            for name, convert in self.parameters
        ]

    def decode(self, row: Sequence[Any]) -> Row:
        cells = zip(self.columns, row, strict=True)
        return {name: convert(value) if convert else value for (name, convert), value in cells}


class PreparedStatement:
    """A statement that on SQLite is compiled once and goes straight to the driver. Its values must be `bindparam`s.

    It is for statements that every run executes, on which SQLAlchemy would spend several times SQLite's own CPU.
    """

    def __init__(self, statement: Insert | Update | Delete | TextClause | Select[*tuple[Any, ...]]) -> None:
        self._statement = statement.execution_options(preserve_rowcount=True)
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    def execute(self, connection: Connection, rows: Sequence[Row]) -> int:
        """Execute the statement for each row, and return how many were changed. All rows have the same keys."""
        if (driver := connection.info.get(DRIVER)) is None:
            return connection.execute(self._statement, rows).rowcount
        compiled = self._compile(connection.dialect, tuple(rows[0]))
        return driver.executemany(compiled.sql, [compiled.bind(row) for row in rows]).rowcount

    def fetch(self, connection: Connection, **values: Any) -> Sequence[Row]:
        if (driver := connection.info.get(DRIVER)) is None:
            return connection.execute(self._statement, values).mappings().all()
        compiled = self._compile(connection.dialect, tuple(values))
        return [compiled.decode(row) for row in driver.execute(compiled.sql, compiled.bind(values)).fetchall()]

    def _compile(self, dialect: Dialect, keys: tuple[str, ...]) -> _Compiled:
        if known := self._compiled.get(keys):
            return known
        compiled = self._statement.compile(dialect=dialect, column_keys=list(keys))
        names = compiled.positiontup or []
        if set(keys) != set(names):
            raise TypeError(f"The statement takes {sorted(names)}, not {sorted(keys)}.")
        parameters = [(name, compiled.binds[name].type.dialect_impl(dialect).bind_processor(dialect)) for name in names]
        selected = self._statement.selected_columns.items() if isinstance(self._statement, Select) else []
        columns = [(name, c.type.dialect_impl(dialect).result_processor(dialect, None)) for name, c in selected]
        return self._compiled.setdefault(keys, _Compiled(compiled.string, parameters, columns))


class RowMapper(Generic[T]):
    """Converts between a dataclass and a table. A field without a column of its name keeps its default."""

    def __init__(self, record_type: type[T], table: Table) -> None:
        self._record_type = record_type
        self._names = tuple(field.name for field in fields(cast(Any, record_type)) if field.name in table.c)
        self.select = select(*table.c[self._names])

    def to_row(self, record: T) -> dict[str, Any]:
        return {name: getattr(record, name) for name in self._names}

    def from_row(self, row: Row) -> T:
        return self._record_type(**{name: row[name] for name in self._names})

    def all(self, connection: Connection, query: Executable) -> list[T]:
        return [self.from_row(row) for row in connection.execute(query).mappings()]

    def where(self, connection: Connection, *conditions: ColumnElement[bool] | TextClause) -> list[T]:
        return self.all(connection, self.select.where(*conditions))

    def first(self, connection: Connection, *conditions: ColumnElement[bool]) -> T | None:
        return next(iter(self.where(connection, *conditions)), None)


def filters_on(table: Table, /, **values: Any) -> list[ColumnElement[bool]]:
    """The conditions that the named columns have these values. A value of None matches every row."""
    return [table.c[name] == value for name, value in values.items() if value is not None]


def is_among(connection: Connection, column: ColumnElement[T], values: Collection[T]) -> ColumnElement[bool]:
    """Like `in_`, but with one parameter. `in_` makes the driver cache a statement for each length of list."""
    if connection.dialect.name == "postgresql":
        return column == any_(literal(list(values), ARRAY(column.type)))
    return column.in_(select(func.json_each(json.dumps(list(values))).table_valued("value")))


def parse_marker(after: str, pattern: str) -> re.Match[str]:
    """Match the `after` value of a request for a page. Raises `InvalidRequest`."""
    if not (match := re.fullmatch(pattern, after)):
        raise InvalidRequest("`after` must be the `next` value of the previous page.")
    return match


def make_page(
    rows: Sequence[RowMapping], limit: int, item: Callable[[RowMapping], T], marker: Callable[[RowMapping], object]
) -> Page[T]:
    """Make a page from up to `limit + 1` rows, of which the last only shows that there are more."""
    return Page([item(row) for row in rows[:limit]], str(marker(rows[limit - 1])) if len(rows) > limit else None)


def fetch_page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    number: Column[int],
    item: Callable[[RowMapping], T],
    *,
    after: str | None,
    limit: int,
    newest_first: bool = False,
) -> Page[T]:
    """One page of a query, ordered by its `number` column. A deep page costs the same as the first."""
    if after is not None:
        last = int(parse_marker(after, r"[0-9]{1,18}")[0])
        query = query.where(number < last if newest_first else number > last)
    query = query.add_columns(number).order_by(number.desc() if newest_first else number).limit(limit + 1)
    return make_page(connection.execute(query).mappings().all(), limit, item, lambda row: row["number"])


def cause_of(error: BaseException) -> BaseException:
    """The driver's own error, if SQLAlchemy has wrapped it."""
    return error.orig if isinstance(error, DBAPIError) and error.orig else error
