"""Writes messages to a client, and keeps track of what the client then holds.

That makes two things possible: void text is taken back with a snapshot of everything else, and a run can be told
again from its start to a client that has seen some of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ag_ui import core as ag

from agentpool.events import ReasoningDelta, TextDelta
from agentpool_server.agui_server.messages import reasoning_id
from agentpool_server.agui_server.wire import frames
from agentpool_server.sse import encode

Delta = TextDelta | ReasoningDelta


@dataclass(slots=True)
class _Draft:
    """A message that is open on the client."""

    first: Delta
    message: ag.AssistantMessage | ag.ReasoningMessage
    head: bytes
    """A content frame, up to its delta."""
    closing: bytes
    pieces: list[str] = field(default_factory=list[str])

    def write(self, text: str) -> bytes:
        self.pieces.append(text)
        return b"%s%s}\n\n" % (self.head, encode(text))

    def close(self) -> bytes:
        self.message.content = (self.message.content or "") + "".join(self.pieces)
        return self.closing


class AguiMessageWriter:
    def __init__(self, held: Sequence[ag.Message]) -> None:
        self._messages = {message.id: message for message in held}
        self._drafts: dict[str, _Draft] = {}
        self._ahead = {m.id: len(m.content or "") for m in held if m.role == "assistant" or m.role == "reasoning"}
        """How many characters of a message the client has that this stream has not yet come to."""
        self._calls = {call.id for m in held if m.role == "assistant" for call in m.tool_calls or ()}

    def write(self, delta: Delta, subagent: str | None) -> bytes:
        draft = self._drafts.get(delta.session_id)
        if draft and draft.first.message_id == delta.message_id and draft.first.type == delta.type:
            return draft.write(delta.text)
        closed = self.close(delta.session_id)
        message_id = delta.message_id if isinstance(delta, TextDelta) else reasoning_id(delta.message_id)
        ahead = self._ahead.pop(message_id, 0)
        if ahead >= len(delta.text):
            self._ahead[message_id] = ahead - len(delta.text)
            return closed
        opened = self._open(delta, message_id, subagent)
        return closed + opened + self._drafts[delta.session_id].write(delta.text[ahead:])

    def close(self, session_id: str) -> bytes:
        return draft.close() if (draft := self._drafts.pop(session_id, None)) else b""

    def close_all(self) -> bytes:
        return b"".join([self.close(session_id) for session_id in list(self._drafts)])

    def retract(self, message_id: str) -> bytes:
        """Messages that others are writing are closed too, and their next delta opens them again."""
        closed = self.close_all()
        for void in message_id, reasoning_id(message_id):
            self._messages.pop(void, None)
        return closed + frames(ag.MessagesSnapshotEvent(messages=list(self._messages.values())))

    def call(self, message_id: str | None, call: ag.ToolCall, subagent: str | None) -> bytes:
        if call.id in self._calls:
            return b""
        message = self._assistant(message_id or call.id, subagent)
        message.tool_calls = [*(message.tool_calls or ()), call]
        return frames(
            ag.ToolCallStartEvent(
                tool_call_id=call.id,
                tool_call_name=call.function.name,
                parent_message_id=message_id,
                subagent_run_id=subagent,
            ),
            ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments, subagent_run_id=subagent),
            ag.ToolCallEndEvent(tool_call_id=call.id, subagent_run_id=subagent),
        )

    def result(self, message: ag.ToolMessage) -> bytes:
        if message.id in self._messages:
            return b""
        self._messages[message.id] = message
        event = ag.ToolCallResultEvent(
            message_id=message.id,
            tool_call_id=message.tool_call_id,
            content=message.content,
            subagent_run_id=message.subagent_run_id,
            metadata=message.metadata,
        )
        return frames(event)

    def _assistant(self, message_id: str, subagent: str | None) -> ag.AssistantMessage:
        if not isinstance(message := self._messages.get(message_id), ag.AssistantMessage):
            message = self._messages[message_id] = ag.AssistantMessage(id=message_id, subagent_run_id=subagent)
        return message

    def _open(self, delta: Delta, message_id: str, subagent: str | None) -> bytes:
        if isinstance(delta, TextDelta):
            message, kind = self._assistant(message_id, subagent), ag.EventType.TEXT_MESSAGE_CONTENT
            opening = frames(
                ag.TextMessageStartEvent(message_id=message_id, role="assistant", subagent_run_id=subagent)
            )
            ends = (ag.TextMessageEndEvent,)
        else:
            if not isinstance(message := self._messages.get(message_id), ag.ReasoningMessage):
                message = ag.ReasoningMessage(id=message_id, content="", subagent_run_id=subagent)
            self._messages[message_id], kind = message, ag.EventType.REASONING_MESSAGE_CONTENT
            starts = ag.ReasoningStartEvent, ag.ReasoningMessageStartEvent
            opening = frames(*(start(message_id=message_id, subagent_run_id=subagent) for start in starts))
            ends = ag.ReasoningMessageEndEvent, ag.ReasoningEndEvent
        fields = {"type": kind.value, "messageId": message_id, **({"subagentRunId": subagent} if subagent else {})}
        head = b'data: %s,"delta":' % encode(fields)[:-1]
        closing = frames(*(end(message_id=message_id, subagent_run_id=subagent) for end in ends))
        self._drafts[delta.session_id] = _Draft(delta, message, head, closing)
        return opening
