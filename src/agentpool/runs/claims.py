"""Claiming a run: one transaction that checks the concurrency limits, makes a process the owner, and loads the run."""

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
"""The seconds in `Retry-After` for a full queue. A guess, since no one knows when a run will end."""


@dataclass(frozen=True, slots=True)
class RunCapacity:
    """The limits on active and queued runs, for one process. Runs are counted inside the caller's transaction."""

    limits: LimitsConfig
    process_id: str
    load: int
    """Upper bound on this process's active runs. Below the limit, the count query is skipped."""

    def admits(self, connection: Connection, session: Session) -> bool:
        """Whether one more run of this session's owner may start."""
        is_full = self.load >= self.limits.concurrent_runs and self._free_slots(connection) <= 0
        return not is_full and self._free_user_slots(connection, session) > 0

    def startable(self, connection: Connection, queued: Iterable[Run]) -> list[Run]:
        """The queued runs that can start now, oldest first. A user who is at the limit does not delay other users."""
        free = self._free_slots(connection)
        free_by_user: dict[tuple[str, str], int] = {}
        chosen: list[Run] = []
        for run in sorted(queued, key=lambda run: run.created_at):
            if len(chosen) >= free:
                break
            if not (session := sessions.by_id(connection, run.session_id)):
                continue
            if (owner := (session.workspace, session.user)) not in free_by_user:
                free_by_user[owner] = self._free_user_slots(connection, session)
            if free_by_user[owner] > 0 and runs.line_of(connection, session.id)[0].id == run.id:
                free_by_user[owner] -= 1
                chosen.append(run)
        return chosen

    def check_queue(self, connection: Connection, session: Session, unfinished: Sequence[Run]) -> None:
        """Raises `TooManyRequests` unless one more run may be queued behind the session's `unfinished` runs."""
        limits, per_user = self.limits, self.limits.queued_runs_per_user
        if unfinished and sum(run.status == "queued" for run in unfinished) >= limits.queued_runs_per_session:
            whose = "This session's"
        elif per_user is not None and runs.count_of_owner(connection, session, "queued") >= per_user:
            whose = "This user's"
        elif runs.count_queued_for(connection, self.process_id) >= limits.queued_runs:
            whose = "The server's"
        else:
            return
        raise TooManyRequests(f"{whose} queue of runs is full.", RETRY_AFTER)

    def _free_slots(self, connection: Connection) -> int:
        return self.limits.concurrent_runs - runs.count_in_process(connection, self.process_id, "running")

    def _free_user_slots(self, connection: Connection, session: Session) -> int:
        cap = self.limits.concurrent_runs_per_user
        return self.limits.concurrent_runs if cap is None else cap - runs.count_of_owner(connection, session, "running")


@dataclass(frozen=True, slots=True)
class RunClaim:
    """A run that this process now owns, with all that is needed to execute it."""

    run: Run
    request: RunRequest
    session: Session
    transcript: list[Message]
    resumed: bool = False
    """An earlier owner has already written to the run's log."""
    journal: Journal = field(default_factory=Journal)
    answers: dict[str, Answer] = field(default_factory=dict[str, Answer])
    retractions: tuple[MessageRetracted, ...] = ()
    """For the messages that an earlier owner began and did not finish."""


def claim(connection: Connection, session_id: str, capacity: RunCapacity) -> RunClaim | None:
    """Claim the session's next run, if it is queued with this process and the limits allow it."""
    unfinished = runs.line_of(connection, session_id)
    session = sessions.by_id(connection, session_id)
    if not (
        session and unfinished and unfinished[0].status == "queued" and unfinished[0].process_id == capacity.process_id
    ):
        return None
    if not capacity.admits(connection, session):
        return None
    run = replace(
        unfinished[0], status="running", epoch=unfinished[0].epoch + 1, started_at=unfinished[0].started_at or now()
    )
    runs.update(connection, run.id, status=run.status, epoch=run.epoch, started_at=run.started_at)
    change_topics.announce(connection, session_id)
    resumed, retractions = _inspect_log(connection, run.id)
    return RunClaim(
        run,
        runs.request_of(connection, run.id),
        session,
        transcripts.load(connection, session_id),
        resumed,
        Journal.load(connection, run.id),
        {asked.key: asked.answer for asked in interrupts.of_run(connection, run.id) if asked.answer},
        retractions,
    )


def _inspect_log(connection: Connection, run_id: str) -> tuple[bool, tuple[MessageRetracted, ...]]:
    """Whether the run's log has events, and a retraction for each message in it that is unfinished."""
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
