"""A session's past as a person is told it. A transcript alone still holds undone turns, and names no failure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import Connection

from agentpool.errors import Failure
from agentpool.messages import Message
from agentpool.requests import Caller
from agentpool.runs import rewinds
from agentpool.store import Database, Run, runs, sessions, transcripts


@dataclass(frozen=True, slots=True)
class SessionHistory:
    messages: list[Message]
    failures: dict[str, Failure]
    """By the id of the run."""
    unheard: list[Run]
    """The last runs, oldest first, if they failed before their prompts joined the transcript."""


async def read_history(database: Database, caller: Caller, name: str, *, with_undone: bool = False) -> SessionHistory:
    """Raises `NotFound` for a session that the caller may not see."""
    return await database.read(_history, caller, name, with_undone)


def may_precede_prompt(failure: Failure) -> bool:
    """Whether a run can fail in this way before its prompt is stored."""
    return failure.code in ("invalid_input", "misconfigured", "interrupted", "internal")


def _history(connection: Connection, caller: Caller, name: str, with_undone: bool) -> SessionHistory:
    session = sessions.get(connection, caller, name)
    messages = transcripts.visible(connection, session.id)
    failed = list(_failed(connection, caller, session.id))[::-1]
    failures = {run.id: run.error for run in failed if run.error}
    if session.rewound_to and not with_undone:
        return SessionHistory(rewinds.split(messages, session.rewound_to).kept, failures, [])
    unheard = [run for run in failed if run.error and may_precede_prompt(run.error)]
    if unheard and messages:  # an earlier run without messages may be one that was undone
        last = runs.by_id(connection, messages[-1].run_id or "") or messages[-1]
        unheard = [run for run in unheard if run.created_at > last.created_at]
    return SessionHistory(messages, failures, unheard)


def _failed(connection: Connection, caller: Caller, session_id: str) -> Iterator[Run]:
    """The newest first."""
    after = None
    while True:
        page = runs.recent(connection, caller, after=after, limit=500, session_id=session_id, status="failed")
        yield from page.items
        if (after := page.next) is None:
            return
