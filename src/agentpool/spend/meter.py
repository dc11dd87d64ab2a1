"""`UsageMeter`, through which every model request reaches the ledger and its caller's budgets."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial

from agentpool.bus import RunLog
from agentpool.errors import RunError
from agentpool.manifest.settings import LimitsConfig
from agentpool.messages import Usage, now
from agentpool.requests import Caller
from agentpool.spend.reservations import BudgetReservations
from agentpool.store import balances, ledger
from agentpool.store.ledger import LedgerEntry

current_meter: ContextVar[UsageMeter | None] = ContextVar("current_meter", default=None)
"""The meter that models charge. It is set for each turn."""


class UsageMeter:
    """Charges model requests to one caller and agent. Without a budget, they are stored with the `log`'s next batch."""

    def __init__(
        self,
        reservations: BudgetReservations,
        limits: LimitsConfig,
        caller: Caller,
        agent: str,
        log: RunLog | None = None,
    ) -> None:
        self._reservations = reservations
        self._limits = limits
        self._caller = caller
        self._agent = agent
        self._log = log
        self._accounts = balances.accounts_of(limits.budgets, caller)
        self._settling: asyncio.Future[bool] | None = None

    @property
    def has_budget(self) -> bool:
        return bool(self._accounts)

    @contextmanager
    def charging(self) -> Generator[None]:
        """Charge the requests of all the pool's models inside this block to this meter."""
        token = current_meter.set(self)
        try:
            yield
        finally:
            current_meter.reset(token)

    async def reserve(self, max_cost: float | None) -> str | None:
        """Wait until every budget admits a request, and return the reservation to pass to `record`.

        An unknown `max_cost` is taken to be the run's `cost_limit`, if there is one.

        Raises:
            RunError: A budget is spent.
        """
        if not self._accounts:
            return None
        if max_cost is None and self._limits.cost_limit is not None:
            max_cost = float(self._limits.cost_limit)
        return await self._reservations.reserve(self._accounts, max_cost)

    @asynccontextmanager
    async def reserving(self) -> AsyncGenerator[None]:
        """Hold a reservation around work of an unknown cost, which is recorded inside the block."""
        reservation = await self.reserve(None)
        try:
            yield
        finally:
            if reservation:
                self._reservations.release(self._accounts, reservation)

    def record(
        self, model: str | None, usage: Usage, reservation: str | None = None, *, is_estimate: bool = False
    ) -> None:
        """Add a request to the ledger, and end its reservation."""
        log = self._log
        entry = LedgerEntry(self._caller, self._agent, model, log and log.run.id, usage, is_estimate, now())
        if self._accounts:
            self._settling = self._reservations.settle(self._limits.budgets, entry, reservation)
        elif log and not log.closed:
            log.changes.ledger.append(entry)
        else:
            ledger.write_eventually(self._reservations.database, partial(ledger.append, entries=[entry]))

    async def until_settled(self) -> None:
        """Wait until the budgets show the last request, so that whoever gets its answer can see its cost."""
        if self._settling:
            await asyncio.wait([self._settling])


def unpriced_error(model: str) -> RunError:
    advice = "Give it a `price` in the manifest."
    return RunError(
        f"A budget cannot be kept, because the model {model!r} has no known price. {advice}", "misconfigured"
    )
