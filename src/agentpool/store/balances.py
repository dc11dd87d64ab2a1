"""What each budget has spent and reserved.

A model request reserves the most that it can cost. A request whose maximum is unknown, or more than the budget has
left, is *uncovered*. A budget admits one of those at a time, and only while something is left after all other
reservations. So spending passes a budget by at most the cost of one request, unless reservations lapse.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, and_, bindparam, func, select

from agentpool.budgets import BudgetScope, PeriodBudget
from agentpool.errors import BudgetExceeded
from agentpool.manifest.settings import BudgetsConfig
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.store import locks, processes
from agentpool.store.database import announce
from agentpool.store.ledger import NANO, day_number
from agentpool.store.schema import daily_spend, matching, reservations
from agentpool.store.statements import PreparedStatement

TOPIC = "budgets"
"""Announced so that a reservation wakes no follower of a session."""


def _of_account(table: Table) -> ColumnElement[bool]:
    return and_(*(table.c[name] == bindparam(name) for name in ("workspace", "scope", "name")))


# One statement, so that a request which is settled meanwhile counts as either reserved or spent.
_BALANCE = PreparedStatement(
    select(
        select(func.sum(daily_spend.c.cost))
        .where(_of_account(daily_spend), daily_spend.c.day >= bindparam("day"))
        .scalar_subquery()
        .label("spent"),
        func.sum(reservations.c.amount).label("reserved"),
        (func.count() - func.count(reservations.c.amount)).label("uncovered"),
    ).where(_of_account(reservations))
)
_OTHER_HOLDERS = PreparedStatement(
    select(reservations.c.process_id).distinct().where(reservations.c.process_id != bindparam("own"))
)
_INSERT = PreparedStatement(reservations.insert())
_DELETE = PreparedStatement(reservations.delete().where(reservations.c.id == bindparam("id")))


class BudgetAccount(NamedTuple):
    """The budget of one key, user or workspace."""

    workspace: str
    scope: BudgetScope
    name: str
    budget: PeriodBudget

    @property
    def limit(self) -> int:
        return int(self.budget.dollars * NANO)

    @property
    def columns(self) -> dict[str, str]:
        return {"workspace": self.workspace, "scope": self.scope, "name": self.name}


class Balance(NamedTuple):
    """An account's current period. Amounts are in billionths of a dollar."""

    account: BudgetAccount
    spent: int
    reserved: int
    has_uncovered: bool
    renews_at: datetime

    def covers(self, amount: int | None) -> bool:
        return amount is not None and self.spent + self.reserved + amount <= self.account.limit

    def admits(self, amount: int | None) -> bool:
        return self.covers(amount) or (not self.has_uncovered and self.spent + self.reserved < self.account.limit)


def accounts_of(config: BudgetsConfig, caller: Caller) -> list[BudgetAccount]:
    """The budgets that a caller's requests count against."""
    candidates: list[tuple[BudgetScope, str, str | None]] = [
        *(("key", each.key_id, each.budget) for each in caller.key_budgets),
        ("user", caller.user, config.per_user),
        ("workspace", caller.workspace, config.per_workspace),
    ]
    return [
        BudgetAccount(caller.workspace, scope, name, PeriodBudget.parse(text))
        for scope, name, text in candidates
        if text
    ]


def balance_of(connection: Connection, account: BudgetAccount) -> Balance:
    start, renews_at = account.budget.period_at(now())
    (row,) = _BALANCE.fetch(connection, **account.columns, day=day_number(start))
    return Balance(account, int(row["spent"] or 0), int(row["reserved"] or 0), bool(row["uncovered"]), renews_at)


def check_unspent(connection: Connection, accounts: Sequence[BudgetAccount]) -> list[Balance]:
    """The accounts' balances. Raises `BudgetExceeded` for the spent budget that renews last."""
    balances = [balance_of(connection, account) for account in accounts]
    if spent := [balance for balance in balances if balance.spent >= balance.account.limit]:
        last = max(spent, key=lambda balance: balance.renews_at)
        raise BudgetExceeded(f"This {last.account.scope}'s budget of ${last.account.budget} is spent.", last.renews_at)
    return balances


def lock(connection: Connection, accounts: Sequence[BudgetAccount]) -> None:
    for account in accounts:
        locks.lock(connection, "budget", account.workspace, account.scope, account.name)


def reserve(
    connection: Connection, reservation_id: str, process_id: str, accounts: Sequence[BudgetAccount], amount: int | None
) -> BudgetAccount | BudgetExceeded | None:
    """Reserve an amount in all accounts. Otherwise return the account to wait for, or the refusal.

    The refusal is not raised, since that would undo the other work of the same transaction.
    """
    lock(connection, accounts)
    announce(connection, TOPIC)
    try:
        balances = check_unspent(connection, accounts)
    except BudgetExceeded as refusal:
        return refusal
    if full := next((balance.account for balance in balances if not balance.admits(amount)), None):
        return full
    owner = {"id": reservation_id, "process_id": process_id}
    rows = [{**owner, **each.account.columns, "amount": amount if each.covers(amount) else None} for each in balances]
    _INSERT.execute(connection, rows)
    return None


def release(connection: Connection, reservation_id: str) -> None:
    announce(connection, TOPIC)
    _DELETE.execute(connection, [{"id": reservation_id}])


def dead_holders(connection: Connection, process_id: str) -> set[str]:
    """The other processes that hold reservations and have no recent heartbeat."""
    others = {row["process_id"] for row in _OTHER_HOLDERS.fetch(connection, own=process_id)}
    return others and others - processes.live_ids(connection)


def release_dead(connection: Connection, process_id: str) -> None:
    """Delete the reservations of dead processes. Just after an outage, living ones would count as dead too."""
    locks.lock(connection, "dead reservations")
    announce(connection, TOPIC)
    dead = dead_holders(connection, process_id)
    connection.execute(reservations.delete().where(reservations.c.process_id.in_(dead)))


def spent_by_name(connection: Connection, workspace: str, scope: BudgetScope, since: datetime) -> dict[str, int]:
    """What each key, user or workspace has spent since a midnight."""
    rows = matching(daily_spend, workspace=workspace, scope=scope), daily_spend.c.day >= day_number(since)
    query = select(daily_spend.c.name, func.sum(daily_spend.c.cost)).where(*rows).group_by(daily_spend.c.name)
    return {name: int(spent) for name, spent in connection.execute(query)}


def reserved_by_name(connection: Connection, workspace: str, scope: BudgetScope) -> dict[str, int]:
    """What the requests of live processes have reserved."""
    is_live = reservations.c.process_id.in_(processes.live_ids(connection))
    query = select(reservations.c.name, func.sum(reservations.c.amount)).group_by(reservations.c.name)
    found = connection.execute(query.where(matching(reservations, workspace=workspace, scope=scope), is_live))
    return {name: int(reserved or 0) for name, reserved in found}
