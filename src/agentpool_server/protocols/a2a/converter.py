"""Converts a stored run to an A2A task, and streams a run's events as updates of that task.

Nearly all of a stream is text, and the SDK is slow to render an update. So it renders one text update as a template,
and later text is put into that template directly.
"""

from __future__ import annotations

import asyncio
import math
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, cast

from a2a import types as wire
from a2a.types import Part, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus, TaskStatusUpdateEvent
from sse_starlette import EventSourceResponse
from sse_starlette.event import ensure_bytes  # pyright: ignore[reportUnknownVariableType]

from agentpool import events as ev
from agentpool.a2a_parts import data_part, file_part
from agentpool.ids import new_id
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Reply, now
from agentpool.records import Cursor, Run, RunStatus
from agentpool.requests import Caller
from agentpool.service import Runner
from agentpool_server.shared.consumers import RunFollower, is_past_wait
from agentpool_server.shared.files import file_url
from agentpool_server.shared.streams import StreamedResponse
from agentpool_server.shared.text_approvals import (
    describe_interrupt,
    describe_speaker,
    next_to_ask,
    reply_instructions,
    split_by_answerer,
    waiting_notice,
)
from agentpool_server.shared.web import encode_json

TaskUpdate = TaskStatusUpdateEvent | TaskArtifactUpdateEvent

TASK_STATES: dict[RunStatus, TaskState] = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "running": TaskState.TASK_STATE_WORKING,
    "waiting": TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}
KEEP_ALIVE_INTERVAL = 2
"""In seconds. The Python SDK's client gives up after 5 seconds of silence."""
CATCH_UP_TIMEOUT = 1
"""Seconds that the first snapshot waits for the run's log. What it then lacks follows as updates."""

_PLACEHOLDER = secrets.token_hex(16)
"""An update with this text is not sent, and becomes the template."""
_ENCODED_PLACEHOLDER = encode_json(_PLACEHOLDER)


def to_task(run: Run, caller: Caller, status: TaskStatus | None = None, answer: Part | None = None) -> Task:
    """A run's task, without its history. `status` and `answer` override what is stored."""
    if answer is None and run.reply is not None:
        answer = _reply_part(run.reply)
    task = Task(id=run.id, context_id=context_id_of(run), status=status or _stored_status(run, caller))
    if answer is not None:
        task.artifacts.append(_answer_artifact(answer))
    task.artifacts.extend(_file_artifacts(run.reply.files if run.reply else ()))
    return task


def prompt_history(run: Run) -> list[wire.Message]:
    """A task's history without reading the transcript: the text of the run's first message, if that has any."""
    message_id = run.metadata.get("a2a_message_id") or run.id
    return [user_message(run, message_id, [Part(text=run.prompt)])] if run.prompt else []


def user_message(run: Run, message_id: str, parts: Sequence[Part]) -> wire.Message:
    return _message(run, message_id, wire.Role.ROLE_USER, parts)


def working_status(run: Run, progress: str = "") -> TaskStatus:
    return _status(run, "running", now(), [Part(text=progress)] if progress else [], new_id("msg"))


def waiting_status(run: Run, caller: Caller, interrupts: Sequence[Interrupt]) -> TaskStatus:
    """A status that asks for input. Its message id is stable, so that a client can tell a new question from a repeat.

    The data part lists every interrupt. The text has those that a text reply would answer: the caller's approvals or,
    if there are none, the first question. Before those it says whom the others wait for.
    """
    own, others = split_by_answerer(interrupts, caller)
    asked, lines = next_to_ask(own), [waiting_notice(others)] if others else []
    lines += map(describe_interrupt, asked)
    if asked and not asked[0].takes_reply:
        lines.append(reply_instructions(len(asked)))
    listed = [
        {"id": i.id, "kind": i.kind, "agent": i.node, "message": i.message, "tool": i.tool, "arguments": i.arguments}
        | ({"waits_for": i.approver} if i in others else {})
        for i in interrupts
    ]
    parts = [Part(text="\n".join(lines)), data_part({"interrupts": listed})]
    asked_at = max(interrupt.created_at for interrupt in interrupts)
    return _status(run, "waiting", asked_at, parts, f"{interrupts[0].id}-{len(interrupts)}")


class TaskConverter:
    """Collects a run's events as updates of its task.

    The task's first artifact holds the node's latest message, so that in the end it holds just the answer. The text of
    a `structured` node is left out, since its answer is sent as data. Each file of the answer is a further artifact.
    """

    def __init__(self, run: Run, caller: Caller, *, structured: bool) -> None:
        self._run = run
        self._caller = caller
        self._structured = structured
        self._status = _stored_status(run, caller)
        self._updates: list[TaskUpdate] = []
        self._message_id: str | None = None
        """The message that the artifact holds. `_sent` and `_unsent` are its text."""
        self._sent: list[str] = []
        self._unsent: list[str] = []
        self._reply: Reply | None = None
        self._node_names = {run.session_id: run.node}
        self._member_texts: defaultdict[str, list[str]] = defaultdict(list)
        """The deltas of members' unfinished messages, by message id."""

    def convert(self, event: ev.Event, cursor: Cursor) -> None:
        match event:
            case ev.RunStarted() | ev.RunResumed():
                self._set_status(working_status(self._run))
            case ev.RunWaiting():
                if not is_past_wait(self._run, cursor):
                    self._set_status(waiting_status(self._run, self._caller, event.interrupts))
            case ev.RunCompleted():
                self._complete_artifact(event.reply)
                self._set_status(_final_status(self._run, event))
            case ev.RunFailed() | ev.RunCancelled():
                self._set_status(_final_status(self._run, event))
            case ev.TextDelta() if event.session_id == self._run.session_id:
                self._add_text(event)
            case ev.MessageRetracted() if event.message_id == self._message_id:
                self._sent, self._unsent = [], []
                self._updates.append(self.artifact_update(Part(text=""), append=False))
            case _:
                self._convert_progress(event)

    def take(self) -> list[TaskUpdate]:
        """Remove and return the pending updates. Text that has accumulated becomes one update."""
        self._flush_text()
        updates, self._updates = self._updates, []
        return updates

    def take_text(self) -> str:
        """Remove and return the pending text, if it extends the artifact and nothing else is pending."""
        if self._updates or not self._sent:
            return ""
        text, self._unsent = "".join(self._unsent), []
        self._sent.append(text)
        return text

    def snapshot(self) -> Task:
        """The task with everything converted so far. This discards the pending updates."""
        self.take()
        if self._reply is not None:
            return to_task(replace(self._run, reply=self._reply), self._caller, self._status)
        return to_task(self._run, self._caller, self._status, Part(text="".join(self._sent)) if self._sent else None)

    def status_update(self) -> TaskStatusUpdateEvent:
        return TaskStatusUpdateEvent(task_id=self._run.id, context_id=context_id_of(self._run), status=self._status)

    def artifact_update(self, part: Part, *, append: bool, last: bool = False) -> TaskArtifactUpdateEvent:
        return self._update_of(_answer_artifact(part), append=append, last=last)

    def _update_of(self, artifact: wire.Artifact, *, append: bool, last: bool) -> TaskArtifactUpdateEvent:
        run = self._run
        return TaskArtifactUpdateEvent(
            task_id=run.id, context_id=context_id_of(run), artifact=artifact, append=append, last_chunk=last
        )

    def _add_text(self, delta: ev.TextDelta) -> None:
        if self._structured:
            return
        if delta.message_id != self._message_id:
            self._flush_text()
            self._message_id, self._sent = delta.message_id, []
        self._unsent.append(delta.text)

    def _flush_text(self) -> None:
        if text := "".join(self._unsent):
            self._updates.append(self.artifact_update(Part(text=text), append=bool(self._sent)))
            self._sent.append(text)
            self._unsent = []

    def _complete_artifact(self, reply: Reply) -> None:
        was_streamed = bool(self._sent) and reply.content == "".join(self._sent + self._unsent)
        part = Part(text="".join(self._unsent)) if was_streamed else _reply_part(reply)
        self._updates.append(self.artifact_update(part, append=was_streamed, last=True))
        self._updates += (self._update_of(each, append=False, last=True) for each in _file_artifacts(reply.files))
        self._reply, self._unsent = reply, []

    def _convert_progress(self, event: ev.Event) -> None:
        """Report what members and tools do. A status replaces the previous one, so only whole messages are sent."""
        match event:
            case ev.SpawnSessionStart():
                self._node_names[event.child_session_id] = event.node
                self._set_progress(event.child_session_id, "goes on" if event.resumed else "starts")
            case ev.SpeakerChanged():
                self._node_names[event.session_id] = event.node
                self._set_progress(event.session_id, describe_speaker(event))
            case ev.SpawnSessionEnd(status="failed") if event.error:
                self._set_progress(event.child_session_id, f"failed: {event.error.message}")
            case ev.ToolCallStarted():
                self._set_progress(event.session_id, f"calls {event.name}")
            case ev.TextDelta():
                self._member_texts[event.message_id].append(event.text)
            case ev.MessageFinished() if deltas := self._member_texts.pop(event.message_id, None):
                self._set_progress(event.session_id, "".join(deltas))
            case _:
                pass

    def _set_progress(self, session_id: str, text: str) -> None:
        self._set_status(working_status(self._run, f"[{self._node_names.get(session_id, 'member')}] {text}"))

    def _set_status(self, status: TaskStatus) -> None:
        self._flush_text()
        self._status = status
        self._updates.append(self.status_update())


def context_id_of(run: Run) -> str:
    """The run's session, by the name that the client gave it."""
    return run.metadata.get("a2a_context_id") or run.session_id


def _answer_artifact(part: Part) -> wire.Artifact:
    return wire.Artifact(artifact_id="answer", name="answer", parts=[part])


def _file_artifacts(files: Sequence[File]) -> list[wire.Artifact]:
    """A file whose data was not read is given by its link."""
    parts = (file_part(replace(file, url=file_url(file)) if file.data is None else file) for file in files)
    return [wire.Artifact(artifact_id=f"file-{n}", name=part.filename, parts=[part]) for n, part in enumerate(parts, 1)]


def _reply_part(reply: Reply) -> Part:
    return Part(text=reply.content) if isinstance(reply.content, str) else data_part(reply.content)


def _stored_status(run: Run, caller: Caller) -> TaskStatus:
    if run.ending:
        return _final_status(run, run.ending)
    if run.interrupts:
        return waiting_status(run, caller, run.interrupts)
    return _status(run, "running" if run.started_at else "queued", run.started_at or run.created_at)


def _final_status(run: Run, ending: ev.Ending) -> TaskStatus:
    ended_at = run.ended_at or now()
    if isinstance(ending, ev.RunFailed):
        return _status(run, "failed", ended_at, [Part(text=ending.error.message)], f"{run.id}-{ending.error.code}")
    return _status(run, "completed" if isinstance(ending, ev.RunCompleted) else "cancelled", ended_at)


def _status(run: Run, state: RunStatus, at: datetime, parts: Sequence[Part] = (), message_id: str = "") -> TaskStatus:
    message = _message(run, message_id, wire.Role.ROLE_AGENT, parts) if parts else None
    return TaskStatus(state=TASK_STATES[state], timestamp=at, message=message)


def _message(run: Run, message_id: str, role: wire.Role, parts: Sequence[Part]) -> wire.Message:
    return wire.Message(message_id=message_id, task_id=run.id, context_id=context_id_of(run), role=role, parts=parts)


class A2aFrameWriter(StreamedResponse):
    """Sends the SDK's event stream, with keep-alives, and lets text updates bypass the SDK."""

    keep_alive_after = KEEP_ALIVE_INTERVAL

    def __init__(self) -> None:
        super().__init__()
        self.template: list[bytes] | None = None
        """The parts of a text update's frame before and after the text."""

    def wrap(self, response: EventSourceResponse) -> A2aFrameWriter:
        """Take the place of the SDK's response."""
        self.status_code, self.raw_headers = response.status_code, response.raw_headers
        self._events = cast("AsyncGenerator[Any]", response.body_iterator)  # pyright: ignore[reportUnknownMemberType]
        return self

    async def write_text(self, text: str) -> None:
        assert self.template
        await self.write(encode_json(text).join(self.template))

    async def produce(self) -> bytes:
        async with aclosing(self._events):
            await self.write()
            async for event in self._events:
                if _ENCODED_PLACEHOLDER in (frame := ensure_bytes(event, "\r\n")):
                    self.template = frame.split(_ENCODED_PLACEHOLDER)
                else:
                    await self.write(frame)
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\r\n\r\n"


class TaskStream(RunFollower):
    """Follows a run as a task, from the start of its log or `after` a cursor."""

    inlines_files_up_to = math.inf

    def __init__(
        self,
        runner: Runner,
        run: Run,
        caller: Caller,
        *,
        structured: bool,
        after: Cursor | None = None,
        through_waits: bool = False,
    ) -> None:
        super().__init__(runner, run, self._convert, after=after, through_waits=through_waits, owns=False)
        self._converter = TaskConverter(run, caller, structured=structured)
        self._position = 0
        self._changed = asyncio.Event()

    async def events(self, frames: A2aFrameWriter, *, catch_up: bool) -> AsyncGenerator[Task | TaskUpdate]:
        """Yield the task, then its updates until the follower stops. With `catch_up`, the task has its text so far."""
        following = asyncio.create_task(self.follow())
        following.add_done_callback(self._on_stopped)
        try:
            if catch_up and self.run.started_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(CATCH_UP_TIMEOUT):
                        await self._changed.wait()
            has_stopped = self._last is not None
            yield self._converter.snapshot()
            if has_stopped:  # clients expect a stream to end with a status update
                yield self._converter.status_update()
            while not following.done():
                await self._changed.wait()
                self._changed.clear()
                if text := self._converter.take_text():
                    if frames.template is None:
                        yield self._converter.artifact_update(Part(text=_PLACEHOLDER), append=True)
                    await frames.write_text(text)
                for update in self._converter.take():
                    yield update
            for update in self._converter.take():
                yield update
            following.result()
        finally:
            following.cancel()

    def _convert(self, event: ev.Event, cursor: Cursor) -> None:
        self._converter.convert(event, cursor)
        self._position = cursor.position

    async def _after_event_batch(self, session_id: str) -> None:
        if self._position >= self.run.position:
            self._changed.set()

    def _on_stopped(self, following: asyncio.Task[ev.Ending | ev.RunWaiting]) -> None:
        if not following.cancelled():
            following.exception()  # marks it as retrieved, in case the client has left
        self._changed.set()
