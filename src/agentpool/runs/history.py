"""A session's history as a person sees it, and the rewinding that it has to respect.

Rewinding sets `Session.rewound_to`. The undone messages stay in the transcript, and can be restored, until the session
gets a new message.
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


@dataclass(frozen=True, slots=True)
class SessionHistory:
    messages: list[Message]
    failures: dict[str, Failure]
    """By run id. A transcript does not record failures."""
    unheard: list[Run]
    """The latest runs, oldest first, if they failed before their prompts were added to the transcript."""

    @property
    def plan(self) -> tuple[PlanEntry, ...]:
        """The agent's latest plan, which is empty if it has made none."""
        return plan_in(self.messages)


class RewoundTranscript(NamedTuple):
    kept: list[Message]
    undone: list[Message]


def load(connection: Connection, caller: Caller, name: str, with_undone: bool) -> SessionHistory:
    session = sessions.get(connection, caller, name)
    messages = transcripts.visible(connection, session.id)
    failed = list(_failed_runs(connection, caller, session.id))[::-1]
    failures = {run.id: run.error for run in failed if run.error}
    if session.rewound_to and not with_undone:
        return SessionHistory(split_at_rewind(messages, session.rewound_to).kept, failures, [])
    unrecorded = [run for run in failed if run.error and run.error.may_precede_prompt]
    if unrecorded and messages:  # an earlier run without messages may have been undone
        last = runs.by_id(connection, messages[-1].run_id or "") or messages[-1]
        unrecorded = [run for run in unrecorded if run.created_at > last.created_at]
    return SessionHistory(messages, failures, unrecorded)


def split_at_rewind(messages: Sequence[Message], rewound_to: str | None) -> RewoundTranscript:
    cut = next((index for index, message in enumerate(messages) if message.id == rewound_to), len(messages))
    return RewoundTranscript(list(messages[:cut]), list(messages[cut:]))


def move_rewind_point(
    connection: Connection, caller: Caller, session: Session, to: str | None
) -> tuple[list[Message], bool]:
    """Set `rewound_to`. Returns the messages that this undoes or restores, and whether it undoes them."""
    messages = transcripts.load(connection, session.id)
    kept, undone = split_at_rewind(messages, to)
    if to is not None and not undone:
        raise NotFound(f"The session has no message {to!r}.")
    if undone and undone[0].role != "user":
        raise InvalidRequest("A session can be taken back only to one of the user's messages.")
    sessions.update(connection, session.id, rewound_to=to)
    old, new = len(split_at_rewind(messages, session.rewound_to).kept), len(kept)
    affected = messages[min(old, new) : max(old, new)]
    return with_child_messages(connection, caller, session.id, affected), new < old


def commit_rewind(connection: Connection, session: Session) -> None:
    """Remove any undone messages, before new ones are added. A fork keeps the conversation as it was."""
    if session.rewound_to is None:
        return
    messages = transcripts.load(connection, session.id)
    sessions.update(connection, session.id, rewound_to=None)
    if not (undone := split_at_rewind(messages, session.rewound_to).undone):
        return
    copied = {"node": session.node, "cwd": session.cwd, "title": f"{session.title or 'Session'} (before undo)"}
    fork = sessions.new(session.workspace, session.user, **copied, forked_from=session.id, forked_at=messages[-1].id)
    sessions.insert(connection, fork)
    transcripts.append(connection, ((fork.id, replace(message, run_id=None)) for message in messages))
    for message in undone:
        transcripts.revise(connection, session.id, message.id, None)


def with_child_messages(
    connection: Connection, caller: Caller, session_id: str, messages: list[Message]
) -> list[Message]:
    """The messages, followed by those that members and subagents wrote in the same runs."""
    run_ids = {message.run_id for message in messages}
    found = list(messages)
    for child in sessions.offspring(connection, caller, session_id):
        if child.parent_id == session_id and child.metadata.get("run_id", "") in run_ids:
            found += with_child_messages(connection, caller, child.id, transcripts.load(connection, child.id))
    return found


def _failed_runs(connection: Connection, caller: Caller, session_id: str) -> Iterator[Run]:
    """Newest first."""
    after = None
    while True:
        page = runs.recent(connection, caller, after=after, limit=500, session_id=session_id, status="failed")
        yield from page.items
        if (after := page.next) is None:
            return
