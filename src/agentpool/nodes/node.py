"""The one abstraction: something with a name that answers a message.

What a node does unasked. A network daemon reads it from the nodes of its current registry.

All that a node may know of the pool that it lives in.

A run while this process works on it.

One node's work within a run.

A run is a tree of turns. It resumes by replay: the root node starts again from the top, and each call that had
finished gives its answer from the journal. So whatever a node does between calls must follow from their answers.

The node that runs a plan.

A graph in one of two fixed shapes, whose answer keeps what each member said.

Waiting for what a run says next.
"""

from __future__ import annotations

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, get_args

import anyio
from pydantic_ai.toolsets import AbstractToolset

from agentpool.bus import RunLog
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.environment.folders import SessionFolder
from agentpool.errors import Failure, InvalidRequest, RunError, Unavailable
from agentpool.events import (
    Ending,
    Event,
    Progress,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunWaiting,
    SpawnSessionEnd,
    SpawnSessionStart,
    StateChanged,
)
from agentpool.graphs.compiler import CompiledPlan
from agentpool.graphs.plan_run import PlanRun, joined, restored, stop_reason_of
from agentpool.ids import new_id
from agentpool.interrupts import Answer, AnswerNeeded, Interrupt, InterruptKind, grant_of
from agentpool.manifest import END, Manifest, redact
from agentpool.manifest.triggers import AlertConfig, TriggerConfig
from agentpool.messages import (
    ChatMessage,
    File,
    FileChange,
    Message,
    Reply,
    TeamRun,
    Text,
    ToolCall,
    Usage,
    as_json,
    as_text,
    now,
    since_summary,
)
from agentpool.models.variants import ModelVariants
from agentpool.nodes.contract import NodeContract
from agentpool.nodes.fingerprints import fingerprint
from agentpool.nodes.hooks import Listeners, Middleware
from agentpool.nodes.plan import ConnectionType, Plan, Step, TeamMode, UserFunction, team_plan
from agentpool.nodes.prompt_versions import PromptVersions
from agentpool.nodes.registries import StoredAgentRegistry, VisibleNodes
from agentpool.nodes.transcript import Transcript
from agentpool.observability.observer import Observer
from agentpool.records import Cursor, EventRecord, Run, Session
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.runs.outcomes import REPLY, as_reply, as_run_error
from agentpool.store import sessions, transcripts
from agentpool.store.database import Database
from agentpool.tools.mcp import McpServers
from agentpool.tools.policy import reaches
from agentpool.tools.resources import CombinedResources, ResourceSource

if TYPE_CHECKING:
    from agentpool.nodes.plan import ConditionSource, Connection


@dataclass(frozen=True, slots=True)
class AutomationSettings:
    triggers: tuple[TriggerConfig, ...] = ()
    alerts: tuple[AlertConfig, ...] = ()
    caller: Caller | None = None
    """Whom its triggers run as. None is the manifest's owner, whose webhook URLs alone are not screened."""

    def __bool__(self) -> bool:
        return bool(self.triggers or self.alerts)


class RunService(Protocol):
    """The runner, as far as nodes need it."""

    @property
    def process_id(self) -> str: ...

    async def submit(self, request: RunRequest, *, node: AnyNode | None = None) -> Run: ...

    def follow(self, run: Run, after: Cursor | None = None) -> AsyncGenerator[list[EventRecord]]: ...

    async def release(self, run: Run) -> None: ...

    async def abandon(self, run: Run, failure: Failure) -> None: ...


class HostLookup(Protocol):
    """Gives the current context, or the one that a run began under before a reload."""

    def __call__(self, run: Run | None = None) -> HostContext: ...


route_caller: ContextVar[Caller | None] = ContextVar("route_caller", default=None)
"""Set while a route of an agent's folder answers a request."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HostContext:
    registry: Mapping[str, AnyNode]
    manifest: Manifest
    models: ModelVariants
    mcp_servers: McpServers
    storage: Database
    runner: RunService
    observer: Observer
    local_caller: Caller
    """Who stdio, the command line and Python are, and loopback callers with the admin key."""
    shared_deps: Any = None
    middleware: tuple[Middleware, ...] = ()
    """Around each run, outermost first."""
    listeners: Listeners = field(default_factory=Listeners)
    stored: StoredAgentRegistry = field(default_factory=StoredAgentRegistry)
    catalogue_node: AnyNode | None = None
    """Holds the catalogue's own tools."""

    @property
    def python_caller(self) -> Caller:
        """Whom a call of the Python API acts for."""
        return route_caller.get() or self.local_caller

    def nodes_for(self, caller: Caller) -> VisibleNodes:
        """The only place that decides which nodes a caller sees and may run."""
        nodes, allowed = self.registry, caller.agents
        if self.stored.workspaces:
            nodes = {**nodes, **self.stored.nodes_for(caller)}
        if allowed is not None:
            nodes = {name: node for name, node in nodes.items() if name in allowed}
        return VisibleNodes(nodes, self.manifest.default_agent)

    def node(self, workspace: str, name: str) -> AnyNode | None:
        """What a name means in a workspace, for work that has already been allowed."""
        shelved = self.stored.find(workspace, name)
        return shelved.node if shelved else self.registry.get(name)

    def models_for(self, caller: Caller) -> tuple[str, ...]:
        """The variants that a caller may choose, for a run or for a stored agent."""
        levels = self.manifest.catalogue.model_levels
        return tuple(name for name in self.models.names if reaches(caller, levels.get(name, "basic")))

    def check_model(self, caller: Caller, name: str | None) -> None:
        """Raises `RunError` for a variant that is above the caller's level."""
        if (level := self.manifest.catalogue.model_levels.get(name or "")) and not reaches(caller, level):
            raise RunError(
                f"The model {name} needs the permission level {level}, which {caller.user} lacks.", "refused"
            )

    async def folder(self, caller: Caller, cwd: str | None, root: Path | None = None) -> SessionFolder:
        """The folder that this caller gets for a session's `cwd`. Raises as `folders.session_folder` does."""
        return await asyncio.to_thread(SessionFolder.of, self.manifest, self.storage.path, caller, cwd, root)

    def redact(self, text: str, *, everywhere: bool = False) -> str:
        """Hide the manifest's secrets in text that is about to be stored or shown."""
        return redact(text, self.manifest.secrets, everywhere=everywhere)


TIn = TypeVar("TIn", contravariant=True)
TOut = TypeVar("TOut", covariant=True)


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
        from agentpool.nodes.plan import Connection, UserFunction, as_condition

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
        from agentpool.graphs.connections import relay

        return await relay(turn)

    async def process_checked(self, turn: Turn) -> TOut | ChatMessage[TOut]:
        """`process`, held to the node's contract, inside its middleware."""
        if not self.middleware:
            return await self._process_by_contract(turn)
        from agentpool.runs.middleware import apply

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


@dataclass(slots=True, kw_only=True)
class ActiveRun:
    """What all the turns of a run share."""

    host: HostContext
    log: RunLog
    caller: Caller
    session: Session
    state: Any
    journal: dict[str, Any]
    answers: dict[str, Answer]
    on_usage: Callable[[Usage], None]
    toolsets: Sequence[AbstractToolset[Any]] = ()
    """Lent by the caller's connection, such as an editor's MCP servers."""
    workspace: ExecutionEnvironment | None = None
    breakpoints: tuple[str, ...] = ()
    asked: dict[str, Interrupt] = field(default_factory=dict[str, Interrupt])

    async def folder(self) -> SessionFolder:
        return await self.host.folder(self.caller, self.session.cwd)

    def record(self, key: str, value: Any) -> None:
        """Put JSON into the journal, for this stretch of work and in the store."""
        self.journal[key] = self.log.changes.journal[key] = value


class Suspended(Exception):
    """A turn cannot go on until its questions are answered. Let the turns beside it finish, then raise it on."""


@contextmanager
def reporting_status(report: Callable[[Progress, Failure | None], None]) -> Generator[None]:
    """Tell `report` how the work inside came to a stop."""
    status: Progress = "cancelled"
    failure = None
    try:
        yield
        status = "completed"
    except Suspended:
        status = "waiting"
        raise
    except RunError as error:
        status, failure = "failed", error.failure
        raise
    finally:
        report(status, failure)


@dataclass(slots=True, kw_only=True)
class Turn:
    run: ActiveRun
    node: AnyNode
    input: ChatMessage[Any]
    transcript: Transcript
    options: RunOptions = field(default_factory=RunOptions)
    usage: Usage = field(default_factory=Usage)
    """Of this turn and all below it."""
    path: str = ""
    """Where in the run this turn stands. It never depends on timing."""
    parent: Turn | None = None
    depth: int = 0
    """How many delegations lead here."""
    steps: list[str] = field(default_factory=list[str], init=False)
    """Those taken through `step` so far."""

    @property
    def run_id(self) -> str:
        return self.run.log.run.id

    @property
    def session_id(self) -> str:
        return self.transcript.session_id

    def emit(self, event: Event) -> None:
        self.run.log.emit(event)

    def recall(self, key: str) -> Any:
        """What `remember` stored under this key, or None."""
        return self.run.journal.get(f"{self.path}#{key}")

    def remember(self, key: str, value: Any) -> None:
        """Keep a value, as JSON, for when this turn is replayed."""
        self.run.record(f"{self.path}#{key}", as_json(value))

    def add_usage(self, usage: Usage) -> None:
        self.run.host.listeners.tokens_used(self, usage)
        self.run.host.observer.metrics.count_usage(self.node.name, usage)
        self._add_up(usage)

    @property
    def known_usage(self) -> Usage:
        """For limits: where the total cost is unknown, this has the part of it that is known."""
        return replace(self.usage, cost=self.recall("known_cost")) if self.usage.cost is None else self.usage

    def _add_up(self, usage: Usage) -> None:
        known_cost = (self.known_usage.cost or 0) + (usage.cost or 0)
        self.usage += usage
        if known_cost and self.usage.cost is None:
            self.remember("known_cost", known_cost)
        if self.parent:
            self.remember("usage", self.usage)
            self.parent._add_up(usage)
        else:
            self.run.log.changes.run["usage"] = self.usage
            self.run.on_usage(self.known_usage)

    def set_state(self, state: Any) -> None:
        """Replace the state that the session shares with its clients."""
        self.run.state = self.run.log.changes.session["state"] = as_json(state)
        self.emit(StateChanged(self.run.session.id, self.run.state))

    def answer(self, key: str) -> Answer | None:
        """The stored answer to what this turn asked under `key`."""
        return self.run.answers.get(f"{self.path}#{key}")

    def ask(
        self,
        key: str,
        message: str,
        *,
        kind: InterruptKind,
        call: ToolCall | None = None,
        preview: tuple[FileChange, ...] = (),
        approver_role: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> Answer | None:
        """Give the stored answer, or note the question and give None; the turn must then raise `Suspended`."""
        if answer := self.answer(key):
            return answer
        grants = self.run.session.grants
        if call and kind == "approval" and grant_of(self.node.name, call.name, approver_role) in grants:
            return Answer(approved=True)
        key = f"{self.path}#{key}"
        self.run.asked[key] = Interrupt(
            id=new_id("int"),
            kind=kind,
            run_id=self.run_id,
            session_id=self.run.session.id,
            asking_session_id=self.session_id,
            node=self.node.name,
            key=key,
            message=message,
            tool=call.name if call else None,
            call_id=call.id if call else None,
            arguments=call.arguments if call else arguments or {},
            preview=preview,
            approver_role=approver_role,
            expires_at=now() + timedelta(seconds=self.run.host.manifest.approvals.expire_after),
        )
        return None

    def drop_questions(self) -> None:
        """Forget what this turn and those below it have asked, since no one is left to use the answers."""
        for key in [key for key in self.run.asked if key.startswith((f"{self.path}#", f"{self.path}/"))]:
            del self.run.asked[key]

    async def perform(self) -> Reply:
        """Have the node answer, and see that its answer is said and stored.

        Raises:
            RunError: For every kind of failure.
            Suspended: The turn waits for answers.
        """
        if "tool_executed" in (listeners := self.run.host.listeners):
            self.transcript.on_result = partial(listeners.tool_executed, self)
        try:
            output = await self._respond()
        except Suspended:
            self.transcript.finish_message()
            raise
        except asyncio.CancelledError:
            self.transcript.finish_message(status="cancelled")
            raise
        except Exception as error:
            self.transcript.finish_message(status="failed")
            raise as_run_error(self.run.host, self.node, error) from error
        reply = as_reply(output)
        self.transcript.finish_message()
        said = "".join(message.text for message in self.transcript.own)
        if not (reply.client_calls or self.transcript.answered or reply.text == said):
            self.transcript.add_text(reply.text)
            self.transcript.finish_message()
        return replace(reply, name=self.node.name, session_id=self.session_id, run_id=self.run_id, usage=self.usage)

    async def _respond(self) -> Any:
        layers = self.run.host.middleware
        if not layers or self.parent or self.node.kind == "compaction":
            return await self.node.respond(self)
        from agentpool.runs.middleware import apply  # which is built on this module

        return await apply(layers, "pool_middleware", self.node, self, self.node.respond)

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

        `key` tells it from this turn's other calls. `with_history` shows it the conversation so far. `call_id`
        is the tool call that delegates, if one does. Raises as `perform` does.
        """
        path = f"{self.path}/{key}"
        if (reply := self._outcome(path)) is not None:
            return node.restore(reply)
        known_id: str | None = self.run.journal.get(f"{path}#session")
        stored = await self.run.host.storage.read(transcripts.load, known_id) if known_id else []
        session_id = known_id or self._new_session(node, call_id)
        history = self.conversation() if with_history else []
        transcript = Transcript(self.run.log, session_id, node.name, [*history, *stored])
        transcript.muted = self.transcript.muted
        depth = self.depth + (call_id is not None)
        child = Turn(run=self.run, node=node, input=message, transcript=transcript, path=path, parent=self, depth=depth)
        if not known_id:
            child.remember("session", session_id)
            transcript.append(replace(Message.user(message.text, *message.files), run_id=self.run_id))
        self.emit(SpawnSessionStart(self.session_id, session_id, node.name, call_id, resumed=bool(known_id)))
        end = partial(SpawnSessionEnd, self.session_id, session_id, node.name)
        with reporting_status(lambda status, failure: self.emit(end(status, failure))):
            return await child._perform_once(time_limit)

    async def step(self, name: str, member: Member, value: Any) -> Any:
        """What a node or function makes of a value, as a step with events, a breakpoint and a checkpoint."""
        from agentpool.nodes.checkpoints import own_step  # which is built on this module

        return await own_step(self, name, member, value)

    async def call_inline(self, node: AnyNode, key: str) -> ChatMessage[Any]:
        """Like `call`, but the node answers this turn's input in this turn's session. At most once in a turn."""
        path = f"{self.path}/{key}"
        if (reply := self._outcome(path)) is not None:
            return node.restore(reply)
        return await replace(self, node=node, path=path, parent=self)._perform_once(None)

    def has_finished(self, key: str) -> bool:
        """Whether the call with this key would give its answer, or its failure, from the journal."""
        return any(f"{self.path}/{key}#{outcome}" in self.run.journal for outcome in ("reply", "failure"))

    def _outcome(self, path: str) -> Reply | None:
        if failure := self.run.journal.get(f"{path}#failure"):
            raise RunError(**failure)
        reply = self.run.journal.get(f"{path}#reply")
        return REPLY.validate_python(reply) if reply else None

    async def _perform_once(self, time_limit: float | None) -> ChatMessage[Any]:
        self.usage = Usage(**stored) if (stored := self.recall("usage")) else Usage()
        try:
            try:
                async with asyncio.timeout(time_limit):
                    with self.run.host.observer.member(self.node.name, self.session_id):
                        reply = await self.perform()
            except TimeoutError:
                raise RunError(f"{self.node.name} did not answer within {time_limit:g} s.", "timed_out") from None
        except (RunError, asyncio.CancelledError) as error:
            self.drop_questions()
            if isinstance(error, RunError):
                self.remember("failure", error.failure)
            raise
        self.remember("reply", REPLY.dump_python(reply, mode="json"))
        return self.node.restore(reply)

    def _new_session(self, node: AnyNode, call_id: str | None) -> str:
        root, cause = self.run.session, {"run_id": self.run_id, "call_id": call_id}
        child = sessions.new(
            root.workspace, root.user, parent_id=self.session_id, node=node.name, cwd=root.cwd, metadata=cause
        )
        self.run.log.changes.children.append(child)
        return child.id

    def around_input(self) -> tuple[list[Message], list[Message]]:
        """The messages before this turn's input, and those from it on. One that is tried again is an earlier run's."""
        context = Message.user(self.options.context or "").parts  # shown for one run, and not stored
        said = [m for m in self.transcript.messages if m.run_id or m.parts != context]
        start = max((index for index, message in enumerate(said) if message.role == "user"), default=0)
        while start and said[start - 1].role == "user" and said[start - 1].run_id == self.run_id:
            start -= 1
        return said[:start], said[start:]

    def conversation(self) -> list[Message]:
        """What was said before this turn's input, without tools or reasoning."""
        earlier, rest = self.around_input()
        if self.input.content == "" and not self.input.files:  # the input is the results of a client's tools
            earlier += [message for message in rest if message.run_id != self.run_id]
        return [
            Message(message.role, (Text(message.text), *message.files), created_at=message.created_at)
            for message in since_summary(earlier)
            if message.text and message.status != "failed"
        ]


class FunctionNode(MessageNode[Any, Any]):
    """Answers with what a function makes of its input."""

    kind = "function"

    def __init__(self, function: UserFunction) -> None:
        super().__init__(re.sub(r"\W", "", re.split(r"[.:]", function.name)[-1], flags=re.ASCII)[:64] or "function")
        self._function = function

    async def process(self, turn: Turn) -> Any:
        return await self._function(turn.input.content)


def as_node(member: Member) -> AnyNode:
    return member if isinstance(member, MessageNode) else FunctionNode(UserFunction.of(member))  # pyright: ignore[reportUnknownVariableType]


class Graph(MessageNode[Any, Any]):
    kind = "graph"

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
        self._nodes = nodes

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def members(self) -> Sequence[AnyNode]:
        return tuple(self._nodes.values())

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """That of the step whose answer, unchanged, is always the graph's."""
        plan = self._plan
        endings = {(edge.sources, edge.transform is None) for edge in plan.edges if END in edge.targets}
        for step_id, node in self._nodes.items():
            answers = step_id == plan.output if plan.output else endings == {((step_id,), True)}
            if answers and not any(edge.map and step_id in edge.targets for edge in plan.edges):
                return node.output_schema
        return None

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        for step_id in changes.keys() & self._nodes.keys():
            restored(self._plan, self._nodes[step_id], step_id, ChatMessage(changes[step_id]))

    async def process(self, turn: Turn) -> Reply:
        if turn.options.output_schema is not None and self.output_schema is None:
            advice = "Give the agent that answers last an output_type."
            raise RunError(f"The {self.kind} {self.name} cannot answer in a requested shape. {advice}", "invalid_input")
        return self._conclude(await self._program.run(turn))

    @cached_property
    def _program(self) -> CompiledPlan:
        return CompiledPlan(self._plan, self._nodes)

    def _conclude(self, walk: PlanRun) -> Reply:
        if not walk.ended:
            raise RunError(f"{self.name} came to a dead end: no edge to `end` was taken.", "misconfigured")
        if (chosen := self._plan.output) is not None:
            if chosen not in walk.outputs:
                raise RunError(f"{self.name} ended without running {chosen}, its `output` step.", "misconfigured")
            answer = walk.outputs[chosen]
        elif len(walk.ended) == 1:
            (answer,) = walk.ended.values()
        else:
            answer = joined(walk.ended)
        return ChatMessage(answer.content, stop_reason=answer.stop_reason)


class Team(Graph):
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
        if not isinstance(reply, TeamRun) or len(reply.messages) != len(self.members):  # from before an edit
            return reply
        pairs = zip(self.members, reply.messages, strict=True)
        return self._team_run(reply, [said if said.error else member.restore(said) for member, said in pairs])

    def _conclude(self, walk: PlanRun) -> Reply:
        messages = [walk.outputs[step.id] for step in self.plan.steps]
        failures = [message.error for message in messages if message.error]
        if len(failures) == len(messages):
            raise RunError(
                f"Every member of {self.name} failed. {' '.join(self._failures(messages))}", failures[0].code
            )
        answers = [message for message in messages if not message.error]
        stop_reason = stop_reason_of(answers[-1:] if self.mode == "sequential" else answers)
        return self._team_run(TeamRun("", stop_reason=stop_reason, messages=()), messages)

    def _team_run(self, reply: TeamRun, messages: Sequence[Reply]) -> TeamRun:
        return replace(reply, content=self._content(messages), messages=tuple(messages))

    def _content(self, messages: Sequence[Reply]) -> Any:
        if self.mode == "parallel":
            texts = [f"Failed: {message.error.message}" if message.error else message.text for message in messages]
            return "\n\n".join(f"## {step.id}\n\n{text}" for step, text in zip(self.plan.steps, texts, strict=True))
        last = next(message for message in reversed(messages) if not message.error)
        failures = self._failures(messages)
        return "\n\n".join([last.text, *failures]) if failures else last.content

    def _failures(self, messages: Sequence[Reply]) -> list[str]:
        pairs = zip(self.plan.steps, messages, strict=True)
        return [f"{step.id} failed: {message.error.message}" for step, message in pairs if message.error]


class _Combination(Team):
    """What `|` and `&` make."""

    def __init__(self, mode: TeamMode, members: Sequence[AnyNode]) -> None:
        name = ("-then-" if mode == "sequential" else "-and-").join(member.name for member in members)[:64]
        super().__init__(name, mode, team_plan(mode, [Step(member.name, member.name) for member in members]), members)


def combine(mode: TeamMode, *operands: Member) -> Team:
    """A team of the operands. A chain of one operator is one flat team, but a registered team stays a member."""
    members: list[AnyNode] = []
    for node in map(as_node, operands):
        distinct = node.is_registered or node.connections or node.middleware
        flat = isinstance(node, _Combination) and node.mode == mode and not distinct
        members += node.members if flat else [node]
    return _Combination(mode, members)


async def reply_to(runner: RunService, run: Run, after: Cursor | None = None) -> Reply:
    """Follow a run until it ends or waits. Raises as `MessageNode.run` does."""
    async with aclosing(runner.follow(run, after)) as batches:
        async for batch in batches:
            for _, _, event in batch:
                if isinstance(event, Ending | RunWaiting):
                    return reply_of(event)
    return reply_of(None)
