"""The events of a run: one closed union, independent of every protocol.

A run has one log, which also holds the events of its members and subagents under their own `session_id`. So one
cursor resumes the whole tree, and no child's event can arrive after its parent's ending.

    RunStarted  ...  (RunWaiting  InterruptClosed+  RunResumed  ...)*  RunCompleted | RunFailed | RunCancelled

A run that is cancelled while queued has only its ending. An ending closes whatever is still open: after a failure or
a cancellation, tool calls, steps and child sessions may lack their own last event.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from agentpool.decoding import repair_fields
from agentpool.errors import Failure, RunError
from agentpool.interrupts import AnswerNeeded, Interrupt
from agentpool.messages import Message, MessageStatus, Reasoning, Reply, Text, ToolCall, ToolKind, ToolResult, Usage

__all__ = [
    "Ending",
    "Event",
    "InterruptClosed",
    "MessageFinished",
    "MessageRetracted",
    "PlanEntry",
    "PlanUpdated",
    "ReasoningDelta",
    "RunCancelled",
    "RunCompleted",
    "RunFailed",
    "RunResumed",
    "RunStarted",
    "RunSteered",
    "RunWaiting",
    "SpawnSessionEnd",
    "SpawnSessionStart",
    "SpeakerChanged",
    "StateChanged",
    "StepFinished",
    "StepStarted",
    "TextDelta",
    "ToolCallFinished",
    "ToolCallStarted",
]

Progress = Literal["completed", "failed", "cancelled", "waiting"]


@dataclass(frozen=True, slots=True)
class RunStarted:
    session_id: str
    run_id: str
    node: str
    type: Literal["run_started"] = "run_started"


@dataclass(frozen=True, slots=True)
class RunWaiting:
    """The run is paused until all these interrupts are answered. Sent again, with the rest, if only some are."""

    session_id: str
    run_id: str
    interrupts: tuple[Interrupt, ...]
    usage: Usage
    type: Literal["run_waiting"] = "run_waiting"


@dataclass(frozen=True, slots=True)
class InterruptClosed:
    session_id: str
    interrupt: Interrupt
    type: Literal["interrupt_closed"] = "interrupt_closed"


@dataclass(frozen=True, slots=True)
class RunResumed:
    """The run continues, after its interrupts were answered, after a crash, or to answer a steering message."""

    session_id: str
    run_id: str
    node: str
    type: Literal["run_resumed"] = "run_resumed"


@dataclass(frozen=True, slots=True)
class RunSteered:
    """A steering message has joined the transcript of this session, which may be a member's."""

    session_id: str
    run_id: str
    message_id: str
    type: Literal["run_steered"] = "run_steered"


@dataclass(frozen=True, slots=True)
class RunCompleted:
    """`reply.text` has already been sent as the text of the session's last message."""

    session_id: str
    run_id: str
    reply: Reply
    type: Literal["run_completed"] = "run_completed"


@dataclass(frozen=True, slots=True)
class RunFailed:
    session_id: str
    run_id: str
    error: Failure
    type: Literal["run_failed"] = "run_failed"


@dataclass(frozen=True, slots=True)
class RunCancelled:
    session_id: str
    run_id: str
    type: Literal["run_cancelled"] = "run_cancelled"


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More text, never empty. A session writes one message at a time; `message_id` is its id in the transcript."""

    session_id: str
    message_id: str
    text: str
    type: Literal["text_delta"] = "text_delta"


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    session_id: str
    message_id: str
    text: str
    type: Literal["reasoning_delta"] = "reasoning_delta"


@dataclass(frozen=True, slots=True)
class MessageFinished:
    """No more text belongs to this message. Its tool calls, if any, follow."""

    session_id: str
    message_id: str
    status: MessageStatus = "complete"
    model: str | None = None
    usage: Usage | None = None
    type: Literal["message_finished"] = "message_finished"


@dataclass(frozen=True, slots=True)
class MessageRetracted:
    """Discard what was streamed for this message. A retry or a takeover writes a replacement."""

    session_id: str
    message_id: str
    type: Literal["message_retracted"] = "message_retracted"


@dataclass(frozen=True, slots=True)
class ToolCallStarted:
    """The model asked for one of the agent's tools, which may still need approval. Sent once for each call."""

    session_id: str
    message_id: str
    call_id: str
    name: str
    arguments: dict[str, Any]
    kind: ToolKind = "other"
    paths: tuple[str, ...] = ()
    """The absolute paths of the files and folders that the call names."""
    type: Literal["tool_call_started"] = "tool_call_started"


@dataclass(frozen=True, slots=True)
class ToolCallFinished:
    """A tool call has its result. `message_id` names the transcript's message that holds it."""

    session_id: str
    message_id: str
    result: ToolResult
    type: Literal["tool_call_finished"] = "tool_call_finished"


@dataclass(frozen=True, slots=True)
class PlanEntry:
    text: str
    status: Literal["pending", "in_progress", "completed"] = "pending"

    def __post_init__(self) -> None:
        repair_fields(self, "text")


@dataclass(frozen=True, slots=True)
class PlanUpdated:
    """The agent's whole current plan."""

    session_id: str
    entries: tuple[PlanEntry, ...]
    type: Literal["plan_updated"] = "plan_updated"


@dataclass(frozen=True, slots=True)
class StateChanged:
    """The whole current state that the session shares with its clients."""

    session_id: str
    state: Any
    type: Literal["state_changed"] = "state_changed"


@dataclass(frozen=True, slots=True)
class StepStarted:
    """A step of a team or graph begins. `path` is unique in the run; `name` recurs in loops and maps."""

    session_id: str
    path: str
    name: str
    type: Literal["step_started"] = "step_started"


@dataclass(frozen=True, slots=True)
class StepFinished:
    session_id: str
    path: str
    name: str
    status: Progress
    type: Literal["step_finished"] = "step_finished"


@dataclass(frozen=True, slots=True)
class SpawnSessionStart:
    """A member or subagent starts, or continues if `resumed`. `call_id` is the tool call that delegated to it."""

    session_id: str
    child_session_id: str
    node: str
    call_id: str | None = None
    resumed: bool = False
    type: Literal["spawn_session_start"] = "spawn_session_start"


@dataclass(frozen=True, slots=True)
class SpawnSessionEnd:
    """A member or subagent has ended or, with the status `waiting`, paused."""

    session_id: str
    child_session_id: str
    node: str
    status: Progress
    error: Failure | None = None
    type: Literal["spawn_session_end"] = "spawn_session_end"


@dataclass(frozen=True, slots=True)
class SpeakerChanged:
    """From here on, `node` answers in this session in place of `previous`.

    `reason` is the model's, for a handoff that has just been made. It is null if an earlier handoff still holds.
    """

    session_id: str
    node: str
    previous: str
    reason: str | None = None
    type: Literal["speaker_changed"] = "speaker_changed"


Ending = RunCompleted | RunFailed | RunCancelled

Event = (
    RunStarted
    | RunWaiting
    | InterruptClosed
    | RunResumed
    | RunSteered
    | Ending
    | TextDelta
    | ReasoningDelta
    | MessageFinished
    | MessageRetracted
    | ToolCallStarted
    | ToolCallFinished
    | PlanUpdated
    | StateChanged
    | StepStarted
    | StepFinished
    | SpawnSessionStart
    | SpawnSessionEnd
    | SpeakerChanged
)


def replay(session_id: str, messages: Iterable[Message]) -> Iterator[Event]:
    """Convert stored messages back to events. A user's message gives none."""
    for message in messages:
        if message.role == "assistant":
            for part in message.parts:
                if isinstance(part, Text) and part.text:
                    yield TextDelta(session_id, message.id, part.text)
                elif isinstance(part, Reasoning) and part.text:
                    yield ReasoningDelta(session_id, message.id, part.text)
            yield MessageFinished(session_id, message.id, message.status, message.model, message.usage)
        for part in message.parts:
            if isinstance(part, ToolCall):
                yield ToolCallStarted(session_id, message.id, part.id, part.name, part.arguments, part.kind, part.paths)
            elif isinstance(part, ToolResult):
                yield ToolCallFinished(session_id, message.id, part)


def reply_of(last: Event | None) -> Reply:
    """The reply in a run's last event. Raises `AnswerNeeded` or `RunError` if the run did not complete."""
    match last:
        case RunCompleted(reply=reply):
            return reply
        case RunWaiting(run_id=run_id, interrupts=interrupts):
            raise AnswerNeeded(run_id, interrupts)
        case RunFailed(error=error):
            raise RunError(error.message, error.code)
        case RunCancelled():
            raise RunError("The run was cancelled.", "cancelled")
        case _:
            raise RunError("The run's events stopped before its ending.")
