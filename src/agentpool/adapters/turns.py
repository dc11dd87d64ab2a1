"""Building blocks for an adapter's turn.

An adapted agent keeps its own history and runs its own tools. So every adapter must guard against a second run after a
crash, track which messages its agent has seen, and copy the agent's tool calls into the transcript.
"""

from __future__ import annotations

import asyncio
import logging
import re
import traceback
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from agentpool.errors import RunError
from agentpool.events import Event
from agentpool.interrupts import Answer
from agentpool.messages import File, Message, Text, ToolCall, ToolResult, as_text, since_summary
from agentpool.models import describe_failure
from agentpool.models.message_conversion import NO_RESULT
from agentpool.nodes.node import Turn
from agentpool.nodes.transcript import Transcript, readable_files
from agentpool.nodes.turn import Suspended
from agentpool.records import Cursor
from agentpool.store.notes import SessionNotes

logger = logging.getLogger(__name__)

INVALID_IN_TOOL_NAME = re.compile(r"[^A-Za-z0-9_-]+")
"""Characters that a model would refuse in a tool's name, if it read this session later."""

_RUNNING_KEY = "at_work"
# Only errors from these libraries concern a model. A plain connection error may come from any request of the code.
_MODEL_LIBRARIES = {"pydantic_ai", "openai", "anthropic"}


@asynccontextmanager
async def at_most_once(turn: Turn) -> AsyncGenerator[None]:
    """Guard work whose side effects are not journaled. It may pause and resume, but is not restarted after a crash.

    Raises:
        RunError: A crash interrupted this turn.
    """
    if turn.recall(_RUNNING_KEY):
        message = f"The server stopped while {turn.node.name} was at work. What it did is unknown, so it was not rerun."
        raise RunError(message, "interrupted")
    turn.remember(_RUNNING_KEY, True)
    await turn.run.log.sync()
    try:
        yield
    except Suspended:
        turn.remember(_RUNNING_KEY, False)
        raise


@asynccontextmanager
async def running_user_code(turn: Turn) -> AsyncGenerator[None]:
    """`at_most_once` for the user's Python code, whose exceptions become `RunError`s."""
    async with at_most_once(turn):
        try:
            yield
        except (Suspended, RunError):
            raise
        except (Exception, SystemExit) as error:
            raise user_code_error(turn.node.name, error) from error


def user_code_error(node: str, error: BaseException) -> RunError:
    """The `RunError` for an exception from the user's code. Logs where it was raised, unless a model failed."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(error).__mro__}
    if libraries & _MODEL_LIBRARIES and (failure := describe_failure(error)):
        return RunError(failure.message, failure.code)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    details = error if logger.isEnabledFor(logging.DEBUG) else None
    logger.warning("%s raised %s at %s:%s", node, type(error).__name__, frame.filename, frame.lineno, exc_info=details)
    return RunError(f"{node} raised {type(error).__name__}: {error}".removesuffix(": "))


class BackgroundTasks(set[asyncio.Task[None]]):
    """The unfinished tasks of a client, which may outlive the turn that started them."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task


def later_events(turn: Turn) -> AsyncGenerator[Event]:
    """The events of the turn's run from now until it ends, in any process. Raises `Unavailable` at shutdown."""
    runner, run, cursor = turn.run.host.runner, turn.run.log.run, Cursor(turn.run_id, turn.run.log.position)

    async def follow() -> AsyncGenerator[Event]:
        async with aclosing(runner.follow(run, cursor)) as batches:
            async for batch in batches:
                for record in batch:
                    yield record.event

    return follow()


def conversation_key(turn: Turn) -> str:
    """Names the conversation that an agent with a history of its own holds for this turn. Usually the session's id.

    A conversation cannot continue while one of its turns is paused, so a run that passes a paused run gets a new one.
    """
    has_passed = turn.session_id == turn.run.session.id and turn.run.journal.root.has_passed
    return turn.run_id if has_passed else turn.session_id


@dataclass(frozen=True, slots=True)
class NodeNote:
    """JSON that a node stores with a session between turns. It does not refer to the `Turn`, so it may outlive it."""

    notes: SessionNotes
    session_id: str
    kind: str
    key: str

    @classmethod
    def of(cls, turn: Turn, kind: str) -> Self:
        name, conversation = turn.node.name, conversation_key(turn)
        key = name if conversation == turn.session_id else f"{name} {conversation}"
        return cls(SessionNotes(turn.run.host.storage), turn.session_id, kind, key)

    async def read(self) -> dict[str, Any]:
        """The stored value, or an empty dict."""
        found = await self.notes.find(None, self.kind, key=self.key, session_id=self.session_id)
        return found[0].value if found else {}

    async def write(self, value: dict[str, Any] | None) -> None:
        """Store a value, or delete it with None."""
        await self.notes.put(self.session_id, self.kind, self.key, value)

    async def update(self, change: Callable[[dict[str, Any] | None], dict[str, Any] | None]) -> None:
        """Read, change and write the value in one transaction."""
        await self.notes.update(self.session_id, self.kind, self.key, change)


@dataclass(frozen=True, slots=True)
class UnseenMessages:
    """The messages before a turn's input that an agent with a history of its own has not been sent."""

    messages: Sequence[Message]
    needs_new_history: bool
    """The agent has no history of this session, or the session has since been cleared or rewound."""
    input_id: str
    """The id of this turn's input. Store it once the agent has the input, and pass it as `last_seen` next time."""

    @classmethod
    def of(cls, turn: Turn, last_seen: str | None) -> UnseenMessages:
        earlier, current = turn.split_at_input()
        history = [*earlier, *current]
        seen_count = next((index + 1 for index, message in enumerate(history) if message.id == last_seen), None)
        if seen_count is None:
            earlier = since_summary(earlier)
        else:
            later = (m for m in earlier[seen_count:] if m.node != turn.node.name and not m.summarizes)
            earlier = [*messages_of_passing_runs(history[:seen_count]), *later]
        last_input = next((message for message in reversed(history) if message.role == "user"), history[-1])
        unseen = [m for m in without_unanswered_files(turn, earlier) if (m.text or m.files) and m.status != "failed"]
        return cls(unseen, seen_count is None, last_input.id)

    @property
    def text(self) -> str:
        """The messages as a preamble to the input. Empty if there are none."""
        if not self.messages:
            return ""
        lines = [f"[{message.node or message.role}] {message.text}" for message in self.messages]
        return "\n\n".join(["Earlier in this conversation, which you have not seen:", *lines, "The new message:"])

    @property
    def files(self) -> list[File]:
        return [file for message in self.messages for file in readable_files(message)]


def messages_of_passing_runs(history: Sequence[Message]) -> list[Message]:
    """The messages of later runs that ran while the history's last run waited, and so are stored before its end."""
    last = history[-1].run_id
    return [m for m in history if last and m.run_id and m.run_id > last and not m.summarizes]  # ids sort by time


def without_unanswered_files(turn: Turn, messages: Sequence[Message]) -> list[Message]:
    """Replace the files of unanswered turns with a notice. A file that failed one turn would fail every later one."""
    replies = (m for m in turn.transcript.messages if m.role == "assistant" and m.status != "failed")
    answered_runs = {None, turn.run_id, *(reply.run_id for reply in replies)}
    current = {message.id for message in turn.split_at_input()[1]}  # a retried input keeps its files
    return [m if not m.files or m.run_id in answered_runs or m.id in current else _without_files(m) for m in messages]


def omitted_file_notice(name: str) -> str:
    return f"[The file {name} is left out, because its turn got no answer.]"


def _without_files(message: Message) -> Message:
    parts = (Text(omitted_file_notice(p.name or p.media_type)) if isinstance(p, File) else p for p in message.parts)
    return replace(message, parts=tuple(parts))


def record_call(transcript: Transcript, call: ToolCall) -> None:
    """End the message being streamed with this tool call, and announce it. Consecutive calls share a message."""
    own = transcript.own_messages
    if message := transcript.finish_message() or (own[-1] if own and own[-1].calls else None):
        transcript.revise(replace(message, parts=(*message.parts, call)))
    if message := message or transcript.finish_message([call]):
        transcript.emit_tool_call(message, call)


def record_action(transcript: Transcript, call: ToolCall) -> None:
    """Record an action that code, not a model, wants approved. Clients expect every approval to have a tool call."""
    if not _is_recorded(transcript, call):
        transcript.finish_message()
        if message := transcript.finish_message([call]):
            transcript.emit_tool_call(message, call)


def record_answer(transcript: Transcript, call: ToolCall, answer: Answer) -> None:
    """Record the answer to an interrupt as the result of its call, for a call that no tool will complete."""
    if _is_recorded(transcript, call):
        outcome = "success" if answer.approved else "rejected"
        transcript.add_result(ToolResult(call.id, call.name, answer_as_text(call, answer), outcome))


def answer_as_text(call: ToolCall, answer: Answer) -> str:
    if call.kind != "question":
        return "Approved." if answer.approved else answer.refusal
    if answer.approved:
        return as_text(answer.value)
    return f"The question was dismissed without an answer. {answer.note or ''}".strip()


def edits_arguments(answer: Answer, call: ToolCall) -> bool:
    """Whether an answer approves the call with other arguments than it has."""
    return answer.approved and answer.arguments not in (None, call.arguments)


def update_arguments(transcript: Transcript, call_id: str, arguments: dict[str, Any]) -> None:
    """Change a recorded call to show the arguments that it really runs with."""
    for message in transcript.own_messages:
        if call := next((call for call in message.calls if call.id == call_id), None):
            parts = (replace(call, arguments=arguments) if part is call else part for part in message.parts)
            transcript.revise(replace(message, parts=tuple(parts)))


def open_calls(transcript: Transcript) -> list[ToolCall]:
    """The tool calls of this run that have no result yet."""
    own = transcript.own_messages
    finished = {result.call_id for message in own for result in message.results}
    return [call for message in own for call in message.calls if call.id not in finished]


def fail_open_calls(transcript: Transcript, reason: str = NO_RESULT) -> None:
    for call in open_calls(transcript):
        transcript.add_result(ToolResult(call.id, call.name, reason, "failed"))


def _is_recorded(transcript: Transcript, call: ToolCall) -> bool:
    return any(call.id == recorded.id for message in transcript.own_messages for recorded in message.calls)
