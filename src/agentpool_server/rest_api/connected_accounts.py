"""The routes for the caller's accounts at MCP servers."""

from __future__ import annotations

from agentpool.records import Page
from agentpool.service import ConnectedAccount
from agentpool_server.rest_api.operations import Paging, RestCall


async def list_connected_accounts(call: RestCall, query: Paging) -> Page[ConnectedAccount]:
    """List the MCP servers that you have signed in to, the newest first."""
    return await call.service.connected_accounts.recent(call.caller, after=query.after, limit=query.limit)


async def disconnect_account(call: RestCall, account_id: str) -> None:
    """Delete your tokens for an MCP server, and ask their issuer to revoke them."""
    await call.service.connected_accounts.disconnect(call.caller, account_id)
