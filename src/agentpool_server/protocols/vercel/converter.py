"""Converts a run's events to the chunks of a UI message stream."""

from __future__ import annotations

from collections.abc import Sequence

from agentpool import events as ev
from agentpool.errors import Failure
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Reply, StopReason, ToolResult, Usage, as_json, as_text
from agentpool.records import Cursor
from agentpool.requests import Caller
from agentpool.service import RunSegment
from agentpool_server.protocols.vercel.messages import (
    UNFINISHED_CALL,
    Fields,
    asked_call_fields,
    call_fields,
    file_part,
    source_parts,
    split_wait,
)
from agentpool_server.protocols.vercel.request import UiMessage
from agentpool_server.shared.chat import WITHDRAWN, Channel
from agentpool_server.shared.chat_approvals import late_notice
from agentpool_server.shared.consumers import CANCELLED, is_past_wait
from agentpool_server.shared.files import MAX_INLINE_SIZE
from agentpool_server.shared.streams import DONE_FRAME, EventConverter, sse_frame
from agentpool_server.shared.text_approvals import PlainTextNarrator
from agentpool_server.shared.web import encode_json

_WAITING_CALL = "This call has no result yet. It waits for an approval."
_FINISH_REASONS: dict[StopReason, str] = {
    "finished": "stop",
    "max_tokens": "length",
    "refusal": "content-filter",
    "client_calls": "tool-calls",
}


class UiMessageConverter(EventConverter):
    """Writes a segment as one assistant's message, or adds it to the message that the client `continued`."""

    joins_deltas = True
    inlines_files_up_to = MAX_INLINE_SIZE

    def __init__(self, segment: RunSegment, caller: Caller, continued: UiMessage | None = None) -> None:
        self._segment = segment
        self._session_id = segment.run.session_id
        self._caller = caller
        self._narrator = PlainTextNarrator(self._session_id)
        self._writer = UiChunkWriter(continued)
        own_id = segment.run.id if segment.is_first else f"{segment.run.id}-{segment.start.wait_id}"
        self._writer.add("start", messageId=(continued and continued.id) or own_id)
        self._response_id: str | None = None
        self._question_calls = {i.call_id for i in segment.all_interrupts if i.takes_reply}
        if segment.late:
            self._writer.write("text", "notice", late_notice(segment.late))

    def convert(self, event: ev.Event, cursor: Cursor) -> bytes:
        if isinstance(event, ev.TextDelta) and event.session_id == self._session_id:
            self._begin_response(event.message_id)
            self._writer.write("text", event.message_id, event.text)
        elif isinstance(event, ev.Ending | ev.RunWaiting):
            if isinstance(event, ev.Ending) or not is_past_wait(self._segment.run, cursor):
                self._stop(event)
        else:
            if narration := self._narrator.narrate(event):
                self._writer.write("reasoning", "narration", narration)
            if event.session_id == self._session_id:
                self._add_own(event)
            elif isinstance(event, ev.ToolCallFinished) and self._writer.has_call(event.result.call_id):
                self._writer.finish_call(event.result)  # a member's call, which was shown for its approval
        return b""

    def flush(self) -> bytes:
        return self._writer.take()

    def error_frame(self, reason: str) -> bytes:
        self._fail(Failure("interrupted", reason))
        return self.flush()

    def _add_own(self, event: ev.Event) -> None:
        writer = self._writer
        match event:
            case ev.ReasoningDelta():
                self._begin_response(event.message_id)
                writer.write("reasoning", event.message_id, event.text)
            case ev.MessageFinished():
                self._begin_response(event.message_id)
                writer.close_part()
            case ev.MessageRetracted() if event.message_id == writer.last_text:
                writer.write("text", "withdrawal", WITHDRAWN)
            case ev.ToolCallStarted(kind="question"):  # its question is asked as text
                self._question_calls.add(event.call_id)
            case ev.ToolCallStarted():
                writer.start_call(call_fields(event.call_id, event.name, event.arguments))
            case ev.ToolCallFinished(result=result) if writer.has_call(result.call_id):
                writer.finish_call(result)
            case ev.ToolCallFinished(result=result) if result.call_id not in self._question_calls:
                writer.start_call(call_fields(result.call_id, result.name, self._arguments_of(result)))
                writer.finish_call(result)
            case ev.SpeakerChanged():
                writer.add("message-metadata", messageMetadata={"agent": event.node})
            case _:
                pass

    def _arguments_of(self, result: ToolResult) -> Fields:
        """The arguments of a call that began in another message. They are known if it was asked about."""
        return next((i.arguments for i in self._segment.all_interrupts if i.call_id == result.call_id), Fields())

    def _begin_response(self, message_id: str) -> None:
        if message_id != self._response_id:
            self._response_id = message_id
            self._writer.start_step()

    def _stop(self, event: ev.Ending | ev.RunWaiting) -> None:
        match event:
            case ev.RunWaiting():
                self._wait(event)
            case ev.RunCompleted():
                self._complete(event.reply)
            case ev.RunFailed():
                self._fail(event.error)
            case ev.RunCancelled():
                self._fail(CANCELLED)

    def _wait(self, event: ev.RunWaiting) -> None:
        approvals, text = split_wait(event.interrupts, self._caller)
        if approvals:
            self._writer.ask(approvals)
        else:
            self._writer.leave_answered_step()
        if text:
            self._writer.write("text", "waiting", text)
        self._finish("tool-calls" if approvals else "stop", event.usage)

    def _complete(self, reply: Reply) -> None:
        self._writer.leave_answered_step()
        self._writer.add_files(reply.files)
        for call in reply.client_calls:
            self._writer.start_call(call_fields(call.id, call.name, call.arguments, is_clients=True))
        self._finish(_FINISH_REASONS[reply.stop_reason], reply.usage)

    def _finish(self, reason: str, usage: Usage) -> None:
        tokens = {"inputTokens": usage.input_tokens, "outputTokens": usage.output_tokens}
        metadata = {"runId": self._segment.run.id, "usage": {**tokens, "totalTokens": usage.total_tokens}}
        self._writer.end("finish", finishReason=reason, messageMetadata=metadata)

    def _fail(self, failure: Failure) -> None:
        self._writer.abandon_calls()
        self._writer.add("message-metadata", messageMetadata={"runId": self._segment.run.id, "error": as_json(failure)})
        self._writer.end("error", errorText=failure.message)


class UiChunkWriter:
    """Buffers chunks, and tracks the steps, parts and calls that the client's message has.

    The SDK fails a chat on a delta without a start, and on the result of a call that is not in the message. It sends
    answers by itself once every call in the message's last step has a result or an answer, and one has an answer.
    """

    def __init__(self, continued: UiMessage | None) -> None:
        self.last_text: str | None = None
        """The passage that the latest text part belongs to."""
        parts = continued.parts if continued else []
        calls = [part for part in parts if part.tool_call_id]
        self._frames: list[bytes] = []
        self._calls = {part.tool_call_id for part in calls}
        self._unfinished = {part.tool_call_id for part in calls if not (part.state or "").startswith("output-")}
        self._answered = {part.tool_call_id for part in calls if part.state == "approval-responded"}
        self._rejected = {p.tool_call_id: p for p in calls if p.approval and p.approval.approved is False}
        self._step_calls = (
            {part.tool_call_id for part in continued.steps[-1]} & self._calls if continued else set[str]()
        )
        self._sources: set[str] = set()
        self._has_step = False
        self._part: tuple[str, str] | None = None
        """The channel and the passage of the part that is open."""
        self._part_count = 0
        self._delta_head = b""

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def add(self, kind: str, **fields: object) -> None:
        self._frames.append(sse_frame({"type": kind, **fields}))

    def end(self, kind: str, **fields: object) -> None:
        self._finish_step()
        self.add(kind, **fields)
        self._frames.append(DONE_FRAME)

    def start_step(self) -> None:
        self._finish_step()
        self.add("start-step")
        self._has_step = True
        self._step_calls.clear()

    def leave_answered_step(self) -> None:
        """Make sure that the message's last step is a new one, or the client would send its answers again."""
        if not self._has_step:
            self.start_step()

    def write(self, channel: Channel, passage: str, text: str) -> None:
        if self._part != (channel, passage):
            self.close_part()
            self._part = channel, passage
            self._part_count += 1
            self.add(f"{channel}-start", id=str(self._part_count))
            self._delta_head = b'data: {"type":"%s-delta","id":"%d","delta":' % (channel.encode(), self._part_count)
            if channel == "text":
                self.last_text = passage
            elif passage == "narration":
                text = text.removeprefix("\n\n") or text
        self._frames.append(b"%s%s}\n\n" % (self._delta_head, encode_json(text)))

    def close_part(self) -> None:
        if self._part:
            self.add(f"{self._part[0]}-end", id=str(self._part_count))
            self._part = None

    def add_files(self, files: Sequence[File]) -> None:
        self.close_part()
        self._frames += (sse_frame(file_part(file)) for file in files)

    def has_call(self, call_id: str) -> bool:
        return call_id in self._calls

    def start_call(self, call: Fields) -> None:
        """Add a call to the current step, or update it there."""
        self.close_part()
        self.add("tool-input-available", **call, dynamic=True)
        for ids in self._calls, self._unfinished, self._step_calls:
            ids.add(call["toolCallId"])

    def finish_call(self, result: ToolResult) -> None:
        call_id = result.call_id
        self._unfinished.discard(call_id)
        if rejected := self._rejected.get(call_id):
            self.add("tool-output-denied", toolCallId=call_id)
            if result.outcome == "rejected":
                return
            # Someone else approved it first. The SDK allows no output in a part that the user has rejected.
            call_id += "-approved"
            self.add("tool-input-available", **call_fields(call_id, result.name, rejected.call.arguments), dynamic=True)
        if result.outcome == "success":
            self.add("tool-output-available", toolCallId=call_id, output=as_json(result.content))
        else:
            self.add("tool-output-error", toolCallId=call_id, errorText=as_text(result.content))
        self._frames += map(sse_frame, source_parts(result, self._sources))

    def abandon_calls(self) -> None:
        for call_id in sorted(self._unfinished):
            self.finish_call(ToolResult(call_id, "", UNFINISHED_CALL, "rejected"))

    def ask(self, approvals: Sequence[Interrupt]) -> None:
        """Request approvals in a step in which no other call is open, such as one that waits for its subagent."""
        calls = [asked_call_fields(approval) for approval in approvals]
        asked = {call["toolCallId"] for call in calls}
        if asked.isdisjoint(self._step_calls):
            self.start_step()
        for call_id in sorted((self._step_calls & self._unfinished) - asked - self._answered):
            self.add("tool-output-available", toolCallId=call_id, output=_WAITING_CALL)
        for approval, call in zip(approvals, calls, strict=True):
            self.start_call(call)
            reason = {"reason": approval.reason} if approval.reason else {}
            self.add("tool-approval-request", approvalId=approval.id, toolCallId=call["toolCallId"], **reason)

    def _finish_step(self) -> None:
        self.close_part()
        if self._has_step:
            self.add("finish-step")
