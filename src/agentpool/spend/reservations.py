"""Reserves the cost of model requests in their budgets, and makes a request wait while others hold what is left.

Settling a request also enqueues the notice that a budget is nearly spent, or spent, once in each period.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from agentpool.errors import BudgetExceeded, RunError
from agentpool.ids import stable_id
from agentpool.manifest.settings import BudgetsConfig
from agentpool.messages import as_json, now
from agentpool.store import balances, ledger, outbox
from agentpool.store.balances import Balance, BudgetAccount
from agentpool.store.database import Database
from agentpool.store.ledger import NANO, LedgerEntry
from agentpool.store.outbox import BudgetAddress, OutboxMessage

POLL_INTERVAL = 0.1
"""Seconds between a waiting request's tries, since other processes do not report what they settle."""

NOTICE_EVENTS = {80: "budget_warning", 100: "budget_exceeded"}
"""The event of each notice, by the percentage of the budget that is spent."""
NOTICE_GRACE = timedelta(days=1)


class BudgetReservations:
    """One process's reservations. They lapse when the process dies."""

    def __init__(self, database: Database, process_id: str) -> None:
        self.database = database
        self.on_notice: Callable[[], None] = lambda: None
        """Called once a notice is in the outbox."""
        self._process_id = process_id
        self._queues = WeakValueDictionary[tuple[BudgetAccount, bool], asyncio.Lock]()
        self._settled = asyncio.Event()

    async def reserve(self, accounts: Sequence[BudgetAccount], max_cost: float | None) -> str:
        """Return the id of a reservation in all accounts. `max_cost` is None if it is unknown.

        Raises:
            RunError: One of the budgets is spent.
        """
        reservation_id = uuid4().hex
        amount = None if max_cost is None else ledger.to_nano(max_cost)

        async def attempt() -> BudgetAccount | None:
            outcome = await self.database.write(balances.reserve, reservation_id, self._process_id, accounts, amount)
            if isinstance(outcome, BudgetExceeded):
                raise RunError(str(outcome), "budget_exceeded")
            return outcome

        try:
            full = await attempt()
            while awaited := full:
                # Only the first in a queue tries. Requests without a maximum wait longer, so they queue apart.
                async with self._queues.setdefault((awaited, amount is None), asyncio.Lock()):
                    settled = self._settled
                    while (full := await attempt()) == awaited:
                        with suppress(TimeoutError):
                            async with asyncio.timeout(POLL_INTERVAL):
                                await settled.wait()
                        settled = self._settled
        except asyncio.CancelledError:  # the write may still be committed
            self.release(accounts, reservation_id)
            raise
        return reservation_id

    def settle(
        self, config: BudgetsConfig, entry: LedgerEntry, reservation_id: str | None
    ) -> asyncio.Future[bool] | None:
        """Replace a reservation with what its request cost."""
        accounts = balances.accounts_of(config, entry.caller)

        def settle(connection: Connection) -> bool:
            balances.lock(connection, accounts)
            ledger.append(connection, [entry])
            if reservation_id:
                balances.release(connection, reservation_id)
            return bool(entry.usage.cost) and _enqueue_notices(connection, config, accounts)

        return ledger.write_eventually(self.database, settle, self._on_settled)

    def release(self, accounts: Sequence[BudgetAccount], reservation_id: str) -> None:
        def release(connection: Connection) -> None:
            balances.lock(connection, accounts)  # so that it follows the writes that were submitted before it
            balances.release(connection, reservation_id)

        ledger.write_eventually(self.database, release, self._on_settled)

    def _on_settled(self, has_notice: bool | None) -> None:
        self._settled.set()
        self._settled = asyncio.Event()
        if has_notice:
            self.on_notice()


def _enqueue_notices(connection: Connection, config: BudgetsConfig, accounts: Sequence[BudgetAccount]) -> bool:
    """Enqueue the notices that these locked accounts are due, and return whether there were any."""
    if not config.notify:
        return False
    due = [
        _notice(balance, percent, webhook)
        for balance in (balances.balance_of(connection, account) for account in accounts)
        for percent in NOTICE_EVENTS
        if balance.spent * 100 >= balance.account.limit * percent
        for webhook in range(len(config.notify))
    ]
    known = outbox.existing_ids(connection, [message.id for message in due]) if due else set[str]()
    for message in (new := [message for message in due if message.id not in known]):
        outbox.insert(connection, message)
    return bool(new)


def _notice(balance: Balance, percent: int, webhook: int) -> OutboxMessage:
    account, renews_at = balance.account, balance.renews_at
    message_id = stable_id(
        "budget", account.columns, account.limit, account.budget.period, as_json(renews_at), percent, webhook
    )
    owner = f"{account.scope} {account.name}" + ("" if account.scope == "workspace" else f" in {account.workspace}")
    text = f"The {owner} has spent {percent}% of the budget of ${account.budget}."
    notice = {
        "id": message_id,
        "event": NOTICE_EVENTS[percent],
        "text": f"{text} It renews at {renews_at:%Y-%m-%d %H:%M} UTC.",
        **account.columns,
        "percent": percent,
        "limit": float(account.budget.dollars),
        "period": account.budget.period,
        "spent": balance.spent / NANO,
        "renews_at": as_json(renews_at),
        "time": as_json(now()),
    }
    return OutboxMessage(
        id=message_id,
        address=BudgetAddress(name=str(webhook)),
        subject=f"a {account.scope}'s budget",
        run_id=None,
        body=notice,
        expires_at=renews_at + NOTICE_GRACE,  # the outbox keeps the id until then, so the notice is not repeated
    )
