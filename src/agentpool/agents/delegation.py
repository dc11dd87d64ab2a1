"""The tools through which a model hands a task, or the whole conversation, to another node.

`agentpool.runs.handoffs` carries a handoff out.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import ModelRetry, RunContext, Tool, ToolDefinition

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.messages import HANDOFF_TOOL, ChatMessage
from agentpool.nodes.contexts import AgentContext
from agentpool.nodes.node import AnyNode, Turn
from agentpool.store.journal import Handoff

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
        return _with_choices(tool, ctx.deps.delegation.available)

    return Tool(delegate, prepare=describe, metadata=_METADATA)


def _with_choices(tool: ToolDefinition, available: Mapping[str, str | None]) -> ToolDefinition | None:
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
        return _with_choices(tool, {name: node.description for name, node in targets.items()})

    metadata = {"idempotent": True, "category": "read_only", "delegation": True}
    return Tool(handoff, name=HANDOFF_TOOL, prepare=describe, metadata=metadata)


def _tool_output(reply: ChatMessage[Any]) -> Any:
    return [*filter(None, [reply.content]), *reply.files] if reply.files else reply.content
