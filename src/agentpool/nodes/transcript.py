"""A turn's transcript, which streams a node's output to clients and stores it in the session.

It holds only as much of the session as its node needs, so that a turn's cost does not grow with unseen messages.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile

from agentpool.bus import RunLog
from agentpool.decoding import well_formed
from agentpool.events import (
    MessageFinished,
    MessageRetracted,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from agentpool.ids import new_id
from agentpool.messages import (
    IDEMPOTENT,
    File,
    Message,
    MessageStatus,
    Native,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    as_history,
    since_summary,
)
from agentpool.models.message_conversion import opaque_text
from agentpool.response_limits import response_too_long
from agentpool.store import files, transcripts
from agentpool.store.database import Database
from agentpool.store.transcripts import MessageTail


@dataclass(frozen=True, slots=True)
class HistoryWindow:
    """The most that a node sees of the messages since a session's last summary. None sets no limit."""

    messages: int | None = None
    characters: int | None = None

    def is_within(self, latest: Sequence[Message]) -> bool:
        """Whether these messages fill the window. Only text is counted, since a member is shown nothing else."""
        summary = next((message for message in reversed(latest) if message.summarizes), None)
        if summary and any(message.id == summary.summarizes for message in latest):
            return True
        texts = [text for m in latest if m.status != "failed" and not m.summarizes and (text := m.text)]
        if self.messages is not None and len(texts) >= self.messages:
            return True
        return self.characters is not None and sum(map(len, texts)) >= self.characters


SINCE_SUMMARY = HistoryWindow()
NO_HISTORY = HistoryWindow(messages=0)


class Transcript:
    """A session's messages as one turn sees them. The message being streamed is the draft, until it is finished."""

    def __init__(
        self, log: RunLog, session_id: str, node: str, messages: Iterable[Message], start: int | None = None
    ) -> None:
        self.session_id = session_id
        self.messages = list(messages)
        """All that the node may see, oldest first, including its input and its output so far."""
        self.start = start
        """Set while the session has older messages, which `load_history` reads."""
        self.node = node
        """The node that is writing. A handoff changes it."""
        self.muted = False
        """Set while text and reasoning must not be streamed, because middleware has yet to see the answer."""
        self.on_result: Callable[[ToolResult], None] | None = None
        self.received_files: list[File] = []
        """The files that members have answered with. They are added to this turn's answer."""
        self.missed_files: list[File] = []
        """The files of earlier answers that the client has missed. They are sent again, and not stored again."""
        self._withheld: list[Message] | None = None
        self._log = log
        self._draft_id: str | None = None
        self._draft: list[TextDelta | ReasoningDelta] = []
        self._draft_size = 0
        self._high_surrogate = ""
        """The first half of a surrogate pair, kept until the next delta."""

    @property
    def own_messages(self) -> list[Message]:
        """The messages that the node has written in this run, including those before an approval or a crash.

        Messages from before a handoff are left out.
        """
        return list(takewhile(lambda message: message.handoffs is None, reversed(self._written)))[::-1]

    @property
    def _written(self) -> list[Message]:
        """The messages that any node has written here in this run."""
        return [message for message in self.messages if message.run_id == self._log.run.id and message.node]

    @property
    def draft_parts(self) -> list[Part]:
        """The text and reasoning that have been streamed since the last finished message."""
        return [
            (Text if kind is TextDelta else Reasoning)("".join(delta.text for delta in deltas))
            for kind, deltas in groupby(self._draft, type)
        ]

    @property
    def has_answered(self) -> bool:
        """Whether the node's last message is complete text without a tool call."""
        own = self.own_messages
        return bool(own) and own[-1].status == "complete" and bool(own[-1].text) and not own[-1].calls

    def split_at_input(self, context: str | None) -> tuple[list[Message], list[Message]]:
        """Split the messages before the latest input, which belongs to an earlier run if this run is a retry.

        The message that holds the request's `context` is left out, as it is shown for one run and not stored.
        """
        context_parts = Message.user(context or "").parts
        messages = [message for message in self.messages if message.run_id or message.parts != context_parts]
        start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        while start and messages[start - 1].role == "user" and messages[start - 1].run_id == self._log.run.id:
            start -= 1
        return messages[:start], messages[start:]

    @contextmanager
    def withholding(self) -> Generator[list[Message]]:
        """Neither stream nor store the node's text inside this block. Yields the list of withheld messages.

        The node still sees its own text until the block ends.
        """
        outer = self.muted, self._withheld
        withheld: list[Message] = []
        self.muted, self._withheld = True, withheld
        try:
            yield withheld
        finally:
            self.retract()
            ids = {message.id for message in withheld}
            for message in [message for message in self.messages if message.id in ids]:
                if message.calls or message.files:
                    self.revise(_without_text(message))
                else:
                    self.remove(message)
            self.muted, self._withheld = outer

    def add_text(self, text: str) -> None:
        self._stream(TextDelta, text)

    def add_reasoning(self, text: str) -> None:
        self._stream(ReasoningDelta, text)

    def finish_message(
        self,
        parts: Sequence[Part] | None = None,
        *,
        status: MessageStatus = "complete",
        model: str | None = None,
        usage: Usage | None = None,
        native: Native = None,
    ) -> Message | None:
        """Store the draft, as it was streamed or as the given `parts`. Returns None if there is nothing to store."""
        if self._high_surrogate:
            self._high_surrogate = ""
            self._stream(type(self._draft[-1]) if self._draft else TextDelta, "\N{REPLACEMENT CHARACTER}")
        if parts is None:
            parts = self.draft_parts
        if not parts and not self._draft:
            return None
        message_id = self._draft_id or new_id("msg")
        self._draft_id, self._draft = None, []
        message = Message(
            "assistant", tuple(parts), message_id, self._log.run.id, self.node, status, model, usage, native=native
        )
        message = self._with_stored_files(message)
        self.append(message)
        if self._withheld is not None:
            self._withheld.append(message)
        if self._withheld is None or message.calls or message.files:
            self._log.emit(MessageFinished(self.session_id, message_id, status, model, usage))
        return message

    def emit_tool_call(self, message: Message, call: ToolCall) -> None:
        """Emit `ToolCallStarted` for a call, in a finished message, that the server and not the client will run."""
        started = ToolCallStarted(
            self.session_id, message.id, call.id, call.name, call.arguments, call.kind, call.paths
        )
        self._log.emit(started)

    def add_result(self, result: ToolResult, *, idempotent: bool = False) -> None:
        native = {IDEMPOTENT: True} if idempotent else None
        message = Message("tool", (result,), run_id=self._log.run.id, node=self.node, native=native)
        self.append(message := self._with_stored_files(message))
        self._log.emit(ToolCallFinished(self.session_id, message.id, message.results[0].map_files(File.without_data)))
        if self._log.observer:
            self._log.observer.tool_finished(self.node, result)
        if self.on_result:
            self.on_result(result)

    def store_files(self, given: Iterable[File]) -> list[File]:
        """Store the data of files with the run's next batch, and return them with their ids."""
        identified = [file.identified() for file in given]
        if with_data := [file for file in identified if file.data is not None]:
            self._log.changes.writes.append(partial(files.insert, session_id=self._log.run.session_id, given=with_data))
        return identified

    def given_files(self) -> list[File]:
        """The files that the node's model, tools and members have produced, without those that a tool only read.

        For a run that continues a failed turn, the files of that turn's tools are included.
        """
        since_input = list(takewhile(lambda message: message.role != "user", reversed(self.messages)))[::-1]
        earlier = [m for m in since_input if m.node and m.run_id != self._log.run.id]
        written = [*earlier, *self._written]
        if not (found := [message for message in written if message.all_files]):
            return [*self.missed_files, *self.received_files]
        read = {call.id for message in written for call in message.calls if call.kind == "read"}
        sent = {file.id or file for message in earlier for file in message.files}
        given = (file for m in found if read.isdisjoint(r.call_id for r in m.results) for file in m.all_files)
        return [*self.missed_files, *(file for file in given if (file.id or file) not in sent), *self.received_files]

    def attach_files(self, given: Sequence[File]) -> None:
        """Add an answer's stored files to its message, where a client that reads the session finds them."""
        written = self._written
        shown = {file.without_data() for message in written for file in message.files} | {*self.missed_files}
        if not (new := [file for file in map(File.without_data, given) if file not in shown]):
            return
        if written and (last := written[-1]).role == "assistant":
            self.revise(replace(last, parts=(*last.parts, *new)))
        else:
            self.finish_message(new)

    def files_to_read(self) -> list[File]:
        """The files that the node is shown. Those attached to an answer are for clients, unless a model made them."""
        return [file for message in self.messages if _shows_files(message) for file in message.all_files]

    def fill_files(self, fill: Callable[[File], File]) -> None:
        """Load the data of `files_to_read`. A file that a tool gave is filled only in that tool's result."""
        from_tools = {file.id for message in self.messages for result in message.results for file in result.files}

        def fill_own(file: File) -> File:
            return file if file.id in from_tools else fill(file)

        self.messages = [
            m.map_files(fill_own if m.role == "assistant" else fill) if _shows_files(m) else m for m in self.messages
        ]

    def append(self, message: Message) -> None:
        """Store a message, without an event."""
        self.messages.append(message)
        self._log.changes.messages.append((self.session_id, self._as_stored(message)))

    def revise(self, message: Message) -> None:
        """Replace the stored message that has the same id."""
        self.messages = [message if old.id == message.id else old for old in self.messages]
        self._log.changes.revisions[self.session_id, message.id] = self._as_stored(message)

    def remove(self, message: Message) -> None:
        """Delete a stored message, without an event."""
        self.messages = [old for old in self.messages if old.id != message.id]
        self._log.changes.revisions[self.session_id, message.id] = None

    def retract(self, message: Message | None = None) -> None:
        """Withdraw a finished message or, by default, the draft."""
        self._high_surrogate = ""
        if message:
            self.remove(message)
            if message.calls or not self.muted:
                self._log.emit(MessageRetracted(self.session_id, message.id))
        elif self._draft_id:
            if not self.muted:
                self._log.emit(MessageRetracted(self.session_id, self._draft_id))
            self._draft_id, self._draft = None, []

    def _with_stored_files(self, message: Message) -> Message:
        return message.map_files(lambda file: self.store_files([file])[0])

    def _as_stored(self, message: Message) -> Message:
        return _without_text(message) if self._withheld is not None and message.node else message

    def _begin_draft(self) -> str:
        self._draft_size = 0
        if self._log.observer:
            self._log.observer.record_first_token()
        return new_id("msg")

    def _stream(self, kind: type[TextDelta | ReasoningDelta], text: str) -> None:
        if self._high_surrogate or not text.isascii():
            text, self._high_surrogate = self._high_surrogate + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._high_surrogate = text[:-1], text[-1]
            text = well_formed(text)
        if text:
            self._draft_id = self._draft_id or self._begin_draft()
            self._draft_size += len(text)
            if self._draft_size > self._log.max_response_size:
                self._stop_run(is_first=self._draft_size - len(text) <= self._log.max_response_size)
                return
            delta = kind(self.session_id, self._draft_id, text)
            self._draft.append(delta)
            if not self.muted:
                self._log.emit(delta)

    def _stop_run(self, *, is_first: bool) -> None:
        """Fail a response that is too long. Raising alone is not enough, as the text may arrive in another task."""
        if is_first:
            error = response_too_long(self._log.max_response_size)
            if self._log.on_limit:
                self._log.on_limit(error.failure)
            raise error


async def load_history(database: Database, transcript: Transcript, window: HistoryWindow | None) -> None:
    """Add older messages to a transcript until it covers the window or, with None, the whole session."""
    while (start := transcript.start) is not None and not (window and window.is_within(transcript.messages)):
        has_end = window and (window != SINCE_SUMMARY or any(message.summarizes for message in transcript.messages))
        count = len(transcript.messages) if has_end else None
        older = await database.read(transcripts.older, transcript.session_id, start, count)
        if transcript.start == start:  # a parallel member may have read them meanwhile
            extended = MessageTail(transcript.messages, start).after(older)
            transcript.messages, transcript.start = as_history(extended.messages), extended.start


def plain_messages(messages: Sequence[Message]) -> list[Message]:
    """The text and files of the messages since the last summary. Failed messages are left out."""
    return [
        Message(message.role, (Text(message.text), *readable_files(message)), created_at=message.created_at)
        for message in since_summary(messages)
        if message.text and message.status != "failed"
    ]


def readable_files(message: Message) -> list[File]:
    """A message's files, without those that are only attached for clients."""
    return [file for file in message.files if file.data is not None or file.url]


def _shows_files(message: Message) -> bool:
    return message.role != "assistant" or message.model is not None


def _without_text(message: Message) -> Message:
    """Drop a message's text. Next to tool calls with reasoning it is only hidden, as a provider may verify it."""
    if message.calls and any(isinstance(part, Reasoning) for part in message.parts):
        return replace(message, parts=tuple(opaque_text(p) if isinstance(p, Text) else p for p in message.parts))
    return replace(message, parts=tuple(part for part in message.parts if not isinstance(part, Text)))
