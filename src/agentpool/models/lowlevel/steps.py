"""Advances a pydantic-ai run step by step, and reports what each step streams.

pydantic-ai starts a task for each step, copies its context for each hook of each capability, and passes each event
through about ten generators and locks. All of that serves capabilities, so it is skipped for an agent that has none.
Callers see the same events either way.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import AgentRun, CallToolsNode, ModelRequestNode, RunContext
from pydantic_ai import messages as ai
from pydantic_ai._utils import raise_if_cancelling
from pydantic_ai.capabilities import AbstractCapability, AgentNode, NodeResult, ToolSearch, WrapNodeRunHandler
from pydantic_ai.capabilities._pending_messages import PendingMessageDrainCapability
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from agentpool.models.lowlevel.stream_tap import StreamTap
from agentpool.models.lowlevel.wrappers import LightWrapperModel

_current_graph: ContextVar[Any] = ContextVar("current_graph")


class StepRunner:
    """Runs the steps of one run. Text and reasoning go to `tap`, and other events to `on_event`."""

    def __init__(
        self, run: AgentRun[Any, Any], tap: StreamTap, on_event: Callable[[ai.AgentStreamEvent], None]
    ) -> None:
        self._run, self._graph = run, run.ctx
        self._tap = tap
        self._on_event = on_event
        deps, capabilities = self._graph.deps, list[AbstractCapability[Any]]()
        deps.root_capability.apply(capabilities.append)
        self._runs_inline = any(isinstance(capability, SoleCapability) for capability in capabilities)
        # Tracing and limits on tokens need pydantic-ai's own stream.
        may_relay = self._runs_inline and len(capabilities) == 1 and not deps.usage_limits.has_token_limits()
        if may_relay and isinstance(deps.model, RelayableModel):
            deps.model = _RelayModel(deps.model, tap, deps.user_deps)
        self._relays = isinstance(deps.model, _RelayModel)
        self._has_run_tools = False

    def plain_answer(self, response: ai.ModelResponse) -> str | None:
        """The response's text, if the next step could do nothing but end the run with it. That step is not needed then.

        A tool may have left work or messages for the end of the run, and the cost limit is checked there.
        """
        if not self._relays or self._has_run_tools or self._run.pending_messages:
            return None
        if self._graph.deps.usage_limits.cost_limit is not None or response.finish_reason != "stop":
            return None
        match [part for part in response.parts if not isinstance(part, ai.ThinkingPart)]:
            case [ai.TextPart(content=text)] if text.strip() and response.state == "complete":
                return text
            case _:
                return None

    async def run(self, node: AgentNode[Any]) -> NodeResult[Any]:
        """Run one step and return the next."""
        calls_tools = isinstance(node, CallToolsNode)
        self._has_run_tools |= calls_tools
        if calls_tools or (isinstance(node, ModelRequestNode) and not self._relays):
            await self._stream(node)
        # After tools, `next` is needed to deliver the messages that they enqueued.
        token = _current_graph.set(self._graph)
        try:
            step: Any = node.run(self._graph) if self._runs_inline and not calls_tools else self._run.next(node)
            following: NodeResult[Any] = await step
        finally:
            _current_graph.reset(token)
        raise_if_cancelling()  # the step may have swallowed a cancellation
        return following

    async def _stream(self, node: Any) -> None:
        root = self._graph.deps.root_capability
        is_watched = root.has_wrap_run_event_stream or root.has_on_event  # such a capability must see every token
        stream = node.stream(self._graph)
        with self._tap.step(tapped=isinstance(node, ModelRequestNode) and not is_watched):
            async with stream as events:
                async for event in events:
                    if isinstance(event, ai.PartStartEvent | ai.PartDeltaEvent):
                        self._tap.on_parsed(event)
                    else:
                        self._on_event(event)


@dataclass
class SoleCapability(ToolSearch[Any], PendingMessageDrainCapability):
    """A base for an agent's only capability, which lets `StepRunner` skip pydantic-ai's per-step work.

    It includes the two capabilities that pydantic-ai would otherwise add, so that each hook is called once. A subclass
    must not define hooks for steps or for the event stream.
    """

    def get_ordering(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Unlike its bases it is not outermost: tracing must see a tool's error only after redaction."""

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        request_context = await super().before_model_request(ctx, request_context)
        return await PendingMessageDrainCapability.before_model_request(self, ctx, request_context)

    async def wrap_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], handler: WrapNodeRunHandler[Any]
    ) -> NodeResult[Any]:
        """Run the step in this task. `handler` would start a new one."""
        step: Any = node.run(_current_graph.get())
        return await step


class RelayableModel(LightWrapperModel):
    """A model that can read its own stream, which lets `StepRunner` skip pydantic-ai's."""

    @abstractmethod
    async def relay(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        deps: object,
        on_event: Callable[[ai.ModelResponseStreamEvent], None],
    ) -> ai.ModelResponse:
        """Stream a response to `on_event`, and return it once it is finished. `deps` are those of the run."""


class _RelayModel(LightWrapperModel):
    """Answers a plain request by streaming the response to the tap, and returns only the finished response."""

    def __init__(self, wrapped: RelayableModel, tap: StreamTap, deps: object) -> None:
        super().__init__(wrapped)
        self._relay = wrapped.relay
        self._tap = tap
        self._deps = deps

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        with self._tap.step(tapped=True):
            return await self._relay(messages, model_settings, model_request_parameters, self._deps, self._on_event)

    def _on_event(self, event: ai.ModelResponseStreamEvent) -> None:
        if isinstance(event, (ai.PartStartEvent, ai.PartDeltaEvent)):
            self._tap.on_parsed(event)
