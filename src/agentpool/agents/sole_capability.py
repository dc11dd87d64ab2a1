"""All that an agent without capabilities of its own needs, as one.

pydantic-ai copies its context for every hook of every capability, and starts a task for each of them and for each
step. Where nothing could come between, that is spared.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AgentNode, NodeResult, ToolSearch, WrapNodeRunHandler
from pydantic_ai.capabilities._pending_messages import PendingMessageDrainCapability
from pydantic_ai.models import ModelRequestContext

from agentpool.agents.tool_executor import MemoryCapability, ToolCallCapability, ToolExecutor


@dataclass
class SoleCapability(ToolCallCapability, MemoryCapability, ToolSearch[ToolExecutor], PendingMessageDrainCapability):
    """The last two are those that pydantic-ai adds to an agent that lacks them."""

    def get_ordering(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Not outermost as they are: a trace must see a tool's error only after it has been redacted."""

    async def before_model_request(
        self, ctx: RunContext[ToolExecutor], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        request_context = await super().before_model_request(ctx, request_context)
        return await PendingMessageDrainCapability.before_model_request(self, ctx, request_context)

    async def wrap_node_run(
        self, ctx: RunContext[ToolExecutor], *, node: AgentNode[ToolExecutor], handler: WrapNodeRunHandler[ToolExecutor]
    ) -> NodeResult[ToolExecutor]:
        return cast("NodeResult[ToolExecutor]", await node.run(ctx.deps.graph))
