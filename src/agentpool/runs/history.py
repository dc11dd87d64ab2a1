"""A session's past as a person is told it. A transcript alone still holds undone turns, and names no failure.

Taking back a session's last turns. They stay in its transcript, and can be restored, until it goes on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlalchemy import Connection

from agentpool.agents.builtins.interaction import plan_in
from agentpool.errors import Failure, InvalidRequest, NotFound
from agentpool.events import PlanEntry
from agentpool.messages import Message
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.store import runs, sessions, transcripts


class RewoundTranscript(NamedTuple):
    kept: list[Message]
    undone: list[Message]


def split(messages: Sequence[Message], to: str | None) -> RewoundTranscript:
    cut = next((index for index, message in enumerate(messages) if message.id == to), len(messages))
    return RewoundTranscript(list(messages[:cut]), list(messages[cut:]))


def mark(connection: Connection, caller: Caller, session: Session, to: str | None) -> tuple[list[Message], bool]:
    """Move the point from which messages are undone. Return those that it passed, and whether it moved back."""
    messages = transcripts.load(connection, session.id)
    before, (kept, undone) = len(split(messages, session.rewound_to).kept), split(messages, to)
    if to is not None and not undone:
        raise NotFound(f"The session has no message {to!r}.")
    if undone and undone[0].role != "user":
        raise InvalidRequest("A session can be taken back only to one of the user's messages.")
    sessions.update(connection, session.id, rewound_to=to)
    passed = messages[min(before, len(kept)) : max(before, len(kept))]
    return with_members(connection, caller, session.id, passed), len(kept) < before


def go_on(connection: Connection, session: Session) -> None:
    """Make way for new messages. The conversation as it was is kept as a fork."""
    if session.rewound_to is None:
        return
    messages = transcripts.load(connection, session.id)
    sessions.update(connection, session.id, rewound_to=None)
    if not (undone := split(messages, session.rewound_to).undone):
        return
    like = {"node": session.node, "cwd": session.cwd, "title": f"{session.title or 'Session'} (before undo)"}
    fork = sessions.new(session.workspace, session.user, **like, forked_from=session.id, forked_at=messages[-1].id)
    sessions.insert(connection, fork)
    transcripts.append(connection, ((fork.id, replace(message, run_id=None)) for message in messages))
    for message in undone:
        transcripts.revise(connection, session.id, message.id, None)


def with_members(connection: Connection, caller: Caller, session_id: str, messages: list[Message]) -> list[Message]:
    """The messages, and all that members and subagents wrote in the same runs."""
    run_ids = {message.run_id for message in messages}
    found = list(messages)
    for child in sessions.offspring(connection, caller, session_id):
        if child.parent_id == session_id and child.metadata.get("run_id", "") in run_ids:
            found += with_members(connection, caller, child.id, transcripts.load(connection, child.id))
    return found


@dataclass(frozen=True, slots=True)
class SessionHistory:
    messages: list[Message]
    failures: dict[str, Failure]
    """By the id of the run."""
    unheard: list[Run]
    """The last runs, oldest first, if they failed before their prompts joined the transcript."""

    @property
    def plan(self) -> tuple[PlanEntry, ...]:
        """The agent's latest plan, which is empty if it has made none."""
        return plan_in(self.messages)


def may_precede_prompt(failure: Failure) -> bool:
    """Whether a run can fail in this way before its prompt is stored."""
    return failure.code in ("invalid_input", "misconfigured", "interrupted", "internal")


def read_history(connection: Connection, caller: Caller, name: str, with_undone: bool) -> SessionHistory:
    session = sessions.get(connection, caller, name)
    messages = transcripts.visible(connection, session.id)
    failed = list(_failed(connection, caller, session.id))[::-1]
    failures = {run.id: run.error for run in failed if run.error}
    if session.rewound_to and not with_undone:
        return SessionHistory(split(messages, session.rewound_to).kept, failures, [])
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
