"""One node's work within a run.

A run is a tree of turns. It resumes by replay: the root node starts again from the top, and each call that had
finished gives its answer from the journal. So whatever a node does between calls must follow from their answers.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

from agentpool.errors import Failure, RunError
from agentpool.events import Event, Progress, SpawnSessionEnd, SpawnSessionStart, StateChanged
from agentpool.ids import new_id
from agentpool.interrupts import Answer, Interrupt, InterruptKind, grant_of
from agentpool.messages import (
    ChatMessage,
    FileChange,
    Message,
    Reply,
    Text,
    ToolCall,
    Usage,
    as_json,
    now,
    since_summary,
)
from agentpool.nodes.active_run import ActiveRun
from agentpool.nodes.node import AnyNode, Member
from agentpool.nodes.outcomes import REPLY, as_reply, as_run_error
from agentpool.nodes.transcript import Transcript
from agentpool.requests import RunOptions
from agentpool.store import sessions, transcripts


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
        from agentpool.nodes.layers import apply  # which is built on this module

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
