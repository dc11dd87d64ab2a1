"""Converts a run's events to AG-UI's event frames."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, count
from typing import Any

import jsonpatch
from ag_ui import core as ag

from agentpool import events as ev
from agentpool.ids import new_id
from agentpool.interrupts import Interrupt
from agentpool.messages import Reply, Usage
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool_server.protocols.agui.messages import (
    frames,
    reasoning_id,
    run_started,
    write_call,
    write_outcome,
    write_result,
    write_state,
)
from agentpool_server.shared.consumers import is_past_wait
from agentpool_server.shared.files import MAX_INLINE_SIZE, links_after
from agentpool_server.shared.streams import EventConverter, sse_frame
from agentpool_server.shared.text_approvals import split_by_answerer, waiting_notice
from agentpool_server.shared.web import encode_json

_Delta = ev.TextDelta | ev.ReasoningDelta


class AguiConverter(EventConverter):
    """Writes one AG-UI run, which is a run segment: it ends when the run waits or ends."""

    joins_deltas = True
    inlines_files_up_to = MAX_INLINE_SIZE

    def __init__(self, body: ag.RunAgentInput, run: Run, caller: Caller, state: Any, notice: str = "") -> None:
        """`state` is the shared state at the start of the segment. A `notice` is sent first, as a message."""
        self._notice = notice
        self._body = body
        self._run = run
        self._caller = caller
        self._state: Any = state
        self._messages = AguiMessageWriter(body.messages)
        self._steps = AguiStepTracker()
        replies = [m.id for m in body.messages if m.role == "assistant" and m.subagent_run_id is None]
        self._last_message_id = replies[-1] if replies else None
        """The parent of any calls to the client's tools. After an approval, an earlier stream sent that message."""

    def start(self) -> bytes:
        snapshot = [] if self._state is None else [ag.StateSnapshotEvent(snapshot=self._state)]
        started = frames(run_started(self._body), *snapshot)
        return started + self._write_notice(f"{new_id('msg')}-notice", self._notice) if self._notice else started

    def convert(self, event: ev.Event, cursor: Cursor) -> bytes:
        subagent = None if event.session_id == self._run.session_id else event.session_id
        if isinstance(event, _Delta):
            return self._messages.write_delta(event, subagent)
        if isinstance(event, ev.Ending | ev.RunWaiting):
            already_answered = isinstance(event, ev.RunWaiting) and is_past_wait(self._run, cursor)
            return b"" if already_answered else self._messages.close_all() + self._convert_stop(event)
        return self._convert_progress(event, subagent)

    def error_frame(self, reason: str) -> bytes:
        return self._messages.close_all() + self._error(reason, "interrupted")

    def _convert_progress(self, event: ev.Event, subagent: str | None) -> bytes:
        match event:
            case ev.MessageFinished():
                if subagent is None:
                    self._last_message_id = event.message_id
                return self._messages.close(event.session_id)
            case ev.MessageRetracted():
                return self._messages.retract(event.message_id)
            case ev.ToolCallStarted():
                call = write_call(event.call_id, event.name, event.arguments)
                return self._messages.write_call(event.message_id, call, subagent)
            case ev.ToolCallFinished():
                return self._messages.write_result(write_result(event.message_id, event.result, subagent))
            case ev.StepStarted():
                return self._steps.start_step(event, subagent)
            case ev.StepFinished():
                return self._steps.finish_step(event.path)
            case ev.SpawnSessionStart():
                return self._steps.start_subagent(event, subagent)
            case ev.SpawnSessionEnd():
                return self._messages.close(event.child_session_id) + self._steps.finish_subagent(event)
            case ev.SpeakerChanged():
                self._messages.speakers[subagent] = event.node
                return b""
            case ev.StateChanged():
                before, self._state = self._state, write_state(event.state)
                return _state_change(before, self._state)
            case ev.PlanUpdated():
                plan = ag.ActivitySnapshotEvent(
                    message_id=f"{event.session_id}-plan",
                    activity_type="plan",
                    content={"entries": [asdict(entry) for entry in event.entries]},
                    subagent_run_id=subagent,
                )
                return frames(plan)
            case _:
                return b""

    def _convert_stop(self, event: ev.Ending | ev.RunWaiting) -> bytes:
        match event:
            case ev.RunCompleted():
                return self._steps.close() + self._write_links(event) + self._complete(event.reply)
            case ev.RunWaiting():
                return self._wait(event)
            case ev.RunCancelled():
                return self._steps.close() + self._finish(ag.RunFinishedCancelledOutcome())
            case ev.RunFailed():
                return self._error(event.error.message, event.error.code)

    def _wait(self, event: ev.RunWaiting) -> bytes:
        """A client must answer each interrupt before it can go on, so those for others are only told as a message."""
        own, others = split_by_answerer(event.interrupts, self._caller)
        written = self._steps.close(own, is_waiting=True)
        if others:
            written += self._write_notice(f"{others[0].id}-notice", waiting_notice(others))
        return written + self._finish(write_outcome(own), usage=self._usage(event.usage))

    def _write_notice(self, message_id: str, text: str) -> bytes:
        notice = ev.TextDelta(self._run.session_id, message_id, text)
        return self._messages.write_delta(notice, None) + self._messages.close_all()

    def _write_links(self, ending: ev.RunCompleted) -> bytes:
        """An assistant's message has only text, so links to its files are added to that."""
        if not (links := links_after(ending.reply)):
            return b""
        delta = ev.TextDelta(ending.session_id, self._last_message_id or ending.run_id, links)
        return self._messages.write_delta(delta, None) + self._messages.close_all()

    def _complete(self, reply: Reply) -> bytes:
        calls = [write_call(call.id, call.name, call.arguments) for call in reply.client_calls]
        call_frames = b"".join([self._messages.write_call(self._last_message_id, call, None) for call in calls])
        return call_frames + self._finish(
            ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[call.id for call in calls] or None),
            usage=self._usage(reply.usage),
            result=None if calls else reply.content,
            metadata={"stopReason": reply.stop_reason} if reply.stop_reason in ("max_tokens", "refusal") else None,
        )

    def _finish(self, outcome: ag.RunFinishedOutcome, **fields: Any) -> bytes:
        body = self._body
        return frames(ag.RunFinishedEvent(thread_id=body.thread_id, run_id=body.run_id, outcome=outcome, **fields))

    def _error(self, message: str, code: str) -> bytes:
        return self._steps.close() + frames(ag.RunErrorEvent(message=message, code=code))

    def _usage(self, total: Usage) -> list[ag.TokenUsage] | None:
        """The tokens used since this request arrived, so that a client can add up its runs."""
        used = total - self._run.usage
        if used.total_tokens <= 0:
            return None
        tokens = ag.TokenUsage(
            input_tokens=used.input_tokens,
            output_tokens=used.output_tokens,
            total_tokens=used.total_tokens,
            reasoning_tokens=used.reasoning_tokens or None,
            cached_input_tokens=used.cached_tokens or None,
        )
        return [tokens]


def _state_change(before: Any, after: Any) -> bytes:
    if type(before) is not dict or type(after) is not dict:
        return frames(ag.StateSnapshotEvent(snapshot=after))
    patch = list(jsonpatch.make_patch(before, after))
    return sse_frame({"type": ag.EventType.STATE_DELTA, "delta": patch}) if patch else b""


@dataclass(slots=True)
class _OpenMessage:
    """A message that has been started on the client and not yet ended."""

    first_delta: _Delta
    message: ag.AssistantMessage | ag.ReasoningMessage
    frame_prefix: bytes
    """A content frame up to its delta, rendered once to keep tokens cheap."""
    end_frames: bytes
    texts: list[str] = field(default_factory=list[str])

    def write(self, text: str) -> bytes:
        self.texts.append(text)
        return b"%s%s}\n\n" % (self.frame_prefix, encode_json(text))

    def close(self) -> bytes:
        self.message.content = (self.message.content or "") + "".join(self.texts)
        return self.end_frames


class AguiMessageWriter:
    """Writes message events, and mirrors the messages that the client holds.

    The mirror is needed to retract a message, which takes a snapshot of all the others, and to replay a run from its
    start without repeating what the client has already seen.
    """

    def __init__(self, known: Sequence[ag.Message]) -> None:
        self._messages = {message.id: message for message in known}
        self._open: dict[str, _OpenMessage] = {}
        """By session id."""
        self._to_skip = {m.id: len(m.content or "") for m in known if m.role == "assistant" or m.role == "reasoning"}
        """By message id, how many characters the client already has beyond this stream's position."""
        self.speakers: dict[str | None, str] = {}
        """The node that writes after a handoff, by subagent."""
        self._known_calls = {call.id for m in known if m.role == "assistant" for call in m.tool_calls or ()}

    def write_delta(self, delta: _Delta, subagent: str | None) -> bytes:
        current = self._open.get(delta.session_id)
        if current and current.first_delta.message_id == delta.message_id and current.first_delta.type == delta.type:
            return current.write(delta.text)
        closed = self.close(delta.session_id)
        message_id = delta.message_id if isinstance(delta, ev.TextDelta) else reasoning_id(delta.message_id)
        skip = self._to_skip.pop(message_id, 0)
        if skip >= len(delta.text):
            self._to_skip[message_id] = skip - len(delta.text)
            return closed
        started = self._start(delta, message_id, subagent)
        return closed + started + self._open[delta.session_id].write(delta.text[skip:])

    def close(self, session_id: str) -> bytes:
        return message.close() if (message := self._open.pop(session_id, None)) else b""

    def close_all(self) -> bytes:
        return b"".join([self.close(session_id) for session_id in list(self._open)])

    def retract(self, message_id: str) -> bytes:
        """Send a snapshot without the message. Other open messages are closed, and their next delta reopens them."""
        closed = self.close_all()
        for retracted_id in message_id, reasoning_id(message_id):
            self._messages.pop(retracted_id, None)
        return closed + frames(ag.MessagesSnapshotEvent(messages=list(self._messages.values())))

    def write_call(self, message_id: str | None, call: ag.ToolCall, subagent: str | None) -> bytes:
        if call.id in self._known_calls:
            return b""
        message = self._assistant_message(message_id or call.id, subagent)
        message.tool_calls = [*(message.tool_calls or ()), call]
        ids: dict[str, Any] = {"tool_call_id": call.id, "subagent_run_id": subagent}
        return frames(
            ag.ToolCallStartEvent(tool_call_name=call.function.name, parent_message_id=message_id, **ids),
            ag.ToolCallArgsEvent(delta=call.function.arguments, **ids),
            ag.ToolCallEndEvent(**ids),
        )

    def write_result(self, message: ag.ToolMessage) -> bytes:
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

    def _assistant_message(self, message_id: str, subagent: str | None) -> ag.AssistantMessage:
        if not isinstance(message := self._messages.get(message_id), ag.AssistantMessage):
            message = ag.AssistantMessage(id=message_id, name=self.speakers.get(subagent), subagent_run_id=subagent)
            self._messages[message_id] = message
        return message

    def _start(self, delta: _Delta, message_id: str, subagent: str | None) -> bytes:
        ids: dict[str, Any] = {"message_id": message_id, "subagent_run_id": subagent}
        if isinstance(delta, ev.TextDelta):
            message, content_type = self._assistant_message(message_id, subagent), ag.EventType.TEXT_MESSAGE_CONTENT
            start_frames = frames(ag.TextMessageStartEvent(role="assistant", name=message.name, **ids))
            end_frames = frames(ag.TextMessageEndEvent(**ids))
        else:
            if not isinstance(message := self._messages.get(message_id), ag.ReasoningMessage):
                message = ag.ReasoningMessage(id=message_id, content="", subagent_run_id=subagent)
            self._messages[message_id], content_type = message, ag.EventType.REASONING_MESSAGE_CONTENT
            start_frames = frames(ag.ReasoningStartEvent(**ids), ag.ReasoningMessageStartEvent(**ids))
            end_frames = frames(ag.ReasoningMessageEndEvent(**ids), ag.ReasoningEndEvent(**ids))
        fields = {"type": content_type.value, "messageId": message_id} | (
            {"subagentRunId": subagent} if subagent else {}
        )
        prefix = b'data: %s,"delta":' % encode_json(fields)[:-1]
        self._open[delta.session_id] = _OpenMessage(delta, message, prefix, end_frames)
        return start_frames


class AguiStepTracker:
    """Writes step and subagent events, and tracks which are open on the client. A subagent's id is its session's."""

    def __init__(self) -> None:
        self._open_steps: dict[str, tuple[str, str | None]] = {}
        """The name and the subagent of each step, by its path."""
        self._started_subagents: set[str] = set()
        self._open_subagents: list[str] = []

    def start_step(self, step: ev.StepStarted, subagent: str | None) -> bytes:
        if step.path in self._open_steps:  # the run was taken over after a crash
            return b""
        # AG-UI forbids two open steps with one name in one agent, which the items of a map would be.
        names = chain([step.name], (f"{step.name} ({number})" for number in count(2)))
        name = next(name for name in names if (name, subagent) not in self._open_steps.values())
        self._open_steps[step.path] = name, subagent
        return frames(ag.StepStartedEvent(step_name=name, subagent_run_id=subagent))

    def finish_step(self, path: str) -> bytes:
        if path not in self._open_steps:
            return b""
        name, subagent = self._open_steps.pop(path)
        return frames(ag.StepFinishedEvent(step_name=name, subagent_run_id=subagent))

    def start_subagent(self, spawn: ev.SpawnSessionStart, parent: str | None) -> bytes:
        if (child := spawn.child_session_id) in self._started_subagents:
            return b""
        self._started_subagents.add(child)
        self._open_subagents.append(child)
        started = ag.SubagentStartedEvent(
            subagent_run_id=child, name=spawn.node, parent_subagent_run_id=parent, parent_tool_call_id=spawn.call_id
        )
        return frames(started)

    def finish_subagent(self, end: ev.SpawnSessionEnd) -> bytes:
        """A waiting subagent stays open until `close`: its interrupts are not yet known, and it cannot start twice."""
        child = end.child_session_id
        if end.status == "waiting" or child not in self._open_subagents:
            return b""
        self._open_subagents.remove(child)
        if end.status == "completed":
            return frames(ag.SubagentFinishedEvent(subagent_run_id=child, outcome=ag.SubagentFinishedSuccessOutcome()))
        if end.error:
            return frames(ag.SubagentErrorEvent(subagent_run_id=child, message=end.error.message, code=end.error.code))
        return frames(_subagent_cancelled(child))

    def close(self, interrupts: Sequence[Interrupt] = (), *, is_waiting: bool = False) -> bytes:
        """Finish everything, innermost first. Subagents are suspended if the run waits, or else cancelled."""
        steps = b"".join([self.finish_step(path) for path in reversed(list(self._open_steps))])
        events: list[ag.BaseEvent] = []
        while self._open_subagents:
            child = self._open_subagents.pop()
            interrupt_ids = [interrupt.id for interrupt in interrupts if interrupt.asking_session_id == child]
            outcome = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=interrupt_ids or None)
            suspended = ag.SubagentFinishedEvent(subagent_run_id=child, outcome=outcome)
            events.append(suspended if is_waiting else _subagent_cancelled(child))
        return steps + frames(*events)


def _subagent_cancelled(subagent: str) -> ag.SubagentErrorEvent:
    return ag.SubagentErrorEvent(subagent_run_id=subagent, message="It was cancelled.", code="cancelled")
