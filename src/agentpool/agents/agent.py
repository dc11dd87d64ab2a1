"""The native agent: a pydantic-ai agent that keeps no state of its own and reads its history from the session."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any, cast

import pydantic_ai
from pydantic import TypeAdapter
from pydantic_ai import (
    DeferredToolRequests,
    NativeOutput,
    PromptedOutput,
    RunContext,
    StructuredDict,
    Tool,
    ToolDefinition,
    ToolOutput,
)
from pydantic_ai.agent import AgentRetries, AgentRun, EndStrategy
from pydantic_ai.capabilities import AbstractCapability, WrapperCapability
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset
from pydantic_ai.usage import RunUsage, UsageLimits
from pydantic_graph import End

from agentpool.agents.builtins.user_memory import has_user_memory, load_memories, memory_message
from agentpool.agents.capabilities import ConfirmAllCapability, MemoryCapability, ToolCallCapability
from agentpool.agents.memory import ConversationMemory, estimate_input_tokens, history_window
from agentpool.agents.prompts import CallerPrompts, choose_prompt_version
from agentpool.agents.response_recorder import STOP_REASONS, ResponseRecorder
from agentpool.agents.tool_executor import ToolExecutor
from agentpool.errors import InvalidRequest, RunError
from agentpool.manifest.approvals import ApprovalRules
from agentpool.manifest.nodes import MemoryConfig
from agentpool.messages import ChatMessage, Reply, Usage
from agentpool.models.lowlevel.steps import SoleCapability, StepRunner
from agentpool.models.message_conversion import prompt_part
from agentpool.models.request_recorder import current_recorder
from agentpool.models.resilience import RequestAttempts
from agentpool.models.variants import leaf_models
from agentpool.nodes.node import AnyNode, MessageNode, TOut, Turn, with_parts
from agentpool.nodes.settings import PromptVersion, PromptVersions
from agentpool.nodes.transcript import Transcript
from agentpool.requests import RunOptions, RunRequest
from agentpool.tools.catalogue import hide_behind_search
from agentpool.tools.policy import label_all_asking
from agentpool.tools.resources import CombinedResources, ResourceSource


class Agent(MessageNode[Any, TOut]):
    """A node that answers with a language model, and runs the tools that the model calls."""

    kind = "native"

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        system_prompt: str = "",
        prompt_versions: PromptVersions | None = None,
        caller_prompts: CallerPrompts | None = None,
        tools: Sequence[Tool[Any] | Callable[..., Any]] = (),
        toolsets: Sequence[AbstractToolset[Any]] = (),
        capabilities: Sequence[AbstractCapability[Any]] = (),
        resources: Sequence[ResourceSource] = (),
        output_type: type[TOut] = str,
        output_tool: ToolOutput[Any] | None = None,
        delegates: Sequence[str] = (),
        search_above: int | None = None,
        memory: MemoryConfig | None = None,
        usage_limits: UsageLimits | None = None,
        retries: AgentRetries | None = None,
        end_strategy: EndStrategy = "early",
        confirm_extra_tools: bool = False,
        approval: Sequence[ApprovalRules] = (),
        description: str | None = None,
        display_name: str | None = None,
    ) -> None:
        """Create an agent.

        Args:
            caller_prompts: Fills the placeholders in the system prompt and its versions.
            output_tool: Names and describes the tool through which the model returns an `output_type`.
            delegates: The nodes that its tools may hand work to. `"*"` means all that the caller may use.
            search_above: With more tools than this, the model finds tools by search.
            confirm_extra_tools: Whether the tools of a caller's connection, such as an editor's, and the tools of
                `capabilities` need approval.
            approval: Lists of rules that the calls of all its tools must pass.
        """
        super().__init__(name, description=description, display_name=display_name)
        self.model = model
        self.system_prompt = system_prompt
        self.prompt_versions = prompt_versions or PromptVersions()
        self.tools = cast(list[Tool[Any]], [tool if isinstance(tool, Tool) else Tool(tool) for tool in tools])
        self.caller_prompts = caller_prompts or CallerPrompts()
        self.resources = CombinedResources(resources)
        self.delegates = delegates
        self.toolsets = toolsets
        self.capabilities = capabilities
        self.usage_limits = usage_limits
        self.approval = approval
        self._output = None if output_type is str else TypeAdapter(output_type)
        self._memory = memory
        self._has_user_memory = has_user_memory(self.tools)
        self.agentpool_window = history_window(memory)
        self._confirm_extra_tools = confirm_extra_tools
        gates = [ConfirmAllCapability(frozenset(tool.name for tool in self.tools))] if confirm_extra_tools else []
        combined = [ToolCallCapability(), *gates, *capabilities, MemoryCapability()]
        offered, toolsets = hide_behind_search(self.tools, toolsets, search_above)
        self._offered_tools = offered
        self._agent: pydantic_ai.Agent[ToolExecutor, Any] = pydantic_ai.Agent(
            model,
            name=name,
            deps_type=ToolExecutor,
            output_type=[output_tool or output_type, DeferredToolRequests],
            tools=offered,
            toolsets=toolsets,
            retries=retries,
            end_strategy=end_strategy,
            capabilities=combined if capabilities else [_DefaultCapability()],
        )

    @cached_property
    def output_schema(self) -> dict[str, Any] | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().output_schema or (self._output and self._output.json_schema(mode="serialization"))

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        return self._agent

    def restore(self, reply: Reply) -> ChatMessage[TOut]:
        if self._output is None or self.contract.response or reply.client_calls:
            return super().restore(reply)
        return replace(reply, content=self._output.validate_json(json.dumps(reply.content)))

    def estimate_tokens(self, request: RunRequest) -> int:
        """The size of the first model request. Toolsets are left out, since listing them may need a server."""
        versions = self.prompt_versions or PromptVersions()
        version = versions.by_name.get(request.options.prompt_version or versions.default) or PromptVersion()
        tools = [] if request.auxiliary else [tool.tool_def for tool in self._offered_tools if not tool.defer_loading]
        return estimate_input_tokens(request, version.prompt or self.system_prompt, tools)

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        transcript, options = turn.transcript, self._restrict_options(turn.options)
        if transcript.has_answered and transcript.messages[-1].role != "user":  # a crash came after the answer
            text = transcript.own_messages[-1].text
            content = _parse_output(text) if self._is_structured(options) else text
            return ChatMessage(content, stop_reason=turn.recall("stop") or "finished")
        turn.run.host.check_model(turn.run.caller, options.model)
        version = await choose_prompt_version(self.prompt_versions, turn) if self.prompt_versions else PromptVersion()
        options = replace(options, model=options.model or version.model) if version.model else options
        model = await turn.run.host.models.get(options.model) if options.model else self.model
        executor = ToolExecutor(turn, self.delegates, self.tools, self.approval)
        if self._has_user_memory:
            executor.user_memories = await load_memories(turn)
            executor.preface = memory_message(executor.user_memories)
        prompt = await self.caller_prompts.fill(version.prompt or self.system_prompt, turn.run.caller)
        options = replace(options, instructions="\n\n".join(filter(None, [prompt, options.instructions])) or None)
        memory = ConversationMemory(turn, self._memory, model)
        self._describe_requests(turn, version)
        while True:
            try:
                reply = await self._run_steps(executor, memory, model, options, version)
            except Exception as error:
                if not _prepare_retry(error, executor, memory, model):
                    if executor.in_model_request and memory.refusal and memory.refusal is not error:
                        raise memory.refusal from error  # the refusal of the unreduced request explains more
                    raise
                transcript.retract()
            else:  # a member answers what was sent while it worked; for the run's own node, a follow-up turn does
                if not (turn.parent and not reply.client_calls and await turn.take_steering()):
                    return reply

    def _describe_requests(self, turn: Turn, version: PromptVersion) -> None:
        """Tell the recorder the prompt's version, and whether the prompt and tools are the same for all users."""
        if recorder := current_recorder.get():
            versions = self.prompt_versions or PromptVersions()
            recorder.prompt_version = next((name for name, known in versions.by_name.items() if known is version), None)
            recorder.shared_prompt = None if versions.is_stored else version.prompt or self.system_prompt
            from_client = turn.run.toolsets or turn.options.client_tools or turn.options.output_schema
            recorder.shares_tools = not (self.capabilities or from_client or versions.is_stored)

    async def _run_steps(
        self,
        executor: ToolExecutor,
        memory: ConversationMemory,
        model: Model,
        options: RunOptions,
        version: PromptVersion,
    ) -> ChatMessage[Any]:
        """Alternate between model requests and tool calls, from the end of the transcript to an answer or a pause."""
        turn, transcript, structured = executor.turn, executor.turn.transcript, self._is_structured(options)
        resumed = executor.resume()  # a stored response whose calls have yet to finish
        executor.in_model_request = False
        async with self._start_run(
            executor,
            memory,
            message_history=memory.history(resumed),
            capabilities=turn.run.host.observer.capabilities(),
            model=model if options.model else None,
            instructions=options.instructions,
            output_type=self._client_output_type(model, options),
            model_settings=_model_settings(turn, model, options, version),
            toolsets=[*map(self._connection_toolset, turn.run.toolsets), *_client_toolsets(options)],
            usage_limits=self.usage_limits,
            usage=_usage_so_far(transcript),
            infer_name=False,
        ) as run:
            recorder = ResponseRecorder(executor, options, run.ctx.deps.usage_limits, structured=structured)
            steps = StepRunner(run, recorder.tap, recorder.record_event)
            node = run.next_node
            while not isinstance(node, End):
                if self._agent.is_model_request_node(node):
                    if turn.journal.handoff:
                        return ChatMessage("")
                    if steering := await turn.take_steering():
                        node.request.parts = [*node.request.parts, *map(prompt_part, steering)]
                    resumed, executor.in_model_request = None, True
                elif self._agent.is_call_tools_node(node) and resumed is None:
                    response = node.model_response
                    executor.attempts = RequestAttempts()
                    recorder.record_response(response)
                    # pydantic-ai raises a filtered response's error in the next step, but it is this request's.
                    executor.in_model_request = response.finish_reason == "content_filter" and not response.tool_calls
                    if not executor.in_model_request:
                        memory.record_omissions()
                    if not structured and _ends_without_text(response, transcript):
                        return recorder.finish_empty(response)
                    if not structured and (text := steps.plain_answer(response)):
                        return ChatMessage(text)
                node = await steps.run(node)
        assert run.result is not None
        if isinstance(output := run.result.output, DeferredToolRequests):
            return recorder.pause(output)
        return ChatMessage(output, stop_reason=STOP_REASONS.get(run.result.response.finish_reason, "finished"))

    def _start_run(
        self, executor: ToolExecutor, memory: ConversationMemory, /, **options: Any
    ) -> AbstractAsyncContextManager[AgentRun[Any, Any]]:
        """Start a pydantic-ai run. A subclass overrides this to run another pydantic-ai agent in the same loop."""
        executor.memory = memory
        return self._agent.iter(deps=executor, **options)

    def _is_structured(self, options: RunOptions) -> bool:
        return self._output is not None or options.output_schema is not None

    def _connection_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Hide a connection's tools whose names the agent has, as when an editor names one of its MCP servers."""

        async def without_clashes(ctx: RunContext[Any], offered: list[ToolDefinition]) -> list[ToolDefinition]:
            taken = {tool.name for tool in self.tools}
            for own in self.toolsets:
                taken.update(await own.get_tools(ctx))
            return [tool for tool in offered if tool.name not in taken]

        toolset = toolset.prepared(without_clashes)
        return label_all_asking(toolset) if self._confirm_extra_tools else toolset

    def _restrict_options(self, options: RunOptions) -> RunOptions:
        """Drop the client's tools whose names the agent has, so that a client cannot replace an agent's tool."""
        taken = {tool.name for tool in self.tools}
        if not any(tool.name in taken for tool in options.client_tools):
            return options
        return replace(options, client_tools=tuple(tool for tool in options.client_tools if tool.name not in taken))

    def _client_output_type(self, model: Model, options: RunOptions) -> Any:
        """The output type for a schema that the client sent. None if it sent none, or the agent has its own."""
        if self._output is not None or options.output_schema is None:
            return None
        try:
            shape = StructuredDict(options.output_schema, validate=True)
        except pydantic_ai.UserError as error:
            raise RunError(f"The schema for the answer cannot be used: {error}", "invalid_input") from error
        if not options.output_schema.get("properties"):  # few providers can enforce a schema that allows any object
            return [PromptedOutput(shape), DeferredToolRequests]
        profile: Any = getattr(model, "profile", {})  # a fallback model has no profile
        return [NativeOutput(shape) if profile.get("supports_json_schema_output") else shape, DeferredToolRequests]


@dataclass
class _DefaultCapability(ToolCallCapability, MemoryCapability, SoleCapability):
    """Every capability that an agent needs, as one. Used for an agent that has no capabilities of its own."""


def _prepare_retry(error: Exception, executor: ToolExecutor, memory: ConversationMemory, model: Model) -> bool:
    """Whether to repeat a failed model request: as it was if its stream broke, or with less if it was refused."""
    if executor.attempts.may_restart(error, model):
        return True
    if executor.in_model_request and memory.omit_more(error):
        executor.attempts = RequestAttempts()
        return True
    return False


def _ends_without_text(response: ModelResponse, transcript: Transcript) -> bool:
    """Whether the model sent only files, or nothing after a tool ran. If asked again, it might repeat its work."""
    if response.text or response.tool_calls or response.finish_reason not in ("stop", None):
        return False
    if response.files:
        return True
    earlier = dropwhile(lambda message: message.role == "assistant" and not message.calls, transcript.messages[::-1])
    results = [result for message in takewhile(lambda m: m.role == "tool", earlier) for result in message.results]
    return any(result.outcome != "failed" for result in results)


def _model_settings(turn: Turn, model: Model, options: RunOptions, version: PromptVersion) -> Any:
    """The run's model settings. Tools that the client requires are forced only in the turn's first request."""
    fixed = {name for leaf in leaf_models(model) for name in leaf.settings or ()}  # a client cannot change these
    requested = {name: value for name, value in options.settings.items() if name not in fixed}
    settings = cast(ModelSettings, {**requested, **version.settings})
    if not options.required_tools:
        return settings or None

    def for_step(ctx: RunContext[ToolExecutor]) -> ModelSettings:
        return settings if turn.transcript.own_messages else {**settings, "tool_choice": list(options.required_tools)}

    return for_step


def _parse_output(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # an output whose JSON form is a string is stored without quotes
        return text


def _client_toolsets(options: RunOptions) -> list[AbstractToolset[Any]]:
    definitions = [
        ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
        for tool in options.client_tools
    ]
    return [ExternalToolset(definitions)] if definitions else []


def _usage_so_far(transcript: Transcript) -> RunUsage:
    """What the turn used before it paused, so that usage limits apply to the whole turn."""
    own = transcript.own_messages
    usage = sum((message.usage for message in own if message.usage), Usage())
    answered = [message for message in own if message.role == "assistant"][:-1]
    return RunUsage(
        requests=usage.requests,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        tool_calls=sum(len(message.calls) for message in answered),
        cost=None if usage.cost is None else Decimal(str(usage.cost)),
    )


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
            caller_prompts=source.caller_prompts,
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
