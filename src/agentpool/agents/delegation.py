"""The tools through which a model hands work to other nodes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition

from agentpool.messages import ChatMessage
from agentpool.nodes.contexts import AgentContext

# A call can be repeated after a crash, because the delegate resumes from the journal under its own tools' rules.
_METADATA = {"idempotent": True, "kind": "delegate"}


def delegate_tool() -> Tool[Any]:
    """The tool `delegate`, which reaches every node that the agent may use."""

    async def delegate(ctx: RunContext[AgentContext], agent: str, prompt: str) -> Any:
        """Hand a task to another agent or team, and get its answer.

        Args:
            agent: The name of the agent or team.
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        return _tool_output(await ctx.deps.delegation.delegate(agent, prompt))

    async def describe(ctx: RunContext[AgentContext], tool: ToolDefinition) -> ToolDefinition | None:
        return with_choices(tool, ctx.deps.delegation.available)

    return Tool(delegate, prepare=describe, metadata=_METADATA)


def with_choices(tool: ToolDefinition, available: Mapping[str, str | None]) -> ToolDefinition | None:
    """The tool with these nodes, and their descriptions, as the choices for its `agent`. None if there are none."""
    if not available:
        return None
    lines = [f"- {name}: {summary}" if summary else f"- {name}" for name, summary in available.items()]
    schema = tool.parameters_json_schema
    properties = {**schema["properties"], "agent": {**schema["properties"]["agent"], "enum": list(available)}}
    description = "\n".join([f"{tool.description} Available:", *lines])
    return replace(tool, description=description, parameters_json_schema={**schema, "properties": properties})


def worker_tool(name: str, *, with_history: bool) -> Tool[Any]:
    """The tool `ask_NAME`, which reaches one node."""

    async def ask(ctx: RunContext[AgentContext], prompt: str) -> Any:
        """Hand a task over, and get the answer.

        Args:
            prompt: The whole task.
        """
        return _tool_output(await ctx.deps.delegation.delegate(name, prompt, with_history=with_history))

    async def describe(ctx: RunContext[AgentContext], tool: ToolDefinition) -> ToolDefinition:
        summary = ctx.deps.delegation.available.get(name) or ""
        return replace(tool, description=f"Hand a task to {name}, and get its answer. {summary}".strip())

    tool_name = re.sub(r"[^\w-]", "_", f"ask_{name}")[:64]
    return Tool(ask, name=tool_name, prepare=describe, metadata=_METADATA)


def list_agents_tool() -> Tool[Any]:
    async def list_agents(ctx: RunContext[AgentContext]) -> str:
        """List the agents and teams that you can hand a task to with delegate."""
        lines = [f"{name}: {summary}" if summary else name for name, summary in ctx.deps.delegation.available.items()]
        return "\n".join(lines) or "There are none."

    return Tool(list_agents, metadata={"idempotent": True, "kind": "read", "delegation": True})


def _tool_output(reply: ChatMessage[Any]) -> Any:
    return [*filter(None, [reply.content]), *reply.files] if reply.files else reply.content
