"""Writes what pydantic-ai reports into the turn's transcript."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pydantic_ai import DeferredToolRequests, ModelRequestNode
from pydantic_ai import messages as ai

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.messages import ChatMessage, Message, StopReason
from agentpool.models import message_conversion
from agentpool.models.wire import StreamTap
from agentpool.nodes.budgets import require_known_cost
from agentpool.nodes.node import Suspended, Turn
from agentpool.requests import RunOptions

STOP_REASONS: dict[str | None, StopReason] = {"length": "max_tokens", "content_filter": "refusal"}


class ResponseRecorder:
    def __init__(self, turn: Turn, calls: ToolExecutor, options: RunOptions, *, structured: bool) -> None:
        self._turn = turn
        self._transcript = turn.transcript
        self._calls = calls
        self._client_tools = {tool.name for tool in options.client_tools}
        self._structured = structured
        """Then the only text is the validated output, which is said after the turn."""
        self._last: Message | None = None
        self.tap = StreamTap(None if structured else turn.transcript.add_text, turn.transcript.add_reasoning)

    async def follow(self, node: Any) -> None:
        """Carry out a step that asks the model or calls tools, and write its events as they come."""
        graph = self._calls.graph
        with self.tap.opened(graph.deps.root_capability, asking=isinstance(node, ModelRequestNode)):
            async with node.stream(graph) as events:
                async for event in events:
                    self._write_event(event)

    def _write_event(self, event: ai.AgentStreamEvent) -> None:
        match event:
            case ai.PartDeltaEvent() | ai.PartStartEvent():
                self.tap.report(event)
            case ai.FunctionToolResultEvent():
                self._calls.finish(event.part)
            case ai.ModelResponseRejectedEvent():
                self._transcript.retract(self._last)
                self._last = None
            case _:
                pass

    def write_response(self, response: ai.ModelResponse) -> None:
        kept = message_conversion.stored_parts(
            response, structured=self._structured, output_tools=self._calls.output_tools
        )
        parts = [self._calls.describe(part) if part.type == "tool_call" else part for part in kept]
        usage = message_conversion.usage_of(response.usage)
        self._turn.add_usage(usage)
        require_known_cost(response, self._turn.run.host.manifest.limits, self._calls.graph.deps.usage_limits)
        if (reason := STOP_REASONS.get(response.finish_reason)) != self._turn.recall("stop"):
            self._turn.remember("stop", reason)
        native = message_conversion.native_of(response)
        self._last = self._transcript.finish_message(parts, model=response.model_name, usage=usage, native=native)
        if self._last:
            self._calls.begin(self._last)
            for call in self._last.calls:
                if call.name not in self._client_tools:
                    self._transcript.announce(self._last, call)

    def pause(self, pending: DeferredToolRequests) -> ChatMessage[Any]:
        """End a turn whose calls are not all answered: it waits for a person, or hands over to the client."""
        if pending.approvals or any(part.tool_name not in self._client_tools for part in pending.calls):
            raise Suspended
        text = next(message.text for message in reversed(self._transcript.own) if message.calls)
        calls = tuple(replace(self._calls[part], native=None) for part in pending.calls)
        return ChatMessage(text, stop_reason="client_calls", client_calls=calls)
