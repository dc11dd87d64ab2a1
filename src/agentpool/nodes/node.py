"""The one abstraction: something with a name that answers a message."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, get_args

import anyio

from agentpool.errors import InvalidRequest, RunError, Unavailable
from agentpool.events import Ending, Event, RunCancelled, RunCompleted, RunFailed, RunWaiting
from agentpool.interrupts import AnswerNeeded
from agentpool.messages import ChatMessage, File, Message, Reply, as_json, as_text
from agentpool.nodes.contract import NodeContract
from agentpool.nodes.duties import AutomationSettings
from agentpool.nodes.fingerprints import fingerprint
from agentpool.nodes.host import HostContext
from agentpool.nodes.middleware import Middleware
from agentpool.nodes.prompt_versions import PromptVersions
from agentpool.requests import RunRequest
from agentpool.tools.resources import CombinedResources, ResourceSource

if TYPE_CHECKING:
    # The graph package is built on this module, so the methods that lead into it import it when they are called.
    from agentpool.nodes.graphs.conditions import ConditionSource
    from agentpool.nodes.graphs.connections import Connection
    from agentpool.nodes.graphs.plan import Plan
    from agentpool.nodes.graphs.team import Team
    from agentpool.nodes.turn import Turn

TIn = TypeVar("TIn", contravariant=True)
TOut = TypeVar("TOut", covariant=True)

ConnectionType = Literal["run", "context", "forward"]


class MessageNode(ABC, Generic[TIn, TOut]):
    """A kind of node implements `process()`. Callers use `run()` and `run_stream()`.

    A node is built once and holds nothing of any conversation: all of that is in the `Turn`.
    """

    kind = "custom"
    contract = NodeContract()
    automation = AutomationSettings()
    prompt_versions: PromptVersions | None = None
    resources: ResourceSource = CombinedResources()
    """What the node's MCP servers and skills hold."""

    def __init__(self, name: str, *, description: str | None = None, display_name: str | None = None) -> None:
        self.name = name
        self.description = description
        self.display_name = display_name or name
        self.connections: tuple[Connection[AnyNode], ...] = ()
        self.middleware: tuple[Middleware, ...] = ()
        self._host: HostContext | None = None
        self._sealed = False

    @abstractmethod
    async def process(self, turn: Turn) -> TOut | ChatMessage[TOut]:
        """Answer `turn.input`.

        After an approval or a crash this is called again from the top, with what the turn had recorded.

        Raises:
            RunError: To fail with a message that the caller may see.
        """

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON Schema of the answer's content, or None for text."""
        return self.contract.response and self.contract.response.model_json_schema(mode="serialization")

    def restore(self, reply: Reply) -> ChatMessage[TOut]:
        """Give a stored reply, whose content is JSON, its Python type back."""
        return self.contract.read_response(self.name, reply)

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """Hold what the node needs for as long as its pool runs."""
        return nullcontext()

    @property
    def plan(self) -> Plan | None:
        """The steps and edges of a team or graph."""
        return None

    @property
    def view(self) -> Plan | None:
        """The steps that the node reports, as the debugger shows them. Without any, it is one step itself."""
        return self.plan

    @property
    def topology(self) -> Plan | None:
        """What a diagram shows of the node."""
        return self.view

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        """Raises `RunError` unless the node could go on from a state with these changes."""
        return

    @property
    def members(self) -> Sequence[AnyNode]:
        """The nodes that a team or graph is made of."""
        return ()

    @property
    def is_registered(self) -> bool:
        return self._host is not None and self._host.registry.get(self.name) is self

    @property
    def host_context(self) -> HostContext:
        """That of the node's pool. A team that is not registered uses its members'."""
        if host := self._host or next((node._host for node in with_parts([self]) if node._host), None):
            return host
        raise Unavailable(f"{self.name!r} is in no pool. Add it with `pool.register()` before the pool starts.")

    def bind(self, host: HostContext) -> None:
        """Called by the pool that the node joins."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", self.name, re.ASCII):
            raise InvalidRequest(f"{self.name!r} cannot name a node: use up to 64 letters, digits, `_`, `.` and `-`.")
        if self._host is not None and self._host.runner is not host.runner:
            raise InvalidRequest(f"{self.name!r} already belongs to another pool.")
        self._host = host

    def seal(self) -> None:
        """Called by the pool as it starts. From then on the node's connections are fixed."""
        self._sealed = True

    def add_connection(
        self,
        target: Member,
        *,
        connection_type: ConnectionType = "run",
        transform: Callable[[Any], Any] | None = None,
        filter_condition: ConditionSource | None = None,
        stop_condition: ConditionSource | None = None,
    ) -> None:
        """Pass each of this node's answers on to a node or function. A condition is CEL, or a function of the answer.

        Raises:
            InvalidRequest: The pool has started, or an argument makes no sense.
        """
        from agentpool.nodes.graphs.conditions import as_condition
        from agentpool.nodes.graphs.connections import Connection
        from agentpool.nodes.graphs.functions import UserFunction, as_node

        if self._sealed:
            raise InvalidRequest(f"Connections can be added to {self.name!r} only before its pool starts.")
        if connection_type not in get_args(ConnectionType):
            raise InvalidRequest(f"The connection_type must be run, context or forward, not {connection_type!r}.")
        change = None if transform is None else UserFunction.of(transform)
        tests = as_condition(filter_condition), as_condition(stop_condition)
        self.connections += (Connection(as_node(target), connection_type, change, *tests),)

    def add_middleware(self, middleware: object) -> None:
        """Add a layer inside those that the node has: an object with `before`, `after` or `on_error`.

        Raises:
            InvalidRequest: The pool has started, or the object is no middleware.
        """
        if self._sealed:
            raise InvalidRequest(f"Middleware can be added to {self.name!r} only before its pool starts.")
        self.middleware += (Middleware.of(middleware),)

    def __or__(self, other: Member) -> Team:
        """A team in which `other` gets this node's answer."""
        return _combine("sequential", self, other)

    def __ror__(self, other: Member) -> Team:
        return _combine("sequential", other, self)

    def __and__(self, other: Member) -> Team:
        """A team in which both answer at once."""
        return _combine("parallel", self, other)

    def __rand__(self, other: Member) -> Team:
        return _combine("parallel", other, self)

    async def respond(self, turn: Turn) -> TOut | ChatMessage[TOut]:
        """What a turn calls: `process`, and then the node's connections.

        Raises:
            RunError: Also if the turn began under another definition, as replaying it could then go astray.
        """
        definition, recorded = self.definition(), turn.recall("definition")
        if definition != recorded:
            if recorded or turn.transcript.own:
                message = f"{self.name} was edited while this run was paused, so the run cannot go on. Start a new one."
                raise RunError(message, "misconfigured")
            turn.remember("definition", definition)
        if not self.connections:
            return await self.process_checked(turn)
        from agentpool.nodes.graphs.connections import relay

        return await relay(turn)

    async def process_checked(self, turn: Turn) -> TOut | ChatMessage[TOut]:
        """`process`, held to the node's contract, inside its middleware."""
        if not self.middleware:
            return await self._process_by_contract(turn)
        from agentpool.nodes.layers import apply

        return await apply(self.middleware, "middleware", self, turn, self._process_by_contract)

    async def _process_by_contract(self, turn: Turn) -> TOut | ChatMessage[TOut]:
        turn.input = replace(turn.input, content=self.contract.read_request(self.name, turn.input.content))
        return self.contract.read_response(self.name, await self.process(turn))

    async def run(self, prompt: TIn, *, session_id: str | None = None, files: Sequence[File] = ()) -> ChatMessage[TOut]:
        """Answer a prompt, in the session with this id or alias, or else in a new one.

        Raises:
            RunError: The run failed or was cancelled.
            AnswerNeeded: The run waits for an approval.
        """
        last = None
        async with aclosing(self.run_stream(prompt, session_id=session_id, files=files)) as events:
            async for event in events:
                last = event
        return self.restore(reply_of(last))

    async def run_stream(
        self, prompt: TIn, *, session_id: str | None = None, files: Sequence[File] = ()
    ) -> AsyncGenerator[Event]:
        """Yield a run's events until it ends or waits. Closing the generator before that cancels the run."""
        host = self.host_context
        request = RunRequest(
            node=self.name,
            messages=(Message.user(as_text(prompt), *files),),
            data=None if isinstance(prompt, str) else as_json(prompt),
            caller=host.python_caller,
            session=session_id,
        )
        run = await host.runner.submit(request, node=None if self.is_registered else self)
        stopped = False
        try:
            async with aclosing(host.runner.follow(run)) as batches:
                async for batch in batches:
                    for _, _, event in batch:
                        stopped = isinstance(event, Ending | RunWaiting)
                        yield event
                        if stopped:
                            return
        finally:
            if not stopped:
                with anyio.CancelScope(shield=True):
                    await host.runner.release(run)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def definition(self) -> str | None:
        """A hash of every plan and connection below this node, or None if there is none."""
        if not (self.plan or self.connections):
            return None
        return fingerprint([(node.name, node.plan, node.connections) for node in with_parts([self])])


AnyNode = MessageNode[Any, Any]

Member = AnyNode | Callable[[Any], Any]
"""A node, or a sync or async function of one value."""


def with_parts(nodes: Iterable[AnyNode]) -> list[AnyNode]:
    """The nodes, and all that they hold or are connected to, each once."""
    found = list(dict.fromkeys(nodes))
    for node in found:
        parts = dict.fromkeys([*node.members, *(connection.target for connection in node.connections)])
        found += [part for part in parts if part not in found]
    return found


def _combine(mode: Literal["sequential", "parallel"], first: Member, second: Member) -> Team:
    from agentpool.nodes.graphs.team import combine

    return combine(mode, first, second)


def reply_of(last: Event | None) -> Reply:
    """The answer in the event on which a run stopped, or the error that stands for it."""
    match last:
        case RunCompleted(reply=reply):
            return reply
        case RunWaiting(run_id=run_id, interrupts=interrupts):
            raise AnswerNeeded(run_id, interrupts)
        case RunFailed(error=error):
            raise RunError(error.message, error.code)
        case RunCancelled():
            raise RunError("The run was cancelled.", "cancelled")
        case _:
            raise RunError("The run's events stopped before its ending.")
