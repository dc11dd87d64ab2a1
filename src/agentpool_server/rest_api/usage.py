"""The routes for usage and budgets. An admin sees the whole workspace's, and anyone else only their own."""

from __future__ import annotations

from pydantic import Field
from starlette.responses import Response

from agentpool.budgets import BudgetScope
from agentpool.records import Page
from agentpool.service import BudgetStatus, UsageQuery, UsageTotals, parse_groups, report_columns
from agentpool_server.rest_api.operations import CsvOption, Moment, RestCall, RestQuery, csv_response


class ReportPaging(RestQuery):
    limit: int = Field(default=1000, ge=1, le=10_000)
    after: str | None = None
    """The `next` of the previous page."""


class UsageFilter(ReportPaging, CsvOption):
    group_by: str = "day"
    """`day`, `user`, `key`, `agent` or `model`, or several with commas, as in `day,user`."""
    since: Moment | None = None
    """A date or a time. Without an offset, it is in UTC."""
    until: Moment | None = None
    """The first date or time that is left out."""
    user: str | None = None
    key: str | None = None
    """A key's id."""
    agent: str | None = None
    model: str | None = None


class BudgetFilter(ReportPaging):
    scope: BudgetScope | None = None


async def get_usage(call: RestCall, query: UsageFilter) -> Page[UsageTotals] | Response:
    """Total the model requests with their tokens and cost.

    The earliest day comes first, and then the highest cost.
    """
    equal = query.model_dump(include={"user", "key", "agent", "model"})
    selection = UsageQuery(group_by=parse_groups(query.group_by), since=query.since, until=query.until, equal=equal)
    if not query.wants_csv(call.request):
        return await call.service.usage.totals(call.caller, selection, after=query.after, limit=query.limit)
    columns, found = report_columns(selection), await call.service.usage.totals(call.caller, selection)
    return csv_response("usage", columns, ({name: getattr(item, name) for name in columns} for item in found.items))


async def list_budgets(call: RestCall, query: BudgetFilter) -> Page[BudgetStatus]:
    """List the budgets, with what each has spent and when it renews.

    A user is listed once they have spent something in the period.
    """
    return await call.service.usage.budgets(call.caller, scope=query.scope, after=query.after, limit=query.limit)
