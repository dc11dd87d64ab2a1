"""Writes a model's responses and their tools' results into the turn's transcript."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pydantic_ai import DeferredToolRequests, ModelResponse
from pydantic_ai import messages as ai
from pydantic_ai.usage import UsageLimits

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.errors import RunError
from agentpool.manifest.settings import RunLimitsConfig
from agentpool.messages import ChatMessage, Message, StopReason, Text
from agentpool.models import message_conversion
from agentpool.models.lowlevel.stream_tap import StreamTap
from agentpool.models.request_recorder import current_recorder
from agentpool.nodes.files import check_sizes
from agentpool.nodes.turn import Suspended
from agentpool.requests import RunOptions


def require_known_cost(response: ModelResponse, *limits: RunLimitsConfig | UsageLimits | None) -> None:
    """Raises `RunError` if a `cost_limit` applies, and the cost of a provider's response is unknown."""
    if response.usage.cost is not None or not response.provider_url:  # the scripted model has no provider
        return
    if any(each and each.cost_limit is not None for each in limits):
        cause = "has no known `price`" if response.usage.total_tokens else "reported no usage"
        raise RunError(
            f"A cost_limit cannot be kept, because the model {response.model_name!r} {cause}.", "misconfigured"
        )


STOP_REASONS: dict[str | None, StopReason] = {"length": "max_tokens", "content_filter": "refusal"}


class ResponseRecorder:
    """Records one pydantic-ai run. Streamed text and reasoning reach the transcript through `tap`."""

    def __init__(self, executor: ToolExecutor, options: RunOptions, limits: UsageLimits, *, structured: bool) -> None:
        """With `structured`, the model's text is not shown: clients get the validated output after the turn."""
        self._turn = executor.turn
        self._transcript = transcript = executor.turn.transcript
        self._executor = executor
        self._limits = limits
        self._client_tools = {tool.name for tool in options.client_tools}
        self._structured = structured
        self._last_message: Message | None = None
        self.tap = StreamTap(
            None if structured else transcript.add_text, transcript.add_reasoning, self._turn.run.log.max_response_size
        )

    def record_event(self, event: ai.AgentStreamEvent) -> None:
        match event:
            case ai.FunctionToolResultEvent():
                self._executor.finish(event.part)
            case ai.ModelResponseRejectedEvent():
                self._transcript.retract(self._last_message)
                self._last_message = None
            case _:
                pass

    def record_response(self, response: ai.ModelResponse) -> None:
        """Store a finished response with its usage, and announce the calls that the server will run."""
        kept = message_conversion.stored_parts(
            response, structured=self._structured, output_tools=self._executor.output_tools
        )
        parts = [self._executor.describe(part) if part.type == "tool_call" else part for part in kept]
        usage = message_conversion.stored_usage(response.usage)
        self._turn.count_usage(usage)
        require_known_cost(response, self._turn.run.host.manifest.limits, self._limits)
        check_sizes((p for p in parts if p.type == "file"), self._turn.run.host.manifest.limits.max_file_size)
        if (reason := STOP_REASONS.get(response.finish_reason)) != self._turn.recall("stop"):
            self._turn.remember("stop", reason)
        native = message_conversion.native_fields(response)
        self._last_message = self._transcript.finish_message(
            parts, model=response.model_name, usage=usage, native=native
        )
        if requests := current_recorder.get():
            requests.finish_request(self._last_message)
        if self._last_message:
            self._executor.begin(self._last_message)
            for call in self._last_message.calls:
                if call.name not in self._client_tools:
                    self._transcript.emit_tool_call(self._last_message, call)

    def finish_empty(self, response: ai.ModelResponse) -> ChatMessage[Any]:
        """End the turn with an empty answer."""
        if self._transcript.messages[-1].role != "assistant":  # without a message, a replay would ask again
            self._transcript.finish_message([Text("")], model=response.model_name)
        return ChatMessage("")

    def pause(self, pending: DeferredToolRequests) -> ChatMessage[Any]:
        """End a turn with unfinished calls. It waits for a person, or returns the client's calls to the client."""
        if pending.approvals or any(part.tool_name not in self._client_tools for part in pending.calls):
            raise Suspended
        text = next(message.text for message in reversed(self._transcript.own_messages) if message.calls)
        calls = tuple(replace(self._executor[part], native=None) for part in pending.calls)
        return ChatMessage(text, stop_reason="client_calls", client_calls=calls)
