"""The native agent: a pydantic-ai agent whose whole memory is the session's transcript."""

from __future__ import annotations

import json
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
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
    ToolOutput,
)
from pydantic_ai._utils import raise_if_cancelling
from pydantic_ai.agent import AgentRetries, AgentRun, EndStrategy
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset
from pydantic_ai.usage import RunUsage, UsageLimits
from pydantic_graph import End, GraphRunContext

from agentpool.agents.memory import ConversationMemory
from agentpool.agents.response_recorder import STOP_REASONS, ResponseRecorder
from agentpool.agents.sole_capability import SoleCapability
from agentpool.agents.tool_executor import GateAll, MemoryCapability, ToolCallCapability, ToolExecutor
from agentpool.errors import RunError
from agentpool.manifest.nodes import MemoryConfig
from agentpool.messages import ChatMessage, Reply, Text, Usage
from agentpool.models.relay import RelayedModel
from agentpool.models.resilience import RequestAttempts, ResilientModel
from agentpool.nodes.node import MessageNode, TOut, Turn
from agentpool.nodes.prompt_versions import PROMPT_VERSION_KEY, PromptVersion, PromptVersions
from agentpool.nodes.transcript import Transcript
from agentpool.requests import RunOptions
from agentpool.tools.resources import CombinedResources, ResourceSource
from agentpool.tools.tool_search import searchable


class Agent(MessageNode[Any, TOut]):
    kind = "native"

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        system_prompt: str = "",
        prompt_versions: PromptVersions | None = None,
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
        gate_lent_tools: bool = False,
        description: str | None = None,
        display_name: str | None = None,
    ) -> None:
        """`delegates` names the nodes that its tools may hand work to; `"*"` stands for all that the caller may use.

        With more tools than `search_above`, the model finds them by search.
        `output_tool` names and describes the tool through which the model gives an `output_type`.
        `gate_lent_tools` asks for approval of the tools that a caller's connection lends, such as an editor's,
        and of those that `capabilities` bring.
        """
        super().__init__(name, description=description, display_name=display_name)
        self.model = model
        self.system_prompt = system_prompt
        self.prompt_versions = prompt_versions or PromptVersions()
        self.tools = cast(list[Tool[Any]], [tool if isinstance(tool, Tool) else Tool(tool) for tool in tools])
        self.resources = CombinedResources(resources)
        self.delegates = delegates
        self._output = None if output_type is str else TypeAdapter(output_type)
        self.toolsets = toolsets
        self.capabilities = capabilities
        self._memory = memory
        self._usage_limits = usage_limits
        self._gate_lent_tools = gate_lent_tools
        self._is_plain = not capabilities
        # Capabilities may watch the stream, and limits on tokens are checked along it.
        self._may_relay = self._is_plain and not (usage_limits and usage_limits.has_token_limits())
        gates = [GateAll(frozenset(tool.name for tool in self.tools))] if gate_lent_tools and capabilities else []
        ours = [ToolCallCapability(), *gates, *capabilities, MemoryCapability()] if capabilities else [SoleCapability()]
        offered, toolsets = searchable(self.tools, toolsets, search_above)
        self._agent: pydantic_ai.Agent[ToolExecutor, Any] = pydantic_ai.Agent(
            model,
            name=name,
            deps_type=ToolExecutor,
            output_type=[output_tool or output_type, DeferredToolRequests],
            tools=offered,
            toolsets=toolsets,
            retries=retries,
            end_strategy=end_strategy,
            capabilities=ours,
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

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        transcript, options = turn.transcript, self._usable(turn.options)
        structured = self._output is not None or options.output_schema is not None
        if transcript.answered:  # a crash came between the answer and the run's ending
            text = transcript.own[-1].text
            return ChatMessage(_parsed(text) if structured else text, stop_reason=turn.recall("stop") or "finished")
        turn.run.host.check_model(turn.run.caller, options.model)
        version = await _prompt_version(self.prompt_versions, turn) if self.prompt_versions else PromptVersion()
        options = replace(options, model=options.model or version.model) if version.model else options
        model = await turn.run.host.models.get(options.model) if options.model else self.model
        calls = ToolExecutor(turn, self.delegates, self.tools)
        memory = ConversationMemory(turn, self._memory, model)
        while True:
            try:
                return await self._converse(calls, memory, model, options, version, structured=structured)
            except Exception as error:
                if not calls.attempts.may_restart(error, model):
                    if not (calls.is_asking and memory.leave_out_more(error)):
                        if calls.is_asking and memory.refusal and memory.refusal is not error:
                            raise memory.refusal from error
                        raise
                    calls.attempts = RequestAttempts()
                transcript.retract()

    async def _converse(
        self,
        calls: ToolExecutor,
        memory: ConversationMemory,
        model: Model,
        options: RunOptions,
        version: PromptVersion,
        *,
        structured: bool,
    ) -> ChatMessage[Any]:
        turn, transcript = calls.turn, calls.turn.transcript
        unfinished = calls.resume()
        calls.is_asking = False
        scribe = ResponseRecorder(turn, calls, options, structured=structured)
        observers = turn.run.host.observer.capabilities()
        relay = None
        if isinstance(model, ResilientModel) and self._may_relay and not observers:
            relay = RelayedModel(model, lambda: calls.attempts, scribe.tap)
        async with self._start(
            calls,
            memory,
            message_history=memory.history(unfinished),
            capabilities=observers,
            model=relay or (model if options.model else None),
            instructions="\n\n".join(filter(None, [version.prompt or self.system_prompt, options.instructions]))
            or None,
            output_type=self._output_type(model, options),
            model_settings=self._settings(turn, model, options, version),
            toolsets=[*map(self._lent, turn.run.toolsets), *_client_toolsets(options)],
            usage_limits=self._usage_limits,
            usage=_spent(transcript),
            infer_name=False,
        ) as run:
            node, graph = run.next_node, run.ctx
            calls.graph = weakref.proxy(graph)
            while not isinstance(node, End):
                if self._agent.is_model_request_node(node):
                    unfinished, calls.is_asking = None, True
                    if not relay:
                        await scribe.follow(node)
                elif self._agent.is_call_tools_node(node):
                    if unfinished is None:
                        calls.attempts = RequestAttempts()
                        response = node.model_response
                        scribe.write_response(response)
                        calls.is_asking = response.finish_reason == "content_filter" and not response.tool_calls
                        if not calls.is_asking:
                            memory.record()
                        if not structured and _ends_in_silence(response, transcript):
                            if transcript.messages[-1].role != "assistant":  # marks the turn as answered
                                transcript.finish_message([Text("")], model=response.model_name)
                            return ChatMessage("")
                    await scribe.follow(node)
                node = await self._step(run, graph, node)
                raise_if_cancelling()  # the step may have swallowed it
        assert run.result is not None
        if isinstance(output := run.result.output, DeferredToolRequests):
            return scribe.pause(output)
        return ChatMessage(output, stop_reason=STOP_REASONS.get(run.result.response.finish_reason, "finished"))

    def _step(self, run: AgentRun[Any, Any], graph: GraphRunContext[Any, Any], node: Any) -> Awaitable[Any]:
        """Between two steps, pydantic-ai calls capabilities' hooks and sees to what tools have left for it."""
        if self._is_plain and not self._agent.is_call_tools_node(node):
            return node.run(graph)
        return run.next(node)

    def _start(
        self, calls: ToolExecutor, memory: ConversationMemory, **options: Any
    ) -> AbstractAsyncContextManager[AgentRun[Any, Any]]:
        calls.memory = memory
        return self._agent.iter(deps=calls, **options)

    def _lent(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """A lent tool gives way to one of the agent's, as when an editor names an MCP server of the manifest's too."""

        async def unrivalled(
            ctx: pydantic_ai.RunContext[Any], offered: list[pydantic_ai.ToolDefinition]
        ) -> list[pydantic_ai.ToolDefinition]:
            taken = {tool.name for tool in self.tools}
            for own in self.toolsets:
                taken.update(await own.get_tools(ctx))
            return [tool for tool in offered if tool.name not in taken]

        toolset = toolset.prepared(unrivalled)
        return toolset.approval_required() if self._gate_lent_tools else toolset

    def _usable(self, options: RunOptions) -> RunOptions:
        """A client's tool cannot take the place of one of the agent's."""
        taken = {tool.name for tool in self.tools}
        if not any(tool.name in taken for tool in options.client_tools):
            return options
        return replace(options, client_tools=tuple(tool for tool in options.client_tools if tool.name not in taken))

    def _output_type(self, model: Model, options: RunOptions) -> Any:
        if self._output is not None or options.output_schema is None:
            return None
        try:
            shape = StructuredDict(options.output_schema, validate=True)
        except pydantic_ai.UserError as error:
            raise RunError(f"The schema for the answer cannot be used: {error}", "invalid_input") from error
        if not options.output_schema.get("properties"):  # any object will do, which few providers can enforce
            return [PromptedOutput(shape), DeferredToolRequests]
        profile: Any = getattr(model, "profile", {})  # a fallback model has none
        return [NativeOutput(shape) if profile.get("supports_json_schema_output") else shape, DeferredToolRequests]

    def _settings(self, turn: Turn, model: Model, options: RunOptions, version: PromptVersion) -> Any:
        fixed = _fixed_settings(model)
        asked = {name: value for name, value in options.settings.items() if name not in fixed}
        settings = cast(ModelSettings, {**asked, **version.settings})
        if not options.required_tools:
            return settings or None

        def for_step(ctx: RunContext[ToolExecutor]) -> ModelSettings:
            return settings if turn.transcript.own else {**settings, "tool_choice": list(options.required_tools)}

        return for_step


def _ends_in_silence(response: ModelResponse, transcript: Transcript) -> bool:
    """Whether the model has nothing to add to a tool's result. Asked again, it might repeat the call."""
    if response.text or response.tool_calls or response.finish_reason not in ("stop", None):
        return False
    earlier = dropwhile(lambda message: message.role == "assistant" and not message.calls, transcript.messages[::-1])
    results = [result for message in takewhile(lambda m: m.role == "tool", earlier) for result in message.results]
    return any(result.outcome != "failed" for result in results)


def _fixed_settings(model: Model) -> set[str]:
    """The settings that the manifest gives, which a client cannot change. A fallback has those of all its models."""
    if isinstance(model, FallbackModel):
        return {name for member in model.models for name in _fixed_settings(member)}
    return set(model.settings or ())


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # an output type whose JSON form is a string is said without quotes
        return text


def _client_toolsets(options: RunOptions) -> list[AbstractToolset[Any]]:
    definitions = [
        pydantic_ai.ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
        for tool in options.client_tools
    ]
    return [ExternalToolset(definitions)] if definitions else []


def _spent(transcript: Transcript) -> RunUsage:
    """What the turn used before it paused, so that a limit holds for the whole of it."""
    own = transcript.own
    usage = sum((message.usage for message in own if message.usage), Usage())
    answered = [message for message in own if message.role == "assistant"][:-1]
    return RunUsage(
        requests=usage.requests,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        tool_calls=sum(len(message.calls) for message in answered),
        cost=None if usage.cost is None else Decimal(str(usage.cost)),
    )


async def _prompt_version(versions: PromptVersions, turn: Turn) -> PromptVersion:
    """The run's version for the node that was asked. A member or subagent draws its own."""
    run, node, storage = turn.run.log.run, turn.node.name, turn.run.host.storage
    if run.prompt_version and (turn.session_id, node) == (run.session_id, run.node):
        name = run.prompt_version
    elif len(versions.by_name) == 1:
        name = versions.default
    elif (name := turn.recall(PROMPT_VERSION_KEY)) is None:
        name = await storage.write(versions.choose, run.session_id, node) if versions.split else versions.default
        turn.remember(PROMPT_VERSION_KEY, name)
    if name not in versions.by_name:
        raise RunError(f"The prompt version {name} of {node} is gone, so this run cannot go on.", "misconfigured")
    return versions.by_name[name]
