"""The caps on runs at work and runs in line. They are counted in the store, inside the transaction that they guard."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection

from agentpool.errors import TooManyRequests
from agentpool.manifest.limits import LimitsConfig
from agentpool.store import Run, Session, runs, sessions

RETRY_AFTER = 5
"""No one knows when a place in line comes free."""


def has_room(connection: Connection, limits: LimitsConfig, process_id: str, session: Session) -> bool:
    """Whether one more run of this session's owner may start in this process."""
    return _free_slots(connection, limits, process_id) > 0 and _owners_slots(connection, limits, session) > 0


def startable(connection: Connection, limits: LimitsConfig, process_id: str, ready: Sequence[Run]) -> list[Run]:
    """Those of the runs that there is room for, the oldest first. A user at the cap holds up no one else."""
    free = _free_slots(connection, limits, process_id) if ready else 0
    slots: dict[tuple[str, str], int] = {}
    chosen: list[Run] = []
    for run in sorted(ready, key=lambda run: run.created_at):
        if len(chosen) >= free:
            break
        if limits.concurrent_runs_per_user and (session := sessions.by_id(connection, run.session_id)):
            if (owner := (session.workspace, session.user)) not in slots:
                slots[owner] = _owners_slots(connection, limits, session)
            if slots[owner] <= 0:
                continue
            slots[owner] -= 1
        chosen.append(run)
    return chosen


def check_queue(
    connection: Connection, limits: LimitsConfig, process_id: str, session: Session, line: Sequence[Run]
) -> None:
    """Raises `TooManyRequests` unless one more run may be queued behind the session's `line`."""
    per_user = limits.queued_runs_per_user
    if line and sum(run.status == "queued" for run in line) >= limits.queued_runs_per_session:
        whose = "This session's"
    elif per_user is not None and runs.count_of_owner(connection, session, "queued") >= per_user:
        whose = "This user's"
    elif runs.count_in_process(connection, process_id, "queued") >= limits.queued_runs:
        whose = "The server's"
    else:
        return
    raise TooManyRequests(f"{whose} queue of runs is full.", RETRY_AFTER)


def _free_slots(connection: Connection, limits: LimitsConfig, process_id: str) -> int:
    return limits.concurrent_runs - runs.count_in_process(connection, process_id, "running")


def _owners_slots(connection: Connection, limits: LimitsConfig, session: Session) -> int:
    cap = limits.concurrent_runs_per_user
    return limits.concurrent_runs if cap is None else cap - runs.count_of_owner(connection, session, "running")
