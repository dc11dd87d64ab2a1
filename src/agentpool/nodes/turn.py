"""A turn, which is one node's work within a run, and the state that all turns of a run share.

The classes are generic in the node's type, so that `MessageNode` can depend on this module and not the reverse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

from pydantic_ai.toolsets import AbstractToolset

from agentpool.bus import RunLog
from agentpool.decoding import well_formed
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.environment.folders import SessionFolder
from agentpool.events import Event, StateChanged
from agentpool.ids import new_id
from agentpool.interrupts import Answer, Interrupt, InterruptKind
from agentpool.messages import (
    ChatMessage,
    FileChange,
    Message,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    as_json,
    now,
)
from agentpool.nodes.hooks import Notice, TokensUsedNotice, ToolExecutedNotice
from agentpool.nodes.host import BaseHostContext
from agentpool.nodes.transcript import Transcript, plain_messages
from agentpool.records import Session
from agentpool.requests import Caller, RunOptions
from agentpool.spend.meter import UsageMeter
from agentpool.store import audit, sessions
from agentpool.store.journal import Journal, JournalKey, TurnJournal
from agentpool.tools.policy import EXTERNAL_RULE, Allow, Ask, Deny, ToolRule, Verdict, decide


class NamedNode(Protocol):
    name: str


Node = TypeVar("Node", bound=NamedNode)
NodeIn = TypeVar("NodeIn", contravariant=True)
TurnIn = TypeVar("TurnIn", contravariant=True)


class Pipeline(Protocol[TurnIn, NodeIn]):
    """Runs the nodes that a turn calls. `agentpool.runs.pipeline` implements it, and `BaseTurn` documents it."""

    async def call(
        self,
        turn: TurnIn,
        node: NodeIn,
        message: ChatMessage[Any],
        key: str,
        *,
        with_history: bool,
        call_id: str | None,
        time_limit: float | None,
    ) -> ChatMessage[Any]: ...

    async def call_inline(self, turn: TurnIn, node: NodeIn, key: str) -> ChatMessage[Any]: ...

    async def hand_over(self, turn: TurnIn, node: NodeIn, *, is_back: bool) -> ChatMessage[Any]: ...

    async def step(self, turn: TurnIn, step: str, member: NodeIn | Callable[[Any], Any], value: Any) -> Any: ...

    async def run_graph(self, turn: TurnIn, graph: Any) -> Reply: ...

    async def take_steering(self, turn: TurnIn) -> list[Message]: ...


@dataclass(slots=True, kw_only=True)
class ActiveRun(Generic[Node]):
    """The state of a run while this process executes it, shared by all its turns."""

    host: BaseHostContext[Node]
    log: RunLog
    caller: Caller
    session: Session
    state: Any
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
    """The approvals of the session's paused runs. Their calls may still run."""
    had_steering: bool = False
    """Whether a steering message was pending when the run was claimed."""
    steering_ids: set[str] = field(default_factory=set[str])
    """The ids of the steering messages that the run has taken. The store may still list them as pending."""

    def why_repeated(self, call: ToolCall) -> str | None:
        """The refusal for a call that repeats another, or None if it repeats none.

        A call is refused while a paused run waits to make the same one. A call that succeeded in a turn which this
        run replaces is refused once.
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
class BaseTurn(Generic[Node]):
    """One node's work within a run.

    After an approval or a crash the node is called again from the top, and each `call` that had finished returns its
    recorded answer. So what a node does between calls must depend only on their answers.
    """

    run: ActiveRun[Node]
    pipeline: Pipeline[Self, Node]
    node: Node
    input: ChatMessage[Any]
    transcript: Transcript
    options: RunOptions = field(default_factory=RunOptions)
    usage: Usage = field(default_factory=Usage)
    """The usage of this turn and all turns below it."""
    path: str = ""
    """The turn's position in the run's tree of turns. It never depends on timing."""
    parent: Self | None = None
    depth: int = 0
    """The number of delegations above this turn."""
    handed_back: bool = False
    """Whether a handoff has returned the conversation to a node whose earlier turn encloses this one."""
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

    @property
    def lineage(self) -> list[Self]:
        """This turn and the turns above it, the nearest first."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def context_ids(self) -> set[str]:
        """The id of the message that holds the request's `context`, if any. That message is never stored."""
        if not (context := self.options.context):
            return set()
        return {m.id for m in self.transcript.messages if m.role == "user" and not m.run_id and m.text == context}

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
        node: Node,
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
        return await self.pipeline.call(
            self, node, message, key, with_history=with_history, call_id=call_id, time_limit=time_limit
        )

    async def step(self, name: str, member: Node | Callable[[Any], Any], value: Any) -> Any:
        """Apply a node or function to a value, as a step with events, a breakpoint and a checkpoint."""
        return await self.pipeline.step(self, name, member, value)

    async def call_inline(self, node: Node, key: str) -> ChatMessage[Any]:
        """Like `call`, but the node answers this turn's input in this turn's session. At most once in a turn."""
        return await self.pipeline.call_inline(self, node, key)

    async def take_steering(self) -> list[Message]:
        """Add the messages that were sent to steer the run to this turn's transcript, and return them."""
        return await self.pipeline.take_steering(self)

    def split_at_input(self) -> tuple[list[Message], list[Message]]:
        """The messages before this turn's input, and those from the input on."""
        return self.transcript.split_at_input(self.options.context)

    def conversation(self) -> list[Message]:
        """The text and files of the messages before this turn's input, without tool calls or reasoning."""
        earlier, rest = self.split_at_input()
        if self.input.content == "" and not self.input.files:  # the input is the results of a client's tools
            earlier += [message for message in rest if message.run_id != self.run_id]
        return plain_messages(earlier)
