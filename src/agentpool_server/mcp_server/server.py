"""The SDK's server, which speaks both eras on any transport."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mcp import MCPError
from mcp.server import Server
from mcp_types import INVALID_PARAMS, CallToolRequestParams, ListToolsResult, PaginatedRequestParams

from agentpool.errors import NotFound
from agentpool.pool import AgentPool
from agentpool_server.mcp_server.call import McpToolCall, Outcome
from agentpool_server.mcp_server.peer import Context, McpCaller
from agentpool_server.mcp_server.tools import INPUT_SCHEMA, tool_for


def create_server(pool: AgentPool, peer_of: Callable[[Context], McpCaller]) -> Server[Any]:
    async def list_tools(context: Context, params: PaginatedRequestParams | None) -> ListToolsResult:
        return ListToolsResult(tools=[tool_for(node) for node in pool.nodes_for(peer_of(context).caller).values()])

    async def call_tool(context: Context, params: CallToolRequestParams) -> Outcome:
        peer = peer_of(context)
        try:
            _ = pool.nodes_for(peer.caller)[params.name]
        except NotFound as error:
            raise MCPError(INVALID_PARAMS, str(error)) from None
        return await McpToolCall(pool, peer, params).serve()

    return Server(
        "agentpool",
        version=version("agentpool"),
        title=pool.manifest.name,
        get_tool_input_schema=lambda _: INPUT_SCHEMA,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
