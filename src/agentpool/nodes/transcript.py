"""A node's pen: it streams what the node says to clients and writes the same into the session."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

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
    Message,
    MessageStatus,
    Native,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from agentpool.models.message_conversion import opaque_text


class Transcript:
    def __init__(self, log: RunLog, session_id: str, node: str, messages: Iterable[Message]) -> None:
        self.session_id = session_id
        self.messages = list(messages)
        """Everything that the node may see, oldest first, with its input and what it has written so far."""
        self.muted = False
        """No text or reasoning is streamed, because middleware has yet to see the answer that it goes into."""
        self.on_result: Callable[[ToolResult], None] | None = None
        self._withheld: list[Message] | None = None
        self._log = log
        self._node = node
        self._draft_id: str | None = None
        self._draft: list[TextDelta | ReasoningDelta] = []
        self._half = ""
        """The first half of a surrogate pair, which waits for the next delta."""

    @property
    def own(self) -> list[Message]:
        """What the node has written in this run, also before an approval or a crash."""
        return [message for message in self.messages if message.run_id == self._log.run.id and message.node]

    @property
    def answered(self) -> bool:
        """Whether the node's last word is text that calls no tool."""
        own = self.own
        return bool(own) and own[-1].status == "complete" and bool(own[-1].text) and not own[-1].calls

    @contextmanager
    def withholding(self) -> Generator[list[Message]]:
        """Neither stream nor store the node's text. It sees the text until the end; the list holds those messages."""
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
        """Store the message that was being streamed, as it was streamed or as the given `parts`."""
        if self._half:
            self._half = ""
            self._stream(type(self._draft[-1]) if self._draft else TextDelta, "\N{REPLACEMENT CHARACTER}")
        if parts is None:
            parts = [
                (Text if kind is TextDelta else Reasoning)("".join(delta.text for delta in deltas))
                for kind, deltas in groupby(self._draft, type)
            ]
        if not parts and not self._draft:
            return None
        message_id = self._draft_id or new_id("msg")
        self._draft_id, self._draft = None, []
        message = Message(
            "assistant", tuple(parts), message_id, self._log.run.id, self._node, status, model, usage, native=native
        )
        self.append(message)
        if self._withheld is not None:
            self._withheld.append(message)
        if self._withheld is None or message.calls or message.files:
            self._log.emit(MessageFinished(self.session_id, message_id, status, model, usage))
        return message

    def announce(self, message: Message, call: ToolCall) -> None:
        """Tell clients of a call, in a finished message, that this side will carry out."""
        started = ToolCallStarted(
            self.session_id, message.id, call.id, call.name, call.arguments, call.kind, call.paths
        )
        self._log.emit(started)

    def add_result(self, result: ToolResult) -> None:
        message = Message("tool", (result,), run_id=self._log.run.id, node=self._node)
        self.append(message)
        self._log.emit(ToolCallFinished(self.session_id, message.id, result))
        if self._log.watch:
            self._log.watch.tool_finished(self._node, result)
        if self.on_result:
            self.on_result(result)

    def append(self, message: Message) -> None:
        """Store a message without telling clients."""
        self.messages.append(message)
        self._log.changes.messages.append((self.session_id, self._as_stored(message)))

    def revise(self, message: Message) -> None:
        """Replace the stored message that has this one's id."""
        self.messages = [message if old.id == message.id else old for old in self.messages]
        self._log.changes.revisions[self.session_id, message.id] = self._as_stored(message)

    def remove(self, message: Message) -> None:
        """Delete a stored message without telling clients."""
        self.messages = [old for old in self.messages if old.id != message.id]
        self._log.changes.revisions[self.session_id, message.id] = None

    def retract(self, message: Message | None = None) -> None:
        """Take back a finished message, or else the one being streamed."""
        self._half = ""
        if message:
            self.remove(message)
            if message.calls or not self.muted:
                self._log.emit(MessageRetracted(self.session_id, message.id))
        elif self._draft_id:
            if not self.muted:
                self._log.emit(MessageRetracted(self.session_id, self._draft_id))
            self._draft_id, self._draft = None, []

    def _as_stored(self, message: Message) -> Message:
        return _without_text(message) if self._withheld is not None and message.node else message

    def _begin_draft(self) -> str:
        if self._log.watch:
            self._log.watch.output_begins()
        return new_id("msg")

    def _stream(self, kind: type[TextDelta | ReasoningDelta], text: str) -> None:
        if self._half or not text.isascii():
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = well_formed(text)
        if text:
            self._draft_id = self._draft_id or self._begin_draft()
            delta = kind(self.session_id, self._draft_id, text)
            self._draft.append(delta)
            if not self.muted:
                self._log.emit(delta)


def _without_text(message: Message) -> Message:
    """A provider may check that calls with reasoning come back whole, so there the text stays, hidden from clients."""
    if message.calls and any(isinstance(part, Reasoning) for part in message.parts):
        return replace(message, parts=tuple(opaque_text(p) if isinstance(p, Text) else p for p in message.parts))
    return replace(message, parts=tuple(part for part in message.parts if not isinstance(part, Text)))
