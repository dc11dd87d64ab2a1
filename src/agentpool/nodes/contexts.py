"""The contexts that are passed to users' tools, middleware, functions and class agent steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, as_json
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.node import Turn
from agentpool.requests import Caller
from agentpool.tools.resources import ResourceSource

ALL_NODES = "*"
"""In an agent's list of delegates, this means every other node that the caller may use."""

running_call: ContextVar[tuple[str, Iterator[int]]] = ContextVar("running_call")
"""The id of the running tool call, and a counter of its delegations."""


class BaseContext:
    """What every context has: the caller, the session, the run and the pool's shared dependencies."""

    def __init__(self, turn: Turn) -> None:
        self.caller: Caller = turn.run.caller
        self.shared_deps: Any = turn.run.host.shared_deps
        self.session_id = turn.session_id
        self.run_id = turn.run_id
        self._turn = turn

    @property
    def state(self) -> Any:
        """A copy of the JSON that the session shares with its clients."""
        return as_json(self._turn.run.state)


class DelegationService:
    """Runs the nodes that an agent is allowed to delegate to."""

    def __init__(self, turn: Turn, names: Sequence[str]) -> None:
        self._turn = turn
        self._names = names

    @property
    def available(self) -> dict[str, str | None]:
        """The description of each allowed node, by name."""
        run, names = self._turn.run, self._names
        if ALL_NODES in names:
            names = [*(name for name in run.host.nodes_for(run.caller) if name != self._turn.node.name), *names]
        return {name: node.description for name in names if (node := run.host.node(run.caller.workspace, name))}

    async def delegate(self, name: str, prompt: str, *, with_history: bool = False) -> ChatMessage[Any]:
        """Run a node in a child session.

        If the node needs an approval, the calling tool is stopped and later run again from the top. Delegations that
        had finished then return their stored answers.

        Raises:
            RunError: The node is not available, delegation is nested too deeply, or the node failed.
        """
        turn, host = self._turn, self._turn.run.host
        node = host.node(turn.run.caller.workspace, name)
        if node is None or name not in self.available:
            raise RunError(f"Cannot delegate to {name!r}. Available: {', '.join(self.available) or 'no one'}.")
        if turn.depth >= (limit := host.manifest.delegation.max_depth):
            raise RunError(f"Delegation may be nested only {limit} deep. Answer by yourself.", "limit_exceeded")
        call_id, counter = running_call.get()
        key = f"{call_id}.{next(counter)}"
        return await turn.call(node, ChatMessage(prompt), key, with_history=with_history, call_id=call_id)


class AgentContext(BaseContext):
    """A tool's context. A tool whose first parameter is `ctx: RunContext[AgentContext]` finds it in `ctx.deps`."""

    def __init__(self, turn: Turn, delegation: DelegationService) -> None:
        super().__init__(turn)
        self.delegation = delegation
        self.resources: ResourceSource = turn.node.resources

    async def set_state(self, state: Any) -> None:
        """Replace the shared state, and send it to clients."""
        self._turn.set_state(state)


class MiddlewareContext(BaseContext):
    """The second argument of a middleware hook."""

    def __init__(self, turn: Turn, node: str, *, earlier: bool = False) -> None:
        super().__init__(turn)
        self.node = node
        self.input: ChatMessage[Any] = turn.input
        """The node's input, as it reached this layer."""
        self.earlier = earlier
        """True if `before` is given an earlier message from the request's history, and not the input."""


class PythonAgentContext(BaseContext):
    """The base of the contexts of functions and class agent steps. Adds the conversation and the agent's folder."""

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        super().__init__(turn)
        self.files = turn.input.files
        self.history = tuple(turn.conversation())
        """The messages before this input, oldest first. Each has a `role` and a `text`."""
        self.prompts = agent_folder.prompts
        self.config: Any = agent_folder.config
