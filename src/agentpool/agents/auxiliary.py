"""An agent without side effects, for requests that a client makes for itself, such as for a chat's title."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import WrapperCapability

from agentpool.agents.agent import Agent
from agentpool.errors import InvalidRequest
from agentpool.nodes.node import AnyNode, with_parts


class AuxiliaryAgent(Agent[str]):
    """A node's model, prompt, limits and guardrails, without its tools, members, delegates or connections.

    Raises:
        InvalidRequest: Neither the node nor any of its members has a model.
    """

    def __init__(self, node: AnyNode) -> None:
        parts = with_parts([node])
        source = _first_agent(parts)
        super().__init__(
            node.name,
            model=source.model,
            system_prompt=source.system_prompt,
            prompt_versions=node.prompt_versions,
            capabilities=[_ToollessCapability(capability) for capability in source.capabilities],
            usage_limits=source.usage_limits,
        )
        # The middleware of the agent and of every team around it.
        enclosing = (part for part in parts[: parts.index(source) + 1] if source in with_parts([part]))
        self.middleware = tuple(layer for part in enclosing for layer in part.middleware)


class _ToollessCapability(WrapperCapability[Any]):
    """Keeps a capability's hooks, which may be guardrails, and removes its tools."""

    def get_toolset(self) -> None:
        return None

    def get_native_tools(self) -> Sequence[Any]:
        return ()

    def get_wrapper_toolset(self, toolset: object) -> None:
        return None

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        return [tool for tool in tool_defs if tool.kind == "external"]  # the client's own tools


def _first_agent(parts: Sequence[AnyNode]) -> Agent[Any]:
    for part in parts:
        if isinstance(part, Agent):
            return part
    raise InvalidRequest(
        f"This is a client's request for a title or suggestions, which must run without tools. {parts[0].name} has no "
        "model of its own for that. In the client, choose another model for such tasks."
    )
