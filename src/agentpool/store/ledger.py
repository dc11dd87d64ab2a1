"""The ledger: a row for each model request, and its totals for each day, which reports and budgets read.

On PostgreSQL each connection adds to rows of its own in the totals, so that replicas never wait for each other.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import Any, Literal, NamedTuple, TypeVar

from sqlalchemy import BigInteger, Connection, Select, Table, bindparam, func, select, text, type_coerce, union_all

from agentpool.errors import Unavailable
from agentpool.messages import Usage, now
from agentpool.requests import Caller
from agentpool.store.database import Database, wait_for_database
from agentpool.store.schema import EPOCH, MICROSECOND, USAGE_COUNTS, daily_spend, daily_usage, ledger, matching
from agentpool.store.statements import PreparedStatement

logger = logging.getLogger(__name__)

R = TypeVar("R")
UsageGroup = Literal["day", "user", "key", "agent", "model"]

NANO = 10**9
"""Money is stored in billionths of a dollar, so that sums are exact."""
MAX_COUNT = 10**15
"""A provider may report any number, and a sum must not overflow."""
RETRY_DELAY = 1

_DAY = timedelta(days=1)
_MAX_LISTED_DAYS = 400
_NAMES = ("workspace", "user", "key", "agent", "model")
_WRITER = "agentpool.ledger_writer"


def _adding_to(table: Table) -> PreparedStatement:
    """A statement that inserts a row, or adds its numbers to the row with the same primary key."""
    names = ", ".join(f'"{column.name}"' for column in table.c)
    values = ", ".join(f":{column.name}" for column in table.c)
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    sums = ", ".join(f"{c.name} = {table.name}.{c.name} + excluded.{c.name}" for c in table.c if not c.primary_key)
    sql = text(f"INSERT INTO {table.name} ({names}) VALUES ({values}) ON CONFLICT ({key}) DO UPDATE SET {sums}")
    return PreparedStatement(sql.bindparams(*(bindparam(column.name, type_=column.type) for column in table.c)))


_INSERT = PreparedStatement(ledger.insert())
_ADD_USAGE = _adding_to(daily_usage)
_ADD_SPEND = _adding_to(daily_spend)


class LedgerEntry(NamedTuple):
    """What one model request used, and who pays for it."""

    caller: Caller
    agent: str
    model: str | None
    run_id: str | None
    usage: Usage
    is_estimate: bool
    at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageQuery:
    """The period, filters and grouping of a usage report."""

    group_by: Sequence[UsageGroup] = ("day",)
    since: datetime | None = None
    until: datetime | None = None
    """The first moment that is left out."""
    equal: Mapping[str, str | None] = field(default_factory=dict[str, str | None])
    """The values that `user`, `key`, `agent` and `model` must have. None matches any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageTotals:
    """What a group of model requests used. A field that the report is not grouped by is null."""

    day: date | None = None
    user: str | None = None
    key: str | None = None
    agent: str | None = None
    model: str | None = None
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float
    """US dollars, for the requests whose price is known."""
    unpriced_requests: int
    estimated_requests: int
    """Requests whose provider reported no tokens, as when a stream was cancelled."""


def day_number(moment: datetime) -> int:
    return (moment - EPOCH) // _DAY


def to_nano(dollars: float) -> int:
    return round(_bounded(dollars * NANO))


def append(connection: Connection, entries: Sequence[LedgerEntry]) -> None:
    is_shared = connection.dialect.name == "postgresql"
    writer = connection.info.setdefault(_WRITER, secrets.randbits(63)) if is_shared else 0
    requests: list[dict[str, Any]] = []
    usage: list[dict[str, Any]] = []
    spend: list[dict[str, Any]] = []
    for entry in entries:
        row, day = _columns(entry), {"day": day_number(entry.at), "writer": writer}
        requests.append({**row, "at": entry.at, "run_id": entry.run_id})
        usage.append(row | day)
        if row["cost"]:
            total = {"workspace": row["workspace"], "cost": row["cost"], **day}
            spend += [{**total, "scope": s, "name": row[s]} for s in ("key", "user", "workspace") if row[s]]
            spend += [{**total, "scope": "key", "name": maker.key_id} for maker in entry.caller.maker_budgets]
    _INSERT.execute(connection, requests)
    _ADD_USAGE.execute(connection, usage)
    if spend:
        _ADD_SPEND.execute(connection, spend)


def write_eventually(
    database: Database, work: Callable[[Connection], R], then: Callable[[R], object] | None = None
) -> asyncio.Future[R] | None:
    """Record spending, and return the first try. The money is spent, so this tries for as long as the pool runs."""

    def on_done(writing: asyncio.Future[R]) -> None:
        if isinstance(error := writing.exception(), Unavailable):
            writing.get_loop().call_later(RETRY_DELAY, write_eventually, database, work, then)
        elif error:
            logger.error("Could not write to the ledger", exc_info=error)
        elif then:
            then(writing.result())

    try:
        with wait_for_database():
            writing = database.write(work)
    except Unavailable:
        logger.error("Could not write to the ledger before the pool stopped")
        return None
    writing.add_done_callback(on_done)
    return writing


def workspace_names(connection: Connection) -> list[str]:
    return list(connection.scalars(select(daily_usage.c.workspace).distinct().order_by(daily_usage.c.workspace)))


def report(
    connection: Connection, workspace: str, query: UsageQuery, offset: int = 0, limit: int | None = None
) -> list[UsageTotals]:
    """The totals of each group: the earliest day first, and then the highest cost."""
    first, *others = _sources(workspace, query)
    rows = (union_all(first, *others) if others else first).subquery()
    groups = [rows.c[name] for name in query.group_by]
    sums = {name: func.sum(rows.c[name]).label(name) for name in USAGE_COUNTS}
    days = [group for group in groups if group.name == "day"]
    order = days if len(days) == len(groups) else [*days, sums["cost"].desc(), *groups]
    totals = select(*groups, *sums.values()).group_by(*groups).order_by(*order).offset(offset).limit(limit)
    return [_totals(query.group_by, row) for row in connection.execute(totals)]


def _sources(workspace: str, query: UsageQuery) -> list[Select[*tuple[Any, ...]]]:
    """The daily totals for the query's whole days, and the ledger's rows for the hours before and after them."""
    equal = {"workspace": workspace, **{name: value for name, value in query.equal.items() if value is not None}}
    names = [name for name in (*query.group_by, *USAGE_COUNTS) if name != "day"]
    since, until = max(query.since or EPOCH, EPOCH), min(query.until or now() + 2 * _DAY, now() + 2 * _DAY)
    since = min(since, until := max(until, EPOCH))
    first, last = day_number(since - MICROSECOND) + 1, day_number(until)
    head_end = min(EPOCH + first * _DAY, until)
    tail_start = max(EPOCH + last * _DAY, head_end)
    # With the days listed, the primary key finds a user's rows without reading the other users'.
    is_listed = "user" in equal and last - first <= _MAX_LISTED_DAYS
    in_days = daily_usage.c.day.in_(range(first, last)) if is_listed else daily_usage.c.day.between(first, last - 1)
    whole_days = select(daily_usage.c.day, *(daily_usage.c[name] for name in names))
    whole_days = whole_days.where(matching(daily_usage, **equal), in_days)
    day = (type_coerce(ledger.c.at, BigInteger) // (_DAY // MICROSECOND)).label("day")
    requests = select(day, *(ledger.c[name] for name in names)).where(matching(ledger, **equal))
    hours = [(start, end) for start, end in ((since, head_end), (tail_start, until)) if start < end]
    return [whole_days, *(requests.where(ledger.c.at >= start, ledger.c.at < end) for start, end in hours)]


def _totals(group_by: Sequence[UsageGroup], row: Sequence[Any]) -> UsageTotals:
    values: dict[str, Any] = dict(zip(USAGE_COUNTS, map(int, row[len(group_by) :]), strict=True))
    values["cost"] /= NANO
    for name, value in zip(group_by, row, strict=False):
        values[name] = (EPOCH + value * _DAY).date() if name == "day" else value or None
    return UsageTotals(**values)


def _columns(entry: LedgerEntry) -> dict[str, Any]:
    caller, usage = entry.caller, entry.usage
    names = caller.workspace, caller.user, caller.key_id or "", entry.agent, (entry.model or "")[:200]
    requests = max(usage.requests, 1)
    return {
        **dict(zip(_NAMES, names, strict=True)),
        "requests": requests,
        "input_tokens": int(_bounded(usage.input_tokens)),
        "output_tokens": int(_bounded(usage.output_tokens)),
        "cached_tokens": int(_bounded(usage.cached_tokens)),
        "cost": to_nano(usage.cost or 0),
        "unpriced_requests": requests if usage.cost is None else 0,
        "estimated_requests": requests if entry.is_estimate else 0,
    }


def _bounded(number: float) -> float:
    return min(number, MAX_COUNT) if number > 0 else 0
