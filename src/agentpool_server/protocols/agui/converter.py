"""A run's events as AG-UI's.

Writes messages to a client, and keeps track of what the client then holds.

That makes two things possible: void text is taken back with a snapshot of everything else, and a run can be told
again from its start to a client that has seen some of it.

The steps and subagents that are open on a client. A subagent's id is that of its session.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, count
from typing import Any

import jsonpatch
from ag_ui import core as ag

from agentpool import events as ev
from agentpool.events import ReasoningDelta, SpawnSessionEnd, SpawnSessionStart, StepFinished, StepStarted, TextDelta
from agentpool.interrupts import Interrupt
from agentpool.messages import Reply, Usage
from agentpool.records import Cursor, Run
from agentpool_server.protocols.agui.messages import (
    frames,
    reasoning_id,
    run_started,
    write_call,
    write_result,
    write_state,
)
from agentpool_server.protocols.agui.thread import write_interrupt
from agentpool_server.shared.streams import EventConverter, encode, frame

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


class AguiStepTracker:
    def __init__(self) -> None:
        self._steps: dict[str, tuple[str, str | None]] = {}
        """The name and the subagent of each open step, by its path."""
        self._started: set[str] = set()
        self._open: list[str] = []

    def start_step(self, step: StepStarted, subagent: str | None) -> bytes:
        if step.path in self._steps:  # the run was taken over after a crash
            return b""
        # One agent cannot have two open steps of one name, as the items of a map would be.
        names = chain([step.name], (f"{step.name} ({number})" for number in count(2)))
        name = next(name for name in names if (name, subagent) not in self._steps.values())
        self._steps[step.path] = name, subagent
        return frames(ag.StepStartedEvent(step_name=name, subagent_run_id=subagent))

    def finish_step(self, step: StepFinished) -> bytes:
        return self._finish_step(step.path) if step.path in self._steps else b""

    def start_subagent(self, spawn: SpawnSessionStart, parent: str | None) -> bytes:
        if spawn.child_session_id in self._started:
            return b""
        self._started.add(spawn.child_session_id)
        self._open.append(spawn.child_session_id)
        started = ag.SubagentStartedEvent(
            subagent_run_id=spawn.child_session_id,
            name=spawn.node,
            parent_subagent_run_id=parent,
            parent_tool_call_id=spawn.call_id,
        )
        return frames(started)

    def finish_subagent(self, end: SpawnSessionEnd) -> bytes:
        """One that pauses stays open until `close`: its interrupts are not yet known, and an id cannot start twice."""
        child = end.child_session_id
        if end.status == "waiting" or child not in self._open:
            return b""
        self._open.remove(child)
        if end.status == "completed":
            return frames(ag.SubagentFinishedEvent(subagent_run_id=child, outcome=ag.SubagentFinishedSuccessOutcome()))
        if end.error:
            return frames(ag.SubagentErrorEvent(subagent_run_id=child, message=end.error.message, code=end.error.code))
        return frames(_cancelled(child))

    def close(self, interrupts: Sequence[Interrupt] = ()) -> bytes:
        """Finish everything, the innermost first. Subagents are suspended if the run waits, and else cancelled."""
        steps = b"".join([self._finish_step(path) for path in reversed(list(self._steps))])
        asking: dict[str, list[str]] = {}
        for interrupt in interrupts:
            asking.setdefault(interrupt.asking_session_id, []).append(interrupt.id)
        events: list[ag.BaseEvent] = []
        while self._open:
            child = self._open.pop()
            outcome = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=asking.get(child))
            suspended = ag.SubagentFinishedEvent(subagent_run_id=child, outcome=outcome)
            events.append(suspended if interrupts else _cancelled(child))
        return steps + frames(*events)

    def _finish_step(self, path: str) -> bytes:
        name, subagent = self._steps.pop(path)
        return frames(ag.StepFinishedEvent(step_name=name, subagent_run_id=subagent))


def _cancelled(subagent: str) -> ag.SubagentErrorEvent:
    return ag.SubagentErrorEvent(subagent_run_id=subagent, message="It was cancelled.", code="cancelled")


class AguiConverter(EventConverter):
    """One AG-UI run, which is the stretch of a run of ours up to its next wait. `state` is what it begins with."""

    joins_deltas = True

    def __init__(self, asked: ag.RunAgentInput, run: Run, state: Any) -> None:
        self._asked = asked
        self._run = run
        self._state: Any = state
        self._conversation = AguiMessageWriter(asked.messages)
        self._outline = AguiStepTracker()
        said = [m.id for m in asked.messages if m.role == "assistant" and m.subagent_run_id is None]
        self._last_message = said[-1] if said else None
        """The one that calls to the client's tools belong to. After an approval it was sent in an earlier stream."""

    def start(self) -> bytes:
        snapshot = [] if self._state is None else [ag.StateSnapshotEvent(snapshot=self._state)]
        return frames(run_started(self._asked), *snapshot)

    def convert(self, event: ev.Event, cursor: Cursor) -> bytes:
        subagent = None if event.session_id == self._run.session_id else event.session_id
        if isinstance(event, ev.TextDelta | ev.ReasoningDelta):
            return self._conversation.write(event, subagent)
        if isinstance(event, ev.Ending | ev.RunWaiting):
            answered = isinstance(event, ev.RunWaiting) and cursor.position < self._run.position
            return b"" if answered else self._conversation.close_all() + self._stop(event)
        return self._progress(event, subagent)

    def cut(self, reason: str) -> bytes:
        return self._conversation.close_all() + self._error(reason, "interrupted")

    def _progress(self, event: ev.Event, subagent: str | None) -> bytes:
        match event:
            case ev.MessageFinished():
                if subagent is None:
                    self._last_message = event.message_id
                return self._conversation.close(event.session_id)
            case ev.MessageRetracted():
                return self._conversation.retract(event.message_id)
            case ev.ToolCallStarted():
                call = write_call(event.call_id, event.name, event.arguments)
                return self._conversation.call(event.message_id, call, subagent)
            case ev.ToolCallFinished():
                return self._conversation.result(write_result(event.message_id, event.result, subagent))
            case ev.StepStarted():
                return self._outline.start_step(event, subagent)
            case ev.StepFinished():
                return self._outline.finish_step(event)
            case ev.SpawnSessionStart():
                return self._outline.start_subagent(event, subagent)
            case ev.SpawnSessionEnd():
                return self._conversation.close(event.child_session_id) + self._outline.finish_subagent(event)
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

    def _stop(self, event: ev.Ending | ev.RunWaiting) -> bytes:
        match event:
            case ev.RunCompleted():
                return self._outline.close() + self._complete(event.reply)
            case ev.RunWaiting():
                outcome = ag.RunFinishedInterruptOutcome(interrupts=list(map(write_interrupt, event.interrupts)))
                return self._outline.close(event.interrupts) + self._finish(outcome, usage=self._usage(event.usage))
            case ev.RunCancelled():
                return self._outline.close() + self._finish(ag.RunFinishedCancelledOutcome())
            case ev.RunFailed():
                return self._error(event.error.message, event.error.code)

    def _complete(self, reply: Reply) -> bytes:
        calls = [write_call(call.id, call.name, call.arguments) for call in reply.client_calls]
        handed_over = b"".join([self._conversation.call(self._last_message, call, None) for call in calls])
        return handed_over + self._finish(
            ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[call.id for call in calls] or None),
            usage=self._usage(reply.usage),
            result=None if calls else reply.content,
            metadata={"stopReason": reply.stop_reason} if reply.stop_reason in ("max_tokens", "refusal") else None,
        )

    def _finish(self, outcome: ag.RunFinishedOutcome, **fields: Any) -> bytes:
        asked = self._asked
        return frames(ag.RunFinishedEvent(thread_id=asked.thread_id, run_id=asked.run_id, outcome=outcome, **fields))

    def _error(self, message: str, code: str) -> bytes:
        return self._outline.close() + frames(ag.RunErrorEvent(message=message, code=code))

    def _usage(self, total: Usage) -> list[ag.TokenUsage] | None:
        """What was used since this request came, so that a client can add up its runs."""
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
    return frame({"type": ag.EventType.STATE_DELTA, "delta": patch}) if patch else b""
