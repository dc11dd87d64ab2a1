"""Reports on usage and budgets. An admin sees the whole workspace's, and anyone else only their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from typing import TypeVar, cast, get_args

from sqlalchemy import Connection

from agentpool.budgets import BudgetScope, Period, PeriodBudget
from agentpool.errors import Forbidden, InvalidRequest
from agentpool.manifest import Manifest
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import END_USER_PREFIX, Caller
from agentpool.store import api_keys, balances, ledger
from agentpool.store.balances import BudgetAccount
from agentpool.store.database import Database
from agentpool.store.ledger import NANO, UsageGroup, UsageQuery, UsageTotals
from agentpool.store.schema import USAGE_COUNTS
from agentpool.store.statements import parse_marker

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetStatus:
    """A budget's current period, in US dollars. `name` is a key's id, a user or a workspace."""

    scope: BudgetScope
    name: str
    limit: float
    period: Period
    spent: float
    reserved: float
    """The most that the requests under way can cost, where that is known."""
    starts_at: datetime
    renews_at: datetime


class UsageReports:
    def __init__(self, database: Database, manifest: Callable[[], Manifest]) -> None:
        self._database = database
        self._manifest = manifest

    async def totals(
        self, caller: Caller, query: UsageQuery, *, after: str | None = None, limit: int | None = None
    ) -> Page[UsageTotals]:
        """The earliest day first, and then the highest cost. Raises `Forbidden` for another user's usage."""
        if not caller.is_admin:
            if query.equal.get("user") not in (None, caller.user):
                raise Forbidden("Only an admin may see another user's usage.")
            query = replace(query, equal={**query.equal, "user": caller.user})
        start = _offset(after)
        found = await self._database.read(ledger.report, caller.workspace, query, start, limit and limit + 1)
        return _page(found, start, limit)

    async def budgets(
        self, caller: Caller, *, scope: BudgetScope | None = None, after: str | None = None, limit: int | None = None
    ) -> Page[BudgetStatus]:
        """The workspace's budget, then the keys' and the users', each with the highest spending first."""
        start = _offset(after)
        found = await self._database.read(_statuses, self._manifest(), caller)
        return _page([status for status in found if scope in (None, status.scope)][start:], start, limit)

    async def check_unspent(self, caller: Caller) -> None:
        """Raises `BudgetExceeded` if one of the caller's budgets is spent."""
        await self._database.read(balances.check_unspent, balances.accounts_of(self._manifest().limits.budgets, caller))


def parse_groups(text: str) -> tuple[UsageGroup, ...]:
    """Read names such as `day,user`. Raises `InvalidRequest`."""
    names, known = tuple(dict.fromkeys(name.strip() for name in text.split(","))), get_args(UsageGroup)
    if any(name not in known for name in names):
        raise InvalidRequest(f"Usage can be grouped by {', '.join(known)}, or by several, as in day,user.")
    return cast("tuple[UsageGroup, ...]", names)


def report_columns(query: UsageQuery) -> list[str]:
    """The fields of `UsageTotals` that a query's report fills."""
    return [*query.group_by, *USAGE_COUNTS]


def _statuses(connection: Connection, manifest: Manifest, caller: Caller) -> list[BudgetStatus]:
    spent = cache(partial(balances.spent_by_name, connection, caller.workspace))
    reserved = cache(partial(balances.reserved_by_name, connection, caller.workspace))
    config, moment = manifest.limits.budgets, now()
    if caller.is_admin:
        accounts = [*_key_accounts(connection, manifest, caller.workspace)]
        if config.per_workspace:
            budget = PeriodBudget.parse(config.per_workspace)
            accounts.append(BudgetAccount(caller.workspace, "workspace", caller.workspace, budget))
        if config.per_user:
            budget = PeriodBudget.parse(config.per_user)
            users = spent("user", budget.period_at(moment)[0]) or [caller.user]
            accounts += [BudgetAccount(caller.workspace, "user", user, budget) for user in users]
    else:
        # An end user does not own the key, and so may not see what all its end users have spent.
        own = [("user", caller.user), ("key", None if caller.user.startswith(END_USER_PREFIX) else caller.key_id)]
        accounts = [account for account in balances.accounts_of(config, caller) if (account.scope, account.name) in own]

    def status(account: BudgetAccount) -> BudgetStatus:
        starts_at, renews_at = account.budget.period_at(moment)
        return BudgetStatus(
            scope=account.scope,
            name=account.name,
            limit=float(account.budget.dollars),
            period=account.budget.period,
            spent=spent(account.scope, starts_at).get(account.name, 0) / NANO,
            reserved=reserved(account.scope).get(account.name, 0) / NANO,
            starts_at=starts_at,
            renews_at=renews_at,
        )

    return sorted(map(status, accounts), key=lambda s: (s.scope != "workspace", s.scope, -s.spent, s.name))


def _key_accounts(connection: Connection, manifest: Manifest, workspace: str) -> Iterator[BudgetAccount]:
    configured = manifest.server.auth.key_callers.values() if manifest.server.auth else ()
    budgets = {owner.key_id: owner.budget for owner in configured if owner.workspace == workspace}
    budgets |= {key.id: key.budget for key in api_keys.active(connection, workspace)}
    for key_id, text in budgets.items():
        if key_id and text:
            yield BudgetAccount(workspace, "key", key_id, PeriodBudget.parse(text))


def _offset(after: str | None) -> int:
    return 0 if after is None else int(parse_marker(after, r"[0-9]{1,15}")[0])


def _page(items: list[T], start: int, limit: int | None) -> Page[T]:
    """A page of the items from position `start` on."""
    return Page(items[:limit], str(start + limit) if limit and len(items) > limit else None)
