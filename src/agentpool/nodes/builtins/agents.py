"""The tool that lists the nodes to which an agent may hand work."""

from __future__ import annotations

from typing import Any

from pydantic_ai import RunContext, Tool

from agentpool.nodes.context import AgentContext


def agents_tool(*, gated: bool) -> Tool[Any]:
    async def list_agents(ctx: RunContext[AgentContext]) -> str:
        """List the agents and teams that you can hand a task to with delegate."""
        available = ctx.deps.delegation.available
        return (
            "\n".join(f"{name}: {about}" if about else name for name, about in available.items()) or "There are none."
        )

    return Tool(list_agents, requires_approval=gated, metadata={"idempotent": True, "kind": "read", "delegation": True})
