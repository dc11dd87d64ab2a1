"""The tools through which a model hands work to other nodes.

The tool that lists the nodes to which an agent may hand work.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition

from agentpool.nodes.contexts import AgentContext

# Calling one again after a crash is safe: the child resumes from the journal, under its own tools' rules.
_REPEATABLE = {"idempotent": True, "kind": "delegate"}


def subagent_tool(*, gated: bool) -> Tool[Any]:
    """One tool for all the nodes that the agent may use."""

    async def delegate(ctx: RunContext[AgentContext], agent: str, prompt: str) -> Any:
        """Hand a task to another agent or team, and get its answer.

        Args:
            agent: The name of the agent or team.
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        return (await ctx.deps.delegation.delegate(agent, prompt)).content

    async def list_agents(ctx: RunContext[AgentContext], tool: ToolDefinition) -> ToolDefinition | None:
        if not (available := ctx.deps.delegation.available):
            return None
        lines = [f"- {name}: {about}" if about else f"- {name}" for name, about in available.items()]
        schema = tool.parameters_json_schema
        properties = {**schema["properties"], "agent": {**schema["properties"]["agent"], "enum": list(available)}}
        description = "\n".join([f"{tool.description} Available:", *lines])
        return replace(tool, description=description, parameters_json_schema={**schema, "properties": properties})

    return Tool(delegate, prepare=list_agents, requires_approval=gated, metadata=_REPEATABLE)


def worker_tool(name: str, *, with_history: bool, gated: bool) -> Tool[Any]:
    """A tool of its own for one node."""

    async def ask(ctx: RunContext[AgentContext], prompt: str) -> Any:
        """Hand a task over, and get the answer.

        Args:
            prompt: The whole task.
        """
        return (await ctx.deps.delegation.delegate(name, prompt, with_history=with_history)).content

    async def describe(ctx: RunContext[AgentContext], tool: ToolDefinition) -> ToolDefinition:
        about = ctx.deps.delegation.available.get(name) or ""
        return replace(tool, description=f"Hand a task to {name}, and get its answer. {about}".strip())

    tool_name = re.sub(r"[^\w-]", "_", f"ask_{name}")[:64]
    return Tool(ask, name=tool_name, prepare=describe, requires_approval=gated, metadata=_REPEATABLE)


def agents_tool(*, gated: bool) -> Tool[Any]:
    async def list_agents(ctx: RunContext[AgentContext]) -> str:
        """List the agents and teams that you can hand a task to with delegate."""
        available = ctx.deps.delegation.available
        return (
            "\n".join(f"{name}: {about}" if about else name for name, about in available.items()) or "There are none."
        )

    return Tool(list_agents, requires_approval=gated, metadata={"idempotent": True, "kind": "read", "delegation": True})
