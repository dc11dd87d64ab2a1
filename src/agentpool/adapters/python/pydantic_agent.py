"""The user's own pydantic-ai agent, run by the same loop as a native one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from pydantic import PydanticUserError
from pydantic_ai import AgentRun, DeferredToolRequests, DeferredToolResults, FunctionToolset, RunContext, UserError
from pydantic_ai._output import types_from_output_spec
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.models import infer_model

from agentpool.adapters.turns import user_code_error
from agentpool.agents.agent import Agent
from agentpool.agents.memory import ConversationMemory
from agentpool.agents.tool_executor import ToolCallCapability, ToolExecutor
from agentpool.errors import AgentPoolError, InvalidRequest
from agentpool.manifest.discovery import SYSTEM_PROMPT
from agentpool.messages import ChatMessage
from agentpool.models import describe_failure
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.contexts import AgentContext
from agentpool.nodes.node import Suspended, Turn
from agentpool.requests import RunOptions


class PydanticAgent(Agent[Any]):
    kind = "python"

    def __init__(self, name: str, agent: AbstractAgent[Any, Any], agent_folder: AgentFolder) -> None:
        """Raises `InvalidRequest` if the agent has no usable model, or an output that cannot be stored."""
        if agent.model is None:
            raise InvalidRequest(f"The pydantic-ai agent {name} has no model. Give it one.")
        kinds: Sequence[Any] = types_from_output_spec(agent.output_type)
        outputs: list[Any] = [kind for kind in kinds if kind is not DeferredToolRequests]
        try:
            super().__init__(
                name,
                model=infer_model(agent.model),
                system_prompt=agent_folder.prompts.get(SYSTEM_PROMPT, ""),
                output_type=reduce(lambda union, kind: union | kind, outputs),
                description=agent.description,
            )
        except (UserError, PydanticUserError) as error:
            raise InvalidRequest(f"The pydantic-ai agent {name} cannot be used: {error}") from error
        functions = [toolset for toolset in agent.toolsets if isinstance(toolset, FunctionToolset)]
        self.tools = [tool for toolset in functions for tool in toolset.tools.values()]
        self._own = agent
        self._is_plain = self._may_relay = False
        self._config = agent_folder.config

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        return self._own

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        try:
            return await super().process(turn)
        except (Suspended, AgentPoolError):
            raise
        except Exception as error:
            if describe_failure(error):
                raise
            raise user_code_error(self.name, error) from error  # from its instructions, validators or hooks

    def _start(
        self, calls: ToolExecutor, memory: ConversationMemory, **options: Any
    ) -> AbstractAsyncContextManager[AgentRun[Any, Any]]:
        deps = calls if self._own.deps_type is AgentContext else getattr(self._config, "deps", calls.shared_deps)
        # pydantic-ai adds system prompts only to an empty history, and ours always holds the prompt.
        capabilities = [_Rules(calls), *options.pop("capabilities"), memory, ReinjectSystemPrompt()]
        return self._own.iter(deps=deps, capabilities=capabilities, **options)

    def _usable(self, options: RunOptions) -> RunOptions:
        """Handing a call to the client takes an output type, and this agent's are its author's to choose."""
        return replace(options, client_tools=(), required_tools=())


@dataclass
class _Rules(ToolCallCapability):
    """The rules for an agent whose `deps` are its own, and whose output types need not allow for a pause."""

    calls: ToolExecutor

    def calls_of(self, ctx: RunContext[Any]) -> ToolExecutor:
        return self.calls

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        results = await super().handle_deferred_tool_calls(ctx, requests=requests)
        if len(results.approvals if results else ()) < len(requests.approvals):
            raise Suspended
        return results
