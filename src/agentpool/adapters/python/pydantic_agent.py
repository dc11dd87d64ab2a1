"""The user's own pydantic-ai agent, run by the same loop as a native agent."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from pydantic import PydanticUserError
from pydantic_ai import AgentRun, DeferredToolRequests, DeferredToolResults, FunctionToolset, RunContext, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.models import infer_model

from agentpool.adapters.turns import user_code_error
from agentpool.agents.agent import Agent
from agentpool.agents.capabilities import ToolCallCapability
from agentpool.agents.memory import ConversationMemory
from agentpool.agents.tool_executor import ToolExecutor
from agentpool.errors import AgentPoolError, InvalidRequest
from agentpool.manifest.root import SYSTEM_PROMPT
from agentpool.messages import ChatMessage
from agentpool.models import describe_failure
from agentpool.models.lowlevel import types_from_output_spec
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.contexts import AgentContext
from agentpool.nodes.node import Turn
from agentpool.nodes.turn import Suspended
from agentpool.requests import RunOptions
from agentpool.store.journal import JournalKey


class PydanticAgent(Agent[Any]):
    """Runs a pydantic-ai agent with the pool's history, approvals and replay."""

    kind = "python"

    def __init__(self, name: str, agent: AbstractAgent[Any, Any], agent_folder: AgentFolder) -> None:
        """Raises `InvalidRequest` if the agent has no usable model, or an output type that cannot be stored."""
        if agent.model is None:
            raise InvalidRequest(f"The pydantic-ai agent {name} has no model. Give it one.")
        declared: Sequence[Any] = types_from_output_spec(agent.output_type)
        output_types: list[Any] = [cls for cls in declared if cls is not DeferredToolRequests]
        try:
            super().__init__(
                name,
                model=infer_model(agent.model),
                system_prompt=agent_folder.prompts.get(SYSTEM_PROMPT, ""),
                output_type=reduce(lambda union, cls: union | cls, output_types),
                description=agent.description,
            )
        except (UserError, PydanticUserError) as error:
            raise InvalidRequest(f"The pydantic-ai agent {name} cannot be used: {error}") from error
        toolsets = [toolset for toolset in agent.toolsets if isinstance(toolset, FunctionToolset)]
        self.tools = [tool for toolset in toolsets for tool in toolset.tools.values()]
        self._wrapped = agent
        self._config = agent_folder.config

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        return self._wrapped

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        try:
            return await super().process(turn)
        except (Suspended, AgentPoolError):
            raise
        except Exception as error:
            if isinstance(error, UserError) and any(
                JournalKey.parse(k).is_within(turn.path) for k in turn.run.interrupts
            ):
                raise Suspended from None  # a running tool paused, and the output types lack `DeferredToolRequests`
            if describe_failure(error):
                raise
            raise user_code_error(self.name, error) from error  # from the agent's instructions, validators or hooks

    def _start_run(
        self, executor: ToolExecutor, memory: ConversationMemory, /, **options: Any
    ) -> AbstractAsyncContextManager[AgentRun[Any, Any]]:
        takes_context = self._wrapped.deps_type is AgentContext
        deps = executor if takes_context else getattr(self._config, "deps", executor.shared_deps)
        # pydantic-ai adds system prompts only to an empty history, and this history always holds the prompt.
        capabilities = [_BoundToolCalls(executor), *options.pop("capabilities"), memory, ReinjectSystemPrompt()]
        return self._wrapped.iter(deps=deps, capabilities=capabilities, **options)

    def _restrict_options(self, options: RunOptions) -> RunOptions:
        """Drop the client's tools. Calling them needs an extra output type, and the agent's author chose those."""
        return replace(options, client_tools=(), required_tools=())


@dataclass
class _BoundToolCalls(ToolCallCapability):
    """For an agent whose `deps` are not the executor, and whose output types may lack `DeferredToolRequests`."""

    executor: ToolExecutor

    def executor_for(self, ctx: RunContext[Any]) -> ToolExecutor:
        return self.executor

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        results = await super().handle_deferred_tool_calls(ctx, requests=requests)
        if len(results.approvals if results else ()) < len(requests.approvals):
            raise Suspended
        return results
