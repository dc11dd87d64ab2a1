"""The tool through which a model hands the conversation to another node. `agentpool.runs.handoffs` carries that out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import ModelRetry, RunContext, Tool, ToolDefinition

from agentpool.agents.delegation import with_choices
from agentpool.agents.tool_executor import ToolExecutor
from agentpool.messages import HANDOFF_TOOL
from agentpool.nodes.node import AnyNode, Turn
from agentpool.store.journal import Handoff


def handoff_targets(turn: Turn, names: Sequence[str]) -> dict[str, AnyNode]:
    """Those of the named nodes that the caller may use. Unlike a delegate, a target goes on to talk to the caller."""
    allowed = turn.run.host.nodes_for(turn.run.caller)
    return {name: allowed[name] for name in names if name in allowed}


def handoff_tool(names: Sequence[str]) -> Tool[Any]:
    async def handoff(ctx: RunContext[ToolExecutor], agent: str, reason: str = "") -> str:
        """Hand the conversation to another agent, who sees all of it and answers the user from now on.

        Args:
            agent: The name of the agent or team.
            reason: Why you are handing over, and what is needed.
        """
        turn = ctx.deps.turn
        if agent not in (targets := handoff_targets(turn, names)):
            raise ModelRetry(f"Cannot hand over to {agent!r}. Available: {', '.join(targets)}.")
        if (earlier := turn.journal.handoff) and earlier.node != agent:
            raise ModelRetry(f"The conversation is already being handed to {earlier.node}.")
        turn.journal.handoff = Handoff(agent, reason)
        return f"{turn.node.name} has handed the conversation to {agent}, who answers the user from here on."

    async def describe(ctx: RunContext[ToolExecutor], tool: ToolDefinition) -> ToolDefinition | None:
        targets = handoff_targets(ctx.deps.turn, names)
        return with_choices(tool, {name: node.description for name, node in targets.items()})

    metadata = {"idempotent": True, "category": "read_only", "delegation": True}
    return Tool(handoff, name=HANDOFF_TOOL, prepare=describe, metadata=metadata)
