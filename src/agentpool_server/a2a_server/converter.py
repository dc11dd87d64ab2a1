"""A run's events as updates of its task."""

from __future__ import annotations

from collections import defaultdict

from a2a.types import Part, Task, TaskArtifactUpdateEvent, TaskStatus, TaskStatusUpdateEvent

from agentpool.events import (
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
from agentpool.messages import Reply
from agentpool.store import Cursor, Run
from agentpool_server.a2a_server import tasks

Update = TaskStatusUpdateEvent | TaskArtifactUpdateEvent


class TaskConverter:
    """The one artifact holds the node's latest message, so that in the end it holds the answer and nothing else.

    A `structured` node's text is left out, since its answer comes as data.
    """

    def __init__(self, run: Run, *, structured: bool) -> None:
        self._run = run
        self._structured = structured
        self._status = tasks.stored_status(run)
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
                self._set(tasks.working(self._run))
            case RunWaiting() if cursor.position < self._run.position:  # it has been answered
                pass
            case RunCompleted():
                self._finish(event.reply)
                self._set(tasks.stopped(self._run, event))
            case RunWaiting() | RunFailed() | RunCancelled():
                self._set(tasks.stopped(self._run, event))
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
            context_id=tasks.context_of(self._run),
            artifact=tasks.artifact_of(part),
            append=append,
            last_chunk=last,
        )

    def snapshot(self) -> Task:
        """The task with all that has been converted, which is then not given as updates."""
        self.take()
        if self._reply is not None:
            return tasks.task_of(self._run, self._status, tasks.answer_of(self._reply))
        return tasks.task_of(self._run, self._status, Part(text="".join(self._sent)) if self._sent else None)

    def status_update(self) -> TaskStatusUpdateEvent:
        return TaskStatusUpdateEvent(task_id=self._run.id, context_id=tasks.context_of(self._run), status=self._status)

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
            self._chunk(tasks.answer_of(reply), append=False, last=True)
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
        self._set(tasks.working(self._run, f"[{self._names.get(session_id, 'member')}] {text}"))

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
