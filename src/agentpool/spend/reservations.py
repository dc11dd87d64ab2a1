"""Reserves the cost of model requests in their budgets, and makes a request wait while others hold what is left."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from uuid import uuid4
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from agentpool.errors import BudgetExceeded, RunError
from agentpool.manifest.settings import BudgetsConfig
from agentpool.spend import notices
from agentpool.store import balances, ledger
from agentpool.store.balances import BudgetAccount
from agentpool.store.database import Database
from agentpool.store.ledger import LedgerEntry

POLL_INTERVAL = 0.1
"""Seconds between a waiting request's tries, since other processes do not report what they settle."""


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
                # Only the first in a queue tries. Requests without a maximum wait longer, so they have their own.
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
            return bool(entry.usage.cost) and notices.enqueue_due(connection, config, accounts)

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
