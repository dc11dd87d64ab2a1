"""`MessageNode`, the base class of everything that answers a message, and the `Turn` in which it does so.

The types in this module refer to each other. Teams and graphs are among them, because `|` and `&` on any node create
a team. Here they are only data: `agentpool.graphs` runs them.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, get_args

import anyio
from pydantic import ValidationError
from pydantic_ai.toolsets import AbstractToolset

from agentpool.bus import RunLog
from agentpool.decoding import well_formed
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.environment.folders import SessionFolder
from agentpool.errors import InvalidRequest, RunError, Unavailable
from agentpool.events import Ending, Event, RunCompleted, RunWaiting, StateChanged, reply_of
from agentpool.ids import new_id
from agentpool.interrupts import Answer, Interrupt, InterruptKind
from agentpool.messages import (
    ChatMessage,
    File,
    FileChange,
    Message,
    Reply,
    TeamRun,
    ToolCall,
    ToolResult,
    Usage,
    as_json,
    as_text,
    now,
)
from agentpool.nodes.fingerprints import fingerprint
from agentpool.nodes.history import NO_HISTORY, HistoryWindow
from agentpool.nodes.hooks import Middleware, Notice, TokensUsedNotice, ToolExecutedNotice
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
from agentpool.nodes.transcript import Transcript, plain_messages
from agentpool.records import Run, Session
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.spend.meter import UsageMeter
from agentpool.store import audit, sessions
from agentpool.store.files import reply_with_data
from agentpool.store.journal import Journal, JournalKey, TurnJournal
from agentpool.tools.policy import EXTERNAL_RULE, Allow, Ask, Deny, ToolRule, Verdict, decide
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
    """The names of the nodes that it may hand a conversation to."""
    agentpool_window: HistoryWindow | None = None
    """How much of its session is read for it. With None, all of it."""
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


class Pipeline(Protocol):
    """Runs the nodes that a turn calls. `Turn` documents the methods, and `agentpool.runs.pipeline` implements them."""

    async def call(
        self,
        turn: Turn,
        node: AnyNode,
        message: ChatMessage[Any],
        key: str,
        *,
        with_history: bool,
        call_id: str | None,
        time_limit: float | None,
    ) -> ChatMessage[Any]: ...

    async def call_inline(self, turn: Turn, node: AnyNode, key: str) -> ChatMessage[Any]: ...

    async def hand_over(self, turn: Turn, node: AnyNode, *, is_back: bool) -> ChatMessage[Any]: ...

    async def step(self, turn: Turn, name: str, member: Member, value: Any) -> Any: ...

    async def run_graph(self, turn: Turn, graph: Graph) -> Reply: ...

    async def take_steering(self, turn: Turn) -> list[Message]: ...


@dataclass(slots=True, kw_only=True)
class ActiveRun:
    """The state of a run while this process executes it, shared by all its turns."""

    host: HostContext
    log: RunLog
    caller: Caller
    session: Session
    state: Any
    pipeline: Pipeline
    journal: Journal
    answers: dict[str, Answer]
    on_usage: Callable[[Usage], None]
    toolsets: Sequence[AbstractToolset[Any]] = ()
    """Provided by the caller's connection, such as an editor's MCP servers."""
    environment: ExecutionEnvironment | None = None
    breakpoints: tuple[str, ...] = ()
    interrupts: dict[str, Interrupt] = field(default_factory=dict[str, Interrupt])
    """The interrupts that still need an answer, by journal key."""
    pending_approvals: Sequence[Interrupt] = ()
    """Those of the session's paused runs, whose calls may still run."""
    had_steering: bool = False
    """Whether a steering message was pending when the run was claimed."""
    steering_ids: set[str] = field(default_factory=set[str])
    """The steering messages that its turns have taken, which the store may not know yet."""

    def why_repeated(self, call: ToolCall) -> str | None:
        """What to tell a model that makes a call again while a paused run waits to make it. Otherwise None.

        The same goes for a call that succeeded in a turn which this run replaces, but only the first time.
        """
        for asked in self.pending_approvals:
            if asked.tool == call.name and call.arguments in (asked.arguments, asked.answer and asked.answer.arguments):
                return f"The same call is already pending: it waits for {asked.approver}, and runs once it is approved."
        journal = self.journal.root
        for number, made in enumerate(journal.replaced_calls or ()):
            is_same = (made["tool"], made["arguments"], made["outcome"]) == (call.name, call.arguments, "success")
            if is_same and journal.get(key := f"replaced_calls.{number}.repeated_by") in (None, call.id):
                journal.put(key, call.id)
                return (
                    "This call was not run, because it already ran in a turn that the user has since replaced. "
                    f"Make it once more only if it must run a second time. Its result was: {made['result']}"
                )
        return None

    async def refresh_grants(self) -> None:
        """Drop the grants that were taken back since the run was claimed."""
        if self.session.grants and (stored := await self.host.storage.read(sessions.by_id, self.session.id)):
            self.session = replace(self.session, grants=stored.grants)

    async def folder(self) -> SessionFolder:
        return await self.host.folder(self.caller, self.session.cwd)


class Suspended(Exception):
    """The turn needs an interrupt answered. A caller lets parallel turns finish, and then re-raises this."""


@dataclass(slots=True, kw_only=True)
class Turn:
    """One node's work within a run.

    After an approval or a crash the node is called again from the top, and each `call` that had finished returns its
    recorded answer. So what a node does between calls must depend only on their answers.
    """

    run: ActiveRun
    node: AnyNode
    input: ChatMessage[Any]
    transcript: Transcript
    options: RunOptions = field(default_factory=RunOptions)
    usage: Usage = field(default_factory=Usage)
    """The usage of this turn and all turns below it."""
    path: str = ""
    """The turn's position in the run's tree of turns. It never depends on timing."""
    parent: Turn | None = None
    depth: int = 0
    """The number of delegations above this turn."""
    handed_back: bool = False
    """The node got the conversation back from one that it handed it to, and its first turn still encloses this one."""
    steps: list[str] = field(default_factory=list[str], init=False)
    """The names passed to `step` so far."""

    @property
    def run_id(self) -> str:
        return self.run.log.run.id

    @property
    def session_id(self) -> str:
        return self.transcript.session_id

    @property
    def journal(self) -> TurnJournal:
        return self.run.journal.at(self.path)

    def emit(self, event: Event) -> None:
        self.run.log.emit(event)

    def recall(self, key: str) -> Any:
        """What `remember` stored under this key, or None."""
        return self.journal.get(key)

    def remember(self, key: str, value: Any) -> None:
        """Store a value as JSON, for when this turn is replayed."""
        self.journal.put(key, as_json(value))

    @property
    def meter(self) -> UsageMeter:
        return self.run.host.meter(self.run.caller, self.node.name, self.run.log)

    def add_usage(self, usage: Usage, model: str | None = None) -> None:
        """Count, and charge to the caller, what the node used without the pool's models."""
        if usage != Usage():
            self.meter.record(model, usage)
        self.count_usage(usage)

    def count_usage(self, usage: Usage) -> None:
        """Count usage towards the run's total and its limits. The meter has already charged for it."""
        self.run.host.observer.metrics.count_usage(self.node.name, usage)
        if "tokens_used" in self.run.host.listeners:
            self.notify(TokensUsedNotice, usage=usage)
        self._accumulate_usage(usage)

    @property
    def known_usage(self) -> Usage:
        """The usage that limits are checked against. If some requests have no price, `cost` covers the others."""
        return replace(self.usage, cost=self.recall("known_cost")) if self.usage.cost is None else self.usage

    def _accumulate_usage(self, usage: Usage) -> None:
        known_cost = (self.known_usage.cost or 0) + (usage.cost or 0)
        self.usage += usage
        if known_cost and self.usage.cost is None:
            self.remember("known_cost", known_cost)
        if self.parent:
            self.journal.usage = self.usage
            self.parent._accumulate_usage(usage)
        else:
            self.run.log.changes.run["usage"] = self.usage
            self.run.on_usage(self.known_usage)

    def notify(self, notice: type[Notice], **details: Any) -> None:
        """Publish a notice about this turn to the pool's listeners."""
        run = self.run
        origin = {"node": self.node.name, "session_id": run.session.id, "run_id": self.run_id}
        run.host.listeners.publish(notice(caller=run.caller, **origin, **details))

    def notify_tool_result(self, result: ToolResult) -> None:
        if result.outcome != "rejected":
            calls = (call for message in reversed(self.transcript.messages) for call in message.calls)
            arguments = next((call.arguments for call in calls if call.id == result.call_id), dict[str, Any]())
            self.notify(ToolExecutedNotice, tool=result.name, arguments=arguments, result=result)

    def set_state(self, state: Any) -> None:
        """Replace the state that the session shares with its clients."""
        self.run.state = self.run.log.changes.session["state"] = as_json(state)
        self.emit(StateChanged(self.run.session.id, self.run.state))

    def answer(self, key: str) -> Answer | None:
        """The stored answer to the interrupt that this turn raised under `key`, if there is one."""
        return self.run.answers.get(str(JournalKey(self.path, key)))

    def ask(
        self,
        key: str,
        message: str,
        *,
        kind: InterruptKind,
        call: ToolCall | None = None,
        preview: tuple[FileChange, ...] = (),
        rule: ToolRule = EXTERNAL_RULE,
        arguments: dict[str, Any] | None = None,
        parameters: dict[str, Any] | None = None,
        interrupt_id: str | None = None,
    ) -> Answer | None:
        """Return the stored answer or, for an approval, the tool policy's verdict under `rule`.

        If there is neither, record an interrupt and return None. The turn must then raise `Suspended`.
        """
        if answer := self.answer(key):
            return answer
        if call is None or kind != "approval":
            arguments = call.arguments if call else arguments
            self._interrupt(key, message, kind, call, preview=preview, arguments=arguments, interrupt_id=interrupt_id)
            return None
        if reason := self.run.why_repeated(call):
            return Answer(approved=False, note=reason)
        if self.recall(f"{key}.verdict") == {"then": "allow"}:  # a replay must take the same course
            return Answer(approved=True)
        verdict = decide(rule, call, self.run.caller, agent=self.node.name, grants=self.run.session.grants)
        match self.record_verdict(key, call, verdict):
            case Allow():
                return Answer(approved=True)
            case Deny(reason):
                return Answer(approved=False, note=reason)
            case Ask() as question:
                return self.request_approval(key, message, call, question, preview=preview, parameters=parameters)

    def record_verdict(self, key: str, call: ToolCall, verdict: Verdict) -> Verdict:
        """Journal a call's verdict, and audit a denial. Returns the verdict that holds, since a denial is final."""
        if (earlier := self.recall(f"{key}.verdict")) and earlier["then"] == "deny":
            return Deny(earlier["reason"])
        run, fields = self.run, asdict(verdict)
        fields |= {name: run.host.redact(text) for name in ("reason", "when") if (text := fields.get(name))}
        self.remember(f"{key}.verdict", {"then": type(verdict).__name__.lower(), **fields})
        if not isinstance(verdict, Deny):
            return verdict
        where = {"agent": self.node.name, "session_id": run.session.id, "run_id": self.run_id, "call_id": call.id}
        details = {"tool": call.name, "rule": fields["when"], **where}
        content = {"arguments": call.arguments, "reason": fields["reason"]}
        entry = {"action": "tool.denied", "actor": run.caller, "target": call.name, "user": run.session.user}
        run.log.changes.writes.append(partial(audit.record, **entry, details=details, content=content))
        return Deny(**fields)

    def request_approval(
        self,
        key: str,
        message: str,
        call: ToolCall,
        question: Ask,
        *,
        preview: tuple[FileChange, ...] = (),
        parameters: dict[str, Any] | None = None,
    ) -> None:
        """Record the approval that the tool policy asks for. The turn must then raise `Suspended`."""
        reason, rule = (text and self.run.host.redact(text) for text in (question.reason, question.when))
        self._interrupt(
            key,
            f"{message} {reason}" if reason else message,
            "approval",
            call,
            arguments=call.arguments,
            parameters=parameters,
            preview=preview,
            approver_role=question.approver_role,
            reason=reason,
            rule=rule,
            # In a shared session, a grant would also cover the other participants' calls.
            grant=None if self.run.caller.participant_in else question.grant(self.node.name, call.name),
        )

    def _interrupt(
        self,
        key: str,
        message: str,
        kind: InterruptKind,
        call: ToolCall | None,
        *,
        arguments: dict[str, Any] | None,
        interrupt_id: str | None = None,
        **details: Any,
    ) -> None:
        key = str(JournalKey(self.path, key))
        self.run.interrupts[key] = Interrupt(
            id=interrupt_id or new_id("int"),
            kind=kind,
            run_id=self.run_id,
            session_id=self.run.session.id,
            asking_session_id=self.session_id,
            node=self.node.name,
            key=key,
            message=well_formed(message),
            tool=call.name if call else None,
            call_id=call.id if call else None,
            arguments=arguments or {},
            requested_by=self.run.caller.user,
            expires_at=now() + timedelta(seconds=self.run.host.manifest.approvals.expire_after),
            **details,
        )

    def drop_interrupts(self) -> None:
        """Discard the interrupts of this turn and the turns below it, because nothing will use their answers."""
        for key in [key for key in self.run.interrupts if JournalKey.parse(key).is_within(self.path)]:
            del self.run.interrupts[key]

    async def call(
        self,
        node: AnyNode,
        message: ChatMessage[Any],
        key: str,
        *,
        with_history: bool = False,
        call_id: str | None = None,
        time_limit: float | None = None,
    ) -> ChatMessage[Any]:
        """Run a member or subagent in a child session, once however often this turn is replayed.

        `key` must be unique among this turn's calls. `with_history` shows the node the conversation so far. `call_id`
        is the delegating tool call, if any.

        Raises:
            RunError: The node failed.
            Suspended: The node waits for answers.
        """
        return await self.run.pipeline.call(
            self, node, message, key, with_history=with_history, call_id=call_id, time_limit=time_limit
        )

    async def step(self, name: str, member: Member, value: Any) -> Any:
        """Apply a node or function to a value, as a step with events, a breakpoint and a checkpoint."""
        return await self.run.pipeline.step(self, name, member, value)

    async def call_inline(self, node: AnyNode, key: str) -> ChatMessage[Any]:
        """Like `call`, but the node answers this turn's input in this turn's session. At most once in a turn."""
        return await self.run.pipeline.call_inline(self, node, key)

    async def take_steering(self) -> list[Message]:
        """Add the messages that were sent to steer the run to this turn's transcript, and return them."""
        return await self.run.pipeline.take_steering(self)

    def split_at_input(self) -> tuple[list[Message], list[Message]]:
        """The messages before this turn's input, and those from the input on."""
        return self.transcript.split_at_input(self.options.context)

    def conversation(self) -> list[Message]:
        """The text and files of the messages before this turn's input, without tool calls or reasoning."""
        earlier, rest = self.split_at_input()
        if self.input.content == "" and not self.input.files:  # the input is the results of a client's tools
            earlier += [message for message in rest if message.run_id != self.run_id]
        return plain_messages(earlier)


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
    agentpool_window = NO_HISTORY  # each member's is read when it is called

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
        return await turn.run.pipeline.run_graph(turn, self)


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
