"""A stored run as a task."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus

from agentpool.events import Ending, RunCancelled, RunCompleted, RunFailed, RunWaiting
from agentpool.ids import new_id
from agentpool.interrupts import Interrupt
from agentpool.messages import Reply, now
from agentpool.nodes.external.a2a.parts import data_part
from agentpool.store import Run, RunStatus
from agentpool_server.narration import describe
from agentpool_server.replies import how_to_reply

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
