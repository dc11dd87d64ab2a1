"""Delivers the notices about budgets to the webhooks of `limits.budgets.notify`."""

from __future__ import annotations

from agentpool.automation.alerts import format_request
from agentpool.automation.outbox import WebhookRequest
from agentpool.nodes.node import HostLookup
from agentpool.store.outbox import BudgetAddress, OutboxMessage
from agentpool.urls import UrlScreen


async def build_request(hosts: HostLookup, address: BudgetAddress, message: OutboxMessage) -> WebhookRequest | None:
    """Use the webhook that is configured now, so that correcting a URL also saves the pending notices."""
    channels, index = hosts().manifest.limits.budgets.notify, int(address.name)
    if index >= len(channels):
        return None
    return format_request(channels[index], message.body, UrlScreen(allow_private=True))
