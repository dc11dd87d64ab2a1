"""Pages that cost the same however deep in a list they lie."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Column, Connection, RowMapping, Select

from agentpool.errors import InvalidRequest
from agentpool.store.records import Page

T = TypeVar("T")


def parse_marker(after: str, pattern: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, after)):
        raise InvalidRequest("`after` must be the `next` value of the previous page.")
    return match


def page_of(
    rows: Sequence[RowMapping], limit: int, item: Callable[[RowMapping], T], marker: Callable[[RowMapping], object]
) -> Page[T]:
    """Make a page from up to `limit + 1` rows, of which the last only shows that there are more."""
    return Page([item(row) for row in rows[:limit]], str(marker(rows[limit - 1])) if len(rows) > limit else None)


def by_number(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    number: Column[int],
    item: Callable[[RowMapping], T],
    *,
    after: str | None,
    limit: int,
    newest_first: bool = False,
) -> Page[T]:
    if after is not None:
        last = int(parse_marker(after, r"[0-9]{1,18}")[0])
        query = query.where(number < last if newest_first else number > last)
    query = query.add_columns(number).order_by(number.desc() if newest_first else number).limit(limit + 1)
    return page_of(connection.execute(query).mappings().all(), limit, item, lambda row: row["number"])
