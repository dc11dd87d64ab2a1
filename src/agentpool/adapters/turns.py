"""Work for an external agent that outlasts the turn which began it.

What was said in a session that an agent with a memory of its own has not heard.

Tool calls that an external agent runs itself, as entries of our transcript.

What a node keeps beside a session, from one turn to the next.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from agentpool.errors import RunError
from agentpool.events import Event
from agentpool.messages import File, Message, Text, ToolCall, ToolResult, since_summary
from agentpool.models.message_conversion import NO_RESULT
from agentpool.nodes.node import Suspended, Turn
from agentpool.nodes.transcript import Transcript
from agentpool.records import Cursor
from agentpool.store.notes import SessionNotes


class BackgroundTasks(set[asyncio.Task[None]]):
    """The tasks that have not finished."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task


def later_events(turn: Turn) -> AsyncGenerator[Event]:
    """Those of the turn's run from now to its ending, in any process. It raises `Unavailable` at shutdown."""
    runner, run, here = turn.run.host.runner, turn.run.log.run, Cursor(turn.run_id, turn.run.log.position)

    async def follow() -> AsyncGenerator[Event]:
        async with aclosing(runner.follow(run, here)) as batches:
            async for batch in batches:
                for record in batch:
                    yield record.event

    return follow()


@dataclass(frozen=True, slots=True)
class UnseenMessages:
    messages: Sequence[Message]
    """What the agent lacks of the conversation before this turn's input."""
    afresh: bool
    """The agent needs a new conversation: it has none, or the session was cleared or taken back since."""
    mark: str
    """Keep this once the agent has the input, and give it to `of` in its next turn."""

    @classmethod
    def of(cls, turn: Turn, mark: str | None) -> UnseenMessages:
        earlier, rest = turn.around_input()
        said = [*earlier, *rest]
        heard = next((index + 1 for index, message in enumerate(said) if message.id == mark), None)
        if heard is None:
            earlier = since_summary(earlier)
        else:
            earlier = [m for m in earlier[heard:] if m.node != turn.node.name and not m.summarizes]
        last = next((message for message in reversed(said) if message.role == "user"), said[-1])
        missed = [m for m in without_unanswered_files(turn, earlier) if (m.text or m.files) and m.status != "failed"]
        return cls(missed, heard is None, last.id)

    @property
    def text(self) -> str:
        """The messages as one text, to go before the input. Empty if there are none."""
        if not self.messages:
            return ""
        lines = [f"[{message.node or message.role}] {message.text}" for message in self.messages]
        return "\n\n".join(["Earlier in this conversation, which you have not seen:", *lines, "The new message:"])

    @property
    def files(self) -> list[File]:
        return [file for message in self.messages for file in message.files]


def without_unanswered_files(turn: Turn, messages: Sequence[Message]) -> list[Message]:
    """A file may be why its turn got no answer, and would then fail every later turn too."""
    said = turn.transcript.messages
    answered = {None, turn.run_id, *(m.run_id for m in said if m.role == "assistant" and m.status != "failed")}
    own = {message.id for message in turn.around_input()[1]}  # an input that is tried again keeps its files
    return [m if not m.files or m.run_id in answered or m.id in own else _without_files(m) for m in messages]


def omission_note(name: str) -> str:
    """What an agent is told in place of a file from a turn that failed."""
    return f"[The file {name} is left out, because its turn got no answer.]"


def _without_files(message: Message) -> Message:
    parts = (Text(omission_note(p.name or p.media_type)) if isinstance(p, File) else p for p in message.parts)
    return replace(message, parts=tuple(parts))


NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]+")
"""What a model would refuse in a tool's name, later in the session."""


def record_call(transcript: Transcript, call: ToolCall) -> None:
    """End the message that is being streamed with this call. Calls that follow one another share a message."""
    own = transcript.own
    if message := transcript.finish_message() or (own[-1] if own and own[-1].calls else None):
        transcript.revise(replace(message, parts=(*message.parts, call)))
    if message := message or transcript.finish_message([call]):
        transcript.announce(message, call)


def open_calls(transcript: Transcript) -> list[ToolCall]:
    """The calls of this run that have no result yet."""
    own = transcript.own
    finished = {result.call_id for message in own for result in message.results}
    return [call for message in own for call in message.calls if call.id not in finished]


def fail_open_calls(transcript: Transcript, reason: str = NO_RESULT) -> None:
    for call in open_calls(transcript):
        transcript.add_result(ToolResult(call.id, call.name, reason, "failed"))


def edit_call(transcript: Transcript, call_id: str, arguments: dict[str, Any]) -> None:
    """Show a call with the arguments that it really runs with."""
    for message in transcript.own:
        if call := next((call for call in message.calls if call.id == call_id), None):
            parts = (replace(call, arguments=arguments) if part is call else part for part in message.parts)
            transcript.revise(replace(message, parts=tuple(parts)))


@dataclass(frozen=True, slots=True)
class NodeNote:
    """It holds no turn, so it may outlast one."""

    notes: SessionNotes
    session_id: str
    kind: str
    node: str

    @classmethod
    def of(cls, turn: Turn, kind: str) -> Self:
        return cls(SessionNotes(turn.run.host.storage), turn.session_id, kind, turn.node.name)

    async def read(self) -> dict[str, Any]:
        """Empty if there is none."""
        found = await self.notes.find(None, self.kind, key=self.node, session_id=self.session_id)
        return found[0].value if found else {}

    async def write(self, value: dict[str, Any] | None) -> None:
        await self.notes.put(self.session_id, self.kind, self.node, value)

    async def change(self, change: Callable[[dict[str, Any] | None], dict[str, Any] | None]) -> None:
        """In one transaction."""
        await self.notes.update(self.session_id, self.kind, self.node, change)


_AT_WORK = "at_work"


@asynccontextmanager
async def unrepeatable(turn: Turn) -> AsyncGenerator[None]:
    """Wrap an external agent's work. It may pause for answers and go on, but is not begun again after a crash.

    Raises:
        RunError: A crash cut this turn off.
    """
    if turn.recall(_AT_WORK):
        message = f"The server stopped while {turn.node.name} was at work. What it did is unknown, so it was not rerun."
        raise RunError(message, "interrupted")
    turn.remember(_AT_WORK, True)
    await turn.run.log.sync()
    try:
        yield
    except Suspended:
        turn.remember(_AT_WORK, False)
        raise
