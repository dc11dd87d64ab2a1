"""`MessageNode`, the base class of everything that answers a message, and the nodes that are composed of others.

Teams and graphs are in this module because `|` and `&` on any node create a team. Here they are only data:
`agentpool.graphs` runs them.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar, get_args

import anyio
from pydantic import ValidationError

from agentpool.errors import InvalidRequest, RunError, Unavailable
from agentpool.events import Ending, Event, RunCompleted, RunWaiting, reply_of
from agentpool.messages import (
    ChatMessage,
    File,
    Message,
    Reply,
    TeamRun,
    as_json,
    as_text,
)
from agentpool.nodes.fingerprints import fingerprint
from agentpool.nodes.hooks import Middleware
from agentpool.nodes.host import BaseHostContext
from agentpool.nodes.plan import (
    ConditionSource,
    Connection,
    ConnectionType,
    Plan,
    Step,
    TeamMode,
    UserFunction,
    as_condition,
    team_plan,
    team_reply,
)
from agentpool.nodes.settings import AutomationSettings, NodeContract, PromptVersions, describe_validation_error
from agentpool.nodes.transcript import NO_HISTORY, HistoryWindow
from agentpool.nodes.turn import BaseTurn
from agentpool.records import Run
from agentpool.requests import RunRequest
from agentpool.store.files import reply_with_data
from agentpool.tools.resources import CombinedResources, ResourceSource

TIn = TypeVar("TIn", contravariant=True)
TOut = TypeVar("TOut", covariant=True)


class MessageNode(ABC, Generic[TIn, TOut]):
    """An agent, team, graph or function. Subclasses implement `process()`; callers use `run()` or `run_stream()`.

    A node is built once and holds no conversation state. All of that is in the `Turn`.

    Users subclass this, so a new attribute starts with `agentpool_` to stay clear of theirs.
    """

    kind = "custom"
    contract = NodeContract()
    agentpool_automation = AutomationSettings()
    agentpool_handoffs: tuple[str, ...] = ()
    """The names of the nodes that this node may hand a conversation to."""
    agentpool_window: HistoryWindow | None = None
    """How much of the session is read for this node. With None, the whole session is read."""
    prompt_versions: PromptVersions | None = None
    resources: ResourceSource = CombinedResources()
    """The resources of the node's MCP servers and skills."""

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
        """Convert a stored reply's content from JSON back to its Python type."""
        return self.contract.read_response(self.name, reply)

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """A context manager that the pool keeps open while it runs, for the node's connections and processes."""
        return nullcontext()

    @property
    def plan(self) -> Plan | None:
        """The steps and edges of a team or graph."""
        return None

    @property
    def view(self) -> Plan | None:
        """The steps that the debugger shows. With None, the node is shown as a single step."""
        return self.plan

    @property
    def topology(self) -> Plan | None:
        """The steps that a diagram shows."""
        return self.view

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        """Raises `RunError` if a debugger's changes would make the node's state invalid."""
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
        """The context of the node's pool. A team that is not registered uses that of its members."""
        if host := self._host or next((node._host for node in with_parts([self]) if node._host), None):
            return host
        raise Unavailable(f"{self.name!r} is in no pool. Add it with `pool.register()` before the pool starts.")

    def bind(self, host: HostContext) -> None:
        """Attach the node to a pool. Raises `InvalidRequest` for an invalid name, or a second pool."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", self.name, re.ASCII):
            raise InvalidRequest(f"{self.name!r} cannot name a node: use up to 64 letters, digits, `_`, `.` and `-`.")
        if self._host is not None and self._host.runner is not host.runner:
            raise InvalidRequest(f"{self.name!r} already belongs to another pool.")
        self._host = host

    def seal(self) -> None:
        """Refuse further connections and middleware. The pool calls this as it starts."""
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
        if self._sealed:
            raise InvalidRequest(f"Connections can be added to {self.name!r} only before its pool starts.")
        if connection_type not in get_args(ConnectionType):
            raise InvalidRequest(f"The connection_type must be run, context or forward, not {connection_type!r}.")
        function = None if transform is None else UserFunction.of(transform)
        conditions = as_condition(filter_condition), as_condition(stop_condition)
        self.connections += (Connection(as_node(target), connection_type, function, *conditions),)

    def add_middleware(self, middleware: object) -> None:
        """Add the node's innermost middleware: an object with `before`, `after` or `on_error`.

        Raises:
            InvalidRequest: The pool has started, or the object is not middleware.
        """
        if self._sealed:
            raise InvalidRequest(f"Middleware can be added to {self.name!r} only before its pool starts.")
        self.middleware += (Middleware.of(middleware),)

    def __or__(self, other: Member) -> Team:
        """A team in which `other` gets this node's answer."""
        return combine("sequential", self, other)

    def __ror__(self, other: Member) -> Team:
        return combine("sequential", other, self)

    def __and__(self, other: Member) -> Team:
        """A team in which both answer at once."""
        return combine("parallel", self, other)

    def __rand__(self, other: Member) -> Team:
        return combine("parallel", other, self)

    async def run(
        self, prompt: TIn, *, session_id: str | None = None, files: Sequence[File] = (), replace_from: str | None = None
    ) -> ChatMessage[TOut]:
        """Answer a prompt, in the session with this id or alias, or else in a new one.

        `replace_from` is the id of a user's message in the session. The prompt replaces it and all later messages.

        Raises:
            RunError: The run failed or was cancelled.
            AnswerNeeded: The run waits for an approval.
        """
        last = None
        async with aclosing(
            self.run_stream(prompt, session_id=session_id, files=files, replace_from=replace_from)
        ) as events:
            async for event in events:
                last = event
        return self.restore(reply_of(last))

    async def run_stream(
        self, prompt: TIn, *, session_id: str | None = None, files: Sequence[File] = (), replace_from: str | None = None
    ) -> AsyncGenerator[Event]:
        """Yield a run's events until it ends or waits. Closing the generator before that cancels the run."""
        host = self.host_context
        request = RunRequest(
            node=self.name,
            messages=(Message.user(as_text(prompt), *(replace(file, id=None) for file in files)),),
            data=None if isinstance(prompt, str) else as_json(prompt),
            caller=host.python_caller,
            session=session_id,
            replace_from=replace_from,
        )
        run = await host.runner.submit(request, node=None if self.is_registered else self)
        stopped = False
        try:
            async with aclosing(host.runner.follow(run)) as batches:
                async for batch in batches:
                    for _, _, event in batch:
                        stopped = isinstance(event, Ending | RunWaiting)
                        yield await _with_file_data(host, event) if isinstance(event, RunCompleted) else event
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

HostContext = BaseHostContext[AnyNode]


async def _with_file_data(host: HostContext, ending: RunCompleted) -> RunCompleted:
    return replace(ending, reply=await reply_with_data(host.storage, ending.reply)) if ending.reply.files else ending


class HostLookup(Protocol):
    """Returns the pool's current context or, given a run, the context that it began under before any reload."""

    def __call__(self, run: Run | None = None) -> HostContext: ...


class Turn(BaseTurn[AnyNode]):
    """One node's work within a run. `BaseTurn` has its members, and this class fills in the type of the nodes."""

    __slots__ = ()


TurnHandler = Callable[[AnyNode, Turn], Awaitable[Any]]
"""The stages of the pipeline that remain for a turn, ending in `MessageNode.process`."""


class FunctionNode(MessageNode[Any, Any]):
    """A node that applies a function to its input."""

    kind = "function"
    agentpool_window = NO_HISTORY

    def __init__(self, function: UserFunction) -> None:
        super().__init__(re.sub(r"\W", "", re.split(r"[.:]", function.name)[-1], flags=re.ASCII)[:64] or "function")
        self._function = function

    async def process(self, turn: Turn) -> Any:
        return await self._function(turn.input.content)


def as_node(member: Member) -> AnyNode:
    return member if isinstance(member, MessageNode) else FunctionNode(UserFunction.of(member))  # pyright: ignore[reportUnknownVariableType]


class Graph(MessageNode[Any, Any]):
    """A plan, with the node for each of its steps."""

    kind = "graph"
    agentpool_window = NO_HISTORY  # the history for a member is read when that member is called

    def __init__(
        self,
        name: str,
        plan: Plan,
        nodes: Mapping[str, AnyNode],
        *,
        description: str | None = None,
        display_name: str | None = None,
    ) -> None:
        """`nodes` holds the node of each step, by the step's id."""
        super().__init__(name, description=description, display_name=display_name)
        self._plan = plan
        self.nodes = nodes

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def members(self) -> Sequence[AnyNode]:
        return tuple(self.nodes.values())

    @property
    def output_schema(self) -> dict[str, Any] | None:
        step_id = self._plan.answering_step()
        return None if step_id is None else self.nodes[step_id].output_schema

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        for step_id in changes.keys() & self.nodes.keys():
            restore_output(self._plan, self.nodes[step_id], step_id, ChatMessage(changes[step_id]))

    async def process(self, turn: Turn) -> Reply:
        if turn.options.output_schema is not None and self.output_schema is None:
            advice = "Give the agent that answers last an output_type."
            raise RunError(f"The {self.kind} {self.name} cannot answer in a requested shape. {advice}", "invalid_input")
        return await turn.pipeline.run_graph(turn, self)


def restore_output(plan: Plan, node: AnyNode, step_id: str, output: Reply) -> Reply:
    """Convert a step's output, as edited in the debugger, to its Python type. Raises `RunError` if it is invalid."""
    if plan.is_mapped(step_id):
        return output
    try:
        return node.restore(output)
    except ValidationError as error:
        raise RunError(
            f"That does not fit the output of {step_id}. {describe_validation_error(error)}", "invalid_input"
        ) from None


class Team(Graph):
    """A graph whose members run in sequence or in parallel. Its reply includes each member's reply."""

    kind = "team"

    def __init__(
        self,
        name: str,
        mode: TeamMode,
        plan: Plan,
        members: Sequence[AnyNode],
        *,
        description: str | None = None,
        display_name: str | None = None,
    ) -> None:
        nodes = {step.id: member for step, member in zip(plan.steps, members, strict=True)}
        super().__init__(name, plan, nodes, description=description, display_name=display_name)
        self.mode: TeamMode = mode

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return super().output_schema if self.mode == "sequential" and self.plan.on_error == "stop" else None

    def restore(self, reply: Reply) -> ChatMessage[Any]:
        if not isinstance(reply, TeamRun) or len(reply.messages) != len(self.members):  # the team was edited since
            return reply
        pairs = zip(self.members, reply.messages, strict=True)
        messages = [message if message.error else member.restore(message) for member, message in pairs]
        return team_reply(self.plan, self.mode, reply, messages)


class _OperatorTeam(Team):
    """A team created by `|` or `&`."""

    def __init__(self, mode: TeamMode, members: Sequence[AnyNode]) -> None:
        name = ("-then-" if mode == "sequential" else "-and-").join(member.name for member in members)[:64]
        super().__init__(name, mode, team_plan(mode, [Step(member.name, member.name) for member in members]), members)


def combine(mode: TeamMode, *operands: Member) -> Team:
    """A team of the operands. A chain of one operator is one flat team, but a registered team stays a member."""
    members: list[AnyNode] = []
    for node in map(as_node, operands):
        distinct = node.is_registered or node.connections or node.middleware
        flat = isinstance(node, _OperatorTeam) and node.mode == mode and not distinct
        members += node.members if flat else [node]
    return _OperatorTeam(mode, members)


def with_parts(nodes: Iterable[AnyNode]) -> list[AnyNode]:
    """The nodes with all their members and connection targets, recursively, each once."""
    found = list(dict.fromkeys(nodes))
    for node in found:
        parts = dict.fromkeys([*node.members, *(connection.target for connection in node.connections)])
        found += [part for part in parts if part not in found]
    return found
