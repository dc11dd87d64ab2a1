"""The hooks through which pydantic-ai reaches a turn's `ToolExecutor` and its conversation memory."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.ids import new_id
from agentpool.models import message_conversion
from agentpool.nodes.contexts import running_call
from agentpool.nodes.turn import Suspended
from agentpool.tools.policy import label_all_asking


@dataclass
class ToolCallCapability(AbstractCapability[ToolExecutor]):
    """Routes every tool call and approval of a pydantic-ai agent through the turn's `ToolExecutor`."""

    def executor_for(self, ctx: RunContext[ToolExecutor]) -> ToolExecutor:
        return ctx.deps

    def get_wrapper_toolset(self, toolset: AbstractToolset[ToolExecutor]) -> AbstractToolset[ToolExecutor]:
        toolset = _SecondApprovalToolset(toolset, self.executor_for)
        return super().get_wrapper_toolset(toolset) or toolset

    async def after_model_request(
        self, ctx: RunContext[ToolExecutor], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        message_conversion.repair_surrogates(response)
        if not response.tool_calls:
            return response
        self.executor_for(ctx).output_tools = {
            tool.name for tool in request_context.model_request_parameters.output_tools
        }
        # Some providers use one id for every call, and then a result cannot be paired with its call.
        earlier = [m for m in ctx.messages if isinstance(m, ModelResponse) and m is not response]
        used = {call.tool_call_id for message in earlier for call in message.tool_calls}
        parts = list(response.parts)
        for index, part in enumerate(parts):
            if isinstance(part, ToolCallPart):
                if part.tool_call_id in used:
                    parts[index] = replace(part, tool_call_id=new_id("call"))
                used.add(part.tool_call_id)
        return replace(response, parts=parts)

    async def after_tool_validate(
        self, ctx: RunContext[ToolExecutor], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        executor = self.executor_for(ctx)
        if not executor.approvals.reads_arguments(tool_def):
            return args
        return executor.approvals.accept_arguments(executor[call], tool_def, args)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[ToolExecutor], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        executor, tools = self.executor_for(ctx), ctx.tools
        approvals: dict[str, Any] = {}
        for part in requests.approvals:
            tool, metadata = tools[part.tool_name], requests.metadata.get(part.tool_call_id)
            raised = metadata if tool.kind == "unapproved" else metadata or {}
            if (permission := await executor.approvals.permit(executor[part], tool, raised)) is not None:
                approvals[part.tool_call_id] = permission
        return requests.build_results(approvals=approvals) if approvals else None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[ToolExecutor],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        return await self.executor_for(ctx).execute(
            call, tool_def, partial(handler, args), approved=ctx.tool_call_approved
        )


@dataclass
class _SecondApprovalToolset(WrapperToolset[Any]):
    """Lets a tool that was approved in advance still demand the approval of another role.

    A tool raises `ApprovalRequired` only while `ctx.tool_call_approved` is false, so it is first called that way.
    """

    executor_for: Callable[[RunContext[Any]], ToolExecutor]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if tool.tool_def.kind == "unapproved":
            try:
                return await self.wrapped.call_tool(name, tool_args, replace(ctx, tool_call_approved=False), tool)
            except ApprovalRequired as raised:
                metadata = raised.metadata or {}
            executor = self.executor_for(ctx)
            outcome = await executor.approvals.permit(executor[ctx], tool.tool_def, metadata)
            if outcome is None:
                raise Suspended
            if isinstance(outcome, ToolDenied):
                return outcome
            running_call.set((running_call.get()[0], itertools.count()))  # so finished delegations are replayed
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)


@dataclass
class MemoryCapability(AbstractCapability[ToolExecutor]):
    """Forwards hooks to the turn's memory. Added once, since a per-run capability makes pydantic-ai sort them all."""

    async def prepare_model_request(
        self, ctx: RunContext[ToolExecutor], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        prepared = await ctx.deps.memory.prepare_model_request(ctx, request_context)
        if preface := "\n\n".join(filter(None, [ctx.deps.preface, *ctx.deps.notes])):
            prepared.messages = [ModelRequest.user_text_prompt(preface), *prepared.messages]
        return prepared

    async def on_model_request_error(
        self, ctx: RunContext[ToolExecutor], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        return await ctx.deps.memory.on_model_request_error(ctx, request_context=request_context, error=error)


@dataclass
class ConfirmAllCapability(AbstractCapability[ToolExecutor]):
    """Applies the mode `always` to the tools that other capabilities add. The agent's own are `labelled` already."""

    labelled: frozenset[str]

    def get_wrapper_toolset(self, toolset: AbstractToolset[ToolExecutor]) -> AbstractToolset[ToolExecutor]:
        return label_all_asking(toolset, self.labelled)
