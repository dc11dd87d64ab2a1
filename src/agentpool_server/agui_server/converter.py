"""A run's events as AG-UI's."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import jsonpatch
from ag_ui import core as ag

from agentpool import events as ev
from agentpool.messages import Reply, Usage
from agentpool.store import Cursor, Run
from agentpool_server.agui_server.conversation import AguiMessageWriter
from agentpool_server.agui_server.interrupts import write_interrupt
from agentpool_server.agui_server.messages import write_call, write_result
from agentpool_server.agui_server.outline import AguiStepTracker
from agentpool_server.agui_server.wire import frames, run_started, write_state
from agentpool_server.sse import EventConverter, frame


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
