"""The notices that a budget is nearly spent, or spent. Each is put in the outbox once in a period."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import Connection

from agentpool.ids import stable_id
from agentpool.manifest.settings import BudgetsConfig
from agentpool.messages import as_json, now
from agentpool.store import balances, outbox
from agentpool.store.balances import Balance, BudgetAccount
from agentpool.store.ledger import NANO
from agentpool.store.outbox import BudgetAddress, OutboxMessage

EVENTS = {80: "budget_warning", 100: "budget_exceeded"}
"""By the percentage of the budget that is spent."""
RETRY_FOR = timedelta(days=1)


def enqueue_due(connection: Connection, config: BudgetsConfig, accounts: Sequence[BudgetAccount]) -> bool:
    """Enqueue the notices that these locked accounts are due, and return whether there were any."""
    if not config.notify:
        return False
    due = [
        _message(balance, percent, webhook)
        for balance in (balances.balance_of(connection, account) for account in accounts)
        for percent in EVENTS
        if balance.spent * 100 >= balance.account.limit * percent
        for webhook in range(len(config.notify))
    ]
    known = outbox.existing_ids(connection, [message.id for message in due]) if due else set[str]()
    for message in (new := [message for message in due if message.id not in known]):
        outbox.insert(connection, message)
    return bool(new)


def _message(balance: Balance, percent: int, webhook: int) -> OutboxMessage:
    account, renews_at = balance.account, balance.renews_at
    message_id = stable_id(
        "budget", account.columns, account.limit, account.budget.period, as_json(renews_at), percent, webhook
    )
    owner = f"{account.scope} {account.name}" + ("" if account.scope == "workspace" else f" in {account.workspace}")
    text = f"The {owner} has spent {percent}% of the budget of ${account.budget}."
    notice = {
        "id": message_id,
        "event": EVENTS[percent],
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
        expires_at=renews_at + RETRY_FOR,  # the outbox keeps the id until then, so the notice is not repeated
    )
