"""Taking a run: the one transaction that makes a process its owner, and reads all that the work needs.

The caps on runs at work and runs in line. They are counted in the store, inside the transaction that they guard.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from agentpool.errors import TooManyRequests
from agentpool.events import MessageFinished, MessageRetracted, ReasoningDelta, TextDelta
from agentpool.interrupts import Answer
from agentpool.manifest.settings import LimitsConfig
from agentpool.messages import Message, now
from agentpool.records import Run, Session
from agentpool.requests import RunRequest
from agentpool.store import change_topics, interrupts, logs, runs, sessions, transcripts
from agentpool.store.journal import Journal

RETRY_AFTER = 5
"""No one knows when a place in line comes free."""


@dataclass(frozen=True, slots=True)
class RunCapacity:
    """What one process can take on."""

    limits: LimitsConfig
    process_id: str
    load: int
    """No more of its runs than this are at work. Below the cap, that saves counting them."""

    def admits(self, connection: Connection, session: Session) -> bool:
        """Whether one more run of this session's owner may start."""
        crowded = self.load >= self.limits.concurrent_runs and self._free(connection) <= 0
        return not crowded and self._free_for(connection, session) > 0

    def startable(self, connection: Connection, queued: Iterable[Run]) -> list[Run]:
        """The runs whose turn has come and that fit, the oldest first. A user at the cap holds up no one else."""
        free = self._free(connection)
        free_for: dict[tuple[str, str], int] = {}
        chosen: list[Run] = []
        for run in sorted(queued, key=lambda run: run.created_at):
            if len(chosen) >= free:
                break
            if not (session := sessions.by_id(connection, run.session_id)):
                continue
            if (owner := (session.workspace, session.user)) not in free_for:
                free_for[owner] = self._free_for(connection, session)
            if free_for[owner] > 0 and runs.line_of(connection, session.id)[0].id == run.id:
                free_for[owner] -= 1
                chosen.append(run)
        return chosen

    def check_queue(self, connection: Connection, session: Session, line: Sequence[Run]) -> None:
        """Raises `TooManyRequests` unless one more run may be queued behind the session's `line`."""
        limits, per_user = self.limits, self.limits.queued_runs_per_user
        if line and sum(run.status == "queued" for run in line) >= limits.queued_runs_per_session:
            whose = "This session's"
        elif per_user is not None and runs.count_of_owner(connection, session, "queued") >= per_user:
            whose = "This user's"
        elif runs.count_queued_for(connection, self.process_id) >= limits.queued_runs:
            whose = "The server's"
        else:
            return
        raise TooManyRequests(f"{whose} queue of runs is full.", RETRY_AFTER)

    def _free(self, connection: Connection) -> int:
        return self.limits.concurrent_runs - runs.count_in_process(connection, self.process_id, "running")

    def _free_for(self, connection: Connection, session: Session) -> int:
        cap = self.limits.concurrent_runs_per_user
        return self.limits.concurrent_runs if cap is None else cap - runs.count_of_owner(connection, session, "running")


@dataclass(frozen=True, slots=True)
class RunClaim:
    run: Run
    request: RunRequest
    session: Session
    transcript: list[Message]
    resumed: bool = False
    """An earlier owner had stored some of its work."""
    journal: Journal = field(default_factory=Journal)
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
    change_topics.announce(connection, session_id)
    resumed, void = _inspect_log(connection, run.id)
    return RunClaim(
        run,
        runs.request_of(connection, run.id),
        session,
        transcripts.load(connection, session_id),
        resumed,
        Journal.load(connection, run.id),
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
