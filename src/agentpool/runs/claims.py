"""Taking a run: the one transaction that makes a process its owner, and reads all that the work needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from agentpool.events import MessageFinished, MessageRetracted, ReasoningDelta, TextDelta
from agentpool.interrupts import Answer
from agentpool.messages import Message, now
from agentpool.requests import RunRequest
from agentpool.runs.limits import RunCapacity
from agentpool.store import Run, Session, interrupts, logs, news, runs, sessions, transcripts


@dataclass(frozen=True, slots=True)
class RunClaim:
    run: Run
    request: RunRequest
    session: Session
    transcript: list[Message]
    resumed: bool = False
    """An earlier owner had stored some of its work."""
    journal: dict[str, Any] = field(default_factory=dict[str, Any])
    answers: dict[str, Answer] = field(default_factory=dict[str, Answer])
    void: tuple[MessageRetracted, ...] = ()
    """The messages that an earlier owner began and never finished."""


def claim(connection: Connection, session_id: str, room: RunCapacity) -> RunClaim | None:
    """Take the session's next run, if its turn has come, it is queued with this process, and there is room."""
    line = runs.line_of(connection, session_id)
    session = sessions.by_id(connection, session_id)
    if not (session and line and line[0].status == "queued" and line[0].process_id == room.process_id):
        return None
    if not room.admits(connection, session):
        return None
    run = replace(line[0], status="running", epoch=line[0].epoch + 1, started_at=line[0].started_at or now())
    runs.update(connection, run.id, status=run.status, epoch=run.epoch, started_at=run.started_at)
    news.announce(connection, session_id)
    resumed, void = _inspect_log(connection, run.id)
    return RunClaim(
        run,
        runs.request_of(connection, run.id),
        session,
        transcripts.load(connection, session_id),
        resumed,
        logs.journal_of(connection, run.id),
        {asked.key: asked.answer for asked in interrupts.of_run(connection, run.id) if asked.answer},
        void,
    )


def _inspect_log(connection: Connection, run_id: str) -> tuple[bool, tuple[MessageRetracted, ...]]:
    position = 0
    unfinished: dict[str, str] = {}
    while batch := logs.read(connection, run_id, position):
        position = batch[-1][0]
        for _, event in batch:
            if isinstance(event, TextDelta | ReasoningDelta):
                unfinished[event.message_id] = event.session_id
            elif isinstance(event, MessageFinished | MessageRetracted):
                unfinished.pop(event.message_id, None)
    return position > 0, tuple(MessageRetracted(session, message) for message, session in unfinished.items())
