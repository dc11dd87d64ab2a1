"""The routes for sessions, which accept a session's id or its alias."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal

from pydantic import Field

from agentpool.messages import Message, Usage
from agentpool.records import FoundSession, Page, Session
from agentpool_server.rest_api.operations import Alias, JsonObject, Paging, RestBody, RestCall


class SessionChanges(RestBody):
    title: str | None = None
    agent: str | None = None
    metadata: JsonObject = Field(default={})
    """Replaced as a whole."""


class NewSession(SessionChanges):
    alias: Alias | None = None
    """A name of your own, which works wherever the id does."""


class Fork(RestBody):
    at: str | None = None
    """The id of the last message to copy. Default: all."""
    alias: Alias | None = None
    title: str | None = None


class SessionFilter(Paging):
    agent: str | None = None


class SessionSearch(SessionFilter):
    q: str | None = Field(default=None, min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    """A phrase in the title, the alias or a message's text, from the start of a word on."""


class MessageOrder(Paging):
    order: Literal["oldest", "newest"] = "oldest"
    """Which come first."""


@dataclass(frozen=True, slots=True)
class SearchHit:
    """The first message that holds the phrase. `text` is the part of it around the phrase."""

    message_id: str
    run_id: str | None
    role: str
    text: str


@dataclass(frozen=True, slots=True)
class SessionView:
    """`agent` is the one that ran last. `parent_id` is set on the session of a member or subagent."""

    id: str
    alias: str | None
    agent: str | None
    title: str | None
    user: str
    metadata: dict[str, Any]
    parent_id: str | None
    forked_from: str | None
    forked_at: str | None
    created_at: datetime
    updated_at: datetime
    hit: SearchHit | None = None
    """Set in the results of a search, unless only the title or alias matches."""


@dataclass(frozen=True, slots=True)
class SessionSummary:
    """`usage` is that of all the session's runs, with their members and subagents."""

    session: SessionView
    messages: int
    runs: int
    usage: Usage
    agents: tuple[str, ...]
    tool_calls: dict[str, int]
    last_prompt: str | None
    last_reply: str | None


@dataclass(frozen=True, slots=True)
class SessionLineage:
    """`ancestors` are the sessions that this one was spawned or forked from, the nearest first."""

    ancestors: list[SessionView]
    children: list[SessionView]
    forks: list[SessionView]


async def create_session(call: RestCall, body: NewSession) -> SessionView:
    """Create an empty session."""
    created = await call.service.sessions.create(
        call.caller,
        alias=body.alias,
        node=_checked_agent_name(call, body.agent),
        title=body.title,
        metadata=body.metadata,
    )
    return session_view(created)


async def list_sessions(call: RestCall, query: SessionSearch) -> Page[SessionView]:
    """List sessions, the most recently used first.

    Those of members and subagents are found through `lineage`.
    """
    sessions = call.service.sessions
    find = partial(sessions.search, phrase=query.q) if query.q else sessions.recent
    page = await find(call.caller, node=query.agent, after=query.after, limit=query.limit)
    return Page([session_view(session) for session in page.items], page.next)


async def get_session(call: RestCall, name: str) -> SessionView:
    """Get a session."""
    return session_view(await call.service.sessions.get(call.caller, name))


async def update_session(call: RestCall, name: str, body: SessionChanges) -> SessionView:
    """Change the fields that are given."""
    values = body.model_dump(exclude_unset=True)
    if "agent" in values:
        values["node"] = _checked_agent_name(call, values.pop("agent"))
    return session_view(await call.service.sessions.update(call.caller, name, **values))


async def delete_session(call: RestCall, name: str) -> None:
    """Delete a session with its runs and children.

    A run in progress stops. Forks stay.
    """
    await call.service.sessions.delete(call.caller, name)


async def list_messages(call: RestCall, name: str, query: MessageOrder) -> Page[Message]:
    """List a session's messages."""
    sessions = call.service.sessions
    page = await sessions.page_of_messages(
        call.caller, name, after=query.after, limit=query.limit, newest_first=query.order == "newest"
    )
    if not (await sessions.get(call.caller, name)).rewound_to:
        return page
    kept = {message.id for message in (await call.service.sessions.history(call.caller, name)).messages}
    return Page([message for message in page.items if message.id in kept], page.next)


async def clear_messages(call: RestCall, name: str) -> None:
    """Empty a session's transcript."""
    await call.service.sessions.clear(call.caller, name)


async def get_summary(call: RestCall, name: str) -> SessionSummary:
    """Get a session's counts, usage and last exchange."""
    summary = await call.service.sessions.summary(call.caller, name)
    return SessionSummary(
        session=session_view(summary.session),
        messages=summary.messages,
        runs=summary.runs,
        usage=summary.usage,
        agents=summary.nodes,
        tool_calls=summary.tool_calls,
        last_prompt=summary.last_prompt,
        last_reply=summary.last_reply,
    )


async def fork_session(call: RestCall, name: str, body: Fork) -> SessionView:
    """Start a new session with a copy of the transcript, up to any message."""
    fork = await call.service.sessions.fork(call.caller, name, at=body.at, alias=body.alias, title=body.title)
    return session_view(fork)


async def get_lineage(call: RestCall, name: str) -> SessionLineage:
    """Get a session's ancestors, children and forks."""
    lineage = await call.service.sessions.lineage(call.caller, name)
    groups = (lineage.ancestors, lineage.children, lineage.forks)
    return SessionLineage(*([session_view(session) for session in group] for group in groups))


async def session_id_for(call: RestCall, name: str | None) -> str | None:
    """Resolve a filter's session id or alias, if it has one."""
    return None if name is None else (await call.service.sessions.get(call.caller, name)).id


def _checked_agent_name(call: RestCall, agent: str | None) -> str | None:
    return None if agent is None else call.nodes[agent].name


def session_view(session: Session) -> SessionView:
    return SessionView(
        id=session.id,
        alias=session.alias,
        agent=session.node,
        title=session.title,
        user=session.user,
        metadata=session.metadata,
        parent_id=session.parent_id,
        forked_from=session.forked_from,
        forked_at=session.forked_at,
        created_at=session.created_at,
        updated_at=session.updated_at,
        hit=_search_hit(session) if isinstance(session, FoundSession) else None,
    )


def _search_hit(found: FoundSession) -> SearchHit | None:
    message = found.message
    return message and SearchHit(message.id, message.run_id, message.role, found.excerpt or "")
