"""A run's events as updates of its task.

A stored run as a task.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

from agentpool.a2a_parts import data_part
from agentpool.events import (
    Ending,
    Event,
    MessageFinished,
    MessageRetracted,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunResumed,
    RunStarted,
    RunWaiting,
    SpawnSessionEnd,
    SpawnSessionStart,
    TextDelta,
    ToolCallStarted,
)
from agentpool.ids import new_id
from agentpool.interrupts import Interrupt
from agentpool.messages import Reply, now
from agentpool.records import Cursor, Run, RunStatus
from agentpool_server.shared.text_approvals import describe, how_to_reply

STATES: dict[RunStatus, TaskState] = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "running": TaskState.TASK_STATE_WORKING,
    "waiting": TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def context_of(run: Run) -> str:
    """The session, by the name that the client used for it."""
    return run.metadata.get("a2a_context_id") or run.session_id


def task_of(run: Run, status: TaskStatus | None = None, answer: Part | None = None) -> Task:
    """The task as it is stored, or with a status and an answer that are newer."""
    if answer is None and run.reply is not None:
        answer = answer_of(run.reply)
    task = Task(id=run.id, context_id=context_of(run), status=status or stored_status(run))
    if answer is not None:
        task.artifacts.append(artifact_of(answer))
    if run.prompt:
        message_id = run.metadata.get("a2a_message_id") or run.id
        task.history.append(message_of(run, message_id, Role.ROLE_USER, [Part(text=run.prompt)]))
    return task


def artifact_of(part: Part) -> Artifact:
    return Artifact(artifact_id="answer", name="answer", parts=[part])


def answer_of(reply: Reply) -> Part:
    return Part(text=reply.content) if isinstance(reply.content, str) else data_part(reply.content)


def stored_status(run: Run) -> TaskStatus:
    if run.ending:
        return stopped(run, run.ending)
    if run.interrupts:
        return stopped(run, RunWaiting(run.session_id, run.id, run.interrupts, run.usage))
    return _status(run, "running" if run.started_at else "queued", run.started_at or run.created_at)


def working(run: Run, progress: str = "") -> TaskStatus:
    return _status(run, "running", now(), [Part(text=progress)] if progress else [], new_id("msg"))


def stopped(run: Run, event: Ending | RunWaiting) -> TaskStatus:
    """Its message has the same id whenever it is given, so that a client can tell a new question from an old one."""
    ended_at = run.ended_at or now()
    match event:
        case RunWaiting(interrupts=asked):
            asked_at = max(interrupt.created_at for interrupt in asked)
            return _status(run, "waiting", asked_at, _question(asked), f"{asked[0].id}-{len(asked)}")
        case RunCompleted():
            return _status(run, "completed", ended_at)
        case RunFailed(error=error):
            return _status(run, "failed", ended_at, [Part(text=error.message)], f"{run.id}-{error.code}")
        case RunCancelled():
            return _status(run, "cancelled", ended_at)


def _question(asked: Sequence[Interrupt]) -> list[Part]:
    """The text has what a reply in text would answer: the approvals or, once there are none, the first question."""
    approvals = [interrupt for interrupt in asked if interrupt.kind != "question"]
    lines = [*map(describe, approvals), how_to_reply(len(approvals))] if approvals else [describe(asked[0])]
    interrupts = [
        {"id": i.id, "kind": i.kind, "agent": i.node, "message": i.message, "tool": i.tool, "arguments": i.arguments}
        for i in asked
    ]
    return [Part(text="\n".join(lines)), data_part({"interrupts": interrupts})]


def _status(run: Run, state: RunStatus, at: datetime, parts: Sequence[Part] = (), message_id: str = "") -> TaskStatus:
    message = message_of(run, message_id, Role.ROLE_AGENT, parts) if parts else None
    return TaskStatus(state=STATES[state], timestamp=at, message=message)


def message_of(run: Run, message_id: str, role: Role, parts: Sequence[Part]) -> Message:
    return Message(message_id=message_id, task_id=run.id, context_id=context_of(run), role=role, parts=parts)


Update = TaskStatusUpdateEvent | TaskArtifactUpdateEvent


class TaskConverter:
    """The one artifact holds the node's latest message, so that in the end it holds the answer and nothing else.

    A `structured` node's text is left out, since its answer comes as data.
    """

    def __init__(self, run: Run, *, structured: bool) -> None:
        self._run = run
        self._structured = structured
        self._status = stored_status(run)
        self._updates: list[Update] = []
        self._message_id: str | None = None
        self._sent: list[str] = []
        self._unsent: list[str] = []
        self._reply: Reply | None = None
        self._names = {run.session_id: run.node}
        self._said: defaultdict[str, list[str]] = defaultdict(list)

    def convert(self, event: Event, cursor: Cursor) -> None:
        match event:
            case RunStarted() | RunResumed():
                self._set(working(self._run))
            case RunWaiting() if cursor.position < self._run.position:  # it has been answered
                pass
            case RunCompleted():
                self._finish(event.reply)
                self._set(stopped(self._run, event))
            case RunWaiting() | RunFailed() | RunCancelled():
                self._set(stopped(self._run, event))
            case TextDelta() if event.session_id == self._run.session_id:
                self._write(event)
            case MessageRetracted() if event.message_id == self._message_id:
                self._retract()
            case _:
                self._report(event)

    def take(self) -> list[Update]:
        """The updates since the last call or snapshot. Text that has piled up is one chunk."""
        self._flush()
        updates, self._updates = self._updates, []
        return updates

    def take_text(self) -> str:
        """If all that is new is more text for the artifact, that text. It is then not given as an update."""
        if self._updates or not self._sent:
            return ""
        text, self._unsent = "".join(self._unsent), []
        self._sent.append(text)
        return text

    def chunk_of(self, part: Part, *, append: bool, last: bool = False) -> TaskArtifactUpdateEvent:
        return TaskArtifactUpdateEvent(
            task_id=self._run.id,
            context_id=context_of(self._run),
            artifact=artifact_of(part),
            append=append,
            last_chunk=last,
        )

    def snapshot(self) -> Task:
        """The task with all that has been converted, which is then not given as updates."""
        self.take()
        if self._reply is not None:
            return task_of(self._run, self._status, answer_of(self._reply))
        return task_of(self._run, self._status, Part(text="".join(self._sent)) if self._sent else None)

    def status_update(self) -> TaskStatusUpdateEvent:
        return TaskStatusUpdateEvent(task_id=self._run.id, context_id=context_of(self._run), status=self._status)

    def _write(self, delta: TextDelta) -> None:
        if self._structured:
            return
        if delta.message_id != self._message_id:
            self._flush()
            self._message_id, self._sent = delta.message_id, []
        self._unsent.append(delta.text)

    def _retract(self) -> None:
        self._sent, self._unsent = [], []
        self._chunk(Part(text=""), append=False)

    def _finish(self, reply: Reply) -> None:
        self._reply = reply
        if self._sent and reply.content == "".join(self._sent + self._unsent):
            self._chunk(Part(text="".join(self._unsent)), append=True, last=True)
        else:
            self._chunk(answer_of(reply), append=False, last=True)
        self._unsent = []

    def _report(self, event: Event) -> None:
        """Tell what members and tools do. A status replaces the one before it, so each is a whole message."""
        match event:
            case SpawnSessionStart():
                self._names[event.child_session_id] = event.node
                self._progress(event.child_session_id, "goes on" if event.resumed else "starts")
            case SpawnSessionEnd(status="failed") if event.error:
                self._progress(event.child_session_id, f"failed: {event.error.message}")
            case ToolCallStarted():
                self._progress(event.session_id, f"calls {event.name}")
            case TextDelta():
                self._said[event.message_id].append(event.text)
            case MessageFinished() if said := self._said.pop(event.message_id, None):
                self._progress(event.session_id, "".join(said))
            case _:
                pass

    def _progress(self, session_id: str, text: str) -> None:
        self._set(working(self._run, f"[{self._names.get(session_id, 'member')}] {text}"))

    def _set(self, status: TaskStatus) -> None:
        self._flush()
        self._status = status
        self._updates.append(self.status_update())

    def _flush(self) -> None:
        if text := "".join(self._unsent):
            self._chunk(Part(text=text), append=bool(self._sent))
            self._sent.append(text)
            self._unsent = []

    def _chunk(self, part: Part, *, append: bool, last: bool = False) -> None:
        self._updates.append(self.chunk_of(part, append=append, last=last))
